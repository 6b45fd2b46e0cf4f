"""Reading a range test: its losses fall into a valley, and climb out of it as the rate rises."""

import math
import statistics
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

_WINDOW = 0.65  # the losses are averaged over this many decades of the rate
_RIM = 0.25  # the valley ends at this share of its depth
# A short sweep bears higher rates than a whole run, most of all if nothing is new to learn.
_BELOW_NEW, _BELOW_TRAINED = 2, 7.5


class Reading(NamedTuple):
    suggestion: float | None
    reason: str | None = None
    is_open: bool = False  # higher rates may still do well


def read(peaks: Sequence[float], losses: Sequence[float], newness: float) -> Reading:
    """The floor is often wide and flat, so its middle tells much more than its lowest point.

    There may be more `peaks` than `losses`. `newness` is 1 for a new last layer, else 0.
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
    # Noise makes dips at rates too low to do anything, so the valley is the last that is as deep.
    rim = smooth[lowest] + max(_RIM * depth, 1.5 * noise)
    last = max(at for at, loss in enumerate(smooth) if loss <= rim)
    first = max((at + 1 for at in range(last) if smooth[at] > rim), default=0)
    middle = math.sqrt(peaks[first] * peaks[last])
    below = _BELOW_NEW**newness * _BELOW_TRAINED ** (1 - newness)
    return Reading(max(middle / below, peaks[0]), is_open=last == len(smooth) - 1)
