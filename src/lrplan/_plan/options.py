"""The small records inside a plan: trust, layer decay and plateau."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from lrplan._errors import PlanError, quote
from lrplan._parameters.patterns import Patterns
from lrplan._record import Count, NonNegative, ParsedBy, Positive, Record, number


def _lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


ANY_CASE = BeforeValidator(_lower)


class Trust(Record):
    coefficient: Positive = 0.001
    offset: NonNegative = 0.0
    min: NonNegative = 0.0
    max: Annotated[float, Field(gt=0), BeforeValidator(number)] = math.inf
    decay_in_gradient: bool = False

    def _check(self) -> None:
        if self.min > self.max:
            raise PlanError(f"{self.min} is above max, {self.max}", "Lower it.", ("min",))

    def __eq__(self, other: object) -> bool:
        # A rule's options are merged over the plan's, so a default that is written out counts.
        return isinstance(other, Trust) and self._written() == other._written()

    __hash__ = Record.__hash__


class LayerDecay(Record):
    factor: Annotated[Positive, Field(le=1)]
    layers: Patterns | None = None
    before: Patterns | None = None
    after: Patterns | None = None

    def _spelled(self) -> Any:
        return self.factor if self.model_fields_set == {"factor"} else super()._spelled()


class Plateau(Record):
    factor: Annotated[Positive, Field(lt=1)] = 0.1
    patience: Count = 10
    mode: Annotated[Literal["min", "max"], ANY_CASE] = "min"
    threshold: NonNegative = 1e-4
    cooldown: Count = 0
    min_scale: Annotated[NonNegative, Field(le=1)] = 0.0

    _advice = {"min_lr": "Write `min_scale`: the lowest share of the planned rate."}


def _switch(record: type[Record], off: Literal[False] | None) -> Callable[[Any], Any]:
    """A parser for a key that takes options, or true for the defaults, or false."""

    def parse(value: Any) -> Any:
        if isinstance(value, record):
            return value
        if isinstance(value, dict):
            return record(**value)
        if str(value).lower() in ("true", "yes", "on"):
            return record()
        if str(value).lower() in ("false", "no", "off"):
            return off
        example = next(iter(record.model_fields))
        raise PlanError(
            f"{quote(value)} is not allowed", f"Write true, false or {{{example}: ...}}."
        )

    return parse


def _parse_layer_decay(value: Any) -> LayerDecay:
    if isinstance(value, LayerDecay):
        return value
    return LayerDecay(**value) if isinstance(value, dict) else LayerDecay(factor=value)


def _either(simple: str, record: type[Record]) -> dict[str, Any]:
    return {"anyOf": [{"type": simple}, {"$use": record.__name__}]}


TrustSpec = Annotated[
    Trust | Literal[False], ParsedBy(_switch(Trust, False), _either("boolean", Trust))
]
PlateauSpec = Annotated[Plateau, ParsedBy(_switch(Plateau, None), _either("boolean", Plateau))]
LayerDecaySpec = Annotated[LayerDecay, ParsedBy(_parse_layer_decay, _either("number", LayerDecay))]
