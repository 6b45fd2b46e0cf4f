"""Settling each parameter's settings from the rules, its kind and its depth."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from lrplan._errors import KeyPath, PlanError, quote, within
from lrplan._parameters.depth import exponents
from lrplan._parameters.param import Model
from lrplan._parameters.roles import roles
from lrplan._parameters.width import width_of
from lrplan._plan.optimizers import Muon, Optimizer
from lrplan._plan.options import LayerDecay, Trust
from lrplan._plan.plan import Plan, PlanWithoutLr, check_trust_under_lamb
from lrplan._rates import algorithms, scaling
from lrplan._rates.selection import Selector, Winners
from lrplan._schedules.clock import Frame, Units
from lrplan._schedules.lengths import Span
from lrplan._schedules.phase import Phases
from lrplan._updates.trust import TrustRatio

THE_PLAN = -1  # in place of a rule's index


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
    stop: int | None = None  # the first update after the thaw that no longer moves it
    warms_up: bool = False  # after the thaw, over the length that the plan's `thaw` gives
    optimizer: int = algorithms.THE_PLANS

    def frozen(self, step: int) -> bool:
        return self.thaw is None or not self.thaw <= step < (self.stop or math.inf)


class Resolution(NamedTuple):
    """A parameter's settings, and how they came about."""

    settings: Settings
    winners: Winners
    depth: int | None
    factors: tuple[tuple[str, float], ...] = ()  # of the peak, by name
    role: str | None = None  # only if the plan has a use for it
    unheeded: Winners = ()  # the winners of a parameter that the user froze


class _Own(NamedTuple):
    """What a parameter brings from the model, or from an optimizer that the user built."""

    rate: float | None = None
    decay: float | None = None
    option_set: int = 0
    multiplier: float = 1.0
    algorithm: str | None = None


def resolve(plan: Plan, model: Model, frame: Frame, units: Units) -> dict[str, Resolution]:
    """Each parameter's resolution, by name. Parameters that fare alike share one."""
    depths = _found(exponents, plan, model, "depth", layer_decay=plan.layer_decay, thaw=plan.thaw)
    tuned = plan.tuned_at and plan.tuned_at.width
    splits = isinstance(plan.optimizer, Muon) and model.algorithm != algorithms.USERS_MUON
    role_of = _found(roles, plan, model, "role", optimizer=splits, tuned_at=tuned)
    widening = _width(plan, model) / tuned if tuned else None
    selector = Selector(plan.rules, model, depths, role_of)
    winners = [selector.winners(param) for param in model.params]
    selector.check_every_rule_counts()
    keeps_decay = "weight_decay" not in plan.model_fields_set
    keeps_rates = isinstance(plan, PlanWithoutLr)
    known: dict[tuple[Any, ...], Resolution] = {}
    resolutions = {}
    own = _Own()
    to_muon = {("optimizer", i) for i, r in enumerate(plan.rules) if isinstance(r.optimizer, Muon)}
    for param, won in zip(model.params, winners, strict=True):
        name = param.name
        if keeps_rates and not (name in model.rates or param.frozen or "lr" in _values(plan, won)):
            fix = f"Give `lr` a value: {quote(name)} has no rate from an optimizer of your own."
            fix += " Under Trainer, keep_optimizer=True keeps the trainer's."
            raise PlanError("is missing or empty", fix, ("lr",))
        for _, rule in to_muon.intersection(won) if to_muon and not param.frozen else ():
            algorithms.check_is_a_matrix(param, rule)
        if model.algorithm or model.multipliers:
            own = _Own(
                model.rates.get(name) if keeps_rates else None,
                model.decays.get(name) if keeps_decay else None,
                model.option_sets.get(name, 0),
                model.multipliers.get(name, 1.0),
                model.algorithm_of(name),
            )
        key = (won, depths.get(name), role_of.get(name), param.frozen, own)
        if (resolution := known.get(key)) is None:
            resolution = known[key] = _resolution(plan, frame, units, widening, *key)
        resolutions[name] = resolution
    return resolutions


def _found(
    find: Callable[..., dict[str, Any]], plan: Plan, model: Model, selector: str, **keys: object
) -> dict[str, Any]:
    """Each parameter's depth or role, if that selector or one of these keys has a use for it."""
    uses: list[KeyPath] = [(key,) for key, asks in keys.items() if asks]
    uses += [("rules", i, selector) for i, rule in enumerate(plan.rules) if getattr(rule, selector)]
    if not uses:
        return {}
    named = plan.layer_decay or LayerDecay(factor=1)
    with within(*uses[0]):
        return find(model.whole(), named.layers, named.before, named.after)


def _width(plan: Plan, model: Model) -> int:
    assert plan.tuned_at
    named = plan.layer_decay or LayerDecay(factor=1)
    with within("tuned_at", "width"):
        return plan.tuned_at.model_width or width_of(
            model.whole(), named.layers, named.before, named.after
        )


