"""The highest value of a curve over a stretch of a run, without visiting every update."""

import math
from collections.abc import Callable, Iterator

from lrplan._errors import PlanError
from lrplan._schedules import arc, formulas
from lrplan._schedules.curves import (
    Combined,
    Constant,
    Curve,
    Periodic,
    Pieces,
    Shifted,
    Staired,
    Stairs,
)
from lrplan._schedules.function import checked_value
from lrplan._schedules.phase import Placed

_SAMPLES = 128


def highest(curve: Curve, first: int, last: int) -> float:
    """From `first` to `last`, both included. A curve whose shape is not known is sampled."""
    return max(_value(curve, step) for step in {first, *_candidates(curve, first, last)})


def _value(curve: Curve, step: int) -> float:
    try:
        return checked_value(curve, step)
    except PlanError:
        return math.inf


def _candidates(curve: Curve, first: int, last: int) -> Iterator[int]:
    """Steps among which is one where it is highest."""
    if first > last:
        return
    yield from (first, last)
    match curve:
        case Constant() | Staired():
            pass
        case Placed(formula) if type(formula).__module__ in (formulas.__name__, arc.__name__):
            pass  # each only rises, or only falls
        case Stairs(boundaries):
            yield from (step for step in boundaries if first < step < last)
        case Shifted(inner, origin):
            found = _candidates(inner, max(first - origin, 0), last - origin)
            yield from (step + origin for step in found)
        case Pieces():
            for begin, end, piece in curve.spans():
                yield from _candidates(piece, max(begin, first), min(end - 1, last))
        case Periodic(inner, period, shrink):
            low, high = first // period, last // period
            for cycle in {low, low + 1} if shrink <= 1 else {max(high - 1, low), high}:
                begin = cycle * period
                found = _candidates(inner, max(first - begin, 0), min(last - begin, period - 1))
                yield from (step + begin for step in found)
        case Combined(how, parts):
            moving = [part for part in parts if not isinstance(part, Constant)]
            steps = {step for part in moving for step in _candidates(part, first, last)}
            yield from steps
            if how != "maximum" and len(moving) > 1:  # one may rise while another falls
                yield search(lambda step: _value(curve, step), first, last, *steps)
        case _:
            yield search(lambda step: _value(curve, step), first, last)


def search(value: Callable[[int], float], first: int, last: int, *hints: int) -> int:
    """Where `value` is highest, by samples that close in on the best. Short spans are exact."""
    if last - first <= 2 * _SAMPLES:
        return max(range(first, last + 1), key=value)
    even = (first + (last - first) * index // _SAMPLES for index in range(_SAMPLES + 1))
    near = (first + 2**power for power in range((last - first).bit_length() - 1))
    steps = sorted({*even, *near, *hints})
    best = max(range(len(steps)), key=lambda index: value(steps[index]))
    closer = search(value, steps[max(best - 1, 0)], steps[min(best + 1, len(steps) - 1)])
    return max(steps[best], closer, key=value)
