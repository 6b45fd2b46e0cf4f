"""Settling each parameter's settings from the rules, its kind and its depth."""

import math
import re
from typing import Any, NamedTuple

from lrplan._errors import PlanError, quote, within
from lrplan._parameters.depth import exponents
from lrplan._parameters.param import Model, Param
from lrplan._parameters.patterns import Found, Matcher, check_pattern
from lrplan._plan.options import Trust
from lrplan._plan.plan import Plan, PlanWithoutLr
from lrplan._plan.rule import SELECTORS, Rule
from lrplan._record import spell
from lrplan._schedules.clock import Frame
from lrplan._schedules.phase import Phases
from lrplan._updates.trust import TrustRatio

THE_PLAN = -1  # in place of a rule's index
_IF_MISSING = "If this model may lack it, add `optional: true`."


Winners = tuple[tuple[str, int], ...]  # each setting that a rule settled, with the rule's index


class Settings(NamedTuple):
    """What a parameter gets. Schedules are named by the first rule that has them."""

    peak: float = 0.0
    schedule_rule: int = THE_PLAN
    decay: float = 0.0
    decay_rule: int | None = None  # if there is one, `decay` multiplies it
    thaw: int | None = None  # the first update that moves it; None for never
    user_frozen: bool = False  # frozen before the plan was bound
    trust: TrustRatio | None = None
    name: str | None = None
    option_set: int = 0


class Resolution(NamedTuple):
    """A parameter's settings, and how they came about."""

    settings: Settings
    winners: Winners
    depth: int | None
    factors: tuple[tuple[str, float], ...] = ()  # of the peak, by name


class _Own(NamedTuple):
    """What a parameter brings from the model, or from an optimizer that the user built."""

    rate: float | None = None
    decay: float | None = None
    option_set: int = 0
    multiplier: float = 1.0


def resolve(plan: Plan, model: Model, frame: Frame) -> dict[str, Resolution]:
    """Each parameter's resolution, by name. Parameters that fare alike share one."""
    selector = _Selector(plan.rules, model)
    winners = [selector.winners(param) for param in model.params]
    selector.check_every_rule_counts()
    depths: dict[str, int] = {}
    if decay := plan.layer_decay:
        with within("layer_decay"):
            depths = exponents(model.whole(), decay.layers, decay.before, decay.after)
    keeps_decay = "weight_decay" not in plan.model_fields_set
    keeps_rates = isinstance(plan, PlanWithoutLr)
    known: dict[tuple[Any, ...], Resolution] = {}
    resolutions = {}
    own = _Own()
    for param, won in zip(model.params, winners, strict=True):
        name = param.name
        if keeps_rates and not (name in model.rates or param.frozen or "lr" in _values(plan, won)):
            fix = f"Give `lr` a value: {quote(name)} has no rate from an optimizer of your own."
            raise PlanError("is missing or empty", fix, ("lr",))
        if model.algorithm or model.multipliers:
            own = _Own(
                model.rates.get(name) if keeps_rates else None,
                model.decays.get(name) if keeps_decay else None,
                model.option_sets.get(name, 0),
                model.multipliers.get(name, 1.0),
            )
        key = (won, depths.get(name), param.frozen, own)
        if (resolution := known.get(key)) is None:
            resolution = known[key] = _resolution(plan, frame, *key)
        resolutions[name] = resolution
    return resolutions


def _values(plan: Plan, winners: Winners) -> dict[str, Any]:
    """The keys that the winning rules give, with their values."""
    return dict(plan.rules[i]._settings()[key] for key, i in winners if key != "name")


def _resolution(
    plan: Plan,
    frame: Frame,
    winners: Winners,
    depth: int | None,
    user_frozen: bool,
    own: _Own,
) -> Resolution:
    if user_frozen:
        return Resolution(Settings(user_frozen=True), (), depth)
    index_of = dict(winners)
    values = _values(plan, winners)

    plans = 1.0 if isinstance(plan.lr, Phases) else plan.lr
    factors = {
        "lr": values.get("lr", plans if own.rate is None else own.rate),
        "lr_mult": values.get("lr_mult", 1.0),
    }
    if own.multiplier != 1:
        factors["own rate"] = own.multiplier
    if plan.layer_decay:
        factors["layer decay"] = plan.layer_decay.factor ** (depth or 0)
    lr, lr_mult, *others = (value for key, value in factors.items() if key != "own rate")

    decay = values.get("weight_decay", plan.weight_decay if own.decay is None else own.decay)
    multiplier = values.get("wd_mult", 1.0)
    decay_rule = None
    if isinstance(decay, Phases):
        if multiplier:
            same = decay == plan.weight_decay
            decay_rule = THE_PLAN if same else _first_with(plan, "weight_decay", decay)
        decay = 1.0

    thaw = None if values.get("frozen") else 0
    if "frozen_until" in values:
        with within("rules", index_of["frozen"], "frozen_until"):
            thaw = frame.after(0, values["frozen_until"])
    with within(*(("rules", index_of["trust"]) if "trust" in values else ()), "trust"):
        trust = _trust(plan, values.get("trust"))
    names = dict.fromkeys(plan.rules[i].name for i in sorted(index_of.values()))
    settings = Settings(
        peak=math.prod(
            others, start=lr * (lr_mult * own.multiplier)
        ),  # another order rounds otherwise
        schedule_rule=_first_with(plan, "schedule", values.get("schedule")),
        decay=decay * multiplier,
        decay_rule=decay_rule,
        thaw=thaw,
        trust=trust,
        name="/".join(filter(None, names)) or None,
        option_set=own.option_set,
    )
    return Resolution(settings, winners, depth, tuple(factors.items()))


