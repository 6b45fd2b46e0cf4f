"""The same updates on the CPU, through torch's fused kernels. Only this file calls those.

One tensor is finished before the next is begun, which keeps it in the cache. That pushes the
interpreter out of it, so all that can be is prepared before the loop. The kernels are private to
torch, so the tests hold every function here equal to its plain twin in `foreach`.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from lrplan._schedules.maths import SCALAR
from lrplan.torch._options import ParamGroup
from lrplan.torch._step.foreach import ADAMS_MOMENTS, ONE, Batch, count_step, start_momentum
from lrplan.torch._step.layout import conform, is_contiguous

_FULL_PRECISION = (torch.float32, torch.float64)
_SMALLEST_DAMPENED_RATE = 1e-9  # below it, 1 - (1 - rate) is no longer the rate


def suits(weight: Tensor, state: dict[str, Any]) -> bool:
    if weight.dtype not in _FULL_PRECISION or type(weight.grad) is not Tensor:
        return False
    return is_contiguous(weight, weight.grad, state) or conform(weight, state)


def _flat(tensor: Any) -> Any:
    return tensor if tensor.ndim == 1 else tensor.as_strided((tensor.numel(),), (1,))


def _norm(flat: Tensor) -> float:
    square = flat.dot(flat).item()  # much faster than vector_norm
    if square == math.inf:
        return float(torch.linalg.vector_norm(flat, dtype=torch.float64))
    return math.sqrt(square)


def gradient_ratios(batch: Batch) -> Iterator[float]:
    """Each is taken only when it is asked for, just before its tensor's update."""
    trust, decay = batch.trust, batch.group.get("weight_decay") or 0
    if trust is None:
        yield from itertools.repeat(1.0, len(batch.weights))
        return
    for weights, grads in [(_flat(weight), _flat(weight.grad)) for weight in batch.weights]:
        weight_norm, grad_norm = _norm(weights), _norm(grads)
        if trust.decay_in_gradient and decay:
            apart = grad_norm**2 + (decay * weight_norm) ** 2
            together = apart + 2 * decay * grads.dot(weights).item()
            # Where the two nearly cancel, only the sum itself tells what is left.
            exact = together > 0.01 * apart
            grad_norm = math.sqrt(together) if exact else _norm(grads.add(weights, alpha=decay))
        yield trust.of_gradient(weight_norm, grad_norm, decay, SCALAR)


def sgd(batch: Batch, rate_in_momentum: bool) -> Iterator[float]:
    """Update the tensors, and give the ratio of each."""
    group, peak = batch.group, float(batch.group["lr"])
    momentum, decay, nesterov = group["momentum"], group["weight_decay"], group["nesterov"]
    kernel = functools.partial(
        torch._fused_sgd_, weight_decay=decay, momentum=momentum, nesterov=nesterov, maximize=False
    )
    jobs: list[tuple[Any, Any, bool, list[Tensor]]] = [
        (weight, weight.grad, start_momentum(weight, state), [state["momentum_buffer"]])
        if momentum
        else (weight, weight.grad, False, [])
        for weight, state in zip(batch.weights, batch.states, strict=True)
    ]
    for (weight, grad, fresh, buffers), ratio in zip(jobs, gradient_ratios(batch), strict=True):
        rate = peak * ratio
        if not (rate_in_momentum and momentum):
            dampening = group["dampening"]
            kernel([weight], [grad], buffers, lr=rate, dampening=dampening, is_first_step=fresh)
        elif nesterov or rate < _SMALLEST_DAMPENED_RATE:
            buffers[0].mul_(momentum).add_(grad, alpha=rate).add_(weight, alpha=rate * decay)
            if nesterov:
                weight.mul_(1 - rate * decay).sub_(grad, alpha=rate)
            weight.sub_(buffers[0], alpha=momentum if nesterov else 1)
        else:
            # v = mu v + (1 - dampening) g; w -= lr v: so the dampening can carry the rate.
            kernel([weight], [grad], buffers, lr=1.0, dampening=1 - rate, is_first_step=False)
        yield ratio


Call = tuple[ParamGroup, list[Tensor], list[Tensor], list[Any]]


