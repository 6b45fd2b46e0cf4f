"""`lrplan.schedule`: a schedule on its own, as a function of the step."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lrplan._errors import PlanError, within
from lrplan._record import plain
from lrplan._schedules.clock import Clock, Frame, Units
from lrplan._schedules.curves import Curve
from lrplan._schedules.layout import fit
from lrplan._schedules.lengths import parse_total
from lrplan._schedules.maths import SCALAR, Number, math_for
from lrplan._schedules.phase import Phases, parse_schedule


def schedule(
    spec: Any,
    total: int | float | str | None = None,
    *,
    updates_per_epoch: float | None = None,
    samples_per_update: float | None = None,
    tokens_per_update: float | None = None,
) -> Callable[[Any], Any]:
    """A schedule on its own, as a function of the step.

    Args:
        spec: A phase or a list of phases, as objects or as a plan file writes them.
        total: The length of the run. Percentages need it, as does a phase that takes what is left.
        updates_per_epoch: How many updates make an epoch, for lengths in epochs.
        samples_per_update: How many samples an update consumes, for lengths in samples.
        tokens_per_update: How many tokens an update consumes, for lengths in tokens.

    Returns:
        A function of the step, counted from 0. It takes an int, a NumPy array or a JAX tracer, so
        it is also an Optax schedule.

    Raises:
        PlanError: If a phase is invalid, a length needs a total or a unit that is not given, or the
            phases take more than `total`.

    Examples:
        >>> rate = schedule([{"warmup": "20%"}, "linear"], total=10)
        >>> [rate(s) for s in (0, 1, 6, 10)]
        [0.5, 1.0, 0.5, 0.0]
    """
    phases = parse_schedule(plain(spec))
    units = Units.of(updates_per_epoch, samples_per_update, tokens_per_update)
    with within("total"):
        span = None if total is None else parse_total(plain(total))
    return _Function(phases, fit(phases, Frame.of_run(Clock(((0, units),)), span)))


@dataclass(frozen=True)
class _Function:
    phases: Phases
    curve: Curve

    def __call__(self, step: Any) -> Any:
        return evaluate(self.curve, step)

    def __repr__(self) -> str:
        return f"schedule({list(self.phases)})"


def evaluate(curve: Curve, step: Any) -> Number:
    """The curve at an int, or at each step of an array."""
    step, xp = math_for(step)
    if xp is SCALAR:
        return checked_value(curve, step)
    try:
        return xp.float(curve.at(step, xp)) + xp.float(step * 0)
    except OverflowError as error:
        raise PlanError(
            "a length does not fit the 32-bit integers that JAX counts in",
            "Keep lengths below 2^31 updates.",
        ) from error


def checked_value(curve: Curve, step: int) -> float:
    try:
        value = float(curve.at(step, SCALAR))
    except (OverflowError, ZeroDivisionError):
        value = math.inf
    if not 0 <= value < math.inf:
        raise PlanError(
            f"the schedule gives {value} at update {step:,}",
            "Its values must be finite, and 0 or more. Give a rising phase a length.",
        )
    return value
