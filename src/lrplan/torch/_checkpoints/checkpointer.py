"""What saving and loading remember between calls, and the step that prepares a load."""

from collections.abc import Callable
from typing import Any

import torch

from lrplan._run import Era
from lrplan.torch._checkpoints import placeholders
from lrplan.torch._params.freezing import Freezer
from lrplan.torch._params.groups import ParamGroups
from lrplan.torch._params.parts import copy_of
from lrplan.torch._ranks import local
from lrplan.torch._step.stepper import Stepper


class Checkpointer:
    def __init__(self, groups: ParamGroups, freezer: Freezer, stepper: Stepper) -> None:
        self.groups, self.stepper = groups, stepper
        self._freezer = freezer
        self.primed = False  # with placeholders, since the last real update
        self.placeholder_keys: set[str] = set()  # that the step of zeros added to the groups
        # Set by a trainer that can name a stock checkpoint's parameters.
        self.with_names: Callable[[Any], Any] | None = None
        self.loads = 0

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        return self.groups.optimizer

    def takes_the_step(self, era: Era, step: int) -> bool:
        """Make placeholders if this is a step of zeros. Before a real one, drop those there are."""
        state = self.optimizer.state
        if not state and self.groups.rates_were_zeroed():
            grads = [weight.grad for _, weight in self.groups.named_tensors()]
            if not any(grad is not None and local(grad).any() for grad in grads):
                self._prime(era, step)
                return True
        if self.primed:
            for weight in [
                weight for weight in state if placeholders.is_placeholder(state[weight])
            ]:
                del state[weight]
            self.drop_placeholder_keys()
            self.primed, self._freezer.due = False, 0
        return False

    def drop_placeholder_keys(self) -> None:
        for group in self.optimizer.param_groups:
            for key in self.placeholder_keys:
                group.pop(key, None)
        self.placeholder_keys = set()

    def _prime(self, era: Era, step: int) -> None:
        self.primed = True
        self._freezer.apply(era, step, for_a_load=True)
        for name, weight in self.groups.named_tensors():
            weight.grad = torch.zeros_like(weight) if era.group_of(name).ever_trains else None
        ratios, groups = dict(self.stepper.ratios), self.optimizer.param_groups
        before = list(map(copy_of, groups))
        self.stepper.update_all()
        self.stepper.ratios = ratios
        for group, was in zip(groups, before, strict=True):  # what it counted there is undone
            self.placeholder_keys |= group.keys() - was.keys()
            group.update({key: was[key] for key in was.keys() - {"params", "lr"}})
        for _, weight in self.groups.named_tensors():
            if weight in self.optimizer.state:
                placeholders.mark(self.optimizer.state[weight])