def call_for(group: ParamGroup, states: Any, is_sgd: bool) -> Call | None:
    """A group's tensors for `adam` or `plain_sgd`, or None if it needs the stock step's care."""
    weights = [weight for weight in group["params"] if weight.grad is not None]
    grads, own = [weight.grad for weight in weights], [states.get(w, {}) for w in weights]
    if not group["fused"] or group.get("amsgrad") or type(group["lr"]) is not float:
        return None
    needed = "exp_avg" if not is_sgd else "momentum_buffer" if group["momentum"] else None
    for weight, grad, state in zip(weights, grads, own, strict=True):
        plain = type(grad) is Tensor and grad.is_cpu and grad.dtype is torch.float32
        if not plain or grad.is_sparse or not is_contiguous(weight, grad, state):
            return None
        if needed and state.get(needed) is None:
            return None
    return group, weights, grads, own


@torch.no_grad()
def plain_sgd(calls: list[Call]) -> None:
    for group, weights, grads, states in calls:
        torch._fused_sgd_(
            weights,
            grads,
            [state["momentum_buffer"] for state in states] if group["momentum"] else [],
            weight_decay=group["weight_decay"],
            momentum=group["momentum"],
            lr=group["lr"],
            dampening=group["dampening"],
            nesterov=group["nesterov"],
            maximize=group["maximize"],
            is_first_step=False,
        )


@torch.no_grad()
def adam(calls: list[Call]) -> None:
    if counts := [state["step"] for *_, states in calls for state in states]:
        torch._foreach_add_(counts, ONE, alpha=1)
    for group, weights, grads, states in calls:
        kernel = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
        _adam(kernel, group, group["lr"], group["weight_decay"])(weights, grads, *_lists(states))


class Scratch:
    """A buffer for each type, as large as the largest tensor, that serves them all in turn."""

    def __init__(self) -> None:
        self._buffers: dict[torch.dtype, Tensor] = {}

    def take(self, tensors: list[Tensor]) -> list[Tensor]:
        """For each tensor, a flat one of its size and type. They overlap, and must stay finite."""
        sorts = [(tensor.numel(), tensor.dtype) for tensor in tensors]
        views = {}
        for size, dtype in sorted(set(sorts), key=lambda sort: -sort[0]):
            if dtype not in self._buffers or len(self._buffers[dtype]) < size:
                self._buffers.pop(dtype, None)  # frees the old one first
                self._buffers[dtype] = torch.zeros(size, dtype=dtype, device="cpu")
            views[size, dtype] = self._buffers[dtype][:size]
        return [views[sort] for sort in sorts]


def lamb(batch: Batch, scratch: Scratch) -> Iterator[float]:
    """Update the tensors, and give the ratio of each."""
    group, trust, grads = batch.group, batch.trust, [weight.grad for weight in batch.weights]
    rate, decay = float(group["lr"]), group["weight_decay"]
    count_step(batch.weights, batch.states, ADAMS_MOMENTS)
    if trust is None:
        _adam(torch._fused_adamw_, group, rate, decay)(batch.weights, grads, *_lists(batch.states))
        yield from itertools.repeat(1.0, len(grads))
        return
    # At rate 1 and decay 1, the kernel replaces its target by minus Adam's update.
    kernel, flats = _adam(torch._fused_adamw_, group, 1.0, 1.0), list(map(_flat, batch.weights))
    moments = [_lists([state]) for state in batch.states]
    for weights, descent, grad, own in zip(flats, scratch.take(flats), grads, moments, strict=True):
        kernel([descent], [grad], *own)
        if decay:
            descent.sub_(weights, alpha=decay)
        descent_norm = _norm(descent)
        ratio = trust.of_update(_norm(weights), descent_norm, SCALAR)
        weights.add_(descent, alpha=rate * ratio)
        if not math.isfinite(descent_norm):
            descent.zero_()  # or it would spread to the next tensor
        yield ratio


def _lists(states: list[dict[str, Any]]) -> tuple[list[Tensor], ...]:
    """The states as Adam's kernels take them."""
    return (
        [state["exp_avg"] for state in states],
        [state["exp_avg_sq"] for state in states],
        [],
        [state["step"] for state in states],
    )


def _adam(kernel: Any, group: ParamGroup, rate: float, decay: float) -> Callable[..., None]:
    return functools.partial(
        kernel,
        lr=rate,
        beta1=group["betas"][0],
        beta2=group["betas"][1],
        weight_decay=decay,
        eps=group["eps"],
        amsgrad=False,
        maximize=group.get("maximize", False),
    )
