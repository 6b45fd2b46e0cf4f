"""The optimizers that a plan can name, and their options. Names and defaults are torch's."""

from __future__ import annotations

from typing import Annotated, Any, ClassVar

from pydantic import Field

from lrplan._errors import PlanError, nearest, quote, within
from lrplan._record import NonNegative, ParsedBy, Record
from lrplan._schedules.layout import check_shape
from lrplan._schedules.phase import Amount, Phases

_Fraction = Annotated[NonNegative, Field(lt=1)]


class Optimizer(Record):
    name: ClassVar[str]

    _advice = {
        "betas": "Write `beta1` and `beta2`.",
        "lr": "`lr` is a key of the plan itself.",
        "weight_decay": "`weight_decay` is a key of the plan itself.",
        "amsgrad": "Write `optimizer: amsgrad`.",
    }

    def _check(self) -> None:
        for key in ("momentum", "beta1"):
            with within(key):
                value = getattr(self, key, 0.0)
                if isinstance(value, Phases):
                    check_shape(value, absolute=True)
                else:
                    check_momentum(value)

    def _spelled(self) -> Any:
        options = super()._spelled()
        return {self.name: options} if options else self.name

    def __repr__(self) -> str:
        return repr(self._spelled())

    @property
    def _algorithm(self) -> str:
        """What the saved moments mean. A run cannot change it."""
        return self.name


def check_momentum(value: float) -> float:
    if value >= 1:
        raise PlanError(
            f"{value} is too large, as old gradients would never fade", "Keep it below 1."
        )
    return value


class Sgd(Optimizer):
    name = "sgd"

    momentum: Amount = 0.0
    dampening: Annotated[NonNegative, Field(le=1)] = 0.0
    nesterov: bool = False
    rate_in_momentum: bool = False

    def _check(self) -> None:
        super()._check()
        if self.nesterov and self.momentum == 0:
            raise PlanError("needs momentum", "Add `momentum: 0.9`.", ("nesterov",))
        if self.dampening and (self.nesterov or self.rate_in_momentum):
            other = "nesterov" if self.nesterov else "rate_in_momentum"
            raise PlanError(f"does not go with {other}", "Remove one of them.", ("dampening",))

    @property
    def _algorithm(self) -> str:
        return "sgd with rate_in_momentum" if self.rate_in_momentum else "sgd"


class Lars(Sgd):
    name = "lars"

    momentum: Amount = 0.9
    rate_in_momentum: bool = True


class Adam(Optimizer):
    name = "adam"

    beta1: Amount = 0.9
    beta2: _Fraction = 0.999
    eps: NonNegative = 1e-8


class Amsgrad(Adam):
    name = "amsgrad"


class AdamW(Adam):
    name = "adamw"


class Lamb(Adam):
    name = "lamb"

    eps: NonNegative = 1e-6


class RmsProp(Optimizer):
    name = "rmsprop"

    alpha: _Fraction = 0.99
    eps: NonNegative = 1e-8
    momentum: Amount = 0.0


OPTIMIZERS = {each.name: each for each in (Sgd, Adam, Amsgrad, AdamW, RmsProp, Lars, Lamb)}


def _parse(spec: Any) -> Optimizer:
    if isinstance(spec, Optimizer):
        return spec
    named = {spec: None} if isinstance(spec, str) else spec
    if not isinstance(named, dict) or len(named) != 1:
        raise PlanError(
            f"{quote(spec)} is not an optimizer",
            "Write a name, or one name with its options indented under it: {sgd: {momentum: 0.9}}.",
        )
    [(name, options)] = named.items()
    if name.strip().lower() not in OPTIMIZERS:
        raise PlanError(
            f"{quote(name)} is not an optimizer that a plan can name",
            f"{nearest(name, OPTIMIZERS)}They are: {', '.join(OPTIMIZERS)}. For another, leave "
            "the key out, build it yourself and call lrplan.torch.attach.",
        )
    with within(name):
        if not isinstance(options, dict | None):
            raise PlanError(f"{quote(options)} is not its options", "Write them as {key: value}.")
        return OPTIMIZERS[name.strip().lower()](**options or {})


OptimizerSpec = Annotated[Optimizer, ParsedBy(_parse, {"$use": "optimizer"})]
