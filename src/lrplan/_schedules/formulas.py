"""The built-in phases that are one formula each."""

from collections.abc import Sized
from dataclasses import replace
from fractions import Fraction
from math import log, pi
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator

from lrplan._errors import PlanError, within
from lrplan._record import NonNegative, Positive
from lrplan._schedules.clock import Frame
from lrplan._schedules.curves import Curve, Staired, Stairs
from lrplan._schedules.lengths import Length, Period
from lrplan._schedules.maths import Math, Number
from lrplan._schedules.phase import Formula, Phase, Placed, Schedule, missing_level


def _in_stairs(
    phase: "Warmup | Decay", frame: Frame, begin: int, end: int | None, level: float | None
) -> Curve:
    """The stairs keep their place in their own unit, and the curve under them in its."""
    assert phase.stair
    assert end is not None
    smooth = phase.model_copy(update={"stair": None})._fit(frame, begin, end, level)
    frame = replace(frame, stretch=Fraction(1))  # once an epoch, however long a cycle has grown
    with within("stair"):
        width = frame.period(phase.stair)
    origin = frame.clock.as_if_steady(frame.concrete(phase.stair).unit, begin)
    return Staired(smooth, origin, width, width - 1 if isinstance(phase, Warmup) else 0, end)


class Warmup(Formula, called="warmup"):
    """A rise whose last update is at `to`, by default in a straight line.

    It rises from 0, or from where the phase before ended. On a straight line, its first update
    already moves the weights.

    Args:
        length: How long it lasts: updates, or like `10%` or `3 epochs`. If left out, it takes what
            is left of `total`.
        to: The value at which it ends. It must be given where values are absolute, as under `lr`.
        stair: A length, like `1 epoch`. The value then moves once a stair, and holds that of the
            stair's last update.
        shape: `linear`, or `log` for DeepSpeed's `log(u + 1) / log(length)` after `u` updates.

    Raises:
        PlanError: If an argument is unknown or out of range.

    Examples:
        >>> rate = schedule(warmup(4))
        >>> [rate(s) for s in range(5)]
        [0.25, 0.5, 0.75, 1.0, 1.0]
    """

    to: NonNegative = 1.0
    stair: Period | None = None
    shape: Annotated[Literal["linear", "log"], BeforeValidator(lambda v: str(v).lower())] = "linear"

    _positional = ("length", "to")
    _endless = False
    _advice = {
        "start": "A warmup begins at 0, or where the phase before ended; `linear` has a start."
    }

    def _levels(self, frame: Frame, level: float | None) -> dict[str, float]:
        if frame.absolute and "to" not in self.model_fields_set:
            raise missing_level("to")
        return {"start": level or 0.0}

    def _fit(self, frame: Frame, begin: int, end: int | None, level: float | None) -> Curve:
        if self.stair:
            return _in_stairs(self, frame, begin, end, level)
        return self._placed(frame, begin, end, level)

    def value(self, u: Number, xp: Math) -> Number:
        done = xp.minimum(u + 1, self.length)
        start = self.__dict__["start"]
        if self.shape == "log" and self.length > 1:
            share = xp.where(done < self.length, xp.log(xp.float(done)) / log(self.length), 1.0)
            return start * xp.maximum(1 - share, 0.0) + self.to * share
        return start * ((self.length - done) / self.length) + self.to * (done / self.length)


