"""A part of a curve, for other libraries' schedules that begin midway or turn between updates."""

import math
from typing import Literal

from lrplan._errors import PlanError
from lrplan._record import Positive, Real
from lrplan._schedules.formulas import Decay, half_wave
from lrplan._schedules.maths import Math, Number


class Arc(Decay, called="arc"):
    """A part of a curve from `start` to `to`. `lrplan.torch.plan_of` writes it where it must.

    While the phase lasts, `x` moves from `begin` to `end`. The value is `to + (start - to) f(x)`.

    Args:
        start: The value of the whole curve where `f` is 1.
        to: Its value where `f` is 0.
        stair: A length, like `1 epoch`. The value then moves once a stair, and holds that of the
            stair's first update.
        over: The length in which `x` reaches `end`, if that is not the phase's own.
        shape: `cosine` is `(1 + cos(pi x^bend)) / 2`, `polynomial` is `(1 - x^bend)^power`, and
            `exponential` is `exp(-power x)` scaled to fall from 1 to 0. These hold outside 0 to 1.
            `tanh` is `(1 - tanh(x)) / 2`.
        begin: `x` at the first update.
        end: `x` after the last.
        power: See `shape`.
        bend: See `shape`. It is timm's `k_decay`.
    """

    shape: Literal["cosine", "polynomial", "exponential", "tanh"] = "cosine"
    begin: Real = 0.0
    end: Real = 1.0
    power: Positive = 1.0
    bend: Positive = 1.0

    def _check(self) -> None:
        heeded = {"power": ("polynomial", "exponential"), "bend": ("cosine", "polynomial")}
        for key, shapes in heeded.items():
            if getattr(self, key) != 1 and self.shape not in shapes:
                raise PlanError(f"has no effect on a {self.shape}", "Remove it.", (key,))

    def remaining(self, done: Number, left: Number, xp: Math) -> Number:
        if self.shape == "tanh":
            x = self.begin * left + self.end * done
            return 1 / (1 + xp.exp(xp.minimum(2 * x, 80.0)))
        # From the end, where small values are to stay precise.
        rest = xp.minimum(xp.maximum((1 - self.begin) * left + (1 - self.end) * done, 0.0), 1.0)
        if self.shape == "exponential":
            fall = xp.exp(self.power * (rest - 1)) * xp.expm1(-self.power * rest)
            return fall / math.expm1(-self.power)
        if self.bend != 1:
            rest = 1 - (1 - rest) ** self.bend
        return half_wave(rest, xp) if self.shape == "cosine" else rest**self.power

    def covered(self, done: Number, left: Number, xp: Math) -> Number:
        x = self.begin * left + self.end * done
        if self.shape == "tanh":
            return 1 / (1 + xp.exp(xp.minimum(-2 * x, 80.0)))
        x = xp.minimum(xp.maximum(x, 0.0), 1.0) ** self.bend
        if self.shape == "exponential":
            return xp.expm1(-self.power * x) / math.expm1(-self.power)
        return half_wave(x, xp) if self.shape == "cosine" else 1 - (1 - x) ** self.power
