"""Keeping several processes in agreement."""

from __future__ import annotations

import itertools
import os
import sys
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from lrplan._errors import PlanError
from lrplan._plan.files import PlanFile
from lrplan._plan.plan import Plan
from lrplan._run import Watcher

UPDATES_BETWEEN_ROUNDS = 10
_ROUNDS_KEPT = 100
_NO_EDIT, _EDIT = "-", "+"
_watchers = itertools.count()


def in_a_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def may_be_distributed() -> bool:
    """Also before the process group exists, if a launcher has announced one."""
    return in_a_process_group() or "WORLD_SIZE" in os.environ


def has_several_ranks() -> bool:
    return in_a_process_group() and dist.get_world_size() > 1


def is_sharded(tensor: torch.Tensor) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # no DTensor exists before it is imported
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Any) -> Any:
    return tensor.to_local() if is_sharded(tensor) else tensor


def mean_over_ranks(value: float, device: torch.device) -> float:
    if not has_several_ranks():
        return value
    total = torch.tensor(value, dtype=torch.float64, device=device)
    dist.all_reduce(total)
    return total.item() / dist.get_world_size()


def edits_of(plan: Plan, watch: bool) -> AgreedEdits | None:
    if watch and not plan._file:
        raise PlanError("watch=True needs a file to watch", "Pass the plan as a path.")
    return AgreedEdits(Watcher(plan._file)) if watch and plan._file else None


class AgreedEdits:
    """Edits of the plan file, which every rank must take up at the same update.

    Every few updates each rank offers what it has seen under one key of the process group's store,
    and all take the first offer. No rank waits for another, so this cannot hang.
    """

    def __init__(self, watcher: Watcher) -> None:
        self.watcher = watcher
        self._prefix = f"lrplan/watch/{next(_watchers)}"
        self._updates = 0

    def pickled(self) -> list[Any]:
        return [str(self.watcher.path), self.watcher.handled, self._prefix, self._updates]

    @classmethod
    def unpickled(cls, data: list[Any]) -> AgreedEdits:
        self = cls(Watcher(PlanFile(Path(data[0]), data[1])))
        self._prefix, self._updates = data[2:]
        return self

    def after_update(self) -> str | None:
        self._updates += 1
        if not has_several_ranks():
            return self.watcher.poll()
        if self._updates % UPDATES_BETWEEN_ROUNDS:
            return None
        round_ = self._updates // UPDATES_BETWEEN_ROUNDS
        # Only rank 0 reads: the file may be on its machine alone, or be stale on the others.
        seen = self.watcher.poll() if dist.get_rank() == 0 else None
        store = dist.distributed_c10d._get_default_store()
        offer = _NO_EDIT if seen is None else _EDIT + seen
        agreed: str = store.compare_set(self._key(round_), "", offer).decode()
        if seen is not None and agreed == _NO_EDIT:
            store.compare_set(self._key(round_ + 1), "", offer)  # too late; be first next time
        if dist.get_rank() == 0 and round_ > _ROUNDS_KEPT:
            store.delete_key(self._key(round_ - _ROUNDS_KEPT))
        return None if agreed == _NO_EDIT else agreed.removeprefix(_EDIT)

    def _key(self, round_: int) -> str:
        return f"{self._prefix}/{round_}"
