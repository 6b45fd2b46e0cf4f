"""Changes that should move no rate: telling them, and bridging what rounding leaves."""

from collections.abc import Iterator
from dataclasses import replace

from lrplan._history.handover import batch_gain, former_names
from lrplan._rates.era import Era
from lrplan._rates.groups import Group
from lrplan._schedules.curves import Combined, Curve, Pieces
from lrplan._schedules.function import checked_value

BRIDGE = 100  # updates


def _pairs(old: Era, new: Era) -> Iterator[tuple[Group, int]]:
    """Each old group with the index of a new one that has some of its parameters."""
    former = former_names(old, new).items()
    for before, after in dict.fromkeys((old.index_of[w], new.index_of[n]) for n, w in former):
        yield old.groups[before], after


def same_curves(old: Era, new: Era) -> bool:
    """Whether the two freeze alike and have the same curves, from the new one's beginning on."""

    def ahead(curve: Curve) -> object:
        if not isinstance(curve, Pieces):
            return curve
        return [(max(begin, new.step), c) for begin, end, c in curve.spans() if end > new.step]

    def course(era: Era, group: Group) -> object:
        curves = (era.rate_curve(group.schedule), era.decay_curve(group.schedule))
        options = era.option_curves.get(group.optimizer_number, {}).values()
        turns = [turn for turn in group.turns if turn > new.step]
        return group.frozen(new.step), turns, list(map(ahead, (*curves, *options)))

    return all(
        course(old, was) == course(new, new.groups[index]) for was, index in _pairs(old, new)
    )


def bridge(old: Era, new: Era) -> None:
    """Blend into the new era those curves that a new size of a unit would make jump.

    That happens where lengths in different units meet, or where many periods were each rounded.
    """
    step = new.step
    training = [(was, index) for was, index in _pairs(old, new) if not was.frozen(step)]
    jumps = [
        (was, index)
        for was, index in training
        if max(was.schedule.start, was.settings.thaw or 0) < step
        and _jumps(old.rate_curve(was.schedule), new.rate_curve(new.groups[index].schedule), step)
    ]
    if not jumps:
        return
    blended = training if step < sum(old.blend) else jumps
    rates = {
        index: old.unadjusted(was.schedule, step) * batch_gain(old, new, was.names[0])
        for was, index in blended
    }
    new.blend = (step, max(min(BRIDGE, (new.total or step + BRIDGE) - step), 1))
    new.groups = [
        replace(group, schedule=group.schedule._replace(blend_from=rates.get(index)))
        for index, group in enumerate(new.groups)
    ]


def _jumps(before: Curve, after: Curve, step: int) -> bool:
    """Whether they differ by more than one update, of either size, accounts for."""
    near = [[checked_value(c, step + offset) for offset in (-1, 0, 1)] for c in (before, after)]
    if any(
        min(values) * (1 - 1e-9) <= other[1] <= max(values) * (1 + 1e-9)
        for values, other in (near, near[::-1])
    ):
        return False
    # One factor may rise while another falls, and hide how far one update goes.
    old, new = _parts(before, step), _parts(after, step)
    return not 1 < len(old) == len(new) or any(map(_jumps, old, new, [step] * len(old)))


def _parts(curve: Curve, step: int) -> tuple[Curve, ...]:
    if isinstance(curve, Pieces):
        return _parts(next(piece for _, end, piece in curve.spans() if step < end), step)
    return curve.curves if isinstance(curve, Combined) else (curve,)
