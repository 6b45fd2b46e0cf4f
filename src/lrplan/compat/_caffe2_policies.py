"""Caffe2's rate policies, each as a multiplier of the base rate."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from lrplan._errors import PlanError
from lrplan._record import Count, NonNegative, Real, Record
from lrplan._schedules.curves import Combined, Constant, Curve, Periodic, Shifted, Stairs, scaled
from lrplan._schedules.formulas import half_wave
from lrplan._schedules.maths import Math, Number
from lrplan.compat._recipe import (
    Ray,
    at_least_one,
    caffe_multiplier,
    cosine,
    inverse_time,
    line,
    then,
)

_MAX_CYCLES = 200_000


class Arguments(Record):
    """The arguments of all the policies, with Caffe2's defaults."""

    policy: str = "fixed"
    stepsize: Count | None = None
    gamma: Real = 0.0
    power: Real = 0.0
    max_iter: Count | None = None
    num_iter: Count = 0
    start_multiplier: Real = 0.0
    end_multiplier: Real = 0.0
    multiplier: Real = 0.5
    multiplier_1: Real | None = None  # 1 for gate, 0 for slope
    multiplier_2: Real | None = None
    num_iter_1: Count = 0
    num_iter_2: Count = 0
    m1: Real = 0.5
    m2: Real = 0.5
    m3: Real = 0.5
    n1: Count = 0
    n2: Count = 0
    active_period: Count | None = None
    inactive_period: Count | None = None
    active_first: bool = True
    max_lr: Real | None = None  # 0.005 for cyclical, 0.5 for cosine
    decay: NonNegative = 1.0
    min_lr: NonNegative = 0.1
    period: Count = 50
    t_mult: NonNegative = 1.0
    lr_shrink: NonNegative = 0.99
    start_warmup_multiplier: Real = 0.1
    constant_warmup_num_iter: Count = 10_000_000
    linear_warmup_num_iter: Count = 10_000_000
    cyclical_max_lr: Real = 0.05
    cyclical_step_size: Count = 1_000_000
    cyclical_decay: NonNegative = 1.0
    cosine_min_lr: NonNegative = 0.1
    cosine_max_lr: NonNegative = 0.5
    cosine_period: Count = 50
    cosine_t_mult: NonNegative = 1.0
    cosine_lr_shrink: NonNegative = 0.99


def _or(value: float | None, default: float) -> float:
    return default if value is None else value


def _as_in_caffe(a: Arguments, base: float) -> Curve:
    if a.policy == "poly" and a.max_iter is None:
        return Constant(1.0)
    return caffe_multiplier(a.policy, a.gamma, a.power, a.stepsize, a.max_iter)


def _gate(a: Arguments, base: float) -> Curve:
    return Stairs((a.num_iter,), (_or(a.multiplier_1, 1.0), _or(a.multiplier_2, 1.0)))


def _linear_warmup(a: Arguments, base: float) -> Curve:
    return line(a.start_multiplier, 1.0, a.num_iter)


def _constant_warmup(a: Arguments, base: float) -> Curve:
    return Stairs((a.num_iter,), (a.multiplier, 1.0))


def _piece_warmup(a: Arguments, base: float) -> Curve:
    return Stairs((a.n1, max(a.n1, a.n2)), (a.m1, a.m2, a.m3))


def _alter(a: Arguments, base: float) -> Curve:
    if a.active_period is None or a.inactive_period is None:
        raise PlanError("alter needs active_period and inactive_period", "Give both.")
    period = at_least_one(a.active_period + a.inactive_period, "active_period")
    if a.active_first:
        return Periodic(Stairs((a.active_period,), (1.0, 0.0)), period)
    return Periodic(Stairs((a.inactive_period,), (0.0, 1.0)), period)


def _hill(a: Arguments, base: float) -> Curve:
    fall = Combined("maximum", (inverse_time(1.0, a.gamma, a.power), Constant(a.end_multiplier)))
    return then(_linear_warmup(a, base), a.num_iter, Shifted(fall, a.num_iter))


def _slope(a: Arguments, base: float) -> Curve:
    first, second = _or(a.multiplier_1, 0.0), _or(a.multiplier_2, 0.0)
    length = a.num_iter_2 - a.num_iter_1
    if second <= first and length >= 0:
        rest = line(first, second, length)
    elif length == 0:
        raise PlanError("equals num_iter_1, so the rise is infinite", "Raise it.", ("num_iter_2",))
    else:
        rest = Combined("maximum", (Ray(first, (second - first) / length), Constant(second)))
    return then(Constant(first), a.num_iter_1, Shifted(rest, a.num_iter_1))


def _triangles(base: float, top: float, half: int, decay: float) -> Curve:
    if base == 0:
        raise PlanError("is 0, and cyclical divides by it", "Raise it.", ("base_learning_rate",))
    triangle = then(line(0.0, 1.0, half), half, Shifted(line(1.0, 0.0, half), half))
    swing = scaled(Periodic(triangle, 2 * half, decay), abs(top / base) - 1)
    return Combined("plus", (Constant(1.0), swing))


