"""MXNet's learning-rate schedulers. Their counter is 1 at the first update."""

from collections.abc import Callable
from typing import Annotated, Literal

from pydantic import Field

from lrplan._errors import PlanError
from lrplan._record import Count, NonNegative, PositiveCount, Real
from lrplan._schedules.curves import Combined, Constant, Curve, Shifted, Stairs
from lrplan._schedules.phase import Phase
from lrplan.compat._recipe import Recipe, cosine, exponential, line, polynomial, then

__all__ = ["CosineScheduler", "FactorScheduler", "MultiFactorScheduler", "PolyScheduler"]

_WARMUP = ("warmup_steps", "warmup_begin_lr", "warmup_mode")
_Factor = Annotated[Real, Field(le=1)]


class _Scheduler(Recipe):
    base_lr: NonNegative = 0.01
    warmup_steps: Count = 0
    warmup_begin_lr: Real = 0.0
    warmup_mode: Literal["linear", "constant"] = "linear"

    def _absolute_rate(self) -> float:
        return self.base_lr

    def _first_count(self) -> int:
        return 1

    def _after_warmup(self) -> Curve:
        raise NotImplementedError

    def _curve(self) -> Curve:
        begin = self.warmup_begin_lr
        if begin > self.base_lr:
            raise PlanError(f"{begin} is above base_lr", "Lower it.", ("warmup_begin_lr",))
        end = self.base_lr if self.warmup_mode == "linear" else begin
        return then(line(begin, end, self.warmup_steps), self.warmup_steps, self._after_warmup())


class _FactorScheduler(_Scheduler, called="mxnet.FactorScheduler"):
    """MXNet's rate that is multiplied by `factor` after every `step` updates.

    Give it as a plan's `lr`. The counter is 1 at the first update, and includes the warmup.

    Args:
        step: The updates between drops.
        factor: What each drop multiplies the rate by, at most 1.
        stop_factor_lr: The floor of the drops.
        base_lr: The rate after the warmup, before any decay.
        warmup_steps: The count at which the warmup ends.
        warmup_begin_lr: The rate at which the warmup begins, at most `base_lr`.
        warmup_mode: `linear` rises to `base_lr`, and `constant` stays at `warmup_begin_lr`.
        length: How long it lasts, if other phases follow it. The original has no such argument.

    Raises:
        PlanError: If an argument is missing, unknown or out of range, or the rate would become
            negative or NaN.

    Examples:
        >>> rate = schedule(FactorScheduler(10, 0.5, base_lr=0.1))
        >>> rate(9), rate(10)
        (0.1, 0.05)
    """

    step: PositiveCount
    factor: _Factor = 1.0
    stop_factor_lr: Real = 1e-8

    _positional = ("step", "factor", "stop_factor_lr", "base_lr", *_WARMUP)

    def _after_warmup(self) -> Curve:
        if self.factor < 0:  # the first drop lands on the floor, and the rate stays there
            return then(Constant(self.base_lr), self.step + 1, Constant(self.stop_factor_lr))
        drops = Shifted(exponential(self.base_lr, self.factor, self.step, staircase=True), 1)
        floored = Combined("maximum", (drops, Constant(self.stop_factor_lr)))
        return then(Constant(self.base_lr), self.step + 1, floored)


