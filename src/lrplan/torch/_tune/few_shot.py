"""Where the best rates lie when trained layers, or their adapters, overfit under a new head.

The training loss then always asks for more, so its gradients tell nothing. And no sign shows
whether the trained layers had to move: features that suit the task want a tenth of the first
guess, and others all of it. So the next trial slows them all at once, and the losses decide.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from lrplan.torch._tune.bowl import Point
from lrplan.torch._tune.survey import Survey
from lrplan.torch._tune.trials import Outcome

# These are logarithms of factors on the first guess, like a bowl's places.
_SLOWER, _DOUBT = -1.7, 1.4  # for all layers below the head together
_FARTHER = 3  # the more that the second trial gains by it
_SORT_DOUBT, _HEAD_DOUBT = 0.4, 0.6
_FASTER = 0.6  # for a head that gains nothing by a step back
_TRUST = 0.65  # in the trials' signs, since the first guess at a head is seldom far off


def is_few_shot(survey: Survey, sorts: Sequence[str], first: Outcome) -> bool:
    untrained = [each.is_untrained for each in survey.facts.values() if each.sort == "matrices"]
    is_adapted = 2 * sum(untrained) < len(untrained) or survey.has_adapters
    return is_adapted and "head" in sorts[1:] and 0 <= first.training_loss < first.loss / 1.5


def prior(
    sorts: Sequence[str], points: Sequence[Point], outcomes: Sequence[Outcome]
) -> tuple[Any, Any]:
    """The mean and the covariance of the best place."""
    is_head = np.equal(sorts, "head")
    # What a trial says of the head holds only if the rest was about right.
    best, signs = min(zip(points, outcomes, strict=True), key=lambda pair: pair[0].loss)
    head = _TRUST * (best.place @ is_head + (1.5 * math.log(signs.head_useful) or _FASTER))
    rest = min(_SLOWER, 2 * math.log(outcomes[0].useful))
    if points[1:] and 0 < points[1].loss < points[0].loss:
        rest += _FARTHER * math.log(points[1].loss / points[0].loss)
    apart = np.diag(np.where(is_head, _HEAD_DOUBT, _SORT_DOUBT) ** 2)
    return np.where(is_head, head, rest), apart + _DOUBT**2 * np.outer(~is_head, ~is_head)
