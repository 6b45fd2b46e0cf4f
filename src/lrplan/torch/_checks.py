"""What a torch optimizer cannot honour."""

import traceback

import torch
from torch.optim import Optimizer

from lrplan._errors import PlanError
from lrplan._run import Era
from lrplan.torch._options import plan_name
from lrplan.torch._params.groups import ParamGroups

_IGNORES_RATES = {
    torch.optim.Rprop: "Rprop reads its rate only at the first update",
    torch.optim.ASGD: "ASGD applies each rate one update late, and decays it by itself",
}


def check_attachable(optimizer: Optimizer) -> None:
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


def check_plan_suits(stock: type, groups: ParamGroups, era: Era) -> None:
    plan, is_lbfgs = era.request.plan, issubclass(stock, torch.optim.LBFGS)
    live = groups.optimizer.param_groups
    pairs = [(era.groups[i], live[at]) for i, some in groups.shares(era).items() for at, _ in some]
    mine = plan_name(stock, live[0]) or stock.__name__
    with plan._located():
        written = "optimizer" in plan.model_fields_set
        if era.model.algorithm and written and era.optimizer._algorithm != mine:
            raise PlanError(
                f"is {era.optimizer._algorithm}, but the optimizer that was attached is {mine}",
                "Remove the key, or make the two agree.",
                ("optimizer",),
            )
        if any(planned.has_decay and "weight_decay" not in group for planned, group in pairs):
            raise PlanError(
                f"cannot be honoured, as {mine} has none", "Remove it.", ("weight_decay",)
            )
        maximizes = any(group.get("maximize") for _, group in pairs)
        if any(planned.trust for planned, _ in pairs) and (maximizes or is_lbfgs):
            raise PlanError("does not go with maximize, or with LBFGS", "Remove it.", ("trust",))
        if is_lbfgs and len(pairs) > 1:
            raise PlanError("LBFGS takes one group only", "Give all parameters the same settings.")


def deepspeed_refused() -> PlanError:
    return PlanError(
        "DeepSpeed replaces the optimizer's tensors and takes steps of its own, so it cannot obey "
        "a plan",
        "Shard with FSDP2 instead; in Lightning, that is ModelParallelStrategy.",
    )


def is_called_by(*packages: str) -> bool:
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return any(module.partition(".")[0] in packages for module in modules)


def check_not_under_deepspeed() -> None:
    """Without ZeRO it leaves no mark on the model or the optimizer, so only the caller tells."""
    if is_called_by("deepspeed"):
        raise deepspeed_refused()
