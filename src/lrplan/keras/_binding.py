"""Keeping a run and a Keras optimizer's variables, which a compiled step updates, in agreement."""

import zlib
from typing import Any

import keras
import numpy as np

from lrplan._checkpoints import fingerprint, packed
from lrplan._errors import PlanError, warn
from lrplan._parameters.param import Model
from lrplan._run import Binding, Controller, Era
from lrplan._updates import rules
from lrplan._updates.axes import Axes
from lrplan.keras import _checkpoint
from lrplan.keras._axes import muon_axes
from lrplan.keras._monitor import Meter
from lrplan.keras._statistics import hold_statistics
from lrplan.keras._tracing import is_traced


class KerasBinding(Binding):
    def __init__(self, optimizer: Any, controller: Controller, names: list[str]) -> None:
        self.optimizer, self.controller, self.names = optimizer, controller, tuple(names)
        self.model: Any = lambda: None
        self.namings: list[tuple[Model, list[str]]] = []  # each that a checkpoint may go by
        self.told: list[Axes | None] = []  # each row's axes, as its layer tells them
        self.axes: dict[int, Axes] = {}  # those of the rows that Muon moves
        self.meter: Meter | None = None
        self.waiting: dict[str, Any] = {}  # state that was loaded before the optimizer was built
        self.at_rest = True  # no update since it was bound, or since a fit ended
        self._compiled_for: object = None
        self._mark: int | None = None  # the checksum of the record that was last written or read
        self._factors: Any = None  # as they were last written
        self._recorded = self._busy = False
        self._epochs_unfed = 0  # or -1, once the plateau was fed or the user told

    def attach(self, interval: int) -> None:
        """Once the optimizer has its other variables.

        Orbax checkpoints, state trees and `set_weights` carry variables and nothing else, so the
        run has one too.
        """
        size = len(packed.pack(self.controller.timeline()))
        self._record = self.optimizer.add_variable((size,), dtype="uint8", name="record")
        self._checksum = self.optimizer.add_variable((), dtype="int32", name="checksum")
        if interval:  # its variables come last, where `set_weights` lets them be missing or spare
            self.meter = Meter(self.optimizer, interval, len(self.names))
        self._mark, self.controller.binding = 0, self
        self.apply()

    def synchronise(self) -> None:
        if self._busy:
            return
        # During `fit` on JAX the values live outside the variables, until the model is asked.
        if sync := getattr(self.model(), "jax_state_sync", None):
            sync()
        if self.optimizer._step._value is None:
            raise PlanError(
                "fit holds the optimizer's state", "Reach the run as self.model.optimizer.run."
            )

    def catch_up(self) -> None:
        """Exchange news with the variables, if they hold their values now."""
        if self._busy or self._mark is None:
            return
        held = self.optimizer._step._value
        if held is None or getattr(held, "is_deleted", bool)() or is_traced():
            return
        self._busy = True
        try:
            timeline = self.controller.timeline()
            if not self._recorded:
                record = packed.pack(timeline)
                self._mark, self._recorded = zlib.crc32(record) >> 1, True
                self._record.assign(np.frombuffer(record, np.uint8).copy())
                self._checksum.assign(self._mark)
            self.read_measurement()
        finally:
            self._busy = False

    def read_measurement(self) -> None:
        if self.meter:
            self.meter.read(self.controller, self.names)

    def take_up(self, names: tuple[str, ...]) -> None:
        """As a run is loaded, which goes by these names."""
        self.names = names
        if self.meter:
            self.meter.clear()

    def read_step(self) -> int:
        self.synchronise()
        optimizer, step = self.optimizer, int(self.optimizer._step.numpy())
        if (mark := int(self._checksum.numpy())) != self._mark:
            written, self._mark = self._mark, mark
            try:
                _checkpoint.adopt(optimizer, packed.unpack(self._record.numpy().tobytes(), step))
            except PlanError:
                self._mark = written
                raise
        elif not np.array_equal(optimizer._factors.numpy(), self._factors, equal_nan=True):
            factors, self._factors = self._factors, optimizer._factors.numpy()
            self.controller.set_step(step)
            _checkpoint.adopt_factors(optimizer, self._factors / factors)
        elif int(optimizer._iterations.numpy()) // self.per_update != step:
            self._write_iterations(step)
            warn(
                "the plan follows optimizer.run.step, and optimizer.iterations is set back to "
                "that. To skip ahead, call run.advance(n); to start again, change to a plan with "
                "`on_change: restart`."
            )
        self.at_rest &= step == self.controller.step
        return step

    @property
    def per_update(self) -> int:
        return self.optimizer.gradient_accumulation_steps or 1

    def pending(self) -> int:
        """The micro-batches since the last update."""
        return int(self.optimizer._iterations.numpy()) % self.per_update

    def _write_iterations(self, step: int) -> None:
        self.optimizer._iterations.assign(step * self.per_update + self.pending())

    def check(self, era: Era) -> None:
        names = next((names for model, names in self.namings if model == era.model), self.names)
        if [rules.moment_names(era.group_of(n).optimizer) for n in names] != self.optimizer._keys:
            raise PlanError(
                "momentum cannot be added to or taken from a Keras optimizer that is built",
                "Compile the model with a new optimizer, and load its weights file.",
                ("optimizer",),
            )
        muon_axes(era, names, self.told)

    def apply(self) -> None:
        self.synchronise()
        era = self.controller.era
        self.axes = muon_axes(era, self.names, self.told)
        self._factors = np.array([era.group_of(name).factor for name in self.names], "float32")
        self.optimizer._factors.assign(self._factors.copy())
        self.optimizer._step.assign(self.controller.step)
        self._write_iterations(self.controller.step)
        self._checksum.assign(self._mark)
        self._recorded = False
        curves = fingerprint.of_curves(era), era.optimizers, era.request.plan.freeze_stats
        if era.request.plan.freeze_stats and curves != self._compiled_for:
            hold_statistics(self)
        if self._compiled_for not in (None, curves) and keras.backend.backend() == "jax":
            import jax

            jax.clear_caches()  # the curves are compiled into the training step
        self._compiled_for = curves

    def mean_over_ranks(self, value: float) -> float:
        self._epochs_unfed = -1  # only `observe` asks
        return value

    def end_of_fit(self) -> None:
        self.catch_up()
        self.at_rest = True
        if self._epochs_unfed >= 0:
            history = getattr(self.model(), "history", None)
            self._epochs_unfed += len(getattr(history, "epoch", [0]))
        if self._epochs_unfed > 1:  # a loop may call `fit` for one epoch, and then `observe`
            self.warn_if_unfed()

    def warn_if_unfed(self) -> None:
        if self._epochs_unfed >= 0 and self.controller.era.request.plan.plateau:
            self._epochs_unfed = -1
            warn(
                "nothing has fed the plan's `plateau`, so it cuts no rate. Give fit the callback "
                'lrplan.keras.LogRates(monitor="val_loss"), or call optimizer.run.observe(metric).'
            )

    def trust_ratios(self) -> dict[str, float]:
        self.synchronise()
        ratios, counts = (
            v.numpy().tolist() for v in (self.optimizer._ratios, self.optimizer._counts)
        )
        return {
            n: ratio for n, ratio, count in zip(self.names, ratios, counts, strict=True) if count
        }
