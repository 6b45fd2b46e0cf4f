"""Phases for what stock schedulers do beyond the usual shapes. Their values are still checked."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.optim import lr_scheduler as stock

from lrplan.torch._adopt import schedulers as known
from lrplan.torch._adopt.fitting import Unmatched, fit
from lrplan.torch._adopt.script import Script
from lrplan.torch._adopt.shapes import Spec
from lrplan.torch._adopt.spelling import open_ended, tidied
from lrplan.torch._adopt.traces import Trace

_MOST_CYCLES = 64


def hints_for(script: Script, at: int, key: str, values: Trace, peak: float) -> list[Spec]:
    """For one number of the group at that index, whose `values` are shares of `peak`."""
    hints: list[Spec] = []
    for each, index in script.schedulers_of(at):
        if isinstance(each, stock.CyclicLR):
            hints += _cyclic(each, index, key, peak, len(values))
        elif isinstance(each, stock.CosineAnnealingWarmRestarts):
            cycle = {"length": each.T_0, "start": float(each.base_lrs[index]) / peak}
            cosine = {"cosine": cycle | {"to": each.eta_min / peak}}
            hints.append({"repeat": {"phases": cosine, "stretch": each.T_mult}})
        elif known.is_timms(each) and hasattr(each, "lr_min"):
            scale = script.groups[at].get("lr_scale", 1) / peak
            levels = (float(each.base_values[index]) * scale, each.lr_min * scale)
            hints += (_timms_cycles if hasattr(each, "cycle_mul") else _timms_wsd)(each, *levels)
    if key == "lr":
        with contextlib.suppress(Unmatched):
            hints += _chain(script, at, values)
    return hints


def _cyclic(cyclic: Any, index: int, key: str, peak: float, ticks: int) -> Iterator[Spec]:
    up, period = round(cyclic.total_size * cyclic.step_ratio), round(cyclic.total_size)
    halves = cyclic.mode == "triangular2"
    if key != "lr" and not cyclic.cycle_momentum:
        return
    ends = ("base_lrs", "max_lrs") if key == "lr" else ("base_momentums", "max_momentums")
    low, high = (float(getattr(cyclic, name)[index]) / peak for name in ends)
    outer, middle = (0.0, high - low) if key == "lr" else (high - low, 0.0)
    rise = {"linear": {"length": up, "start": outer, "to": middle}}
    cycle = [rise, {"linear": {"length": period - up, "to": outer}}]
    waves: Spec = {"repeat": {"phases": cycle} | ({"shrink": 0.5} if halves else {})}
    if cyclic.mode == "exp_range":
        waves = {"product": {"of": [waves, {"exponential": {"factor": cyclic.gamma}}]}}
    fading = math.log(2) / period if halves else -math.log(cyclic.gamma or 1)
    if key == "lr":
        yield {"plus": {"of": [low, waves]}}
    elif fading > 0:  # the momentum dips from its top, so its troughs rise as the waves fade
        arc = {"shape": "exponential", "start": low, "power": fading * ticks, "over": ticks}
        arc["to"] = high - (high - low) * math.exp(-fading * ticks)
        yield {"plus": {"of": [{"arc": arc | ({"stair": period} if halves else {})}, waves]}}


def _timms_cycles(timm: Any, base: float, floor: float) -> Iterator[Spec]:
    name, shape, low, high = "cosine", {}, 0.0, 1.0
    if hasattr(timm, "power"):
        name, shape = "polynomial", {"power": timm.power}
    elif hasattr(timm, "lb"):
        name, low, high = "tanh", timm.lb, timm.ub
    bend = getattr(timm, "k_decay", 1)
    repeats: list[Spec] = []
    begin, first = 0.0, 0 if timm.warmup_prefix else timm.warmup_t
    if name == "tanh" and not timm.warmup_t:
        first = 1  # the first update has the rate that it was built with, which is off the curve
    for cycle in range(min(timm.cycle_limit, _MOST_CYCLES)):
        length, top = timm.t_initial * timm.cycle_mul**cycle, base * timm.cycle_decay**cycle
        ticks = max(math.ceil(begin - 1e-9), first), math.ceil(begin + length - 1e-9)
        x = [low + (high - low) * (tick - begin) / length for tick in ticks]
        if ticks[0] < ticks[1]:
            keys = {"start": top, "to": floor, **shape}
            arc = {"shape": name, **keys, "begin": x[0], "end": x[1]}
            arc |= {} if bend == 1 else {"bend": bend}
            whole = name != "tanh" and bend == 1 and x == [0, 1]
            called, keys = (name, keys) if whole else ("arc", arc)
            yield {called: keys | {"over": ticks[1] - ticks[0]}}
            if cycle < 2 < timm.cycle_limit and x == [low, high]:
                repeats += _repeated(timm, called, keys | {"length": round(length)})
        begin += length
    yield from repeats


def _repeated(timm: Any, name: str, keys: dict[str, Any]) -> Iterator[Spec]:
    def repeat(shrink: float, **levels: float) -> Spec:
        phases = {name: keys | levels}
        return {"repeat": {"phases": phases, "stretch": timm.cycle_mul, "shrink": shrink}}

    yield repeat(timm.cycle_decay)
    # The floor does not shrink with the peaks.
    yield {"plus": {"of": [repeat(timm.cycle_decay, to=0.0), repeat(1, start=0.0)]}}


def _timms_wsd(timm: Any, base: float, floor: float) -> Iterator[Spec]:
    """Its decay multiplies a stable phase that goes on falling."""
    if getattr(timm, "stable_fn", "constant") == "constant" or callable(timm.decay_fn):
        return
    name, keys = {
        "1-sqrt": ("cooldown", {}),
        "power": ("cooldown", {"power": timm.decay_power}),
        "exp": ("arc", {"shape": "exponential", "power": -math.log(timm.decay_ratio)}),
    }.get(timm.decay_fn, (timm.decay_fn, {}))
    power = 0.5 if timm.stable_fn == "rsqrt" else timm.stable_power
    since = timm.stable_timescale + timm.t_initial - timm.decay_t
    start = base * (timm.stable_timescale / since) ** power
    stable = {"inverse_time": {"start": start, "factor": 1 / since, "power": power}}

    def decay(start: float, to: float) -> Spec:
        return {name: {"start": start, "to": to, **keys, "over": timm.decay_t}}

    if not floor:
        yield {"product": {"of": [stable, decay(1.0, 0.0)]}}
    above = {"product": {"of": [{"maximum": {"of": [stable, floor]}}, decay(1.0, 0.0)]}}
    yield {"plus": {"of": [above, decay(0.0, floor)]}}


def _chain(script: Script, at: int, values: Trace) -> Iterator[Spec]:
    """Schedulers that each multiply the rate give the product of what each gives alone."""

    def links(schedulers: list[Any]) -> list[Any]:
        found = []
        for each in schedulers:
            is_chain = isinstance(each, stock.ChainedScheduler)
            found += links(known.members(each)) if is_chain else [each]
        return found

    factors: list[Any] = []
    scale, count = float(values[0]), len(links(script.schedulers))
    for place in range(count if count > 1 else 0):
        copies = script.copies()
        alone = copies.traces(len(values), links(copies.schedulers)[place])[at]["lr"]
        if len(alone) > 1 and alone[0]:
            scale *= float(alone.max() / alone[0])
            factors.append(_factor_of(alone / alone.max(), trusted=True))
    if len(factors) > 1:
        yield {"product": {"of": factors + ([] if math.isclose(scale, 1) else [scale])}}


def _factor_of(values: Trace, trusted: bool) -> Any:
    phases = open_ended(tidied(fit(values, trusted=trusted), 1.0), fills=False)
    return phases if phases[1:] else phases[0]


def under_a_warmup(values: Trace) -> Iterator[Spec]:
    """A function may multiply its decay by a warmup, rather than begin it after one."""
    top = int(np.diff(values, 2).argmin()) + 1 if len(values) > 2 else 0  # the sharpest corner
    for length, ahead in ((top, 0), (top + 1, 1), (top, 1)) if top > 1 else ():
        rise = np.minimum((np.arange(len(values)) + ahead) / length, 1)
        rest = np.divide(values, rise, out=np.ones(len(values)), where=rise > 0)
        warmup = {"linear": {"length": length, "start": 0.0, "to": 1.0}}
        with contextlib.suppress(Unmatched):
            decay = _factor_of(rest, trusted=False)
            yield {"product": {"of": [{"warmup": {"length": length}} if ahead else warmup, decay]}}
