"""Measuring an update, by a copy of the weights that lasts only as long as it does."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lrplan._run import Controller, Sums
from lrplan.torch._params.groups import ParamGroups
from lrplan.torch._ranks import is_sharded, local

# Elements. On the CPU a piece stays in the cache, and float32 counts up to 2^24 exactly.
_CPU_PIECE, _PIECE = 2**18, 2**24
_WEIGHT, _GRAD, _UPDATE, _REACHED, _MOVED = range(5)


@dataclass
class _Watched:
    weight: Tensor
    before: list[Tensor] = field(default_factory=list)  # empty if it is frozen
    grad: Tensor | None = None
    terms: list[tuple[int, Tensor]] = field(default_factory=list)

    def add(self, which: int, values: Tensor) -> None:
        self.terms.append((which, torch.dot(values, values)))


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
        era, self._step, self._watched = controller.era, controller.step, {}
        with torch.no_grad(), self._groups.all_shown():
            for name, weight in self._groups.named_tensors():
                self._watched[name] = watched = _Watched(weight)
                for piece in _pieces(weight):
                    if not era.group_of(name).frozen(self._step):
                        watched.before.append(piece := piece.clone())
                    watched.add(_WEIGHT, _widened(piece))

    @torch.no_grad()
    def read_gradients(self) -> None:
        """Before the update if they are there by then, as some optimizers write into them."""
        for watched in self._watched.values():
            if (
                watched.before
                and watched.grad is None
                and (grad := watched.weight.grad) is not None
            ):
                watched.grad = grad
                for piece in map(_widened, _pieces(grad, like=watched.weight)):
                    watched.add(_GRAD, piece)
                    watched.add(_REACHED, _is_not_zero(piece, torch.empty_like(piece)))

    def end(self, controller: Controller) -> None:
        if self._is_wrapped or not self._watched:
            return
        try:
            if controller.step != self._step + 1:
                return
            self.read_gradients()
            with torch.no_grad():
                for watched in self._watched.values():
                    _compare(watched)
                sums = _totals(self._watched)
        finally:
            self._watched = {}
        controller.record(self._step, sums)


def _compare(watched: _Watched) -> None:
    grads = iter(()) if watched.grad is None else _pieces(watched.grad, like=watched.weight)
    for before, after in zip(watched.before, _pieces(watched.weight), strict=False):
        update = _widened(before).sub_(after)
        watched.add(_UPDATE, update)
        if (grad := next(grads, None)) is not None:
            changed = _is_not_zero(update, update)
            watched.add(_MOVED, _is_not_zero(changed.mul_(grad), update))
    watched.before = []


def _is_not_zero(values: Tensor, out: Tensor) -> Tensor:
    """As ones and zeros, which a dot product counts many times faster than `count_nonzero`."""
    return torch.ne(values, 0, out=out)


def _widened(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def _pieces(tensor: Any, like: Any = None) -> Iterator[Tensor]:
    """This rank's elements as real numbers, in an order that the memory's layout has no say in."""
    if is_sharded(tensor) and like is not None and tensor.placements != like.placements:
        tensor = tensor.redistribute(placements=like.placements)
    tensor = local(tensor).detach()
    tensor = tensor.to_dense() if tensor.layout != torch.strided else tensor
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    yield from tensor.reshape(-1).split(_CPU_PIECE if tensor.is_cpu else _PIECE)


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
            table = _over_shards(table.to(device), *layout)
        for name, row in zip(names, table.view(-1, 5).tolist(), strict=True):
            *rest, reached, moved = row
            half = every[name].weight.dtype in (torch.float16, torch.bfloat16)
            sums[name] = Sums._make([*rest, reached, max(reached - moved, 0), half])
    return sums


def _over_shards(table: Tensor, mesh: Any, placements: Any) -> Tensor:
    for dimension, placement in enumerate(placements):
        if not placement.is_replicate():
            torch.distributed.all_reduce(table, group=mesh.get_group(dimension))
    return table
