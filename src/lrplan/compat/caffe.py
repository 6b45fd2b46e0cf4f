"""BVLC Caffe's solver policies."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

from lrplan._record import ONE_OR_MORE, NonNegative, Real, Whole
from lrplan._schedules.curves import Curve, Stairs, scaled
from lrplan._schedules.maths import Math, Number
from lrplan._schedules.phase import Phase
from lrplan.compat._recipe import Recipe, caffe_multiplier, choose

__all__ = ["solver"]

_POLICIES = dict.fromkeys(["fixed", "step", "exp", "inv", "multistep", "poly", "sigmoid"])


class _Solver(Recipe, called="caffe.solver"):
    """The rate fields of Caffe's `solver.prototxt`, as a plan's `lr`.

    The counter `t` is 0 at the first update. As in Caffe, a policy ignores the fields that it does
    not use.

    Args:
        base_lr: The rate that the policy multiplies.
        lr_policy: The multiplier: `fixed` is 1, `step` is `gamma^floor(t / stepsize)`, `exp` is
            `gamma^t`, `inv` is `(1 + gamma t)^-power`, `multistep` is times `gamma` at each
            `stepvalue`, `poly` is `(1 - t / max_iter)^power`, and `sigmoid` is `1 / (1 + exp(-gamma
            (t - stepsize)))`.
        gamma: The factor of `step`, `multistep` and `exp`, or the steepness of `inv` and `sigmoid`.
        power: The exponent of `inv` and `poly`.
        stepsize: The updates between the drops of `step`, or the midpoint of `sigmoid`.
        stepvalue: The updates at which `multistep` drops.
        max_iter: The update at which `poly` reaches 0.
        length: How long it lasts, if other phases follow it. The original has no such argument.

    Raises:
        PlanError: If an argument is missing, unknown or out of range, or the rate would become
            negative or NaN.

    Examples:
        >>> rate = schedule(solver(base_lr=0.1, lr_policy="step", stepsize=10, gamma=0.5))
        >>> rate(9), rate(10)
        (0.1, 0.05)
    """

    base_lr: NonNegative
    lr_policy: str
    gamma: Real = 0.0
    power: Real = 0.0
    stepsize: Whole = 0
    stepvalue: Annotated[tuple[Whole, ...], ONE_OR_MORE] = ()
    max_iter: Whole = 0

    _positional = ("base_lr", "lr_policy")

    def _absolute_rate(self) -> float:
        return self.base_lr

    def _curve(self) -> Curve:
        choose(_POLICIES, self.lr_policy, "lr_policy")
        if self.lr_policy == "multistep":
            # At most one entry fires in an iteration, so each waits for the one before it.
            fired = itertools.accumulate(self.stepvalue, lambda a, b: max(a + 1, b), initial=-1)
            levels = (self.gamma**drops for drops in range(len(self.stepvalue) + 1))
            curve: Curve = Stairs(tuple(fired)[1:], tuple(levels))
        elif self.lr_policy == "sigmoid":
            curve = _Sigmoid(self.gamma, self.stepsize)
        else:
            curve = caffe_multiplier(
                self.lr_policy, self.gamma, self.power, self.stepsize, self.max_iter
            )
        return scaled(curve, self.base_lr)


@dataclass(frozen=True)
class _Sigmoid(Curve):
    steepness: float
    middle: int

    def at(self, step: Number, xp: Math) -> Number:
        z = self.steepness * xp.float(step - self.middle)
        small = xp.exp(-abs(z))  # never overflows, on either side
        return xp.where(z >= 0, 1.0, small) / (1 + small)


solver: Callable[..., Phase] = _Solver
