"""How far updates move a tensor, in terms that hold for every optimizer.

Under gradients that are pure noise a weight does a random walk, whose length after `n` updates is
`rate x stride x sqrt(n)`. Adam's stride is 1. A weight that ends farther out than that was still
on its way somewhere, and one that ends nearer was being thrown about a minimum.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from lrplan._parameters.tree import features
from lrplan._run import Era, Group
from lrplan._schedules.maths import SCALAR
from lrplan.torch._ranks import local, mean_over_ranks
from lrplan.torch._snapshot import Snapshot

_SAMPLES = 32  # of a trial's updates
_ORTHOGONAL = 0.85  # the singular values that Muon's iterations leave, roughly


def magnitudes(tensor: Tensor) -> Tensor:
    return local(tensor.detach()).to_dense().abs().float()  # type: ignore[no-any-return]


def mean(values: Tensor) -> float:
    """Of every rank's share. It is the same on all ranks, so that all decide alike."""
    count = mean_over_ranks(values.numel(), values.device)
    return mean_over_ranks(values.sum().item(), values.device) / count if count else 0.0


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


def stride(era: Era, name: str, weight: float, gradient: float) -> float:
    """`weight` and `gradient` are root mean squares."""
    group, count = era.group_of(name), math.prod(era.model.by_name[name].shape)
    algorithm, momentum, root = group.optimizer.name, _momentum(group), math.sqrt(count)
    if algorithm == "muon":
        is_like_adam = getattr(group.optimizer, "scale", None) == "adamw"
        size = _ORTHOGONAL * (0.2 if is_like_adam else fan_in(era, name) ** -0.5)
        plain = size * math.sqrt((1 + momentum) / (1 - momentum))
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


class Drift(NamedTuple):
    ratio: float  # how far a tensor went, over the length of a random walk
    share: float  # its say among other tensors: what that walk does to the loss


class Odometer:
    """It follows a trial, and gives each tensor's drift at the end."""

    def __init__(self, tensors: Mapping[str, Tensor], updates: int) -> None:
        self._tensors, self._every = tensors, max(updates // _SAMPLES, 1)
        self._walked = dict.fromkeys(tensors, 0.0)  # squared
        self._left = dict.fromkeys(tensors, 1.0)  # by weight decay, of the first weights

    def note(self, era: Era, step: int, update: int) -> None:
        """Before an update, while its gradients are there."""
        if update % self._every != self._every // 2:
            return
        rates, decays = era.next_rates(step), era.next_decays(step)
        for name, tensor in self._tensors.items():
            group, index = era.group_of(name), era.index_of[name]
            if tensor.grad is None:
                continue
            sizes = (0.0, 0.0) if is_normalised(group) else (rms(tensor), rms(tensor.grad))
            shrinks = {"adamw": 1.0, "muon": 1.0, "sgd": 1 / (1 - _momentum(group))}
            shrink = rates[index] * decays[index] * shrinks.get(group.optimizer.name, 0.0)
            kept = math.exp(-shrink * self._every * (not group.trust))
            length = rates[index] * stride(era, name, *sizes)
            self._walked[name] = self._walked[name] * kept**2 + self._every * length * length
            self._left[name] *= kept

    def drifts(self, era: Era, snapshot: Snapshot) -> dict[str, Drift]:
        """Rows of a table that no batch uses do not count, so the last gradient weighs them."""
        found = {}
        for name, tensor in self._tensors.items():
            if tensor.grad is None or not 0 < (walked := self._walked[name]) < math.inf:
                continue
            moved = local(tensor.detach()) - self._left[name] * snapshot.start_of(tensor)
            squares, gradient = magnitudes(moved).square_(), magnitudes(tensor.grad)
            if (size := mean(gradient)) > 0:
                if is_normalised(era.group_of(name)):
                    squares *= gradient / size
                share = math.sqrt(walked) * size * tensor.numel()
                found[name] = Drift(math.sqrt(mean(squares) / walked), share)
        return found
