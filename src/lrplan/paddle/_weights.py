"""The tensors that a Paddle optimizer was bound to, and noticing when the model moves on."""

from dataclasses import replace
from typing import Any

from lrplan._errors import PlanError, quote, some, warn
from lrplan._run import Controller
from lrplan.paddle._names import describe, own_multiplier
from lrplan.paddle._statistics import check_statistics

_WALK_EVERY = 100  # calls of `step`


def gradient_of(tensor: Any) -> Any:
    """Fleet's mixed precision gathers gradients in `main_grad`, and leaves `grad` empty."""
    gathered = getattr(tensor, "main_grad", None)
    return tensor.grad if gathered is None else gathered


class Weights:
    def __init__(self, model: Any, tensors: dict[str, Any]) -> None:
        self.model, self.tensors = model, tensors
        self._calls = 0
        self._told: set[str] = set()

    def reached(self, controller: Controller) -> dict[str, Any]:
        """Those that have a gradient, and that the user has not frozen by now."""
        if self._calls % _WALK_EVERY == 0:
            self._compare_with_the_model()
            check_statistics(self.model, controller.era)
        self._calls += 1
        found = {
            name: tensor
            for name, tensor in self.tensors.items()
            if not tensor.stop_gradient and gradient_of(tensor) is not None
        }
        model = controller.era.model
        if any(model.by_name[name].frozen for name in found):
            # As in Paddle's own optimizers, what the user unfreezes trains.
            params = (replace(p, frozen=False) if p.name in found else p for p in model.params)
            controller.commit(controller.with_model(replace(model, params=tuple(params))))
        return found

    def _compare_with_the_model(self) -> None:
        try:
            now = describe(self.model)[1]
        except PlanError as refusal:  # of something that was set after binding
            self._tell_once(str(refusal))
            return
        bound = set(map(id, self.tensors.values()))
        new = [name for name, t in now.items() if id(t) not in bound and not t.stop_gradient]
        if new:
            self._tell_once(
                f"this optimizer does not train {some(new)}, which the model gained after the "
                "plan was bound. Bind the plan again, and give the new optimizer this one's "
                "state_dict()."
            )

    def _tell_once(self, message: str) -> None:
        if message not in self._told:
            self._told.add(message)
            warn(message)

    def check(self, name: str, controller: Controller) -> None:
        """Raise if this tensor cannot be updated as the plan says."""
        tensor, model = self.tensors[name], controller.era.model
        if tuple(tensor.shape) != model.by_name[name].shape:
            raise PlanError(
                f"{quote(name)} was resized from {model.by_name[name].shape} to "
                f"{tuple(tensor.shape)} after the plan was bound",
                "Bind the plan again, and load this optimizer's state with `on_load.reset`.",
            )
        if gradient_of(tensor).is_selected_rows():
            raise PlanError(
                f"{quote(name)} has a sparse gradient", "Build the layer with sparse=False."
            )
        own = own_multiplier(tensor)
        if own != model.multipliers.get(name, 1.0):
            raise PlanError(
                f"the learning_rate of {quote(name)} was set to {own} behind the plan's back",
                "Use optimizer.run.scale(factor, match=...).",
            )
