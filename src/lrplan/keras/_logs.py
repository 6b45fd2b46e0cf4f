"""Rates in the logs of `fit`."""

from typing import Any

import keras

from lrplan._errors import PlanError
from lrplan._run import controller_of
from lrplan.keras._optimizer import planned_optimizer_of


class LogRates(keras.callbacks.Callback):  # type: ignore[misc]
    """Adds the rates of each epoch's last update to its logs. List it before any logger.

    `learning_rate` is the highest, and each group has `learning_rate/<label>`.

    Raises:
        PlanError: During `fit`, if the model obeys no plan.
    """

    def on_epoch_end(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        """Keras calls this.

        Args:
            epoch: The epoch that ended.
            logs: Its logs, to which the rates are added.
        """
        optimizer = planned_optimizer_of(self.model)
        if optimizer is None:
            raise PlanError("the model obeys no plan", "Compile it with lrplan.keras.optimizer.")
        if logs is not None:
            logs.update(controller_of(optimizer.run).logs())
