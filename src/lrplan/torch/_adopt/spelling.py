"""Phases in ticks, written as a person would write them in a plan."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from lrplan._errors import PlanError
from lrplan._schedules.formulas import Decay
from lrplan._schedules.function import schedule
from lrplan._schedules.lengths import UPDATES
from lrplan._schedules.phase import PHASES
from lrplan.torch._adopt.shapes import Spec
from lrplan.torch._adopt.traces import Trace

_LENGTHS = ("length", "over", "stair", "every", "timescale", "boundaries")


def named(phase: Spec) -> tuple[str, dict[str, Any]]:
    [(name, keys)] = phase.items()
    return name, keys


def lasting(phase: Spec, length: int) -> Spec:
    name, keys = named(phase)
    return {name: {"length": length} | {k: v for k, v in keys.items() if k != "length"}}


def drawn(phases: Any) -> Callable[[Any], Trace]:
    """As a function of ticks, which is NaN if the phases are not valid."""
    try:
        return schedule(phases)
    except PlanError:
        return lambda u: np.full(np.shape(u), np.nan)


def short(value: float) -> float:
    """Without the digits that rounding added."""
    return float(f"{value:.10g}")


def rounded(phase: Spec, fits: Callable[[Spec], bool]) -> Spec | None:
    """With numbers as short as will fit, if any do."""
    phase = copy.deepcopy(phase)
    numbers = list(_numbers_in(phase))
    for digits in (4, 6, 8, 10, 13, 17):  # all at once, since the error of one may offset another's
        for holder, key, value in numbers:
            holder[key] = _with_digits(value, digits)
        if fits(phase):
            break
    else:
        return None
    for holder, key, value in numbers:
        fitting = holder[key]
        shorter = [_with_digits(value, fewer) for fewer in (4, 10) if fewer < digits]
        for each in [0.0, *shorter] if value < 1e-6 and key in ("to", "begin") else shorter:
            holder[key] = each
            if fits(phase):
                break
        else:
            holder[key] = fitting
    return phase


def _with_digits(value: float, digits: int) -> float:
    return 0.0 if -1e-6 < value < 1e-13 else float(f"{value:.{digits}g}")


def _numbers_in(part: Any) -> Iterator[tuple[Any, Any, float]]:
    """Each with its holder and its key. Whole numbers are lengths."""
    for key, value in part.items() if isinstance(part, dict) else enumerate(part):
        if isinstance(value, dict | list):
            yield from _numbers_in(value)
        elif isinstance(value, float):
            yield part, key, value


def _mapped(spec: Any, change: Callable[[str, dict[str, Any]], tuple[str, dict[str, Any]]]) -> Any:
    """A copy with each phase changed, nested ones too."""
    if isinstance(spec, list):
        return [_mapped(each, change) for each in spec]
    if not isinstance(spec, dict):
        return spec
    name, keys = named(spec)
    inner = {key: _mapped(keys[key], change) for key in ("of", "phases") if key in keys}
    return dict([change(name, keys | inner)])


def _with_lengths(keys: dict[str, Any], change: Callable[[Any], Any]) -> dict[str, Any]:
    return {
        key: ([*map(change, v)] if isinstance(v, list) else change(v)) if key in _LENGTHS else v
        for key, v in keys.items()
    }


def in_stairs(spec: Any, width: int, unit: str = UPDATES) -> Any:
    """With each tick held for that many of the unit."""

    def change(name: str, keys: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        if name == "rsqrt":
            rest = {key: value for key, value in keys.items() if key != "timescale"}
            name, keys = "inverse_time", rest | {"factor": 1 / keys["timescale"], "power": 0.5}
        if "stair" in PHASES[name].model_fields:
            keys = keys | {"stair": keys.get("stair", 1)}
        elif "staircase" in PHASES[name].model_fields:
            keys = keys | {"every": keys.get("every", 1), "staircase": True}
        suffix = "" if unit == UPDATES else f" {unit}"
        return name, _with_lengths(keys, lambda n: f"{n * width}{suffix}" if suffix else n * width)

    return spec if (width, unit) == (1, UPDATES) else _mapped(spec, change)


def tidied(phases: list[Spec], level: float | None) -> list[Spec]:
    """Without what goes without saying after `level`, and with steps as one `piecewise`."""
    tidy: list[Spec] = []
    begin = 0
    for phase in phases:
        name, keys = named(phase)
        before, own = named(tidy[-1]) if tidy else ("", {})
        if name == "hold" and before in ("hold", "piecewise") and level is not None:
            boundaries = [*own.get("boundaries", ()), begin]
            values = [*own.get("values", [short(level)]), keys["start"]]
            length = own["length"] + keys["length"]
            tidy[-1] = {"piecewise": {"length": length, "boundaries": boundaries, "values": values}}
        else:
            said = {k: PHASES[name].model_fields[k].default for k in keys if k != "start"}
            said |= {"length": None, "over": keys["length"]}
            if level is not None and abs(keys.get("start", np.inf) - level) <= 1e-9 * level:
                said["start"] = keys.get("start")
            if name == "warmup" and level is None:
                del said["to"]
            tidy.append({name: {k: v for k, v in keys.items() if k not in said or v != said[k]}})
        begin += keys["length"]
        level = float(drawn(phase)(keys["length"]))
    return tidy


def open_ended(phases: list[Spec], fills: bool) -> list[Spec]:
    """With the last phase taking the rest. `fills` says that the run ends just where it does."""
    name, keys = named(phases[-1])
    rest = {key: value for key, value in keys.items() if key != "length"}
    is_decay = issubclass(PHASES[name], Decay)
    if not fills and (name == "warmup" or (is_decay and "over" not in keys)):
        if not is_decay:
            return phases
        rest["over"] = keys["length"]
    return [*phases[:-1], {name: rest}]
