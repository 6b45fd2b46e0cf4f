"""Updates with trust ratios or the rate inside the momentum, in plain multi-tensor operations.

Each operation takes the tensors of all the groups that agree in the numbers that it needs. The
ratios stay on the tensors' device, so nothing here waits for it. Sharded tensors are worked on
shard by shard, after one collective for all their norms.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from lrplan._updates.trust import TrustRatio
from lrplan.torch._options import ParamGroup
from lrplan.torch._ranks import is_sharded, local, mesh_of, sum_over_mesh

ONE = torch.tensor(1.0, device="cpu")  # a bare 1 would be wrapped anew for each tensor


class Batch(NamedTuple):
    """The tensors of one group that have a gradient."""

    group: ParamGroup
    trust: TrustRatio | None
    names: list[str]
    weights: list[Tensor]
    states: list[dict[str, Any]]

    def only(self, indices: list[int]) -> Batch:
        return self._replace(
            names=[self.names[index] for index in indices],
            weights=[self.weights[index] for index in indices],
            states=[self.states[index] for index in indices],
        )


Ratios = dict[str, Tensor]  # by name, of the tensors that have one


@dataclass(slots=True)
class _Job:
    """One tensor on its way through an update. All but `whole` are this rank's shards."""

    group: ParamGroup
    trust: Any
    name: str
    state: dict[str, Any]
    whole: Any
    weight: Tensor
    step: Tensor  # the gradient, which must not be written to; later, what is subtracted
    decay: float
    ratio: Any = None
    rate: Any = None  # with the ratio


def _jobs(batches: Sequence[Batch]) -> list[_Job]:
    return [
        _Job(group, trust, name, state, w, local(w), _gradient(w), group.get("weight_decay") or 0)
        for group, trust, names, weights, states in batches
        for name, w, state in zip(names, weights, states, strict=True)
    ]


def _gradient(weight: Any) -> Any:
    if is_sharded(weight) and weight.grad.placements != weight.placements:
        return local(weight.grad.redistribute(placements=weight.placements))
    return local(weight.grad)


def _ratios(jobs: list[_Job]) -> Ratios:
    return {job.name: job.ratio for job in jobs if job.trust}


_Key = TypeVar("_Key", bound=Hashable)


def _by(jobs: Iterable[_Job], key: Callable[[_Job], _Key]) -> Iterable[tuple[_Key, list[_Job]]]:
    alike: dict[_Key, list[_Job]] = {}
    for job in jobs:
        alike.setdefault(key(job), []).append(job)
    return alike.items()


def _alike(jobs: list[_Job], *options: str) -> Iterator[tuple[ParamGroup, list[_Job]]]:
    """Those that share the options. One kernel takes only tensors of one device and type."""

    def key(job: _Job) -> Hashable:
        values = (job.group.get(option) for option in options)
        hashable = (tuple(value) if isinstance(value, list) else value for value in values)
        return job.weight.device, job.weight.dtype, *hashable

    return ((some[0].group, some) for _, some in _by(jobs, key))


def _weights(jobs: list[_Job]) -> list[Tensor]:
    return [job.weight for job in jobs]


def _steps(jobs: list[_Job]) -> list[Tensor]:
    return [job.step for job in jobs]


def _moments(jobs: list[_Job], key: str) -> list[Tensor]:
    return [local(job.state[key]) for job in jobs]


def _add_decay(jobs: list[_Job]) -> None:
    """Replace the gradients by copies that hold the decay."""
    for group, some in _alike(jobs, "weight_decay"):
        sums = torch._foreach_add(_steps(some), _weights(some), alpha=group["weight_decay"])
        for job, total in zip(some, sums, strict=True):
            job.step = total


class _Tensors:
    where = staticmethod(torch.where)
    minimum = staticmethod(torch.clamp_max)
    maximum = staticmethod(torch.clamp_min)


def _find_ratios(jobs: list[_Job], of_update: bool = False) -> None:
    """Compare the weights with the steps as they are now."""
    trusted = (job for job in jobs if job.trust)
    for _, together in _by(trusted, lambda j: (j.weight.device, j.weight.dtype, mesh_of(j.whole))):
        by_trust = _by(together, lambda job: job.trust)
        norms = _norms([job for _, some in by_trust for job in some])
        sizes = [len(some) for _, some in by_trust]
        for (trust, some), (above, below) in zip(
            by_trust, torch.split(norms, sizes, 1), strict=True
        ):
            if of_update:
                ratios = trust.of_update(above, below, _Tensors)
            else:
                decays = _vector([job.decay for job in some], above)
                ratios = trust.of_gradient(above, below, decays, _Tensors)
            rates = ratios * _vector([job.group["lr"] for job in some], ratios)
            for job, ratio, rate in zip(some, ratios.unbind(), rates.unbind(), strict=True):
                job.ratio, job.rate = ratio, rate


