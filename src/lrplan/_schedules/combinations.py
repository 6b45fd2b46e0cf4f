"""Phases that are made of other schedules."""

from dataclasses import replace
from typing import Annotated

from pydantic import Field

from lrplan._errors import PlanError, within
from lrplan._record import ParsedBy
from lrplan._schedules.clock import Frame
from lrplan._schedules.curves import Combined, Curve
from lrplan._schedules.formulas import Hold
from lrplan._schedules.layout import fit
from lrplan._schedules.phase import Phase, Phases, parse_amount


def _parse_operand(spec: object) -> Phases:
    amount = parse_amount(spec)
    return amount if isinstance(amount, Phases) else Phases([Hold(start=amount)])


_Operand = Annotated[Phases, ParsedBy(_parse_operand, {"$use": "amount"}, "float | Phases")]


class Combination(Phase):
    of: Annotated[tuple[_Operand, ...], Field(min_length=1)]

    _positional = ("length", "of")

    def _fit(self, frame: Frame, begin: int, end: int | None, level: float | None) -> Curve:
        inner = frame.between(begin, frame.end if end is None else end)
        return Combined(self._name, tuple(self._fit_operands(inner, level)))

    def _fit_operands(self, frame: Frame, level: float | None) -> list[Curve]:
        return [self._fit_operand(index, frame, level) for index in range(len(self.of))]

    def _fit_operand(self, index: int, frame: Frame, level: float | None) -> Curve:
        with within("of", index):
            return fit(self.of[index], frame, level)


class Product(Combination, called="product"):
    """Schedules multiplied together.

    Args:
        length: How long it lasts: updates, or like `10%` or `3 epochs`. If left out, it takes what
            is left of `total`, or as the last phase goes on for ever.
        of: The factors: schedules or numbers. Only the first begins where the phase before ended.

    Raises:
        PlanError: If `of` is missing or empty, or an argument is unknown or invalid.

    Examples:
        >>> schedule(product(of=[linear(10), linear(10)]))(5)
        0.25
    """

    def _fit_operands(self, frame: Frame, level: float | None) -> list[Curve]:
        # Only one factor carries the level, or it would be applied several times.
        relative = replace(frame, absolute=False)
        curves = [
            self._fit_operand(index, relative, None if index else level)
            for index in range(len(self.of))
        ]
        if frame.absolute and level is None:
            self._require_a_level(frame)
        return curves

    def _require_a_level(self, frame: Frame) -> None:
        mistakes = []
        for index in range(len(self.of)):
            try:
                self._fit_operand(index, frame, None)
            except PlanError as mistake:
                mistakes.append(mistake)
        if len(mistakes) == len(self.of):
            raise mistakes[0]


class Maximum(Combination, called="maximum"):
    """The highest of several schedules at each update.

    Args:
        length: How long it lasts: updates, or like `10%` or `3 epochs`. If left out, it takes what
            is left of `total`, or as the last phase goes on for ever.
        of: The schedules. A number among them is a floor.

    Raises:
        PlanError: If `of` is missing or empty, or an argument is unknown or invalid.

    Examples:
        >>> schedule(maximum(of=[linear(10), 0.3]))(9)
        0.3
    """


class Minimum(Combination, called="minimum"):
    """The lowest of several schedules at each update.

    Args:
        length: How long it lasts: updates, or like `10%` or `3 epochs`. If left out, it takes what
            is left of `total`, or as the last phase goes on for ever.
        of: The schedules. A number among them is a ceiling.

    Raises:
        PlanError: If `of` is missing or empty, or an argument is unknown or invalid.

    Examples:
        >>> schedule(minimum(of=[linear(10), 0.3]))(1)
        0.3
    """


class Plus(Combination, called="plus"):
    """Schedules added together.

    Args:
        length: How long it lasts: updates, or like `10%` or `3 epochs`. If left out, it takes what
            is left of `total`, or as the last phase goes on for ever.
        of: The schedules. A number among them is an offset.

    Raises:
        PlanError: If `of` is missing or empty, or an argument is unknown or invalid.

    Examples:
        >>> schedule(plus(of=[linear(10), 0.25]))(5)
        0.75
    """
