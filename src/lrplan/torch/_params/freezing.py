"""The freezer: which tensors and layers a plan holds at each update."""

import contextlib
import math
import weakref
from collections.abc import Collection, Iterator, Mapping

from torch import Tensor, nn

from lrplan._errors import PlanError, some, warn
from lrplan._run import Era
from lrplan.torch._params.claims import Asked, Claim, ddp_may_have_missed, layers_with_statistics
from lrplan.torch._params.groups import ParamGroups
from lrplan.torch._params.holds import Hold, hold_tensor, is_held
from lrplan.torch._params.names import Modules, NamedTensor, layers_around
from lrplan.torch._ranks import is_sharded, may_be_distributed


class Freezer:
    def __init__(self, groups: ParamGroups, modules: Modules) -> None:
        self.modules, self.claim = modules, Claim(modules, self.asked)
        self.is_a_copy = False  # and has yet to find the copy of its model
        self.may_skip = True  # until a layer is seen to need the gradient of its input
        self.due = 0.0  # the update at which to apply again
        self._groups = groups
        self._frozen: list[int] = []
        self._asked: dict[str, Hold] = {}
        self._asked_of_layers: weakref.WeakKeyDictionary[nn.Module, Hold] = (
            weakref.WeakKeyDictionary()
        )
        self._shared: set[int] = set()  # frozen here, but trained by a rival
        self._hidden: list[tuple[Tensor, Tensor]] = []
        self._reached_frozen = False

    def _entries(self, held: Mapping[str, NamedTensor]) -> dict[str, NamedTensor]:
        """The tensors in the groups, each with its layers if the model still holds it."""
        return {
            name: held[name]
            if name in held and held[name].tensor is t
            else NamedTensor(t, names=[name])
            for name, t in self._groups.named_tensors()
        }

    def asked(self) -> Asked:
        """What this plan alone would do to each tensor and layer, by its id."""
        asked = {id(layer): hold for layer, hold in self._asked_of_layers.items()}
        with contextlib.suppress(PlanError):  # groups that were tampered with: its own step tells
            asked |= {id(t): self._asked.get(n, Hold.NONE) for n, t in self._groups.named_tensors()}
        return asked

    def apply(self, era: Era, step: int, for_a_load: bool = False) -> None:
        planned = self._groups.planned
        self._frozen = [index for index, group in enumerate(planned) if group.frozen(step)]
        self.due = era.next_turn(step)
        # With nothing left to train, backward() itself would raise.
        may_skip = self.may_skip and 0 < len(self._frozen) < len(planned) and not self.is_a_copy
        may_skip = may_skip and not any(map(_needs_input_gradients, self.modules.layers()))
        held = self.modules.entries()
        entries, self._asked = self._entries(held), {}
        for group in (planned[index] for index in self._frozen):
            for_good = not group.ever_trains
            # A distributed checkpoint loads no state for what requires no gradient.
            skip = may_skip and (for_good or not for_a_load)
            for name in group.names:
                safe = skip and _may_skip_backward(entries[name], for_good)
                self._asked[name] = Hold.SKIP if safe else Hold.ZERO
        self._asked_of_layers.clear()
        in_the_plan = {name: entry for name, entry in held.items() if name in era.index_of}
        layers = layers_with_statistics(self.modules, in_the_plan)
        for layer, names in layers.items():
            if era.holds_statistics(names, step):
                self._asked_of_layers[layer] = Hold.ZERO
            elif any(name in entries and name not in self._asked for name in names):
                self._asked_of_layers[layer] = Hold.NONE
        self._shared = self.claim.settle(entries, layers)
        # Where a group holds a master copy, the model's own tensor was frozen before it.
        for name, entry in entries.items():
            if name in held and held[name] is not entry and name not in self._asked:
                hold_tensor(held[name], Hold.NONE)

    def stop_skipping(self, era: Era, step: int) -> None:
        """From here on, frozen tensors keep their backward pass."""
        self.may_skip = False
        self.apply(era, step)

    def find_layers(self) -> None:
        """Not while the copy is being made, as the model's may come later."""
        if self.is_a_copy:
            self.modules = self.claim.modules = Modules(layers_around(self._groups.named_tensors()))
            self.is_a_copy, self.due = False, 0

    def drop_gradients(self, era: Era, step: int) -> bool:
        """Before an update. Says whether it had to look at the tensors anew."""
        self.claim.steps += 1
        if anew := self.claim.is_retired:
            self.claim.is_retired = False
            trained = ((n, t) for n, t in self._groups.named_tensors() if n not in self._asked)
            if missed := [name for name, tensor in trained if is_held(tensor)]:
                warn(
                    f"a later plan had frozen {some(missed)}, which misses this update and trains "
                    "from the next. Bind both plans before either takes a step."
                )
        reached = [w for w in self._frozen_tensors() if w.grad is not None] if self._frozen else []
        self._reached_frozen = bool(reached)
        # Tensors that took the place of frozen ones are not held yet.
        if anew := anew or any(not is_held(w) and id(w) not in self._shared for w in reached):
            self.apply(era, step)
        for weight in reached:
            if weight.grad is not None and not is_held(weight):
                self._hidden.append((weight, weight.grad))
            weight.grad = None
        return anew

    def _frozen_tensors(self) -> Iterator[Tensor]:
        groups = self._groups.optimizer.param_groups
        return (weight for index in self._frozen for weight in groups[index]["params"])

    def hide_gradients(self) -> None:
        """Keep `zero_grad` from what another plan trains, unless that plan has yet to begin."""
        if self._shared and (
            self.claim.steps <= 1 or any(rival.steps for rival in self.claim.rivals)
        ):
            for weight in self._frozen_tensors():
                if weight.grad is not None and not is_held(weight):
                    self._hidden.append((weight, weight.grad))
                    weight.grad = None

    def restore_gradients(self) -> None:
        while self._hidden:
            weight, grad = self._hidden.pop()
            weight.grad = grad

    def held_names(self) -> Collection[str]:
        return self._asked.keys()

    def skips(self) -> bool:
        return Hold.SKIP in self._asked.values()

    def waits(self) -> bool:
        """Whether a step without gradients counts anyway, so that the count reaches a thaw."""
        all_frozen = len(self._frozen) == len(self._groups.planned)
        return all_frozen or (self._reached_frozen and self.due < math.inf)

    def check(self, era: Era) -> None:
        if not may_be_distributed() and not era.request.plan.freeze_stats:
            return
        held = self.modules.entries()
        to_thaw = ((n, e) for n, e in self._entries(held).items() if n in era.index_of)
        if unseen := [
            n for n, e in to_thaw if era.group_of(n).ever_trains and ddp_may_have_missed(e)
        ]:
            raise PlanError(
                f"{some(unseen)} cannot be thawed: a plan froze it before the process group "
                "existed, so DistributedDataParallel may not average its gradient, and the ranks "
                "would drift apart",
                "Call init_process_group before binding any plan to the model.",
            )
        if era.request.plan.freeze_stats and not self.is_a_copy:
            with era.request.plan._located():
                _check_layers_are_in_reach(self.modules, held)


