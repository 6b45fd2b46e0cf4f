"""Immutable, validated records: what plans, rules and schedules are made of."""

import json
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from inspect import Parameter, Signature, formatannotation
from types import UnionType
from typing import Annotated, Any, ClassVar, Union, get_args, get_origin

from annotated_types import Ge, Gt, Le
from pydantic import (
    AllowInfNan,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    PlainValidator,
    ValidationError,
    WithJsonSchema,
)
from pydantic._internal._model_construction import ModelMetaclass

from lrplan._errors import PlanError, nearest, quote

MAX_DEPTH = 32
MAX_NODES = 100_000


def check_size(depth: int, nodes: int) -> None:
    if depth > MAX_DEPTH:
        raise PlanError(f"is nested deeper than the limit of {MAX_DEPTH} levels", "Flatten it.")
    if nodes > MAX_NODES:
        raise PlanError(
            f"holds more than the limit of {MAX_NODES:,} values, with aliases expanded",
            "Select parameters with patterns rather than one by one.",
        )


def plain(data: Any) -> Any:
    """Config objects and arrays as dicts, lists and numbers, within the size limits."""
    nodes = 0

    def convert(value: Any, depth: int) -> Any:
        nonlocal nodes
        nodes += 1
        check_size(depth, nodes)
        if hasattr(value, "tolist"):
            value = value.tolist()
        if isinstance(value, Mapping):
            return {str(key): convert(value[key], depth + 1) for key in value}
        if isinstance(value, Sequence) and not isinstance(value, str | bytes):
            return [convert(item, depth + 1) for item in value]
        return value

    return convert(data, 0)


def number(value: Any) -> float:
    """A number, quoted or not. Python would let `true` pass as 1."""
    try:
        if not isinstance(value, bool) and not math.isnan(result := float(value)):
            return result
    except (TypeError, ValueError, OverflowError):
        pass
    raise PlanError(f"{quote(value)} is not a number", "Write it like 0.001 or 1e-3.")


def _whole(value: Any) -> int:
    if type(value) is int:
        return value
    if not number(value).is_integer():
        raise PlanError(f"{quote(value)} is not a whole number", "Write it like 1000 or 1e3.")
    return int(number(value))


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


# Without `Field`: pydantic 2.10 leaks a field's default through it to others of the same alias.
Real = Annotated[float, AllowInfNan(False), BeforeValidator(number)]
NonNegative = Annotated[float, Ge(0), AllowInfNan(False), BeforeValidator(number)]
Positive = Annotated[float, Gt(0), AllowInfNan(False), BeforeValidator(number)]
Whole = Annotated[int, Ge(-(10**18)), Le(10**18), BeforeValidator(_whole)]
Count = Annotated[int, Ge(0), Le(10**18), BeforeValidator(_whole)]
PositiveCount = Annotated[int, Ge(1), Le(10**18), BeforeValidator(_whole)]
ONE_OR_MORE = BeforeValidator(_as_list)


class ParsedBy:
    """Marks a field that one function reads. What that accepts is `schema`, or in Python `hint`."""

    def __init__(self, parse: Callable[[Any], Any], schema: dict[str, Any], hint: str = "") -> None:
        self._parts, self.hint = (PlainValidator(parse), WithJsonSchema(schema)), hint

    __is_annotated_types_grouped_metadata__ = True

    def __iter__(self) -> Any:
        return iter(self._parts)


class Immutable(PlanError, AttributeError):
    """What Python's own frozen objects raise, too."""


def _hint(annotation: Any) -> str:
    """What a caller may give for a field of this type."""
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        hint = "".join(part.hint for part in parts if isinstance(part, ParsedBy)) or _hint(parts[0])
        return f"{_hint(get_args(parts[0])[0])} | {hint}" if ONE_OR_MORE in parts else hint
    if origin in (Union, UnionType):
        return " | ".join(map(_hint, parts)).replace("NoneType", "None")
    if isinstance(origin, type):
        name, parts = ("list", parts[:1]) if parts[1:] == (...,) else (origin.__name__, parts)
        return f"{name}[{', '.join(map(_hint, parts))}]"
    return formatannotation(annotation, getattr(annotation, "__module__", None))


class _OwnHelp(ModelMetaclass):
    """Shows `help` and `inspect` a record's own arguments and members, in place of pydantic's."""

    def _signature(cls: Any) -> Signature:
        parameters, positional = [], getattr(cls, "_positional", ())
        for key in dict.fromkeys([*positional, *cls.model_fields]):
            field, keyword = cls.model_fields[key], key not in positional
            kind = Parameter.KEYWORD_ONLY if keyword else Parameter.POSITIONAL_OR_KEYWORD
            given = spell(field.default_factory() if field.default_factory else field.default)
            default = Parameter.empty if field.is_required() else given
            hint = _hint(field.rebuild_annotation())
            parameters.append(Parameter(key, kind, default=default, annotation=hint))
        # Unlike in a `def`, a required argument may follow an optional `length`.
        return Signature(parameters, __validate_parameters__=False)

    __signature__ = property(_signature, lambda cls, pydantics_own: None)

    def __dir__(cls) -> list[str]:
        return [name for name in {*super().__dir__()} - {*dir(BaseModel)} if name[0] != "_"]


