"""A plan in charge of Hugging Face's Trainer."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lrplan._errors import PlanError, require, warn

require("transformers", extra="transformers")
require("torch", extra="transformers")

from transformers import Trainer, TrainerCallback, TrainerState, TrainingArguments  # noqa: E402

import lrplan.torch  # noqa: E402
from lrplan._plan.plan import Plan, PlanSource, load  # noqa: E402
from lrplan._run import Run, TotalLike, Units, controller_of  # noqa: E402
from lrplan.torch._checkpoints.sharded import is_distributed_checkpoint, load_sharded  # noqa: E402
from lrplan.torch._checks import deepspeed_refused  # noqa: E402
from lrplan.torch._optimizer import binding_of  # noqa: E402
from lrplan.torch._ranks import edits_of  # noqa: E402

__all__ = ["attach"]

_OF_THE_SCHEDULE = (
    "learning_rate",
    "lr_scheduler_type",
    "lr_scheduler_kwargs",
    "warmup_steps",
    "warmup_ratio",
)
_OF_THE_OPTIMIZER = (
    "optim",
    "optim_args",
    "weight_decay",
    "adam_beta1",
    "adam_beta2",
    "adam_epsilon",
)


def attach(
    trainer: Any,
    plan: PlanSource,
    *,
    total: TotalLike = None,
    updates_per_epoch: float | None = None,
    samples_per_update: float | None = None,
    tokens_per_update: float | None = None,
    watch: bool = False,
) -> None:
    """Make `trainer.train()` obey the plan.

    The trainer supplies `total` and the units that are not given, all but tokens. The run is
    `lrplan.torch.run_of(trainer.optimizer)` once training has begun.

    Args:
        trainer: A `transformers.Trainer`, or a subclass, that was given no scheduler.
        plan: A `Plan`, a mapping or a file's path.
        total: The whole run: a number of updates, or a length like "3 epochs".
        updates_per_epoch: For lengths in epochs.
        samples_per_update: For lengths in samples, over all ranks and accumulation.
        tokens_per_update: For lengths in tokens, likewise.
        watch: Whether to follow edits to the plan's file while training.

    Raises:
        PlanError: If the plan has a mistake, or the trainer has a scheduler, DeepSpeed or FSDP1.
    """
    plan = load(plan)
    edits_of(plan, watch)  # to refuse now what cannot be watched
    _check_supported(trainer)
    arguments = Units.of(updates_per_epoch, samples_per_update, tokens_per_update)._written()
    arguments |= {} if total is None else {"total": total}
    if takeover := trainer.pop_callback(_Takeover):
        takeover.plan, takeover.arguments, takeover.watch = plan, arguments, watch
    else:
        takeover = _Takeover(trainer, plan, arguments, watch)
    trainer.add_callback(takeover)
    _say_what_is_overridden(trainer, takeover.own_optimizer is not None)


def _check_supported(trainer: Any) -> None:
    if trainer.is_deepspeed_enabled:
        raise deepspeed_refused()
    plugin = getattr(trainer.accelerator.state, "fsdp_plugin", None)
    if trainer.is_fsdp_enabled and getattr(plugin, "fsdp_version", 1) != 2:
        raise PlanError("FSDP1 flattens parameters, which hides them from a plan", "Use FSDP2.")
    if not isinstance(trainer.lr_scheduler, _Reporter | None) and not trainer._created_lr_scheduler:
        raise PlanError("the trainer was given a scheduler", "Remove it: the plan takes its place.")


def _say_what_is_overridden(trainer: Any, keeps_optimizer: bool) -> None:
    keys = _OF_THE_SCHEDULE if keeps_optimizer else _OF_THE_SCHEDULE + _OF_THE_OPTIMIZER
    overridden = [
        f"{field.name}={getattr(value, 'value', value)}"
        for field in dataclasses.fields(TrainingArguments)
        if field.name in keys and (value := getattr(trainer.args, field.name))
        if value != field.default
    ]
    if trainer.optimizer_cls_and_kwargs:
        overridden.append("optimizer_cls_and_kwargs")
    for method in ("create_optimizer", "create_scheduler", "create_optimizer_and_scheduler"):
        if not getattr(type(trainer), method).__module__.startswith("transformers."):
            overridden.append(f"{type(trainer).__name__}.{method}")
    if overridden:
        warn(f"the plan overrides these training arguments: {', '.join(overridden)}")


class _Reporter:
    """Stands where Trainer expects a scheduler. It only tells the rate that was last applied."""

    def __init__(self, run: Run) -> None:
        self._run = run

    def get_last_lr(self) -> list[float]:
        return [controller_of(self._run).logs()["learning_rate"]]

    def step(self, *arguments: Any) -> None:
        """The optimizer counts its own updates."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """All state is the optimizer's."""


