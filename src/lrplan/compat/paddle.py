"""The schedules of PaddlePaddle's fluid API."""

import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from lrplan._errors import within
from lrplan._record import NonNegative, Positive, PositiveCount, Real, Whole
from lrplan._schedules.clock import Clock, Frame, Units
from lrplan._schedules.curves import Constant, Curve, Shifted, Stairs
from lrplan._schedules.formulas import check_one_more_value, half_wave
from lrplan._schedules.layout import fit
from lrplan._schedules.maths import Math, Number
from lrplan._schedules.phase import Amount, Phase, Phases
from lrplan.compat._recipe import Ray, Recipe, exponential, inverse_time, line, polynomial, then

__all__ = [
    "cosine_decay",
    "exponential_decay",
    "inverse_time_decay",
    "linear_lr_warmup",
    "natural_exp_decay",
    "noam_decay",
    "piecewise_decay",
    "polynomial_decay",
]


class _FromRate(Recipe):
    learning_rate: NonNegative

    def _absolute_rate(self) -> float:
        return self.learning_rate


class _NoamDecay(_FromRate, called="paddle.noam_decay"):
    """Paddle's schedule of the original Transformer: a straight rise, then an inverse square root.

    Give it as a plan's `lr`. The counter `t` is 1 at the first update, and the rate is
    `learning_rate min(t^-0.5, t warmup_steps^-1.5) / sqrt(d_model)`.

    Args:
        d_model: The model's width.
        warmup_steps: The count at which the rate peaks.
        learning_rate: A factor on the whole curve.
        length: How long it lasts, if other phases follow it. The original has no such argument.

    Raises:
        PlanError: If an argument is missing, unknown or out of range, or the rate would become
            negative or NaN.

    Examples:
        >>> rate = schedule(noam_decay(d_model=64, warmup_steps=4))
        >>> rate(0), rate(3), rate(15)
        (0.015625, 0.0625, 0.03125)
    """

    d_model: Positive
    warmup_steps: Positive
    learning_rate: NonNegative = 1.0

    _positional = ("d_model", "warmup_steps", "learning_rate")

    def _first_count(self) -> int:
        return 1

    def _curve(self) -> Curve:
        scale = self.learning_rate * self.d_model**-0.5
        rise = Ray(0.0, scale * self.warmup_steps**-1.5)
        return then(rise, math.ceil(self.warmup_steps), Shifted(inverse_time(scale, 1, 0.5), 1))


class _Stepped(_FromRate):
    decay_steps: PositiveCount
    decay_rate: Real
    staircase: bool = False

    _positional = ("learning_rate", "decay_steps", "decay_rate", "staircase")


class _ExponentialDecay(_Stepped, called="paddle.exponential_decay"):
    """Paddle's `learning_rate decay_rate^(t / decay_steps)`.

    Give it as a plan's `lr`. The counter `t` is 0 at the first update.

    Args:
        learning_rate: The rate at the first update.
        decay_steps: The updates in a period.
        decay_rate: What the rate is multiplied by in each period.
        staircase: Whether the rate moves only after each whole period.
        length: How long it lasts, if other phases follow it. The original has no such argument.

    Raises:
        PlanError: If an argument is missing, unknown or out of range, or the rate would become
            negative or NaN.

    Examples:
        >>> schedule(exponential_decay(0.1, 10, 0.5))(20)
        0.025
    """

    decay_rate: NonNegative

    def _curve(self) -> Curve:
        return exponential(self.learning_rate, self.decay_rate, self.decay_steps, self.staircase)


class _NaturalExpDecay(_Stepped, called="paddle.natural_exp_decay"):
    """Paddle's `learning_rate exp(-decay_rate t / decay_steps)`.

    Give it as a plan's `lr`. The counter `t` is 0 at the first update.

    Args:
        learning_rate: The rate at the first update.
        decay_steps: The updates in a period.
        decay_rate: What each period takes off the rate's natural logarithm.
        staircase: Whether the rate moves only after each whole period.
        length: How long it lasts, if other phases follow it. The original has no such argument.

    Raises:
        PlanError: If an argument is missing, unknown or out of range, or the rate would become
            negative or NaN.

    Examples:
        >>> round(schedule(natural_exp_decay(1, 10, 0.5))(20), 3)
        0.368
    """

    decay_rate: Annotated[Real, Field(ge=-700)]

    def _curve(self) -> Curve:
        every = self.decay_steps if self.staircase else 1
        factor = math.exp(-self.decay_rate * every / self.decay_steps)
        return exponential(self.learning_rate, factor, every, self.staircase)


