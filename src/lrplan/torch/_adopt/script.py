"""A script's own optimizers and schedulers, read against its model."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.optim import Optimizer

from lrplan._errors import PlanError, quote, some
from lrplan._plan.optimizers import OPTIMIZERS
from lrplan._run import Units
from lrplan._schedules.clock import Clock
from lrplan._schedules.lengths import UPDATES, parse_total
from lrplan._updates.muon import COEFFICIENTS
from lrplan.torch._adopt import schedulers as known
from lrplan.torch._adopt.replay import Copies, check_can_replay
from lrplan.torch._adopt.traces import Trace
from lrplan.torch._muon.layouts import layout_for, layouts_of
from lrplan.torch._options import ParamGroup, plan_name, read_options, without_hooks
from lrplan.torch._params.names import NamedModel, describe, entries_of, parts_of

_NO_OPTIONS = ("lr", "weight_decay")
_MUONS_SCALES = {None: "original", "original": "original", "match_rms_adamw": "adamw"}


def _listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [] if given is None else [given]


def _unwrapped(optimizer: Any) -> Optimizer:
    while type(optimizer).__module__.startswith(("accelerate.", "lightning.", "pytorch_light")):
        optimizer = optimizer.optimizer
    if not isinstance(getattr(optimizer, "param_groups", None), list):
        fix = "Pass the optimizer first, and then the model."
        raise PlanError(f"this {type(optimizer).__name__} is no torch optimizer", fix)
    if hasattr(optimizer, "_lrplan"):
        raise PlanError("this optimizer obeys a plan already", "That is optimizer.run.plan.")
    if any(g.get("lr") is None or g.get("relative_step") for g in optimizer.param_groups):
        fix = "For transformers' Adafactor, pass relative_step=False and an lr."
        raise PlanError(f"this {type(optimizer).__name__} computes its own rates", fix)
    return optimizer  # type: ignore[no-any-return]


class Script:
    """A tick is one step of its schedulers: an update, or an epoch."""

    def __init__(
        self, optimizer: Any, model: NamedModel, scheduler: Any, interval: str | None, units: Units
    ) -> None:
        self.optimizers = [_unwrapped(each) for each in _listed(optimizer) or [None]]
        self.schedulers, self.units = _listed(scheduler), units
        for each in self.schedulers:
            check_can_replay(each, self.optimizers)
        self.unit = self._unit(interval)
        self.owners = [each for each in self.optimizers for _ in each.param_groups]
        self.groups = [group for each in self.optimizers for group in each.param_groups]
        entries = entries_of(parts_of(model))
        self.model, self._layouts = describe(entries), layouts_of(entries)
        self.group_of = self._homes({id(entry.tensor): name for name, entry in entries.items()})

    def _unit(self, interval: str | None) -> str:
        if interval not in (None, "update", "step", "epoch"):
            fix = 'Write "update" or "epoch": how often the script steps its scheduler.'
            raise PlanError(f"{quote(interval)} is no interval", fix)
        for each in filter(known.is_timms, self.schedulers):
            if interval == "epoch" and not each.t_in_epochs:
                raise PlanError("timm's scheduler was built to count updates", "Drop `interval`.")
            interval = interval or ("epoch" if each.t_in_epochs else "update")
        if interval == "epoch" and not self.units.updates_per_epoch:
            raise PlanError(
                "the scheduler counts epochs, so it needs updates_per_epoch",
                'Pass updates_per_epoch=..., or interval="update" if it steps after every update.',
            )
        return "epochs" if interval == "epoch" else UPDATES

    def _homes(self, name_of: dict[int, str]) -> dict[str, int]:
        """The index of the group of each parameter that trains."""
        held = [(at, t) for at, group in enumerate(self.groups) for t in group["params"]]
        if strangers := [str(tuple(t.shape)) for _, t in held if id(t) not in name_of]:
            raise PlanError(
                f"the optimizer holds tensors that the model does not: {some(strangers)}",
                'Pass a mapping that names them all, like {"model": model, "scale": tensor}.',
            )
        homes: dict[str, int] = {}
        for at, tensor in held:
            if (name := name_of[id(tensor)]) in homes:
                fix = "List each parameter once, also if it is tied."
                raise PlanError(f"{quote(name)} is held twice, and so moves twice an update", fix)
            homes[name] = at
        return {
            p.name: homes[p.name] for p in self.model.params if p.name in homes and not p.frozen
        }

    def schedulers_of(self, at: int) -> Iterator[tuple[Any, int]]:
        """Those that write to a group, nested ones too, each with its own index for the group."""
        owner = self.owners[at]
        for each in self.schedulers:
            if each.optimizer.param_groups is owner.param_groups:
                yield from (
                    (part, at - self.owners.index(owner)) for part in known.with_members(each)
                )

    def copies(self) -> Copies:
        return Copies(self.optimizers, self.schedulers)

    def own_total(self) -> int | str | None:
        ticks = max(filter(None, map(known.own_length, self.schedulers)), default=None)
        return ticks if ticks is None or self.unit == UPDATES else f"{ticks} epochs"

    def horizon(self) -> int:
        """For a run without an end, updates enough to show all that the schedulers will do."""
        for each in self.schedulers:
            if not known.is_stock(each):
                reason = f"this {type(each).__name__} does not tell how long the run is"
                raise PlanError(reason, 'Pass total=..., in updates or like "90 epochs".')
        ticks = sum(map(known.horizon, self.schedulers))
        return max(self.updates(f"{ticks} {self.unit}"), 1) if ticks else 1

    def updates(self, total: Any) -> int:
        span = parse_total(total)
        return Clock(((0, self.units),)).step_at(span.unit, span.amount)

    def ticks(self, updates: int) -> NDArray[np.int64]:
        """For each update, how often the schedulers have been stepped before it."""
        size = 1 if self.unit == UPDATES else self.units.updates_per_epoch or 1
        ends = np.floor(np.arange(1, updates / size + 2) * size + 0.5)
        return np.searchsorted(ends, np.arange(updates), side="right")

    @functools.cached_property
    def names(self) -> list[str | None]:
        """What a plan calls each group's optimizer, if it is just that."""
        return list(map(_name_of, self.owners, self.groups))

    @property
    def needs_attach(self) -> str | None:
        """The class of an optimizer that no plan can name."""
        owners = (self.owners[at] for at in self.group_of.values() if not self.names[at])
        return next((type(owner).__name__ for owner in owners), None)

    def options(self, at: int, traces: dict[str, Trace]) -> dict[str, Any]:
        """A group's options under a plan's names, with a trace for each number."""
        group = self.groups[at]
        options = {**read_options(group), **traces}
        if self.names[at] == "muon":
            options["scale"] = _MUONS_SCALES[group["adjust_lr_fn"]]
        fields = OPTIMIZERS[name].model_fields if (name := self.names[at]) else options
        return {key: options[key] for key in fields if key in options and key not in _NO_OPTIONS}

    def scales_otherwise(self, name: str, input_axes: Sequence[int] | None = None) -> bool:
        """Whether a plan's Muon would. Torch's takes the rows for the outputs, in any layer."""
        at, shape = self.group_of[name], self.model.by_name[name].shape
        if self.names[at] != "muon" or _MUONS_SCALES[self.groups[at]["adjust_lr_fn"]] == "adamw":
            return False
        return layout_for(name, shape, input_axes, self._layouts).sizes(shape) != shape

    def plateau(self) -> Any:
        found: Sequence[Any] = list(filter(None, map(known.plateau_in, self.schedulers)))
        if found and (len(self.schedulers) > 1 or len(self.optimizers) > 1):
            fix = "Write the plan by hand: its `plateau` scales the schedule of every parameter."
            raise PlanError("a plateau beside other schedulers cannot be replayed", fix)
        return found[0] if found else None


def _name_of(optimizer: Optimizer, group: ParamGroup) -> str | None:
    kind = type(optimizer)
    stock = next((base for base in kind.__mro__ if base.__module__.startswith("torch.")), None)
    # Torch wraps the `step` of each class that it builds, also an inherited one.
    steps = [without_hooks(without_hooks(getattr(each, "step", None))) for each in (kind, stock)]
    if steps[0] is not steps[1] or group.get("maximize") or group.get("centered"):
        return None
    if stock is getattr(torch.optim, "Muon", 0):
        is_ours = tuple(group["ns_coefficients"]) == COEFFICIENTS
        return "muon" if is_ours and group["adjust_lr_fn"] in _MUONS_SCALES else None
    return plan_name(kind, group)
