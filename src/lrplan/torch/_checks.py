"""What a torch optimizer cannot honour."""

import traceback
from typing import Any

import torch
from torch.optim import Optimizer

from lrplan._errors import PlanError, quote
from lrplan._plan.plan import Plan
from lrplan._run import Era
from lrplan.torch._options import ParamGroup, plan_name
from lrplan.torch._params.groups import ParamGroups
from lrplan.torch._params.names import check_not_flattened

_IGNORES_RATES = {
    torch.optim.Rprop: "Rprop reads its rate only at the first update",
    torch.optim.ASGD: "ASGD applies each rate one update late, and decays it by itself",
}


def check_attachable(optimizer: Any) -> None:
    kind = type(optimizer).__name__
    if not isinstance(optimizer, Optimizer) or any(
        isinstance(vars(optimizer).get(key), Optimizer)
        for key in ("optimizer", "_optimizer", "optim", "base_optimizer")
    ):
        raise PlanError(
            f"{kind} is a wrapper or an engine, or no torch optimizer; its updates would "
            "bypass the plan",
            "Attach the plan to the optimizer itself, before anything wraps it. Engines that "
            "replace the optimizer, such as DeepSpeed, cannot be used.",
        )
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


def check_scales(groups: list[ParamGroup], plan: Plan) -> None:
    scales = plan.layer_decay or any("lr" in rule._settings() for rule in plan.rules)
    if not scales and any(group.get("lr_scale", 1) != 1 for group in groups):
        raise PlanError(
            "the optimizer's groups have an `lr_scale`, as timm's layer decay sets, and the plan "
            "would drop it",
            "Write it in the plan, as `layer_decay` or as rules with `lr_mult`.",
        )


def check_plan_suits(stock: type, first: ParamGroup, era: Era) -> None:
    """`first` is any of the optimizer's groups."""
    plan, is_lbfgs = era.request.plan, issubclass(stock, torch.optim.LBFGS)
    planned = [group for group in era.groups if not group.user_frozen]
    mine = plan_name(stock, first) or stock.__name__
    with plan._located():
        written = "optimizer" in plan.model_fields_set
        if era.model.algorithm and written and era.optimizer._algorithm != mine:
            raise PlanError(
                f"is {era.optimizer._algorithm}, but the optimizer that was attached is {mine}",
                "Remove the key, or make the two agree.",
                ("optimizer",),
            )
        if "weight_decay" not in first and any(each.has_decay for each in planned):
            raise PlanError(
                f"cannot be honoured, as {mine} has none", "Remove it.", ("weight_decay",)
            )
        if any(each.trust for each in planned) and (first.get("maximize") or is_lbfgs):
            raise PlanError("does not go with maximize, or with LBFGS", "Remove it.", ("trust",))
        if is_lbfgs and len(planned) > 1:
            raise PlanError("LBFGS takes one group only", "Give all parameters the same settings.")


def deepspeed_refused() -> PlanError:
    return PlanError(
        "DeepSpeed replaces the optimizer's tensors and takes steps of its own, so it cannot obey "
        "a plan",
        "Shard with FSDP2 instead; in Lightning, that is ModelParallelStrategy.",
    )


def check_not_under_deepspeed() -> None:
    """Without ZeRO it leaves no mark on the model or the optimizer, so only the caller tells."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_globals.get("__name__", "").startswith("deepspeed."):
            raise deepspeed_refused()


def check_shapes(groups: ParamGroups, era: Era) -> None:
    for name, tensor in groups.named_tensors():
        check_not_flattened(name, tensor)
        if tensor.shape != era.model.by_name[name].shape:
            raise PlanError(
                f"{quote(name)} had the shape {era.model.by_name[name].shape} when the plan was "
                f"bound, and now has {tuple(tensor.shape)}",
                "Build the optimizer after the model is final. Flat buffers, as FSDP1 and "
                "DeepSpeed make them, cannot be used.",
            )