class _Takeover(TrainerCallback):  # type: ignore[misc]
    """Replaces methods on the instance: a callback alone comes after the checkpoint is loaded."""

    def __init__(self, trainer: Any, plan: Plan, arguments: dict[str, Any], watch: bool) -> None:
        self.trainer, self.plan, self.arguments, self.watch = trainer, plan, arguments, watch
        # One that an earlier train() left behind is not the user's.
        self.own_optimizer = None if trainer._created_lr_scheduler else trainer.optimizer
        self._supplied: dict[str, Any] | None = None
        self._wants_optimizer, self._loaded = True, False
        self._stock: dict[str, Callable[..., Any]] = {}
        both = functools.partial(Trainer.create_optimizer_and_scheduler, trainer)
        for name, method in {
            "set_initial_training_values": self._measure,
            "create_optimizer": self._create_optimizer,
            "create_scheduler": self._create_scheduler,
            "create_optimizer_and_scheduler": both,  # transformers 4 would call a subclass's own
            "_load_optimizer_and_scheduler": self._load,
            "log": self._log,
        }.items():
            self._stock[name] = getattr(trainer, name)
            setattr(trainer, name, method)

    @property
    def _run(self) -> Run:
        return lrplan.torch.run_of(self.trainer.optimizer)

    def _measure(self, args: Any, dataloader: Any, *more: Any, **keywords: Any) -> Any:
        values = self._stock["set_initial_training_values"](args, dataloader, *more, **keywords)
        try:
            has_epochs = len(dataloader) > 0
        except TypeError:
            has_epochs = False
        self._supplied = {
            "total": values[-1] if self.plan.total is None else None,
            "updates_per_epoch": values[1] if has_epochs else None,
            "samples_per_update": self.trainer.get_total_train_batch_size(args),
        }
        # Each train() begins a new run, unless it loads one.
        self._wants_optimizer, self._loaded = True, False
        return values

    def _create_optimizer(self, model: Any = None) -> Any:
        trainer = self.trainer
        if self._supplied is None:
            wanted = inspect.signature(Trainer.set_initial_training_values).parameters
            size = trainer.get_total_train_batch_size(trainer.args)
            more = [size] if "total_train_batch_size" in wanted else []  # as in transformers 4
            self._measure(trainer.args, trainer.get_train_dataloader(), *more)
        if self._wants_optimizer or trainer.optimizer is None:
            model = trainer.model if model is None else model
            options = {**(self._supplied or {}), **self.arguments, "watch": self.watch}
            own = self.own_optimizer
            if own is None:
                trainer.optimizer = lrplan.torch.optimizer(model, self.plan, **options)
            elif not hasattr(own, "run"):
                trainer.optimizer = lrplan.torch.attach(own, model, self.plan, 0, **options)
            self._wants_optimizer = False
        return trainer.optimizer

    def _create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> _Reporter:
        self.trainer.lr_scheduler = reporter = _Reporter(self._run)
        return reporter

    def _load(self, checkpoint: str | None) -> None:
        loader = binding_of(self.trainer.optimizer).checkpointer
        sharded = Path(checkpoint or "", "optimizer_0")
        with loader.naming(functools.partial(self._with_names, checkpoint)) as has_loaded:
            if checkpoint and is_distributed_checkpoint(sharded):
                load_sharded(loader, self.trainer.model, sharded, "optimizer")
            else:
                self._stock["_load_optimizer_and_scheduler"](checkpoint)
        self._loaded = has_loaded()

    def _with_names(self, checkpoint: Any, saved: dict[str, Any]) -> dict[str, Any]:
        """Name a stock checkpoint's parameters, by building the optimizer that wrote it."""
        groups = saved["param_groups"]
        if any(isinstance(key, str) for group in groups for key in group["params"]):
            return saved
        if self.own_optimizer is not None:
            return saved
        trainer = self.trainer
        name_of = {id(t): n for n, t in binding_of(trainer.optimizer).groups.named_tensors()}
        frozen = [t for t in trainer.model.parameters() if id(t) in name_of and not t.requires_grad]
        ours, trainer.optimizer = trainer.optimizer, None
        try:
            for tensor in frozen:
                tensor.requires_grad_(True)
            self._stock["create_optimizer"]()
            stock = trainer.optimizer.param_groups
        finally:
            trainer.optimizer = ours
            for tensor in frozen:
                tensor.requires_grad_(False)
        names = [[name_of[id(t)] for t in group["params"] if id(t) in name_of] for group in stock]
        if list(map(len, names)) != [len(group["params"]) for group in groups]:
            raise PlanError(
                "the checkpoint's optimizer had other parameters than this trainer would give it",
                "Freeze in the model what that run had frozen, and use the same Trainer class.",
            )
        named = [{**group, "param_names": own} for group, own in zip(groups, names, strict=True)]
        if not any("step" in state for state in saved["state"].values()):  # as under SGD
            progress = TrainerState.load_from_json(Path(checkpoint, "trainer_state.json"))
            named[0]["step"] = progress.global_step
        return {**saved, "param_groups": named}

    def _log(self, logs: dict[str, Any], *more: Any, **keywords: Any) -> Any:
        if "learning_rate" in logs:
            logs.update(controller_of(self._run).logs())
        return self._stock["log"](logs, *more, **keywords)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        binding_of(self.trainer.optimizer).rewrite()  # FSDP2 has replaced the frozen tensors
        run, expected = self._run, state.global_step
        # Trainer counts the updates that float16's GradScaler skips; the run does not.
        if run.step == expected or (self._loaded and args.fp16 and run.step < expected):
            return
        if self._loaded or run.step:
            raise PlanError(
                f"the optimizer has applied {run.step:,} updates, but the trainer is at "
                f"step {expected:,}",
                "Resume from a checkpoint whose optimizer.pt and trainer_state.json "
                "belong together.",
            )
        run.advance(expected)
        warn(
            f"the checkpoint holds no optimizer: the plan goes on from update {expected:,}, with "
            "fresh moments and without earlier adjustments"
        )

    def on_evaluate(
        self, args: Any, state: Any, control: Any, metrics: Any = None, **_: Any
    ) -> None:
        if self.trainer.is_in_train and state.global_step and self._run.plan.plateau:
            key = "eval_" + (args.metric_for_best_model or "loss").removeprefix("eval_")
            if key in metrics:
                self._run.observe(metrics[key])
            elif not isinstance(self.trainer.eval_dataset, dict) or not args.metric_for_best_model:
                fix = f"Set metric_for_best_model to one of: {', '.join(metrics)}."
                raise PlanError(f"plateau needs the metric {key}, which the evaluation lacks", fix)
