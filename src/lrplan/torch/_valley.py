"""Reading a range test: its losses fall into a valley, and climb out of it as the rate rises."""

import math
import statistics
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

_WINDOW = 0.65  # the losses are averaged over this many decades of the rate
_RIM = 0.25  # the valley ends at this share of its depth
_BELOW = 5  # a short sweep bears higher rates than a whole run


class Reading(NamedTuple):
    suggestion: float | None
    reason: str | None = None
    is_open: bool = False  # higher rates may still do well


def read(peaks: Sequence[float], losses: Sequence[float]) -> Reading:
    """The floor is often wide and flat, so its middle tells much more than its lowest point.

    There may be more `peaks` than `losses`.
    """
    if len(losses) < 5:
        return Reading(None, "the sweep ended within 5 steps. Lower `low`, or give more steps")
    reach = min(round(_WINDOW / math.log10(peaks[1] / peaks[0]) / 2), len(losses) // 8)
    smooth = [
        statistics.fmean(losses[max(at - reach, 0) : at + reach + 1]) for at in range(len(losses))
    ]
    lowest = min(range(reach, len(smooth)), key=smooth.__getitem__)
    before = losses[: lowest // 2 + 2]
    noise = statistics.median(abs(b - a) for a, b in pairwise(before)) / math.sqrt(2 * reach + 1)
    start = statistics.median(before)
    depth, least = start - smooth[lowest], max(3 * noise, 0.01 * abs(start))
    if depth <= least:
        reason = "the loss never fell by more than its noise. Use larger batches, or `tune`"
        return Reading(None, reason, is_open=smooth[-1] <= start + least)
    outside = [at for at, loss in enumerate(smooth) if loss > smooth[lowest] + _RIM * depth]
    first = max((at + 1 for at in outside if at < lowest), default=0)
    last = min((at - 1 for at in outside if at > lowest), default=len(smooth) - 1)
    middle = math.sqrt(peaks[first] * peaks[last])
    return Reading(max(middle / _BELOW, peaks[0]), is_open=last == len(smooth) - 1)
