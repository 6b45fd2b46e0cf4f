"""Turning lengths into steps, also after the size of a unit has changed."""

from __future__ import annotations

import bisect
import copy
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any, NamedTuple

from lrplan._errors import PlanError, quote
from lrplan._record import Positive, Record
from lrplan._schedules.lengths import PERCENT, UPDATES, Span

_ARGUMENTS = {
    "epochs": "updates_per_epoch",
    "samples": "samples_per_update",
    "tokens": "tokens_per_update",
}


class Units(Record):
    updates_per_epoch: Positive | None = None
    samples_per_update: Positive | None = None
    tokens_per_update: Positive | None = None

    @classmethod
    def of(cls, *sizes: float | None) -> Units:
        """From the three sizes, in the order in which every public call takes them."""
        return cls(**dict(zip(_ARGUMENTS.values(), sizes, strict=False)))

    def per_update(self, unit: str) -> Fraction | None:
        """How much of a unit one update consumes."""
        if unit == UPDATES:
            return Fraction(1)
        size = getattr(self, _ARGUMENTS[unit])
        if size is None:
            return None
        return 1 / Fraction(size) if unit == "epochs" else Fraction(size)


def nearest_update(steps: Fraction) -> int:
    return (2 * steps.numerator + steps.denominator) // (2 * steps.denominator)


class _Stretch(NamedTuple):
    since: int
    size: Fraction
    consumed: Fraction  # before it


class Clock:
    """The sizes that the units have had, each with the step from which it held.

    A clock never changes. Later ones add to its lists, so that a long ramp stays cheap.
    """

    def __init__(self, unit_sizes: Iterable[tuple[int, Units]]) -> None:
        self._sizes = list(unit_sizes)
        self._stretches: dict[str, list[_Stretch]] = {}
        self._count = len(self._sizes)  # how many of them are this clock's
        self._today = self._count - 1  # the one that formulas count in
        self.format = 2

    @property
    def unit_sizes(self) -> list[tuple[int, Units]]:
        return self._sizes[: self._count]

    def _with(self, **fields: Any) -> Clock:
        clock = copy.copy(self)
        vars(clock).update(fields)
        return clock

    def changed(self, step: int, units: Units) -> Clock:
        since, last = self._sizes[self._count - 1]
        if units == last:
            return self
        if step <= since or self._count < len(self._sizes):
            return Clock([*(each for each in self.unit_sizes if each[0] < step), (step, units)])
        self._sizes.append((step, units))
        return self._with(_count=self._count + 1, _today=self._count, format=2)

    def by_format(self, version: int) -> Clock:
        """Format 1 measured finished phases with today's sizes. Its eras replay as they ran."""
        return self if version == self.format else self._with(format=version)

    def when_ending(self, end: int) -> Clock:
        """The clock for a phase that ends there: it counts in the sizes of its last update."""
        if self.format == 1 or self._sizes[self._today][0] < end:
            return self
        index = max(bisect.bisect_left(self._sizes, end, 0, self._today, key=lambda s: s[0]) - 1, 0)
        return self if index == self._today else self._with(_today=index)

    def counts_like(self, other: Clock) -> bool:
        return self._today == other._today

    def steady(self) -> Clock:
        """The clock of a run that always had today's sizes."""
        sizes: dict[str, float] = {}
        for index in range(self._today, self._count):
            sizes = self._sizes[index][1]._written() | sizes
            if sizes.keys() >= self._sizes[self._count - 1][1].model_fields_set:
                break
        return Clock(((0, Units(**sizes)),))

    def size(self, unit: str) -> Fraction:
        return self._in(unit)[self._today].size

    def _in(self, unit: str) -> list[_Stretch]:
        """A size that was not given is taken to be the next one that was."""
        if unit != UPDATES and not getattr(self._sizes[self._count - 1][1], _ARGUMENTS[unit]):
            name = _ARGUMENTS[unit]
            raise PlanError(
                f"a length in {unit} needs {name}",
                f"Pass {name}=... (on the command line, --{name.replace('_', '-')}).",
            )
        known = self._stretches.setdefault(unit, [])
        for index in range(len(known), self._count):
            if size := self._sizes[index][1].per_update(unit):
                for since, _ in self._sizes[len(known) : index + 1]:
                    last = known[-1] if known else _Stretch(since, size, Fraction(0))
                    consumed = last.consumed + (since - last.since) * last.size
                    known.append(_Stretch(since, size, consumed))
        return known

    def consumed(self, unit: str, step: int) -> Fraction:
        known = self._in(unit)
        index = bisect.bisect_right(known, step, 1, self._count, key=lambda s: s.since)
        since, size, consumed = known[index - 1]
        return consumed + max(step - since, 0) * size

    def step_at(self, unit: str, amount: Fraction) -> int:
        known = self._in(unit)
        index = self._count
        if amount <= known[index - 1].consumed:
            index = bisect.bisect_left(known, amount, 1, self._count, key=lambda s: s.consumed)
        since, size, consumed = known[index - 1]
        return nearest_update(since + (amount - consumed) / size)

    def as_if_steady(self, unit: str, step: int) -> int:
        """Where a past step would lie had the unit always had today's size.

        Counting from there keeps what was consumed, and lets a formula use one size.
        """
        since = self._sizes[self._today][0]
        if step >= since:
            return step
        behind = self.consumed(unit, since) - self.consumed(unit, step)
        return since - nearest_update(behind / self.size(unit))


