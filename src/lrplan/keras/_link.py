"""Keeping a run and a Keras optimizer's variables, which a compiled step updates, in agreement."""

from __future__ import annotations

from typing import Any

import keras

from lrplan._errors import PlanError
from lrplan._run import updates
from lrplan._run.binding import Binding
from lrplan._run.era import Era
from lrplan._run.rows import fingerprint
from lrplan._run.timeline import Timeline


class Link(Binding):
    def __init__(self, optimizer: Any, names: list[str]) -> None:
        self.optimizer, self.names = optimizer, tuple(names)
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

    def pull(self, line: Timeline) -> None:
        self.synchronise()
        line.step = int(self.optimizer._step.numpy())
        self.optimizer.run._notice_overrun()

    def approve(self, era: Era) -> None:
        if updates.moment_names(era.brief.plan.optimizer) != self.optimizer._keys:
            raise PlanError(
                "momentum cannot be added to or taken from a Keras optimizer that is built",
                "Compile the model with a new optimizer, and load its weights file.",
                ("optimizer",),
            )

    def push(self) -> None:
        self.synchronise()
        line = self.optimizer.run._timeline
        self.optimizer._step.assign(line.step)
        self.optimizer._factors.assign([line.era.group_of(name).factor for name in self.names])
        course = fingerprint(line.era), line.era.brief.plan.optimizer
        if self._compiled_for not in (None, course) and keras.backend.backend() == "jax":
            import jax

            jax.clear_caches()  # the curves are compiled into the training step
        self._compiled_for = course

    def trust_ratios(self) -> dict[str, float]:
        self.synchronise()
        era = self.optimizer.run._timeline.era
        ratios, counts = (
            v.numpy().tolist() for v in (self.optimizer._ratios, self.optimizer._counts)
        )
        rows = zip(self.names, ratios, counts, strict=True)
        return {
            n: ratio for n, ratio, count in rows if count and era.group_of(n).track.settings.trust
        }
