"""What each parameter takes from one era into the next."""

import contextlib
import functools
import math

from lrplan._errors import PlanError, quote, some, warn
from lrplan._history.edits import renamed
from lrplan._rates.ceiling import overshoot
from lrplan._rates.era import Era
from lrplan._rates.groups import Group, GroupSchedule
from lrplan._rates.resolve import THE_PLAN, Settings
from lrplan._rates.scaling import by_batch
from lrplan._schedules.lengths import without_lengths


def former_names(old: Era, new: Era) -> dict[str, str]:
    """The first name that each parameter had, if it was there."""
    had = {renamed(name, new.rename): param.name for name, param in old.model.by_name.items()}
    return {param.name: had[param.name] for param in new.model.params if param.name in had}


def batch_gain(old: Era, new: Era, name: str) -> float:
    """What the old era's `tuned_at` makes of a new size of batch. That is no change of peak."""
    plan, algorithm = old.request.plan, old.algorithm_of(name)
    if not (plan.tuned_at and new.request.plan.tuned_at):
        return 1.0
    with contextlib.suppress(PlanError):  # the new plan may go by another unit
        before, after = (by_batch(plan, era.request.units, algorithm) for era in (old, new))
        return after / before if before and after else 1.0
    return 1.0


def start_of(era: Era, settings: Settings, thawed: int = 0) -> int:
    """Where a parameter's schedule begins."""
    if settings.schedule_rule == THE_PLAN:
        return era.origin
    return max(era.origin, settings.thaw or 0, thawed)


def thaws_after(old: Era, new: Era) -> dict[str, int]:
    """When each parameter thawed, where the new era's own settings do not tell."""
    thaws = (
        (name, _thawed(old, was, new.group_of(name).settings, new.step))
        for name, was in former_names(old, new).items()
    )
    return {name: step for name, step in thaws if step}


def _thawed(old: Era, name: str, settings: Settings, step: int) -> int:
    was = old.group_of(name)
    if was.frozen(step):
        return step
    own_start = 0 if was.settings.schedule_rule == THE_PLAN else was.schedule.start
    thawed = max(old.thawed.get(name, 0), was.settings.thaw or 0, own_start)
    # A thaw that the plan itself timed moves with the plan.
    return 0 if thawed == was.settings.thaw and settings.thaw else thawed


def _equal(one: float, other: float) -> bool:
    return math.isclose(one, other, rel_tol=1e-12)


def _refusal(reason: str) -> PlanError:
    fix = "Use `follow` (with `blend`, to avoid a jump) or `restart`."
    return PlanError(f"continue cannot be honoured: {reason}", fix, ("on_change",))


