"""Where the best rate lies, given a few noisy trials. All rates here are logarithms.

Over the rate, the logarithm of the loss is a bowl: round at the bottom, with straight sides, and
a little steeper towards high rates. Its depth is unknown. Each place for the bottom is weighed by
how well it explains the trials, and by how near it is to where they and the first guess point.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

STEP = math.log(2.5)  # between trials
_DEPTHS = [0.02 * 2**power for power in range(10)]
_GUESS_SPREAD = 1.0


class Point(NamedTuple):
    rate: float
    loss: float  # infinite if it diverged
    hint: float  # how far off the bottom is, by this trial's own signs


def bottom(guess: float, points: Sequence[Point]) -> float:
    """The likeliest best rate. It is never far from the best trial, nor much above them all."""
    weights = _weights(guess, points)
    mean = sum(place * weight for place, weight in weights.items()) / sum(weights.values())
    best = min(points, key=lambda point: (point.loss, point.rate))
    if math.isinf(best.loss):
        return best.rate + best.hint
    highest = max(point.rate for point in points if math.isfinite(point.loss))
    return min(max(mean, best.rate - STEP), best.rate + STEP, highest + STEP / 2)


def next_rate(guess: float, points: Sequence[Point]) -> float:
    """A likely place that has not been tried."""
    if all(math.isinf(point.loss) for point in points):
        return bottom(guess, points)
    weights = _weights(guess, points)

    def worth(place: float) -> float:
        return weights[place] * min(STEP, *(abs(place - point.rate) for point in points)) ** 3

    return max(weights, key=worth)


def is_settled(points: Sequence[Point]) -> bool:
    """Whether the best trial has a close neighbour on each side."""
    best = min(points, key=lambda point: point.loss)
    gaps = [p.rate - best.rate for p in points if abs(p.rate - best.rate) < 1.3 * STEP]
    return min(gaps) < 0 < max(gaps)


def _weights(guess: float, points: Sequence[Point]) -> dict[float, float]:
    finite = [point for point in points if math.isfinite(point.loss)]
    heights = _heights([point.loss for point in finite])
    low, high = min(p.rate for p in points) - 3.5, max(p.rate for p in points) + 3.5
    weights = {}
    for place in (low + 0.1 * index for index in range(round((high - low) / 0.1) + 1)):
        weight = _near(place - guess, _GUESS_SPREAD) ** (1 / len(points))
        for point in points:
            spread = 0.6 + 0.2 * abs(point.hint)
            weight *= _near(place - point.rate - point.hint, spread) ** (1 / len(points))
            if math.isinf(point.loss):
                weight /= 1 + math.exp(min(4 * (place - point.rate + STEP), 50))
        sides = [_side(point.rate - place) for point in finite]
        weights[place] = weight * sum(_fit(heights, sides, depth) for depth in _DEPTHS) + 1e-300
    return weights


def _heights(losses: list[float]) -> list[float]:
    """A loss that can be negative has no natural zero, so it is given one."""
    lowest = min(losses, default=1.0)
    floor = 0.0 if lowest > 0 else 2 * lowest - 1e-12
    return [math.log((loss - floor) / (lowest - floor)) for loss in losses]


def _side(offset: float) -> float:
    return math.hypot(1, offset * (1.25 if offset > 0 else 1)) - 1


def _near(distance: float, spread: float) -> float:
    """Student's t, whose heavy tails forgive one sign or trial that is far off."""
    return float((1 + (distance / spread) ** 2 / 4) ** -2.5 / spread)


def _fit(heights: list[float], sides: list[float], depth: float) -> float:
    """Steep bowls are noisier, and far from the bottom their shape is less sure."""
    if len(heights) < 2:
        return 1.0
    spreads = [depth * (0.12 + 0.25 * side) for side in sides]
    floors = [height - depth * side for height, side in zip(heights, sides, strict=True)]
    precision = sum(spread**-2 for spread in spreads)
    floor = sum(f / spread**2 for f, spread in zip(floors, spreads, strict=True)) / precision
    misses = (_near(f - floor, spread) for f, spread in zip(floors, spreads, strict=True))
    return math.prod(misses) / math.sqrt(precision)