def _values(plan: Plan, winners: Winners) -> dict[str, Any]:
    """The keys that the winning rules give, with their values."""
    return dict(plan.rules[i]._settings()[key] for key, i in winners if key != "name")


def _resolution(
    plan: Plan,
    frame: Frame,
    units: Units,
    widening: float | None,
    winners: Winners,
    depth: int | None,
    role: str | None,
    user_frozen: bool,
    own: _Own,
) -> Resolution:
    if user_frozen:
        return Resolution(Settings(user_frozen=True), (), depth, unheeded=winners)
    index_of = dict(winners)
    values = _values(plan, winners)

    number = algorithms.number_for(plan, index_of.get("optimizer"), role, own.algorithm)
    optimizer = algorithms.optimizer_of(plan, number)
    with within(*(("rules", index_of["trust"]) if "trust" in values else ())):
        trust = _trust(plan, optimizer, values.get("trust"))
    thaw, stop = _training_span(plan, frame, winners, depth or 0)

    plans = 1.0 if isinstance(plan.lr, Phases) else plan.lr
    factors = {
        "lr": values.get("lr", plans if own.rate is None else own.rate),
        "lr_mult": values.get("lr_mult", 1.0),
    }
    if own.multiplier != 1:
        factors["own rate"] = own.multiplier
    if plan.layer_decay:
        factors["layer decay"] = plan.layer_decay.factor ** (depth or 0)
    of_decay = 1.0
    if widening and thaw is not None:
        factors["width"], of_decay = scaling.by_width(
            widening, optimizer, own.algorithm, role, bool(trust)
        )
    if (batch := scaling.by_batch(plan, units, own.algorithm or optimizer.name)) is not None:
        factors["batch"] = batch
    lr, lr_mult, *others = (value for key, value in factors.items() if key != "own rate")
    peak = math.prod(others, start=lr * (lr_mult * own.multiplier))  # in the order of format 1

    decay = values.get("weight_decay", plan.weight_decay if own.decay is None else own.decay)
    multiplier = values.get("wd_mult", 1.0)
    decay_rule = None
    if isinstance(decay, Phases):
        if multiplier:
            same = decay == plan.weight_decay
            decay_rule = THE_PLAN if same else _first_with(plan, "weight_decay", decay)
        decay = 1.0

    names = dict.fromkeys(plan.rules[i].name for i in sorted(index_of.values()))
    settings = Settings(
        peak=peak,
        schedule_rule=_first_with(plan, "schedule", values.get("schedule")),
        decay=decay * multiplier * of_decay,
        decay_rule=decay_rule,
        thaw=thaw,
        trust=trust,
        name="/".join(filter(None, names)) or None,
        option_set=own.option_set,
        stop=stop,
        warms_up=bool(plan.thaw and plan.thaw.warmup.amount and "frozen" not in index_of),
        optimizer=number,
    )
    return Resolution(settings, winners, depth, tuple(factors.items()), role)


def _training_span(
    plan: Plan, frame: Frame, winners: Winners, depth: int
) -> tuple[int | None, int | None]:
    """The first update that moves a parameter, and the first after it that does not."""
    values, index_of = _values(plan, winners), dict(winners)
    thaw, stop = 0, None
    if "frozen_until" in values:
        with within("rules", index_of["frozen"], "frozen_until"):
            thaw = frame.after(0, values["frozen_until"])
    elif plan.thaw and "frozen" not in values:
        with within("thaw", "every"):
            if not frame.updates(every := plan.thaw.every):
                raise PlanError(f"{quote(str(every))} is less than one update", "Raise it.")
            thaw = frame.after(0, Span(depth * every.amount, every.unit))
    if "frozen_after" in values:
        with within("rules", index_of["frozen_after"], "frozen_after"):
            stop = frame.after(0, values["frozen_after"])
    return (
        (None, None)
        if values.get("frozen") or (stop is not None and stop <= thaw)
        else (thaw, stop)
    )


def _first_with(plan: Plan, key: str, phases: Phases | None) -> int:
    if phases is None:
        return THE_PLAN
    return next(i for i, rule in enumerate(plan.rules) if getattr(rule, key) == phases)


def _trust(plan: Plan, optimizer: Optimizer, own: Trust | bool | None) -> TrustRatio | None:
    if optimizer.name == "lamb" and isinstance(own, Trust):
        check_trust_under_lamb(own)
    by_default = optimizer.name in ("lars", "lamb") if plan.trust is None else plan.trust
    if not (by_default if own is None else own):
        return None
    written = [each._written() for each in (plan.trust, own) if isinstance(each, Trust)]
    with within("trust"):
        return TrustRatio(**Trust(**{k: v for each in written for k, v in each.items()}).__dict__)