class Handover:
    """Without a mode, the curves go on as they were scaled and blended."""

    def __init__(self, old: Era, new: Era, mode: str | None, blends: bool) -> None:
        self._old, self._new, self._mode, self._blends = old, new, mode, blends
        self._former = former_names(old, new)
        before, after = old.request.plan, new.request.plan
        # Lengths move the top of a product of curves, but are no change of peak.
        same_levels = without_lengths(before.lr) == without_lengths(after.lr)
        self._heights = (1.0, 1.0) if same_levels else (old.height, new.height)
        peaks = (
            lr if isinstance(lr, float) else height
            for lr, height in zip((before.lr, after.lr), self._heights, strict=True)
        )
        self.keeps_overall = _equal(*peaks)
        self._same_freezing = (before.rules, before.thaw) == (after.rules, after.thaw)
        self._bent: list[tuple[str, str]] = []  # pairs on one curve that need different scales

    def past(self, name: str) -> object:
        """Equal for parameters that bring the same with them."""
        was = self._former.get(name)
        return was and (self._old.index_of[was], self._old.thawed.get(was))

    def adjustments_from(self, name: str) -> str | None:
        """The old name under which it had the adjustments that it keeps.

        That is "" if it takes those of all parameters, and None if a new peak ends them.
        """
        if (was := self._former.get(name)) is None:
            return ""
        if _equal(*self._peaks(name)):
            return was
        return "" if self._old.group_of(was).user_frozen else None

    def _peaks(self, name: str) -> tuple[float, float]:
        before = self._old.group_of(self._former[name]).peak * self._gain(name)
        after = self._new.resolutions[name].settings.peak
        return before * self._heights[0], after * self._heights[1]

    def _gain(self, name: str) -> float:
        return batch_gain(self._old, self._new, self._former[name])

    def carry(self, name: str) -> tuple[GroupSchedule, float]:
        old, new, settings = self._old, self._new, self._new.resolutions[name].settings
        if settings.user_frozen:
            return GroupSchedule(settings, 0), 1.0
        if name not in self._former:
            if sibling := self._old_by_settings.get(settings):
                return self.carry(sibling)[0], new.overall
            return self._scaled_along(GroupSchedule(settings, start_of(new, settings))), new.overall
        was, schedule = old.group_of(self._former[name]), self._unscaled(name)
        source = self.adjustments_from(name)
        factor = 1.0 if source is None else was.factor if source else new.overall
        if scale := self._own_scale(name, was, schedule):
            schedule = schedule._replace(continue_scale=scale)
        else:
            schedule = self._scaled_along(schedule)
        if self._blends:
            rate = old.rate(old.index_of[self._former[name]], new.step)
            schedule = schedule._replace(blend_from=rate / factor)
        elif self._mode is None and was.schedule.blend_from is not None:
            schedule = schedule._replace(blend_from=was.schedule.blend_from * self._gain(name))
        return schedule, factor

    @functools.cached_property
    def _old_by_settings(self) -> dict[Settings, str]:
        """A new parameter goes along with the first old one that has its settings."""
        return {self._new.resolutions[name].settings: name for name in reversed(self._former)}

    def _unscaled(self, name: str) -> GroupSchedule:
        step, settings = self._new.step, self._new.resolutions[name].settings
        was = self._old.group_of(self._former[name])
        if not was.frozen(step) and settings.thaw is not None and settings.frozen(step):
            only_moved = self._same_freezing and was.settings.thaw and step < settings.thaw
            if only_moved and self._mode in (None, "continue"):
                settings = settings._replace(thaw=was.settings.thaw)  # it has happened
            elif self._mode == "continue":
                raise _refusal(f"{quote(name)} trains, and would be frozen at update {step:,}")
        thawed = _thawed(self._old, self._former[name], settings, step)
        return GroupSchedule(settings, start_of(self._new, settings, thawed))

    def _own_scale(self, name: str, was: Group, schedule: GroupSchedule) -> float | None:
        step = self._new.step
        if self._mode is None:
            return was.schedule.continue_scale if was.ever_trains else None
        if self._mode != "continue" or was.frozen(step) or schedule.settings.frozen(step):
            return None
        if not _equal(*(peaks := self._peaks(name))):
            raise _refusal(
                f"the peak of {quote(name)} changed from {peaks[0]:.4g} to "
                f"{peaks[1]:.4g}, and would have no effect"
            )
        if schedule.settings.peak == 0:
            return 1.0
        before = self._old.unadjusted(was.schedule, step) * self._gain(name)
        after = self._new.unadjusted(schedule, step)
        if not before or not after or not 1e-100 < before / after < 1e100:
            which = "new" if before > after else "old"
            raise _refusal(f"the {which} rate of {quote(name)} is 0 at update {step:,}")
        return before / after

    def _scaled_along(self, schedule: GroupSchedule) -> GroupSchedule:
        """What has no rate to pass through keeps its ratio to the layers on its curve."""
        if schedule.settings.thaw is None or self._mode not in (None, "continue"):
            return schedule
        found = self._scales.get((schedule.settings.schedule_rule, schedule.start))
        return schedule._replace(continue_scale=found[0]) if found else schedule

    @functools.cached_property
    def _scales(self) -> dict[tuple[int, int], tuple[float, str]]:
        """For each curve, its scale and a parameter that has it."""
        scales: dict[tuple[int, int], tuple[float, str]] = {}
        known: dict[object, tuple[GroupSchedule, float | None]] = {}
        for name, was in self._former.items():
            if (alike := (id(self._new.resolutions[name]), self.past(name))) not in known:
                schedule = self._unscaled(name)
                known[alike] = schedule, self._own_scale(name, self._old.group_of(was), schedule)
            schedule, scale = known[alike]
            if schedule.settings.peak and scale:
                key = (schedule.settings.schedule_rule, schedule.start)
                first, other = scales.setdefault(key, (scale, name))
                if self._mode and not math.isclose(first, scale, rel_tol=1e-9):
                    self._bent.append((other, name))
        return scales

    def check(self) -> None:
        """Refuse a `continue` that would blow up a peak."""
        new, step = self._new, self._new.step
        for group in new.groups if self._mode == "continue" and self._scales else ():
            if group.schedule.continue_scale > 1 + 1e-9:
                now = new.unadjusted(group.schedule, step) * group.factor
                if later := overshoot(new, group, step, 1.0, now):
                    raise _refusal(
                        f"the new curve is lower here, and scaled up it would take "
                        f"{quote(group.names[0])} to {later:.4g}, above its peak"
                    )

    def check_ratios(self, blended_from: Era | None) -> None:
        """`continue` cannot both keep each rate and give the plan's ratios, if those differ now.

        `blended_from` is the era before a blend that is under way.
        """
        for pair in self._bent:
            names = [self._former[name] for name in pair]
            if blended_from and all(name in blended_from.index_of for name in names):
                then = map(blended_from.group_of, names)
                had = [0.0 if group.frozen(self._old.blend[0]) else group.peak for group in then]
                has = [self._old.group_of(name).peak for name in names]
                if not _equal(had[0] * has[1], had[1] * has[0]):
                    raise _refusal(
                        f"the ratio of {some(pair)} is being blended until update "
                        f"{sum(self._old.blend):,}, and would stay part of the way there"
                    )
        if self._bent:
            warn(
                f"continue keeps the rates of {some(self._bent[0])}, which share a schedule but "
                "are not in the ratio of their peaks. For the plan's ratio, use `follow` with "
                "`blend`."
            )
