"""What a torch optimizer cannot honour."""

import traceback

import torch
from torch.optim import Optimizer

from lrplan._errors import PlanError
from lrplan._run import Era
from lrplan.torch._params.groups import ParamGroups
from lrplan.torch._trial import Conduct, conduct_of

_IGNORES_RATES = {
    torch.optim.Rprop: "Rprop reads its rate only at the first update",
    torch.optim.ASGD: "ASGD applies each rate one update late, and decays it by itself",
}


def check_attachable(optimizer: Optimizer) -> Conduct:
    """Gives what a trial found of its class."""
    kind = type(optimizer).__name__
    if "_lrplan" in vars(optimizer):
        raise PlanError("this optimizer obeys a plan already", "Use optimizer.run.change(plan).")
    if "step" in vars(optimizer):
        raise PlanError(
            "a scheduler or a wrapper has taken hold of this optimizer's `step`, and "
            "would bypass the plan",
            "The plan replaces the scheduler: build none. To take over its run, load the saved "
            "state into a new optimizer and attach that.",
        )
    reason = next(
        (why for base, why in _IGNORES_RATES.items() if isinstance(optimizer, base)), None
    )
    if any(g.get("lr") is None or g.get("relative_step") for g in optimizer.param_groups):
        reason = f"this {kind} computes its own rates"
    if reason:
        fix = "Use another optimizer; for transformers' Adafactor, pass relative_step=False."
        raise PlanError(f"{reason}, so it cannot obey a plan", fix)
    conduct = conduct_of(optimizer)
    if not (conduct.has_step and conduct.keeps_rates):
        fault = "writes rates of its own into its groups" if conduct.has_step else "has no `step`"
        raise PlanError(f"{kind} {fault}, so it cannot obey a plan", "Use another optimizer.")
    return conduct


def check_plan_suits(stock: type, groups: ParamGroups, era: Era) -> None:
    plan, is_lbfgs = era.request.plan, issubclass(stock, torch.optim.LBFGS)
    live = groups.optimizer.param_groups
    pairs = [(era.groups[i], live[at]) for i, some in groups.shares(era).items() for at, _ in some]
    with plan._located():
        if any(planned.trust and (is_lbfgs or group.get("maximize")) for planned, group in pairs):
            raise PlanError("does not go with maximize, or with LBFGS", "Remove it.", ("trust",))
        if is_lbfgs and len(pairs) > 1:
            raise PlanError("LBFGS takes one group only", "Give all parameters the same settings.")


def is_called_by(*packages: str) -> bool:
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return any(module.partition(".")[0] in packages for module in modules)