@dataclass(frozen=True)
class Frame:
    """The part of a run that a list of phases is fitted into."""

    clock: Clock
    begin: int = 0
    end: int | None = None
    whole: Span | None = None  # what a percentage is a share of
    stretch: Fraction = Fraction(1)
    absolute: bool = False  # whether levels must be written out
    # Shared by all the frames made from this one, as nested repeats multiply the work.
    layouts: Iterator[int] = field(default_factory=itertools.count, compare=False, repr=False)

    @classmethod
    def of_run(cls, clock: Clock, total: Span | None, begin: int = 0) -> Frame:
        if total is None:
            return cls(clock, begin)
        end = clock.step_at(total.unit, total.amount)
        if end == 0:
            raise PlanError(f"{quote(str(total))} is less than one update", "Raise it.", ("total",))
        left = clock.consumed(total.unit, end) - clock.consumed(total.unit, begin)
        return cls(clock, begin, end, Span(max(left, Fraction(0)), total.unit))

    def between(self, begin: int, end: int | None) -> Frame:
        return replace(self, begin=begin, end=end)

    def when_ending(self, end: int | None) -> Frame:
        clock = self.clock if end is None else self.clock.when_ending(end)
        return self if clock is self.clock else replace(self, clock=clock)

    def concrete(self, span: Span) -> Span:
        """The span in a unit that the clock knows."""
        if span.unit != PERCENT:
            return span if self.stretch == 1 else Span(span.amount * self.stretch, span.unit)
        if self.whole is None:
            raise PlanError(
                f"{quote(str(span))} is a share of total, which is not given", GIVE_TOTAL
            )
        return Span(self.whole.amount * span.amount / 100 * self.stretch, self.whole.unit)

    def updates(self, span: Span) -> int:
        span = self.concrete(span)
        return nearest_update(span.amount / self.clock.size(span.unit))

    def period(self, span: Span) -> int:
        """Its updates, of which there must be one. A cycle that shrinks stops there."""
        updates = self.updates(span)
        if span.amount and not updates:
            if self.stretch >= 1:
                raise PlanError(f"{quote(str(span))} is less than one update", "Raise it.")
            return 1
        return updates

    def after(self, step: int, span: Span) -> int:
        span = self.concrete(span)
        if span.unit == UPDATES:
            return step + nearest_update(span.amount)
        return self.clock.step_at(span.unit, self.clock.consumed(span.unit, step) + span.amount)

    def before(self, step: int, span: Span) -> int:
        unit = self.concrete(span).unit
        amount = self.updates(span) * self.clock.size(unit)
        return self.clock.step_at(unit, self.clock.consumed(unit, step) - amount)


def same_total(clock: Clock, one: Span | None, other: Span | None) -> bool:
    """Whether two totals are the same length, in whatever units."""
    return one == other or Frame.of_run(clock, one).end == Frame.of_run(clock, other).end


GIVE_TOTAL = "Add `total` to the plan, or pass total=... (on the command line, --total)."
