"""Whether a trial's gradients still pull the weights away from their start, or back towards it.

Weights that are still pulled outwards late in a run were held back by their rate. Those that are
pulled back were thrown too far. At the best rate, the pull is about nothing. That holds only
for steady optimizers: at the edge of stability weights are pulled outwards, but bear no more.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from lrplan._run import Era
from lrplan.torch._ranks import local
from lrplan.torch._snapshot import Snapshot
from lrplan.torch._tune.strides import is_normalised, is_steady, mean, products, rms, stride, total

_SAMPLES = 64  # of a trial's updates


class Pull(NamedTuple):
    """On one tensor. Both are changes of the loss, to first order."""

    outward: float  # by going as far again, in the trial's second half
    jitter: float  # by one stride, which gives the other its scale


class Pulls:
    def __init__(self, tensors: Mapping[str, Tensor], snapshot: Snapshot, updates: int) -> None:
        self._tensors, self._snapshot = tensors, snapshot
        self._sampled = range(0, updates, max(updates // _SAMPLES, 1))
        self._late = self._sampled[len(self._sampled) // 2 :]
        self._outward, self._jitter = defaultdict[str, float](float), defaultdict[str, float](float)

    def note(self, era: Era, step: int, update: int) -> None:
        """Before an update, while its gradients are there."""
        if update not in self._sampled:
            return
        rates = era.next_rates(step)
        for name, tensor in self._tensors.items():
            group, count = era.group_of(name), tensor.numel()
            if tensor.grad is None or group.frozen(step) or not is_steady(group):
                continue
            sizes = (0.0, 0.0) if is_normalised(group) else (rms(tensor), rms(tensor.grad))
            length = rates[era.index_of[name]] * stride(era, name, *sizes)
            self._jitter[name] += length * total(tensor.grad) / len(self._sampled)
            if update in self._late:
                moved = local(tensor.detach()) - self._snapshot.start_of(tensor)
                self._outward[name] -= mean(products(tensor.grad, moved)) * count / len(self._late)

    def found(self) -> dict[str, Pull]:
        return {name: Pull(self._outward[name], jitter) for name, jitter in self._jitter.items()}
