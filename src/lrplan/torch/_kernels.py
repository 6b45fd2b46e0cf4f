"""The same updates on the CPU, through torch's fused kernels. Only this file calls those.

One tensor is finished before the next is begun, which keeps it in the cache. The kernels are
private to torch, so the tests hold every function here equal to its plain twin in `_trust`.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from lrplan._run.trust import TrustRatio
from lrplan._schedules.maths import SCALAR
from lrplan.torch._algorithms import Group
from lrplan.torch._layout import conform, is_contiguous
from lrplan.torch._trust import count_adam_step, start_momentum

_ONE = torch.tensor(1.0, device="cpu")
_FULL_PRECISION = (torch.float32, torch.float64)
_SMALLEST_DAMPENED_RATE = 1e-9  # below it, 1 - (1 - rate) is no longer the rate


def suits(weight: Tensor, state: dict[str, Any]) -> bool:
    if weight.dtype not in _FULL_PRECISION or type(weight.grad) is not Tensor:
        return False
    return is_contiguous(weight, weight.grad, state) or conform(weight, state)


def _flat(tensor: Tensor) -> Tensor:
    return tensor if tensor.ndim == 1 else tensor.as_strided((tensor.numel(),), (1,))


def _norm(flat: Tensor) -> float:
    square = flat.dot(flat).item()  # much faster than vector_norm
    if square == math.inf:
        return float(torch.linalg.vector_norm(flat, dtype=torch.float64))
    return math.sqrt(square)


def gradient_ratio(weight: Any, group: Group, trust: TrustRatio) -> float:
    weights, grads, decay = _flat(weight), _flat(weight.grad), group.get("weight_decay") or 0
    weight_norm, grad_norm = _norm(weights), _norm(grads)
    if trust.decay_in_gradient and decay:
        apart = grad_norm**2 + (decay * weight_norm) ** 2
        together = apart + 2 * decay * grads.dot(weights).item()
        # Where the two nearly cancel, only the sum itself tells what is left.
        exact = together > 0.01 * apart
        grad_norm = math.sqrt(together) if exact else _norm(grads.add(weights, alpha=decay))
    return float(trust.of_gradient(weight_norm, grad_norm, decay, SCALAR))


def sgd(
    weight: Any, state: dict[str, Any], group: Group, ratio: float, rate_in_momentum: bool
) -> None:
    rate, momentum, decay = float(group["lr"]) * ratio, group["momentum"], group["weight_decay"]
    fresh = bool(momentum) and start_momentum(weight, state)
    buffers = [state["momentum_buffer"]] if momentum else []
    options = {"lr": rate, "dampening": group["dampening"], "is_first_step": fresh}
    if rate_in_momentum and momentum:
        if group["nesterov"] or rate < _SMALLEST_DAMPENED_RATE:
            buffers[0].mul_(momentum).add_(weight.grad, alpha=rate).add_(weight, alpha=rate * decay)
            if group["nesterov"]:
                weight.mul_(1 - rate * decay).sub_(weight.grad, alpha=rate)
            weight.sub_(buffers[0], alpha=momentum if group["nesterov"] else 1)
            return
        # v = mu v + (1 - dampening) g; w -= lr v: so the dampening can carry the rate.
        options = {"lr": 1.0, "dampening": 1 - rate, "is_first_step": False}
    torch._fused_sgd_(
        [weight],
        [weight.grad],
        buffers,
        weight_decay=decay,
        momentum=momentum,
        nesterov=group["nesterov"],
        maximize=False,
        **options,
    )


AdamCall = tuple[Group, list[Tensor], list[Tensor], list[dict[str, Any]]]


def adam_call(group: Group, states: Any) -> AdamCall | None:
    """A group's tensors for `adam`, or None if it needs any of the stock step's care."""
    weights = [weight for weight in group["params"] if weight.grad is not None]
    grads, own = [weight.grad for weight in weights], list(map(states.get, weights))
    if not group["fused"] or group["amsgrad"] or type(group["lr"]) is not float or not all(own):
        return None
    for weight, grad, state in zip(weights, grads, own, strict=True):
        plain = type(grad) is Tensor and grad.is_cpu and grad.dtype is torch.float32
        if not (plain and is_contiguous(weight, grad, state)):
            return None
    return group, weights, grads, own


@torch.no_grad()
def adam(calls: list[Any]) -> None:
    torch._foreach_add_([state["step"] for *_, states in calls for state in states], _ONE, alpha=1)
    for group, weights, grads, states in calls:
        if weights:
            kernel = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
            _adam(kernel, weights, grads, states, group, group["lr"], group["weight_decay"])


class Scratch:
    """One buffer, as large as the largest tensor, that serves them all in turn."""

    def __init__(self) -> None:
        self._buffer = torch.empty(0)

    def __reduce__(self) -> tuple[Any, ...]:
        return Scratch, ()

    def take(self, like: Tensor) -> Tensor:
        if self._buffer.dtype != like.dtype or len(self._buffer) < like.numel():
            self._buffer = like.new_empty(0)  # frees the old one first
            self._buffer = like.new_empty(like.numel())
        return self._buffer[: like.numel()]


def lamb(
    weight: Any, state: dict[str, Any], group: Group, trust: TrustRatio | None, scratch: Scratch
) -> float:
    count_adam_step(weight, state)
    rate, decay = float(group["lr"]), group["weight_decay"]
    if trust is None:
        _adam(torch._fused_adamw_, [weight], [weight.grad], [state], group, rate, decay)
        return 1.0
    weights = _flat(weight)
    descent = torch.mul(weights, -decay, out=scratch.take(weight))
    weight_norm = _norm(weights)
    # A step at rate 1 leaves minus the whole update in `descent`.
    _adam(torch._fused_adamw_, [descent], [weight.grad], [state], group, 1.0, 0.0)
    ratio = float(trust.of_update(weight_norm, _norm(descent), SCALAR))
    weights.add_(descent, alpha=rate * ratio)
    return ratio


def _adam(
    kernel: Any,
    targets: list[Tensor],
    grads: list[Any],
    states: list[dict[str, Any]],
    group: Group,
    rate: float,
    decay: float,
) -> None:
    kernel(
        targets,
        grads,
        [state["exp_avg"] for state in states],
        [state["exp_avg_sq"] for state in states],
        [],
        [state["step"] for state in states],
        lr=rate,
        beta1=group["betas"][0],
        beta2=group["betas"][1],
        weight_decay=decay,
        eps=group["eps"],
        amsgrad=False,
        maximize=group.get("maximize", False),
    )
