"""A run's rates at enough steps to draw them: evenly spread, and on both sides of each corner."""

import itertools
import random
from collections.abc import Iterable, Iterator, Sequence

from lrplan._history.timeline import Timeline
from lrplan._rates.era import Era
from lrplan._schedules.curves import Curve
from lrplan._schedules.function import checked_value

_MOST_CORNERS = 2_000  # of one curve; more would be finer than a picture
_MOST_PASSED = 200_000  # corners, in the search for some in each part of a picture


def _curves(era: Era) -> Iterable[Curve]:
    return {id(c): c for c in (era.rate_curve(group.schedule) for group in era.groups)}.values()


def _turns(era: Era) -> Iterator[int]:
    yield from (era.step, sum(era.blend))
    yield from (turn for group in era.groups for turn in group.turns or (0,))
    yield from (adjustment.step for adjustment in era.adjustments)


def _corners(curve: Curve, begin: int, end: int) -> list[int]:
    """All of them; or of many, a few in a row from each part, which show the cycles' height."""
    passed = itertools.islice(itertools.takewhile(end.__ge__, curve.corners()), _MOST_PASSED)
    corners = list(dict.fromkeys(filter(begin.__le__, passed)))
    if len(corners) <= _MOST_CORNERS:
        return corners
    parts = itertools.groupby(corners, lambda step: (step - begin) * 500 // (end - begin))
    return [corner for _, part in parts for corner in itertools.islice(part, _MOST_CORNERS // 500)]


def _spread(begin: int, end: int, count: int) -> set[int]:
    """One step in each of `count` parts, at random: any regular pattern keeps time with a cycle."""
    within = random.Random(0).random
    return {begin + int((end - begin) * (part + within()) / count) for part in range(count)}


def _swings(curve: Curve, steps: Iterable[int]) -> int:
    """How often it changes direction."""
    values = [checked_value(curve, step) for step in sorted(steps)]
    return len(list(itertools.groupby(b > a for a, b in itertools.pairwise(values) if a != b)))


def last_step(timeline: Timeline) -> int:
    """Where a picture ends: at total or, if there is none, after the first corners."""
    era = timeline.era
    if era.total:
        return max(era.total, timeline.step)
    firsts = (step for curve in _curves(era) for step in itertools.islice(curve.corners(), 200))
    corners = sorted({*_turns(era), *firsts})
    reach = corners[-1] if len(corners) < 50 else corners[5]
    return max(2 * reach, timeline.step * 5 // 4, 1000 if reach == 0 else 10)


def steps_to_draw(timeline: Timeline, even: int) -> list[int]:
    begin, end = timeline.known_from, last_step(timeline)
    corners, steps = {begin, end}, _spread(begin, end, even)
    ends = [*(era.step for era in timeline.eras[1:]), end]
    for era, last in zip(timeline.eras, ends, strict=True):
        corners.update(_turns(era))
        first = max(era.step, begin)
        inside = [step for step in steps if first <= step < last]
        for curve in _curves(era) if first < last else ():
            corners.update(_corners(curve, first, last))
            if _swings(curve, inside) > max(len(inside) // 8, 2):  # the cycles outrun the samples
                steps |= _spread(first, last, 10 * even * (last - first) // (end - begin))
    steps.update(corner + offset for corner in corners for offset in (-1, 0))
    # A warmup may be far shorter than the gap between even samples.
    for low, high in itertools.pairwise(sorted(corners) if len(corners) < 50 else ()):
        steps.update(low + (high - low) * index // 32 for index in range(32))
    return sorted(step for step in steps if begin <= step < max(end, begin + 1))


def sample(
    timeline: Timeline, names: Sequence[str], steps: Sequence[int]
) -> list[list[float | None]]:
    """For each parameter, its rate at each of the rising steps: None where frozen or absent."""
    series: list[list[float | None]] = [[] for _ in names]
    for era, inside in itertools.groupby(steps, timeline.era_at):
        factors = [group.base for group in era.groups]
        pending = list(reversed(era.adjustments))
        then = timeline.names_since(era)
        indices = [era.index_of.get(then.get(name, name)) for name in names]
        for step in inside:
            while pending and pending[-1].step <= step:
                adjustment = pending.pop()
                for index in era.selection(adjustment.match):
                    factors[index] *= adjustment.factor
            for rates, at in zip(series, indices, strict=True):
                if at is None or era.groups[at].frozen(step):
                    rates.append(None)
                else:
                    rates.append(era.unadjusted(era.groups[at].schedule, step) * factors[at])
    return series
