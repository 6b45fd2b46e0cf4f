"""The user's plan at other rates."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from lrplan._errors import PlanError
from lrplan._parameters.names import summary
from lrplan._parameters.param import Model
from lrplan._plan.plan import Plan, PlanWithoutLr
from lrplan._run import Era
from lrplan.torch._tune.guess import Part
from lrplan.torch._tune.patterns import selector


def own_lr(plan: Plan) -> float | None:
    """What a rule's `lr` has a ratio to."""
    if plan._has_absolute_rates():
        with plan._located():
            fix = "Give its shape as `schedule`, rising to 1, and leave `lr` out."
            reason = "is a schedule of absolute rates, so it has no peak to find"
            raise PlanError(reason, fix, ("lr",))
    assert isinstance(plan.lr, float)
    return None if isinstance(plan, PlanWithoutLr) else plan.lr or None


def at_rate(plan: Plan, lr: float, added: Sequence[Mapping[str, Any]] = ()) -> Plan:
    rules = [rule._spelled() for rule in plan.rules]
    if before := own_lr(plan):
        rules = [
            r | {"lr": float(f"{r['lr'] / before * lr:.12g}")} if "lr" in r else r for r in rules
        ]
    return plan.replace(lr=lr, rules=[*rules, *added] or None)


def rounded(number: float) -> float:
    return float(f"{number:.2g}")


class Plans:
    def __init__(self, plan: Plan, parts: Sequence[Part], model: Model) -> None:
        self._plan, self._rules = plan, []
        sorts, taken = [part.sort for part in parts], {rule.name for rule in plan.rules}
        for part in parts[1:]:
            is_named = sorts.count(part.sort) == 1 and part.sort not in taken
            name = {"name": part.sort} if is_named else {}
            self._rules.append((part, name | selector(part.names, model)))

    def at(self, lr: float, factors: Mapping[str, float]) -> Plan:
        """The user's rules come first, so they win."""
        ratios = (
            (keys, rounded(part.ratio * factors.get(part.sort, 1))) for part, keys in self._rules
        )
        added = [keys | {"lr_mult": ratio} for keys, ratio in ratios if ratio != 1]
        return at_rate(self._plan, rounded(lr), added)


def peaks(era: Era, trained: Iterable[str]) -> tuple[tuple[str, str], ...]:
    """A line for each rule that gives a rate, and for the rest. Layer decay makes it a range."""
    by_rule = defaultdict(list)
    for name in trained:
        by_rule[dict(era.resolutions[name].winners).get("lr")].append(name)
    lines = []
    for rule, those in by_rule.items():
        low, high = (pick(era.group_of(name).peak for name in those) for pick in (min, max))
        label = rule is not None and era.request.plan.rules[rule].name
        names = f"{label}: " * bool(label) + summary(those, 58)
        lines.append((f"{low:.2g}" + f" to {high:.2g}" * (low != high), names))
    return tuple(lines)
