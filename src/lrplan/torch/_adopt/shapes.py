"""The usual shapes of a schedule, each drawn through a few points of a stretch of values."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from lrplan.torch._adopt.traces import Trace

Spec = dict[str, dict[str, Any]]  # a phase with all its lengths in ticks, and none of its own


class Guess(NamedTuple):
    at: Callable[[Trace], Any]
    spellings: Callable[[int], list[Spec]]  # for that length, the plainest first
    end: float = math.inf  # where it has run its course


def _points(values: Trace, count: int) -> tuple[int, list[float]]:
    """Evenly spaced, with their spacing. They keep off the end, where a curve may be steep."""
    gap = max((len(values) - 1) // count, 1)
    return gap, [float(values[index * gap]) for index in range(count)]


def _line(values: Trace) -> Guess:
    first, slope = float(values[0]), float(values[-1] - values[0]) / (len(values) - 1)

    def spellings(length: int) -> list[Spec]:
        return [
            {"warmup": {"to": slope * length}},
            {"linear": {"start": first, "to": first + slope * length, "over": length}},
        ]

    return Guess(lambda u: first + slope * u, spellings)


def _exponential(values: Trace) -> Guess:
    last = int(np.count_nonzero(values > 1e-200)) - 1
    first, factor = float(values[0]), (float(values[last]) / float(values[0])) ** (1 / last)
    spec = {"exponential": {"start": first, "factor": factor}}
    return Guess(lambda u: first * factor**u, lambda _: [spec])


def _wave(start: float, to: float, half: float, past: float) -> Guess:
    """Half a cosine wave of that many ticks, of which `past` lie before the stretch."""

    def spellings(length: int) -> list[Spec]:
        part = {"begin": past / half, "end": (past + length) / half, "over": length}
        levels = {"start": start, "to": to}
        return [{"cosine": {**levels, "over": round(half)}}, {"arc": {**levels, **part}}]

    return Guess(
        lambda u: to + (start - to) * (1 + np.cos(np.pi * (u + past) / half)) / 2,
        spellings,
        half - past,
    )


def _cosine(values: Trace) -> Guess:
    gap, (a, b, c) = _points(values, 3)
    cosine = (a - c) / (a - b) / 2 - 1
    return _wave(a, a - 2 * (a - b) / (1 - cosine), math.pi * gap / math.acos(cosine), 0.0)


def _cosine_from_midway(values: Trace) -> Guess:
    gap, (a, b, c, d) = _points(values, 4)
    cosine = (b - a + d - c) / (c - b) / 2
    turn, middle = math.acos(cosine), (a + c - 2 * cosine * b) / (2 - 2 * cosine)
    along, across = a - middle, ((a - middle) * cosine - b + middle) / math.sin(turn)
    angle = math.atan2(across, along)
    height = math.copysign(math.hypot(along, across), angle)
    return _wave(
        middle + height, middle - height, math.pi * gap / turn, angle % math.pi * gap / turn
    )


def _cooldown(values: Trace) -> Guess:
    gap, (a, b, c) = _points(values, 3)
    power = math.log2((c - a) / (b - a))

    def at(u: Any) -> Any:
        return a + (b - a) * (u / gap) ** power

    def spellings(length: int) -> list[Spec]:
        return [{"cooldown": {"start": a, "to": at(length), "power": power, "over": length}}]

    return Guess(at, spellings)


def _power(values: Trace) -> Guess:
    """`floor + height |u - pole|^power`: a polynomial, or an inverse root of the time."""
    gap, (a, b, c, d) = _points(values, 4)
    early, late = math.log((c - b) / (b - a)), math.log((d - c) / (c - b))
    pole = (early - 2 * late) / (early - late)

    def misses(pole: float, power: float) -> Trace:
        g = np.abs(np.arange(4) - pole) ** power
        return np.array((g[1:3] - g[0]) / (g[3] - g[0]) - [(b - a) / (d - a), (c - a) / (d - a)])

    guess = np.array([pole, 1 + early * (1 - pole)])
    for _ in range(12):  # Newton's method, from what the slopes suggest
        miss, nudges = misses(*guess), np.diag(1e-7 * (1 + np.abs(guess)))
        slopes = [(misses(*(guess + nudge)) - miss) / nudge.sum() for nudge in nudges]
        guess -= np.linalg.solve(np.transpose(slopes), miss)
    pole, power = float(guess[0]) * gap, float(guess[1])
    drop = (a - d) / (1 - abs(1 - 3 * gap / pole) ** power)
    floor = a - drop

    def at(u: Any) -> Any:
        return floor + drop * np.abs(1 - u / pole) ** power

    def spellings(length: int) -> list[Spec]:
        if power < 0:
            inverse = {"factor": -1 / pole, "power": -power}
            return [
                {"rsqrt": {"start": a, "timescale": round(-pole)}},
                {"inverse_time": {"start": a, **inverse}},
                {"plus": {"of": [floor, {"inverse_time": {"start": drop, **inverse}}]}},
            ]
        arc = {"shape": "polynomial", "to": floor, "power": power, "over": length}
        if pole < 0:
            return [
                {"arc": {**arc, "start": at(length), "begin": length / (length - pole), "end": 0}}
            ]
        return [
            {"polynomial": {"start": a, "to": floor, "power": power, "over": round(pole)}},
            {"arc": {**arc, "start": a, "end": length / pole}},
        ]

    return Guess(at, spellings, pole if pole > 0 else math.inf)


def _exponential_to_a_floor(values: Trace) -> Guess:
    gap, (a, b, c) = _points(values, 3)
    rate = -math.log((c - b) / (b - a)) / gap
    factor = math.exp(-rate)
    drop = (a - b) / (1 - factor**gap)

    def at(u: Any) -> Any:
        return a - drop + drop * factor**u

    def spellings(length: int) -> list[Spec]:
        arc = {"shape": "exponential", "start": a, "to": at(length), "over": length}
        return [
            {"plus": {"of": [a - drop, {"exponential": {"start": drop, "factor": factor}}]}},
            {"arc": {**arc, "power": rate * length}},
        ]

    return Guess(at, spellings)


def _logarithm(values: Trace) -> Guess:
    first, slope = float(values[0]), float(values[-1] - values[0]) / math.log(len(values))

    def spellings(length: int) -> list[Spec]:
        rise = {"warmup": {"to": slope * math.log(length), "shape": "log"}}
        return [rise, {"plus": {"of": [first, rise]}}]

    return Guess(lambda u: first + slope * np.log1p(u), spellings)


class Shape(NamedTuple):
    guess: Callable[[Trace], Guess]
    free: int  # it passes through any this many values, so only more are evidence


PLAIN = [Shape(_line, 2), Shape(_exponential, 2), Shape(_cosine, 3)]
RARE = [
    Shape(_cooldown, 3),
    Shape(_power, 4),
    Shape(_cosine_from_midway, 4),
    Shape(_exponential_to_a_floor, 3),
    Shape(_logarithm, 2),
]
