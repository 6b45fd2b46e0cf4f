"""Deciding when a metric has stopped improving."""

from __future__ import annotations

import math
from typing import NamedTuple

from lrplan._plan.options import Plateau


class PlateauState(NamedTuple):
    best: float | None = None  # or the last, if that is what the plan compares with
    waited: int = 0  # observations since the best one
    cooling: int = 0  # observations left that do not count
    scale: float = 1.0  # the product of the cuts so far

    def after(self, metric: float, options: Plateau) -> PlateauState:
        """The state once `metric` is seen. A lower `scale` asks for a cut."""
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
            cooling, waited = options.cooldown, 0
            # The floor of 1e-30 keeps endless cuts from rounding the rate to nothing.
            scale = min(scale, max(scale * options.factor, options.min_scale, 1e-30))
        return PlateauState(best, waited, cooling, scale)


def _improves(metric: float, best: float, options: Plateau) -> bool:
    gain = best - metric if options.mode == "min" else metric - best
    return gain > abs(best) * options.threshold
