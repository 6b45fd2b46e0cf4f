"""Curves: schedules that have been fitted into a run, as functions of the step."""

import bisect
import functools
import heapq
import itertools
import operator
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from lrplan._schedules.maths import SCALAR, Math, Number


class Curve(ABC):
    @abstractmethod
    def at(self, step: Number, xp: Math) -> Number: ...

    def ending(self, step: int) -> float:
        """The level that the curve hands on if it stops just before `step`."""
        return float(self.at(step, SCALAR))

    def corners(self) -> Iterable[int]:
        """The steps at which it jumps or bends, in rising order. There may be no last one."""
        return ()


@dataclass(frozen=True)
class Constant(Curve):
    level: float

    def at(self, step: Number, xp: Math) -> Number:
        return self.level


@dataclass(frozen=True)
class Stairs(Curve):
    """`levels[i]` once i of the sorted boundaries are reached."""

    boundaries: tuple[int, ...]
    levels: tuple[float, ...]

    def at(self, step: Number, xp: Math) -> Number:
        return xp.pick(self.levels, xp.reached(self.boundaries, step))

    def corners(self) -> Iterable[int]:
        return self.boundaries


@dataclass(frozen=True)
class Staired(Curve):
    """A curve that only rises or only falls, read once in each stair of `width` steps.

    Its corners are the curve's own, so that stairs do not hide where the phases meet.
    """

    curve: Curve
    origin: int  # where a stair begins
    width: int
    read_at: int  # the step of each stair whose value it holds, from 0
    end: int

    def at(self, step: Number, xp: Math) -> Number:
        return self.curve.at(step - (step - self.origin) % self.width + self.read_at, xp)

    def ending(self, step: int) -> float:
        return self.curve.ending(step) if step >= self.end else super().ending(step)

    def corners(self) -> Iterable[int]:
        return self.curve.corners()


@dataclass(frozen=True)
class Shifted(Curve):
    """A curve whose step 0 falls on `origin`."""

    curve: Curve
    origin: int

    def at(self, step: Number, xp: Math) -> Number:
        return self.curve.at(xp.maximum(step - self.origin, 0), xp)

    def ending(self, step: int) -> float:
        return self.curve.ending(max(step - self.origin, 0))

    def corners(self) -> Iterable[int]:
        return (corner + self.origin for corner in self.curve.corners())


@dataclass(frozen=True)
class Pieces(Curve):
    """Curves in turn. Curve i takes over at `boundaries[i - 1]`, and all see the same step."""

    boundaries: tuple[int, ...]
    curves: tuple[Curve, ...]

    def at(self, step: Number, xp: Math) -> Number:
        if xp is SCALAR:
            return self.curves[bisect.bisect_right(self.boundaries, step)].at(step, xp)
        value = 0.0
        for begin, end, curve in self.spans():
            if max(begin, 0) < end and begin <= xp.last_step:
                # Every branch is computed, so each must stay where its formula is defined.
                inside = xp.minimum(xp.maximum(step, max(begin, 0)), min(end, xp.last_step))
                value = xp.where(step >= max(begin, 0), curve.at(inside, xp), value)
        return value

    def ending(self, step: int) -> float:
        return self.curves[bisect.bisect_left(self.boundaries, step)].ending(step)

    def corners(self) -> Iterator[int]:
        for begin, end, curve in self.spans():
            yield begin
            inner = itertools.takewhile(end.__gt__, curve.corners())
            yield from filter(begin.__lt__, inner)

    def spans(self) -> Iterator[tuple[int, int, Curve]]:
        return zip((0, *self.boundaries), (*self.boundaries, 2**63), self.curves, strict=True)


@dataclass(frozen=True)
class Combined(Curve):
    how: str  # product, plus, maximum or minimum
    curves: tuple[Curve, ...]

    def at(self, step: Number, xp: Math) -> Number:
        return self.combine((curve.at(step, xp) for curve in self.curves), xp)

    def ending(self, step: int) -> float:
        return float(self.combine((curve.ending(step) for curve in self.curves), SCALAR))

    def corners(self) -> Iterable[int]:
        return heapq.merge(*(curve.corners() for curve in self.curves))

    def combine(self, values: Iterable[Number], xp: Math) -> Number:
        combine = _ARITHMETIC.get(self.how) or getattr(xp, self.how)
        return functools.reduce(combine, values)


_ARITHMETIC = {"product": operator.mul, "plus": operator.add}


@dataclass(frozen=True)
class Periodic(Curve):
    """The first `period` steps of a curve over and over, each time `shrink` times as high."""

    curve: Curve
    period: int
    shrink: float = 1.0

    def at(self, step: Number, xp: Math) -> Number:
        return self.curve.at(step % self.period, xp) * xp.geometric(
            self.shrink, step // self.period
        )

    def ending(self, step: int) -> float:
        cycle = max(step - 1, 0) // self.period
        return self.curve.ending(step - cycle * self.period) * self.shrink**cycle

    def corners(self) -> Iterator[int]:
        for begin in itertools.count(0, self.period):
            yield begin
            inner = itertools.takewhile(self.period.__gt__, self.curve.corners())
            yield from (begin + corner for corner in inner)


def distinct(curves: Sequence[Curve]) -> tuple[list[Curve], list[int]]:
    """Each object once, so that it is evaluated once, and the place of each curve among those."""
    by_id = {id(curve): curve for curve in curves}
    slots = {key: slot for slot, key in enumerate(by_id)}
    return list(by_id.values()), [slots[id(curve)] for curve in curves]


def scaled(curve: Curve, factor: float) -> Curve:
    return curve if factor == 1 else Combined("product", (Constant(factor), curve))
