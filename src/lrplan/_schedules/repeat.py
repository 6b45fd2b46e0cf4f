"""Restarts."""

from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction

from lrplan._errors import PlanError, within
from lrplan._record import NonNegative, Positive, PositiveCount, parts
from lrplan._schedules.clock import Frame, nearest_update
from lrplan._schedules.curves import Constant, Curve, Periodic, Pieces, Shifted, scaled
from lrplan._schedules.layout import fit, lay_out
from lrplan._schedules.lengths import UPDATES, Span
from lrplan._schedules.maths import Math
from lrplan._schedules.phase import Phase, PhaseList

MAX_STRETCHED_CYCLES = 2_000
_BEYOND_ANY_RUN = 2**40


class Repeat(Phase, called="repeat"):
    """Restarts: a cycle of phases, over and over.

    Cycle k begins as cycle 0 did, with its lengths times `stretch^k` and its values times
    `shrink^k`.

    Args:
        length: How long it lasts: updates, or like `10%` or `3 epochs`. If left out, it lasts for
            its `times` cycles. Failing that it takes what is left of `total`, or as the last phase
            goes on for ever.
        phases: One cycle: a phase or a list of phases.
        times: The number of cycles, after which the last value holds. If a phase of the cycle has
            no length, this many cycles share the repeat's length, or what is left of `total`.
        stretch: How many times as long each cycle is as the one before.
        shrink: How many times as high each cycle is as the one before.

    Raises:
        PlanError: If an argument is missing, unknown or out of range.

    Examples:
        >>> rate = schedule(repeat(phases=linear(2), stretch=2, shrink=0.5))
        >>> [rate(s) for s in range(7)]
        [1.0, 0.5, 0.5, 0.375, 0.25, 0.125, 0.25]
    """

    phases: PhaseList
    times: PositiveCount | None = None
    stretch: Positive = 1.0
    shrink: NonNegative = 1.0

    _positional = ("length", "phases", "times", "stretch", "shrink")

    def _own_length(self, frame: Frame) -> Span | None:
        if self.length or not self.times:
            return self.length  # type: ignore[no-any-return]
        if self._shares_its_span(frame):
            return None
        first = self._first_cycle(frame, None)
        if self.stretch == 1:
            updates = self._cycle_length(first) * self.times
        else:
            updates = sum(length for _, length in self._stretched(first, Math.last_step))
        unit = self._unit(frame)
        return Span(updates * frame.clock.size(unit) / frame.stretch, unit)

    def _fit(self, frame: Frame, begin: int, end: int | None, level: float | None) -> Curve:
        unit = self._unit(frame)
        origin = frame.clock.as_if_steady(unit, begin)
        last = frame.end if end is None else end
        room = None if last is None else frame.clock.as_if_steady(unit, last) - origin
        first = self._first_cycle(frame, room)
        if self.stretch != 1:
            horizon = _BEYOND_ANY_RUN if end is None or room is None else room
            if room is not None and self._too_many(first, horizon):
                horizon = max(room, 1)  # only the cycles within total count
            return Shifted(self._fit_stretched(first, level, horizon), origin)
        period = self._cycle_length(first)
        with within("phases"):
            curve: Curve = Periodic(fit(self.phases, first, level), period, self.shrink)
        if self.times:
            over = period * self.times
            curve = Pieces((over,), (curve, Constant(curve.ending(over))))
        return Shifted(curve, origin)

    def _fit_stretched(self, first: Frame, level: float | None, horizon: int) -> Curve:
        ends: list[int] = []
        curves: list[Curve] = []
        for cycle, (frame, length) in enumerate(self._stretched(first, horizon)):
            begin = ends[-1] if ends else 0
            with within("phases"):
                curve = scaled(fit(self.phases, frame, level), self.shrink**cycle)
            curves.append(Shifted(curve, begin))
            ends.append(begin + length)
        return Pieces(tuple(ends), (*curves, Constant(curves[-1].ending(ends[-1]))))

    def _stretched(self, first: Frame, horizon: int) -> Iterator[tuple[Frame, int]]:
        """Each cycle with its length, until they end, shrink to nothing or pass the horizon."""
        covered = 0
        if self._too_many(first, horizon):
            raise PlanError(
                f"has more than the limit of {MAX_STRETCHED_CYCLES:,} stretched cycles",
                "Give it `times` or a length.",
            )
        for cycle in range(self.times or Math.last_step):
            stretch = Fraction(self.stretch**cycle)
            end = None if first.end is None else nearest_update(first.end * stretch)
            frame = replace(first, stretch=first.stretch * stretch, end=end)
            length = self._cycle_length(frame) if end != 0 else 0
            if not length or covered >= horizon:
                return
            covered += length
            yield frame, length

    def _too_many(self, first: Frame, horizon: int) -> bool:
        """Whether more cycles than the limit would begin before the horizon."""
        if self.stretch >= 1.1 or (self.times and self.times <= MAX_STRETCHED_CYCLES):
            return False
        length, growth = self._cycle_length(first), self.stretch**MAX_STRETCHED_CYCLES
        return length * growth >= 0.5 and length * (growth - 1) / (self.stretch - 1) < horizon

    def _shares_its_span(self, frame: Frame) -> bool:
        """Whether a phase of the cycle has no length, and so must be told the cycle's."""
        with within("phases"):
            return any(phase._own_length(frame) is None for phase in self.phases)

    def _first_cycle(self, frame: Frame, room: int | None) -> Frame:
        first = replace(frame, clock=frame.clock.steady(), begin=0, end=None)
        if self._shares_its_span(frame):
            if not self.times or room is None:
                raise PlanError(
                    "a cycle has no length",
                    "Give each of its phases one. Or give `times`, and the cycles share the "
                    "repeat's length, or what is left of total.",
                    ("phases",),
                )
            times, stretch = self.times, self.stretch
            shares = times if stretch == 1 else (stretch**times - 1) / (stretch - 1)
            first = replace(first, end=nearest_update(room / Fraction(shares)))
        if first.end == 0 or self._cycle_length(first) == 0:
            raise PlanError("a cycle is less than one update", "Lengthen it.", ("phases",))
        return first

    def _cycle_length(self, frame: Frame) -> int:
        with within("phases"):
            return lay_out(self.phases, frame)[-1] or frame.end or 0

    def _unit(self, frame: Frame) -> str:
        """The unit in which the position among the cycles is kept when its size changes."""
        spans = [part for part in parts(self.phases) if isinstance(part, Span)]
        spans = spans or list(filter(None, [self.length or frame.whole]))
        units = {frame.concrete(span).unit for span in spans} or {UPDATES}
        if len(units) > 1 and len({frame.clock.as_if_steady(u, frame.begin) for u in units}) > 1:
            raise PlanError(
                f"mixes lengths in {' and '.join(sorted(units))}, so it has no one position "
                "to keep under the new batch size",
                "Write the cycle in one unit, or set `on_change: restart`.",
            )
        return min(units)
