"""Keeping several processes in agreement."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import uuid
import zlib
from collections import Counter
from pathlib import Path
from typing import Any, cast

import torch
import torch.distributed as dist

from lrplan._errors import PlanError, warn
from lrplan._plan.files import PlanFile
from lrplan._plan.plan import Plan
from lrplan._run import Controller, Watcher

UPDATES_BETWEEN_ROUNDS = 10
_ROUNDS_KEPT = 100
_NO_EDIT, _EDIT = "-", "+"
_made: Counter[str] = Counter()  # how many of each sort of rounds this process has begun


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


def mesh_of(tensor: Any) -> Any:
    return tensor.device_mesh if is_sharded(tensor) else None


def served_by(group: Any, *wanted: torch.device) -> torch.device:
    """A device on which the group takes collectives: the first such of `wanted`, or its own."""
    served = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    return next((device for device in wanted if device.type in served), torch.device(served[0]))


def sum_over_mesh(values: torch.Tensor, mesh: Any) -> torch.Tensor:
    """Offloaded shards lie on the CPU, though their mesh may serve only the accelerator."""
    if mesh.get_coordinate() is None:  # this rank holds no part of them
        return values
    total = values
    for group in [None] if mesh.size() == dist.get_world_size() else mesh.get_all_groups():
        total = total.to(served_by(group, total.device))
        dist.all_reduce(total, group=group)
    return total.to(values.device)


def mean_over_ranks(value: float, device: torch.device) -> float:
    return cast(float, mean_of_some_ranks(value, device))


def mean_of_some_ranks(value: float | None, device: torch.device) -> float | None:
    """Of the ranks that have a value: in a pipeline, only the last stage knows the loss."""
    if not has_several_ranks():
        return value
    device = served_by(None, torch.device("cpu"), device)
    sums = torch.tensor([value or 0, value is not None], dtype=torch.float64, device=device)
    dist.all_reduce(sums)
    total, count = sums.tolist()
    return float(total / count) if count else None


def edits_of(plan: Plan, watch: bool) -> AgreedEdits | None:
    if watch and not plan._file:
        raise PlanError("watch=True needs a file to watch", "Pass the plan as a path.")
    return AgreedEdits(Watcher(plan._file)) if watch and plan._file else None


class _Rounds:
    """Every few updates, each rank offers a value under one key of the process group's store.

    All take the first offer. No rank waits for another, so this cannot hang.
    """

    def __init__(self, sort: str) -> None:
        _made[sort] += 1
        self._name = f"lrplan/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{sort}/{_made[sort]}"
        self._prefix, self._updates = "", 0

    def is_due(self) -> bool:
        store = self._store = dist.distributed_c10d._get_default_store()
        # The store may outlive the job's processes, so rank 0 gives their keys a prefix of its own.
        if not self._updates and dist.get_rank() == 0:
            store.set(self._name, uuid.uuid4().hex)
        self._updates += 1
        if self._updates % UPDATES_BETWEEN_ROUNDS:
            return False
        if not self._prefix and store.check([self._name]):
            self._prefix = store.get(self._name).decode()
        if dist.get_rank() == 0 and self._updates > _ROUNDS_KEPT * UPDATES_BETWEEN_ROUNDS:
            store.delete_key(self._key(-_ROUNDS_KEPT))
        return bool(self._prefix)

    def first(self, offer: str, ahead: int = 0) -> str:
        return str(self._store.compare_set(self._key(ahead), "", offer).decode())

    def _key(self, ahead: int) -> str:
        return f"lrplan/{self._prefix}/{self._updates // UPDATES_BETWEEN_ROUNDS + ahead}"


class AgreedEdits:
    """Edits of the plan file, which every rank must take up at the same update."""

    def __init__(self, watcher: Watcher) -> None:
        self.watcher = watcher
        self._rounds: _Rounds | None = None

    def pickled(self) -> list[Any]:
        return [str(self.watcher.path), self.watcher.handled, self.watcher.overridden]

    @classmethod
    def unpickled(cls, data: list[Any]) -> AgreedEdits:
        return cls(Watcher(PlanFile(Path(data[0]), data[1], Path(), *data[2:])))

    def after_update(self) -> str | None:
        if not has_several_ranks():
            return self.watcher.poll()
        self._rounds = rounds = self._rounds or _Rounds("watch")
        if not rounds.is_due():
            return None
        # Only rank 0 reads: the file may be on its machine alone, or be stale on the others.
        seen = self.watcher.poll() if dist.get_rank() == 0 else None
        offer = _NO_EDIT if seen is None else _EDIT + seen
        agreed = rounds.first(offer)
        if seen is not None and agreed == _NO_EDIT:
            rounds.first(offer, ahead=1)  # too late; be first next time
        return None if agreed == _NO_EDIT else agreed.removeprefix(_EDIT)


class RankCheck:
    """Warns once if ranks that train the same parameters hold different plans or histories."""

    def __init__(self) -> None:
        self._rounds: _Rounds | None = None
        self._told = False

    def after_update(self, controller: Controller, is_stage: bool) -> None:
        if self._told or not has_several_ranks():
            return
        rounds = self._rounds = self._rounds or _Rounds(
            _digest(sorted(controller.era.model.by_name))
        )
        with contextlib.suppress(RuntimeError):  # a backend without a store, such as MPI
            if not rounds.is_due():
                return
            mine = _as_a_stage(controller) if is_stage else _as_a_replica(controller)
            rank, _, theirs = rounds.first(f"{dist.get_rank()} {mine}").partition(" ")
            if theirs != mine:
                self._told = True
                rounds.first(f"{dist.get_rank()} {mine}", ahead=1)  # so that the others hear too
                warn(
                    f"the ranks hold different plans or histories: rank {dist.get_rank()} {mine}, "
                    f"but rank {rank} {theirs}. They then drift apart. Give every rank the "
                    "same plan and checkpoint, and call scale, set_lr, change and observe on all."
                )


def _as_a_replica(controller: Controller) -> str:
    era, step = controller.era, controller.step
    rates = controller.rates(step)
    held = (era.request.plan.to_dict(), era.total, rates, controller.timeline().history())
    top = max(rates.values())
    return f"is at update {step:,} with a highest rate of {top:.6g} (run {_digest(held)})"


def _as_a_stage(controller: Controller) -> str:
    """Without the rates and the groups: each stage knows its own parameters best."""
    era, request = controller.era, controller.era.request
    plan = request.plan.to_dict()
    if era.model.algorithm:  # it may be the attached optimizer's own
        plan.pop("lr", None)
    history = [{**entry, "changes": None} for entry in controller.timeline().history()]
    held = (plan, era.total, repr(request.units), history)
    return f"is at update {controller.step:,} (run {_digest(held)})"


def _digest(value: object) -> str:
    return f"{zlib.crc32(json.dumps(value, sort_keys=True).encode()):08x}"
