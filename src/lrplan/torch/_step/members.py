"""Stepping a combined optimizer: each member as it would be stepped alone."""

from collections.abc import Callable
from typing import Any

from lrplan._errors import PlanError
from lrplan.torch._combined import Combined
from lrplan.torch._params.groups import ParamGroups
from lrplan.torch._step.stepper import Stepper


def stepper_for(groups: ParamGroups, stock: type, prepares_closure: bool) -> Stepper:
    if isinstance(groups.optimizer, Combined):
        return CombinedStepper(groups)
    return Stepper(groups, stock, prepares_closure)


class CombinedStepper(Stepper):
    def __init__(self, groups: ParamGroups) -> None:
        super().__init__(groups, Combined, prepares_closure=False)
        self._steppers = {
            label: Stepper(groups.of_member(member, []), type(member), prepares_closure=False)
            for label, member in self._combined().members.items()
        }
        self.is_third_party = any(each.is_third_party for each in self._steppers.values())
        self.has_known_moments = all(each.has_known_moments for each in self._steppers.values())

    def _combined(self) -> Any:
        return self._groups.optimizer

    def arrange(self) -> None:
        super().arrange()
        combined = self._combined()
        combined.lend_to_all()
        # The last group moves last, as the witness expects.
        self._places = dict(sorted(combined.places().items(), key=lambda item: item[1][-1]))
        self._views = {}
        for label, places in self._places.items():
            member = combined.members[label]
            self._views[label] = view = self._groups.of_member(member, places)
            self._steppers[label] = Stepper(view, type(member), prepares_closure=False)
            self._steppers[label].arrange()

    def update(self, closure: Any = None, *arguments: Any, **keywords: Any) -> None:
        """The closure has been called. A second call would change the other members' gradients."""
        if arguments or keywords:
            raise PlanError(
                "`step` of several optimizers takes no argument but a closure",
                "Attach the one that needs more on its own.",
            )
        self._in_turn(self._with_hooks)

    def update_all(self, *arguments: Any, **keywords: Any) -> None:
        self._in_turn(lambda _, stepper: stepper.update_all())

    def _in_turn(self, update: Callable[[Any, Stepper], object]) -> None:
        combined, resting = self._combined(), set(self._groups.resting)
        for label, places in self._places.items():
            stepper, view = self._steppers[label], self._views[label]
            view.resting = [at for at, place in enumerate(places) if place in resting]
            stepper.ratios, view.set_aside = self.ratios, None
            member = combined.lend(label)
            try:
                update(member, stepper)
            finally:
                combined.take_back(label)

    @staticmethod
    def _with_hooks(member: Any, stepper: Stepper) -> None:
        """Those that the user gave the member. Global ones run once, for the whole."""
        own = {} if stepper.runs_its_own_hooks else vars(member)
        for hook in own.get("_optimizer_step_pre_hooks", {}).values():
            hook(member, (member,), {})
        stepper.update()
        for hook in own.get("_optimizer_step_post_hooks", {}).values():
            hook(member, (member,), {})
