"""The binding: it makes a torch optimizer obey a run, and counts its updates."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from lrplan._errors import PlanError
from lrplan._plan.files import PlanFile
from lrplan._run import Binding, Era, Run, controller_of
from lrplan.torch._checkpoints.checkpointer import Checkpointer
from lrplan.torch._checks import (
    check_not_under_deepspeed,
    check_plan_suits,
    check_shapes,
)
from lrplan.torch._lookout import Lookout
from lrplan.torch._params.freezing import Freezer
from lrplan.torch._params.groups import ParamGroups
from lrplan.torch._params.names import Modules
from lrplan.torch._ranks import AgreedEdits, RankCheck, mean_over_ranks
from lrplan.torch._step.stepper import Stepper


class TorchBinding(Binding):
    def __init__(self, run: Run, groups: ParamGroups, modules: Modules, stock: type) -> None:
        self.run, self.controller = run, controller_of(run)
        self.groups = groups
        self.freezer = Freezer(groups, modules)
        self.lookout, self._rank_check = Lookout(groups, self.freezer), RankCheck()
        self.stepper = Stepper(groups, stock)
        self.checkpointer = Checkpointer(groups, self.freezer, self.stepper)
        self.edits: AgreedEdits | None = None
        self.plan_defaults: Mapping[str, Any] = {}
        self._overruled: PlanError | None = None
        self._inspected = False
        self.check(self.controller.era)  # before anything has changed the optimizer

    def pickled(self) -> dict[str, Any]:
        kept: dict[str, Any] = {
            "run": self.run,
            "edits": self.edits and self.edits.pickled(),
            "plan_defaults": self.plan_defaults,
        }
        kept |= {"names": self.groups.names, "own_options": self.groups.own_options}
        kept |= {"first_values": self.checkpointer.first_values, "primed": self.checkpointer.primed}
        return {**kept, "ratios": self.stepper.ratios}

    @classmethod
    def unpickled(cls, data: dict[str, Any], optimizer: Any, stock: type) -> TorchBinding:
        self = cls(data["run"], ParamGroups(optimizer, data["names"]), Modules(), stock)
        self.edits = data["edits"] and AgreedEdits.unpickled(data["edits"])
        self.plan_defaults, self.freezer.is_a_copy = data["plan_defaults"], True
        self.groups.own_options, self.stepper.ratios = data["own_options"], data["ratios"]
        self.checkpointer.first_values, self.checkpointer.primed = (
            data["first_values"],
            data["primed"],
        )
        return self

    def check(self, era: Era) -> None:
        check_plan_suits(self.stepper.stock, self.groups.optimizer.param_groups[0], era)
        self.freezer.check(era)

    def apply(self) -> None:
        self.freezer.find_layers()
        try:
            self.groups.check_untouched()
        except PlanError as overruled:
            self._overruled = overruled  # the run has changed already, so the next step tells
        self._write()

    def rewrite(self) -> None:
        """Write everything anew, whatever has happened to the groups and tensors."""
        self.groups.forget()
        self._write()

    def _write(self) -> None:
        era, step = self.controller.era, self.controller.step
        if anew := self.groups.arrange(era, step):
            self.stepper.arrange()
        if turns := anew or step >= self.freezer.due:
            self.freezer.apply(era, step, self.checkpointer.primed)
            self._inspected = False
        self.groups.write(era, step, anew, turns or era.decay_is_scheduled)

    def mean_over_ranks(self, value: float) -> float:
        return mean_over_ranks(value, next(self.groups.named_tensors())[1].device)

    def trust_ratios(self) -> dict[str, float]:
        return {name: float(ratio) for name, ratio in self.stepper.ratios.items()}

    def before_update(self) -> bool:
        """Whether there is an update to apply."""
        era, step, groups = self.controller.era, self.controller.step, self.groups
        self.freezer.find_layers()
        if self.checkpointer.takes_the_step(era, step):
            return False
        overruled, self._overruled = self._overruled, None
        if overruled:
            raise overruled
        groups.check_untouched()
        if self.stepper.needs_closure:
            self.lookout.stand_down()
            return True
        if self.freezer.drop_gradients(era, step):
            self._inspected = False
        live = groups.optimizer.param_groups
        has_gradients = any(w.grad is not None for group in live for w in group["params"])
        self.lookout.due -= 1
        if not self._inspected or not has_gradients:
            check_not_under_deepspeed()
            check_shapes(groups, era)
            self.freezer.check(era)
            self._inspected, self.lookout.due = True, 0
        if self.lookout.due <= 0:
            self.lookout.look(era, step, has_gradients)
        if groups.left_out:
            self.lookout.notice_unfreezing()
        if has_gradients or self.freezer.waits():
            return True
        self.freezer.restore_gradients()
        self.lookout.step_without_gradients(era, step)
        return False

    def count(self) -> int:
        return self.controller.step

    def after_update(self) -> None:
        self.controller.set_step(self.controller.step + 1)
        self.freezer.restore_gradients()
        optimizer = self.groups.optimizer
        try:
            if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
                self.groups.check_untouched()
        finally:
            self._write()
        self._rank_check.after_update(self.controller)
        if self.edits and (text := self.edits.after_update()) is not None:
            watcher = self.edits.watcher
            if text != watcher.handled:
                watcher.handled = text
                self.controller.take_up_edit(PlanFile(watcher.path, text), self.plan_defaults)
        self.controller.warn_if_past_total()