class _InverseTimeDecay(_Stepped, called="paddle.inverse_time_decay"):
    """Paddle's `learning_rate / (1 + decay_rate t / decay_steps)`.

    Give it as a plan's `lr`. The counter `t` is 0 at the first update.

    Args:
        learning_rate: The rate at the first update.
        decay_steps: The updates in a period.
        decay_rate: What each period adds to the divisor.
        staircase: Whether the rate moves only after each whole period.
        length: How long it lasts, if other phases follow it. The original has no such argument.

    Raises:
        PlanError: If an argument is missing, unknown or out of range, or the rate would become
            negative or NaN.

    Examples:
        >>> schedule(inverse_time_decay(0.1, 10, 0.5))(20)
        0.05
    """

    def _curve(self) -> Curve:
        return inverse_time(
            self.learning_rate, self.decay_rate, 1, self.decay_steps, self.staircase
        )


class _PolynomialDecay(_FromRate, called="paddle.polynomial_decay"):
    """Paddle's polynomial from `learning_rate` to `end_learning_rate`.

    Give it as a plan's `lr`. The counter `t` is 0 at the first update.

    Args:
        learning_rate: The rate at the first update.
        decay_steps: The count at which the rate reaches `end_learning_rate`.
        end_learning_rate: The rate at the end of the decay.
        power: The exponent of the share of the decay that is left.
        cycle: Whether the end then moves to the next multiple of `decay_steps`, so that the rate
            restarts part of the way up. Otherwise the end value holds.
        length: How long it lasts, if other phases follow it. The original has no such argument.

    Raises:
        PlanError: If an argument is missing, unknown or out of range, or the rate would become
            negative or NaN.

    Examples:
        >>> schedule(polynomial_decay(1, 10, end_learning_rate=0, power=2))(5)
        0.25
    """

    decay_steps: PositiveCount
    end_learning_rate: NonNegative = 0.0001
    power: NonNegative = 1.0
    cycle: bool = False

    _positional = ("learning_rate", "decay_steps", "end_learning_rate", "power", "cycle")

    def _curve(self) -> Curve:
        shape = _RecedingPolynomial if self.cycle else polynomial
        return shape(self.learning_rate, self.end_learning_rate, self.decay_steps, self.power)


@dataclass(frozen=True)
class _RecedingPolynomial(Curve):
    """A polynomial from step 0 whose end moves to the next multiple of `period`."""

    start: float
    to: float
    period: int
    power: float

    def at(self, step: Number, xp: Math) -> Number:
        ahead = xp.float(xp.where(step == 0, self.period, -step % self.period))
        remaining = (ahead / (xp.float(step) + ahead)) ** self.power
        return self.start * remaining + self.to * (1 - remaining)

    def corners(self) -> Iterable[int]:
        return itertools.count(self.period + 1, self.period)


class _PiecewiseDecay(Recipe, called="paddle.piecewise_decay"):
    """Paddle's constant rates that change at given counts.

    Give it as a plan's `lr`. The counter `t` is 0 at the first update.

    Args:
        boundaries: The counts at which the next rate takes over.
        values: The rate before each boundary, and then the one after the last.
        length: How long it lasts, if other phases follow it. The original has no such argument.

    Raises:
        PlanError: If an argument is missing, unknown or out of range, or the rate would become
            negative or NaN.

    Examples:
        >>> rate = schedule(piecewise_decay([10], [0.1, 0.01]))
        >>> rate(9), rate(10)
        (0.1, 0.01)
    """

    boundaries: tuple[Real, ...]
    values: tuple[Real, ...]

    _positional = ("boundaries", "values")

    def _absolute_rate(self) -> float:
        return max(self.values)

    def _curve(self) -> Curve:
        check_one_more_value(self.boundaries, self.values)
        return Stairs(
            tuple(itertools.accumulate(map(math.ceil, self.boundaries), max)), self.values
        )


