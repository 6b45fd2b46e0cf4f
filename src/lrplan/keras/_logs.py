"""Rates in the logs of `fit`, and a metric from them for the plan's plateau."""

import math
from typing import Any

import keras

from lrplan._errors import PlanError, quote, some
from lrplan._plan.plan import Plan
from lrplan._run import controller_of
from lrplan.keras._optimizer import PlannedOptimizer, planned_optimizer_of

_FIGURES = ("weight_rms", "grad_rms", "update_rms", "update_ratio", "stalled")


class LogRates(keras.callbacks.Callback):  # type: ignore[misc]
    """Adds the rates of each epoch's last update to its logs. List it before any logger.

    `learning_rate` is the highest, and each group has `learning_rate/<label>`. The keys stay those
    of the first epoch until the plan changes: a group that is adjusted in part shows its highest.
    If the optimizer has `monitor=`, each group also has `update_ratio/<label>` and the other
    figures of the last measured update. One that is not known is NaN.

    Args:
        monitor: The key of the logs that feeds the plan's `plateau`, if it has one, such as
            `"val_loss"`.

    Raises:
        PlanError: During `fit`, if the model obeys no plan, or the logs lack `monitor`.
    """

    def __init__(self, monitor: str | None = None) -> None:
        super().__init__()
        self.monitor = monitor
        self._epochs = 0
        self._labelled: object = None  # the plan and the parameters that `_groups` is of
        self._groups: dict[str, list[str]] = {}

    def _optimizer(self) -> PlannedOptimizer:
        optimizer = planned_optimizer_of(self.model)
        if optimizer is None:
            raise PlanError("the model obeys no plan", "Compile it with lrplan.keras.optimizer.")
        return optimizer

    def on_train_begin(self, logs: dict[str, Any] | None = None) -> None:
        """Keras calls this.

        Args:
            logs: Unused.
        """
        self._optimizer()

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        """Keras calls this.

        Args:
            epoch: The epoch that ended.
            logs: Its logs, to which the rates are added.
        """
        optimizer = self._optimizer()
        if logs is not None:
            logs.update(self._entries(optimizer))
            if optimizer.run.plan.plateau:
                self._feed(optimizer, logs)

    def _entries(self, optimizer: PlannedOptimizer) -> dict[str, float]:
        controller = controller_of(optimizer.run)
        timeline = controller.timeline()
        step = max(timeline.step - 1, timeline.known_from)
        era = timeline.era_at(step)
        if self._labelled != (era.request.plan, era.model):
            self._labelled, self._groups = (era.request.plan, era.model), era.logged
        rates = {
            f"learning_rate/{label}": max(
                era.rate(index, step) for index in {era.index_of[name] for name in names}
            )
            for label, names in self._groups.items()
        }
        entries = {"learning_rate": max(rates.values()), **rates}
        if optimizer._binding.meter:  # noqa: SLF001
            # CSVLogger and others take their columns from the first epoch, so none may come later.
            measured = controller.measurement()
            figures = measured.figures(self._groups) if measured else {}
            entries |= {
                f"{key}/{label}": figures.get(label, {}).get(key, math.nan)
                for label in self._groups
                for key in _FIGURES
            }
        return entries

    def _check_mode(self, plan: Plan, monitor: str) -> None:
        metrics = (m for each in self.model.metrics for m in getattr(each, "metrics", [each]))
        rising = {metric.name for metric in metrics if getattr(metric, "_direction", "") == "up"}
        if (
            plan.plateau
            and "mode" not in plan.plateau._written()
            and monitor.removeprefix("val_") in rising
        ):
            raise PlanError(
                f"a higher {quote(monitor)} is better, but the plateau's mode is min by default",
                "Write `plateau: {mode: max}`.",
            )

    def _feed(self, optimizer: PlannedOptimizer, logs: dict[str, Any]) -> None:
        if self.monitor is None:
            self._epochs += 1
            if self._epochs > 1:  # by now a later callback has had its turn
                optimizer._binding.warn_if_unfed()  # noqa: SLF001
        elif self.monitor in logs:
            self._check_mode(optimizer.run.plan, self.monitor)
            optimizer.run.observe(logs[self.monitor])
        elif not self.monitor.startswith("val_") or any(key.startswith("val_") for key in logs):
            # Only an epoch that `validation_freq` skips may lack it.
            raise PlanError(
                f"the logs have no {quote(self.monitor)} to feed the plateau",
                f"Monitor one of {some(list(logs), 8)}.",
            )