def _vector(values: list[Any], like: Tensor) -> Any:
    """It is made on the device, since a copy from the host would wait for that."""
    if len(distinct := set(values)) == 1:
        return values[0]
    one = like.new_ones(())
    made = {v: one * (v.reshape(()) if isinstance(v, Tensor) else v) for v in distinct}
    return torch.stack([made[value] for value in values])


def _norms(jobs: list[_Job]) -> Tensor:
    """Two rows, for the whole weights and steps, taken in float32 or better."""
    dtype = torch.promote_types(jobs[0].weight.dtype, torch.float32)
    norms = torch._foreach_norm([*_weights(jobs), *_steps(jobs)], 2, dtype=dtype)
    rows = torch.stack(norms).view(2, -1)
    if (mesh := mesh_of(jobs[0].whole)) is None:
        return rows
    copies = _vector([_copies(job.whole) for job in jobs], rows)
    return sum_over_mesh(rows.square() / copies, mesh).sqrt()


def _copies(weight: Any) -> int:
    placed = enumerate(weight.placements)
    return math.prod(weight.device_mesh.size(axis) for axis, how in placed if how.is_replicate())


def _decay_and_find_ratios(jobs: list[_Job]) -> None:
    """For the algorithms whose decay is a part of the gradient."""
    _find_ratios([job for job in jobs if job.trust and not job.trust.decay_in_gradient])
    _add_decay(jobs)
    _find_ratios([job for job in jobs if job.trust and job.trust.decay_in_gradient])


def _find_gradient_ratios(jobs: list[_Job]) -> None:
    decayed = [job for job in jobs if job.trust and job.trust.decay_in_gradient and job.decay]
    grads = _steps(decayed)
    _add_decay(decayed)
    _find_ratios(jobs)
    for job, grad in zip(decayed, grads, strict=True):
        job.step = grad


def gradient_ratios(batches: Sequence[Batch]) -> Ratios:
    """The ratios of `trust`, which compare the weights with their gradients."""
    _find_gradient_ratios(jobs := _jobs(batches))
    return _ratios(jobs)


def _apply_rates(jobs: list[_Job]) -> None:
    if trusted := [job for job in jobs if job.trust]:
        torch._foreach_mul_(_steps(trusted), [job.rate for job in trusted])
    for group, some in _alike([job for job in jobs if not job.trust], "lr"):
        torch._foreach_mul_(_steps(some), group["lr"])


def _descend(jobs: list[_Job]) -> None:
    for _, some in _alike(jobs):
        torch._foreach_sub_(_weights(some), _steps(some))


def start_momentum(weight: Tensor, state: dict[str, Any]) -> bool:
    """Give a tensor its buffer if it has none, and say whether that was so."""
    if fresh := state.get("momentum_buffer") is None:
        state["momentum_buffer"] = torch.zeros_like(weight)
    return fresh


def sgd(batches: Sequence[Batch], rate_in_momentum: bool) -> Ratios:
    _decay_and_find_ratios(jobs := _jobs(batches))
    if rate_in_momentum:
        _apply_rates(jobs)
    for group, some in _alike(jobs, "momentum", "dampening", "nesterov"):
        if not (momentum := group["momentum"]):
            continue
        fresh = [start_momentum(job.whole, job.state) for job in some]
        steps, buffers = _steps(some), _moments(some, "momentum_buffer")
        torch._foreach_mul_(buffers, momentum)
        if group["dampening"]:  # as in torch, it spares a tensor's first step
            torch._foreach_mul_(steps, [1.0 if f else 1.0 - group["dampening"] for f in fresh])
        torch._foreach_add_(buffers, steps)
        if group["nesterov"]:
            torch._foreach_add_(steps, buffers, alpha=momentum)
        else:
            torch._foreach_copy_(steps, buffers)
    if not rate_in_momentum:
        _apply_rates(jobs)
    _descend(jobs)
    return _ratios(jobs)


