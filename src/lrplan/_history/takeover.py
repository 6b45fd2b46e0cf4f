"""How a plan begins a run, or takes over one that is under way."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from lrplan._errors import PlanError, within
from lrplan._history.continuity import bridge, same_curves
from lrplan._history.handover import Handover, start_of, thaws_after
from lrplan._parameters.param import Model
from lrplan._rates.checks import check
from lrplan._rates.era import Era
from lrplan._rates.groups import GroupSchedule, label_groups
from lrplan._rates.request import Request
from lrplan._schedules.clock import Clock, same_total


class Takeover(NamedTuple):
    era: Era
    handover: Handover
    mode: str | None  # as the history shows it


def first_era(request: Request, model: Model) -> Era:
    era = Era(request, model, Clock(((0, request.units),)))

    def fresh(name: str) -> tuple[GroupSchedule, float]:
        settings = era.resolutions[name].settings
        return GroupSchedule(settings, start_of(era, settings)), 1.0

    with request.plan._located():
        _fill(era, fresh)
    return era


def take_over(
    old: Era, step: int, request: Request, model: Model, how: str | None, rename: Mapping[str, str]
) -> Takeover:
    """The era that follows at `step`.

    `how` is "plan" for what the plan's `on_change` means for this change, a mode to have just that,
    or None if only the parameters are new.
    """
    blank = Era(request, model, old.clock.changed(step, request.units), step, rename=rename)
    with request.plan._located():
        same_end = _ends_alike(old, blank)
        if same_end and blank.clock is old.clock:
            drawn_to = old.drawn_to or old.request.total
            blank.drawn_to = None if drawn_to == request.total else drawn_to
        if how is None:
            return _next(old, blank, None, blends=False)
        if not same_end and (total := blank.total) is not None and total < step:
            raise PlanError(
                f"is {total:,}, but {step:,} updates have been applied",
                "It counts from update 0, not from here. Add the updates that are done.",
                ("total",),
            )
        mode = _mode_for(old, request, same_end) if how == "plan" else how
        if how == "plan" and same_end and (quiet := _without_a_jump(old, blank, mode)):
            return quiet
        return _next(old, replace(blank, clock=blank.clock.by_format(2)), mode, blends=True)


def _ends_alike(old: Era, new: Era) -> bool:
    """Whether the total is the same length as it was, in whatever unit."""
    with contextlib.suppress(PlanError):  # the old one's unit may have no size any more
        return same_total(new.clock, old.request.total, new.request.total)
    return False


def _mode_for(old: Era, request: Request, same_end: bool) -> str:
    if request.plan.on_change == old.request.plan.on_change == "restart":
        only_longer = old.restarted or same_end
        if only_longer and request.plan_keys() == old.request.plan_keys():
            return "follow"
    return request.plan.on_change


def _without_a_jump(old: Era, blank: Era, mode: str) -> Takeover | None:
    """The next era, if the change changes nothing, or only the size of a unit."""
    request, resized = blank.request, blank.clock is not old.clock
    if (resized and mode == "restart") or not request.same_but_for_lengths(old.request, old.model):
        return None
    shown = "follow" if mode == "restart" else mode
    with contextlib.suppress(PlanError):  # what is wrong is told as for any other change
        if same_curves(old, (kept := _next(old, blank, None, blends=False)).era):
            return kept._replace(mode=shown)
    if not resized or request.plan_keys() != old.request.plan_keys():
        return None
    if mode == "continue":
        with contextlib.suppress(PlanError):  # as at a rate of 0, where nothing needs scaling
            return _next(old, blank, mode, blends=True)
    blends = bool(blank.frame(old.origin).updates(request.plan.blend))
    kept = _next(old, blank, None, blends)
    if not blends:
        bridge(old, kept.era)
    return kept._replace(mode=shown)


def _next(old: Era, blank: Era, mode: str | None, blends: bool) -> Takeover:
    step, request = blank.step, blank.request
    same_plan = mode is None or request.plan_keys() == old.request.plan_keys()
    era = replace(blank, adjustments=[], origin=step if mode == "restart" else old.origin)
    era.restarted = mode == "restart" or (old.restarted and same_plan)
    with within("blend"):
        era.blend = (
            (step, era.frame(era.origin).updates(request.plan.blend)) if blends else old.blend
        )
    handover = Handover(old, era, mode, blends and era.blend[1] > 0)
    era.overall = old.overall if handover.keeps_overall else 1.0
    _fill(era, handover.carry, handover.past)
    handover.check()
    era.thawed = thaws_after(old, era)
    return Takeover(era, handover, mode)


def _fill(
    era: Era,
    carry: Callable[[str], tuple[GroupSchedule, float]],
    past: Callable[[str], object] = lambda name: None,
) -> None:
    """Group the parameters. What each carries depends on its resolution and its past alone."""
    members: dict[tuple[GroupSchedule, float], list[str]] = {}
    known: dict[object, list[str]] = {}
    for name, resolution in era.resolutions.items():
        key = (id(resolution), past(name))
        if key not in known:
            known[key] = members.setdefault(carry(name), [])
        known[key].append(name)
    era.groups = [
        era.new_group("", names, schedule, factor) for (schedule, factor), names in members.items()
    ]
    label_groups(era.groups, era.request.plan, era.resolutions)
    check(era)
