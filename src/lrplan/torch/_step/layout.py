"""Making tensors fit torch's fused kernels, which check neither layouts nor missing buffers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lrplan.torch._options import ParamGroup
from lrplan.torch._ranks import is_sharded

_HALF = (torch.bfloat16, torch.float16)


def like(weight: Tensor, other: Tensor) -> Tensor:
    """`other`, laid out in memory as `weight` is."""
    if is_sharded(weight) and is_sharded(other) and other.placements != weight.placements:  # type: ignore[attr-defined]
        return other.redistribute(placements=weight.placements)  # type: ignore[attr-defined,no-any-return]
    if other.stride() == weight.stride() or other.is_sparse or is_sharded(weight):
        return other
    return torch.empty_like(weight, dtype=other.dtype, device=other.device).copy_(other)


def is_contiguous(weight: Tensor, grad: Tensor, state: dict[str, Any]) -> bool:
    if not (grad.is_contiguous() and weight.is_contiguous()):
        return False
    # The moments keep the layout that the weight had when they were made.
    moment = state.get("exp_avg", state.get("momentum_buffer"))
    return moment is None or bool(moment.is_contiguous())


def conform(weight: Tensor, state: dict[str, Any]) -> bool:
    """Give the gradient and the moments the weight's layout. False if that has gaps."""
    assert weight.grad is not None
    if is_sharded(weight):
        return True
    if weight.grad.is_sparse or not _is_dense(weight):
        return False
    weight.grad = like(weight, weight.grad)
    conform_state(weight, state)
    return True


def conform_state(weight: Tensor, state: dict[str, Any]) -> None:
    for key, value in state.items():
        if isinstance(value, Tensor) and value.shape == weight.shape:
            state[key] = like(weight, value)


def _is_dense(tensor: Tensor) -> bool:
    span = 1 + sum(
        (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return span == tensor.numel() or not tensor.numel()


def step_fitted(optimizer: torch.optim.Optimizer, step: Callable[[], Any]) -> Any:
    """Run the stock step, unfused for the groups that its kernels would get wrong."""
    unfit = _unfit_for_fusing(optimizer)
    for group in unfit:
        group["fused"] = None
    try:
        return step()
    finally:
        for group in unfit:
            group["fused"] = True


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _unfit_for_fusing(optimizer: torch.optim.Optimizer) -> list[ParamGroup]:
    """The fused groups that must take this update unfused."""
    unfit = []
    is_sgd = isinstance(optimizer, torch.optim.SGD)
    for group in optimizer.param_groups:
        if not group.get("fused"):
            continue
        for weight in group["params"]:
            if (grad := weight.grad) is None:
                continue
            state = optimizer.state.get(weight, {})
            if not is_contiguous(weight, grad, state) and not conform(weight, state):
                unfit.append(group)
                break
        else:
            if is_sgd and not _suits_fused_sgd(group, optimizer.state):
                unfit.append(group)
    return unfit


def _suits_fused_sgd(group: ParamGroup, state: Any) -> bool:
    weights = [weight for weight in group["params"] if weight.grad is not None]
    # On the CPU the kernel leaves most of a half-precision tensor as it was.
    if any(weight.dtype in _HALF and weight.is_cpu for weight in weights):
        return False
    if any(map(is_sharded, weights)):  # DTensor does not know the kernel
        return False
    # It takes the first step of all its tensors, or of none.
    begun = {state.get(weight, {}).get("momentum_buffer") is not None for weight in weights}
    return len(begun) < 2 or not group["momentum"]
