"""The optimizers that a plan can name, and their options. Names and defaults are torch's."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from lrplan._errors import PlanError, nearest, quote, within
from lrplan._plan.options import ANY_CASE
from lrplan._record import ONE_OR_MORE, NonNegative, ParsedBy, PositiveCount, Record, Whole
from lrplan._schedules.layout import check_shape
from lrplan._schedules.phase import Amount, Phases

_Fraction = Annotated[NonNegative, Field(lt=1)]
_ADVICE = {
    "betas": "Write `beta1` and `beta2`.",
    "lr": "`lr` is a key of the plan itself.",
    "weight_decay": "`weight_decay` is a key of the plan itself.",
    "amsgrad": "Write `optimizer: amsgrad`.",
}


class Optimizer(Record):
    name: ClassVar[str]

    _advice = _ADVICE

    def _check(self) -> None:
        for key in ("momentum", "beta1"):
            value = getattr(self, key, 0.0)
            if isinstance(value, Phases):
                check_shape(key, value)
            else:
                with within(key):
                    check_momentum(value)

    def _spelled(self) -> Any:
        options = super()._spelled()
        return {self.name: options} if options else self.name

    def __repr__(self) -> str:
        return repr(self._spelled())

    @property
    def _algorithm(self) -> str:
        """What the saved moments mean. A parameter cannot change it and keep them."""
        return self.name

    def _over(self, other: "Optimizer") -> "Optimizer":
        """With the options that only the other has, if that is the same optimizer.

        Only then is it known whether an option lacks one that it needs.
        """
        with within(self.name):
            same = self.name == other.name
            merged = type(self)(**{**other._written(), **self._written()}) if same else self
            if isinstance(merged, Sgd) and merged.nesterov and merged.momentum == 0:
                raise PlanError("needs momentum", "Add `momentum: 0.9`.", ("nesterov",))
        return merged


def check_momentum(value: float) -> float:
    if value >= 1:
        raise PlanError(
            f"{value} is too large, as old gradients would never fade", "Keep it below 1."
        )
    return value


class Sgd(Optimizer):
    """Stochastic gradient descent. Weight decay is added to the gradient.

    Args:
        momentum: The share of the velocity that is kept at each update, below 1. A number, or a
            schedule of absolute values.
        dampening: The share of each gradient that is left out of the velocity. It does not go with
            `nesterov` or `rate_in_momentum`.
        nesterov: Whether to use Nesterov's momentum, which needs a `momentum` above 0.
        rate_in_momentum: Whether the rate multiplies the gradient before it enters the velocity, as
            in Caffe, Caffe2 and MXNet: `v = momentum v + rate g; w -= v`.
    """

    name = "sgd"

    momentum: Amount = 0.0
    dampening: Annotated[NonNegative, Field(le=1)] = 0.0
    nesterov: bool = False
    rate_in_momentum: bool = False

    def _check(self) -> None:
        super()._check()
        if self.dampening and (self.nesterov or self.rate_in_momentum):
            other = "nesterov" if self.nesterov else "rate_in_momentum"
            raise PlanError(f"does not go with {other}", "Remove one of them.", ("dampening",))

    @property
    def _algorithm(self) -> str:
        return "sgd with rate_in_momentum" if self.rate_in_momentum else "sgd"


class Lars(Sgd):
    """SGD with `trust` on, a `momentum` of 0.9 and `rate_in_momentum`."""

    name = "lars"

    momentum: Amount = 0.9
    rate_in_momentum: bool = True


class Adam(Optimizer):
    """Adam. Weight decay is added to the gradient.

    Args:
        beta1: The share of the average gradient that is kept at each update, below 1. A number, or
            a schedule of absolute values.
        beta2: The share of the average squared gradient that is kept at each update, below 1.
        eps: What is added to the denominator, to keep it above 0.
    """

    name = "adam"

    beta1: Amount = 0.9
    beta2: _Fraction = 0.999
    eps: NonNegative = 1e-8


class Amsgrad(Adam):
    """Adam with the highest average squared gradient so far. Decay is added to the gradient."""

    name = "amsgrad"


class AdamW(Adam):
    """Adam with decoupled weight decay."""

    name = "adamw"


class Lamb(Adam):
    """AdamW with each tensor's update `r`, decay included, multiplied by `|w| / |r|`."""

    name = "lamb"

    eps: NonNegative = 1e-6


class RmsProp(Optimizer):
    """RMSprop. Weight decay is added to the gradient.

    Args:
        alpha: The share of the average squared gradient that is kept at each update, below 1.
        eps: What is added to the denominator, to keep it above 0.
        momentum: The share of the velocity that is kept at each update, below 1. A number, or a
            schedule of absolute values.
    """

    name = "rmsprop"

    alpha: _Fraction = 0.99
    eps: NonNegative = 1e-8
    momentum: Amount = 0.0


class Muon(Optimizer):
    """Momentum whose update is orthogonalised, matrix by matrix. Weight decay is decoupled.

    As the plan's optimizer it takes the matrices with `role: hidden`, and AdamW takes the rest.

    Args:
        momentum: The share of the average gradient that is kept at each update, below 1. A number,
            or a schedule of absolute values.
        nesterov: Whether to use Nesterov's momentum.
        ns_steps: The number of Newton-Schulz iterations, below 100.
        eps: The least norm that a matrix is divided by before them.
        scale: What multiplies the update. `adamw` is `0.2 sqrt(max(outputs, inputs))`, which gives
            it about the size of AdamW's, so that one `lr` serves both. `original` is
            `sqrt(max(1, outputs / inputs))`.
        input_axes: For Optax, which sees no layers: the axes of a kernel that are its inputs.
    """

    name = "muon"

    momentum: Amount = 0.95
    nesterov: bool = True
    ns_steps: Annotated[PositiveCount, Field(lt=100)] = 5
    eps: NonNegative = 1e-7
    scale: Annotated[Literal["adamw", "original"], ANY_CASE] = "adamw"
    input_axes: Annotated[tuple[Whole, ...], Field(min_length=1), ONE_OR_MORE] | None = None

    _advice = {
        **_ADVICE,
        "adjust_lr_fn": "Write `scale: adamw` for match_rms_adamw, or `scale: original`.",
        **dict.fromkeys(
            ("betas", "beta1", "beta2"),
            "For AdamW's options, make it the plan's optimizer and add the rule "
            "{role: hidden, optimizer: muon}.",
        ),
    }


OPTIMIZERS = {each.name: each for each in (Sgd, Adam, Amsgrad, AdamW, RmsProp, Lars, Lamb, Muon)}


def _parse(spec: object) -> Optimizer:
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


OptimizerSpec = Annotated[Optimizer, ParsedBy(_parse, {"$use": "optimizer"}, "str | dict")]
