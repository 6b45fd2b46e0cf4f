"""Following one optimizer through a fit, as much is settled only after it is built."""

import importlib
from typing import Any

import torch

from lrplan._errors import PlanError, warn
from lrplan._run import Controller, Request, Units, controller_of
from lrplan.lightning._checks import check_no_scheduler
from lrplan.lightning._sizes import keep_data, load_data, sizes_of
from lrplan.torch._optimizer import PlannedOptimizer, binding_of
from lrplan.torch._params.names import entries_of

_HOOKS = (
    "on_fit_start",
    "on_train_start",
    "on_train_batch_start",
    "on_train_batch_end",
    "on_train_end",
)


class Fit:
    _optimizer: PlannedOptimizer

    def __init__(
        self, trainer: Any, parts: Any, is_only_optimizer: bool, wanted: list[str]
    ) -> None:
        """`wanted` lists the sizes that the trainer is to supply."""
        self._trainer, self._is_only_optimizer, self._wanted = trainer, is_only_optimizer, wanted
        self._earlier = _updates_of_earlier_optimizer(trainer, parts)
        # Some strategies read the checkpoint only after the optimizer is built.
        is_new_fit = load_data(trainer)
        self._may_load = bool(trainer._checkpoint_connector._loaded_checkpoint) or (  # noqa: SLF001
            is_new_fit and trainer.strategy.restore_checkpoint_after_setup
        )
        goes_on = is_new_fit and trainer.global_step and not self._may_load
        self._done = (self._updates_done(), trainer.current_epoch) if goes_on else (0, 0)
        self.supplied = self._sizes()
        self._seen: Any = None
        self._logged: int | None = None  # the measured update
        self._first_epoch: int | None = None
        self._told_of_sizes = self._told_of_hunger = False

    def _sizes(self) -> dict[str, Any]:
        sizes = sizes_of(self._trainer, self._is_only_optimizer, self._done)
        return {key: sizes[key] for key in self._wanted if key in sizes}

    def follow(self, optimizer: PlannedOptimizer) -> None:
        trainer, self._optimizer = self._trainer, optimizer
        if not self._may_load:
            self._catch_up()
        package = type(trainer._checkpoint_connector).__module__.partition(".trainer.")[0]  # noqa: SLF001
        callbacks = importlib.import_module(f"{package}.callbacks")
        callback = callbacks.LambdaCallback(**{hook: getattr(self, hook) for hook in _HOOKS})
        callback._lrplan = self
        trainer.callbacks = [*trainer.callbacks, callback]

    def _place(self) -> int | None:
        """Among the trainer's optimizers. Wrappers, as DeepSpeed's, pass the binding on."""
        bindings = [getattr(each, "_lrplan", None) for each in self._trainer.optimizers]
        ours = binding_of(self._optimizer)
        return bindings.index(ours) if ours in bindings else None

    def _is_in_use(self) -> bool:
        """Its callback leaves the trainer once another optimizer has taken this one's place."""
        trainer = self._trainer
        if self._place() is not None:
            return True
        trainer.callbacks = [c for c in trainer.callbacks if getattr(c, "_lrplan", 0) is not self]
        return False

    def _updates_done(self) -> int:
        if self._earlier is not None:
            return self._earlier
        # With several optimizers, `global_step` counts the steps of all together.
        return self._trainer.global_step if self._is_only_optimizer else 0

    def _catch_up(self) -> None:
        run, step = self._optimizer.run, self._trainer.global_step
        if step and not run.step and not binding_of(self._optimizer).checkpointer.loads:
            run.advance(self._updates_done())
            warn(
                f"Lightning has a new optimizer at step {step:,}: the plan goes on from update "
                f"{run.step:,}, with fresh moments and without earlier adjustments. To keep them, "
                "pass fit a ckpt_path that holds the optimizer's state."
            )

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        if self._is_in_use():
            check_no_scheduler(trainer, self._optimizer)

    def on_train_start(self, trainer: Any, module: Any) -> None:
        keep_data(trainer.fit_loop)
        if self._may_load:
            if trainer.ckpt_path:
                self._earlier = None  # its updates are not the checkpoint's
            self._catch_up()

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        seen = (trainer.current_epoch, trainer.accumulate_grad_batches)
        if seen == self._seen or not self._is_in_use():
            return
        if self._first_epoch is None:
            check_no_scheduler(trainer, self._optimizer)  # if it was built during the fit
            self._first_epoch = trainer.current_epoch
        self._seen = seen
        self._check_sizes()
        if trainer.current_epoch - self._first_epoch >= (trainer.check_val_every_n_epoch or 1):
            self._tell_if_unfed()

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        run = self._optimizer.run
        measured = controller_of(run).measurement()
        if measured is None or measured.step == self._logged or not self._is_in_use():
            return
        self._logged = measured.step
        prefix = f"optimizer_{self._place()}/" if len(trainer.optimizers) > 1 else ""
        logs = {prefix + key: value for key, value in run.logs().items()}
        trainer.callback_metrics.update({key: torch.tensor(value) for key, value in logs.items()})
        step = trainer.fit_loop.epoch_loop._batches_that_stepped  # noqa: SLF001 - as `log` counts
        for logger in trainer.loggers:
            logger.log_metrics(logs, step=step)

    def on_train_end(self, trainer: Any, module: Any) -> None:
        if self._first_epoch is not None and not trainer.fast_dev_run and self._is_in_use():
            self._tell_if_unfed()

    def _check_sizes(self) -> None:
        """Callbacks may change the batch size, the accumulation or the limits."""
        run, sizes = self._optimizer.run, self._sizes()
        changed = {key: size for key, size in sizes.items() if size != self.supplied.get(key)}
        if changed and not self._trainer.global_step:
            controller_of(run).resize(changed.pop("total", None), Units(**changed))
            self.supplied = sizes
        elif not self._told_of_sizes and (stale := [k for k in changed if self._relies_on(k)]):
            self._told_of_sizes = True
            now = ", ".join(f"{key} from {self.supplied[key]:,} to {sizes[key]:,}" for key in stale)
            warn(
                f"the trainer has changed {now}, and the plan keeps to the old. Give the right "
                "values to lrplan.lightning.optimizer, or to `run.change`."
            )

    def _relies_on(self, key: str) -> bool:
        """Whether the run still has the size that was supplied, and the plan cannot do without."""
        era = controller_of(self._optimizer.run).era
        sizes = {"total": era.total, **era.request.units._written()}
        if key not in self.supplied or sizes.pop(key, None) != self.supplied[key]:
            return False
        try:
            total = sizes.pop("total", None)
            Controller.start(Request.of(era.request.plan, total, Units(**sizes)), era.model)
        except PlanError:
            return True
        return False

    def _tell_if_unfed(self) -> None:
        if not self._told_of_hunger and controller_of(self._optimizer.run).plateau_is_unfed():
            self._told_of_hunger = True
            warn(
                "nothing has fed the plan's plateau, so it cuts no rate. In on_validation_end, "
                "call `lrplan.torch.run_of(self.optimizers()).observe(metric)`."
            )


def _updates_of_earlier_optimizer(trainer: Any, parts: Any) -> int | None:
    """The count of the plan that trained these parameters until now, if one did."""
    ours = {id(entry.tensor) for entry in entries_of(parts).values()}
    for optimizer in trainer.optimizers:
        binding = getattr(optimizer, "_lrplan", None)
        if binding and any(id(tensor) in ours for _, tensor in binding.groups.named_tensors()):
            return int(binding.run.step)
    return None
