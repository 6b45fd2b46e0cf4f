"""Finding phases that give a list of values: from the first on, whichever reaches furthest."""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from lrplan.torch._adopt import shapes
from lrplan.torch._adopt.shapes import Guess, Shape, Spec
from lrplan.torch._adopt.spelling import drawn, in_stairs, lasting, named, rounded, short, tidied
from lrplan.torch._adopt.traces import Trace

# Of the peak. Far below what is promised, so that corners fall on their updates; then for float32.
_TOLERANCES = (1e-9, 4e-7)
_MOST_PHASES = 64
_MOST_WITHOUT_EVIDENCE = 3


class Unmatched(Exception):
    def __init__(self, tick: int) -> None:
        self.tick = tick


class _Piece(NamedTuple):
    begin: int
    end: int
    guess: Guess
    free: int


_Spelled = tuple[_Piece, Spec]


def fit(values: Trace, hints: Sequence[Spec] = (), trusted: bool = False) -> list[Spec]:
    """Phases with their lengths, for values of about 1 at most.

    `hints` are phases that may lie among them. Short phases can be laid through any values, so few
    are allowed unless the values are `trusted` to have a formula.
    """
    if not (valid := (values >= 0) & (values < math.inf)).all():
        raise Unmatched(int(valid.argmin()))
    failures = []
    for tolerance in _TOLERANCES:
        for strict in (True, False) if trusted else (True,):
            try:
                with np.errstate(all="ignore"):
                    return _Fitter(values, tolerance, hints, strict).phases()
            except Unmatched as failure:
                failures.append(failure)
    raise max(failures, key=lambda failure: failure.tick)