def rmsprop(batches: Sequence[Batch]) -> Ratios:
    _decay_and_find_ratios(jobs := _jobs(batches))
    for group, some in _alike(jobs, "alpha", "eps", "momentum", "centered"):
        optional = {"momentum_buffer": group["momentum"], "grad_avg": group["centered"]}
        _count_step(some, ["square_avg", *(key for key, used in optional.items() if used)])
        steps, squares = _steps(some), _moments(some, "square_avg")
        torch._foreach_mul_(squares, group["alpha"])
        torch._foreach_addcmul_(squares, steps, steps, 1 - group["alpha"])
        if group["centered"]:
            torch._foreach_lerp_(means := _moments(some, "grad_avg"), steps, 1 - group["alpha"])
            squares = list(torch._foreach_addcmul(squares, means, means, -1))  # noqa: SLF001
        roots = torch._foreach_sqrt(squares)
        torch._foreach_add_(roots, group["eps"])
        torch._foreach_div_(steps, roots)
        if group["momentum"]:
            buffers = _moments(some, "momentum_buffer")
            torch._foreach_mul_(buffers, group["momentum"])
            torch._foreach_add_(buffers, steps)
            torch._foreach_copy_(steps, buffers)
    _apply_rates(jobs)
    _descend(jobs)
    return _ratios(jobs)


ADAMS_MOMENTS = ("exp_avg", "exp_avg_sq")


def count_step(
    weights: list[Tensor], states: list[dict[str, Any]], moments: Sequence[str]
) -> list[Tensor]:
    """Count an update for each tensor, and give it these moments at its first."""
    for weight, state in zip(weights, states, strict=True):
        if not state:
            state["step"] = torch.zeros((), dtype=torch.float32, device="cpu")
            state.update({key: torch.zeros_like(weight) for key in moments})
        elif not state["step"].is_cpu:  # a trainer moved it; on the host, reading it costs nothing
            state["step"] = state["step"].cpu()
    counts = [state["step"] for state in states]
    torch._foreach_add_(counts, ONE, alpha=1)
    return counts


def _count_step(jobs: list[_Job], moments: Sequence[str]) -> list[Tensor]:
    return count_step([job.whole for job in jobs], [job.state for job in jobs], moments)


def adam(batches: Sequence[Batch]) -> Ratios:
    """Adam, AdamW and AMSGrad under `trust`."""
    _find_gradient_ratios(jobs := _jobs(batches))
    _add_decay([job for job in jobs if job.decay and not job.group["decoupled_weight_decay"]])
    _adams_steps(jobs)
    _decouple_decay([job for job in jobs if job.group["decoupled_weight_decay"]])
    _apply_rates(jobs)
    _descend(jobs)
    return _ratios(jobs)


def lamb(batches: Sequence[Batch]) -> Ratios:
    _adams_steps(jobs := _jobs(batches))
    _decouple_decay(jobs)
    _find_ratios(jobs, of_update=True)
    _apply_rates(jobs)
    _descend(jobs)
    return _ratios(jobs)


def _adams_steps(jobs: list[_Job]) -> None:
    for group, some in _alike(jobs, "betas", "eps", "amsgrad"):
        highest = ["max_exp_avg_sq"] if group.get("amsgrad") else []
        counts = torch.stack(_count_step(some, [*ADAMS_MOMENTS, *highest])).tolist()
        (beta1, beta2), grads = map(float, group["betas"]), _steps(some)
        means, squares = (_moments(some, key) for key in ADAMS_MOMENTS)
        torch._foreach_lerp_(means, grads, 1 - beta1)
        torch._foreach_mul_(squares, beta2)
        torch._foreach_addcmul_(squares, grads, grads, 1 - beta2)
        if highest:
            torch._foreach_maximum_(so_far := _moments(some, "max_exp_avg_sq"), squares)
            squares = so_far
        if squares[0].dtype == torch.float16:  # in which 1 / eps overflows
            steps = [torch.empty_like(square, dtype=torch.float32) for square in squares]
            torch._foreach_copy_(steps, squares)
            torch._foreach_sqrt_(steps)
        else:
            steps = list(torch._foreach_sqrt(squares))
        torch._foreach_div_(steps, [math.sqrt(1 - beta2**count) for count in counts])
        torch._foreach_add_(steps, group["eps"])
        torch._foreach_mul_(steps, [1 - beta1**count for count in counts])
        torch._foreach_reciprocal_(steps)
        torch._foreach_mul_(steps, means)
        for job, step in zip(some, steps, strict=True):
            job.step = step


def _decouple_decay(jobs: list[_Job]) -> None:
    for group, some in _alike([job for job in jobs if job.decay], "weight_decay"):
        torch._foreach_add_(_steps(some), _weights(some), alpha=group["weight_decay"])
