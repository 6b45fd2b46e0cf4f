"""Captured CUDA graphs. A replay runs no Python, and only the kernels that were recorded."""

import functools
import weakref
from collections.abc import Callable, Collection

import torch
from torch import Tensor

from lrplan._errors import PlanError, some, warn
from lrplan.torch._params.groups import ParamGroups
from lrplan.torch._params.holds import add_gradient_hook


def is_capturing() -> bool:
    for device in (torch.cuda, torch.get_device_module()):
        ask = getattr(device, "is_current_stream_capturing", None)
        if ask and _answers(ask) and ask():
            return True
    return False


@functools.cache
def _answers(ask: Callable[[], bool]) -> bool:
    """Without such a device, or in a build without its support, torch raises."""
    try:
        ask()
    except RuntimeError:
        return False
    return True


def refuse_capture() -> None:
    if is_capturing():
        raise PlanError(
            "`optimizer.step()` is being captured in a graph, whose replays would not be counted "
            "and would all have the rates of this update",
            "Capture only the forward and backward passes, and call `optimizer.step()` after each "
            "`graph.replay()`.",
        )


class CaptureWatch:
    """A backward pass that was captured while a layer was frozen never gives it a gradient."""

    def __init__(self, groups: ParamGroups) -> None:
        self._groups = groups
        self._held: set[str] = set()
        self._held_at_capture: set[str] = set()
        self._is_hooked = False

    def note(self, held: Collection[str]) -> None:
        """The plan now holds these frozen."""
        self._held = set(held)
        if self._is_hooked or not held:
            return
        for name, weight in reversed(list(self._groups.named_tensors())):
            if weight.requires_grad and name not in held and not weight.is_cpu:
                hook = add_gradient_hook(weight, self._after_backward())
                weakref.finalize(self._groups.optimizer, hook.remove)
                self._is_hooked = True
                return

    def _after_backward(self) -> Callable[[Tensor], None]:
        watch = weakref.ref(self)

        def after_backward(weight: Tensor) -> None:
            if (self := watch()) and is_capturing():
                self._held_at_capture = self._held

        return after_backward

    def check(self, held: Collection[str]) -> None:
        """Before the first update after a thaw."""
        self.note(held)
        thawed = self._held_at_capture - self._held
        self._held_at_capture = self._held_at_capture - thawed
        if missed := [n for n, w in self._groups.named_tensors() if n in thawed and w.grad is None]:
            warn(
                f"{some(missed)} has thawed, but does not train: the graph of the backward pass "
                "was captured while it was frozen. Capture it again."
            )
