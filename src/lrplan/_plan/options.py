"""The small records inside a plan: trust, layer decay, plateau and on_load."""

import math
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from lrplan._errors import PlanError, quote
from lrplan._parameters.patterns import Patterns
from lrplan._record import Count, NonNegative, ParsedBy, Positive, Record, number


def _lower(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


ANY_CASE = BeforeValidator(_lower)


class Trust(Record):
    """Multiplies each tensor's rate by `coefficient |w| / (|g| + (weight_decay + offset) |w|)`.

    Args:
        coefficient: The factor on the ratio of the norms. Not under lamb.
        offset: What is added to the weight decay in the denominator. Not under lamb.
        min: The lowest trust ratio. Lower ones are raised to it.
        max: The highest trust ratio. Higher ones are cut to it.
        decay_in_gradient: Whether the denominator is `|g + weight_decay w| + offset |w|` instead.
            Not under lamb.
    """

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
    """Lowers the peak with each block, from the head towards the input.

    Args:
        factor: The ratio of each block's peak to that of the next, above 0 and at most 1. What
            follows the last block keeps the whole peak.
        layers: Patterns for the blocks, like `blocks.*`, or `*` for a flat Sequential. If left out,
            they are found from the structure of the names.
        before: Patterns for parameters that feed the blocks, and so get the lowest peak.
        after: Patterns for parameters that follow the blocks, and so keep the whole peak.
    """

    factor: Annotated[Positive, Field(le=1)]
    layers: Patterns | None = None
    before: Patterns | None = None
    after: Patterns | None = None

    def _spelled(self) -> Any:
        return self.factor if self.model_fields_set == {"factor"} else super()._spelled()


class Plateau(Record):
    """Cuts all rates when the metric given to `run.observe` stops improving.

    Args:
        factor: What each cut multiplies the rates by, between 0 and 1.
        patience: How many observations without improvement are borne. The next one brings a cut.
        mode: `min` if a lower metric is better, `max` if a higher one is.
        threshold: The gain that an improvement must exceed, as a share of the size of the best
            value.
        cooldown: How many observations after a cut do not count against `patience`.
        min_scale: The floor of all cuts together, as a share of the planned rate.
        against: What an observation must improve on: the `best` so far, or the `last` one, which
            is NewBob's rule.
    """

    factor: Annotated[Positive, Field(lt=1)] = 0.1
    patience: Count = 10
    mode: Annotated[Literal["min", "max"], ANY_CASE] = "min"
    threshold: NonNegative = 1e-4
    cooldown: Count = 0
    min_scale: Annotated[NonNegative, Field(le=1)] = 0.0
    against: Annotated[Literal["best", "last"], ANY_CASE] = "best"

    _advice = {
        "min_lr": "Write `min_scale`: the lowest share of the planned rate.",
        "monitor": "Name it in LogRates(monitor=...), or in Trainer's metric_for_best_model.",
    }


class Renames(tuple[tuple[str, str], ...]):
    """Pairs of an old name and a new one."""

    def _spelled(self) -> Any:
        return dict(self)


def _parse_renames(value: object) -> Renames:
    if not isinstance(value, dict):
        raise PlanError(f"{quote(value)} is not allowed", "Write it like {old_name: new_name}.")
    pairs = {old: str(new) if type(new) is int else new for old, new in value.items()}
    for name in (*pairs, *pairs.values()):
        if not isinstance(name, str) or (name and not all(name.split("."))):
            raise PlanError(
                f"{quote(name)} is not the beginning of a name",
                'Write whole segments, like "encoder.layers", or "" for the root of the model.',
            )
    return Renames(sorted(pairs.items()))


_RENAMES = {"type": "object", "additionalProperties": {"type": ["string", "integer"]}}


class OnLoad(Record):
    """For a model that was edited between the save and the load.

    Each entry acts once: not on a checkpoint that was saved under it.

    Args:
        rename: The leading segments of saved names, each with today's. The longest that fits wins.
        reset: Patterns, in today's names, for parameters that get fresh moments, whatever their
            saved shape.
    """

    rename: Annotated[Renames, ParsedBy(_parse_renames, _RENAMES, "dict")] = Renames()
    reset: Patterns | None = None


def _switch(record: type[Record], off: Literal[False] | None) -> Callable[[object], object]:
    """A parser for a key that takes options, or true for the defaults, or false."""

    def parse(value: object) -> Record | Literal[False] | None:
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


def _parse_layer_decay(value: object) -> LayerDecay:
    if isinstance(value, LayerDecay):
        return value
    return LayerDecay(**value) if isinstance(value, dict) else LayerDecay(factor=value)


def _either(simple: str, record: type[Record], parse: Callable[[object], object]) -> ParsedBy:
    short = {"type": {"bool": "boolean", "float": "number"}[simple]}
    return ParsedBy(parse, {"anyOf": [short, {"$use": record.__name__}]}, f"{simple} | dict")


TrustSpec = Annotated[Trust | Literal[False], _either("bool", Trust, _switch(Trust, False))]
PlateauSpec = Annotated[Plateau, _either("bool", Plateau, _switch(Plateau, None))]
LayerDecaySpec = Annotated[LayerDecay, _either("float", LayerDecay, _parse_layer_decay)]
