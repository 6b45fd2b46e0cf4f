"""Keeping an optimizer's groups, and the values in them, as the run has them."""

from __future__ import annotations

import copy
import itertools
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from lrplan._errors import PlanError, quote
from lrplan._run import Era, Group
from lrplan._schedules.phase import Phases
from lrplan._updates.axes import Axes
from lrplan.torch._combined import Combined
from lrplan.torch._muon.layouts import Layout
from lrplan.torch._options import (
    MEMBER_KEY,
    ParamGroup,
    in_torch,
    kept_moving,
    key_of,
    read_options,
    write_options,
)
from lrplan.torch._params.parts import RUN_KEY, Part, Share, copy_of, name_parts, same, shares_for


class Restored(NamedTuple):
    """What a checkpoint holds for some parameters' group."""

    values: dict[str, Any]
    options: dict[str, Any]
    missed: int


class ParamGroups:
    """Names are kept by position, so a tensor may be replaced within its group."""

    def __init__(self, optimizer: Optimizer, names: list[list[str]], attached: bool) -> None:
        # Weakly, so that a plan's hold ends when its optimizer is dropped, not at some later sweep.
        self._optimizer, self.attached = weakref.ref(optimizer), attached
        self.names = names
        self.parts = [
            Part(index, written={} if attached else read_options(group))
            for index, group in enumerate(optimizer.param_groups)
        ]
        # For each group that the user made, its member, if there are several optimizers.
        self.built = [group.get(MEMBER_KEY) for group in optimizer.param_groups]
        self.lists: set[str] = set()  # keys under which groups list a name for each tensor
        self.edited: set[str] = set()  # options that the user has written since binding
        self.unique_names = False  # even where the user's would repeat
        self.is_stage = False  # of a pipeline, so that the run covers more than the optimizer
        self.left_out: list[str] = []  # what the user froze is in no group
        self.joining: dict[str, Tensor] = {}  # while add_param_group runs
        self.layouts: dict[str, Layout] = {}  # for Muon
        self.planned: list[Group] = []  # for each of the optimizer's groups, its part of the era's
        self.resting: list[int] = []  # those that are frozen
        self.set_aside: list[ParamGroup] | None = None  # all, while a step is shown others
        self._rank = {name: rank for rank, name in enumerate(itertools.chain(*names))}
        self._indices: list[int] | None = None  # into the era's groups, unless they are the same
        self._era: Era | None = None
        self._step = 0
        self._rates: list[Any] = []
        self._values: list[float] = []
        self._versions: list[int] | None = None  # of rates that are tensors
        self._held: dict[str, list[Any]] = {}  # each group's value of the other keys the plan sets

    _PICKLED = ("built", "lists", "edited", "unique_names", "_rank")

    @property
    def optimizer(self) -> Optimizer:
        if (optimizer := self._optimizer()) is None:
            raise PlanError("the optimizer is gone", "Keep a reference to it.")
        return optimizer

    def pickled(self) -> dict[str, Any]:
        kept = {key: getattr(self, key) for key in self._PICKLED}
        layouts = {name: (*each.axes, each.groups) for name, each in self.layouts.items()}
        kept["is_stage"] = self.is_stage
        return {**kept, "parts": [vars(part) for part in self.parts], "layouts": layouts}

    def unpickle(self, data: dict[str, Any], era: Era) -> None:
        if "groups" in data:
            kept = data["groups"]
            vars(self).update({key: kept[key] for key in self._PICKLED})
            self.is_stage = kept.get("is_stage", False)
            if isinstance(kept["built"], int):  # before there could be several
                self.built = [None] * kept["built"]
            self.parts = [Part(**part) for part in kept["parts"]]
            for name, (inputs, outputs, groups) in kept.get("layouts", {}).items():
                self.layouts[name] = Layout(Axes(inputs, outputs), groups)
            return
        # The first release kept the user's options for each option set, and no name of theirs.
        for part, names, group in zip(self.parts, self.names, self._live(), strict=True):
            option_set = era.group_of(names[0]).option_set
            part.origin, part.written = option_set, read_options(group) | {"name": group["name"]}
            part.own = dict(data["own_options"][option_set]) if self.attached else {}

    def every(self) -> list[ParamGroup]:
        """All the optimizer's groups, even while a step is shown others."""
        return self.set_aside or self.optimizer.param_groups

    def _live(self) -> list[ParamGroup]:
        groups = self.every()
        if [len(group["params"]) for group in groups] != list(map(len, self.names)):
            raise PlanError(
                "the optimizer's groups were refilled or rebuilt behind the plan's back",
                "Add parameters with add_param_group, with their names, or bind a new optimizer.",
            )
        return groups

    def named_tensors(self) -> Iterator[tuple[str, Tensor]]:
        for names, group in zip(self.names, self._live(), strict=True):
            yield from zip(names, group["params"], strict=True)

    def of_member(self, member: Optimizer, places: list[int]) -> ParamGroups:
        """What a stepper needs to know of the groups at these places, which a member moves."""
        view = copy.copy(self)
        vars(view).update(_optimizer=weakref.ref(member))
        for key in ("names", "parts", "planned"):
            setattr(view, key, [getattr(self, key)[at] for at in places])
        return view

    def show(self, groups: list[ParamGroup]) -> None:
        """Let a step see these groups instead, until `show_all`."""
        self.set_aside = self.set_aside or list(self.optimizer.param_groups)
        self.optimizer.param_groups[:] = groups

    def hide_frozen(self) -> None:
        if resting := set(self.resting):
            self.show([group for at, group in enumerate(self._live()) if at not in resting])

    def show_all(self) -> None:
        if self.set_aside:
            self.optimizer.param_groups[:] = self.set_aside
            self.set_aside = None

    @contextmanager
    def all_shown(self) -> Iterator[None]:
        """For the user's code that runs within a step, as a closure or a signal handler does."""
        live, shown = self.optimizer.param_groups, list(self.optimizer.param_groups)
        live[:] = self.set_aside or live
        try:
            yield
        finally:
            live[:] = shown if self.set_aside else live

    def forget(self) -> None:
        """Have the next `arrange` begin anew, and forgive whatever was written until then."""
        self._era = None

    def notice_edits(self) -> None:
        for part, group in zip(self.parts, self._live(), strict=True):
            self.edited |= part.notice(group) - {"name"}

    def shares(self, era: Era) -> dict[int, list[Share]]:
        """How the groups would be arranged in this era."""
        self.notice_edits()
        return shares_for(era, self._live(), self.parts, self.names, self.lists, self.joining)

    def arrange(self, era: Era, step: int) -> bool:
        """Regroup if need be, and say so."""
        went_on, self._step = step >= self._step, step
        if era is self._era and went_on:
            return False
        tensors = dict(self.named_tensors())
        ordered = [(index, share) for index, some in self.shares(era).items() for share in some]
        if self.attached:
            ordered = self._as_built(ordered)
        self._regroup([share for _, share in ordered])
        indices = [index for index, _ in ordered]
        self._indices = None if indices == list(range(len(era.groups))) else indices
        self.planned = [replace(era.groups[index], names=names) for index, (_, names) in ordered]
        self.left_out = [name for g in era.groups if g.user_frozen for name in g.names]
        for name in tensors.keys() & self.left_out:
            self.optimizer.state.pop(tensors[name], None)
        self._write_fixed_options()
        self._era = era
        return True

    def _as_built(self, shares: list[tuple[int, Share]]) -> list[tuple[int, Share]]:
        """The user's groups keep their places and their order. What is split off comes last."""
        firsts: dict[int, tuple[int, Share]] = {}
        for entry in shares:
            source, names = entry[1]
            names.sort(key=lambda name: self._rank.setdefault(name, len(self._rank)))
            firsts.setdefault(self.parts[source].origin, entry)
        placed = set(map(id, firsts.values()))
        return [firsts[origin] for origin in sorted(firsts)] + [
            entry for entry in shares if id(entry) not in placed
        ]

    def _regroup(self, shares: list[Share]) -> None:
        """In place, as wrappers hold the list and its dicts."""
        live = self._live()
        by_name = {
            key: {
                name: value
                for names, group in zip(self.names, live, strict=True)
                for name, value in zip(names, group.get(key, ()), strict=False)
            }
            for key in ("params", *self.lists)
        }
        by_name["params"].update(self.joining)
        groups, reused = [], set()
        for source, names in shares:
            group = copy_of(live[source]) if source in reused else live[source]
            reused.add(source)
            for key in by_name.keys() & group.keys():
                group[key] = [by_name[key].get(name, name) for name in names]
            # Distributed checkpoints restore only the keys that live groups have.
            group[RUN_KEY] = ""
            groups.append(group)
        live[:] = groups
        self.parts = [self.parts[source].copy() for source, _ in shares]
        self.names = [names for _, names in shares]

    def restore(self, restored: Mapping[str, Restored]) -> None:
        """Give each parameter's group what was saved. The next `arrange` joins what is alike."""
        self.notice_edits()
        shares: dict[tuple[int, int], Share] = {}
        for index, names in enumerate(self.names):
            for name in names:
                shares.setdefault((index, id(restored[name])), (index, []))[1].append(name)
        self._regroup(list(shares.values()))
        for names, part, group in zip(self.names, self.parts, self._live(), strict=True):
            values, options, part.missed = restored[names[0]]
            group.update(copy_of(values))
            part.own.update(options)
            self.edited.update(options)
        self.forget()

    def _write_fixed_options(self) -> None:
        def fixed(options: Mapping[str, Any]) -> dict[str, Any]:
            return {k: v for k, v in in_torch(options).items() if not isinstance(v, Phases)}

        optimizer = self.optimizer
        combined = optimizer if isinstance(optimizer, Combined) and not self.attached else None
        if not (self.attached or combined):
            first = min(self.planned, key=lambda planned: planned.optimizer_number)
            write_options(optimizer.defaults, fixed(first.optimizer.__dict__))
        names = name_parts(self.parts, [each.label for each in self.planned], self.unique_names)
        for part, name, group, planned in zip(
            self.parts, names, self._live(), self.planned, strict=True
        ):
            given = planned.optimizer._written()
            defaults = {} if self.attached else fixed(planned.optimizer.__dict__)
            if combined and combined.assign(group, planned.optimizer._algorithm):
                part.own = {}
            part.set_by_plan = tuple(in_torch(given))
            options = defaults | part.own | fixed(given) | {"name": name}
            found = read_options(group)
            write_options(group, {k: v for k, v in options.items() if not same(v, found.get(k))})
            part.written = read_options(group) | {"name": name}
            if planned.optimizer.name == "rmsprop" and given.get("momentum"):
                for weight in group["params"]:
                    state = self.optimizer.state.get(weight)
                    if state and "momentum_buffer" not in state:
                        state["momentum_buffer"] = torch.zeros_like(weight)

    def _ours(self, values: list[float]) -> list[float]:
        return values if self._indices is None else [values[index] for index in self._indices]

    def write(self, era: Era, step: int, anew: bool, turns: bool) -> None:
        """`anew` looks again at which rates are tensors, and `turns` at what is frozen."""
        groups = self.optimizer.param_groups
        if turns:
            self.resting = [at for at, planned in enumerate(self.planned) if planned.frozen(step)]
        self._values = rates = self._ours(era.next_rates(step))
        if self._versions is None and not anew and type(groups[0]["lr"]) is float:
            for group, rate in zip(groups, rates):  # noqa: B905 - on every update; sizes are checked
                group["lr"] = rate
            self._rates = rates
        else:
            self.fill(rates)
        if turns or era.decay_is_scheduled or era.option_curves:
            scheduled = era.scheduled_options(step)
            decays = self._ours(era.next_decays(step))
            for group, part, planned, decay in zip(
                groups, self.parts, self.planned, decays, strict=True
            ):
                values = kept_moving(scheduled[planned.optimizer_number]) | (
                    {"weight_decay": decay} if "weight_decay" in group else {}
                )
                write_options(group, values)
                part.written.update(values)
            self._hold()

    def _hold(self) -> None:
        groups, options = self.optimizer.param_groups, {p.set_by_plan for p in self.parts}
        keys = {"weight_decay", *map(key_of, itertools.chain(*options))}
        self._held = {key: [group.get(key) for group in groups] for key in keys}

    def fill(self, rates: list[float]) -> None:
        for group, rate in zip(self.optimizer.param_groups, rates, strict=True):
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(rate)  # compiled and captured steps hold this very tensor
            else:
                group["lr"] = rate
        self._rates = [group["lr"] for group in self.optimizer.param_groups]
        self._versions = [r._version for r in self._rates if isinstance(r, Tensor)] or None

    def rates_were_zeroed(self) -> bool:
        """Whether something has put a 0 in place of every rate. Mostly one look at the first."""
        groups = self.optimizer.param_groups
        return groups[0]["lr"] is not self._rates[0] and not any(group["lr"] for group in groups)

    def check_untouched(self) -> None:
        """Raise if anything but the run has written what the plan sets, and put it back."""
        if self._era is None:
            return
        groups = self.optimizer.param_groups
        if self._versions is None:
            intact = [group["lr"] for group in groups] == self._rates
        else:
            versions = [rate._version for rate in self._rates if isinstance(rate, Tensor)]
            same_ones = [id(group["lr"]) for group in groups] == list(map(id, self._rates))
            intact = same_ones and versions == self._versions
        if not intact:
            found = [float(group["lr"]) for group in self._live()]
            self.fill(self._values)
            # Moving a rate into a tensor is no write, so each is compared in its own precision.
            for group, rate in zip(groups, found, strict=True):
                if rate != float(group["lr"]):
                    raise _overruled(group, "lr", rate, float(group["lr"]))
        for key, values in self._held.items():
            if [group.get(key) for group in groups] != values:
                self._put_options_back()

    def _put_options_back(self) -> None:
        mistakes = []
        for group, part in zip(self._live(), self.parts, strict=True):
            found = read_options(group) | {"weight_decay": group.get("weight_decay")}
            keys = part.written.keys() & {"weight_decay", *part.set_by_plan}
            planned = {key: part.written[key] for key in keys}
            mistakes += [
                _overruled(group, key, found.get(key), value)
                for key, value in planned.items()
                if found.get(key) != value
            ]
            write_options(group, planned)
        self._hold()  # the other of the two betas may be the user's to write
        if mistakes:
            raise mistakes[0]


def _overruled(group: ParamGroup, key: str, found: Any, planned: Any) -> PlanError:
    def shown(value: Any) -> str:
        return f"{value:g}" if isinstance(value, float) else quote(value)

    instead = "optimizer.run.set_lr(value), run.scale(factor) or " if key == "lr" else ""
    within = "" if key == key_of(key) else f"{key} in "
    return PlanError(
        f'{within}group["{key_of(key)}"] of {quote(group.get("name"))} was set to {shown(found)} '
        f"behind the plan's back; the plan says {shown(planned)}",
        f"Remove any scheduler and any code that writes it. Use {instead}run.change(plan).",
    )
