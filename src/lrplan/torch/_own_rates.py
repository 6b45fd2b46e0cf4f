"""The rates that the user's groups came with, and what a plan makes of them."""

from collections.abc import Collection

from torch.optim import Optimizer

from lrplan._errors import PlanError, quote, warn
from lrplan._plan.plan import Plan
from lrplan._run import Era
from lrplan.torch._options import ParamGroup
from lrplan.torch._params.parts import RUN_KEY

_ATTACH_FIRST = "To resume an lrplan checkpoint, attach first, and then call load_state_dict."
_SCALES = ("lr_scale", "lr_mult")  # that timm's and Megatron's schedulers apply


class OwnRates:
    def __init__(self, optimizer: Optimizer, reads: Collection[str]) -> None:
        groups = optimizer.param_groups
        # A scale that the class itself applies is an option like any other.
        keys = [key for key in _SCALES if key not in reads]
        self._rates = [float(group.get("initial_lr", group["lr"])) for group in groups]
        self._scales = [_scale_of(group, keys) for group in groups]
        self._filled = [bool(group["params"]) for group in groups]
        # Once a scheduler has moved them, it cannot be told what the peaks were.
        self._are_known = self._rates == [float(group["lr"]) for group in groups]
        # A stock load of a planned optimizer's state brings the rates and decays of one update.
        self._were_planned = any(group.get(RUN_KEY) for group in groups)
        self._are_known &= not self._were_planned

    def check(self, plan: Plan) -> None:
        if not self._are_known and "lr" not in plan.model_fields_set:
            cause = "a checkpoint that a plan wrote" if self._were_planned else "a scheduler"
            fix = _ATTACH_FIRST if self._were_planned else "Give the plan an `lr`."
            with plan._located():
                reason = f"is missing, and the groups' rates are no peaks: {cause} has set them"
                raise PlanError(reason, fix, ("lr",))
        if self._were_planned:
            warn(f"the plan and history in the state that was loaded are dropped. {_ATTACH_FIRST}")

    def plan_defaults(self) -> dict[str, float | None]:
        """What stands in for an `lr` that the plan leaves out."""
        if not self._are_known:
            return {"lr": None}
        rates = {rate for rate, filled in zip(self._rates, self._filled, strict=True) if filled}
        return {"lr": rates.pop() if len(rates) == 1 and set(self._scales) == {1} else None}

    def peaks(self, plan: Plan) -> list[float]:
        """Each group's, if they are known."""
        return self._scaled(plan) if self._are_known else []

    def _scaled(self, plan: Plan) -> list[float]:
        if plan.layer_decay:  # it takes the place of the scales
            return self._rates
        return [rate * scale for rate, scale in zip(self._rates, self._scales, strict=True)]

    def report(self, era: Era, names: list[list[str]], has_lr: bool) -> None:
        """Warn where the plan drops the groups' differences, or may apply them twice."""
        plan, is_scaled = era.request.plan, set(self._scales) != {1}
        by_rule = any("lr" in rule._settings() for rule in plan.rules)
        if not has_lr:
            if is_scaled and by_rule and not plan.layer_decay:
                warn(
                    "the groups' `lr_scale` or `lr_mult` is kept, and a rule's `lr_mult` comes on "
                    "top of it. If the rules are meant to replace it, give the plan an `lr`."
                )
            return
        fix = "Leave `lr` out of the plan, and each group's own rate is its peak."
        first_at: dict[float, tuple[str, float]] = {}
        for own, members in zip(self._scaled(plan), names, strict=True):
            for name in (name for name in members if era.group_of(name).ever_trains):
                other, its = first_at.setdefault(era.group_of(name).peak, (name, own))
                if own != its:
                    warn(
                        f"the plan gives {quote(other)} and {quote(name)} one rate, though their "
                        f"groups have {its:.4g} and {own:.4g}. {fix}"
                    )
                    return
        if is_scaled and not (by_rule or plan.layer_decay):
            warn(f"the plan's `lr` drops the groups' `lr_scale` or `lr_mult`. {fix}")


def _scale_of(group: ParamGroup, keys: list[str]) -> float:
    scale = 1.0
    for key in keys:
        scale *= 1.0 if group.get(key) is None else float(group[key])
    return scale