class Record(BaseModel, metaclass=_OwnHelp):
    """Compares by value, remembers which keys were written, and raises only `PlanError`."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    # Advice for keys that people expect and that do not exist.
    _advice: ClassVar[Mapping[str, str]] = {}

    def __init__(self, /, **keys: Any) -> None:
        fields = type(self).model_fields
        written = {k: v for k, v in plain(keys).items() if v is not None or k not in fields}
        try:
            super().__init__(**written)
        except ValidationError as error:
            raise self._explain(error) from None
        self._check()

    def _check(self) -> None:
        """Refuse values that are each valid but do not go together."""

    def _written(self) -> dict[str, Any]:
        return {key: value for key, value in self.__dict__.items() if key in self.model_fields_set}

    def _spelled(self) -> Any:
        return {key: spell(value) for key, value in self._written().items()}

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_"):
            fix = "Make a changed copy with `plan.replace(...)`, and pass it to `run.change`."
            raise Immutable(f"`{name}` cannot be set, as plans are immutable", fix)
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A pickle lacks the fields that came after it.
        defaults = {key: field.default for key, field in type(self).model_fields.items()}
        super().__setstate__({**state, "__dict__": defaults | state["__dict__"]})

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self.__dict__ == other.__dict__

    def __hash__(self) -> int:
        return hash((type(self), *self.__dict__.values()))

    def __repr__(self) -> str:
        keys = ", ".join(f"{key}={spell(value)!r}" for key, value in self._written().items())
        return f"{type(self).__name__}({keys})"

    __str__ = __repr__

    @classmethod
    def _explain(cls, failure: ValidationError) -> PlanError:
        # A misspelt key also makes the right one missing; the misspelling is the cause.
        detail = min(failure.errors(), key=lambda error: error["type"] != "extra_forbidden")
        path, value = detail["loc"], detail["input"]
        cause = detail.get("ctx", {}).get("error")
        if isinstance(cause, PlanError):
            return PlanError(cause._reason, cause._fix, path + cause._path)
        if detail["type"] == "extra_forbidden":
            key = str(path[-1])
            advice = (
                f"{cls._advice[key]} " if key in cls._advice else nearest(key, cls.model_fields)
            )
            keys = ", ".join(cls.model_fields)
            return PlanError("unknown key", f"{advice}The keys here are: {keys}.", path)
        if detail["type"] == "missing":
            return PlanError("is missing or empty", f"Give `{path[-1]}` a value.", path)
        wanted = {
            "model_type": "It should be keys and values, like {key: value}",
            "tuple_type": "It should be a list",
            "too_short": "It should have at least one item",
        }.get(detail["type"], detail["msg"].replace("Input", "It"))
        return PlanError(f"{quote(value)} is not allowed", f"{wanted}.", path)


class PlainPickle(Record):
    """Its pickles hold what a file would, and name the classes of the user's curves."""

    def __getstate__(self) -> dict[str, Any]:
        classes = [type(part) for part in parts(self) if isinstance(part, Record)]
        own = [each for each in classes if not each.__module__.startswith("lrplan.")]
        return {"keys": self._spelled(), "classes": own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # The first release's pickles hold pydantic's state.
        if "keys" not in state:
            return super().__setstate__(state)
        return Record.__init__(self, **state["keys"])


def allow_weights_only(*classes: type) -> None:
    """Let `torch.load(weights_only=True)` build these, if torch is in use."""
    if serialization := sys.modules.get("torch.serialization"):
        serialization.add_safe_globals(list(classes))


def parts(value: object) -> Iterator[object]:
    """A value, and all that is written within it."""
    yield value
    if isinstance(value, Record | tuple):
        for part in value._written().values() if isinstance(value, Record) else value:
            yield from parts(part)


def spell(value: Any) -> Any:
    """A value as a plan file writes it."""
    if hasattr(value, "_spelled"):
        return value._spelled()
    if isinstance(value, tuple | list):
        return [spell(item) for item in value]
    # JSON has no infinity, and a quoted number reads back as the number.
    return "inf" if value == math.inf else value


def flow(value: Any) -> str:
    """A value on one line, as YAML would take it."""
    value = spell(value)
    if isinstance(value, dict):
        return f"{{{', '.join(f'{key}: {flow(item)}' for key, item in value.items())}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(flow, value))}]"
    if isinstance(value, float):
        return f"{value:.12g}"
    if isinstance(value, str) and value.isprintable():
        return value
    return "none" if value is None else json.dumps(value)
