"""One set of operations for ints, NumPy arrays and JAX tracers, so that a formula exists once."""

import bisect
import functools
import importlib
import math
import operator
from collections.abc import Sequence
from typing import Any

from lrplan._errors import PlanError, quote

Number = Any  # an int, a float, an array or a tracer


class Math:
    """What a formula may use beside Python's operators. This one works on plain numbers."""

    last_step = 2**62
    minimum: Any = min
    maximum: Any = max

    def __init__(self, library: Any = math) -> None:
        self.sin, self.cos, self.exp, self.log = library.sin, library.cos, library.exp, library.log
        self.expm1, self.log1p = library.expm1, library.log1p
        self.sqrt, self.floor = library.sqrt, library.floor

    def float(self, x: Number) -> Number:
        return float(x)

    def where(self, condition: Number, yes: Number, no: Number) -> Number:
        return yes if condition else no

    def reached(self, boundaries: Sequence[int], step: Number) -> Number:
        """How many of the sorted boundaries are at or before `step`."""
        return bisect.bisect_right(boundaries, step)

    def pick(self, table: Sequence[Number], index: Number) -> Number:
        return table[index]

    def geometric(self, base: Number, exponent: Number) -> Number:
        """`base ** exponent` for a plain base of 0 or more."""
        return base**exponent


class ArrayMath(Math):
    """The same on NumPy's arrays, or on JAX's."""

    def __init__(self, library: Any, last_step: int) -> None:
        super().__init__(library)
        self.library = library
        self.last_step = last_step
        self.minimum = library.minimum
        self.maximum = library.maximum

    def float(self, x: Number) -> Number:
        return self.library.asarray(x, dtype=float)

    def where(self, condition: Number, yes: Number, no: Number) -> Number:
        return self.library.where(condition, yes, no)

    def reached(self, boundaries: Sequence[int], step: Number) -> Number:
        reachable = [max(each, -1) for each in boundaries if each <= self.last_step]
        return self.library.searchsorted(self.library.asarray(reachable, int), step, side="right")

    def pick(self, table: Sequence[Number], index: Number) -> Number:
        return self.library.asarray(table)[index]

    def geometric(self, base: Number, exponent: Number) -> Number:
        if base == 0:
            return self.where(exponent == 0, 1.0, 0.0)
        # In float32 a base like 0.99999 loses its meaning; its logarithm, taken here, does not.
        return self.exp(self.float(exponent) * math.log(base))


SCALAR = Math()


@functools.cache
def _array_math(module: str, last_step: int) -> ArrayMath:
    return ArrayMath(importlib.import_module(module), last_step)


def math_for(step: Any) -> tuple[Number, Math]:
    """A step in the form that formulas expect, and the operations that go with it."""
    package = type(step).__module__.split(".")[0]
    if package in ("jax", "jaxlib"):
        xp = _array_math("jax.numpy", 2**31 - 1)
        return (step if step.dtype.kind == "f" else step.astype(int)), xp
    if package == "numpy" and step.ndim:
        if (step < 0).any():
            raise PlanError("a step cannot be negative", "The first update is step 0.")
        xp = _array_math("numpy", Math.last_step)
        return (step if step.dtype.kind == "f" else step.astype("int64")), xp
    return whole_step(step), SCALAR


def whole_step(step: Any) -> int:
    """A count of updates as an int, from any integer type or a float like 1e3."""
    try:
        whole = int(step) if isinstance(step, float) and step.is_integer() else operator.index(step)
    except TypeError:
        whole = -1
    if whole < 0 or isinstance(step, bool):
        raise PlanError(f"{quote(step)} is no count of updates", "Give a whole number, 0 or more.")
    return whole