def _cyclical(a: Arguments, base: float) -> Curve:
    return _triangles(base, _or(a.max_lr, 0.005), at_least_one(a.stepsize, "stepsize"), a.decay)


def _waves(low: float, high: float, period: int, growth: float, shrink: float) -> Curve:
    if growth == 1:
        return Periodic(cosine(high, low, period), period, shrink)
    return _GrowingWaves(low, high, period, growth, shrink)


def _cosine(a: Arguments, base: float) -> Curve:
    period = at_least_one(a.period, "period")
    return _waves(a.min_lr, _or(a.max_lr, 0.5), period, a.t_mult, a.lr_shrink)


def _constant_then_linear(a: Arguments, base: float) -> Curve:
    rise = line(a.start_warmup_multiplier, 1.0, a.linear_warmup_num_iter)
    flat = a.constant_warmup_num_iter
    return then(Constant(a.start_warmup_multiplier), flat, Shifted(rise, flat))


def _after_warmup(a: Arguments, base: float, rest: Curve) -> Curve:
    warmup = a.constant_warmup_num_iter + a.linear_warmup_num_iter
    return then(_constant_then_linear(a, base), warmup, Shifted(rest, warmup))


def _composite_cyclical(a: Arguments, base: float) -> Curve:
    half = at_least_one(a.cyclical_step_size, "cyclical_step_size")
    return _after_warmup(a, base, _triangles(base, a.cyclical_max_lr, half, a.cyclical_decay))


def _composite_cosine(a: Arguments, base: float) -> Curve:
    period = at_least_one(a.cosine_period, "cosine_period")
    waves = _waves(a.cosine_min_lr, a.cosine_max_lr, period, a.cosine_t_mult, a.cosine_lr_shrink)
    return _after_warmup(a, base, waves)


_WARMUP = "start_warmup_multiplier constant_warmup_num_iter linear_warmup_num_iter"
_COSINE = "min_lr max_lr period t_mult lr_shrink"

# Each policy's curve, and the arguments that it reads.
POLICIES: dict[str, tuple[Callable[[Arguments, float], Curve], str]] = {
    "fixed": (_as_in_caffe, ""),
    "step": (_as_in_caffe, "stepsize gamma"),
    "exp": (_as_in_caffe, "gamma"),
    "inv": (_as_in_caffe, "gamma power"),
    "poly": (_as_in_caffe, "max_iter power"),
    "gate": (_gate, "num_iter multiplier_1 multiplier_2"),
    "linearWarmup": (_linear_warmup, "start_multiplier num_iter"),
    "constantWarmup": (_constant_warmup, "multiplier num_iter"),
    "pieceWarmup": (_piece_warmup, "m1 m2 m3 n1 n2"),
    "alter": (_alter, "active_period inactive_period active_first"),
    "hill": (_hill, "num_iter start_multiplier gamma power end_multiplier"),
    "slope": (_slope, "num_iter_1 multiplier_1 num_iter_2 multiplier_2"),
    "cyclical": (_cyclical, "stepsize max_lr decay"),
    "cosine": (_cosine, _COSINE),
    "constantThenLinearWarmup": (_constant_then_linear, _WARMUP),
    "compositeCyclical": (
        _composite_cyclical,
        f"{_WARMUP} cyclical_max_lr cyclical_step_size cyclical_decay",
    ),
    "compositeCosine": (_composite_cosine, f"{_WARMUP} cosine_{_COSINE.replace(' ', ' cosine_')}"),
}


@dataclass(frozen=True)
class _GrowingWaves(Curve):
    """Cosine restarts whose cycles, unlike `repeat`'s, need not be whole numbers of updates."""

    low: float
    high: float
    period: int
    growth: float
    shrink: float

    def at(self, step: Number, xp: Math) -> Number:
        firsts, *columns = self._cycles
        reachable = sum(first <= xp.last_step for first in firsts) if xp.last_step < 2**40 else None
        cycle = xp.reached(firsts, step) - 1
        first, room, length, height = (
            xp.pick(column[:reachable], cycle) for column in (firsts, *columns)
        )
        left = xp.maximum(room - xp.float(step - first), 0.0) / length
        return height * (self.low + (self.high - self.low) * half_wave(left, xp))

    def corners(self) -> Iterable[int]:
        return self._cycles[0]

    @functools.cached_property
    def _cycles(self) -> tuple[tuple[Number, ...], ...]:
        """Of each cycle that an update falls in: that update, the rest, its length, its height.

        A table, because finding the cycle by a logarithm picks the wrong one at some boundaries.
        """
        rows = []
        begin, length, height = 0.0, float(self.period), 1.0
        for cycle in itertools.count():
            if begin > 2**40 or length < 1e-9:
                break
            if cycle > _MAX_CYCLES:
                raise PlanError(f"a t_mult of {self.growth} is too close to 1", "Give 1.")
            first, following = (math.ceil(x * (1 - 1e-14)) for x in (begin, begin + length))
            if first < following:
                rows.append((first, begin + length - first, length, height))
            begin, length, height = begin + length, length * self.growth, height * self.shrink
        return tuple(zip(*rows, strict=True))
