"""How a plan begins a run, or takes over one that is under way."""

from __future__ import annotations

import math
from collections.abc import Callable

from lrplan._errors import PlanError, quote, warn, within
from lrplan._parameters.param import Model
from lrplan._run.brief import Brief
from lrplan._run.era import Era
from lrplan._run.groups import Group, Track, label_groups
from lrplan._run.resolve import THE_PLAN, Settings
from lrplan._schedules.clock import Clock


def first_era(brief: Brief, model: Model) -> Era:
    era = Era(brief, model, Clock(((0, brief.units),)))
    with brief.plan._located():
        _fill(era, lambda settings, name: (Track(settings, _begins(era, settings)), 1.0))
    _report_thaws_that_cannot_happen(era)
    return era


def algorithm_of(era: Era) -> str:
    return era.model.algorithm or era.brief.plan.optimizer._algorithm


def next_era(old: Era, step: int, brief: Brief, model: Model, mode: str | None) -> Era:
    """The era that follows at `step`. Without a mode, only the parameters are new."""
    era = Era(brief, model, old.clock.changed(step, brief.units), step)
    same_curves = brief.curves() == old.brief.curves()
    era.origin = step if mode == "restart" else old.origin
    era.restarted = mode == "restart" or (old.restarted and same_curves)
    with brief.plan._located():
        if brief.total != old.brief.total and era.total is not None and era.total < step:
            raise PlanError(
                f"is {era.total:,}, but {step:,} updates have been applied",
                "It counts from update 0, not from here. Add the updates that are done.",
                ("total",),
            )
        era.overall = old.overall if _equal(_peak_of(era), _peak_of(old)) else 1.0
        with within("blend"):
            era.blend = (
                (step, era.frame(era.origin).updates(brief.plan.blend)) if mode else old.blend
            )
        handover = _Handover(old, era, mode)
        _fill(era, handover.carry, handover.former)
    return era


def mode_for(old: Era, brief: Brief) -> str:
    if brief.plan.on_change == old.brief.plan.on_change == "restart":
        only_longer = old.restarted or brief.total == old.brief.total
        if only_longer and brief.curves() == old.brief.curves():
            return "follow"
    return brief.plan.on_change


def _peak_of(era: Era) -> float:
    return era.brief.plan.lr if isinstance(era.brief.plan.lr, float) else era.height


def _equal(one: float, other: float) -> bool:
    return math.isclose(one, other, rel_tol=1e-12)


def _begins(era: Era, settings: Settings, thawed: int = 0) -> int:
    if settings.schedule == THE_PLAN:
        return era.origin
    return max(era.origin, settings.thaw or 0, thawed)


def _fill(
    era: Era,
    course: Callable[[Settings, str], tuple[Track, float]],
    former: Callable[[str], int | None] = lambda name: None,
) -> None:
    """Group the parameters. Their course depends only on their verdict and their former group."""
    members: dict[tuple[Track, float], list[str]] = {}
    known: dict[tuple[int, int | None], list[str]] = {}
    for name, verdict in era.verdicts.items():
        key = (id(verdict), former(name))
        if key not in known:
            known[key] = members.setdefault(course(verdict.settings, name), [])
        known[key].append(name)
    era.groups = [
        Group("", names, track, factor, factor) for (track, factor), names in members.items()
    ]
    label_groups(era.groups, era.brief.plan, era.verdicts)
    era.check()


def _report_thaws_that_cannot_happen(era: Era) -> None:
    if any(param.frozen for param in era.model.params):
        heeded = {
            index for v in era.verdicts.values() for row, index in v.winners if row == "frozen"
        }
        for index, rule in enumerate(era.brief.plan.rules):
            if rule.frozen_until and not rule.optional and index not in heeded:
                warn(
                    f"rule {index + 1} will thaw nothing: its parameters were frozen before the "
                    "plan was bound, and stay so. Leave them trainable, and let the plan "
                    "freeze them."
                )


class _Handover:
    """What each parameter takes from the old era into the new."""

    def __init__(self, old: Era, new: Era, mode: str | None) -> None:
        self._old, self._new, self._mode = old, new, mode

    def former(self, name: str) -> int | None:
        param = self._old.model.by_name.get(name)
        return None if param is None else self._old.index_of[param.name]

    def carry(self, settings: Settings, name: str) -> tuple[Track, float]:
        old, new, step, index = self._old, self._new, self._new.step, self.former(name)
        if settings.by_user:
            return Track(settings, 0), 1.0
        if index is None:
            return self._newcomer(settings), new.overall
        was = old.groups[index]
        if was.frozen(step):
            thawed = step
        else:
            thawed = was.track.begins if was.track.settings.schedule != THE_PLAN else 0
            # A thaw that the plan itself timed moves with the plan.
            thawed = 0 if thawed == was.track.settings.thaw and settings.thaw else thawed
        track = Track(settings, _begins(new, settings, thawed))
        peaks = (was.track.settings.peak * old.height, settings.peak * new.height)
        same_peak = _equal(*peaks)
        factor = was.factor if same_peak else new.overall if was.track.settings.by_user else 1.0
        if self._mode is None:
            return track._replace(fit=was.track.fit, blend_from=was.track.blend_from), factor
        stays_frozen = settings.thaw is None or step < settings.thaw
        if self._mode == "continue" and not was.frozen(step) and not stays_frozen:
            track = track._replace(fit=self._fit_through(was, track, name, peaks))
        if new.blend[1]:
            track = track._replace(blend_from=old.rate(index, step) / factor)
        return track, factor

    def _newcomer(self, settings: Settings) -> Track:
        """A new parameter goes along with old ones that have its settings."""
        for name, verdict in self._new.verdicts.items():
            if verdict.settings == settings and name in self._old.index_of:
                return self.carry(settings, name)[0]
        return Track(settings, _begins(self._new, settings))

    def _fit_through(
        self, was: Group, track: Track, name: str, peaks: tuple[float, float]
    ) -> float:
        def refusal(reason: str) -> PlanError:
            fix = "Use `follow` (with `blend`, to avoid a jump) or `restart`."
            return PlanError(f"continue cannot be honoured: {reason}", fix, ("on_change",))

        if not _equal(*peaks):
            raise refusal(
                f"the peak of {quote(name)} changed from {peaks[0]:.4g} to "
                f"{peaks[1]:.4g}, and would have no effect"
            )
        if track.settings.peak == 0:
            return 1.0
        step = self._new.step
        before, after = self._old.unadjusted(was.track, step), self._new.unadjusted(track, step)
        if not before or not after:
            which = "new" if before else "old"
            raise refusal(f"the {which} rate of {quote(name)} is 0 at update {step:,}")
        return before / after
