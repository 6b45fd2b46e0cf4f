"""Which rates to try next, and which to keep."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lrplan.torch._tune import few_shot
from lrplan.torch._tune.bowl import STEP, Bowls, Point
from lrplan.torch._tune.guess import Part
from lrplan.torch._tune.survey import Survey
from lrplan.torch._tune.trials import Outcome

# How much a sort usually matters. The others matter a half.
_SHARES = {"matrices": 1.0, "zeros": 1.0, "norms": 0.25, "vectors": 0.25}
_OUTER = ("head", "first", "norms", "vectors")
_FARTHEST = math.log(10)


class Rates(NamedTuple):
    lr: float
    factors: Mapping[str, float]  # by sort, on the first guess's ratios


class Search:
    """Each trial moves the sorts of all these parts at once. What is in none follows `lr`."""

    def __init__(self, survey: Survey, lr: float, parts: Sequence[Part]) -> None:
        self._survey, self._lr = survey, lr
        self._unlearned = survey.idle - 0.02 * abs(survey.idle)
        matrices = [each for each in survey.facts.values() if each.sort == "matrices"]
        free = [each.is_scale_free for each in matrices]
        self._scaling = ["neck"] + ["matrices", "zeros"] * (2 * sum(free) < len(free))
        new = [each.is_scale_free and each.is_untrained for each in matrices]
        self._held = ["norms"] * (2 * sum(new) > len(new))
        self._sorts = list(dict.fromkeys(part.sort for part in parts)) or ["matrices"]
        self._index_of = {n: self._sorts.index(part.sort) for part in parts for n in part.names}
        self._outcomes: list[Outcome] = []
        self._points: list[Point] = []
        self._glimpses: list[Point] = []
        self._next = np.zeros(len(self._sorts))

    def proposal(self) -> Rates:
        if self._points:
            self._next = self._bowls().next_place()
        return self._rates(self._next)

    def record(self, outcome: Outcome) -> None:
        """Of the last proposal."""
        self._outcomes.append(outcome)
        self._points.append(Point(self._next, outcome.loss, self._hint(outcome)))
        if outcome.head_useful < 1:  # that shows what a slower head alone gains, at no cost
            slower = 2 * math.log(outcome.head_useful) * np.equal(self._sorts, "head")
            self._glimpses.append(Point(self._next + slower, outcome.loss - outcome.gain))

    def result(self) -> Rates:
        return self._rates(self._bowls().bottom() if self._points else self._next)

    def _bowls(self) -> Bowls:
        shares = [_SHARES.get(sort, 0.5) for sort in self._sorts]
        if few_shot.is_few_shot(self._survey, self._sorts, self._outcomes[0]):
            prior = few_shot.prior(self._sorts, self._points, self._outcomes)
            return Bowls(shares, self._points, prior=prior)
        return Bowls(shares, self._points, self._glimpses)

    def _rates(self, place: Any) -> Rates:
        factors = dict(zip(self._sorts, np.exp(place - place[0]).tolist(), strict=True))
        return Rates(self._lr * math.exp(place[0]), factors)

    def _hint(self, outcome: Outcome) -> Any:
        """For each sort, the logarithm of the factor that a trial's own signs ask for."""
        if math.isinf(outcome.loss):
            return np.full(len(self._sorts), -_FARTHEST)
        sums = np.zeros((len(self._sorts), 2))
        for name, pull in outcome.pulls.items():
            sums[self._index_of.get(name, 0)] += pull
        # The signs of a sort that hardly moves the loss are mostly noise, so it leans on the rest.
        hint = _asked_by(*(sums + 0.1 * sums.sum(0)).T)
        # New BatchNorms are pulled out for the scale that the head gives too. Both is too much.
        hint = np.minimum(hint, np.where(np.isin(self._sorts, self._held), 0, np.inf))
        knows_by_heart = 0 <= outcome.training_loss < outcome.loss / 3
        if outcome.useful < 1:
            hint[:] = 2 * math.log(outcome.useful)
        elif outcome.training_loss > self._unlearned and _asked_by(*sums.sum(0)) < STEP:
            hint = np.minimum(hint, -2 * STEP)  # it learned nothing, and not for want of moving
        elif knows_by_heart:
            hint = np.minimum(hint, 0)
        elif not outcome.pulls:
            return None
        elif outcome.overfits:  # the training loss would ask for ever more
            hint = np.minimum(hint, _FARTHEST)
        if "head" in self._sorts[1:] and (outcome.head_useful < 1 or knows_by_heart):
            hint[self._sorts.index("head")] = back = 2 * math.log(outcome.head_useful)
            if knows_by_heart and not self._points:  # once, or no trial would ever be slow enough
                hint = np.minimum(hint, -STEP * np.isin(self._sorts, _OUTER))
            inner = np.isin(self._sorts, self._scaling)  # they would make up for a slower head
            hint[inner] = np.minimum(hint[inner], back - STEP * knows_by_heart)
        return hint


def _asked_by(outward: Any, jitter: Any) -> Any:
    """Over many tasks, the logarithm of the best rate lay about this far from a trial's."""
    ratio = np.nan_to_num(outward / np.where(jitter > 0, jitter, np.inf))
    strength = np.arcsinh((ratio + 0.04) / 0.8)
    # Only a very strong pull outwards asks for more than _FARTHEST.
    return np.clip(3 * strength, -_FARTHEST, np.maximum(_FARTHEST, 1.2 * strength))
