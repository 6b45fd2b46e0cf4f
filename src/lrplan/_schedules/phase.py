"""The base class of all phases, and their spelling in plan files."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

from pydantic import ConfigDict

from lrplan._errors import PlanError, in_any_run, nearest, quote, within
from lrplan._record import NonNegative, ParsedBy, Record, allow_weights_only, number, spell
from lrplan._schedules.clock import Frame
from lrplan._schedules.curves import Curve
from lrplan._schedules.lengths import UPDATES, Length, Span
from lrplan._schedules.maths import SCALAR, Math, Number

PHASES: dict[str, type[Phase]] = {}
_OUR_PREFIXES = ("caffe", "caffe2", "lrplan", "mxnet", "paddle")
_KNOWN_AS = {
    "constant": "hold",
    "step": "exponential, with staircase: true",
    "multistep": "piecewise",
    "poly": "polynomial",
    "inverse_sqrt": "rsqrt",
}


def is_ours(phase: type[Phase]) -> bool:
    return phase.__module__.split(".")[0] == "lrplan"


class Phase(Record):
    """One entry in a list of phases."""

    length: Length = None

    _name: ClassVar[str]
    _positional: ClassVar[tuple[str, ...]] = ("length",)
    _endless: ClassVar[bool] = True  # whether it can go on for ever, when last and of no length

    def __init_subclass__(cls, called: str | None = None, **options: Any) -> None:
        super().__init_subclass__(**options)
        name = called  # as a keyword, `name` is taken by the metaclass before Python 3.11
        if not is_ours(cls):
            name = name or f"{cls.__module__}.{cls.__name__}"
            if "." not in name or name.split(".")[0].lower() in _OUR_PREFIXES:
                raise PlanError(
                    f"{quote(name)} could clash with a built-in schedule",
                    f'Give it a dotted name, like called="mylab.{cls.__name__.lower()}".',
                )
            allow_weights_only(cls)
        if name:
            cls._name = name
            PHASES[name] = cls

    def __init__(self, /, *values: Any, **keys: Any) -> None:
        positional = dict(zip(self._positional, values, strict=False))
        with within(self._name):
            if len(values) > len(positional) or positional.keys() & keys.keys():
                order = ", ".join(self._positional)
                raise PlanError("has too many arguments", f"By position it takes: {order}.")
            super().__init__(**positional, **keys)

    def _spelled(self) -> Any:
        arguments = super()._spelled()
        if not arguments:
            return self._name
        return {self._name: arguments["length"] if list(arguments) == ["length"] else arguments}

    def __repr__(self) -> str:
        return self._name + super().__repr__().removeprefix(type(self).__name__)

    def _absolute_rate(self) -> float | None:
        """For another system's schedule, the rate that it is built on."""
        return None

    def _own_length(self, frame: Frame) -> Span | None:
        return self.length  # type: ignore[no-any-return]

    def _fit(self, frame: Frame, begin: int, end: int | None, level: float | None) -> Curve:
        """The curve from `begin` to `end`, after a phase that ended at `level`."""
        raise NotImplementedError


class Formula(Phase):
    """A phase that is one formula of the updates since it began."""

    def value(self, u: Number, xp: Math) -> Number:
        """The value of the curve, `u` updates into the phase.

        Here `self.start` is where the phase begins, and every `Length` is in whole updates.
        `self.length` is None if the phase comes last and was given none.

        Args:
            u: The updates since the phase began, from 0: an int, a NumPy array or a JAX tracer.
            xp: Functions that serve all three, as operators do: `where`, `minimum`, `maximum`,
                `float`, `floor`, `sin`, `cos`, `exp`, `expm1`, `log`, `log1p`, `sqrt`, and
                `geometric(base, exponent)` for a power that stays precise in float32.

        Returns:
            A finite value of 0 or more, for each element of `u`.

        Raises:
            PlanError: If the class gives no formula of its own.
        """
        raise PlanError(
            f"{self._name} has no formula", "Give the class a method value(self, u, xp)."
        )

    def _levels(self, frame: Frame, level: float | None) -> dict[str, float]:
        """The fields that depend on where the phase before ended."""
        raise NotImplementedError

    def _stair_width(self) -> int | None:
        return None

    def _fit(self, frame: Frame, begin: int, end: int | None, level: float | None) -> Curve:
        return self._placed(frame, begin, end, level)

    def _placed(self, frame: Frame, begin: int, end: int | None, level: float | None) -> Placed:
        periods = {k: v for k, v in self.__dict__.items() if k != "length" and isinstance(v, Span)}
        fields: dict[str, Any] = self._levels(frame, level)
        for key, span in periods.items():
            with within(key):
                fields[key] = frame.period(span)
        pace = next(iter(periods.values()), self.length or frame.whole)
        unit = frame.concrete(pace).unit if pace else UPDATES
        origin = frame.clock.as_if_steady(unit, begin)
        if end is not None:
            fields["length"] = max(frame.clock.as_if_steady(unit, end) - origin, 1)
        return Placed(self.model_copy(update=fields), origin, end)


