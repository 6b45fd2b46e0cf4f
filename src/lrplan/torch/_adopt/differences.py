"""Where a script and a plan first part."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from lrplan._errors import quote
from lrplan._plan.plan import Plan
from lrplan._record import flow, parts
from lrplan._run import Controller, Era, Request, TotalLike
from lrplan._schedules.lengths import Span
from lrplan.torch._adopt.plateau import plateau_difference
from lrplan.torch._adopt.script import Script
from lrplan.torch._adopt.traces import Trace, record
from lrplan.torch._options import algorithm_of

TOLERANCE = 1e-6  # of a number's peak
_WORDS = {"lr": "the rate", "weight_decay": "the weight decay"}
_ZERO = np.zeros(1)


class Parting(NamedTuple):
    update: int
    name: str
    what: str


def era_of(script: Script, plan: Plan, total: TotalLike) -> Era:
    """The plan as `optimizer` would bind it, or `attach` if only that can."""
    model = script.model
    if script.needs_attach:
        groups = {name: script.groups[at] for name, at in script.group_of.items()}
        decays = {name: float(group.get("weight_decay") or 0) for name, group in groups.items()}
        model = replace(model, algorithm=algorithm_of(script.optimizers[0]), decays=decays)
    if total is None and plan.total is None:
        total = script.own_total()
    return Controller.start(Request.of(plan, total, script.units), model).era


def updates_to_compare(script: Script, era: Era) -> int:
    if era.total:
        return era.total
    lengths = (part for part in parts(era.request.plan) if isinstance(part, Span))
    return 2 * max(script.horizon(), sum(map(era.frame(0).updates, lengths)), 50)


def difference(
    script: Script, era: Era, traces: list[dict[str, Trace]], updates: int
) -> str | None:
    """`traces` are those of the script's groups, for the ticks of that many updates."""
    sides = defaultdict(list)
    for param in script.model.params:
        if not param.frozen:
            sides[script.group_of.get(param.name), era.index_of[param.name]].append(param.name)
    judge, found = _Judge(script, era, traces, updates), []
    for (at, index), names in sides.items():
        if first := min(judge.partings(at, index, names), key=lambda each: each[0], default=None):
            found += [Parting(first[0], name, first[1]) for name in names]
    if not found:
        return plateau_difference(script, era.request.plan)
    order = {param.name: place for place, param in enumerate(script.model.params)}
    update, name, what = min(found, key=lambda each: (each.update, order[each.name]))
    count = f"{len(found):,} of {sum(map(len, sides.values())):,} parameters differ at some update"
    return f"They first part at update {update:,}, where {quote(name)} {what}. {count}."


class _Judge:
    def __init__(
        self, script: Script, era: Era, traces: list[dict[str, Trace]], updates: int
    ) -> None:
        self._script, self._era, self._theirs = script, era, traces
        self._ticks = script.ticks(updates)
        self._rates = record(era.next_rates, updates)
        if era.decay_is_scheduled or any(group.turns for group in era.groups):
            self._decays = record(era.next_decays, updates)
        else:
            self._decays = record(era.next_decays, 1)
        cells = [(number, key) for number, curves in era.option_curves.items() for key in curves]

        def options_at(step: int) -> Iterator[float]:
            options = era.scheduled_options(step)
            return (options[number][key] for number, key in cells)

        self._options = dict(zip(cells, record(options_at, updates * bool(cells)), strict=True))

    def partings(self, at: int | None, index: int, names: list[str]) -> Iterator[tuple[int, str]]:
        """For the script's group and the plan's: each update at which they part, and how."""
        group, script = self._era.groups[index], self._script
        if at is None:
            for update, _ in self._apart("lr", _ZERO, self._rates[index]):
                yield update, "is not in the optimizer, but the plan trains it"
            return
        theirs = self._theirs[at]
        yield from self._apart("lr", theirs["lr"], self._rates[index])
        if not group.ever_trains:
            return
        yield from self._apart("weight_decay", theirs["weight_decay"], self._decays[index])
        if group.trust:
            yield 0, "has a trust ratio in the plan, and none in the optimizer"
        plan = self._era.request.plan
        # Over an optimizer that is attached, what the plan leaves out stays as it is.
        written = group.optimizer_number or "optimizer" in plan.model_fields_set
        name = script.names[at] or type(script.owners[at]).__name__
        if (written or not script.needs_attach) and name != group.optimizer._algorithm:
            yield (
                0,
                f"is moved by {name} in the script, and {group.optimizer._algorithm} in the plan",
            )
            return
        ours: dict[str, Any] = vars(group.optimizer)
        if any(script.scales_otherwise(each, ours.get("input_axes")) for each in names):
            yield 0, "is scaled as torch's Muon does only with `input_axes: [-1]` in the plan"
        for key, value in script.options(at, theirs).items():
            is_kept = script.needs_attach and key not in group.optimizer.model_fields_set
            if isinstance(value, np.ndarray):
                own = self._options.get((group.optimizer_number, key))
                if own is None:
                    own = value[:1] if is_kept else np.array([ours[key]])
                yield from self._apart(key, value, own)
            elif not is_kept and value != ours[key]:
                yield (
                    0,
                    f"has {key}: {flow(value)} in the script, and {flow(ours[key])} in the plan",
                )

    def _apart(self, key: str, theirs: Trace, ours: Trace) -> Iterator[tuple[int, str]]:
        theirs, ours = np.broadcast_arrays(theirs[self._ticks] if theirs[1:].size else theirs, ours)
        gaps, peak = np.abs(theirs - ours), max(np.nanmax(theirs, initial=0), ours.max())
        if (close := gaps <= TOLERANCE * peak).all() and peak < np.inf:
            return
        first, widest = int(close.argmin()), int(gaps.argmax())
        text = (
            f"has {_WORDS.get(key, key)} {theirs[first]:.7g} in the script, and {ours[first]:.7g} "
            f"in the plan. The gap is widest at update {widest:,}: "
            f"{100 * float(gaps[widest]) / float(peak or 1):.3g}% of the peak"
        )
        yield first, text