class Decay(Schedule):
    """A move from `start` to `to`. Subclasses give its shape."""

    to: NonNegative = 0.0
    stair: Period | None = None
    over: Period | None = None

    _positional: ClassVar[tuple[str, ...]] = ("length", "start", "to")
    _endless = False

    def _fit(self, frame: Frame, begin: int, end: int | None, level: float | None) -> Curve:
        if self.stair:
            return _in_stairs(self, frame, begin, end, level)
        placed = self._placed(frame, begin, end, level)
        if not self.over:
            return placed
        over = vars(placed.formula)["over"]
        drawn = placed.formula.model_copy(update={"length": over})
        return Placed(drawn, placed.origin, placed.origin + over)

    def remaining(self, done: Number, left: Number, xp: Math) -> Number:
        """The share of the way still to go. `left` is `1 - done`, but precise near the end."""
        raise NotImplementedError

    def covered(self, done: Number, left: Number, xp: Math) -> Number:
        """The share of the way that lies behind."""
        # Compiled float32 may round `left` to just above 1, which would give a rate below 0.
        return xp.where(done > 0, 1 - self.remaining(done, left, xp), 0.0)

    def value(self, u: Number, xp: Math) -> Number:
        done, left = u / self.length, (self.length - u) / self.length
        start: Any = self.start
        # Adding to the lower end keeps small values precise, and never negative.
        if start < self.to:
            return start + (self.to - start) * self.covered(done, left, xp)
        return self.to + (start - self.to) * self.remaining(done, left, xp)


class Linear(Decay, called="linear"):
    """A straight line from `start` to `to`.

    Args:
        length: How long it lasts: updates, or like `10%` or `3 epochs`. If left out, it takes what
            is left of `total`.
        start: The value at which it begins. If left out, where the phase before ended. With none
            before, it is 1, or must be given where values are absolute, as under `lr`.
        to: The value at which it ends.
        stair: A length, like `1 epoch`. The value then moves once a stair, and holds that of the
            stair's first update.
        over: The length over which the curve is drawn, if that is not the phase's own: 300 epochs
            of a curve of 360. The phase still ends at its own length.

    Raises:
        PlanError: If an argument is unknown or out of range.

    Examples:
        >>> rate = schedule(linear(), total=4)
        >>> [rate(s) for s in range(6)]
        [1.0, 0.75, 0.5, 0.25, 0.0, 0.0]
    """

    def remaining(self, done: Number, left: Number, xp: Math) -> Number:
        return left

    def covered(self, done: Number, left: Number, xp: Math) -> Number:
        return done


class Cosine(Decay, called="cosine"):
    """Half a cosine wave from `start` to `to`.

    With `x` the share of the phase that has passed, its value is `to + (start - to) (1 + cos(pi x))
    / 2`.

    Args:
        length: How long it lasts: updates, or like `10%` or `3 epochs`. If left out, it takes what
            is left of `total`.
        start: The value at which it begins. If left out, where the phase before ended. With none
            before, it is 1, or must be given where values are absolute, as under `lr`.
        to: The value at which it ends.
        stair: A length, like `1 epoch`. The value then moves once a stair, and holds that of the
            stair's first update.
        over: The length over which the curve is drawn, if that is not the phase's own: 300 epochs
            of a curve of 360. The phase still ends at its own length.

    Raises:
        PlanError: If an argument is unknown or out of range.

    Examples:
        >>> rate = schedule(cosine(100, to=0.1))
        >>> [round(rate(s), 3) for s in (0, 50, 100, 500)]
        [1.0, 0.55, 0.1, 0.1]
    """

    def remaining(self, done: Number, left: Number, xp: Math) -> Number:
        return half_wave(left, xp)

    def covered(self, done: Number, left: Number, xp: Math) -> Number:
        return half_wave(done, xp)


def half_wave(left: Number, xp: Math) -> Number:
    """`(1 + cos(pi x)) / 2` at `x = 1 - left`, in a form that stays precise near 0."""
    return xp.sin(pi / 2 * left) ** 2


