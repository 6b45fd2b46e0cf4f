"""Which rates to try next, and which to keep."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from lrplan.torch._tune import bowl
from lrplan.torch._tune.survey import BODY, Survey
from lrplan.torch._tune.trials import Outcome

_DRIFT = 0.96  # at the best rate
_OWN_DRIFT = {"head": 0.85, "norms": 1.15}  # beside the matrices'
_SLACK = math.log(1.15)  # a part's drift may be off by this much
_FARTHEST = math.log(10)


class Rates(NamedTuple):
    lr: float
    factors: Mapping[str, float]  # by sort, on the first guess's ratios


class Search:
    """First the level of all rates, by `bowl`. Once that is settled, one sort at a time."""

    def __init__(self, survey: Survey, lr: float, sorts: list[str]) -> None:
        self._survey, self._first = survey, Rates(lr, dict.fromkeys(sorts, 1.0))
        self.tried: list[tuple[Rates, Outcome]] = []
        self._points: list[bowl.Point] = []

    def proposals(self) -> Iterator[Rates]:
        """Each one's outcome must be recorded before the next is asked for."""
        yield self._first
        while self._seeks_the_level():
            lr = math.exp(bowl.next_rate(math.log(self._first.lr), self._points))
            rates, outcome = self._best()
            yield self._at(lr, rates._replace(factors=self._corrected(rates, outcome)), outcome)
        yield self.result()
        for sort in self._first.factors:
            factor = 3.0 if self._imbalances(self._best()[1]).get(sort, 0) >= 0 else 1 / 3
            for may_turn in (True, False):
                while True:
                    rates = self._best()[0]
                    yield Rates(rates.lr, {**rates.factors, sort: rates.factors[sort] * factor})
                    if self._best() is not self.tried[-1]:
                        break
                    may_turn = False
                if not may_turn:
                    break
                factor = 1 / factor

    def _seeks_the_level(self) -> bool:
        return len(self._points) < 3 or not bowl.is_settled(self._points)

    def record(self, rates: Rates, outcome: Outcome) -> None:
        if not self._seeks_the_level():
            # A faster part gains by fitting better. If it fits worse, its gain is noise.
            best, its = self._best()
            is_faster = any(factor > best.factors[sort] for sort, factor in rates.factors.items())
            if is_faster and rates.lr == best.lr and outcome.training_loss > its.training_loss:
                outcome = outcome._replace(gain=-math.inf)
        self.tried.append((rates, outcome))
        if self._seeks_the_level():
            self._points.append(
                bowl.Point(math.log(rates.lr), outcome.promise, self._hint(outcome))
            )

    def result(self) -> Rates:
        if not self.tried:
            return self._first
        rates, outcome = best = self._best()
        if not any(best is each for each in self.tried[: len(self._points)]):
            return rates
        if len(self.tried) == 1:
            rates = rates._replace(factors=self._corrected(rates, outcome))
        lr = math.exp(bowl.bottom(math.log(self._first.lr), self._points))
        return self._at(lr, rates, outcome)

    def _at(self, lr: float, rates: Rates, outcome: Outcome) -> Rates:
        """Where the model overfits, the head's rate does not follow the others'."""
        factors = dict(rates.factors)
        if "head" in factors and (outcome.head_useful < 1 or _knows_by_heart(outcome)):
            factors["head"] *= outcome.head_useful**2 * rates.lr / lr
        return Rates(lr, factors)

    def _best(self) -> tuple[Rates, Outcome]:
        return min(self.tried, key=lambda each: each[1].promise)

    def _hint(self, outcome: Outcome) -> float:
        """The logarithm of the factor that a trial's own signs ask for."""
        if math.isinf(outcome.loss):
            return -_FARTHEST
        if outcome.useful < 1:
            return 2 * math.log(outcome.useful)
        hint = min(max(2.2 * math.log(self._drift(outcome) / _DRIFT), -_FARTHEST), _FARTHEST)
        if self._has_failed(outcome):
            return min(hint, -bowl.STEP)
        if _knows_by_heart(outcome) and outcome.head_useful == 1:
            return min(hint, -bowl.STEP / 2)
        return hint

    def _has_failed(self, outcome: Outcome) -> bool:
        """It learned nothing, and not for want of moving."""
        idle = self._survey.idle
        return outcome.training_loss > idle - 0.02 * abs(idle) and self._drift(outcome) < 1.3

    def _drift(self, outcome: Outcome) -> float:
        by_sort = self._pooled(outcome)
        return by_sort.get("body") or by_sort.get("all") or _DRIFT

    def _pooled(self, outcome: Outcome) -> dict[str, float]:
        sums: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
        for name, (ratio, share) in outcome.drifts.items():
            sort = self._survey.facts[name].sort
            for key in (sort, "all", *(["body"] if sort in BODY else [])):
                sums[key][0] += share * ratio**2
                sums[key][1] += share
        return {key: math.sqrt(s / share) for key, (s, share) in sums.items() if 0 < s < math.inf}

    def _imbalances(self, outcome: Outcome) -> dict[str, float]:
        by_sort, body = self._pooled(outcome), self._drift(outcome)
        return {s: math.log(drift / body / _OWN_DRIFT.get(s, 1)) for s, drift in by_sort.items()}

    def _corrected(self, rates: Rates, outcome: Outcome) -> dict[str, float]:
        """A sort that drifted much farther than the rest was held back by its rate."""
        factors = dict(rates.factors)
        if outcome.useful == outcome.head_useful == 1 and not self._has_failed(outcome):
            for sort, off in self._imbalances(outcome).items():
                if sort in factors and abs(off) > _SLACK:
                    factors[sort] *= math.exp(
                        math.copysign(min(2.5 * (abs(off) - _SLACK), 1.2), off)
                    )
        return factors


def _knows_by_heart(outcome: Outcome) -> bool:
    return 0 <= outcome.training_loss < outcome.loss / 3
