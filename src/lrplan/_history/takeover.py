"""How a plan begins a run, or takes over one that is under way."""

import math
from collections.abc import Callable, Mapping

from lrplan._errors import PlanError, quote, within
from lrplan._history.edits import renamed
from lrplan._parameters.param import Model
from lrplan._rates.checks import check
from lrplan._rates.era import Era
from lrplan._rates.groups import Group, GroupSchedule, label_groups
from lrplan._rates.request import Request
from lrplan._rates.resolve import THE_PLAN, Settings
from lrplan._schedules.clock import Clock


def first_era(request: Request, model: Model) -> Era:
    era = Era(request, model, Clock(((0, request.units),)))
    with request.plan._located():
        _fill(era, lambda settings, name: (GroupSchedule(settings, _start(era, settings)), 1.0))
    return era


def next_era(
    old: Era, step: int, request: Request, model: Model, mode: str | None, rename: Mapping[str, str]
) -> Era:
    """The era that follows at `step`. Without a mode, only the parameters are new."""
    era = Era(request, model, old.clock.changed(step, request.units), step, rename=rename)
    same_curves = request.plan_keys() == old.request.plan_keys()
    era.origin = step if mode == "restart" else old.origin
    era.restarted = mode == "restart" or (old.restarted and same_curves)
    with request.plan._located():
        if request.total != old.request.total and era.total is not None and era.total < step:
            raise PlanError(
                f"is {era.total:,}, but {step:,} updates have been applied",
                "It counts from update 0, not from here. Add the updates that are done.",
                ("total",),
            )
        era.overall = old.overall if _equal(_peak_of(era), _peak_of(old)) else 1.0
        with within("blend"):
            era.blend = (
                (step, era.frame(era.origin).updates(request.plan.blend)) if mode else old.blend
            )
        handover = _Handover(old, era, mode)
        _fill(era, handover.carry, handover.former)
    return era


def former_names(old: Era, new: Era) -> dict[str, str]:
    """The first name that each parameter had, if it was there."""
    had = {renamed(name, new.rename): param.name for name, param in old.model.by_name.items()}
    return {param.name: had[param.name] for param in new.model.params if param.name in had}


def mode_for(old: Era, request: Request) -> str:
    if request.plan.on_change == old.request.plan.on_change == "restart":
        only_longer = old.restarted or request.total == old.request.total
        if only_longer and request.plan_keys() == old.request.plan_keys():
            return "follow"
    return request.plan.on_change


def _peak_of(era: Era) -> float:
    return era.request.plan.lr if isinstance(era.request.plan.lr, float) else era.height


def _equal(one: float, other: float) -> bool:
    return math.isclose(one, other, rel_tol=1e-12)


def _start(era: Era, settings: Settings, thawed: int = 0) -> int:
    if settings.schedule_rule == THE_PLAN:
        return era.origin
    return max(era.origin, settings.thaw or 0, thawed)


def _fill(
    era: Era,
    carry: Callable[[Settings, str], tuple[GroupSchedule, float]],
    former: Callable[[str], int | None] = lambda name: None,
) -> None:
    """Group the parameters. What each carries depends on its resolution and former group alone."""
    members: dict[tuple[GroupSchedule, float], list[str]] = {}
    known: dict[tuple[int, int | None], list[str]] = {}
    for name, resolution in era.resolutions.items():
        key = (id(resolution), former(name))
        if key not in known:
            known[key] = members.setdefault(carry(resolution.settings, name), [])
        known[key].append(name)
    era.groups = [
        Group("", names, era.optimizer, schedule, factor, factor)
        for (schedule, factor), names in members.items()
    ]
    label_groups(era.groups, era.request.plan, era.resolutions)
    check(era)


class _Handover:
    """What each parameter takes from the old era into the new."""

    def __init__(self, old: Era, new: Era, mode: str | None) -> None:
        self._old, self._new, self._mode = old, new, mode
        self._former = {name: old.index_of[was] for name, was in former_names(old, new).items()}

    def former(self, name: str) -> int | None:
        return self._former.get(name)

    def carry(self, settings: Settings, name: str) -> tuple[GroupSchedule, float]:
        old, new, step, index = self._old, self._new, self._new.step, self.former(name)
        if settings.user_frozen:
            return GroupSchedule(settings, 0), 1.0
        if index is None:
            return self._newcomer(settings), new.overall
        was = old.groups[index]
        if was.frozen(step):
            thawed = step
        else:
            thawed = was.schedule.start if was.settings.schedule_rule != THE_PLAN else 0
            # A thaw that the plan itself timed moves with the plan.
            thawed = 0 if thawed == was.settings.thaw and settings.thaw else thawed
        schedule = GroupSchedule(settings, _start(new, settings, thawed))
        peaks = (was.peak * old.height, settings.peak * new.height)
        same_peak = _equal(*peaks)
        factor = was.factor if same_peak else new.overall if was.user_frozen else 1.0
        if self._mode is None:
            return schedule._replace(
                continue_scale=was.schedule.continue_scale, blend_from=was.schedule.blend_from
            ), factor
        stays_frozen = settings.frozen(step)
        if self._mode == "continue" and not was.frozen(step) and not stays_frozen:
            schedule = schedule._replace(
                continue_scale=self._scale_through(was, schedule, name, peaks)
            )
        if new.blend[1]:
            schedule = schedule._replace(blend_from=old.rate(index, step) / factor)
        return schedule, factor

    def _newcomer(self, settings: Settings) -> GroupSchedule:
        """A new parameter goes along with old ones that have its settings."""
        for name, resolution in self._new.resolutions.items():
            if resolution.settings == settings and name in self._former:
                return self.carry(settings, name)[0]
        return GroupSchedule(settings, _start(self._new, settings))

    def _scale_through(
        self, was: Group, schedule: GroupSchedule, name: str, peaks: tuple[float, float]
    ) -> float:
        def refusal(reason: str) -> PlanError:
            fix = "Use `follow` (with `blend`, to avoid a jump) or `restart`."
            return PlanError(f"continue cannot be honoured: {reason}", fix, ("on_change",))

        if not _equal(*peaks):
            raise refusal(
                f"the peak of {quote(name)} changed from {peaks[0]:.4g} to "
                f"{peaks[1]:.4g}, and would have no effect"
            )
        if schedule.settings.peak == 0:
            return 1.0
        step = self._new.step
        before, after = (
            self._old.unadjusted(was.schedule, step),
            self._new.unadjusted(schedule, step),
        )
        if not before or not after:
            which = "new" if before else "old"
            raise refusal(f"the {which} rate of {quote(name)} is 0 at update {step:,}")
        return before / after
