"""Which optimizer each parameter gets. Settings name it by a number, so that they can be stored."""

from lrplan._errors import KeyPath, PlanError, quote
from lrplan._parameters.param import Param
from lrplan._plan.optimizers import AdamW, Muon, Optimizer
from lrplan._plan.plan import Plan

# The other numbers are those of rules, counted from 1.
THE_PLANS = 0
BESIDE_MUON = -1
USERS_MUON = "Muon"  # the algorithm of an attached optimizer of that name


def number_for(plan: Plan, rule: int | None, role: str | None, attached: str | None) -> int:
    """The lowest number that gives what the rule at this index does, or else the plan."""
    if rule is None:
        for_muon = role == "hidden" or attached == USERS_MUON
        return BESIDE_MUON if isinstance(plan.optimizer, Muon) and not for_muon else THE_PLANS
    numbers = [THE_PLANS, *(at + 1 for at in range(rule + 1) if plan.rules[at].optimizer)]
    wanted = optimizer_of(plan, rule + 1)._spelled()
    return next(number for number in numbers if optimizer_of(plan, number)._spelled() == wanted)


def optimizer_of(plan: Plan, number: int) -> Optimizer:
    if number == THE_PLANS:
        return plan.optimizer
    if number == BESIDE_MUON:
        return AdamW()
    if not (own := plan.rules[number - 1].optimizer):
        raise ValueError(f"rule {number} has no optimizer")
    return own._over(plan.optimizer)


def path_of(number: int) -> KeyPath:
    return ("rules", number - 1, "optimizer") if number > 0 else ("optimizer",)


def check_is_a_matrix(param: Param, rule: int) -> None:
    if len(param.shape) < 2 or param.kind not in ("matrix", "embedding"):
        raise PlanError(
            f"muon takes only matrices, but {quote(param.name)} is a {param.kind} of the shape "
            f"{list(param.shape)}",
            "Add `role: hidden` or `kind: matrix` to the rule.",
            path_of(rule + 1),
        )
