"""Rules: which parameters, and what they get."""

import re
from typing import Annotated, Any

from pydantic import Field

from lrplan._errors import PlanError, nearest, quote
from lrplan._parameters.param import KINDS
from lrplan._parameters.patterns import Patterns
from lrplan._parameters.roles import ROLES
from lrplan._plan.optimizers import OptimizerSpec
from lrplan._plan.options import TrustSpec
from lrplan._record import ONE_OR_MORE, NonNegative, ParsedBy, PlainPickle
from lrplan._schedules.layout import check_shape
from lrplan._schedules.lengths import Length
from lrplan._schedules.phase import Amount, PhaseList

SELECTORS = ("match", "regex", "kind", "depth", "role", "exclude")
# Each setting is settled by the first rule that sets one of its keys.
SETTINGS = {
    "lr": ("lr", "lr_mult"),
    "weight_decay": ("weight_decay", "wd_mult"),
    "schedule": ("schedule",),
    "frozen": ("frozen", "frozen_until"),
    "frozen_after": ("frozen_after",),
    "trust": ("trust",),
    "optimizer": ("optimizer",),
}
AN_OPTION = "That is an option of the optimizer, as in `optimizer: {sgd: {momentum: 0.9}}`."

_DEPTH = r"[0-9]{1,9}(\.\.[0-9]{0,9})?|\.\.[0-9]{1,9}"


def _one_of(choices: tuple[str, ...], what: str) -> ParsedBy:
    def parse(value: object) -> str:
        if (choice := str(value).strip().lower()) not in choices:
            fix = f"{nearest(choice, choices)}The {what}s are: {', '.join(choices)}."
            raise PlanError(f"{quote(value)} is no {what}", fix)
        return choice

    return ParsedBy(parse, {"enum": list(choices)})


def _parse_depth(value: object) -> int | str:
    """A depth as a number, or a range as text without spaces."""
    text = "" if isinstance(value, bool) else str(value).replace(" ", "")
    if not re.fullmatch(_DEPTH, text):
        fix = 'Write a depth like 2, or a range like "0..2" or "3..". The head has depth 0.'
        raise PlanError(f"{quote(value)} is no depth", fix)
    if not (depths := depths_in(text)):
        raise PlanError(
            f"{quote(value)} counts backwards", f'Write "{depths.stop - 1}..{depths.start}".'
        )
    return text if ".." in text else int(text)


def depths_in(spelled: int | str) -> range:
    low, dots, high = str(spelled).partition("..")
    return range(int(low or 0), int(high or (10**9 if dots else low)) + 1)


def _parse_regex(value: object) -> str:
    if not isinstance(value, str) or not value:
        raise PlanError(f"{quote(value)} is not a regular expression", "Write one, in quotes.")
    try:
        re.compile(value)
    except (re.error, RecursionError, OverflowError) as error:
        fix = "Mend it, or use `match` for a pattern like *.bias."
        raise PlanError(f"{quote(value)} is not a regular expression: {error}", fix) from None
    return value


_Kind = Annotated[str, _one_of(KINDS, "kind")]
_Role = Annotated[str, _one_of(ROLES, "role")]
_Depth = Annotated[
    int | str, ParsedBy(_parse_depth, {"type": ["integer", "string"], "pattern": f"^({_DEPTH})$"})
]


