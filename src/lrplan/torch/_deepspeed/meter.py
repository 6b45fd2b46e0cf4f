"""Measuring an update within DeepSpeed's buffers, which hold a piece of each parameter."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lrplan._run import Controller, Sums
from lrplan.torch._monitor import Meter
from lrplan.torch._params.groups import ParamGroups


class _Piece(NamedTuple):
    """The elements of a parameter that this rank updates."""

    weight: Tensor
    buffer: Tensor
    start: int
    size: int

    def within(self, whole: Tensor) -> Tensor:
        return whole.detach().reshape(-1).narrow(0, self.start, self.size)


class BufferMeter(Meter):
    """It looks only while a buffer is stepped: at other times that may be swapped out."""

    def __init__(self, groups: ParamGroups, interval: int, wrapper: Any) -> None:
        super().__init__(groups, interval)
        self._wrapper = wrapper
        self._pieces: dict[int, list[_Piece]] = {}  # by the buffer's id, during a measured update
        self._sums: dict[int, Tensor] = {}  # by the weight's

    def begin(self, controller: Controller) -> None:
        self._step = controller.step
        if not self._step % self.interval:
            for piece in _pieces_in(self._wrapper):
                self._pieces.setdefault(id(piece.buffer), []).append(piece)

    @contextmanager
    def around(self, buffers: list[Tensor]) -> Iterator[None]:
        """Around a step of these."""
        pieces = [piece for buffer in buffers for piece in self._pieces.get(id(buffer), ())]
        before = [piece.within(piece.buffer).to(torch.float32, copy=True) for piece in pieces]
        yield
        for piece, was in zip(pieces, before, strict=True):
            assert piece.buffer.grad is not None
            grad, weight = piece.within(piece.buffer.grad).float(), was.dot(was)
            update, reached = was.sub_(piece.within(piece.buffer)), grad != 0
            counts = reached.sum(), (reached & (update == 0)).sum()
            sums = weight, grad.dot(grad), update.dot(update), *counts
            self._sums[id(piece.weight)] = torch.stack([each.double() for each in sums])

    def end(self, controller: Controller) -> None:
        measured, self._sums = self._sums, {}
        half = any(some[0].buffer.element_size() < 4 for some in self._pieces.values())
        self._pieces = {}
        if controller.step != self._step + 1 or self._step % self.interval:
            return
        sharing: dict[Any, dict[str, Tensor]] = defaultdict(dict)
        for name, weight in self._groups.named_tensors():
            own = measured.get(id(weight), torch.zeros(5, dtype=torch.float64))
            sharing[_ranks_of(self._wrapper, weight)][name] = own.to(weight.device)
        sums = {}
        for ranks, rows in sharing.items():
            table = torch.stack(list(rows.values()))
            if ranks is not None:
                torch.distributed.all_reduce(table, group=ranks)
            pairs = zip(rows, table.tolist(), strict=True)
            sums.update({name: Sums._make([*row, half]) for name, row in pairs})
        controller.record(self._step, sums)


def _pieces_in(wrapper: Any) -> Iterator[_Piece]:
    if hasattr(wrapper, "grad_position"):  # ZeRO 3 pads each parameter's last piece
        for weight in (weight for some in wrapper.fp16_groups for weight in some):
            at, start, size = wrapper.grad_position[wrapper.get_param_id(weight)]
            left = weight.ds_numel - size * torch.distributed.get_rank(_ranks_of(wrapper, weight))
            buffer = wrapper.fp32_partitioned_groups_flat[at]
            yield _Piece(weight, buffer, start, min(max(left, 0), size))
        return
    lists = next(
        filter(None, (getattr(wrapper, f"{n}_groups", None) for n in ("bit16", "bf16", "fp16")))
    )
    for weights, group in zip(lists, wrapper.optimizer.param_groups, strict=True):
        buffers, start = group["params"], 0
        for at, weight in enumerate(weights):
            if not hasattr(weight, "_hp_mapping"):  # without ZeRO: one each, or all in a row
                one_each = len(buffers) == len(weights)
                yield _Piece(
                    weight, buffers[at * one_each], 0 if one_each else start, weight.numel()
                )
                start += weight.numel()
            elif mapping := vars(weight)["_hp_mapping"]:
                address = mapping.get_hp_fragment_address()
                yield _Piece(weight, buffers[0], address.start, address.numel)


def _ranks_of(wrapper: Any, weight: Tensor) -> Any:
    """The process group over which it is split, if it is."""
    if hasattr(wrapper, "grad_position"):
        return getattr(weight, "ds_process_group", None) or wrapper.dp_process_group
    return getattr(weight, "_dp_group", None)
