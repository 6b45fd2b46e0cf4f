"""Fingerprints, by which compiled code tells plans apart. Saved Optax states hold them.

They are hashes of text, and that text must never change: a restored state would count as another
plan's, without a word. So it is spelled here, whatever the code calls these things.
"""

import zlib
from collections import namedtuple

from lrplan._rates.era import Era
from lrplan._rates.groups import GroupSchedule
from lrplan._record import spell

Settings = namedtuple(
    "Settings", "peak schedule decay decay_schedule thaw by_user trust name variant"
)
TrustRatio = namedtuple("TrustRatio", "coefficient offset min max decay_in_gradient")


def of_curves(era: Era) -> int:
    """Equal for eras that give equal rates before adjustments."""

    def text(schedule: GroupSchedule) -> str:
        trust = schedule.settings.trust
        settings = Settings(*schedule.settings[:9])._replace(trust=trust and TrustRatio(*trust))
        curves = (era.rate_curve(schedule), era.decay_curve(schedule))
        # As for keys, only where they are set.
        later: list[object] = [*filter(None, schedule.settings[9:])]
        if number := schedule.settings.optimizer:
            later += [spell(era.optimizers[number]), era.option_curves.get(number)]
        return repr((settings, schedule.continue_scale, schedule.blend_from, curves, *later))

    texts = {schedule: text(schedule) for schedule in {group.schedule for group in era.groups}}
    rows = [(name, texts[era.group_of(name).schedule]) for name in sorted(era.index_of)]
    return _digest((rows, era.option_curves.get(0, {}), era.blend if era.blend[1] else None))


def of_plan(first: Era) -> int:
    request = first.request
    # Keys after the first eight came later, and add to the text only where they are set.
    listed = enumerate(request.plan_keys().items())
    keys = {key: spell(value) for place, (key, value) in listed if value or place < 8}
    return _digest((of_curves(first), keys, spell(request.total), spell(request.units)))


def _digest(value: object) -> int:
    """A number above 0 that fits an int32."""
    return zlib.crc32(repr(value).encode()) % (2**31 - 1) + 1
