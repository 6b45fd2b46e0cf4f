"""What a torch optimizer cannot honour."""

from __future__ import annotations

import traceback
from collections.abc import Mapping

import torch

from lrplan._errors import PlanError, quote, some
from lrplan._run.era import Era
from lrplan.torch._algorithms import Group, plan_name
from lrplan.torch._groups import Groups
from lrplan.torch._names import Entry, check_not_flattened


def check_plan_suits(stock: type, first: Group, era: Era) -> None:
    """`first` is any of the optimizer's groups."""
    plan, is_lbfgs = era.brief.plan, issubclass(stock, torch.optim.LBFGS)
    planned = [group.track.settings for group in era.groups if not group.track.settings.by_user]
    mine = plan_name(stock, first) or stock.__name__
    with plan._located():
        written = "optimizer" in plan.model_fields_set
        if era.model.algorithm and written and plan.optimizer._algorithm != mine:
            raise PlanError(
                f"is {plan.optimizer._algorithm}, but the optimizer that was attached is {mine}",
                "Remove the key, or make the two agree.",
                ("optimizer",),
            )
        if "weight_decay" not in first and any(each.decay for each in planned):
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


def check_tensors_are_in_use(
    groups: Groups, held: Mapping[str, Entry], era: Era, step: int
) -> None:
    """Refuse to train on when the model, which has `held`, no longer uses the groups' tensors."""
    stale = []
    for name, tensor in groups.named_tensors():
        check_not_flattened(name, tensor)
        if tensor.shape != era.model.by_name[name].shape:
            raise PlanError(
                f"{quote(name)} had the shape {era.model.by_name[name].shape} when the plan was "
                f"bound, and now has {tuple(tensor.shape)}",
                "Build the optimizer after the model is final. Flat buffers, as FSDP1 and "
                "DeepSpeed make them, cannot be used.",
            )
        current = held[name].tensor if name in held else tensor
        if tensor.grad is None and current.grad is not None and not era.group_of(name).frozen(step):
            stale.append(name)
    if stale:
        raise PlanError(
            f"the model no longer uses the optimizer's tensors for {some(stale)}, so they "
            "would never train",
            "Build the optimizer after fully_shard, after replacing layers, and before any "
            "forward pass of a sharded model.",
        )
