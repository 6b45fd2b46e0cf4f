"""Keeping a run and a Keras optimizer's variables, which a compiled step updates, in agreement."""

from typing import Any

import keras

from lrplan._checkpoints import fingerprint
from lrplan._errors import PlanError
from lrplan._run import Binding, Controller, Era
from lrplan._updates import rules


class KerasBinding(Binding):
    def __init__(self, optimizer: Any, controller: Controller, names: list[str]) -> None:
        self.optimizer, self.controller, self.names = optimizer, controller, tuple(names)
        self.model: Any = lambda: None
        self._compiled_for: object = None

    def synchronise(self) -> None:
        # During `fit` on JAX the values live outside the variables, until the model is asked.
        if sync := getattr(self.model(), "jax_state_sync", None):
            sync()
        if self.optimizer._step._value is None:
            raise PlanError(
                "fit holds the optimizer's state", "Reach the run as self.model.optimizer.run."
            )

    def read_step(self) -> int:
        self.synchronise()
        return int(self.optimizer._step.numpy())

    def check(self, era: Era) -> None:
        if rules.moment_names(era.optimizer) != self.optimizer._keys:
            raise PlanError(
                "momentum cannot be added to or taken from a Keras optimizer that is built",
                "Compile the model with a new optimizer, and load its weights file.",
                ("optimizer",),
            )

    def apply(self) -> None:
        self.synchronise()
        era = self.controller.era
        self.optimizer._step.assign(self.controller.step)
        self.optimizer._factors.assign([era.group_of(name).factor for name in self.names])
        curves = fingerprint.of_curves(era), era.optimizer
        if self._compiled_for not in (None, curves) and keras.backend.backend() == "jax":
            import jax

            jax.clear_caches()  # the curves are compiled into the training step
        self._compiled_for = curves

    def trust_ratios(self) -> dict[str, float]:
        self.synchronise()
        ratios, counts = (
            v.numpy().tolist() for v in (self.optimizer._ratios, self.optimizer._counts)
        )
        return {
            n: ratio for n, ratio, count in zip(self.names, ratios, counts, strict=True) if count
        }