class _MultiFactorScheduler(_Scheduler, called="mxnet.MultiFactorScheduler"):
    """MXNet's rate that is multiplied by `factor` after given numbers of updates.

    Give it as a plan's `lr`. The counter is 1 at the first update, and includes the warmup.

    Args:
        step: The numbers of updates after which the rate drops, in rising order.
        factor: What each drop multiplies the rate by, at most 1.
        base_lr: The rate after the warmup, before any decay.
        warmup_steps: The count at which the warmup ends.
        warmup_begin_lr: The rate at which the warmup begins, at most `base_lr`.
        warmup_mode: `linear` rises to `base_lr`, and `constant` stays at `warmup_begin_lr`.
        length: How long it lasts, if other phases follow it. The original has no such argument.

    Raises:
        PlanError: If an argument is missing, unknown or out of range, or the rate would become
            negative or NaN.

    Examples:
        >>> rate = schedule(MultiFactorScheduler([10, 30], 0.5, base_lr=0.1))
        >>> rate(9), rate(10), rate(30)
        (0.1, 0.05, 0.025)
    """

    step: Annotated[tuple[PositiveCount, ...], Field(min_length=1)]
    factor: _Factor = 1.0

    _positional = ("step", "factor", "base_lr", *_WARMUP)

    def _after_warmup(self) -> Curve:
        if list(self.step) != sorted(set(self.step)):
            raise PlanError(
                f"{list(self.step)} does not rise", "List each once, in order.", ("step",)
            )
        levels = (self.base_lr * self.factor**drops for drops in range(len(self.step) + 1))
        return Stairs(tuple(step + 1 for step in self.step), tuple(levels))


class _DecayScheduler(_Scheduler):
    max_update: PositiveCount
    final_lr: NonNegative = 0.0

    def _decay(self, length: int) -> Curve:
        raise NotImplementedError

    def _after_warmup(self) -> Curve:
        length = self.max_update - self.warmup_steps
        if length == 0:
            raise PlanError("equals warmup_steps, so no decay fits", "Raise it.", ("max_update",))
        if length < 0:
            return Constant(self.base_lr)
        return Shifted(self._decay(length), self.warmup_steps)


class _PolyScheduler(_DecayScheduler, called="mxnet.PolyScheduler"):
    """MXNet's polynomial from the end of the warmup to `max_update`.

    Give it as a plan's `lr`. The counter is 1 at the first update, and includes the warmup.

    Args:
        max_update: The count at which the rate reaches `final_lr`.
        base_lr: The rate after the warmup, before any decay.
        pwr: The exponent of the share of the decay that is left.
        final_lr: The rate from `max_update` on.
        warmup_steps: The count at which the warmup ends.
        warmup_begin_lr: The rate at which the warmup begins, at most `base_lr`.
        warmup_mode: `linear` rises to `base_lr`, and `constant` stays at `warmup_begin_lr`.
        length: How long it lasts, if other phases follow it. The original has no such argument.

    Raises:
        PlanError: If an argument is missing, unknown or out of range, or the rate would become
            negative or NaN.

    Examples:
        >>> schedule(PolyScheduler(10, base_lr=1))(4)
        0.25
    """

    pwr: Real = 2.0

    _positional = ("max_update", "base_lr", "pwr", "final_lr", *_WARMUP)

    def _decay(self, length: int) -> Curve:
        return polynomial(self.base_lr, self.final_lr, length, self.pwr)


class _CosineScheduler(_DecayScheduler, called="mxnet.CosineScheduler"):
    """MXNet's half cosine wave from the end of the warmup to `max_update`.

    Give it as a plan's `lr`. The counter is 1 at the first update, and includes the warmup.

    Args:
        max_update: The count at which the rate reaches `final_lr`.
        base_lr: The rate after the warmup, before any decay.
        final_lr: The rate from `max_update` on.
        warmup_steps: The count at which the warmup ends.
        warmup_begin_lr: The rate at which the warmup begins, at most `base_lr`.
        warmup_mode: `linear` rises to `base_lr`, and `constant` stays at `warmup_begin_lr`.
        length: How long it lasts, if other phases follow it. The original has no such argument.

    Raises:
        PlanError: If an argument is missing, unknown or out of range, or the rate would become
            negative or NaN.

    Examples:
        >>> round(schedule(CosineScheduler(10, base_lr=1))(4), 3)
        0.5
    """

    _positional = ("max_update", "base_lr", "final_lr", *_WARMUP)

    def _decay(self, length: int) -> Curve:
        return cosine(self.base_lr, self.final_lr, length)


FactorScheduler: Callable[..., Phase] = _FactorScheduler
MultiFactorScheduler: Callable[..., Phase] = _MultiFactorScheduler
PolyScheduler: Callable[..., Phase] = _PolyScheduler
CosineScheduler: Callable[..., Phase] = _CosineScheduler
