"""The points at which a plan enters a trainer's run."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from transformers import Trainer, TrainerCallback

from lrplan._errors import PlanError, warn
from lrplan._run import Run, controller_of
from lrplan.torch._adopt.stand_in import StandIn
from lrplan.torch._optimizer import binding_of
from lrplan.torch._ranks import edits_of
from lrplan.transformers import _progress
from lrplan.transformers._arguments import Overridden
from lrplan.transformers._optimizers import Optimizers, Order
from lrplan.transformers._plateau import Feeder
from lrplan.transformers._progress import Reporter
from lrplan.transformers._stock import replaced, unwrapped


def has_foreign_scheduler(trainer: Any) -> bool:
    is_ours = isinstance(trainer.lr_scheduler, Reporter | StandIn | None)
    return not is_ours and not trainer._created_lr_scheduler


class Takeover(TrainerCallback):  # type: ignore[misc]
    """Replaces methods on the instance: a callback alone comes after the checkpoint is loaded."""

    _order: Order
    _overridden: Overridden

    def __init__(self, trainer: Any) -> None:
        self._trainer, trainer._lrplan = trainer, self
        self.optimizers = Optimizers(trainer)
        self._supplied: dict[str, Any] | None = None
        self._in_force: Order | None = None  # None until this train() has its optimizer
        self._loaded_from: str | None = None
        self._feeder: Feeder | None = None  # while training
        self._on_other_data = False  # while a callback evaluates that
        ours: dict[str, Callable[..., Any]] = {
            "set_initial_training_values": self._begin,
            "create_optimizer": self._create_optimizer,
            "create_scheduler": self._create_scheduler,
            "create_optimizer_and_scheduler": self._create_both,
            "_load_optimizer_and_scheduler": self._load,
            "_evaluate": self._evaluate_on_schedule,
            "evaluate": self._evaluate,
            "log": self._log,
        }
        self._stock = {name: getattr(trainer, name) for name in ours}
        vars(trainer).update(ours)
        trainer.add_callback(self)

    def take(self, order: Order) -> None:
        self._order = order
        has_own = self.optimizers.has_own()
        self._overridden = Overridden(self._trainer, order.plan, order.keeps, has_own)

    @property
    def _run(self) -> Run:
        if not hasattr(optimizer := unwrapped(self._trainer.optimizer), "_lrplan"):
            raise PlanError(
                f"the trainer's {type(optimizer).__name__} obeys no plan",
                "Attach the plan before train(). After replacing trainer.optimizer, call "
                "trainer.create_optimizer(), which puts it under the plan.",
            )
        return binding_of(optimizer).run

    def _begin(self, args: Any, dataloader: Any, *more: Any, **keywords: Any) -> Any:
        """Each train(), and each retry with a smaller batch, begins a new run or loads one."""
        trainer = self._trainer
        values = self._stock["set_initial_training_values"](args, dataloader, *more, **keywords)
        try:
            has_epochs = len(dataloader) > 0
        except TypeError:
            has_epochs = False
        samples = trainer.get_total_train_batch_size(args)
        if trainer.accelerator.split_batches:  # the ranks share one batch, which Trainer overlooks
            samples = trainer._train_batch_size * args.gradient_accumulation_steps
        self._supplied = {
            "total": values[-1],
            "updates_per_epoch": values[1] if has_epochs else None,
            "samples_per_update": samples,
        }
        self._in_force = self._loaded_from = self._feeder = None
        self._overridden.check()
        if has_foreign_scheduler(trainer):
            warn("the plan overrides the scheduler that the trainer was given")
        if self not in trainer.callback_handler.callbacks:
            trainer.add_callback(self)
        return values

    def _sized(self, total: int | None) -> Order:
        """The order, with what the trainer supplies."""
        trainer, order = self._trainer, self._order
        if self._supplied is None:
            wanted = inspect.signature(Trainer.set_initial_training_values).parameters
            size = trainer.get_total_train_batch_size(trainer.args)
            more = [size] if "total_train_batch_size" in wanted else []  # as in transformers 4
            self._begin(trainer.args, trainer.get_train_dataloader(), *more)
        sizes = {**(self._supplied or {}), **({} if total is None else {"total": total})}
        if order.plan.total is not None:
            del sizes["total"]
        return order._replace(sizes=sizes | order.sizes)

    def _as_stock(self, method: str, *arguments: Any) -> Any:
        with replaced(self._trainer, **self._stock):
            return self._stock[method](*arguments)

    def _builder(self) -> Callable[[], Any]:
        """The method by which this version's train() makes its optimizer."""
        if hasattr(Trainer, "_prepare_for_training"):
            return functools.partial(self._as_stock, "create_optimizer")
        total = (self._supplied or {})["total"]
        return functools.partial(self._as_stock, "create_optimizer_and_scheduler", total)

    def _create_optimizer(self, model: Any = None, total: int | None = None) -> Any:
        trainer, old = self._trainer, self.optimizers.current
        is_current = old is not None and unwrapped(trainer.optimizer) is old
        if is_current and (self._feeder or self._in_force is self._order):
            return trainer.optimizer
        order = self._sized(total)
        model = trainer.model if model is None else model
        trainer.optimizer = self.optimizers.provide(model, order, self._builder())
        self._in_force = self._order
        if self._feeder:  # a callback wants a new optimizer, as for layers that it has unfrozen
            self.optimizers.is_spent, trainer.callback_handler.optimizer = True, trainer.optimizer
            self._run.load_state_dict(old.run.state_dict())
        return trainer.optimizer

    def _create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Reporter:
        self._trainer.lr_scheduler = reporter = Reporter(self._trainer)
        return reporter

    def _create_both(self, num_training_steps: int) -> None:
        self._create_optimizer(total=num_training_steps)
        self._create_scheduler(num_training_steps)

    def _load(self, checkpoint: str | None) -> None:
        stock = self._stock["_load_optimizer_and_scheduler"]
        names = functools.partial(self.optimizers.stock_names, self._builder())
        if checkpoint is None:
            stock(None)
        elif _progress.load(self._trainer, checkpoint, stock, names):
            self._loaded_from, self.optimizers.is_spent = checkpoint, True

    def _log(self, logs: dict[str, Any], *more: Any, **keywords: Any) -> Any:
        if "learning_rate" in logs and self._in_force:
            logs.update(controller_of(self._run).logs())
        return self._stock["log"](logs, *more, **keywords)

    def _evaluate(self, *arguments: Any, **keywords: Any) -> Any:
        data = arguments[0] if arguments else keywords.get("eval_dataset")
        usual = self._trainer.eval_dataset
        is_usual = usual is None or data is usual or isinstance(data, str | None)
        with replaced(self, _on_other_data=self._on_other_data or not is_usual):
            return self._stock["evaluate"](*arguments, **keywords)

    def _evaluate_on_schedule(self, *arguments: Any, **keywords: Any) -> Any:
        metrics = self._stock["_evaluate"](*arguments, **keywords)
        if self._feeder:
            self._feeder.feed(self._run, self._trainer.state.global_step, metrics, must=True)
        return metrics

    def on_evaluate(
        self, args: Any, state: Any, control: Any, metrics: Any = None, **_: Any
    ) -> None:
        if self._feeder and not self._on_other_data:
            self._feeder.feed(self._run, state.global_step, metrics, must=False)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        run, self.optimizers.is_spent = self._run, True
        binding_of(self._trainer.optimizer).rewrite()  # FSDP2 has replaced the frozen tensors
        _progress.catch_up(self._trainer, self._loaded_from)
        self._feeder = Feeder(self._trainer, run)

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        run, order = self._run, self._order
        if order is not self._in_force:  # a callback has attached another plan
            run.change(order.plan, **order.sizes)
            binding_of(self._trainer.optimizer).edits = edits_of(order.plan, order.watch)
            self.optimizers.monitor(order.monitor)
            self._in_force = order

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._feeder and args.eval_strategy == "no":
            self._feeder.tell_if_unfed(self._run, state.global_step)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._feeder:
            self._feeder.tell_if_unfed(self._run, state.global_step)
        self._feeder = None
