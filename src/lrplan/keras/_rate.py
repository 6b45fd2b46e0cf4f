"""`optimizer.learning_rate`, which callbacks read and write."""

import math
from typing import Any

import keras

from lrplan._errors import PlanError, quote
from lrplan._rates.traced import is_steady
from lrplan._run import run_for
from lrplan.keras._binding import KerasBinding

_FIX = (
    "Write the schedule in the plan, in place of LearningRateScheduler. Or use optimizer.run: "
    "set_lr(value), scale(factor) or change(plan)."
)


def write(binding: KerasBinding, value: Any) -> None:
    """Adjust the run, so that its highest rate is `value`."""
    try:
        value = float(value)
    except (TypeError, ValueError):
        raise PlanError(f"learning_rate takes a number, not {quote(value)}", _FIX) from None
    run = run_for(binding.controller)
    now = max(run.rates().values())
    # A scheduler writes as training begins, and what cuts on a plateau never does. Left to go
    # on, the scheduler would be refused later, where the plan's own schedule rises or ends.
    if binding.at_rest and not is_steady(binding.controller.era):
        raise PlanError("learning_rate is written, but the plan has a schedule of its own", _FIX)
    if math.isclose(value, now, rel_tol=1e-6):  # what was read, in float32
        return
    if 0 < value < now:
        run.scale(value / now)  # unlike `set_lr`, it holds during a warmup too
    else:
        run.set_lr(value)


class Rate(keras.Variable):  # type: ignore[misc]
    """The rate as it was read. It is a variable because callbacks call its `assign`."""

    def __init__(self, value: Any, binding: KerasBinding) -> None:
        super().__init__(value, trainable=False, autocast=False, name="learning_rate")
        self._binding = binding

    def assign(self, value: Any) -> Any:
        write(self._binding, value)
        return super().assign(value)

    def item(self) -> float:
        return float(self)

    def __format__(self, specification: str) -> str:
        return format(float(self), specification)

    def __str__(self) -> str:
        return str(self.numpy())
