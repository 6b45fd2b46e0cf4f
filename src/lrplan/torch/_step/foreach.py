"""Updates with trust ratios or the rate inside the momentum, in plain multi-tensor operations.

The ratios stay on the tensors' device, so nothing here waits for it. Sharded tensors are worked
on shard by shard, after one collective for all their norms.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from lrplan._updates.trust import TrustRatio
from lrplan.torch._options import ParamGroup
from lrplan.torch._ranks import is_sharded, local

ONE = torch.tensor(1.0, device="cpu")  # a bare 1 would be wrapped anew for each tensor


class Batch(NamedTuple):
    """The tensors of one group that have a gradient."""

    group: ParamGroup
    trust: TrustRatio | None
    names: list[str]
    weights: list[Tensor]
    states: list[dict[str, Any]]

    def shards(self) -> tuple[list[Tensor], list[Tensor]]:
        grads: list[Any] = [
            w.grad.redistribute(placements=w.placements) if is_sharded(w) else w.grad  # type: ignore[union-attr,attr-defined]
            for w in self.weights
        ]
        return list(map(local, self.weights)), list(map(local, grads))

    def only(self, indices: list[int]) -> Batch:
        return self._replace(
            names=[self.names[index] for index in indices],
            weights=[self.weights[index] for index in indices],
            states=[self.states[index] for index in indices],
        )

    def moments(self, key: str) -> list[Tensor]:
        return [local(state[key]) for state in self.states]


Ratios = list[Tensor | None]  # for each batch, its tensors' ratios


def gradient_ratios(batches: Sequence[Batch]) -> Ratios:
    """The ratios of `trust`, which compare the weights with their gradients."""
    norms = []
    for batch in batches:
        weights, grads = batch.shards()
        decay = batch.group.get("weight_decay") or 0
        if batch.trust and batch.trust.decay_in_gradient and decay:
            grads = list(torch._foreach_add(grads, weights, alpha=decay))
        norms.append(_norms(weights, grads) if batch.trust else None)
    ratios: Ratios = []
    for batch, pair in zip(batches, _whole(batches, norms), strict=True):
        if pair is None or batch.trust is None:
            ratios.append(None)
        else:
            decay = batch.group.get("weight_decay") or 0
            ratios.append(batch.trust.of_gradient(pair[0], pair[1], decay, _Tensors))
    return ratios


class _Tensors:
    where = staticmethod(torch.where)
    minimum = staticmethod(torch.clamp_max)
    maximum = staticmethod(torch.clamp_min)


def _norms(weights: list[Tensor], others: list[Tensor]) -> Tensor:
    """Two rows of norms, taken in float32 or better."""
    dtype = torch.float64 if any(w.dtype == torch.float64 for w in weights) else torch.float32
    norms = torch._foreach_norm([*weights, *others], 2, dtype=dtype)
    return torch.stack([norm.to(norms[0].device) for norm in norms]).view(2, -1)


def _whole(batches: Sequence[Batch], norms: Ratios) -> Ratios:
    """Turn the norms of shards into those of whole tensors, in place."""
    by_mesh = defaultdict(list)
    for batch, pair in zip(batches, norms, strict=True):
        for column, weight in enumerate(batch.weights if pair is not None else ()):
            if is_sharded(weight):
                by_mesh[weight.device_mesh].append((pair[:, column], _copies(weight)))  # type: ignore[attr-defined,index]
    for mesh, columns in by_mesh.items():
        squares = torch.stack([column.square() / copies for column, copies in columns])
        spans_the_world = mesh.size() == dist.get_world_size()
        for group in [None] if spans_the_world else mesh.get_all_groups():
            dist.all_reduce(squares, group=group)
        torch._foreach_copy_([column for column, _ in columns], list(squares.sqrt()))
    return norms


def _copies(weight: Any) -> int:
    placed = enumerate(weight.placements)
    return math.prod(weight.device_mesh.size(axis) for axis, how in placed if how.is_replicate())


def _scale_(tensors: list[Tensor], rate: Any, ratios: Tensor | None) -> None:
    if ratios is None:
        torch._foreach_mul_(tensors, rate)
    else:
        factors = zip(ratios * rate, tensors, strict=True)
        torch._foreach_mul_(tensors, [factor.to(tensor.device) for factor, tensor in factors])


def start_momentum(weight: Tensor, state: dict[str, Any]) -> bool:
    """Give a tensor its buffer if it has none, and say whether that was so."""
    if fresh := state.get("momentum_buffer") is None:
        state["momentum_buffer"] = torch.zeros_like(weight)
    return fresh


def sgd(batches: Sequence[Batch], rate_in_momentum: bool) -> Ratios:
    all_ratios = gradient_ratios(batches)
    for batch, ratios in zip(batches, all_ratios, strict=True):
        group, (weights, grads) = batch.group, batch.shards()
        steps = list(torch._foreach_add(grads, weights, alpha=group["weight_decay"]))
        if rate_in_momentum:
            _scale_(steps, group["lr"], ratios)
        if momentum := group["momentum"]:
            fresh = list(map(start_momentum, batch.weights, batch.states))
            buffers = batch.moments("momentum_buffer")
            torch._foreach_mul_(buffers, momentum)
            if group["dampening"]:  # as in torch, it spares a tensor's first step
                torch._foreach_mul_(steps, [1.0 if f else 1.0 - group["dampening"] for f in fresh])
            torch._foreach_add_(buffers, steps)
            if group["nesterov"]:
                torch._foreach_add_(steps, buffers, alpha=momentum)
            else:
                torch._foreach_copy_(steps, buffers)
        if not rate_in_momentum:
            _scale_(steps, group["lr"], ratios)
        torch._foreach_sub_(weights, steps)
    return all_ratios


def rmsprop(batches: Sequence[Batch]) -> Ratios:
    all_ratios = gradient_ratios(batches)
    for batch, ratios in zip(batches, all_ratios, strict=True):
        group, (weights, grads) = batch.group, batch.shards()
        count_step(
            batch, ("square_avg", "momentum_buffer") if group["momentum"] else ("square_avg",)
        )
        steps = list(torch._foreach_add(grads, weights, alpha=group["weight_decay"]))
        squares = batch.moments("square_avg")
        torch._foreach_mul_(squares, group["alpha"])
        torch._foreach_addcmul_(squares, steps, steps, 1 - group["alpha"])
        roots = torch._foreach_sqrt(squares)
        torch._foreach_add_(roots, group["eps"])
        torch._foreach_div_(steps, roots)
        if group["momentum"]:
            buffers = batch.moments("momentum_buffer")
            torch._foreach_mul_(buffers, group["momentum"])
            torch._foreach_add_(buffers, steps)
            torch._foreach_copy_(steps, buffers)
        _scale_(steps, group["lr"], ratios)
        torch._foreach_sub_(weights, steps)
    return all_ratios


def count_step(batch: Batch, moments: Sequence[str] = ("exp_avg", "exp_avg_sq")) -> None:
    """Count an update for each tensor, and give it these moments at its first."""
    for weight, state in zip(batch.weights, batch.states, strict=True):
        if not state:
            state["step"] = torch.zeros((), dtype=torch.float32, device="cpu")
            state.update({key: torch.zeros_like(weight) for key in moments})
        elif not state["step"].is_cpu:  # a trainer moved it; on the host, reading it costs nothing
            state["step"] = state["step"].cpu()
    torch._foreach_add_([state["step"] for state in batch.states], ONE, alpha=1)


def lamb(batches: Sequence[Batch]) -> Ratios:
    updates = [_adamw_updates(batch) for batch in batches]
    norms = [
        _norms(list(map(local, batch.weights)), steps) if batch.trust else None
        for batch, steps in zip(batches, updates, strict=True)
    ]
    all_ratios: Ratios = []
    for batch, steps, pair in zip(batches, updates, _whole(batches, norms), strict=True):
        ratios = None
        if batch.trust and pair is not None:
            ratios = batch.trust.of_update(pair[0], pair[1], _Tensors)
        _scale_(steps, batch.group["lr"], ratios)
        torch._foreach_sub_(list(map(local, batch.weights)), steps)
        all_ratios.append(ratios)
    return all_ratios


def _adamw_updates(batch: Batch) -> list[Tensor]:
    count_step(batch)
    (beta1, beta2), (weights, grads) = batch.group["betas"], batch.shards()
    means, squares = batch.moments("exp_avg"), batch.moments("exp_avg_sq")
    counts = [float(state["step"]) for state in batch.states]
    torch._foreach_lerp_(means, grads, 1 - beta1)
    torch._foreach_mul_(squares, beta2)
    torch._foreach_addcmul_(squares, grads, grads, 1 - beta2)
    # In float16, 1 / eps overflows.
    steps = [square.float() if square.dtype == torch.float16 else square for square in squares]
    steps = list(torch._foreach_sqrt(steps))
    torch._foreach_div_(steps, [math.sqrt(1 - beta2**count) for count in counts])
    torch._foreach_add_(steps, batch.group["eps"])
    torch._foreach_mul_(steps, [1 - beta1**count for count in counts])
    torch._foreach_reciprocal_(steps)
    torch._foreach_mul_(steps, means)
    torch._foreach_add_(steps, weights, alpha=batch.group["weight_decay"])
    return steps
