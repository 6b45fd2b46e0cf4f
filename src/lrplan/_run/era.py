"""An era: the part of a run between two changes of plan. All rates are computed here."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from lrplan._errors import PlanError, within
from lrplan._parameters.param import Model
from lrplan._parameters.patterns import select
from lrplan._plan.optimizers import check_momentum
from lrplan._plan.plan import base_rates
from lrplan._run.brief import Brief
from lrplan._run.groups import Group, Track, slug, unused
from lrplan._run.resolve import THE_PLAN, Settings, Verdict, resolve
from lrplan._schedules.clock import Clock, Frame
from lrplan._schedules.curves import Constant, Curve
from lrplan._schedules.function import checked_value
from lrplan._schedules.layout import fit
from lrplan._schedules.maths import SCALAR
from lrplan._schedules.phase import Phases

Match = tuple[str, ...] | None


class Adjustment(NamedTuple):
    step: int
    kind: str  # scale, set_lr or plateau
    factor: float
    match: Match = None
    value: float | None = None  # the rate that was set, or the metric that was observed


@dataclass(eq=False)
class Era:
    brief: Brief
    model: Model
    clock: Clock
    step: int = 0
    origin: int = 0  # the latest restart
    restarted: bool = False  # whether this plan came in by that restart
    blend: tuple[int, int] = (0, 0)  # its first update, and its length
    overall: float = 1.0  # the adjustments of all parameters, for those that join later
    groups: list[Group] = field(default_factory=list)
    adjustments: list[Adjustment] = field(default_factory=list)
    event: dict[str, Any] | None = None  # the change that began it, as the history shows it

    def __post_init__(self) -> None:
        self._selections: dict[Match, frozenset[int]] = {}
        self._rate_curves: dict[tuple[int, int], Curve] = {}
        self._decay_curves: dict[int, Curve] = {}

    @functools.cached_property
    def total(self) -> int | None:
        return Frame.of_run(self.clock, self.brief.total).end

    @functools.cached_property
    def verdicts(self) -> dict[str, Verdict]:
        return resolve(self.brief.plan, self.model, Frame.of_run(self.clock, self.brief.total))

    @functools.cached_property
    def index_of(self) -> dict[str, int]:
        """The index of each parameter's group."""
        return {name: index for index, group in enumerate(self.groups) for name in group.names}

    def group_of(self, name: str) -> Group:
        return self.groups[self.index_of[name]]

    def frame(self, begin: int, absolute: bool = False) -> Frame:
        return replace(Frame.of_run(self.clock, self.brief.total, begin), absolute=absolute)

    def rate_curve(self, track: Track) -> Curve:
        key = (track.settings.schedule, track.begins)
        if track.settings.thaw is None:
            return _NOTHING
        if key not in self._rate_curves:
            self._rate_curves[key] = self._fit_rate(*key)
        return self._rate_curves[key]

    def _fit_rate(self, rule: int, begins: int) -> Curve:
        plan = self.brief.plan
        if rule != THE_PLAN:
            return self._fit(plan.rules[rule].schedule, begins, "rules", rule, "schedule")
        if isinstance(plan.lr, Phases):
            return self._fit(plan.lr, begins, "lr")
        return self._fit(plan.schedule, begins, "schedule")

    @functools.cached_property
    def height(self) -> float:
        """What peaks are multiples of: 1, unless `lr` is a schedule, whose early top it is."""
        if not isinstance(self.brief.plan.lr, Phases):
            return 1.0
        curve = self._fit_rate(THE_PLAN, self.origin)
        corners = (c + offset for c in itertools.islice(curve.corners(), 3) for offset in (-1, 0))
        steps = (self.origin, *(step for step in corners if step > self.origin))
        return max(checked_value(curve, step) for step in steps)

    def decay_curve(self, track: Track) -> Curve:
        rule = track.settings.decay_schedule
        if rule is None:
            return _ONE
        if rule not in self._decay_curves:
            plan = self.brief.plan
            owner, path = (plan, ()) if rule == THE_PLAN else (plan.rules[rule], ("rules", rule))
            self._decay_curves[rule] = self._fit(
                owner.weight_decay, self.origin, *path, "weight_decay"
            )
        return self._decay_curves[rule]

    @functools.cached_property
    def option_curves(self) -> dict[str, Curve]:
        optimizer = self.brief.plan.optimizer
        return {
            key: self._fit(value, self.origin, "optimizer", optimizer.name, key)
            for key, value in optimizer.__dict__.items()
            if isinstance(value, Phases)
        }

    def _fit(self, phases: Any, begin: int, *path: str | int) -> Curve:
        if phases is None:
            return _ONE
        with within(*path):
            return fit(phases, self.frame(begin, absolute=path[-1] != "schedule"))

    def check(self) -> None:
        """Fit every curve and try it, so that mistakes show before training does."""
        tracks = [group.track for group in self.groups]
        curves = {id(c): c for t in tracks for c in (self.rate_curve(t), self.decay_curve(t))}
        for curve in curves.values():
            for step in self._probes(curve):
                checked_value(curve, step)
        for curve in self.option_curves.values():
            for step in self._probes(curve):
                self.scheduled_options(step)
        if math.inf in (value for t in tracks for value in (t.settings.peak, t.settings.decay)):
            raise PlanError("a rate or a decay multiplies to infinity", "Use smaller numbers.")
        if not any(map(self._trains, tracks)):
            raise PlanError(
                "the plan never trains anything: every parameter is frozen, or has the rate 0",
                "Give some a rate above 0, and thaw them before total. Parameters that were "
                "frozen before the plan was bound stay frozen.",
            )

    def _probes(self, curve: Curve) -> Iterator[int]:
        end = self.total or 0
        corners = itertools.islice(curve.corners(), 50) if end or self.option_curves else ()
        steps = (self.step, end - 1, *(c + offset for c in corners for offset in (-1, 0)))
        return (s for s in steps if s == self.step or self.step < s < (self.total or math.inf))

    def _trains(self, track: Track) -> bool:
        thaw = track.settings.thaw
        if thaw is None or thaw >= (self.total or math.inf) or track.settings.peak == 0:
            return False
        curve = self.rate_curve(track)
        # A run under way may be wound down to 0, and another system's recipe is taken as it is.
        if self.step or base_rates(self.brief.plan.lr):
            return True
        return any(curve.at(step, SCALAR) for step in _landmarks(curve, track.begins))

    def unadjusted(self, track: Track, step: int) -> float:
        """The rate before adjustments, whether or not the parameter is frozen."""
        rate = track.settings.peak * track.fit * checked_value(self.rate_curve(track), step)
        done, length = step - self.blend[0], self.blend[1]
        if track.blend_from is not None and done < length:
            return track.blend_from + (rate - track.blend_from) * done / length
        return rate

    def rate(self, index: int, step: int) -> float:
        group = self.groups[index]
        if group.frozen(step):
            return 0.0
        track, factor = group.track, self.factor(index, step)
        if step < sum(self.blend):
            return self.unadjusted(track, step) * factor
        # In the order in which `next_rates` multiplies, so that the two agree to the bit.
        return (
            track.settings.peak * track.fit * factor * checked_value(self.rate_curve(track), step)
        )

    def factor(self, index: int, step: int) -> float:
        group = self.groups[index]
        if not self.adjustments or self.adjustments[-1].step <= step:
            return group.factor
        factor = group.base
        for adjustment in self.adjustments:
            if adjustment.step <= step and index in self.selection(adjustment.match):
                factor *= adjustment.factor
        return factor

    def next_rates(self, step: int) -> list[float]:
        """Every group's `rate` at the present step, with each distinct curve evaluated once."""
        curves, slots, scales, last_thaw = self._terms
        if step < sum(self.blend):
            return [self.rate(index, step) for index in range(len(self.groups))]
        if len(curves) == 1:
            value = checked_value(curves[0], step)
            rates = [scale * value for scale in scales]
        else:
            values = [checked_value(curve, step) for curve in curves]
            rates = [scale * values[slot] for scale, slot in zip(scales, slots, strict=True)]
        if step < last_thaw:
            return [
                0.0 if g.frozen(step) else rate for g, rate in zip(self.groups, rates, strict=True)
            ]
        return rates

    @functools.cached_property
    def _terms(self) -> tuple[list[Curve], list[int], list[float], int]:
        """The distinct curves, each group's place among them and its scale, and the last thaw."""
        tracks = [group.track for group in self.groups]
        curves = list({id(curve): curve for curve in map(self.rate_curve, tracks)}.values())
        slot_of = {id(curve): slot for slot, curve in enumerate(curves)}
        return (
            curves,
            [slot_of[id(self.rate_curve(track))] for track in tracks],
            [g.track.settings.peak * g.track.fit * g.factor for g in self.groups],
            max(track.settings.thaw or 0 for track in tracks),
        )

    def decay(self, index: int, step: int) -> float:
        group = self.groups[index]
        if group.frozen(step):
            return 0.0
        return group.track.settings.decay * checked_value(self.decay_curve(group.track), step)

    @property
    def decay_is_scheduled(self) -> bool:
        return bool(self._decay_curves)

    def next_decays(self, step: int) -> list[float]:
        values = {rule: checked_value(curve, step) for rule, curve in self._decay_curves.items()}

        def decay_of(settings: Settings) -> float:
            rule = settings.decay_schedule
            return settings.decay * (1.0 if rule is None else values[rule])

        return [0.0 if g.frozen(step) else decay_of(g.track.settings) for g in self.groups]

    def options(self, step: int) -> dict[str, Any]:
        return self.brief.plan.optimizer.__dict__ | self.scheduled_options(step)

    def next_thaw(self, step: int) -> float:
        thaws = (group.track.settings.thaw or 0 for group in self.groups)
        return min((thaw for thaw in thaws if thaw > step), default=math.inf)

    def scheduled_options(self, step: int) -> dict[str, float]:
        options = {}
        for key, curve in self.option_curves.items():
            with within("optimizer", self.brief.plan.optimizer.name, key):
                options[key] = check_momentum(checked_value(curve, step))
        return options

    def selected(self, match: Match) -> set[str]:
        """The parameters that patterns select, under any of their names."""
        by_name = self.model.by_name
        names: list[str] = []
        for pattern in match or ():
            # A parameter's own name means that parameter, whatever characters it holds.
            names += [pattern] if pattern in by_name else select([pattern], by_name)
        return {by_name[name].name for name in names}

    def selection(self, match: Match) -> frozenset[int]:
        """The groups that hold a selected parameter."""
        if match not in self._selections:
            if len(self._selections) > 4096:
                self._selections.clear()
            self._selections[match] = frozenset(
                map(self.index_of.__getitem__, self.selected(match))
                if match
                else range(len(self.groups))
            )
        return self._selections[match]

    def split_for(self, match: Match) -> list[Group] | None:
        """The groups as they must be for the selection to be whole groups; None if they are."""
        if match is None or match in self._whole:
            return None
        selected = self.selected(match)
        taken = {group.label for group in self.groups}
        groups = []
        for group in self.groups:
            inside = [name for name in group.names if name in selected]
            if 0 < len(inside) < len(group.names) and not group.track.settings.by_user:
                label = unused(f"{group.label}/{slug(match)[:40] or 'part'}", taken)
                taken.add(label)
                groups.append(replace(group, names=[n for n in group.names if n not in selected]))
                groups.append(replace(group, names=inside, label=label))
            else:
                groups.append(group)
        if len(groups) > len(self.groups):
            return groups
        self._whole.add(match)
        return None

    @functools.cached_property
    def _whole(self) -> set[Match]:
        return set()

    def regrouped(self, groups: list[Group]) -> Era:
        era = replace(self, groups=groups)
        era._rate_curves, era._decay_curves = self._rate_curves, self._decay_curves
        return era

    def adjust(self, adjustment: Adjustment) -> None:
        for index in self.selection(adjustment.match):
            self.groups[index].factor *= adjustment.factor
        if adjustment.match is None:
            self.overall *= adjustment.factor
        self.adjustments.append(adjustment)
        self.__dict__.pop("_terms", None)

    def merge(self, count: int) -> None:
        """Fold the oldest adjustments into each group's base."""
        for adjustment in self.adjustments[:count]:
            for index in self.selection(adjustment.match):
                self.groups[index].base *= adjustment.factor
        del self.adjustments[:count]


def _landmarks(curve: Curve, begin: int) -> Iterator[int]:
    """A curve's first steps, and those around its first corners."""
    for corner in itertools.chain([begin], itertools.islice(curve.corners(), 1000)):
        yield from range(max(corner - 1, begin), max(corner, begin) + 2)


_NOTHING = Constant(0.0)
_ONE = Constant(1.0)
