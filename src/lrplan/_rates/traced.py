"""An era as vectors with a row for each parameter, for a step that is traced."""

from collections.abc import Sequence
from typing import NamedTuple

from lrplan._rates.era import Era
from lrplan._schedules.curves import Constant, Curve, distinct
from lrplan._schedules.function import evaluate
from lrplan._schedules.maths import Number, math_for


class Rows(NamedTuple):
    rates: Number  # before adjustments, and whether frozen or not
    decays: Number
    training: Number
    options: dict[int, dict[str, Number]]  # the scheduled ones, for each of the era's `optimizers`


def rows_at(era: Era, names: Sequence[str], step: Number) -> Rows:
    _, xp = math_for(step)
    array = xp.library.asarray  # type: ignore[attr-defined]
    schedules = [era.group_of(name).schedule for name in names]

    def column(curves: list[Curve]) -> Number:
        different, slots = distinct(curves)
        values = [evaluate(curve, step) for curve in different]
        return values[0] if len(values) == 1 else array(values).reshape(-1)[array(slots)]

    rates = xp.float([schedule.settings.peak * schedule.continue_scale for schedule in schedules])
    rates *= column(list(map(era.rate_curve, schedules)))
    begin, length = era.blend
    if length:
        blends = array([schedule.blend_from is not None for schedule in schedules]) & (
            step - begin < length
        )
        old = xp.float([schedule.blend_from or 0.0 for schedule in schedules])
        rates = xp.where(blends, old + (rates - old) * ((step - begin) / length), rates)
    decays = xp.float([schedule.settings.decay for schedule in schedules])
    decays *= column(list(map(era.decay_curve, schedules)))
    thaws = [schedule.settings.thaw for schedule in schedules]
    reached = step >= array([min(thaw or 0, xp.last_step) for thaw in thaws])
    if any(stops := [schedule.settings.stop for schedule in schedules]):
        reached &= step <= array([min((stop or 2**63) - 1, xp.last_step) for stop in stops])
    options = {
        number: {key: evaluate(c, step) for key, c in era.option_curves.get(number, {}).items()}
        for number in era.optimizers
    }
    return Rows(rates, decays, reached & array([thaw is not None for thaw in thaws]), options)


def is_steady(era: Era) -> bool:
    """Whether the rows are the same at every step."""
    curves = (curve(g.schedule) for g in era.groups for curve in (era.rate_curve, era.decay_curve))
    moves = era.option_curves or any(group.turns for group in era.groups)
    return not moves and all(isinstance(curve, Constant) for curve in curves)
