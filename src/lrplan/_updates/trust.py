"""Trust ratios from norms. The norms may be floats or any framework's arrays."""

from typing import Any, NamedTuple

from lrplan._schedules.maths import Number


class TrustRatio(NamedTuple):
    """A parameter's trust options. `xp` gives `where`, `minimum` and `maximum`."""

    coefficient: float
    offset: float
    min: float
    max: float
    decay_in_gradient: bool

    def of_gradient(self, weight: Number, gradient: Number, decay: Number, xp: Any) -> Number:
        """With `decay_in_gradient`, `gradient` is the norm of the gradient with its decay."""
        beside = self.offset if self.decay_in_gradient else decay + self.offset
        defined = (weight > 0) & (gradient > 0)
        return self._clipped(self.coefficient * weight, gradient + beside * weight, defined, xp)

    def of_update(self, weight: Number, update: Number, xp: Any) -> Number:
        """LAMB's."""
        return self._clipped(weight, update, (weight > 0) & (update > 0), xp)

    def _clipped(self, above: Number, below: Number, defined: Number, xp: Any) -> Number:
        ratio = xp.where(defined, above / xp.where(defined, below, 1.0), 1.0)
        return xp.minimum(xp.maximum(ratio, self.min), self.max)
