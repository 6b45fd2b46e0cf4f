"""Freezing and thawing tensors.

A frozen tensor's gradient is zeroed as it arrives, so it has no share in a clipped norm, and is
dropped before the update. Where it is safe, `requires_grad` is cleared too, which saves the work.
"""

from __future__ import annotations

from collections.abc import Iterable

from torch import Tensor, nn

from lrplan._errors import PlanError, some
from lrplan.torch._names import FROZEN_BY_PLAN, Entry
from lrplan.torch._ranks import is_sharded, may_be_distributed


def _zero_gradient(tensor: Tensor) -> None:
    if tensor.grad is not None:
        tensor.grad.zero_()


def _our_hooks(tensor: Tensor) -> list[int]:
    """Read off the tensor, so that a later plan can undo what an earlier one did."""
    hooks = tensor._post_accumulate_grad_hooks or {}
    return [key for key, hook in hooks.items() if hook is _zero_gradient]


def is_held(tensor: Tensor) -> bool:
    return bool(_our_hooks(tensor))


def freeze(entry: Entry, skip_backward: bool) -> None:
    tensor = entry.tensor
    if not is_held(tensor):
        required = tensor.requires_grad
        tensor.requires_grad_(True)
        tensor.register_post_accumulate_grad_hook(_zero_gradient)  # type: ignore[no-untyped-call]
        tensor.requires_grad_(required)
        _zero_gradient(tensor)
    if skip_backward:
        tensor.requires_grad_(False)
        tensor.grad = None
        setattr(tensor, FROZEN_BY_PLAN, True)
        for layer, attribute in entry.holders:
            vars(layer)[FROZEN_BY_PLAN] = {*vars(layer).get(FROZEN_BY_PLAN, ()), attribute}
    else:
        _require_grad(entry)


def thaw(entry: Entry) -> None:
    for key in _our_hooks(entry.tensor):
        del entry.tensor._post_accumulate_grad_hooks[key]
        entry.tensor.grad = None
    _require_grad(entry)


def _require_grad(entry: Entry) -> None:
    if entry.frozen_by_plan():
        entry.tensor.requires_grad_(True)
    vars(entry.tensor).pop(FROZEN_BY_PLAN, None)
    for layer, attribute in entry.holders:
        if attribute in vars(layer).get(FROZEN_BY_PLAN, ()):
            vars(layer)[FROZEN_BY_PLAN] = vars(layer)[FROZEN_BY_PLAN] - {attribute}


def may_skip_backward(entry: Entry, for_good: bool) -> bool:
    # DDP fixes the set of tensors that it averages when it wraps the model: one that is frozen
    # after that raises, and one that is thawed after that makes the ranks drift apart silently.
    if entry.frozen_by_plan() and for_good:
        return True
    return not may_be_distributed() or (for_good and is_sharded(entry.tensor))


def needs_input_gradients(modules: Iterable[nn.Module]) -> bool:
    """Reentrant checkpointing trains a block only if its input requires a gradient."""
    for layer in (layer for module in modules for layer in module.modules()):
        for key in ("_gradient_checkpointing_func", "checkpoint_fn"):  # transformers', and torch's
            if getattr(vars(layer).get(key), "keywords", {}).get("use_reentrant"):
                return True
    return False


def check_thaws_are_averaged(to_thaw: Iterable[Entry]) -> None:
    if not may_be_distributed():
        return
    if unseen := [e.names[0] for e in to_thaw if e.frozen_by_plan() and not is_sharded(e.tensor)]:
        raise PlanError(
            f"{some(unseen)} cannot be thawed: a plan froze it before the process group existed, "
            "so DistributedDataParallel may not average its gradient, and the ranks "
            "would drift apart",
            "Call init_process_group before binding any plan to the model.",
        )