def _check_layers_are_in_reach(modules: Modules, held: Mapping[str, NamedTensor]) -> None:
    bare = [name for name, entry in held.items() if "norm" in entry.kinds and not entry.holders]
    if bare:
        reason = f"needs the layer of {some(bare)}, but only tensors were bound"
        raise PlanError(reason, "Pass the model, or its modules.", ("freeze_stats",))
    for layer, names in layers_with_statistics(modules, held).items():
        if "forward" in vars(layer):
            reason = f"cannot reach the layer of {some(names)}, whose `forward` was replaced"
            raise PlanError(reason, "Call eval() on that layer yourself.", ("freeze_stats",))


def _may_skip_backward(entry: NamedTensor, for_good: bool) -> bool:
    # DDP fixes the set of tensors that it averages when it wraps the model: one that is frozen
    # after that raises, and one that is thawed after that makes the ranks drift apart silently.
    if entry.frozen_by_plan() and for_good:
        return True
    return not may_be_distributed() or (for_good and is_sharded(entry.tensor))


def _needs_input_gradients(layer: nn.Module) -> bool:
    """Reentrant checkpointing trains a block only if its input requires a gradient."""
    keys = ("_gradient_checkpointing_func", "checkpoint_fn")  # transformers', and torch's
    return any(getattr(vars(layer).get(k), "keywords", {}).get("use_reentrant") for k in keys)
