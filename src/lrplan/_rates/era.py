"""An era: the part of a run between two changes of plan. All rates are computed here."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from lrplan._errors import PlanError, within
from lrplan._parameters.param import Model
from lrplan._parameters.patterns import select
from lrplan._plan.optimizers import Optimizer, check_momentum
from lrplan._rates.algorithms import optimizer_of, path_of
from lrplan._rates.groups import Group, GroupSchedule, parted_by_rules, slug, unused
from lrplan._rates.request import Request
from lrplan._rates.resolve import THE_PLAN, Resolution, Settings, resolve
from lrplan._rates.scaling import by_batch
from lrplan._schedules.clock import Clock, Frame, Units
from lrplan._schedules.curves import Combined, Constant, Curve, Pieces, distinct
from lrplan._schedules.formulas import Warmup
from lrplan._schedules.function import checked_value
from lrplan._schedules.layout import fit
from lrplan._schedules.lengths import Span
from lrplan._schedules.maths import SCALAR
from lrplan._schedules.phase import Phases

Match = tuple[str, ...] | None
_Terms = tuple[list[Curve], list[int], list[float], float]


class Adjustment(NamedTuple):
    step: int
    kind: str  # scale, set_lr or plateau
    factor: float
    match: Match = None
    value: float | None = None  # the rate that was set, or the metric that was observed


@dataclass(eq=False)
class Era:
    request: Request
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
    rename: Mapping[str, str] = field(default_factory=dict)  # by `on_load`, as it began
    drawn_to: Span | None = None  # the total of the curves, if it was given since in another unit
    thawed: Mapping[str, int] = field(default_factory=dict)  # in earlier eras, by name

    def __post_init__(self) -> None:
        self._selections: dict[Match, frozenset[int]] = {}
        self._whole: set[Match] = set()
        self._adjusted = 0
        self._kept: tuple[int, _Terms] | None = None
        self._rate_curves: dict[tuple[int, int, int | None], Curve] = {}
        self._decay_curves: dict[int, Curve] = {}

    @functools.cached_property
    def total(self) -> int | None:
        return self.frame(0).end

    @functools.cached_property
    def resolutions(self) -> dict[str, Resolution]:
        return resolve(self.request.plan, self.model, self.frame(0), self.request.units)

    @functools.cached_property
    def index_of(self) -> dict[str, int]:
        """The index of each parameter's group."""
        return {name: index for index, group in enumerate(self.groups) for name in group.names}

    @functools.cached_property
    def logged(self) -> dict[str, list[str]]:
        """The labels that logs use, each with its parameters, which lie in one group."""
        try:
            parts = parted_by_rules(self.groups, self.request.plan, self.resolutions)
        except PlanError:  # a saved era, of a model whose depths are now refused
            parts = self.groups
        return {part.label: part.names for part in parts if not part.user_frozen}

    @functools.cached_property
    def optimizers(self) -> dict[int, Optimizer]:
        """Those in use, by each group's `optimizer_number`."""
        return {g.optimizer_number: g.optimizer for g in self.groups if not g.user_frozen}

    @property
    def algorithm(self) -> str:
        """What the moments mean. Several are joined by "+"."""
        algorithms = {optimizer._algorithm for optimizer in self.optimizers.values()}
        return self.model.algorithm or "+".join(sorted(algorithms))

    def algorithm_of(self, name: str) -> str:
        return self.model.algorithm_of(name) or self.group_of(name).optimizer._algorithm

    def standing_peak(self, name: str) -> float:
        """Its peak, but for what `tuned_at` makes of the size of the batch."""
        plan, algorithm = self.request.plan, self.algorithm_of(name)
        now, at_one = (
            by_batch(plan, u, algorithm) for u in (self.request.units, Units.of(1, 1, 1))
        )
        return self.group_of(name).peak * (at_one / now if now and at_one else 1)

    def new_group(
        self, label: str, names: list[str], schedule: GroupSchedule, base: float
    ) -> Group:
        optimizer = optimizer_of(self.request.plan, schedule.settings.optimizer)
        return Group(label, names, optimizer, schedule, base, base)

    def group_of(self, name: str) -> Group:
        return self.groups[self.index_of[name]]

    def frame(self, begin: int) -> Frame:
        return Frame.of_run(self.clock, self.drawn_to or self.request.total, begin)

    def rate_curve(self, schedule: GroupSchedule) -> Curve:
        settings = schedule.settings
        if settings.thaw is None:
            return _NOTHING
        key = (settings.schedule_rule, schedule.start, settings.thaw if settings.warms_up else None)
        if key not in self._rate_curves:
            curve = self.phases_curve(schedule)
            if settings.warms_up:
                curve = Combined("product", (curve, self.warmup_curve(settings.thaw)))
            self._rate_curves[key] = curve
        return self._rate_curves[key]

    def phases_curve(self, schedule: GroupSchedule) -> Curve:
        settings, start = schedule.settings, schedule.start
        try:
            curve = self._fit_rate(settings.schedule_rule, start)
            checked_value(curve, max(start, self.step))
        except PlanError:
            trains = (settings.thaw or 0) < (self.total or math.inf)
            if settings.schedule_rule == THE_PLAN or (
                trains and self.step < (settings.stop or math.inf)
            ):
                raise
            return _NOTHING  # it does not train in what is left of this run, so it needs no room
        return curve

    def warmup_curve(self, thaw: int) -> Curve:
        """The rise after a thaw. It may outlast the run, and its percentages are of total."""
        assert self.request.plan.thaw
        phases = Phases([Warmup(self.request.plan.thaw.warmup)])
        with within("thaw"):
            return fit(phases, self.frame(0).between(thaw, None))

    def _fit_rate(self, rule: int, start: int) -> Curve:
        plan = self.request.plan
        if rule != THE_PLAN:
            return self._fit(plan.rules[rule].schedule, start, "rules", rule, "schedule")
        if isinstance(plan.lr, Phases):
            return self._fit(plan.lr, start, "lr")
        return self._fit(plan.schedule, start, "schedule")

    @functools.cached_property
    def height(self) -> float:
        """What peaks are multiples of: 1, unless `lr` is a schedule, whose early top it is."""
        if not isinstance(self.request.plan.lr, Phases):
            return 1.0
        return _early_top(self._fit_rate(THE_PLAN, self.origin), self.origin)

    def decay_curve(self, schedule: GroupSchedule) -> Curve:
        rule = schedule.settings.decay_rule
        if rule is None:
            return _ONE
        if rule not in self._decay_curves:
            plan = self.request.plan
            owner, path = (plan, ()) if rule == THE_PLAN else (plan.rules[rule], ("rules", rule))
            self._decay_curves[rule] = self._fit(
                owner.weight_decay, self.origin, *path, "weight_decay"
            )
        return self._decay_curves[rule]

    @functools.cached_property
    def option_curves(self) -> dict[int, dict[str, Curve]]:
        """The scheduled options of each of the `optimizers` that has any."""
        curves: dict[int, dict[str, Curve]] = {}
        for number, optimizer in self.optimizers.items():
            for key, value in optimizer.__dict__.items():
                if isinstance(value, Phases):
                    curve = self._fit(value, self.origin, *path_of(number), optimizer.name, key)
                    curves.setdefault(number, {})[key] = curve
        return curves

    def _fit(self, phases: Any, begin: int, *path: str | int) -> Curve:
        if phases is None:
            return _ONE
        with within(*path):
            return fit(phases, replace(self.frame(begin), absolute=path[-1] != "schedule"))

    def unadjusted(self, schedule: GroupSchedule, step: int) -> float:
        """The rate before adjustments, whether or not the parameter is frozen."""
        rate = (
            schedule.settings.peak
            * schedule.continue_scale
            * checked_value(self.rate_curve(schedule), step)
        )
        done, length = step - self.blend[0], self.blend[1]
        if schedule.blend_from is not None and done < length:
            return schedule.blend_from + (rate - schedule.blend_from) * done / length
        return rate

    def rate(self, index: int, step: int) -> float:
        group = self.groups[index]
        if group.frozen(step):
            return 0.0
        schedule, factor = group.schedule, self.factor(index, step)
        if step < sum(self.blend):
            return self.unadjusted(schedule, step) * factor
        # In the order in which `next_rates` multiplies, so that the two agree to the bit.
        return (
            schedule.settings.peak
            * schedule.continue_scale
            * factor
            * checked_value(self.rate_curve(schedule), step)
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
        # By a count taken beforehand, as a signal handler may adjust while they are worked out.
        if self._kept is None or self._kept[0] != self._adjusted:
            self._kept = self._adjusted, self._terms()
        curves, slots, scales, all_train = self._kept[1]
        if step < sum(self.blend):
            return [self.rate(index, step) for index in range(len(self.groups))]
        if len(curves) == 1:
            value = checked_value(curves[0], step)
            rates = [scale * value for scale in scales]
        else:
            values = [checked_value(curve, step) for curve in curves]
            rates = [scale * values[slot] for scale, slot in zip(scales, slots, strict=True)]
        if step < all_train:
            return [
                0.0 if g.frozen(step) else rate for g, rate in zip(self.groups, rates, strict=True)
            ]
        return rates

    def _terms(self) -> _Terms:
        """The distinct curves, each group's place among them and its scale, and when all train."""
        schedules = [group.schedule for group in self.groups]
        curves, slots = distinct(list(map(self.rate_curve, schedules)))
        return (
            curves,
            slots,
            [g.peak * g.schedule.continue_scale * g.factor for g in self.groups],
            max(math.inf if s.settings.stop else s.settings.thaw or 0 for s in schedules),
        )

    def decay(self, index: int, step: int) -> float:
        group = self.groups[index]
        if group.frozen(step):
            return 0.0
        return group.settings.decay * checked_value(self.decay_curve(group.schedule), step)

    @property
    def decay_is_scheduled(self) -> bool:
        return bool(self._decay_curves)

    def next_decays(self, step: int) -> list[float]:
        values = {rule: checked_value(curve, step) for rule, curve in self._decay_curves.items()}

        def decay_of(settings: Settings) -> float:
            rule = settings.decay_rule
            return settings.decay * (1.0 if rule is None else values[rule])

        return [0.0 if g.frozen(step) else decay_of(g.settings) for g in self.groups]

    def next_turn(self, step: int) -> float:
        """The next update at which something thaws or freezes."""
        turns = (turn for group in self.groups for turn in group.turns if turn > step)
        return min(turns, default=math.inf)

    def holds_statistics(self, names: Collection[str], step: int) -> bool:
        """Whether a normalisation layer with these parameters keeps its statistics as they are."""
        groups = [self.group_of(name) for name in names if name in self.index_of]
        all_frozen = 0 < len(groups) == len(names) and all(group.frozen(step) for group in groups)
        return self.request.plan.freeze_stats and all_frozen

    def scheduled_options(self, step: int) -> dict[int, dict[str, float]]:
        """For each of the `optimizers`, the values of its options that are schedules."""
        options: dict[int, dict[str, float]] = {number: {} for number in self.optimizers}
        for number, curves in self.option_curves.items():
            for key, curve in curves.items():
                with within(*path_of(number), self.optimizers[number].name, key):
                    options[number][key] = check_momentum(checked_value(curve, step))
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
            if 0 < len(inside) < len(group.names) and not group.user_frozen:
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

    def replaced(self, **fields: Any) -> Era:
        """A copy with other groups, or another view of the same model. It keeps the curves."""
        era = replace(self, **fields)
        vars(era).update(_rate_curves=self._rate_curves, _decay_curves=self._decay_curves)
        return era

    def adjust(self, adjustment: Adjustment) -> None:
        for index in self.selection(adjustment.match):
            self.groups[index].factor *= adjustment.factor
        if adjustment.match is None:
            self.overall *= adjustment.factor
        self.adjustments.append(adjustment)
        self._adjusted += 1

    def merge(self, count: int) -> None:
        """Fold the oldest adjustments into each group's base."""
        for adjustment in self.adjustments[:count]:
            for index in self.selection(adjustment.match):
                self.groups[index].base *= adjustment.factor
        del self.adjustments[:count]


def _early_top(curve: Curve, begin: int) -> float:
    """The top of the first phases. That of a product is the product of its factors' tops."""
    if isinstance(curve, Combined):
        return float(curve.combine((_early_top(part, begin) for part in curve.curves), SCALAR))
    corners = (c + offset for c in itertools.islice(curve.corners(), 3) for offset in (-1, 0))
    tops = [checked_value(curve, step) for step in (begin, *filter(begin.__lt__, corners))]
    if isinstance(curve, Pieces) and isinstance(curve.curves[0], Combined):
        tops.append(_early_top(curve.curves[0], begin))
    return max(tops)


_NOTHING = Constant(0.0)
_ONE = Constant(1.0)
