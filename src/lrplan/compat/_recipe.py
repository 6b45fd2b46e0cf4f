"""What the translations share: their base class, and native curves in another system's terms."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lrplan._errors import PlanError, nearest, quote
from lrplan._schedules.clock import Frame
from lrplan._schedules.curves import Constant, Curve, Pieces, Shifted
from lrplan._schedules.formulas import Cosine, Exponential, InverseTime, Linear, Polynomial
from lrplan._schedules.maths import SCALAR, Math, Number
from lrplan._schedules.phase import Formula, Phase, Placed


class Recipe(Phase):
    """Another system's schedule. It gives absolute rates and ignores `total`."""

    def _curve(self) -> Curve:
        """The rate as a function of the system's own counter."""
        raise NotImplementedError

    def _first_count(self) -> int:
        """That counter at the first update."""
        return 0

    def _fit(self, frame: Frame, begin: int, end: int | None, level: float | None) -> Curve:
        return Shifted(self._curve(), begin - self._first_count())

    def _check(self) -> None:
        # Between its corners each piece only rises or only falls, so a fault shows at one of
        # them or far out. One test thus serves every formula, whatever its arguments' signs.
        curve, first = self._curve(), self._first_count()
        corners = itertools.islice(curve.corners(), 100)
        probes = {corner + offset for corner in corners for offset in (-1, 0, 1)}
        probes.update(first + 2**power - 1 for power in range(40))
        for count in sorted(probe for probe in probes if probe >= first):
            try:
                rate = float(curve.at(count, SCALAR))
            except OverflowError:
                return  # it grows without bound, as its arguments ask
            except (ZeroDivisionError, TypeError):
                rate = math.nan
            if rate < 0 or (math.isnan(rate) and count < 2**20):
                raise PlanError(
                    f"{quote(self._written())} gives the rate {rate} at update {count - first:,}",
                    "Choose arguments that keep the rate finite, and 0 or more.",
                )


def choose(policies: Mapping[str, Any], name: str, key: str) -> Any:
    if name not in policies:
        fix = f"{nearest(name, policies)}The policies are: {', '.join(policies)}."
        raise PlanError(f"{quote(name)} is not a policy", fix, (key,))
    return policies[name]


def at_least_one(value: int | None, key: str) -> int:
    if not value or value < 0:
        raise PlanError(f"is {'missing' if value is None else value}", "Give 1 or more.", (key,))
    return value


def _native(formula: type[Formula], length: int | None = None, **fields: Any) -> Curve:
    # Unvalidated, as the originals allow signs that lrplan's own phases do not.
    return Placed(formula.model_construct(length=length, **fields), 0, length)


def line(start: float, to: float, length: int) -> Curve:
    return _native(Linear, length, start=start, to=to) if length > 0 else Constant(to)


def polynomial(start: float, to: float, length: int, power: float) -> Curve:
    return _native(Polynomial, length, start=start, to=to, power=power)


def cosine(start: float, to: float, length: int) -> Curve:
    return _native(Cosine, length, start=start, to=to)


def exponential(start: float, factor: float, every: int = 1, staircase: bool = False) -> Curve:
    return _native(Exponential, start=start, factor=factor, every=every, staircase=staircase)


def inverse_time(
    start: float, factor: float, power: float, every: int = 1, staircase: bool = False
) -> Curve:
    return _native(
        InverseTime, start=start, factor=factor, power=power, every=every, staircase=staircase
    )


def then(first: Curve, switch: int, second: Curve) -> Curve:
    """`first` below the count `switch`, and `second` from there on."""
    return Pieces((switch,), (first, second)) if switch > 0 else second


def caffe_multiplier(
    policy: str, gamma: float, power: float, stepsize: int | None, max_iter: int | None
) -> Curve:
    """The five policies that Caffe2 took over from Caffe."""
    if policy in ("step", "exp") and gamma < 0:
        raise PlanError(f"{gamma} would make rates negative", "Give 0 or more.", ("gamma",))
    if policy == "step":
        return exponential(1.0, gamma, at_least_one(stepsize, "stepsize"), staircase=True)
    if policy == "exp":
        return exponential(1.0, gamma)
    if policy == "inv":
        return inverse_time(1.0, gamma, power)
    if policy == "poly" and power:
        return polynomial(1.0, 0.0, at_least_one(max_iter, "max_iter"), power)
    return Constant(1.0)


@dataclass(frozen=True)
class Ray(Curve):
    """A straight line that never ends."""

    start: float
    slope: float

    def at(self, step: Number, xp: Math) -> Number:
        return self.start + self.slope * xp.float(step)
