"""The training arguments and methods that a plan overrides, and telling the user of them."""

import dataclasses
from typing import Any

from lrplan._errors import PlanError, warn
from lrplan._plan.plan import Plan

_OF_THE_SCHEDULE = ("lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "warmup_ratio")
# Each with the key of a plan that overrides it even in an optimizer that is kept.
OF_THE_OPTIMIZER = {
    "learning_rate": "lr",
    "learning_rate_mapping": "lr",  # sentence-transformers'
    "weight_decay": "weight_decay",
    "adam_beta1": "beta1",
    "adam_beta2": "beta2",
    "adam_epsilon": "eps",
    "optim": None,
    "optim_args": None,
}
_BUILDERS = ("create_optimizer", "create_optimizer_and_scheduler")


def overrides(trainer: Any, method: str) -> bool:
    return not getattr(type(trainer), method).__module__.startswith("transformers.")


def own_builders(trainer: Any) -> list[str]:
    """The ways in which this trainer was told to build an optimizer of another kind."""
    methods = [f"{type(trainer).__name__}.{name}" for name in _BUILDERS if overrides(trainer, name)]
    return ["optimizer_cls_and_kwargs"] * bool(trainer.optimizer_cls_and_kwargs) + methods


def values_of(args: Any, keys: Any) -> dict[str, str]:
    values = {key: getattr(args, key) for key in keys if hasattr(args, key)}
    return {key: str(getattr(value, "value", value)) for key, value in values.items()}


class Overridden:
    """Names them once, and again those that are set later."""

    def __init__(self, trainer: Any, plan: Plan, keeps: bool, has_own: bool) -> None:
        self._trainer, self._plan = trainer, plan
        written = plan.model_fields_set | plan.optimizer.model_fields_set
        replaces = not (keeps or has_own)
        self._keys = [*(k for k, by in OF_THE_OPTIMIZER.items() if replaces or by in written)]
        self._keys += _OF_THE_SCHEDULE
        self._known = values_of(trainer.args, self._keys)
        names = [
            f"{field.name}={self._known[field.name]}"
            for field in dataclasses.fields(trainer.args)
            if field.name in self._known and _is_set(trainer.args, field)
        ]
        names += [] if keeps else own_builders(trainer)
        if overrides(trainer, "create_scheduler"):
            names.append(f"{type(trainer).__name__}.create_scheduler")
        _tell(names)

    def check(self) -> None:
        now = values_of(self._trainer.args, self._keys)
        planned = {**vars(self._plan), **vars(self._plan.optimizer)}
        names = [
            f"{key}={value}"
            for key, value in now.items()
            if value not in (self._known[key], str(planned.get(OF_THE_OPTIMIZER.get(key) or "")))
        ]
        if names and getattr(self._trainer, "_trial", None) is not None:
            raise PlanError(
                f"this trial sets {', '.join(names)}, which the plan overrides, so the search "
                "would compare equal runs",
                "Pass keep_optimizer=True and leave the searched keys out of the plan. Or search "
                "the plan's own keys, and attach each trial's plan in model_init.",
            )
        self._known = now
        _tell(names)


def _is_set(args: Any, field: dataclasses.Field[Any]) -> bool:
    value = getattr(args, field.name)
    return bool(value != field.default and (value or isinstance(field.default, float)))


def _tell(names: list[str]) -> None:
    if names:
        warn(f"the plan overrides these training arguments: {', '.join(names)}")
