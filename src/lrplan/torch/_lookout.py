"""Noticing, once training runs, that the model is no longer the one that was bound."""

import functools
import traceback
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lrplan._errors import PlanError, quote, some, warn
from lrplan._rates.traced import is_steady
from lrplan._run import Era
from lrplan.torch._params.freezing import Freezer
from lrplan.torch._params.groups import ParamGroups
from lrplan.torch._params.holds import add_gradient_hook
from lrplan.torch._ranks import local

STEPS_BETWEEN_LOOKS = 48
_TICKS_BETWEEN_SUMS = 30
_MOVED = "the weights move while the run stays at update {:,}, so its rates never change"
_COUNT_THEM = (
    "Let `optimizer.step()` find the gradients. If hooks apply the updates during the backward "
    "pass, call `optimizer.run.advance()` once for each."
)


class Lookout:
    def __init__(self, groups: ParamGroups, freezer: Freezer) -> None:
        self.due = 0  # steps until the next look
        self._groups, self._freezer = groups, freezer
        self._told: set[str] = set()
        self._left_out: dict[str, Tensor] = {}  # not before training: sharding must free them
        self._examined: set[str] = set()
        self._checkpointed: dict[str, Tensor] = {}
        self._hooks: list[Any] = []
        self._last: tuple[Tensor | None, object] = (None, None)
        self._ticks, self._sums, self._moves, self._at = 0, [0.0], 0, -1

    def look(self, era: Era, step: int, has_gradients: bool) -> None:
        """Compare the model with the groups, while the gradients of an update are there."""
        self.stand_down()
        self.due = STEPS_BETWEEN_LOOKS
        self._check_checkpointed(era, step)
        if self._freezer.held_names():
            self._await_step()
        ours, found = dict(self._groups.named_tensors()), list(self._freezer.modules.walk())
        known = set(map(id, ours.values()))
        self._left_out = {n: t for n, t, *_ in found if n in era.index_of and n not in ours}
        strangers = [(n, t) for n, t, *_ in found if id(t) not in known and t.grad is not None]
        idle = {
            n: t for n, t in ours.items() if t.grad is None and not era.group_of(n).frozen(step)
        }
        if strangers:
            in_model = {id(tensor) for _, tensor, *_ in found}
            gone = {
                n: t
                for n, t in ours.items()
                if id(t) not in in_model and not era.group_of(n).frozen(step)
            }
            self._check_strangers(era, [name for name, _ in strangers], self._unfed(gone))
        for name, tensor, layer, _ in found if idle and has_gradients else ():
            if (
                layer
                and idle.get(name) is tensor
                and tensor.requires_grad
                and name not in self._examined
            ):
                self._examined.add(name)
                note = functools.partial(self._checkpointed.__setitem__, name, tensor)
                self._hooks.append(layer.register_forward_pre_hook(_WhenCheckpointed(note)))
                self.due = 0

    def look_a_last_time(self, era: Era) -> None:
        """Before an engine takes the gradients out of sight."""
        self.stand_down()
        ours = dict(self._groups.named_tensors())
        known, found = set(map(id, ours.values())), list(self._freezer.modules.walk())
        strangers = [name for name, t, *_ in found if id(t) not in known and t.requires_grad]
        in_model = {id(tensor) for _, tensor, *_ in found}
        self._check_strangers(era, strangers, [n for n, t in ours.items() if id(t) not in in_model])

    def _unfed(self, gone: dict[str, Tensor]) -> list[str]:
        """Of tensors outside the model, those that get no gradients. A master copy gets them."""
        grads = {name: tensor.grad for name, tensor in gone.items() if tensor.grad is not None}
        unfed = [name for name in gone if name not in grads]
        # `model.zero_grad()` leaves the last gradient on a tensor that the model has let go.
        before, self._last = self._last, (None, None)
        if grads:
            grad = next(iter(grads.values()))
            size = local(grad).abs().sum(dtype=torch.float32).item()
            self._last = (grad, (size, grad._version if size else 0))
            unfed += list(grads) if before[0] is grad and before[1] == self._last[1] else []
        return unfed

    def _check_strangers(self, era: Era, strangers: list[str], gone: list[str]) -> None:
        others = {name for _, param in era.model.others for name in param._names}
        new = [name for name in strangers if name not in era.model.by_name and name not in others]
        replaced = [name for name in strangers if name in gone]
        if stale := replaced or (new and gone):
            raise PlanError(
                f"the model no longer uses the optimizer's tensors for {some(stale)}, so they "
                "would never train",
                "Build the optimizer after fully_shard, after replacing layers, and before any "
                "forward pass of a sharded model. To go on, load this one's state into a new one.",
            )
        if new := [name for name in new if name not in self._told]:
            self._told.update(new)
            warn(
                f"{some(new)} joined the model after the plan was bound, and gets gradients, but "
                "this optimizer does not train it. Pass it to add_param_group with its name."
            )

    def _check_checkpointed(self, era: Era, step: int) -> None:
        """Under reentrant checkpointing, a layer gets a gradient only if its input needs one."""
        cut_off = [name for name, tensor in self._checkpointed.items() if tensor.grad is None]
        self._checkpointed.clear()
        if cut_off and self._freezer.skips():
            self._freezer.stop_skipping(era, step)
            self._examined.difference_update(cut_off)
            warn(
                f"checkpointing cut {some(cut_off)} off from its gradient, as the plan froze what "
                "feeds it. From here on frozen layers keep their backward pass, so that it trains. "
                "Pass use_reentrant=False to checkpoint, and it misses no update."
            )
        elif cut_off:
            warn(
                f"{some(cut_off)} does not train: it runs under reentrant checkpointing, and its "
                "input requires no gradient. Pass use_reentrant=False to checkpoint."
            )

    def notice_unfreezing(self) -> None:
        for name, tensor in self._left_out.items():
            if tensor.requires_grad and tensor.grad is not None:
                self._left_out = {}
                if "" not in self._told:
                    self._told.add("")
                    warn(
                        f"{quote(name)} now gets gradients, but it was frozen when the plan was "
                        "bound and is not trained. Let the plan freeze and thaw it, or pass it to "
                        "add_param_group with its name."
                    )

    def step_without_gradients(self, era: Era, step: int) -> None:
        if self._weights_move(step) and not is_steady(era):
            raise PlanError(_MOVED.format(step), _COUNT_THEM)

    def note_update(self) -> None:
        """So that rolling back to one checkpoint again and again is not taken for a standstill."""
        self._at = -1

    def await_first_step(self, count: Callable[[], int]) -> None:
        self._count = weakref.WeakMethod(count)
        self._await_step()
        weakref.finalize(self, _remove, self._hooks)

    def _await_step(self) -> None:
        """While `step` is not called, only the backward passes tell that training is on."""
        lookout = weakref.ref(self)

        def after_backward(tensor: Tensor) -> None:
            if (self := lookout()) and (count := self._count()) and self._weights_move(count()):
                self.stand_down()
                said = f"{_MOVED.format(count())}: `optimizer.step()` is not called. {_COUNT_THEM}"
                if held := self._freezer.held_names():
                    said += (
                        " If another optimizer has taken over, `del` this one: until then its plan "
                        f"holds {some(held)} frozen, and zeroes their gradients."
                    )
                warn(said)

        self._hooks += [add_gradient_hook(tensor, after_backward) for tensor in self._samples()]

    def stand_down(self) -> None:
        _remove(self._hooks)

    def _samples(self) -> list[Tensor]:
        trained = [t for _, t in self._groups.named_tensors() if t.requires_grad and not t.is_meta]
        return trained[:: max(len(trained) // 2, 1)][:2] + trained[-1:]

    def _weights_move(self, step: int) -> bool:
        """Twice in a row, so that loading weights is not taken for training."""
        if step != self._at:
            self._at, self._ticks, self._moves = step, 0, 0
        self._ticks += 1
        if self._ticks % _TICKS_BETWEEN_SUMS or self._freezer.claim.rivals:
            return False
        sums = [
            local(tensor.detach()).abs().sum(dtype=torch.float32).item()
            for tensor in self._samples()
        ]
        moved = self._ticks > _TICKS_BETWEEN_SUMS and sums != self._sums
        self._sums, self._moves = sums, self._moves + 1 if moved else 0
        return self._moves >= 2


def _remove(hooks: list[Any]) -> None:
    while hooks:
        hooks.pop().remove()


class _WhenCheckpointed:
    """A hook for one forward pass. A copy of it does nothing."""

    def __init__(self, call: Callable[[], None] = lambda: None) -> None:
        self._call = call

    def __reduce__(self) -> tuple[Any, ...]:
        return _WhenCheckpointed, ()

    def __call__(self, layer: nn.Module, arguments: Any) -> None:
        if not torch.compiler.is_compiling() and not torch.is_grad_enabled() and layer.training:
            callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
            if "torch.autograd.function" in callers:
                self._call()
