"""Measuring an update, by a copy of the weights that lasts only as long as it does."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy
import torch
from torch import Tensor

from lrplan._run import Controller, Sums
from lrplan.torch._params.groups import ParamGroups
from lrplan.torch._ranks import is_sharded, local, served_by

# Elements. On the CPU a piece stays in the cache, and float32 counts up to 2^24 exactly.
_CPU_PIECE, _PIECE = 2**20, 2**24
_WEIGHT, _GRAD, _UPDATE, _REACHED, _STALLED = range(5)  # as in `Sums`


@dataclass
class _Watched:
    weight: Tensor
    before: Sequence[Tensor] = ()  # empty if it is frozen
    grad: Tensor | None = None
    reached: list[Tensor] = field(default_factory=list)
    terms: list[tuple[int, Tensor]] = field(default_factory=list)

    def add_squares(self, which: int, values: Tensor) -> None:
        values = _widened(values)
        self.terms.append((which, torch.dot(values, values)))

    def read_gradient(self) -> None:
        self.grad = self.weight.grad
        for piece in map(_widened, _pieces(self.grad, like=self.weight)):
            self.add_squares(_GRAD, piece)
            # On the CPU, count_nonzero takes over twice as long.
            self.reached.append(torch.ne(piece, 0, out=torch.empty_like(piece)).sum())
        self.terms += [(_REACHED, count) for count in self.reached]

    def compare(self) -> None:
        grads: Sequence[Tensor] = ()
        for at, (before, after) in enumerate(zip(self.before, _pieces(self.weight), strict=False)):
            self.add_squares(_UPDATE, update := _widened(before).sub_(after))
            if not self.reached:
                continue
            still = update.eq_(0).sum()
            # Only the CPU can ask without waiting. Mostly all elements moved, or all could have.
            if not update.is_cpu or (still.item() and self.reached[at].item() < update.numel()):
                grads = grads or _pieces(self.grad, like=self.weight)
                still = update.mul_(grads[at].ne(0)).sum()
            self.terms.append((_STALLED, still))


class Meter:
    """A wrapper's step may hold the optimizer's own. The outer one is then what is measured."""

    def __init__(self, groups: ParamGroups, interval: int = 0) -> None:
        self.interval = interval
        self._groups = groups
        self._watched: dict[str, _Watched] = {}
        self._step = 0
        self._is_wrapped = False

    @contextmanager
    def around_wrapper(self, controller: Callable[[], Controller]) -> Iterator[None]:
        self.begin(controller())
        was_wrapped, self._is_wrapped = self._is_wrapped, True
        try:
            yield
        finally:
            self._is_wrapped = was_wrapped
            self.end(controller())

    def begin(self, controller: Controller) -> None:
        if self._is_wrapped or not self.interval or controller.step % self.interval:
            return
        era, self._step = controller.era, controller.step
        with self._groups.all_shown():
            every = {name: _Watched(weight) for name, weight in self._groups.named_tensors()}
        moving = {name for name in every if not era.group_of(name).frozen(self._step)}
        copies = _copies([local(every[name].weight.detach()) for name in every if name in moving])
        for name, watched in every.items():
            watched.before = _split(next(copies)) if name in moving else ()
            for piece in watched.before or _pieces(watched.weight):
                watched.add_squares(_WEIGHT, piece)
        self._watched = every

    def read_gradients(self) -> None:
        """Before the update if they are there by then, as some optimizers write into them."""
        for watched in self._watched.values():
            if watched.before and watched.grad is None and watched.weight.grad is not None:
                watched.read_gradient()

    def end(self, controller: Controller) -> None:
        if self._is_wrapped or not self._watched:
            return
        try:
            if controller.step != self._step + 1:
                return
            self.read_gradients()
            for watched in self._watched.values():
                watched.compare()
            sums = _totals(self._watched)
        finally:
            self._watched = {}
        controller.record(self._step, sums)


def _copies(tensors: list[Tensor]) -> Iterator[Tensor]:
    """On the CPU they go into NumPy's memory, whose huge pages fill three times as fast."""
    sizes = [-(-tensor.nbytes // 64) * 64 if tensor.is_cpu else 0 for tensor in tensors]
    rooms = torch.split(torch.from_numpy(numpy.empty(sum(sizes) + 64, numpy.uint8)), [*sizes, 64])
    for tensor, room in zip(tensors, rooms, strict=False):
        if room.numel():
            yield room[: tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)
        else:
            yield tensor.clone(memory_format=torch.contiguous_format)


def _widened(values: Tensor) -> Tensor:
    return values if values.dtype.itemsize > 2 else values.float()


def _pieces(tensor: Any, like: Any = None) -> Sequence[Tensor]:
    """This rank's elements as real numbers, in an order that the memory's layout has no say in."""
    tensor = tensor.detach()
    if like is not None and is_sharded(tensor) and tensor.placements != like.placements:
        tensor = tensor.redistribute(placements=like.placements)
    tensor = local(tensor)
    return _split(tensor if tensor.layout is torch.strided else tensor.to_dense())


def _split(tensor: Any) -> Sequence[Tensor]:
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    flat = tensor if tensor.ndim == 1 else tensor.reshape(-1)
    most = _CPU_PIECE if flat.is_cpu else _PIECE
    return [flat] if flat.numel() <= most else torch.split(flat, most)


def _totals(every: dict[str, _Watched]) -> dict[str, Sums]:
    """With one wait for each device, and one collective for each way of sharding."""
    alike: dict[tuple[Any, ...], list[str]] = defaultdict(list)
    for name, watched in every.items():
        weight: Any = watched.weight
        sharding = (weight.device_mesh, weight.placements) if is_sharded(weight) else ()
        alike[(weight.device, *sharding)].append(name)
    sums = {}
    for (device, *layout), names in alike.items():
        terms = [(5 * row + at, t) for row, n in enumerate(names) for at, t in every[n].terms]
        places, values = zip(*terms, strict=True)
        table = torch.zeros(5 * len(names), dtype=torch.float64)
        table.index_add_(0, torch.tensor(places), torch.stack(values).cpu().double())
        if layout:
            table = _over_shards(table, device, *layout)
        for name, row in zip(names, table.view(-1, 5).tolist(), strict=True):
            half = every[name].weight.dtype in (torch.float16, torch.bfloat16)
            sums[name] = Sums._make([*row, half])
    return sums


def _over_shards(table: Tensor, device: torch.device, mesh: Any, placements: Any) -> Tensor:
    for dimension, placement in enumerate(placements):
        if not placement.is_replicate() and mesh.get_coordinate() is not None:
            table = table.to(served_by(group := mesh.get_group(dimension), device))
            torch.distributed.all_reduce(table, group=group)
    return table
