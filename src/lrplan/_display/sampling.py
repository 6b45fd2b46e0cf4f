"""A run's rates at enough steps to draw them: evenly spread, and on both sides of each corner."""

import itertools
from collections.abc import Iterator, Sequence

from lrplan._history.timeline import Timeline
from lrplan._rates.era import Era

_MOST_CORNERS = 2_000  # of one curve; more would be finer than a picture


def _corners(era: Era, begin: int, end: int) -> Iterator[int]:
    yield from (era.step, sum(era.blend))
    yield from (turn for group in era.groups for turn in group.turns or (0,))
    yield from (adjustment.step for adjustment in era.adjustments)
    for curve in {
        id(c): c for c in (era.rate_curve(group.schedule) for group in era.groups)
    }.values():
        inside = itertools.takewhile(end.__ge__, curve.corners())
        yield from filter(begin.__le__, itertools.islice(inside, _MOST_CORNERS))


def last_step(timeline: Timeline) -> int:
    """Where a picture ends: at total or, if there is none, after the first corners."""
    if timeline.era.total:
        return max(timeline.era.total, timeline.step)
    corners = sorted(set(_corners(timeline.era, 0, 2**40)))
    reach = corners[-1] if len(corners) < 50 else corners[5]
    return max(2 * reach, timeline.step * 5 // 4, 1000 if reach == 0 else 10)


def steps_to_draw(timeline: Timeline, even: int) -> list[int]:
    begin, end = timeline.known_from, last_step(timeline)
    corners = {
        begin,
        end,
        *(corner for era in timeline.eras for corner in _corners(era, begin, end)),
    }
    steps = {corner + offset for corner in corners for offset in (-1, 0)}
    steps.update(begin + (end - begin) * index // even for index in range(even))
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
