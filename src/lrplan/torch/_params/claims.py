"""What one plan asks of a model, weighed against the other live plans over it.

A hold is the weakest that any of them asks for, so no plan takes a gradient from another. But a
plan that has trained retires when a later one binds its tensors, until it takes another step.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterable, Mapping

from torch import Tensor, nn

from lrplan._errors import PlanError
from lrplan.torch._params.holds import Hold, hold_statistics, hold_tensor, remove_hooks
from lrplan.torch._params.names import Modules, NamedTensor
from lrplan.torch._ranks import is_sharded, may_be_distributed

Asked = dict[int, Hold]  # of each tensor and layer, by its id
_LIVE: set[Claim] = set()


class Claim:
    """It outlives the optimizer, to end the hold. So it keeps neither that nor the model alive."""

    def __init__(self, modules: Modules, asked: Callable[[], Asked]) -> None:
        self.modules = modules
        self.steps, self.is_retired = 0, False
        self.rivals: set[Claim] = set()
        self._asked = weakref.WeakMethod(asked)
        self._names: list[str] = []
        self._outside: dict[str, NamedTensor] = {}  # held, but in no model that it knows

    def asked(self) -> Asked:
        return (self._asked() or dict)()

    def settle(
        self, entries: Mapping[str, NamedTensor], layers: Mapping[nn.Module, list[str]]
    ) -> set[int]:
        """Put the holds in place, and give the ids of what it asked in vain to hold."""
        own = self.asked()
        if self not in _LIVE:
            for other in list(_LIVE):
                if not own.keys().isdisjoint(other.asked()):
                    other.is_retired = other.steps > 0
                    other.rivals.add(self)
                    self.rivals.add(other)
            _LIVE.add(self)
        asked = [own, *(rival.asked() for rival in list(self.rivals) if not rival.is_retired)]
        for entry in entries.values():
            hold_tensor(entry, _weakest(entry.tensor, asked))
        for layer in layers:
            hold_statistics(layer, _weakest(layer, asked))
        self._names = [*entries, *(name for names in layers.values() for name in names)]
        self._outside = {n: e for n, e in entries.items() if own[id(e.tensor)] and not e.holders}
        tensors = (entry.tensor for entry in entries.values())
        return {id(t) for t in tensors if own[id(t)] and not _weakest(t, asked)}

    def release(self) -> None:
        if self not in _LIVE:  # a second time, it would lift the holds of plans bound since
            return
        _LIVE.discard(self)
        for rival in self.rivals:
            rival.rivals.discard(self)
        in_charge = [rival for rival in self.rivals if not rival.is_retired] or list(self.rivals)
        asked = [rival.asked() for rival in in_charge]
        with contextlib.suppress(PlanError):  # a model that can no longer be walked
            held = self.modules.entries()
            ours = {name: held[name] for name in self._names if name in held}
            for entry in (*self._outside.values(), *ours.values()):
                if not (hold := _weakest(entry.tensor, asked)) and ddp_may_have_missed(entry):
                    remove_hooks(entry.tensor)  # the mark stays, so that a later thaw is refused
                else:
                    hold_tensor(entry, hold)
            for layer in layers_with_statistics(self.modules, ours):
                hold_statistics(layer, _weakest(layer, asked))


def is_claimed(tensors: Iterable[Tensor]) -> bool:
    """Whether a plan that has yet to take a step is bound to any of them."""
    asked = {key for claim in list(_LIVE) if not claim.steps for key in claim.asked()}
    return not asked.isdisjoint(map(id, tensors))


def _weakest(thing: object, asked: list[Asked]) -> Hold:
    return min((each[id(thing)] for each in asked if id(thing) in each), default=Hold.NONE)


def layers_with_statistics(
    modules: Modules, held: Mapping[str, NamedTensor]
) -> dict[nn.Module, list[str]]:
    """The normalisation layers that keep statistics, each with its parameters' names."""
    name_of = {id(entry.tensor): name for name, entry in held.items() if "norm" in entry.kinds}
    found = {}
    for layer in modules.layers() if name_of else ():
        if any(buffer is not None for buffer in layer._buffers.values()):
            inner = layer._modules.get("parametrizations") or nn.Module()
            own = [*layer.parameters(recurse=False), *inner.parameters()]
            if own and all(id(tensor) in name_of for tensor in own):
                found[layer] = [name_of[id(tensor)] for tensor in own]
    return found


def ddp_may_have_missed(entry: NamedTensor) -> bool:
    return may_be_distributed() and entry.frozen_by_plan() and not is_sharded(entry.tensor)