class _CosineDecay(_FromRate, called="paddle.cosine_decay"):
    """Paddle's cosine, which is flat within each epoch and climbs again after `epochs`.

    Give it as a plan's `lr`. The counter `t` is 0 at the first update.

    Args:
        learning_rate: The rate at the first update.
        step_each_epoch: The updates in an epoch.
        epochs: The epochs after which the rate reaches 0.
        length: How long it lasts, if other phases follow it. The original has no such argument.

    Raises:
        PlanError: If an argument is missing, unknown or out of range, or the rate would become
            negative or NaN.

    Examples:
        >>> rate = schedule(cosine_decay(1, step_each_epoch=10, epochs=2))
        >>> [round(rate(s), 3) for s in (9, 10, 20)]
        [1.0, 0.5, 0.0]
    """

    step_each_epoch: PositiveCount
    epochs: PositiveCount

    _positional = ("learning_rate", "step_each_epoch", "epochs")

    def _curve(self) -> Curve:
        return _EpochWave(self.learning_rate, self.step_each_epoch, self.epochs)


@dataclass(frozen=True)
class _EpochWave(Curve):
    peak: float
    epoch: int
    epochs: int

    def at(self, step: Number, xp: Math) -> Number:
        from_the_trough = abs(self.epochs - step // self.epoch % (2 * self.epochs))
        return self.peak * half_wave(from_the_trough / self.epochs, xp)

    def corners(self) -> Iterable[int]:
        return itertools.count(self.epoch, self.epoch)


class _LinearLrWarmup(Recipe, called="paddle.linear_lr_warmup"):
    """Paddle's straight warmup, in front of a rate or another schedule.

    Give it as a plan's `lr`. The counter is 0 at the first update, or 1 around `noam_decay`.

    Args:
        learning_rate: What follows the warmup: a number, or a schedule. The warmup hides the
            beginning of a schedule, and does not delay it.
        warmup_steps: The count at which the warmup ends.
        start_lr: The rate at count 0.
        end_lr: The rate towards which the warmup moves.
        length: How long it lasts, if other phases follow it. The original has no such argument.

    Raises:
        PlanError: If an argument is missing, unknown or out of range, or the rate would become
            negative or NaN.

    Examples:
        >>> rate = schedule(linear_lr_warmup(0.5, 4, start_lr=0, end_lr=1))
        >>> [rate(s) for s in range(5)]
        [0.0, 0.25, 0.5, 0.75, 0.5]
    """

    learning_rate: Amount
    warmup_steps: Whole
    start_lr: Real
    end_lr: Real

    _positional = ("learning_rate", "warmup_steps", "start_lr", "end_lr")

    def _absolute_rate(self) -> float:
        return self.end_lr

    def _first_count(self) -> int:
        # All of a program's schedules share one counter, which the innermost one starts.
        inner = self.learning_rate[0] if isinstance(self.learning_rate, Phases) else None
        return inner._first_count() if isinstance(inner, _NoamDecay | _LinearLrWarmup) else 0

    def _curve(self) -> Curve:
        if isinstance(self.learning_rate, Phases):
            with within("learning_rate"):
                fitted = fit(self.learning_rate, Frame(Clock(((0, Units()),)), absolute=True))
            rest: Curve = Shifted(fitted, self._first_count())
        else:
            rest = Constant(self.learning_rate)
        return then(line(self.start_lr, self.end_lr, self.warmup_steps), self.warmup_steps, rest)


noam_decay: Callable[..., Phase] = _NoamDecay
exponential_decay: Callable[..., Phase] = _ExponentialDecay
natural_exp_decay: Callable[..., Phase] = _NaturalExpDecay
inverse_time_decay: Callable[..., Phase] = _InverseTimeDecay
polynomial_decay: Callable[..., Phase] = _PolynomialDecay
piecewise_decay: Callable[..., Phase] = _PiecewiseDecay
cosine_decay: Callable[..., Phase] = _CosineDecay
linear_lr_warmup: Callable[..., Phase] = _LinearLrWarmup