class Schedule(Formula):
    """The base class of a curve of your own: declare its fields, and write `value`.

    Once imported, it works in plan files under its dotted name, which is `called=` or else
    `module.Class`. It must also be imported to load a checkpoint that used it. Its fields are
    passed by keyword, and an `Args:` section in its docstring describes them in the JSON Schema.

    Args:
        length: How long it lasts: updates, or like `10%` or `3 epochs`. If left out, it takes what
            is left of `total`, or as the last phase goes on for ever.
        start: The value at which it begins. If left out, where the phase before ended. With none
            before, it is 1, or must be given where values are absolute, as under `lr`.

    Raises:
        PlanError: If an argument is missing, unknown or invalid. Also when a subclass is defined,
            if its name has no dot or begins with caffe, caffe2, lrplan, mxnet or paddle.

    Examples:
        >>> class Sawtooth(Schedule, called="example.sawtooth"):
        ...     period: Length
        ...     def value(self, u, xp):
        ...         return self.start * (1 - (u % self.period) / self.period)
        >>> rate = schedule({"example.sawtooth": {"period": "4%"}}, total=100)
        >>> [rate(s) for s in range(5)]
        [1.0, 0.75, 0.5, 0.25, 1.0]
    """

    model_config = ConfigDict(validate_default=True)

    length: Length | None = None
    start: NonNegative | None = None

    def _levels(self, frame: Frame, level: float | None) -> dict[str, float]:
        if self.start is not None:
            return {}
        if level is None and frame.absolute:
            raise missing_level("start")
        return {"start": 1.0 if level is None else level}


def missing_level(key: str) -> PlanError:
    return in_any_run(
        "is missing",
        f"Values here are absolute, so none defaults to 1: give `{key}`. For a curve that "
        "multiplies the rate, write a number as `lr` and the curve as `schedule`.",
        (key,),
    )


@dataclass(frozen=True)
class Placed(Curve):
    """A formula, its lengths now in updates, whose `u` counts from `origin`."""

    formula: Formula
    origin: int = 0
    end: int | None = None

    def at(self, step: Number, xp: Math) -> Number:
        u = xp.maximum(step - self.origin, 0)
        if self.end is not None:
            u = xp.minimum(u, self.formula.length)
        return self.formula.value(u, xp)

    def ending(self, step: int) -> float:
        if self.end is not None and step >= self.end:
            step = self.origin + self.formula.length
        return float(self.at(step, SCALAR))

    def corners(self) -> Iterable[int]:
        width = self.formula._stair_width()
        if width:
            return itertools.count(self.origin + width, width)
        return () if self.end is None else (self.end,)


class Phases(tuple[Phase, ...]):
    """A whole schedule: its phases in order."""

    def _spelled(self) -> Any:
        return spell(self[0] if len(self) == 1 else tuple(self))


_FORMS = "Write a phase as `cosine`, `{warmup: 500}` or `{cosine: {to: 0.1}}`."


def parse_schedule(spec: object) -> Phases:
    if not isinstance(spec, list):
        return Phases([_parse_phase(spec)])
    if not spec:
        raise PlanError("the list of phases is empty", "Add a phase, or leave the key out.")
    phases: list[Phase] = []
    for index, item in enumerate(spec):
        with within(index):
            phases.append(_parse_phase(item))
    return Phases(phases)


def _parse_phase(spec: object) -> Phase:
    if isinstance(spec, Phase):
        return spec
    if isinstance(spec, type) and issubclass(spec, Phase):
        return spec()
    if isinstance(spec, str):
        spec = {spec: None}
    if callable(spec):
        raise PlanError(
            "a function cannot be saved or compared, so it is no schedule",
            "Subclass lrplan.Schedule and put the formula in its `value` method.",
        )
    if not isinstance(spec, dict) or not spec:
        raise PlanError(f"{quote(spec)} is not a schedule", _FORMS)
    if len(spec) > 1:
        raise PlanError(
            f"a phase has one name, but this has {quote(list(spec))}",
            f"Begin each phase with a dash, and indent its arguments under its name. {_FORMS}",
        )
    [(name, arguments)] = spec.items()
    phase = _look_up(name)
    return phase(**arguments) if isinstance(arguments, dict) else phase(length=arguments)


def _look_up(name: str) -> type[Phase]:
    ours = {key.lower(): phase for key, phase in PHASES.items() if is_ours(phase)}
    if found := PHASES.get(name) or ours.get(name.strip().lower()):
        return found
    fix = nearest(name, PHASES)
    if name.lower() in _KNOWN_AS:
        fix = f"Here that is {_KNOWN_AS[name.lower()]}. "
    if "." in name:
        fix += "A curve of your own must be imported before the plan is read."
    else:
        fix += f"The phases are: {', '.join(key for key in PHASES if '.' not in key)}."
    raise PlanError(f"{quote(name)} is not a known schedule", fix)


def parse_amount(spec: object) -> float | Phases:
    """A number of 0 or more, or a schedule of such numbers."""
    named = isinstance(spec, str) and spec.strip()[:1].isalpha() and spec.lower() not in _NO_NAMES
    if named or isinstance(spec, list | dict | Phase) or callable(spec):
        return parse_schedule(spec)
    value = number(spec)
    if not 0 <= value < float("inf"):
        raise PlanError(f"{quote(spec)} is not allowed", "It should be finite, and 0 or more.")
    return value


_NO_NAMES = ("nan", "inf")
PhaseList = Annotated[Phases, ParsedBy(parse_schedule, {"$use": "schedule"}, "Phases")]
Amount = Annotated[float | Phases, ParsedBy(parse_amount, {"$use": "amount"}, "float | Phases")]
