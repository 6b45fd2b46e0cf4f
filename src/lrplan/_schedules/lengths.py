"""Lengths in updates, percent, epochs, samples or tokens."""

import re
from dataclasses import dataclass
from fractions import Fraction
from typing import Annotated, Any

from lrplan._errors import PlanError, quote
from lrplan._record import ParsedBy, Record

UPDATES = "updates"
PERCENT = "%"
_UNITS = {"": UPDATES, "%": PERCENT, "step": UPDATES} | {
    word: f"{word}s" for word in ("update", "epoch", "sample", "token")
}
_SPELLING = re.compile(r"\+?((?:\d[\d_]*(?:\.\d*)?|\.\d+)(?:e[+-]?\d{1,2})?)\s*(%|[a-z]*)")
_FORMS = 'Write a whole number of updates, or "10%", "3 epochs", "1e6 samples" or "2e9 tokens".'


@dataclass(frozen=True)
class Span:
    """A length as it was written."""

    amount: Fraction
    unit: str = UPDATES

    def _spelled(self) -> int | str:
        amount = int(self.amount) if self.amount.denominator == 1 else float(self.amount)
        if self.unit == UPDATES:
            return int(amount)
        return f"{amount}%" if self.unit == PERCENT else f"{amount} {self.unit}"

    def __str__(self) -> str:
        return str(self._spelled())


def without_lengths(value: object) -> object:
    """Equal for parts of plans that differ in their lengths at most."""
    if isinstance(value, Record):
        return type(value), without_lengths(tuple(value.__dict__.values()))
    if isinstance(value, tuple):
        return tuple(map(without_lengths, value))
    return Span if isinstance(value, Span) else value


def parse_length(value: object) -> Span:
    if isinstance(value, Span):
        return value
    written = quote(value) if isinstance(value, int | float) else value
    text = written.strip().lower() if isinstance(written, str) else ""
    found = _SPELLING.fullmatch(text) if len(text) < 100 else None
    unit = found and _UNITS.get(found[2].removesuffix("s") or found[2])
    if not found or not unit:
        raise PlanError(f"{quote(value)} is not a length", _FORMS)
    amount = Fraction(found[1].replace("_", ""))
    if amount.denominator != 1:
        amount = Fraction(str(float(amount)))  # no finer than a file can write back
    if unit == UPDATES and amount.denominator != 1:
        share = f'For a share of the run write "{float(amount * 100):g}%". ' if amount < 1 else ""
        raise PlanError(f"{quote(value)} is not a whole number of updates", share + _FORMS)
    if amount > 10**18:
        raise PlanError(f"{quote(value)} is beyond the limit of 1e18", "Use a shorter length.")
    return Span(amount, unit)


def parse_period(value: object) -> Span:
    span = parse_length(value)
    if span.amount == 0:
        raise PlanError(f"{span} is too short", "Give at least one update.")
    return span


def parse_total(value: object) -> Span:
    span = parse_period(value)
    if span.unit == PERCENT:
        raise PlanError(
            f"{quote(str(span))} would be a share of itself",
            'Write a number of updates, or "3 epochs", "1e6 samples" or "2e9 tokens".',
        )
    return span


_SCHEMA = {"$use": "length"}
# Each holds a Span, until a phase is fitted into a run and gets whole updates in its place.
Length = Annotated[Any, ParsedBy(parse_length, _SCHEMA, "Length")]
Length.__doc__ = """A stretch of a run. In your own `Schedule`, annotate a field with it.

It is written as a whole number of updates, or as `"10%"` (of `total`), `"3 epochs"`,
`"1e6 samples"` or `"2e9 tokens"`. In `Schedule.value` it has become an int: the nearest whole
number of updates.
"""
Period = Annotated[Any, ParsedBy(parse_period, _SCHEMA, "Length")]
Total = Annotated[Any, ParsedBy(parse_total, _SCHEMA, "Length")]
