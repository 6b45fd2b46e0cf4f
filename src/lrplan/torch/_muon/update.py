"""Muon's update. Matrices of one shape are orthogonalised together, in batches of bounded size."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lrplan._updates.muon import scale_factor
from lrplan.torch._muon import sharded
from lrplan.torch._muon.iteration import Method, method_for, orthogonalised
from lrplan.torch._muon.layouts import Layout, layout_for
from lrplan.torch._options import SCALES, ParamGroup
from lrplan.torch._ranks import local
from lrplan.torch._step.foreach import Batch, start_momentum
from lrplan.torch._step.layout import like

# The most elements in a batch, unless one matrix has more. The CPU is fastest within its cache.
BATCH_ON_CPU, BATCH_ELSEWHERE = 2**20, 2**25
_SCALE_OF = {theirs: ours for ours, theirs in SCALES.items()}


class _Job(NamedTuple):
    """A weight, or some of its matrices, and all that their update needs."""

    weight: Tensor
    grad: Tensor
    average: Tensor
    group: ParamGroup
    rate: Any  # a number, or a tensor that must stay on its device
    scale: float
    layout: Layout
    method: Method

    def direction(self) -> Tensor:
        """Take the gradient into the average. The result may be the average itself."""
        momentum = self.group["momentum"]
        self.average.lerp_(self.grad, 1 - momentum)
        return self.grad.lerp(self.average, momentum) if self.group["nesterov"] else self.average

    def orthogonalised(self, matrices: Tensor) -> Tensor:
        return orthogonalised(matrices, self.group["ns_steps"], self.group["eps"], self.method.run)

    def move(self, direction: Tensor) -> None:
        weight = local(self.weight)
        exact = weight.to(torch.promote_types(weight.dtype, torch.float32))  # to round only once
        if decay := self.group["weight_decay"]:
            exact.mul_(1 - self.rate * decay)
        if isinstance(self.rate, Tensor):
            exact.addcmul_(direction, self.rate.to(exact.device), value=-self.scale)
        else:
            exact.add_(direction, alpha=-self.rate * self.scale)
        if exact is not weight:
            weight.copy_(exact)

    def whole_direction(self) -> Tensor:
        return self.direction().to(self.method.dtype).full_tensor()  # type: ignore[attr-defined,no-any-return]

    def orthogonalise_(self, whole: Tensor) -> None:
        view, sides = self.layout.view(whole)
        for part in _parts(view, sides.rows * sides.columns):
            part.copy_(self.orthogonalised(part.reshape(-1, *sides)).view(part.shape))


def update(
    batches: Sequence[Batch], layouts: Mapping[str, Layout], ratios: Mapping[str, Any]
) -> None:
    alike: dict[Any, list[_Job]] = defaultdict(list)
    split = []
    for job in _jobs(batches, layouts, ratios):
        if sharded.splits_its_matrices(job.weight, job.layout):
            split.append(job)
            continue
        views = [job.layout.view(local(tensor)) for tensor in job[:3]]
        sides, options = views[0][1], (job.group["ns_steps"], job.group["eps"])
        parts = (_parts(view, sides.rows * sides.columns) for view, _ in views)
        for weight, grad, average in zip(*parts, strict=True):
            part = job._replace(weight=weight, grad=grad, average=average)
            alike[sides, weight.device, job.method, options].append(part)
    for (sides, *_), jobs in alike.items():
        for some in _packed(jobs):
            _update_together(some, *sides)
    sharded.update(split)


def _jobs(
    batches: Sequence[Batch], layouts: Mapping[str, Layout], ratios: Mapping[str, Any]
) -> Iterator[_Job]:
    for group, trust, *members in batches:
        for name, weight, state in zip(*members, strict=True):
            start_momentum(weight, state)
            if not weight.numel():
                continue
            layout = layout_for(name, weight.shape, group["input_axes"], layouts)
            sizes = layout.sizes(weight.shape)
            yield _Job(
                weight,
                like(weight, weight.grad).to(weight.dtype),
                state["momentum_buffer"],
                group,
                group["lr"] * ratios[name] if trust else group["lr"],
                scale_factor(_SCALE_OF[group["adjust_lr_fn"]], *sizes),
                layout,
                method_for(weight, min(sizes)),
            )


def _most_elements(tensor: Tensor) -> int:
    return BATCH_ON_CPU if tensor.is_cpu else BATCH_ELSEWHERE


def _parts(view: Tensor, matrix_size: int) -> Iterator[Tensor]:
    """A stack that is too large for one batch is taken apart."""
    if view.numel() > max(_most_elements(view), matrix_size):
        for part in view.unbind():
            yield from _parts(part, matrix_size)
    elif view.numel():
        yield view


def _packed(jobs: Iterable[_Job]) -> Iterator[list[_Job]]:
    some: list[_Job] = []
    size = 0
    for job in jobs:
        if some and size + job.weight.numel() > _most_elements(job.weight):
            yield some
            some, size = [], 0
        some.append(job)
        size += job.weight.numel()
    yield some


def _update_together(jobs: list[_Job], rows: int, columns: int) -> None:
    first, counts = jobs[0], [job.weight.numel() // (rows * columns) for job in jobs]
    matrices = first.weight.new_empty(sum(counts), rows, columns, dtype=first.method.dtype)
    for job, place in zip(jobs, matrices.split_with_sizes(counts), strict=True):
        place.view(job.weight.shape).copy_(job.direction())
    matrices = first.orthogonalised(matrices)
    for job, place in zip(jobs, matrices.split_with_sizes(counts), strict=True):
        job.move(place.view(job.weight.shape))