class _Fitter:
    def __init__(
        self,
        values: Trace,
        tolerance: float,
        hints: Sequence[Spec],
        strict: bool,
        nested: bool = False,
    ) -> None:
        self._values, self._tolerance = values, tolerance
        self._hints, self._strict, self._nested = hints, strict, nested

    def phases(self) -> list[Spec]:
        done: list[_Spelled] = []
        at = 0
        while at < len(self._values):
            # Where two phases meet, the first has taken the value at which the second begins.
            begins = [at - 1, at] if done and done[-1][0].begin < at - 1 else [at]
            if done and "warmup" in done[-1][1]:
                begins.reverse()
            done[-1:] = next(filter(None, (self._after(done, p) for p in self._pieces(begins))))
            at = done[-1][0].end
            weak = [self._strict and piece.end - piece.begin <= piece.free for piece, _ in done]
            if sum(weak) > _MOST_WITHOUT_EVIDENCE or len(done) > _MOST_PHASES:
                sound = (piece.end for (piece, _), no in zip(done, weak, strict=True) if not no)
                raise Unmatched(max(sound, default=0))
        return [spec for _, spec in done]

    def _after(self, done: list[_Spelled], piece: _Piece) -> list[_Spelled] | None:
        """The last of those that are done, cut to end where this one begins, and this one."""
        at, spelled = done[-1][0].end if done else 0, self._spelled(piece)
        if not spelled or spelled[0].end <= at:
            return None
        if piece.begin == at:
            return [*done[-1:], spelled]
        cut = self._spelled(done[-1][0]._replace(end=piece.begin))
        return [cut, spelled] if cut and cut[0].end == piece.begin else None

    def _pieces(self, begins: list[int]) -> list[_Piece]:
        """The best first: by their reach, and then by how plain they are."""
        found = list(map(self._constant, begins))
        for stage in (self._plain, self._hinted, self._rare, self._stairs, self._cycles):
            if max(piece.end for piece in found) < len(self._values):
                found += stage(begins)
        return sorted(found, key=lambda piece: -piece.end)

    def _constant(self, begin: int) -> _Piece:
        level = float(self._values[begin])
        guess = Guess(lambda u: level + 0 * u, lambda _: [{"hold": {"start": short(level)}}])
        return _Piece(begin, begin + self._reach(guess, begin, 1e-13 * level), guess, 1)

    def _plain(self, begins: list[int]) -> Iterator[_Piece]:
        return (p for s in shapes.PLAIN for begin in begins for p in self._shaped(s, begin))

    def _rare(self, begins: list[int]) -> Iterator[_Piece]:
        return (p for s in shapes.RARE for begin in begins for p in self._shaped(s, begin))

    def _shaped(self, shape: Shape, begin: int) -> Iterator[_Piece]:
        """Drawn through ever shorter stretches until one fits, and then through all that fits."""
        size, best = len(self._values) - begin, None
        least = 2 if shape is shapes.PLAIN[0] else shape.free + 1
        while size >= least:
            try:
                guess = shape.guess(self._values[begin : begin + size])
                reach = self._reach(guess, begin, self._tolerance)
            except (ArithmeticError, ValueError, TypeError):
                reach = 0
            if reach >= max(least, size // 2) and (not best or begin + reach > best.end):
                best, size = _Piece(begin, begin + reach, guess, shape.free), reach
            elif best or size == least:
                break
            else:
                size = max(size * 2 // 3, least)
        yield from filter(None, [best])

    def _reach(self, guess: Guess, begin: int, tolerance: float) -> int:
        """The number of values from `begin` on that it gives."""
        most = len(self._values) - begin
        if guess.end < most:
            most = math.ceil(guess.end - min(1e-6 * guess.end, 0.05))
        reach = 0
        while reach < most:
            ticks = np.arange(reach, min(8 * reach + 64, most))
            close = np.abs(guess.at(ticks.astype(float)) - self._values[begin + ticks]) <= tolerance
            if not close.all():
                return reach + int(close.argmin())
            reach += len(ticks)
        return reach

    def _of_spec(self, spec: Spec, begin: int, free: int) -> _Piece:
        left = len(self._values) - begin
        curve = drawn(lasting(spec, left))
        end = named(spec)[1].get("over", left)
        guess = Guess(lambda u: curve(u.astype(int)), lambda _: [spec], end)
        return _Piece(begin, begin + self._reach(guess, begin, self._tolerance), guess, free)

    def _hinted(self, begins: list[int]) -> Iterator[_Piece]:
        return (self._of_spec(hint, begin, 0) for hint in self._hints for begin in begins)

    def _stairs(self, begins: list[int]) -> Iterator[_Piece]:
        """Values that are each held for the same number of ticks."""
        for begin in begins:
            width = self._constant(begin).end - begin
            if width < 2 or self._nested or len(levels := self._values[begin::width]) < 4:
                continue
            inner = _Fitter(levels, self._tolerance, (), self._strict, nested=True)
            piece = inner._pieces([0])[0]
            if piece.end > max(piece.free, 3) and (spelled := inner._spelled(piece)):
                yield self._of_spec(in_stairs(spelled[1], width), begin, 0)

    def _cycles(self, begins: list[int]) -> Iterator[_Piece]:
        for begin in () if self._nested else begins:
            if period := self._period(self._values[begin:]):
                first = self._values[begin : begin + period]
                with contextlib.suppress(Unmatched):
                    inner = _Fitter(first, self._tolerance, (), self._strict, nested=True)
                    cycle = tidied(inner.phases(), None)
                    yield self._of_spec({"repeat": {"phases": cycle}}, begin, period)

    def _period(self, values: Trace) -> int:
        """After how many ticks the first value, and the first that differs, both come again."""
        moved = int((np.abs(values - values[0]) > 1e-3).argmax())
        first, other = (np.abs(values - values[at]) <= self._tolerance for at in (0, moved))
        again = np.flatnonzero(first[: len(values) - moved] & other[moved:])
        return int(next(iter(again[again > moved]), 0)) if moved else 0

    def _spelled(self, piece: _Piece) -> _Spelled | None:
        """Its plainest spelling. It gives up its last value, if it would fall below 0 from it."""
        # A warmup rises from where the phase before ended, and is fitted as if from 0.
        may_warm_up = not (piece.begin or self._nested)
        fits = functools.partial(self._fits, piece.begin)
        for length in filter(None, (piece.end - piece.begin - less for less in (0, 1))):
            guess = self._constant(piece.begin).guess if length == 1 else piece.guess
            for spec in (lasting(each, length) for each in guess.spellings(length)):
                allowed = may_warm_up or "'warmup'" not in repr(spec)
                if allowed and (found := spec if "hold" in spec else rounded(spec, fits)):
                    return piece._replace(end=piece.begin + length), found
        return None

    def _fits(self, begin: int, spec: Spec) -> bool:
        ticks = np.linspace(0, named(spec)[1]["length"] - 1, 64).astype(int)
        gaps = np.abs(drawn(spec)(ticks) - self._values[begin + ticks])
        return bool((gaps <= 1.5 * self._tolerance).all())
