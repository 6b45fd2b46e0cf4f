"""`ReduceLROnPlateau` as a plan's `plateau`."""

from typing import Any

from lrplan._errors import PlanError, quote
from lrplan._plan.options import Plateau
from lrplan._plan.plan import Plan
from lrplan._record import flow
from lrplan.torch._adopt.script import Script

_ALIKE = ("mode", "factor", "patience", "threshold", "cooldown")


def _floors(script: Script) -> dict[str, tuple[float, float]]:
    """Each parameter's peak, and the share of it at which the cuts end. The highest come first."""
    copies = script.copies()
    traces = copies.traces(getattr(script.schedulers[0], "warmup_t", 0) + 1)
    shares = copies.floors()
    found = {
        name: (float(traces[at]["lr"][-1]), shares[at]) for name, at in script.group_of.items()
    }
    return dict(sorted(found.items(), key=lambda item: -item[1][0]))


def plateau_of(script: Script) -> dict[str, Any] | None:
    if not (theirs := script.plateau()):
        return None
    if theirs.threshold_mode != "rel" and theirs.threshold:
        reason = 'a plan\'s `plateau` has no threshold_mode="abs"'
        raise PlanError(reason, "Give the threshold as a share of the metric.")
    _, share = next(iter(_floors(script).values()))
    options = {key: getattr(theirs, key) for key in _ALIKE}
    options["min_scale"] = float(f"{share:.10g}") if share > 1e-6 else 0
    return {k: v for k, v in options.items() if v != Plateau.model_fields[k].default}


def plateau_difference(script: Script, plan: Plan) -> str | None:
    theirs, ours = script.plateau(), plan.plateau
    if not theirs or not ours:
        only = "plan" if ours else "script"
        return f"Only the {only} cuts its rates on a plateau." if theirs or ours else None
    mode = theirs.threshold_mode if theirs.threshold else "rel"
    pairs = {key: (getattr(theirs, key), getattr(ours, key)) for key in _ALIKE}
    pairs |= {"threshold_mode": (mode, "rel"), "against": ("best", ours.against)}
    for key, (one, other) in pairs.items():
        if one != other:
            return (
                f"The plateau's {key} is {flow(one)} in the script, and {flow(other)} in the plan."
            )
    for name, (peak, share) in _floors(script).items():
        # Torch leaves out a cut that is smaller than its `eps`.
        if abs(share - ours.min_scale) * peak > 1e-6 * peak + theirs.eps / (1 - theirs.factor):
            return (
                f"The plateau's cuts of {quote(name)} end at {share * peak:.7g} in the script, and "
                f"at {ours.min_scale * peak:.7g} in the plan, whose floor is one share for all."
            )
    return None
