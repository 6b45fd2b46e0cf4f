"""Freezing and thawing tensors.

A frozen tensor's gradient is zeroed as it arrives, so it has no share in a clipped norm, and is
dropped before the update. Where it is safe, `requires_grad` is cleared too, which saves the work.
"""

import math
from collections.abc import Iterable, Mapping

from torch import Tensor, nn

from lrplan._errors import PlanError, quote, some, warn
from lrplan._run import Era
from lrplan.torch._params.groups import ParamGroups
from lrplan.torch._params.names import FROZEN_BY_PLAN, Modules, NamedTensor, layers_around
from lrplan.torch._ranks import is_sharded, may_be_distributed


class Freezer:
    def __init__(self, groups: ParamGroups, modules: Modules) -> None:
        self.modules = modules
        self.is_a_copy = False  # and has yet to find the copy of its model
        self.due = 0.0  # the update at which to apply again
        self._groups = groups
        self._frozen: list[int] = []
        # Those that the user froze, noted once training begins: sharding must be able to free them.
        self._left_out: dict[str, Tensor] = {}
        self._told_of_unfreezing = self._reached_frozen = False

    def _entries(self, held: Mapping[str, NamedTensor]) -> dict[str, NamedTensor]:
        """The tensors in the groups, each with its layers if the model still holds it."""
        return {
            name: held[name] if name in held and held[name].tensor is t else NamedTensor(t, [name])
            for name, t in self._groups.named_tensors()
        }

    def apply(self, era: Era, step: int, for_a_load: bool = False) -> None:
        planned = self._groups.planned
        self._frozen = [index for index, group in enumerate(planned) if group.frozen(step)]
        self.due = era.next_turn(step)
        # With nothing left to train, backward() itself would raise.
        may_skip = 0 < len(self._frozen) < len(planned) and not _needs_input_gradients(
            part for _, part in self.modules.parts() if isinstance(part, nn.Module)
        )
        held = self.modules.entries()
        entries = self._entries(held)
        for group in planned:
            for_good = not group.ever_trains
            for entry in map(entries.__getitem__, group.names):
                if not group.frozen(step):
                    _thaw(entry)
                    # Where the group holds a master copy, the model's own tensor is frozen too.
                    _thaw(held.get(entry.names[0], entry))
                    continue
                # A distributed checkpoint loads no state for what requires no gradient.
                skip = may_skip and (for_good or not for_a_load)
                skip = skip and not (self.is_a_copy and entry.tensor.requires_grad)
                _freeze(entry, skip and _may_skip_backward(entry, for_good))

    def find_layers(self) -> None:
        """Not while the copy is being made, as the model's may come later."""
        if self.is_a_copy:
            self.modules = Modules(layers_around(self._groups.named_tensors()))
            self.is_a_copy, self.due = False, 0

    def drop_gradients(self, era: Era, step: int) -> bool:
        """Also freezes tensors that have taken the place of frozen ones, and then says so."""
        self._reached_frozen = replaced = False
        for index in self._frozen:
            for weight in self._groups.optimizer.param_groups[index]["params"]:
                if weight.grad is not None:
                    self._reached_frozen = True
                    replaced = replaced or not _our_hooks(weight)
                    weight.grad = None
        if replaced:
            self.apply(era, step)
        return replaced

    def waits(self) -> bool:
        """Whether a step without gradients counts anyway, so that the count reaches a thaw."""
        all_frozen = len(self._frozen) == len(self._groups.planned)
        return all_frozen or (self._reached_frozen and self.due < math.inf)

    def inspect(self, era: Era) -> None:
        held = self.modules.entries()
        self._left_out = {name: held[name].tensor for name in self._groups.left_out if name in held}
        self.check_thaws(era)

    def notice_unfreezing(self) -> None:
        for name, tensor in self._left_out.items():
            if tensor.requires_grad and tensor.grad is not None and not self._told_of_unfreezing:
                self._told_of_unfreezing = True
                warn(
                    f"{quote(name)} now gets gradients, but it was frozen when the plan was bound "
                    "and is not trained. Let the plan freeze and thaw it, or pass it to "
                    "add_param_group with its name."
                )

    def check_thaws(self, era: Era) -> None:
        entries = self._entries(self.modules.entries()) if may_be_distributed() else {}
        to_thaw = (
            e for n, e in entries.items() if n in era.index_of and era.group_of(n).ever_trains
        )
        if unseen := [
            e.names[0] for e in to_thaw if e.frozen_by_plan() and not is_sharded(e.tensor)
        ]:
            raise PlanError(
                f"{some(unseen)} cannot be thawed: a plan froze it before the process group "
                "existed, so DistributedDataParallel may not average its gradient, and the ranks "
                "would drift apart",
                "Call init_process_group before binding any plan to the model.",
            )


def _zero_gradient(tensor: Tensor) -> None:
    if tensor.grad is not None:
        tensor.grad.zero_()


def _our_hooks(tensor: Tensor) -> list[int]:
    """Read off the tensor, so that a later plan can undo what an earlier one did."""
    hooks = tensor._post_accumulate_grad_hooks or {}
    return [key for key, hook in hooks.items() if hook is _zero_gradient]


def _freeze(entry: NamedTensor, skip_backward: bool) -> None:
    tensor = entry.tensor
    if not _our_hooks(tensor):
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


def _thaw(entry: NamedTensor) -> None:
    for key in _our_hooks(entry.tensor):
        del entry.tensor._post_accumulate_grad_hooks[key]
        entry.tensor.grad = None
    _require_grad(entry)


def _require_grad(entry: NamedTensor) -> None:
    if entry.frozen_by_plan():
        entry.tensor.requires_grad_(True)
    vars(entry.tensor).pop(FROZEN_BY_PLAN, None)
    for layer, attribute in entry.holders:
        if attribute in vars(layer).get(FROZEN_BY_PLAN, ()):
            vars(layer)[FROZEN_BY_PLAN] = vars(layer)[FROZEN_BY_PLAN] - {attribute}


def _may_skip_backward(entry: NamedTensor, for_good: bool) -> bool:
    # DDP fixes the set of tensors that it averages when it wraps the model: one that is frozen
    # after that raises, and one that is thawed after that makes the ranks drift apart silently.
    if entry.frozen_by_plan() and for_good:
        return True
    return not may_be_distributed() or (for_good and is_sharded(entry.tensor))


def _needs_input_gradients(modules: Iterable[nn.Module]) -> bool:
    """Reentrant checkpointing trains a block only if its input requires a gradient."""
    for layer in (layer for module in modules for layer in module.modules()):
        for key in ("_gradient_checkpointing_func", "checkpoint_fn"):  # transformers', and torch's
            if getattr(vars(layer).get(key), "keywords", {}).get("use_reentrant"):
                return True
    return False
