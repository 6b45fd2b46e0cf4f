"""An era as vectors with a row for each parameter, for a step that is traced."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from lrplan._run.era import Era
from lrplan._schedules.curves import Curve
from lrplan._schedules.function import evaluate
from lrplan._schedules.maths import Number, math_for


class Rows(NamedTuple):
    rates: Number  # before adjustments, and whether frozen or not
    decays: Number
    training: Number
    options: dict[str, Number]  # the scheduled ones


def rows_at(era: Era, names: Sequence[str], step: Number) -> Rows:
    _, xp = math_for(step)
    array = xp.library.asarray  # type: ignore[attr-defined]
    tracks = [era.group_of(name).track for name in names]

    def column(curves: list[Curve]) -> Number:
        distinct = list({id(curve): curve for curve in curves}.values())
        values = [evaluate(curve, step) for curve in distinct]
        if len(values) == 1:
            return values[0]
        slots = {id(curve): slot for slot, curve in enumerate(distinct)}
        return array(values).reshape(-1)[array([slots[id(curve)] for curve in curves])]

    rates = xp.float([track.settings.peak * track.fit for track in tracks])
    rates *= column(list(map(era.rate_curve, tracks)))
    begin, length = era.blend
    if length:
        blends = array([track.blend_from is not None for track in tracks]) & (step - begin < length)
        old = xp.float([track.blend_from or 0.0 for track in tracks])
        rates = xp.where(blends, old + (rates - old) * ((step - begin) / length), rates)
    decays = xp.float([track.settings.decay for track in tracks])
    decays *= column(list(map(era.decay_curve, tracks)))
    thaws = [track.settings.thaw for track in tracks]
    reached = step >= array([min(thaw or 0, xp.last_step) for thaw in thaws])
    options = {key: evaluate(curve, step) for key, curve in era.option_curves.items()}
    return Rows(rates, decays, reached & array([thaw is not None for thaw in thaws]), options)


def fingerprint(era: Era) -> int:
    """Equal for eras whose rows are equal, as a number that fits an int32."""
    described: dict[Any, str] = {}
    for track in {group.track for group in era.groups}:
        curves = (era.rate_curve(track), era.decay_curve(track))
        described[track] = repr((track.settings, track.fit, track.blend_from, curves))
    rows = [(name, described[era.group_of(name).track]) for name in sorted(era.index_of)]
    return digest((rows, era.option_curves, era.blend if era.blend[1] else None))


def digest(value: Any) -> int:
    return zlib.crc32(repr(value).encode()) % (2**31 - 1) + 1
