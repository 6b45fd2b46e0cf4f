"""Fitting every curve of an era and trying it, so that mistakes show before training does."""

import itertools
import math
from collections.abc import Iterator

from lrplan._errors import PlanError
from lrplan._plan.plan import base_rates
from lrplan._rates.era import Era
from lrplan._rates.groups import Group
from lrplan._schedules.curves import Curve
from lrplan._schedules.function import checked_value
from lrplan._schedules.maths import SCALAR


def check(era: Era) -> None:
    schedules = [group.schedule for group in era.groups]
    curves = {id(c): c for s in schedules for c in (era.rate_curve(s), era.decay_curve(s))}
    for curve in curves.values():
        for step in _probes(era, curve):
            checked_value(curve, step)
    for curve in (curve for some in era.option_curves.values() for curve in some.values()):
        for step in _probes(era, curve):
            era.scheduled_options(step)
    if math.inf in (value for group in era.groups for value in (group.peak, group.settings.decay)):
        raise PlanError("a rate or a decay multiplies to infinity", "Use smaller numbers.")
    if not any(_trains(era, group) for group in era.groups):
        raise PlanError(
            "the plan never trains anything: every parameter is frozen, or has the rate 0",
            "Give some a rate above 0, and thaw them before total. Parameters that were "
            "frozen before the plan was bound stay frozen.",
        )


def _probes(era: Era, curve: Curve) -> Iterator[int]:
    end = era.total or 0
    corners = itertools.islice(curve.corners(), 50) if end or era.option_curves else ()
    steps = (era.step, end - 1, *(c + offset for c in corners for offset in (-1, 0)))
    return (s for s in steps if s == era.step or era.step < s < (era.total or math.inf))


def _trains(era: Era, group: Group) -> bool:
    thaw = group.settings.thaw
    if thaw is None or thaw >= (era.total or math.inf) or group.peak == 0:
        return False
    curve, start = era.rate_curve(group.schedule), group.schedule.start
    # A run under way may be wound down to 0, and another system's recipe is taken as it is.
    if era.step or base_rates(era.request.plan.lr):
        return True
    corners = itertools.chain([start], itertools.islice(curve.corners(), 1000))
    around = (step for c in corners for step in range(max(c - 1, start), max(c, start) + 2))
    return any(curve.at(step, SCALAR) for step in around)
