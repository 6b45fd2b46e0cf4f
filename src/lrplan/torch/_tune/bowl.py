"""Where the best rates lie, given a few noisy trials.

A place has, for each sort of layer, the logarithm of its rate over the first guess. Over the
places, the logarithm of the loss is a bowl: round at the bottom, with straight sides. Its depth is
unknown, and so is how much each sort matters. Many bowls are drawn, with bottoms near where the
first guess and the trials' own signs point. Each is then weighed by how well it explains the
trials' losses.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

STEP = math.log(2.5)  # about the way from one trial to the next
_BOWLS, _CANDIDATES = 4096, 32
# How far off the first guess and a trial's signs may be: for all sorts together, and for each.
_GUESS, _SIGNS = (0.8, 0.9), (0.5, 0.7)
_DEPTH, _NARROWNESS = 0.2, 1.2  # of the usual bowl
_TRUST = 0.8  # in the losses, since no real bowl has quite this shape
_CAUTION = 0.4  # the share of the way from the likeliest bottom back to the best trials
_TIE = 0.02  # trials whose losses differ by about this share are as good as each other


class Point(NamedTuple):
    place: Any
    loss: float  # infinite if it diverged
    hint: Any = None  # how far off the bottom is, by this trial's own signs, if it has any


class Bowls:
    def __init__(
        self,
        shares: Sequence[float],
        points: Sequence[Point],
        glimpses: Sequence[Point] = (),
        prior: tuple[Any, Any] | None = None,
    ) -> None:
        """`shares` has how much each sort usually matters. `glimpses` are losses of no trial.

        `prior`, the bottom's mean and covariance, replaces what the points' hints say.
        """
        self._points, self._usual = points, np.array(shares) / sum(shares)
        self._best = min(points, key=lambda point: (point.loss, point.place.sum()))
        draw = np.random.default_rng(0).standard_normal
        self._shares = self._usual * np.exp(0.6 * draw((_BOWLS, len(shares))))
        self._shares /= self._shares.sum(1, keepdims=True)
        self._depths = _DEPTH * np.exp(1.1 * draw(_BOWLS))
        self._narrowness = _NARROWNESS * np.exp(0.6 * draw(_BOWLS))
        middle, covariance = prior or self._before_losses()
        offsets = draw(self._shares.shape) * np.exp(0.25 * draw((_BOWLS, 1)))
        self._bottoms = middle + offsets @ np.linalg.cholesky(covariance).T
        fits = self._fits([*points, *glimpses])
        self._chances = np.exp(fits - fits.max())
        self._chances /= self._chances.sum()
        self._likeliest = self._chances @ self._bottoms

    def bottom(self) -> Any:
        """It is never much above all the trials that finished."""
        if math.isinf(self._best.loss):
            return self._best.place + self._best.hint
        places, losses, _ = zip(*(p for p in self._points if math.isfinite(p.loss)), strict=True)
        heights = _logarithms(losses)
        best = np.average(places, 0, np.exp((heights.min() - heights) / _TIE))
        place = self._likeliest + _CAUTION * (len(self._points) > 1) * (best - self._likeliest)
        # Without signs, the highest may be next to a rate that diverges.
        room = -STEP / 4 if self._best.hint is None else STEP / 2
        return np.minimum(place, np.max(places, 0) + room)

    def next_place(self) -> Any:
        """One that is likely to be low, and far enough from those tried to tell something new."""
        if math.isinf(self._best.loss):
            return self.bottom()
        drawn = np.searchsorted(
            self._chances.cumsum(), (np.arange(_CANDIDATES) + 0.5) / _CANDIDATES
        )
        places = self._likeliest + 0.7 * (self._bottoms[drawn] - self._likeliest)

        def worth(place: Any) -> float:
            news = min(_height(place - p.place, self._usual, _NARROWNESS) for p in self._points)
            return float(2 * min(news, 0.2) - self._chances @ self._heights(place))

        return max([self._likeliest, *places], key=worth)

    def _heights(self, place: Any) -> Any:
        return _height(place - self._bottoms, self._shares, self._narrowness)

    def _before_losses(self) -> tuple[Any, Any]:
        """The bottom's mean and covariance.

        The trials' signs share their errors, so all count as one. The nearer are the surer.
        """
        each = np.eye(len(self._usual))
        guess = _GUESS[0] ** 2 + _GUESS[1] ** 2 * each
        if not (points := [point for point in self._points if point.hint is not None]):
            return 0, guess
        doubts = [1 + 0.5 * np.abs(point.hint) @ self._usual for point in points]
        aim = np.average([point.place + point.hint for point in points], 0, np.power(doubts, -2))
        # Signs that point far from the first guess make it the more doubtful.
        level = aim @ self._usual
        guess += level**2 / 2 + (aim - level) ** 2 * each
        signs = (_SIGNS[0] ** 2 + _SIGNS[1] ** 2 * each) * min(doubts) ** 2
        gain = guess @ np.linalg.inv(guess + signs)
        return gain @ aim, guess - gain @ guess

    def _fits(self, points: Sequence[Point]) -> Any:
        """The logarithm of each bowl's likelihood."""
        fits, finished = np.zeros(_BOWLS), [p for p in points if math.isfinite(p.loss)]
        for point in points:
            if math.isinf(point.loss):
                above = ((point.place - self._bottoms) * self._shares).sum(1)
                fits -= np.logaddexp(0, 4 * (STEP - above))
        if len(finished) < 2:
            return fits
        heights = self._depths * np.array([self._heights(point.place) for point in finished])
        # Steep bowls are noisier, and far from the bottom their shape is less sure.
        spreads = np.hypot(0.06 * self._depths**0.7, 0.2 * heights)
        floors = _logarithms([point.loss for point in finished])[:, None] - heights
        misses = (floors - np.average(floors, 0, spreads**-2)) / spreads
        # Student's t, whose heavy tails forgive one trial that is far off.
        each = -2.5 * np.log1p(misses**2 / 4) - np.log(spreads)
        return fits + _TRUST * (each.sum(0) - 0.5 * np.log((spreads**-2).sum(0)))


def _height(offsets: Any, shares: Any, narrowness: Any) -> Any:
    """That of the rates' common level, plus that of each sort's own departure from it."""
    level = (offsets * shares).sum(-1)
    return _side(level) + narrowness * (shares * _side(offsets - level[..., None])).sum(-1)


def _side(offset: Any) -> Any:
    return np.hypot(1, offset) - 1


def _logarithms(losses: Sequence[float]) -> Any:
    """A loss that can be negative has no natural zero, so it is given one."""
    floor = 0.0 if min(losses) > 0 else 2 * min(losses) - 1e-12
    return np.log(np.array(losses) - floor)
