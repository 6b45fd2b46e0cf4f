"""A plan's hold on one tensor or layer. It can be lifted, and no copy or pickle inherits it.

A frozen tensor's gradient is zeroed as it arrives, so it has no share in a clipped norm. Where it
is safe, `requires_grad` is cleared too, which saves the work.
"""

import copy
import copyreg
import enum
import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from lrplan.torch._params.names import FROZEN_BY_PLAN, NamedTensor


class Hold(enum.IntEnum):
    NONE = 0
    ZERO = 1  # the gradient is zeroed; of a layer, the statistics stand still
    SKIP = 2  # the gradient is not even computed


def hold_tensor(entry: NamedTensor, hold: Hold) -> None:
    tensor = entry.tensor
    if hold and not is_held(tensor):
        ours, hooks = (
            add_gradient_hook(tensor, _zero_gradient).id,
            tensor._post_accumulate_grad_hooks,
        )
        for key in [key for key in hooks if key != ours]:
            hooks[key] = hooks.pop(key)  # ours comes first: ZeRO's carries the gradient off
        _zero_gradient(tensor)
    elif not hold:
        remove_hooks(tensor)
    if hold < Hold.SKIP and not entry.is_marked():
        return
    wanted = tensor.requires_grad or entry.frozen_by_plan()
    for key in _Cleared.KEYS:
        vars(tensor).pop(key, None)
    tensor.requires_grad = wanted
    if hold is Hold.SKIP:
        tensor.grad = None
        _Cleared(tensor).install()
    for layer, attribute in entry.holders:
        marks = _Marks(vars(layer).pop(FROZEN_BY_PLAN, set()) - {attribute})
        marks.update([attribute] if hold is Hold.SKIP and wanted else [])
        vars(layer).update({FROZEN_BY_PLAN: marks} if marks else {})


def add_gradient_hook(tensor: Tensor, hook: Callable[[Tensor], None]) -> Any:
    required, tensor.requires_grad = tensor.requires_grad, True
    handle = tensor.register_post_accumulate_grad_hook(hook)  # type: ignore[no-untyped-call]
    tensor.requires_grad = required
    return handle


def is_held(tensor: Tensor) -> bool:
    return _zero_gradient in (tensor._post_accumulate_grad_hooks or {}).values()


def remove_hooks(tensor: Tensor) -> None:
    hooks = tensor._post_accumulate_grad_hooks or {}
    for key in [key for key, hook in hooks.items() if hook is _zero_gradient]:
        del hooks[key]
        tensor.grad = None


def _zero_gradient(tensor: Tensor) -> None:
    if tensor.grad is not None:
        tensor.grad.zero_()


class _Marks(set[str]):
    """A layer's cleared attributes. They outlast the tensors, which sharding replaces."""

    def __reduce__(self) -> tuple[Any, ...]:
        return set, ()


class _Cleared:
    """On a tensor whose `requires_grad` a plan cleared. Copies get the flag that the user set."""

    KEYS = (FROZEN_BY_PLAN, "requires_grad_", "__deepcopy__", "__reduce_ex__")

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self.wanted = tensor, tensor.requires_grad

    def install(self, requires_grad: bool = False) -> None:
        tensor = self._tensor
        deepcopy = functools.partial(self._lifted, copy.deepcopy)
        reduce = functools.partial(self._lifted, type(tensor).__reduce_ex__)
        ours = zip(self.KEYS, (self, self._require, deepcopy, reduce), strict=True)
        tensor.__dict__ = {**vars(tensor), **dict(ours)}  # a pickle under way holds the old dict
        tensor.requires_grad = requires_grad

    def _require(self, requires_grad: bool = True) -> Tensor:
        self.wanted = self._tensor.requires_grad = requires_grad
        return self._tensor

    def _lifted(self, make_copy: Callable[[Tensor, Any], Any], argument: Any) -> Any:
        tensor, required = self._tensor, self._tensor.requires_grad
        tensor.__dict__ = {k: v for k, v in vars(tensor).items() if k not in self.KEYS}
        tensor.requires_grad = self.wanted
        try:
            return make_copy(tensor, argument)
        finally:
            self.install(required)


_STILL = "_lrplan_still"


def hold_statistics(layer: nn.Module, hold: Hold) -> None:
    """By a subclass: a compiled model misses new hooks, and trainers restore `training` itself."""
    if hold and not hasattr(layer, _STILL):
        stock: Any = type(layer)
        layer.__class__ = _keeping_statistics(stock)
    elif not hold and _STILL in vars(type(layer)):
        layer.__class__ = type(layer).__base__  # type: ignore[assignment]
    # For a layer that was given yet another class meanwhile, as FSDP2 does.
    vars(layer).pop(_STILL, None)
    if not hold and hasattr(layer, _STILL):
        vars(layer)[_STILL] = False


@functools.cache
def _keeping_statistics(stock: Any) -> Any:
    def forward(layer: Any, *arguments: Any, **keywords: Any) -> Any:
        training = layer.training
        layer.training = training and not getattr(layer, _STILL)
        try:
            return stock.forward(layer, *arguments, **keywords)
        finally:
            layer.training = training

    def reset(layer: Any) -> None:
        """Torch's `update_bn` calls this, and then counts on forward passes to fill them anew."""
        if not getattr(layer, _STILL):
            stock.reset_running_stats(layer)

    def reduce(layer: Any, protocol: int) -> tuple[Any, ...]:
        return vars(copyreg)["_reconstructor"], (stock, object, None), layer.__getstate__()

    members = {"forward": forward, "__reduce_ex__": reduce, "__module__": stock.__module__}
    members |= {"reset_running_stats": reset} if hasattr(stock, "reset_running_stats") else {}
    return type(stock.__name__, (stock,), {**members, _STILL: True})
