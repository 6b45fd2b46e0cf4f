"""Turning lengths into steps, also after the size of a unit has changed."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from fractions import Fraction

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
    return math.floor(steps + Fraction(1, 2))


@dataclass(frozen=True)
class Clock:
    """The sizes that the units have had, each with the step from which it held."""

    unit_sizes: tuple[tuple[int, Units], ...]

    def changed(self, step: int, units: Units) -> Clock:
        if units == self.unit_sizes[-1][1]:
            return self
        return Clock((*(each for each in self.unit_sizes if each[0] < step), (step, units)))

    def steady(self) -> Clock:
        """The clock of a run that always had today's sizes."""
        return Clock(((0, self.unit_sizes[-1][1]),))

    def size(self, unit: str) -> Fraction:
        size = self.unit_sizes[-1][1].per_update(unit)
        if size is None:
            name = _ARGUMENTS[unit]
            raise PlanError(
                f"a length in {unit} needs {name}",
                f"Pass {name}=... (on the command line, --{name.replace('_', '-')}).",
            )
        return size

    def _stretches(self, unit: str) -> list[tuple[int, Fraction]]:
        """Newest first. A size that was not given is taken to be the next one that was."""
        size, stretches = self.size(unit), []
        for since, units in reversed(self.unit_sizes):
            size = units.per_update(unit) or size
            stretches.append((since, size))
        return stretches

    def consumed(self, unit: str, step: int) -> Fraction:
        amount = Fraction(0)
        for since, size in self._stretches(unit):
            amount += max(step - since, 0) * size
            step = min(step, since)
        return amount

    def step_at(self, unit: str, amount: Fraction) -> int:
        oldest_first = self._stretches(unit)[::-1]
        since, size = oldest_first[0]
        for until, next_size in oldest_first[1:]:
            if amount <= (until - since) * size:
                break
            amount -= (until - since) * size
            since, size = until, next_size
        return nearest_update(since + amount / size)

    def as_if_steady(self, unit: str, step: int) -> int:
        """Where a past step would lie had the unit always had today's size.

        Counting from there keeps what was consumed, and lets a formula use one size.
        """
        since = self.unit_sizes[-1][0]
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

    def concrete(self, span: Span) -> Span:
        """The span in a unit that the clock knows."""
        if span.unit != PERCENT:
            return Span(span.amount * self.stretch, span.unit)
        if self.whole is None:
            raise PlanError(
                f"{quote(str(span))} is a share of total, which is not given", GIVE_TOTAL
            )
        return Span(self.whole.amount * span.amount / 100 * self.stretch, self.whole.unit)

    def updates(self, span: Span) -> int:
        span = self.concrete(span)
        return nearest_update(span.amount / self.clock.size(span.unit))

    def after(self, step: int, span: Span) -> int:
        span = self.concrete(span)
        return self.clock.step_at(span.unit, self.clock.consumed(span.unit, step) + span.amount)

    def before(self, step: int, span: Span) -> int:
        unit = self.concrete(span).unit
        amount = self.updates(span) * self.clock.size(unit)
        return self.clock.step_at(unit, self.clock.consumed(unit, step) - amount)


GIVE_TOTAL = "Add `total` to the plan, or pass total=... (on the command line, --total)."
