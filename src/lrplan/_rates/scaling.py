"""`tuned_at`: the factors that carry a plan's peaks to another width and batch."""

from lrplan._errors import PlanError
from lrplan._plan.optimizers import Muon, Optimizer
from lrplan._plan.plan import Plan
from lrplan._plan.tuned_at import BATCH_UNITS
from lrplan._rates.algorithms import USERS_MUON
from lrplan._schedules.clock import Units

# Each with whether its decay is decoupled. The names with capitals are of attached classes.
_ADAMS = {"adamw": True, "AdamW": True, "adam": False, "amsgrad": False}


def by_width(
    times: float, optimizer: Optimizer, attached: str | None, role: str | None, has_trust: bool
) -> tuple[float, float]:
    """The factors of the peak and of the decay, in a model so many times as wide."""
    name = attached or optimizer.name
    is_muon = name in ("muon", USERS_MUON)
    if has_trust or not (is_muon or name in _ADAMS):
        raise PlanError(
            f"has no rule for {'trust ratios' if has_trust else name}",
            "It has for adam, amsgrad, adamw and muon. Use one of those, or remove the key.",
            ("tuned_at", "width"),
        )
    if is_muon and attached and "scale" not in optimizer.model_fields_set:
        fix = "Give it in the plan, as in `optimizer: {muon: {scale: adamw}}`."
        raise PlanError("depends on the `scale` of your Muon", fix, ("tuned_at", "width"))
    if isinstance(optimizer, Muon) and is_muon:
        power = 0.5 if optimizer.scale == "adamw" else 0.0
    else:
        power = 1.0 if role in ("hidden", "output") else 0.0
    return times**-power, times**power if _ADAMS.get(name, True) else 1.0


def by_batch(plan: Plan, units: Units, algorithm: str) -> float | None:
    """The factor of the peak, if the plan has one."""
    for unit in BATCH_UNITS:
        if plan.tuned_at and (tuned := getattr(plan.tuned_at, unit)):
            if not (size := getattr(units, unit)):
                fix = f"Pass {unit}= beside the plan, over all ranks and accumulation"
                fix += f" (on the command line, --{unit.replace('_', '-')})."
                raise PlanError("needs the run's own batch", fix, ("tuned_at", unit))
            is_linear = any(name in algorithm.lower() for name in ("sgd", "lars"))
            usual = 1.0 if is_linear else 0.5
            return float(
                (size / tuned) ** (usual if plan.tuned_at.power is None else plan.tuned_at.power)
            )
    return None
