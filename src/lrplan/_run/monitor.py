"""What the last measured update did, from the sums that a binding takes of each tensor."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from lrplan._errors import PlanError, quote, some, warn
from lrplan._rates.era import Era

Figures = dict[str, float]
_PATIENCE = 2  # updates, in which layers behind ones that begin at 0 may get no gradient


class Sums(NamedTuple):
    """Of one whole tensor, around one update."""

    weight: float  # the sum of the squares, before it
    grad: float
    update: float
    reached: float  # the number of elements whose gradient is not 0
    stalled: float  # the number of those that did not change
    half: bool = False  # whether the update was rounded to 16 bits


def interval_of(monitor: Any) -> int:
    """The number of updates between two that are measured, or 0 for none."""
    if monitor is None or monitor is False:
        return 0
    if isinstance(monitor, bool) or not hasattr(monitor, "__index__") or monitor < 1:
        fix = "Give the number of updates from one that is measured to the next, such as 100."
        raise PlanError(f"{quote(monitor)} is not allowed", fix, ("monitor",))
    return int(monitor)


class Measurement(NamedTuple):
    era: Era
    step: int
    rates: list[float]  # each group's
    sums: Mapping[str, Sums]

    def figures(self, parts: Mapping[str, Sequence[str]]) -> dict[str, Figures]:
        """For each part, whose parameters lie in one group."""
        measured = {label: [n for n in names if n in self.sums] for label, names in parts.items()}
        return {label: self._of(names) for label, names in measured.items() if names}

    def _of(self, names: list[str]) -> Figures:
        size = sum(math.prod(self.era.model.by_name[name].shape) for name in names) or 1
        columns = zip(*(self.sums[name] for name in names), strict=True)
        *squares, reached, stalled, _ = map(sum, columns)
        weight, grad, update = (math.sqrt(total / size) for total in squares)
        return {
            "step": self.step,
            "lr": self.rates[self.era.index_of[names[0]]],
            "weight_rms": weight,
            "grad_rms": grad,
            "update_rms": update,
            **({"update_ratio": update / weight} if weight else {}),
            "stalled": stalled / reached if reached else 0.0,
        }


class Monitor:
    """Keeps the last measurement, and warns once of each way in which a layer fails to train."""

    def __init__(self) -> None:
        self.last: Measurement | None = None
        self._unreached: dict[str, int] = {}  # the first of the measured updates without a gradient
        self._warned: set[str] = set()

    def record(self, era: Era, step: int, sums: Mapping[str, Sums]) -> None:
        rates = [era.rate(index, step) for index in range(len(era.groups))]
        earlier, self.last = self.last, Measurement(era, step, rates, sums)
        training = {name: own for name, own in sums.items() if rates[era.index_of[name]]}
        self._unreached = {
            name: self._unreached.get(name, step)
            for name, own in training.items()
            if not own.reached and not (earlier and _moved_since(earlier.sums.get(name), own))
        }
        self._warn(
            [name for name, since in self._unreached.items() if step - since >= _PATIENCE],
            "gets no gradient",
            "It is unused, cut off from the loss or behind dead units. Freeze it if that is meant.",
        )
        at_full_rate = [_is_at_full_rate(era, index, step) for index in range(len(rates))]
        self._warn(
            [
                name
                for name, own in training.items()
                if own.half and 2 * own.stalled > own.reached and at_full_rate[era.index_of[name]]
            ],
            "loses most of its update to rounding, as it is held in half precision",
            "Keep the weights in float32, and compute in half precision with autocast.",
        )

    def _warn(self, names: list[str], fault: str, fix: str) -> None:
        if names and fault not in self._warned:
            self._warned.add(fault)
            others = f" So it is with {some(names[1:])}." if names[1:] else ""
            warn(f"{quote(names[0])} should train, but {fault}.{others}\n  {fix}")


def _moved_since(earlier: Sums | None, now: Sums) -> bool:
    """Whether it trained between the two, as an expert or one task's head may."""
    return earlier is not None and not earlier.update and earlier.weight != now.weight


def _is_at_full_rate(era: Era, index: int, step: int) -> bool:
    """Early in a warmup, and at the end of a decay, rounding is no fault of the precision."""
    rate, group = era.rate(index, step), era.groups[index]
    is_high = rate >= 0.1 * group.peak * group.factor * era.height
    return is_high and era.rate(index, step + 1) <= rate