class Polynomial(Decay, called="polynomial"):
    """A polynomial from `start` to `to`.

    With `x` the share of the phase that has passed, its value is `to + (start - to) (1 - x)^power`.

    Args:
        length: How long it lasts: updates, or like `10%` or `3 epochs`. If left out, it takes what
            is left of `total`.
        start: The value at which it begins. If left out, where the phase before ended. With none
            before, it is 1, or must be given where values are absolute, as under `lr`.
        to: The value at which it ends.
        power: The exponent, above 0. At 1 the line is straight; above 1 it is steepest at first.
        stair: A length, like `1 epoch`. The value then moves once a stair, and holds that of the
            stair's first update.
        over: The length over which the curve is drawn, if that is not the phase's own: 300 epochs
            of a curve of 360. The phase still ends at its own length.

    Raises:
        PlanError: If an argument is unknown or out of range.

    Examples:
        >>> schedule(polynomial(10, power=2))(5)
        0.25
    """

    power: Positive = 1.0

    _positional = ("length", "start", "to", "power")

    def remaining(self, done: Number, left: Number, xp: Math) -> Number:
        return left**self.power


class Cooldown(Decay, called="cooldown"):
    """A fall from `start` to `to`, by default along one minus a square root.

    With `x` the share of the phase that has passed, its value is `to + (start - to) (1 - x^power)`.

    Args:
        length: How long it lasts: updates, or like `10%` or `3 epochs`. If left out, it takes what
            is left of `total`.
        start: The value at which it begins. If left out, where the phase before ended. With none
            before, it is 1, or must be given where values are absolute, as under `lr`.
        to: The value at which it ends.
        power: The exponent, above 0. At 1 the line is straight; below 1 it is steepest at first.
        stair: A length, like `1 epoch`. The value then moves once a stair, and holds that of the
            stair's first update.
        over: The length over which the curve is drawn, if that is not the phase's own: 300 epochs
            of a curve of 360. The phase still ends at its own length.

    Raises:
        PlanError: If an argument is unknown or out of range.

    Examples:
        >>> schedule(cooldown(100))(25)
        0.5
    """

    power: Positive = 0.5

    _positional = ("length", "start", "to", "power")

    def remaining(self, done: Number, left: Number, xp: Math) -> Number:
        near_the_end = 0.0 - xp.expm1(self.power * xp.log1p(-xp.minimum(left, 0.5)))
        return xp.where(left < 0.5, near_the_end, 1 - done**self.power)


class Hold(Schedule, called="hold"):
    """A constant value.

    Args:
        length: How long it lasts: updates, or like `10%` or `3 epochs`. If left out, it takes what
            is left of `total`, or as the last phase goes on for ever.
        start: The value. If left out, where the phase before ended. With none before, it is 1, or
            must be given where values are absolute, as under `lr`.

    Raises:
        PlanError: If an argument is unknown or out of range.

    Examples:
        >>> schedule([linear(2, to=0.5), hold()])(1000)
        0.5
    """

    _positional = ("length", "start")

    def value(self, u: Number, xp: Math) -> Number:
        return self.start


class Stepped(Schedule):
    """A formula of the number of periods that have passed."""

    factor: NonNegative
    every: Period = 1
    staircase: bool = False

    def periods(self, u: Number) -> Number:
        """How many times `every` has passed in `u` updates."""
        return u // self.every if self.staircase else u / self.every

    def _stair_width(self) -> int | None:
        return self.every if self.staircase else None


class Exponential(Stepped, called="exponential"):
    """A value that is multiplied by `factor` in each period.

    After `u` updates of the phase, its value is `start factor^(u / every)`.

    Args:
        length: How long it lasts: updates, or like `10%` or `3 epochs`. If left out, it takes what
            is left of `total`, or as the last phase goes on for ever.
        start: The value at which it begins. If left out, where the phase before ended. With none
            before, it is 1, or must be given where values are absolute, as under `lr`.
        factor: What the value is multiplied by in each period.
        every: The length of a period.
        staircase: Whether the value moves only after each whole period, rather than at every
            update.

    Raises:
        PlanError: If an argument is missing, unknown or out of range.

    Examples:
        >>> rate = schedule(exponential(factor=0.5, every=10, staircase=True))
        >>> [rate(s) for s in (9, 10, 25)]
        [1.0, 0.5, 0.25]
    """

    _positional = ("length", "start", "factor", "every", "staircase")

    def value(self, u: Number, xp: Math) -> Number:
        return self.start * xp.geometric(self.factor, self.periods(u))


