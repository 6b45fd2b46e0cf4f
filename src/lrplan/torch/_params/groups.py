"""Keeping an optimizer's groups, and the values in them, as the run has them."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lrplan._errors import PlanError, quote
from lrplan._run import Era, Group
from lrplan._schedules.phase import Phases
from lrplan.torch._options import ParamGroup, kept_moving, read_options, write_options

RUN_KEY = "lrplan"  # in each saved group, the whole run as JSON


class ParamGroups:
    """Names are kept by position, so a tensor may be replaced within its group."""

    def __init__(self, optimizer: Optimizer, names: list[list[str]]) -> None:
        self.optimizer = optimizer
        self.names = names
        self.left_out: list[str] = []  # what the user froze is in no group
        self.joining: dict[str, Tensor] = {}  # while add_param_group runs
        self.planned: list[Group] = []  # for each of the optimizer's groups, the era's
        self.own_options: dict[int, dict[str, Any]] = {}
        self._indices: list[int] = []
        self._era: Era | None = None
        self._step = 0
        self._rates: list[Any] = []
        self._values: list[float] = []
        self._versions: list[int] | None = None  # of rates that are tensors
        self._decays: list[float] = []

    def named_tensors(self) -> Iterator[tuple[str, Tensor]]:
        self._check_sizes()
        for names, group in zip(self.names, self.optimizer.param_groups, strict=True):
            yield from zip(names, group["params"], strict=True)

    def _check_sizes(self) -> None:
        if [len(g["params"]) for g in self.optimizer.param_groups] != list(map(len, self.names)):
            raise PlanError(
                "the optimizer's groups were rebuilt behind the plan's back",
                "Add parameters with add_param_group, with their names. An engine that replaces "
                "them with flat buffers, as DeepSpeed does, cannot be used.",
            )

    def forget(self) -> None:
        """Have the next `arrange` begin anew, and forgive whatever was written until then."""
        self._era = None

    def arrange(self, era: Era, step: int) -> bool:
        """Regroup if need be, and say so. In place, as wrappers hold the list and its dicts."""
        went_on, self._step = step >= self._step, step
        if era is self._era and went_on:
            return False
        live = self.optimizer.param_groups
        tensors = {**dict(self.named_tensors()), **self.joining}
        home = {name: index for index, names in enumerate(self.names) for name in names}
        groups, reused = [], set()
        self._indices, self.left_out = [], []
        for index, planned in enumerate(era.groups):
            if planned.user_frozen:
                self.left_out += planned.names
                continue
            source = next((home[name] for name in planned.names if name in home), 0)
            group = _copy_of(live[source]) if source in reused else live[source]
            reused.add(source)
            self.own_options.setdefault(planned.option_set, read_options(group))
            group.update(
                {"params": [tensors[name] for name in planned.names], "name": planned.label}
            )
            # Distributed checkpoints restore only the keys that live groups have.
            group[RUN_KEY] = ""
            group.pop("param_names", None)
            groups.append(group)
            self._indices.append(index)
        live[:] = groups
        self.planned = [era.groups[index] for index in self._indices]
        self.names = [planned.names for planned in self.planned]
        for name in tensors.keys() & self.left_out:
            self.optimizer.state.pop(tensors[name], None)
        for planned, group in zip(self.planned, live, strict=True):
            self._write_fixed_options(planned, group, attached=bool(era.model.algorithm))
        self._era = era
        return True

    def _write_fixed_options(self, planned: Group, group: ParamGroup, attached: bool) -> None:
        given = planned.optimizer._written() if attached else planned.optimizer.__dict__
        options = {k: v for k, v in given.items() if k != "rate_in_momentum"}
        fixed = {key: value for key, value in options.items() if not isinstance(value, Phases)}
        if not attached:
            write_options(self.optimizer.defaults, fixed)
        write_options(group, self.own_options[planned.option_set] | fixed)
        if isinstance(self.optimizer, torch.optim.RMSprop) and options.get("momentum"):
            for weight in group["params"]:
                if (state := self.optimizer.state.get(weight)) and "momentum_buffer" not in state:
                    state["momentum_buffer"] = torch.zeros_like(weight)

    def _ours(self, values: list[float]) -> list[float]:
        return [values[index] for index in self._indices] if self.left_out else values

    def write(self, era: Era, step: int, anew: bool, with_decays: bool) -> None:
        """`anew` looks again at which rates are tensors."""
        groups = self.optimizer.param_groups
        if with_decays and "weight_decay" in groups[0]:
            self._decays = self._ours(era.next_decays(step))
            for group, decay in zip(groups, self._decays, strict=True):
                group["weight_decay"] = decay
        self._values = rates = self._ours(era.next_rates(step))
        if self._versions is None and not anew and type(groups[0]["lr"]) is float:
            for group, rate in zip(groups, rates):  # noqa: B905 - on every update; sizes are checked
                group["lr"] = rate
            self._rates = rates
        else:
            self.fill(rates)
        if era.option_curves:
            options = kept_moving(era.scheduled_options(step))
            for group in groups:
                write_options(group, options)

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
        """Raise if anything but the run has written a rate or a decay, and put it back."""
        if self._era is None:
            return
        groups = self.optimizer.param_groups
        if self._versions is None:
            intact = [group["lr"] for group in groups] == self._rates
        else:
            versions = [rate._version for rate in self._rates if isinstance(rate, Tensor)]
            same = [id(group["lr"]) for group in groups] == list(map(id, self._rates))
            intact = same and versions == self._versions
        if not intact:
            self._check_sizes()
            found = [float(group["lr"]) for group in groups]
            self.fill(self._values)
            # Moving a rate into a tensor is no write, so each is compared in its own precision.
            self._refuse("lr", found, [float(group["lr"]) for group in groups])
        if self._decays and (found := [g["weight_decay"] for g in groups]) != self._decays:
            for group, decay in zip(groups, self._decays, strict=True):
                group["weight_decay"] = decay
            self._refuse("weight_decay", found, self._decays)

    def _refuse(self, key: str, found: list[float], wanted: list[float]) -> None:
        for group, value, planned in zip(self.optimizer.param_groups, found, wanted, strict=True):
            if value != planned:
                instead = (
                    "optimizer.run.set_lr(value), run.scale(factor) or " if key == "lr" else ""
                )
                raise PlanError(
                    f'group["{key}"] of {quote(group["name"])} was set to {value:g} behind the '
                    f"plan's back; the plan says {planned:g}",
                    "Remove any scheduler and any code that writes it. Use "
                    f"{instead}run.change(plan).",
                )


def _copy_of(group: ParamGroup) -> ParamGroup:
    return {k: v.clone() if isinstance(v, Tensor) else v for k, v in group.items()}
