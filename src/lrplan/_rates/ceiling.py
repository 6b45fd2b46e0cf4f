"""How high a rate may yet go, for the calls that must not blow up a peak."""

from lrplan._rates.era import Era
from lrplan._rates.groups import Group
from lrplan._schedules.highest import highest, search

_FAR = 2**31  # how far ahead a run without an end is looked at
_ROUNDING = 1 + 1e-9


def overshoot(era: Era, group: Group, step: int, factor: float, allowed: float) -> float | None:
    """A group's highest rate from `step` on, times `factor`, if that is too high.

    It is too high if it is above both `allowed` and the peak that the plan itself gives it.
    """
    schedule, settings, factor = group.schedule, group.settings, factor * group.factor
    blends = schedule.blend_from is not None and step < sum(era.blend)
    if settings.thaw is None or (factor * schedule.continue_scale <= 1 and not blends):
        return None
    end = era.total if era.total and step < era.total else step + _FAR
    first, last = max(step, settings.thaw), min(end, settings.stop or end) - 1
    curve, later = era.rate_curve(schedule), 0.0
    if blends and first <= (until := min(sum(era.blend) - 1, last)):
        later = era.unadjusted(
            schedule, search(lambda s: era.unadjusted(schedule, s), first, until)
        )
        first = until + 1
    if first <= last:
        later = max(later, group.peak * schedule.continue_scale * highest(curve, first, last))
    later *= factor
    if later <= allowed * _ROUNDING:
        return None
    own_peak = group.peak * highest(curve, min(schedule.start, step), end - 1)
    return later if later > own_peak * _ROUNDING else None
