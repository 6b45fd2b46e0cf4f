"""The binding: it makes a torch optimizer obey a run, and counts its updates."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from lrplan._errors import PlanError
from lrplan._plan.files import PlanFile
from lrplan._run import Binding, Controller, Era, Run, controller_of, run_for
from lrplan.torch._checkpoints.checkpointer import Checkpointer
from lrplan.torch._checks import check_plan_suits
from lrplan.torch._deepspeed.engine import Engine, check_not_under_deepspeed
from lrplan.torch._lookout import Lookout
from lrplan.torch._monitor import Meter
from lrplan.torch._obedience import check_obeys, check_rates, steps_across
from lrplan.torch._params.freezing import Freezer
from lrplan.torch._params.groups import ParamGroups
from lrplan.torch._params.names import Modules
from lrplan.torch._params.stages import check_is_no_stage
from lrplan.torch._params.tensors import TensorWatch
from lrplan.torch._ranks import AgreedEdits, RankCheck, mean_of_some_ranks, mean_over_ranks
from lrplan.torch._step.devices import follow_replacements
from lrplan.torch._step.graphs import CaptureWatch, refuse_capture
from lrplan.torch._step.members import stepper_for
from lrplan.torch._step.witness import Witness
from lrplan.torch._trial import Conduct


class TorchBinding(Binding):
    """A signal handler may change the run, and Ctrl-C may strike, between any two lines of a step.

    So a change only marks the groups as stale while they are in use, and whatever was cut short is
    done again before the next update.
    """

    def __init__(
        self, run: Run, groups: ParamGroups, modules: Modules, stock: type, conduct: Conduct
    ) -> None:
        self.run, self.controller = run, controller_of(run)
        self.groups, self.conduct = groups, conduct
        self.freezer = Freezer(groups, modules)
        self.lookout, self._rank_check = Lookout(groups, self.freezer), RankCheck()
        self.stepper = stepper_for(groups, stock, conduct.prepares_closure)
        self.checkpointer = Checkpointer(groups, self.freezer, self.stepper)
        self.meter = Meter(groups)
        self.edits: AgreedEdits | None = None
        self.engine: Engine | None = None
        self.plan_defaults: Mapping[str, Any] = {}
        self._tensors = TensorWatch(groups, self.stepper.has_known_moments)
        self._witness, self._captures = Witness(), CaptureWatch(groups)
        self._overruled: PlanError | None = None
        self._inspected = False
        self._busy = False  # the groups are in use
        self._stale = False  # the run has moved on since they were written
        self._torn = False  # they are half written
        self._holding = False  # a wrapper has yet to read the rates of this update
        self._began = 0  # the count before this update
        self._under_way = False  # too far on for a change to reach it
        self.check(self.controller.era)  # before anything has changed the optimizer

    def pickled(self) -> dict[str, Any]:
        kept: dict[str, Any] = {
            "run": self.run,
            "edits": self.edits and self.edits.pickled(),
            "plan_defaults": self.plan_defaults,
        }
        kept |= {"names": self.groups.names, "groups": self.groups.pickled()}
        kept |= {"conduct": self.conduct._asdict(), "primed": self.checkpointer.primed}
        kept |= {"placeholder_keys": self.checkpointer.placeholder_keys}
        return {**kept, "ratios": self.stepper.ratios, "monitor": self.meter.interval}

    @classmethod
    def unpickled(cls, data: dict[str, Any], optimizer: Any, stock: type) -> TorchBinding:
        era = controller_of(data["run"]).era
        groups = ParamGroups(optimizer, data["names"], attached=bool(era.model.algorithm))
        groups.unpickle(data, era)
        self = cls(data["run"], groups, Modules(), stock, Conduct(**data.get("conduct", {})))
        self.edits = data["edits"] and AgreedEdits.unpickled(data["edits"])
        self.plan_defaults, self.freezer.is_a_copy = data["plan_defaults"], True
        self.stepper.ratios, self.checkpointer.primed = data["ratios"], data["primed"]
        self.checkpointer.placeholder_keys = data.get("placeholder_keys", set())
        self.meter.interval = data.get("monitor", 0)
        return self

    def check(self, era: Era) -> None:
        if self.engine:
            self.engine.check(era)
        check_plan_suits(self.stepper.stock, self.groups, era)
        check_obeys(self.conduct, self.groups, era)
        self._check_model(era)

    def _check_model(self, era: Era) -> None:
        self.freezer.check(era)
        if not self.groups.is_stage:
            check_is_no_stage(self.freezer.modules, era)

    def check_adjustment(self, era: Era, factors: Mapping[int, float]) -> None:
        check_rates(self.conduct, self.groups, era, steps_across(era), factors)

    def read_step(self) -> int | None:
        return self._began + 1 if self._under_way else None

    def apply(self) -> None:
        self._stale = True
        if not (self._busy or self.groups.set_aside):
            self._catch_up(checking=True)

    def rewrite(self) -> None:
        """Write everything anew, whatever has happened to the groups and tensors."""
        self._stale = self._torn = True
        self._catch_up(checking=False)

    def restart(self, controller: Controller, edits: AgreedEdits | None) -> None:
        """Obey another run from here on. The moments stay."""
        self.check(controller.era)
        self.controller.binding, controller.binding = Binding(), self
        self.run, self.controller, self.edits = run_for(controller), controller, edits
        self.rewrite()

    def _catch_up(self, checking: bool) -> None:
        while self._stale or self._torn:
            try:
                self._busy = True
                if self._torn:
                    self.groups.forget()
                elif checking:
                    self._note_overruling()
                self._torn, self._stale = True, False
                self._write()
                self._torn = False
            finally:
                self._busy = False

    def _note_overruling(self) -> None:
        self.freezer.find_layers()
        try:
            self.groups.check_untouched()
        except PlanError as overruled:
            self._overruled = overruled  # the run has changed already, so the next step tells

    def _tell_of_overruling(self) -> None:
        overruled, self._overruled = self._overruled, None
        if overruled:
            raise overruled

    def _write(self) -> None:
        era, step = self.controller.era, self.controller.step
        if anew := self.groups.arrange(era, step):
            self.stepper.arrange()
            self._tensors.arrange()
        if turns := anew or step >= self.freezer.due:
            self.freezer.apply(era, step, self.checkpointer.primed)
            self._captures.note(self.freezer.held_names())
            self._inspected = False
        self.groups.write(era, step, anew, turns)
        if self.engine:
            self.engine.write()

    def mean_over_ranks(self, value: float) -> float:
        return mean_over_ranks(value, next(self.groups.named_tensors())[1].device)

    def mean_of_other_ranks(self) -> float | None:
        return mean_of_some_ranks(None, next(self.groups.named_tensors())[1].device)

    def trust_ratios(self) -> dict[str, float]:
        return {name: float(ratio) for name, ratio in self.stepper.ratios.items()}

    def follow_model(self) -> bool:
        """Take the tensors that a move of the model has put in place of ours, if there are any."""
        era, step = self.controller.era, self.controller.step
        if moved := follow_replacements(self.groups, self.freezer.modules, era, self.stepper.stock):
            self.freezer.apply(era, step, self.checkpointer.primed)
        self.stepper.arrange()
        return moved

    def before_sweep(self) -> None:
        """The range test moves the weights without `step`, and so without its checks."""
        if self.engine and self.engine.holds_weights:
            raise PlanError(
                "DeepSpeed has taken this optimizer's weights, so the range test cannot move them",
                "Call find before deepspeed.initialize.",
            )
        self.follow_model()
        self._tensors.checked(self.freezer.modules)

    def before_update(self, has_closure: bool) -> bool:
        """Whether there is an update to apply. With a closure, its gradients are yet to come."""
        refuse_capture()
        self._under_way = False
        self.groups.show_all()
        self._catch_up(checking=True)
        try:
            self._busy = True
            return self._prepare(has_closure)
        finally:
            self._busy = False
            self._catch_up(checking=False)

    def _prepare(self, has_closure: bool) -> bool:
        era, step, groups = self.controller.era, self.controller.step, self.groups
        self._began = step
        self.freezer.find_layers()
        if self.checkpointer.takes_the_step(era, step):
            return False
        self._tell_of_overruling()
        groups.check_untouched()
        check_rates(self.conduct, groups, era, [step])
        if self.engine and self.engine.holds_weights:
            self.freezer.drop_gradients(era, step)
            return True
        weights = self._tensors.checked(self.freezer.modules)
        if self.freezer.drop_gradients(era, step):
            self._inspected = False
        if has_closure:
            self._witness.weight = weights[-1]
            self.lookout.stand_down()
            return True
        self._witness.weight = next((w for w in reversed(weights) if w.grad is not None), None)
        has_gradients = self._witness.weight is not None
        self.lookout.due -= 1
        if not self._inspected or not has_gradients:
            if self.follow_model():
                return self._prepare(has_closure)
            if not self.engine:
                check_not_under_deepspeed()
            self._tensors.check_none_is_flattened()
            self._check_model(era)
            self._captures.check(self.freezer.held_names())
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

    @contextmanager
    def holding_rates(self) -> Iterator[None]:
        """For a wrapper that reads the rates: they stay the update's, and no frozen group shows."""
        if self._holding:
            yield
            return
        try:
            self._holding = True
            self.groups.hide_frozen()
            yield
        finally:
            self._holding = False
            self.groups.show_all()
            self._catch_up(checking=True)

    def count(self) -> int:
        return self.controller.step

    def begin(self, has_closure: bool) -> None:
        """The user's pre-hooks have run. From here on, a change belongs to the next update."""
        if self.stepper.has_hooks():
            self._stale = True
            self._catch_up(checking=True)
            self._tell_of_overruling()
        if self.meter.interval:
            self.meter.begin(self.controller)
            if not has_closure:
                self.meter.read_gradients()
        self._witness.look()
        # The user's own code runs in a closure, and may read and change the run as ever.
        self._busy = self._under_way = not has_closure

    def end(self, finished: bool) -> None:
        """Count the update, if it `finished` or moved the weights. It may be called twice."""
        self.groups.show_all()
        if finished or self._witness.has_moved():
            self._stale = True
            self.controller.set_step(self._began + 1)
        elif not self._stale:
            self.controller.set_step(self._began)
        self._busy = self._under_way = False

    def after_update(self) -> None:
        """The user's post-hooks have run, or something has raised."""
        self._busy = self._under_way = False
        self._witness.forget()
        self.freezer.restore_gradients()
        if self._holding:
            self.groups.hide_frozen()
        else:
            self._catch_up(checking=self.stepper.has_hooks())
        if self.meter.interval:
            self.meter.end(self.controller)
        if self.controller.step == self._began:
            return
        self.lookout.note_update()
        self._rank_check.after_update(self.controller, self.groups.is_stage)
        if self.edits and (text := self.edits.after_update()) is not None:
            watcher = self.edits.watcher
            if text != watcher.handled:
                watcher.handled = text
                edited = PlanFile(watcher.path, text, overridden=watcher.overridden)
                self.controller.take_up_edit(edited, self.plan_defaults)
        self.controller.warn_if_past_total()
        self._tell_of_overruling()
