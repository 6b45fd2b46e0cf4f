"""Writing the plan that a script's traces call for."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from lrplan._errors import PlanError, quote
from lrplan._plan.optimizers import OPTIMIZERS
from lrplan.torch._adopt import schedulers as known
from lrplan.torch._adopt.fitting import Unmatched, fit
from lrplan.torch._adopt.hints import hints_for, under_a_warmup
from lrplan.torch._adopt.plateau import plateau_of
from lrplan.torch._adopt.rules import Keys, Rules, joined
from lrplan.torch._adopt.script import Script
from lrplan.torch._adopt.spelling import in_stairs, open_ended, tidied
from lrplan.torch._adopt.traces import Trace, as_written

BY_HAND = (
    "Write the schedule by hand, with a subclass of lrplan.Schedule for a formula of your own, and "
    "check it with lrplan.torch.compare."
)
_WORDS = {"lr": "rate", "weight_decay": "weight decay"}


class Draft:
    """`traces` are those of the script's groups, for that many `updates`."""

    def __init__(
        self, script: Script, traces: list[dict[str, Trace]], updates: int, ends: bool
    ) -> None:
        self._script, self._traces, self._ends = script, traces, ends
        self._ticks = script.ticks(updates + 1)
        self._rules = Rules(script.model)
        self._curves: list[tuple[str, Trace, Any]] = []
        # A parameter for each group in use.
        self._examples = {at: name for name, at in reversed(script.group_of.items())}

    def keys(self) -> Keys:
        script = self._script
        peaks = {at: self._peak(at) for at in self._examples}
        if not any(peaks.values()):
            fix = "Give it a rate above 0, and parameters that require a gradient."
            raise PlanError("the optimizer never trains anything", fix)
        usual = getattr(script.optimizers[0], "defaults", {}).get("lr")
        keys, rates = self._rules.peaks(self._by_name(peaks), usual and as_written(usual))
        curves = {at: self._curve(at, "lr", peak) for at, peak in peaks.items() if peak}
        schedule = self._usual(curves)
        schedules = self._exceptions(curves, schedule, lambda own: {"schedule": own or "hold"})
        decay, decays = self._decays()
        optimizer, optimizers = self._optimizers()
        unfrozen = (param.name for param in script.model.params if not param.frozen)
        left_out = {name: {} if name in script.group_of else {"frozen": True} for name in unfrozen}
        rules = joined(self._rules.setting(left_out), rates, schedules, decays, optimizers)
        keys |= {"optimizer": optimizer, "weight_decay": decay, "schedule": schedule}
        return keys | {"plateau": plateau_of(script), "rules": rules or None}

    def _by_name(self, values: Mapping[int, Any]) -> dict[str, Any]:
        return {name: values[at] for name, at in self._script.group_of.items() if at in values}

    def _usual(self, values: Mapping[int, Any]) -> Any:
        """The value that most weights have."""
        sizes = Counter[str]()
        for name, value in self._by_name(values).items():
            sizes[repr(value)] += 1 + math.prod(self._script.model.by_name[name].shape)
        return max(values.values(), key=lambda value: sizes[repr(value)])

    def _exceptions(
        self, values: Mapping[int, Any], usual: Any, keys_for: Callable[[Any], Keys]
    ) -> list[Keys]:
        keys = {at: {} if value == usual else keys_for(value) for at, value in values.items()}
        return self._rules.setting(self._by_name(keys))

    def _peak(self, at: int) -> float:
        """The rate that the user wrote, if the schedule comes near it. Otherwise the highest."""
        group, rates = self._script.groups[at], self._traces[at]["lr"]
        highest = float(rates.max(initial=0, where=np.isfinite(rates)))
        own = list(self._script.schedulers_of(at))
        scale = group.get("lr_scale", 1) if any(known.is_timms(each) for each, _ in own) else 1
        written = [each.max_lrs[index] for each, index in own if hasattr(each, "max_lrs")]
        written += [group[key] * scale for key in ("max_lr", "initial_lr") if key in group]
        return next((p for p in map(as_written, written) if p / 2 <= highest <= 3 * p), highest)

    def _decays(self) -> tuple[Any, list[Keys]]:
        values = {at: self._amount(at, "weight_decay") for at in self._examples}
        if not any(values.values()):
            return None, []
        usual = self._usual({at: value for at, value in values.items() if value})
        return usual, self._exceptions(
            values, usual, lambda own: {"weight_decay": own} if own else {"wd_mult": 0}
        )

    def _optimizers(self) -> tuple[Any, list[Keys]]:
        script = self._script
        if script.needs_attach:
            return None, []
        values = {}
        transposed = {at for name, at in script.group_of.items() if script.scales_otherwise(name)}
        for at in self._examples:
            options = script.options(at, self._traces[at])
            options |= {"input_axes": [-1]} if at in transposed else {}
            numbers = [key for key, value in options.items() if isinstance(value, np.ndarray)]
            values[at] = script.names[at], options | {key: self._amount(at, key) for key in numbers}

        def spelled(value: Any, base: Any = (None, None)) -> Any:
            name, options = value
            said = base[1] if name == base[0] else vars(OPTIMIZERS[name]())
            return {name: {key: option for key, option in options.items() if option != said[key]}}

        # As a plan's own optimizer, Muon would choose its matrices itself.
        others = {at: value for at, value in values.items() if value[0] != "muon"}
        usual: Any = self._usual(others) if others else ("adamw", {})
        keys = {at: {"optimizer": spelled(v, usual)} for at, v in values.items() if v != usual}
        # Muon refuses a vector even if the plan freezes it, so no rule may take more than it must.
        kept = (
            [p.name for p in script.model.params if not p.frozen]
            if len(others) < len(values)
            else script.group_of
        )
        return spelled(usual), self._rules.setting(
            {name: {} for name in kept} | self._by_name(keys)
        )

    def _amount(self, at: int, key: str) -> Any:
        trace = self._traces[at][key]
        return as_written(trace[0]) if len(trace) == 1 else self._curve(at, key, 1.0)

    def _curve(self, at: int, key: str, peak: float) -> Any:
        """The phases that give a trace as a share of `peak`. None for 1 throughout."""
        script, count = self._script, int(self._ticks[-2]) + 1
        values = np.broadcast_to(self._traces[at][key][:count] / peak, count)
        if key == "lr" and np.abs(values - 1).max() < 1e-12:
            return None
        for other_key, other, phases in self._curves:
            if key == other_key and np.abs(values - other).max() < 1e-10:
                return phases
        trusted = all(map(known.is_stock, script.schedulers))
        try:
            try:
                phases = fit(values, hints_for(script, at, key, values, peak), trusted)
            except Unmatched:
                phases = fit(values, list(under_a_warmup(values)))
        except Unmatched as failure:
            update = int(np.searchsorted(self._ticks, failure.tick))
            raise PlanError(
                f"from update {update:,} on, the {_WORDS.get(key, key)} of "
                f"{quote(self._examples[at])} follows no shape that lrplan knows",
                BY_HAND,
            ) from None
        phases = tidied(phases, 1.0 if key == "lr" else None)
        fills = self._ends and self._ticks[-1] > self._ticks[-2]
        phases = in_stairs(open_ended(phases, fills), 1, script.unit)
        self._curves.append((key, values, phases))
        return phases
