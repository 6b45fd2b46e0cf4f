"""Gradual unfreezing."""

from fractions import Fraction
from typing import Annotated

from lrplan._record import ParsedBy, Record
from lrplan._schedules.lengths import Length, Period, Span


class Thaw(Record):
    """Thaws one depth after another, from the head down. A rule's own freezing wins.

    Args:
        every: The length between thaws: depth k first moves at k times this.
        warmup: The length over which a layer's rate rises in a straight line once it has thawed.
    """

    every: Period
    warmup: Length = Span(Fraction(0))


def _parse(value: object) -> Thaw:
    if isinstance(value, Thaw):
        return value
    return Thaw(**value) if isinstance(value, dict) else Thaw(every=value)


_SCHEMA = {"anyOf": [{"$use": "length"}, {"$use": "Thaw"}]}
ThawSpec = Annotated[Thaw, ParsedBy(_parse, _SCHEMA, "int | str | dict")]
