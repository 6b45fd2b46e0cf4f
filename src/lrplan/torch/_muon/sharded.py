"""Matrices that are sharded over ranks. Each is gathered, and orthogonalised by one of them."""

import importlib
import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from lrplan.torch._muon.iteration import Method
from lrplan.torch._muon.layouts import Layout
from lrplan.torch._ranks import is_sharded


class Job(Protocol):
    @property
    def weight(self) -> Any: ...
    @property
    def method(self) -> Method: ...
    def whole_direction(self) -> Tensor: ...
    def orthogonalise_(self, whole: Tensor) -> None: ...
    def move(self, direction: Tensor) -> None: ...


def splits_its_matrices(weight: Any, layout: Layout) -> bool:
    """Experts that are dealt out to the ranks are whole where they lie."""
    placements = weight.placements if is_sharded(weight) else ()
    return not all(how.is_replicate() or layout.counts_along(how.dim) for how in placements)


def update(jobs: Sequence[Job]) -> None:
    by_mesh = defaultdict(list)
    # The ranks wait for each other after a round, so its matrices should be of one size.
    for job in sorted(jobs, key=lambda job: -job.weight.numel()):
        by_mesh[job.weight.device_mesh].append(job)
    for mesh, some in by_mesh.items():
        if mesh.get_coordinate() is not None:
            for start in range(0, len(some), mesh.size()):
                _round(mesh, some[start : start + mesh.size()])


def _round(mesh: Any, jobs: list[Job]) -> None:
    """Each rank takes one weight, and holds no more than that one and the one under way."""
    distribute = importlib.import_module("torch.distributed.tensor").distribute_tensor
    here = tuple(map(mesh.get_local_rank, range(mesh.ndim)))
    owned = dict(zip(itertools.product(*map(range, mesh.shape)), jobs, strict=False))
    mine = None
    for owner, job in owned.items():
        whole = job.whole_direction()
        if owner == here:
            mine = whole.contiguous()
    if mine is not None:
        owned[here].orthogonalise_(mine)
    for owner, job in owned.items():
        weight = job.weight
        if mine is not None and owner == here:
            whole = mine
        else:
            whole = torch.empty(weight.shape, dtype=job.method.dtype, device=weight.device)
        for axis, source in enumerate(owner):
            dist.broadcast(whole, group=mesh.get_group(axis), group_src=source)
        job.move(distribute(whole, mesh, weight.placements, src_data_rank=None).to_local())
