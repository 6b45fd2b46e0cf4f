"""The JSON Schema of plan files, for completion in editors."""

import inspect
import re
from typing import Any

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

from lrplan._plan.optimizers import OPTIMIZERS
from lrplan._plan.options import LayerDecay, OnLoad, Plateau, Trust
from lrplan._plan.plan import Plan
from lrplan._plan.rule import Rule
from lrplan._plan.thaw import Thaw
from lrplan._plan.tuned_at import TunedAt
from lrplan._record import Record
from lrplan._schedules.phase import PHASES

_NUMBER = r"^\s*\+?(\d[\d_]*\.?\d*|\.\d+)([eE][+-]?\d+)?\s*"
_ARGS = re.compile(r"^Args:\n((?: .*\n?)+)", re.MULTILINE)
_ARGUMENT = re.compile(r"^ {4}(\w+)(?: \(.*?\))?:(.*(?:\n {5}.*)*)", re.MULTILINE)


class _Generator(GenerateJsonSchema):
    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}

    def float_schema(self, schema: Any) -> Any:
        return _or_as_text(super().float_schema(schema))

    def tuple_schema(self, schema: Any) -> Any:
        listed = super().tuple_schema(schema)
        return {"anyOf": [listed, listed["items"]]}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _or_as_text(number: Any, unit: str = "") -> dict[str, Any]:
    # Editors that read YAML 1.1 take 1e-3 for text.
    return {"anyOf": [number, {"type": "string", "pattern": f"{_NUMBER}{unit}$"}]}


def _ref(name: str) -> dict[str, str]:
    return {"$ref": f"#/$defs/{name}"}


def _summary(record: type[Record]) -> str:
    return " ".join((record.__doc__ or "").split("\n\n")[0].split())


def schema() -> dict[str, Any]:
    """The JSON Schema of plan files, with which an editor completes, checks and explains keys.

    It includes the curves of your own that have been imported. Their descriptions come from the
    first paragraph and the `Args:` section of their docstrings.

    Returns:
        Plain data for `json.dump`, in the dialect of 2020-12.

    Examples:
        >>> schema()["required"]
        ['lr']
    """
    definitions: dict[str, Any] = {}

    def describe(record: type[Record]) -> dict[str, Any]:
        described: dict[str, Any] = _resolved(
            TypeAdapter(record).json_schema(schema_generator=_Generator)
        )
        definitions.update(described.pop("$defs", {}))
        described["description"] = _summary(record)
        keys = described.get("properties", {})
        for base in record.__mro__:  # the nearest class that documents a key wins
            section = "".join(_ARGS.findall(inspect.cleandoc(base.__doc__ or "")))
            for key, text in _ARGUMENT.findall(section):
                keys.get(key, {}).setdefault("description", " ".join(text.split()))
        if pieces := keys.pop("sub_policies", None):
            any_value = {"description": pieces.get("description", "")}
            described["patternProperties"] = {r"^sub_policy_\d+_": any_value}
        return described

    def named(records: dict[str, Any], *shorthand: Any) -> list[dict[str, Any]]:
        options = {
            n: {"description": _summary(r), "anyOf": [describe(r), {"type": "null"}, *shorthand]}
            for n, r in records.items()
        }
        return [
            *({"const": name, "description": _summary(each)} for name, each in records.items()),
            {
                "type": "object",
                "properties": options,
                "additionalProperties": False,
                "maxProperties": 1,
            },
        ]

    plan = describe(Plan)
    for record in (Rule, Thaw, Trust, LayerDecay, Plateau, OnLoad, TunedAt):
        definitions[record.__name__] = describe(record)
    unit = "(%|(update|step|epoch|sample|token)s?)?"
    phases = {"type": "array", "items": _ref("phase"), "minItems": 1}
    number = _or_as_text({"type": "number", "minimum": 0})
    shared = {
        "length": _or_as_text({"type": "integer", "minimum": 0}, unit),
        "phase": {"anyOf": named(PHASES, _ref("length"))},
        "schedule": {"anyOf": [_ref("phase"), phases]},
        "amount": {"anyOf": [number, _ref("schedule")]},
        "optimizer": {"anyOf": named(OPTIMIZERS)},
    }
    definitions.pop("_Piece", None)
    dialect = "https://json-schema.org/draft/2020-12/schema"
    return {"$schema": dialect, **plan, "$defs": definitions | shared}


def _resolved(part: Any) -> Any:
    """Fields name the shared definitions under "$use", as pydantic allows no "$ref" of ours."""
    if isinstance(part, list):
        return [_resolved(item) for item in part]
    if not isinstance(part, dict):
        return part
    if "$use" in part:
        return _ref(part["$use"])
    return {key: _resolved(value) for key, value in part.items()}
