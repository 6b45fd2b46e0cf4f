"""What `find` and `tune` put back: weights, buffers, gradients, modes and random states."""

import functools
import random
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from lrplan.torch._ranks import local


class Snapshot:
    """It holds one copy of the trained weights and of the buffers, on the CPU."""

    def __init__(self, model: nn.Module, trained: Iterable[Tensor], batches: object) -> None:
        trained = list(trained)
        self._tables = [(layer._buffers, dict(layer._buffers)) for layer in model.modules()]
        self._values: dict[Tensor, Tensor] = {
            t: local(t.detach()).to("cpu", copy=True) for t in (*trained, *model.buffers())
        }
        self._grads = {weight: weight.grad for weight in (*model.parameters(), *trained)}
        self._modes = [(layer, layer.training) for layer in model.modules()]
        self._reseed = _random_states({weight.device for weight in trained}, batches)

    def start_of(self, tensor: Tensor) -> Tensor:
        """This rank's share of the tensor as it was, on the tensor's device."""
        return self._values[tensor].to(tensor.device)

    def clear_gradients(self) -> None:
        for weight in self._grads:
            weight.grad = None

    @torch.no_grad()
    def stretch(self, factor: float, tensors: Iterable[Tensor] | None = None) -> None:
        """Multiply the way that these tensors, or all, have come."""
        for tensor in self._values if tensors is None else tensors:
            if tensor.is_floating_point():
                local(tensor).lerp_(self.start_of(tensor), 1 - factor)

    @torch.no_grad()
    def rewind(self) -> None:
        """To the start, but with no gradients."""
        for table, entries in self._tables:
            table.update(entries)
        for tensor, value in self._values.items():
            local(tensor).copy_(value)
        for layer, training in self._modes:
            layer.training = training
        for reseed in self._reseed:
            reseed()
        self.clear_gradients()

    def restore(self) -> None:
        self.rewind()
        for weight, grad in self._grads.items():
            weight.grad = grad


def _random_states(devices: set[torch.device], batches: object) -> list[Callable[[], Any]]:
    """Calls that put back what shuffles, augments and drops out."""
    pairs: list[tuple[Any, Any]] = [
        (torch.set_rng_state, torch.get_rng_state()),
        (random.setstate, random.getstate()),
    ]
    if numpy := sys.modules.get("numpy"):
        pairs.append((numpy.random.set_state, numpy.random.get_state()))
    for device in (device for device in devices if device.type != "cpu"):
        module = torch.get_device_module(device)
        set_state = functools.partial(module.set_rng_state, device=device)
        pairs.append((set_state, module.get_rng_state(device)))
    for owner in (batches, getattr(batches, "sampler", None)):
        if isinstance(generator := getattr(owner, "generator", None), torch.Generator):
            pairs.append((generator.set_state, generator.get_state()))
    return [functools.partial(setter, state) for setter, state in pairs]
