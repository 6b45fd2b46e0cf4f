"""The update rules, with torch's conventions, for bindings that work on whole arrays.

`xp` gives `sqrt`, `where`, `minimum`, `maximum`, `transpose` and `norm` for the framework's arrays.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from lrplan._plan.optimizers import Adam, Muon, Optimizer, RmsProp
from lrplan._schedules.maths import Number
from lrplan._updates.axes import Axes
from lrplan._updates.muon import orthogonalised
from lrplan._updates.trust import TrustRatio

Moments = dict[str, Number]


def moment_names(optimizer: Optimizer) -> tuple[str, ...]:
    """What each parameter keeps between updates, in Optax's words."""
    if isinstance(optimizer, Adam):
        return ("mu", "nu", "nu_max") if optimizer.name == "amsgrad" else ("mu", "nu")
    if isinstance(optimizer, Muon):
        return ("mu",)
    trace = ("trace",) if optimizer.__dict__["momentum"] != 0 else ()
    return ("nu", *trace) if isinstance(optimizer, RmsProp) else trace


def moments_of(optimizers: Iterable[Optimizer]) -> tuple[str, ...]:
    """What any of them keeps, in an order that does not depend on theirs."""
    return tuple(sorted({key for optimizer in optimizers for key in moment_names(optimizer)}))


class UpdateArgs(NamedTuple):
    """One tensor's numbers for one update."""

    rate: Number
    decay: Number | None  # None if there is none
    debias: Sequence[Number]  # see `debiasing`
    # Each with a mask of where it holds, or None if it does all over.
    trusts: Sequence[tuple[Number | None, TrustRatio]] = ()
    axes: Axes | None = None  # for Muon
    groups: int = 1  # if several, the first axis is split into these and the rest, before `axes`


def debiasing(
    optimizer: Optimizer, options: Mapping[str, Any], count: Number, xp: Any
) -> list[Number]:
    """The factors that depend on how many updates a tensor has had, this one included."""
    if isinstance(optimizer, Adam):
        first, second = (_faded(options[key], count, xp) for key in ("beta1", "beta2"))
        return [1 / first, 1 / xp.sqrt(second)]
    if options.get("dampening"):  # as in torch, it spares the first update
        return [xp.where(count > 1, 1 - options["dampening"], 1.0)]
    return []


def _faded(beta: Number, count: Number, xp: Any) -> Number:
    """`1 - beta^count`, which float32 gets wrong for a beta near 1 if it is written so."""
    if isinstance(beta, float):
        return -xp.expm1(count * math.log(beta or 1e-30))
    return -xp.expm1(count * xp.log(beta))


def update(
    optimizer: Optimizer,
    options: Mapping[str, Any],
    args: UpdateArgs,
    weight: Number,
    grad: Number,
    moments: Moments,
    xp: Any,
) -> tuple[Number, Moments, Number | None]:
    """What to add to the weight, the new moments, and the trust ratio if there is one."""
    name, rate = optimizer.name, args.rate
    decayed = grad if args.decay is None else grad + args.decay * weight
    ratio = None
    if name != "lamb":
        for mask, trust in args.trusts:
            norm = xp.norm(decayed if trust.decay_in_gradient else grad)
            decay = 0.0 if args.decay is None else args.decay
            ratio = _within(mask, trust.of_gradient(xp.norm(weight), norm, decay, xp), ratio, xp)
        rate = rate if ratio is None else rate * ratio
    if isinstance(optimizer, RmsProp):
        step, moments = _rmsprop(options, decayed, moments, xp)
    elif not isinstance(optimizer, Adam | Muon):
        if options["rate_in_momentum"]:
            decayed, rate = rate * decayed, 1.0
        step, moments = _sgd(options, args, decayed, moments)
    elif name in ("adam", "amsgrad"):
        step, moments = _adam(options, args, decayed, moments, xp)
    else:
        step, moments = (_muon if name == "muon" else _adam)(options, args, grad, moments, xp)
        step = step if args.decay is None else step + args.decay * weight
    if name == "lamb":
        for mask, trust in args.trusts:
            ratio = _within(mask, trust.of_update(xp.norm(weight), xp.norm(step), xp), ratio, xp)
        rate = rate if ratio is None else rate * ratio
    return -rate * step, moments, ratio


def _within(mask: Number | None, ratio: Number, elsewhere: Number | None, xp: Any) -> Number:
    return ratio if mask is None else xp.where(mask, ratio, 1.0 if elsewhere is None else elsewhere)


def _sgd(
    options: Mapping[str, Any], args: UpdateArgs, grad: Number, moments: Moments
) -> tuple[Number, Moments]:
    if not moments:
        return grad, moments
    momentum = options["momentum"]
    trace = momentum * moments["trace"] + (args.debias[0] * grad if args.debias else grad)
    return (grad + momentum * trace if options["nesterov"] else trace), {"trace": trace}


def _adam(
    options: Mapping[str, Any], args: UpdateArgs, grad: Number, moments: Moments, xp: Any
) -> tuple[Number, Moments]:
    beta1, beta2 = options["beta1"], options["beta2"]
    new = {
        "mu": beta1 * moments["mu"] + (1 - beta1) * grad,
        "nu": beta2 * moments["nu"] + (1 - beta2) * (grad * grad),
    }
    if "nu_max" in moments:
        new["nu_max"] = xp.maximum(moments["nu_max"], new["nu"])
    root = xp.sqrt(new.get("nu_max", new["nu"])) * args.debias[1]
    return new["mu"] * args.debias[0] / (root + options["eps"]), new


def _muon(
    options: Mapping[str, Any], args: UpdateArgs, grad: Number, moments: Moments, xp: Any
) -> tuple[Number, Moments]:
    assert args.axes
    momentum = options["momentum"]
    mu = momentum * moments["mu"] + (1 - momentum) * grad
    direction = momentum * mu + (1 - momentum) * grad if options["nesterov"] else mu
    if args.groups > 1:
        direction = direction.reshape((args.groups, -1, *mu.shape[1:]))
    return orthogonalised(direction, args.axes, options, xp).reshape(mu.shape), {"mu": mu}


def _rmsprop(
    options: Mapping[str, Any], grad: Number, moments: Moments, xp: Any
) -> tuple[Number, Moments]:
    new = {"nu": options["alpha"] * moments["nu"] + (1 - options["alpha"]) * (grad * grad)}
    step = grad / (xp.sqrt(new["nu"]) + options["eps"])
    if "trace" in moments:
        new["trace"] = step = options["momentum"] * moments["trace"] + step
    return step, new
