"""How far updates move a tensor, in terms that hold for every optimizer.

Under gradients that are pure noise a weight does a random walk, whose length after `n` updates is
`rate x stride x sqrt(n)`. Adam's stride is 1.
"""

import math

from torch import Tensor

from lrplan._parameters.tree import features
from lrplan._run import Era, Group
from lrplan._schedules.maths import SCALAR
from lrplan.torch._ranks import local, mean_over_ranks

_ORTHOGONAL = 0.85  # the singular values that Muon's iterations leave, roughly


def magnitudes(tensor: Tensor) -> Tensor:
    return local(tensor.detach()).to_dense().abs().float()  # type: ignore[no-any-return]


def products(gradient: Tensor, way: Tensor) -> Tensor:
    """What each element adds to the loss along this way, which is this rank's share."""
    return (local(gradient).to_dense().conj() * way).real.float()  # type: ignore[no-any-return]


def mean(values: Tensor) -> float:
    """Of every rank's share. It is the same on all ranks, so that all decide alike."""
    count = mean_over_ranks(values.numel(), values.device)
    return mean_over_ranks(values.sum().item(), values.device) / count if count else 0.0


def total(tensor: Tensor) -> float:
    """The sum of its magnitudes."""
    return mean(magnitudes(tensor)) * tensor.numel()


def rms(tensor: Tensor) -> float:
    return math.sqrt(mean(magnitudes(tensor).square()))


def fan_in(era: Era, name: str) -> float:
    param = era.model.by_name[name]
    return math.prod(param.shape) / (features(era.model, name)[1] or 1) or 1.0


def is_normalised(group: Group) -> bool:
    """Whether the rate is the size of an update, whatever the weights and the gradients."""
    return group.optimizer.name not in ("sgd", "lars") and not group.trust


def _momentum(group: Group, key: str = "momentum") -> float:
    value = getattr(group.optimizer, key, 0.0)
    return value if isinstance(value, float) else 0.9  # a schedule of them


def is_steady(group: Group) -> bool:
    """Whether momentum evens out its gradients. If not, a rate turns unstable much sooner."""
    momentum = max(_momentum(group), _momentum(group, "beta1"))
    return momentum >= 0.5 and group.optimizer.name != "rmsprop"  # it divides each one first


def stride(era: Era, name: str, weight: float, gradient: float) -> float:
    """`weight` and `gradient` are root mean squares."""
    group, count = era.group_of(name), math.prod(era.model.by_name[name].shape)
    algorithm, momentum, root = group.optimizer.name, _momentum(group), math.sqrt(count)
    if algorithm == "muon":
        is_like_adam = getattr(group.optimizer, "scale", None) == "adamw"
        size = _ORTHOGONAL * (0.2 if is_like_adam else fan_in(era, name) ** -0.5)
        plain = size * math.sqrt((1 + momentum) / (1 - momentum))
    elif algorithm == "rmsprop":  # it corrects no bias, so its first updates are far longer
        plain = max(1 / (1 - momentum), 3)
    else:
        plain = (gradient if algorithm in ("sgd", "lars") else 1.0) / (1 - momentum)
        plain *= 1 - getattr(group.optimizer, "dampening", 0.0)
    if group.trust and algorithm == "lamb":
        beta = _momentum(group, "beta1")
        update = root * math.sqrt((1 - beta) / (1 + beta))
        return plain * float(group.trust.of_update(root * weight, update, SCALAR))
    if group.trust:
        return plain * float(group.trust.of_gradient(root * weight, root * gradient, 0.0, SCALAR))
    return plain