def _first_with(plan: Plan, key: str, phases: Phases | None) -> int:
    if phases is None:
        return THE_PLAN
    return next(i for i, rule in enumerate(plan.rules) if getattr(rule, key) == phases)


def _trust(plan: Plan, own: Trust | bool | None) -> TrustRatio | None:
    by_default = plan.optimizer.name in ("lars", "lamb") if plan.trust is None else plan.trust
    if not (by_default if own is None else own):
        return None
    written = [each._written() for each in (plan.trust, own) if isinstance(each, Trust)]
    return TrustRatio(**Trust(**{k: v for each in written for k, v in each.items()}).__dict__)


class _Selector:
    """Finds the rules that win for each parameter, and the rules that are mistakes."""

    def __init__(self, rules: tuple[Rule, ...], model: Model) -> None:
        self._rules = rules
        self._model = model
        # A rule that only names its groups competes for a setting of its own.
        self._settings = [rule._settings() or {"name": ("name", rule.name)} for rule in rules]
        self._matcher = Matcher(p for r in rules for p in (*(r.match or ()), *(r.exclude or ())))
        self._regexes = [(i, re.compile(r.regex)) for i, r in enumerate(rules) if r.regex]
        self._examples: dict[Found, str] = {}
        self._known: dict[object, Winners] = {}
        self._regex_hits: set[int] = set()
        self._lost_to: dict[int, int] = {}
        self._winning: set[int] = set()
        self._conflicts: list[PlanError] = []

    def winners(self, param: Param) -> Winners:
        outcome = self._outcome(param.name)
        outcomes = (outcome, *map(self._outcome, param.aliases)) if param.aliases else (outcome,)
        key = (outcomes, param.kind)
        if (known := self._known.get(key)) is None:
            known = self._known[key] = self._settle(param, outcomes)
        return known

    def _outcome(self, name: str) -> tuple[Found, tuple[int, ...]]:
        found = self._matcher.find(name)
        self._examples.setdefault(found, name)
        if not self._regexes:
            return found, ()
        return found, tuple([index for index, regex in self._regexes if regex.search(name)])

    def _settle(self, param: Param, outcomes: tuple[tuple[Found, tuple[int, ...]], ...]) -> Winners:
        under_any_name = frozenset().union(*(found.patterns for found, _ in outcomes))
        settled: dict[str, tuple[int, str]] = {}
        for name, (found, hits) in zip(param._names, outcomes, strict=True):
            self._regex_hits.update(hits)
            won: dict[str, int] = {}
            for index, rule in enumerate(self._rules):
                if (
                    (not rule.match or found.patterns.intersection(rule.match))
                    and (not rule.regex or index in hits)
                    and (not rule.kind or param.kind in rule.kind)
                    and not under_any_name.intersection(rule.exclude or ())
                ):
                    for setting in self._settings[index]:
                        self._lost_to[index] = won.setdefault(setting, index)
            self._winning.update(won.values())
            for setting, index in won.items():
                first, first_name = settled.setdefault(setting, (index, name))
                if (
                    setting != "name"
                    and self._settings[first][setting] != self._settings[index][setting]
                ):
                    self._conflicts.append(self._conflict(setting, first_name, first, name, index))
        return tuple((setting, index) for setting, (index, _) in sorted(settled.items()))

    def _conflict(self, setting: str, name: str, index: int, alias: str, other: int) -> PlanError:
        def given(index: int) -> str:
            key, value = self._settings[index][setting]
            return f"{key} {spell(value)} from rule {index + 1}"

        return PlanError(
            f"{quote(name)} and {quote(alias)} are one tied parameter, but the first gets "
            f"{given(index)} and the second {given(other)}",
            "Give both names the same value: list them in one rule, ahead of these.",
            ("rules", max(index, other)),
        )

    def check_every_rule_counts(self) -> None:
        for index, rule in enumerate(self._rules):
            with within("rules", index):
                self._check_patterns(index, rule)
                if index not in self._lost_to and not rule.optional:
                    selectors = {k: v for k, v in rule._spelled().items() if k in SELECTORS}
                    fix = f"All of a rule's selectors must hold at once. {_IF_MISSING}"
                    raise PlanError(f"matches no parameter: {quote(selectors)}", fix)
                if index in self._lost_to and index not in self._winning:
                    raise PlanError(
                        f"never wins: rule {self._lost_to[index] + 1} comes first, and sets "
                        f"{' and '.join(self._settings[index])} for its parameters",
                        "The first rule that sets something decides it. Move this one "
                        "up, or remove it.",
                    )
        for conflict in self._conflicts:
            raise conflict

    def _check_patterns(self, index: int, rule: Rule) -> None:
        for key in ("match", "exclude"):
            patterns = getattr(rule, key) or ()
            for position, pattern in enumerate(patterns):
                with within(key, *([position] if len(patterns) > 1 else [])):
                    if_missing = None if rule.optional else _IF_MISSING
                    check_pattern(pattern, self._examples, self._model.by_name, if_missing)
        if rule.regex and index not in self._regex_hits and not rule.optional:
            fix = f"Names look like {quote(self._model.params[0].name)}. {_IF_MISSING}"
            raise PlanError(f"{quote(rule.regex)} matches no parameter", fix, ("regex",))
