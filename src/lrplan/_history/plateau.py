"""Deciding when a metric has stopped improving."""

from __future__ import annotations

import math
from typing import NamedTuple

from lrplan._plan.options import Plateau


class PlateauState(NamedTuple):
    best: float | None = None  # or the last, if that is what the plan compares with
    waited: int = 0  # observations since the best one
    cooling: int = 0  # observations left that do not count
    scale: float = 1.0  # the product of the cuts since the plan's own peak last changed

    def after(self, metric: float, options: Plateau) -> tuple[PlateauState, bool]:
        """The state once `metric` is seen, and whether that brings a cut."""
        best, waited, cooling, scale = self
        if math.isfinite(metric) and (best is None or _improves(metric, best, options)):
            best, waited = metric, 0
        else:
            waited += 1
            if options.against == "last" and math.isfinite(metric):
                best = metric
        if cooling:
            cooling, waited = cooling - 1, 0
        if waited > options.patience:
            return PlateauState(best, 0, options.cooldown, cut(scale, options)), True
        return PlateauState(best, waited, cooling, scale), False


def cut(scale: float, options: Plateau) -> float:
    """The product of the cuts after one more."""
    # The floor of 1e-30 keeps endless cuts from rounding the rate to nothing.
    return min(scale, max(scale * options.factor, options.min_scale, 1e-30))


def _improves(metric: float, best: float, options: Plateau) -> bool:
    gain = best - metric if options.mode == "min" else metric - best
    return gain > abs(best) * options.threshold