class Rule(PlainPickle):
    """Selectors, all of which must hold, and the settings of the parameters that they select.

    With no selector a rule selects everything. Each setting is settled on its own, by the first
    rule that has it, so rules for different settings combine and two `lr_mult`s never multiply.
    `lr` and `lr_mult` count as one setting, as do `weight_decay` and `wd_mult`, and `frozen` and
    `frozen_until`.

    Args:
        name: The label of the rule's groups. Differently named rules never share a group.
        match: Selects by a pattern, or by any of a list. A pattern matches whole dot-separated
            segments anywhere in a name: `layer.1`, `^conv1`, `*_proj`, `encoder.**.bias`,
            `{q,k,v}_proj`, `layer.{0..5}`.
        regex: Selects the names in which `re.search` finds this regular expression.
        kind: Selects one kind, or any of a list: `norm` (all of a normalisation layer), `bias`
            (other biases), `embedding` (tables, position and class tokens), `matrix` (the rest with
            two or more dimensions) and `vector` (the rest).
        depth: Selects by layer decay's numbering, with or without `layer_decay`: 2, "0..2" or
            "3..", or any of a list. The head has depth 0, and the last block depth 1.
        role: Selects embeddings and matrices by one role, or any of a list: `input` (embeddings,
            and what feeds the blocks), `output` (the last layer of each head) and `hidden` (the
            rest). A table that is tied to the head is `input`.
        exclude: Patterns that a name must not match.
        optional: Whether the rule, and each of its patterns, may match nothing. Otherwise that is a
            mistake.
        lr: The peak rate, in place of the plan's. Layer decay still multiplies it.
        lr_mult: A factor on the plan's `lr`. Layer decay still multiplies the result.
        weight_decay: The weight decay, in place of the plan's: a number, or a schedule of absolute
            values.
        wd_mult: A factor on the plan's `weight_decay`. 0 turns decay off.
        schedule: Phases in place of the plan's. They begin when the parameter thaws, and their
            percentages are of the rest of the run.
        frozen: Whether the parameters stay bit-identical, with no decay and no optimizer state
            advancing. False exempts them from a later rule that freezes.
        frozen_until: The first update that moves the parameters, as a length from update 0.
        frozen_after: The first update that no longer moves them, as a length from update 0. It
            combines with `frozen_until`.
        trust: Trust options, merged over the plan's. True turns trust ratios on for these
            parameters, and false exempts them.
        optimizer: Their optimizer: a name, or a name with options. If it is the plan's, these
            options are merged over the plan's.

    Raises:
        PlanError: If a key is unknown, a value is invalid, both keys of one setting are given, or
            the rule has neither a setting nor a name.

    Examples:
        >>> Rule(match="backbone", lr_mult=0.1)
        Rule(match='backbone', lr_mult=0.1)
    """

    name: Annotated[str, Field(min_length=1, coerce_numbers_to_str=True)] | None = None
    match: Patterns | None = None
    regex: Annotated[str, ParsedBy(_parse_regex, {"type": "string"})] | None = None
    kind: Annotated[tuple[_Kind, ...], Field(min_length=1), ONE_OR_MORE] | None = None
    depth: Annotated[tuple[_Depth, ...], Field(min_length=1), ONE_OR_MORE] | None = None
    role: Annotated[tuple[_Role, ...], Field(min_length=1), ONE_OR_MORE] | None = None
    exclude: Patterns | None = None
    optional: bool = False
    lr: NonNegative | None = None
    lr_mult: NonNegative | None = None
    weight_decay: Amount | None = None
    wd_mult: NonNegative | None = None
    schedule: PhaseList | None = None
    frozen: bool | None = None
    frozen_until: Length | None = None
    frozen_after: Length | None = None
    trust: TrustSpec | None = None
    optimizer: OptimizerSpec | None = None

    _advice = {
        "decay_mult": "Write `wd_mult`.",
        **dict.fromkeys(
            ("freeze_stats", "thaw", "layer_decay", "tuned_at"), "That is a key of the plan itself."
        ),
        "params": "Select parameters by name, with `match`.",
        "pattern": "Write `match`.",
        **dict.fromkeys(("momentum", "betas", "beta1", "beta2", "eps", "nesterov"), AN_OPTION),
    }

    def __init__(self, /, **keys: Any) -> None:  # or a type checker may refuse lr="1e-3"
        super().__init__(**keys)

    def _check(self) -> None:
        for keys in SETTINGS.values():
            if len(self.model_fields_set.intersection(keys)) > 1:
                raise PlanError(f"has both {' and '.join(keys)}", "Keep one of them.")
        if not self._settings() and not self.name:
            settings = ", ".join(key for keys in SETTINGS.values() for key in keys)
            raise PlanError("sets nothing", f"Give it one of: {settings}. Is a dash too many?")
        for key in ("schedule", "weight_decay"):
            check_shape(key, getattr(self, key))

    def _settings(self) -> dict[str, tuple[str, Any]]:
        """For each setting that it has, the key and the value."""
        return {
            setting: (key, getattr(self, key))
            for setting, keys in SETTINGS.items()
            for key in keys
            if key in self.model_fields_set
        }

    def _spelled(self) -> dict[str, Any]:
        spelled = super()._spelled()
        for key in SELECTORS:
            if isinstance(spelled.get(key), list) and len(spelled[key]) == 1:
                [spelled[key]] = spelled[key]
        return dict(spelled)

    @property
    def _merged(self) -> object:
        """What goes over the plan's options. There a default that is written out counts."""
        return self.trust, self.optimizer and self.optimizer.model_fields_set

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Rule) and super().__eq__(other) and self._merged == other._merged

    __hash__ = PlainPickle.__hash__

    def __repr__(self) -> str:
        return f"Rule({', '.join(f'{key}={value!r}' for key, value in self._spelled().items())})"