class InverseTime(Stepped, called="inverse_time"):
    """A value that falls with the inverse of the time.

    After `u` updates of the phase, its value is `start (1 + factor u / every)^-power`.

    Args:
        length: How long it lasts: updates, or like `10%` or `3 epochs`. If left out, it takes what
            is left of `total`, or as the last phase goes on for ever.
        start: The value at which it begins. If left out, where the phase before ended. With none
            before, it is 1, or must be given where values are absolute, as under `lr`.
        factor: What each period adds to the divisor, which begins at 1.
        every: The length of a period.
        power: The exponent of the divisor.
        staircase: Whether the value moves only after each whole period, rather than at every
            update.

    Raises:
        PlanError: If an argument is missing, unknown or out of range.

    Examples:
        >>> schedule(inverse_time(factor=1, every=10))(30)
        0.25
    """

    power: NonNegative = 1.0

    _positional = ("length", "start", "factor", "every", "power", "staircase")

    def value(self, u: Number, xp: Math) -> Number:
        return self.start * (1 + self.factor * xp.float(self.periods(u))) ** -self.power


class Rsqrt(Schedule, called="rsqrt"):
    """A value that falls with the inverse square root of the time.

    After `u` updates of the phase, its value is `start / sqrt(1 + u / timescale)`.

    Args:
        length: How long it lasts: updates, or like `10%` or `3 epochs`. If left out, it takes what
            is left of `total`, or as the last phase goes on for ever.
        start: The value at which it begins. If left out, where the phase before ended. With none
            before, it is 1, or must be given where values are absolute, as under `lr`.
        timescale: The length after which the value is `start / sqrt(2)`. The warmup's length is the
            usual choice.

    Raises:
        PlanError: If an argument is missing, unknown or out of range.

    Examples:
        >>> schedule(rsqrt(timescale=100))(300)
        0.5
    """

    timescale: Period

    _positional = ("length", "start", "timescale")

    def value(self, u: Number, xp: Math) -> Number:
        return self.start / xp.sqrt(1 + u / self.timescale)


class Piecewise(Phase, called="piecewise"):
    """Constant values that change at given points.

    Args:
        length: How long it lasts: updates, or like `10%` or `3 epochs`. If left out, it takes what
            is left of `total`, or as the last phase goes on for ever.
        boundaries: The lengths at which the next value takes over, earliest first. They count from
            the beginning of the list of phases, not of this phase.
        values: The value before the first boundary, and then one from each boundary on.

    Raises:
        PlanError: If an argument is missing, unknown or out of range, or there is not one more
            value than boundaries.

    Examples:
        >>> rate = schedule([warmup(5), piecewise(boundaries=[30], values=[1, 0.1])])
        >>> [rate(s) for s in (29, 30)]
        [1.0, 0.1]
    """

    boundaries: tuple[Length, ...]
    values: tuple[NonNegative, ...]

    _positional = ("length", "boundaries", "values")

    def _check(self) -> None:
        check_one_more_value(self.boundaries, self.values)

    def _fit(self, frame: Frame, begin: int, end: int | None, level: float | None) -> Curve:
        with within("boundaries"):
            steps = [frame.after(frame.begin, span) for span in self.boundaries]
            if steps != sorted(steps) or len(set(self.boundaries)) < len(steps):
                raise PlanError(f"{steps} do not rise", "List each once, earliest first.")
        return Stairs(tuple(steps), self.values)


def check_one_more_value(boundaries: Sized, values: Sized) -> None:
    if len(values) != len(boundaries) + 1:
        raise PlanError(
            f"{len(boundaries)} boundaries need {len(boundaries) + 1} values, not {len(values)}",
            "Give the value before the first boundary, and one after each.",
            ("values",),
        )
