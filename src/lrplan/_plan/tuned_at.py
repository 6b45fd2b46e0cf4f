"""Where a plan's numbers were found."""

from typing import Annotated

from pydantic import Field

from lrplan._errors import PlanError
from lrplan._record import NonNegative, Positive, PositiveCount, Record

BATCH_UNITS = ("samples_per_update", "tokens_per_update")


class TunedAt(Record):
    """The width and the batch at which the plan was tuned. The run carries it to its own.

    Args:
        width: The width of the blocks of the model that was tuned. With `m` times that, the peaks
            of `hidden` and `output` matrices are divided by `m` under Adam, and by `sqrt(m)` under
            Muon with `scale: adamw`. Their decoupled decay is multiplied by as much.
        model_width: The width of the model that is trained, where its blocks do not show it.
        samples_per_update: The batch that was tuned. Every peak is multiplied by the run's over
            this, to the `power`.
        tokens_per_update: The same, in tokens.
        power: From 0 to 2. By default 1 under sgd and lars, and otherwise 0.5.
    """

    width: PositiveCount | None = None
    model_width: PositiveCount | None = None
    samples_per_update: Positive | None = None
    tokens_per_update: Positive | None = None
    power: Annotated[NonNegative, Field(le=2)] | None = None

    _advice = dict.fromkeys(
        ("batch", "batch_size"), "Write `samples_per_update`, over all ranks and accumulation."
    )

    def _check(self) -> None:
        batches = self.model_fields_set.intersection(BATCH_UNITS)
        if len(batches) > 1:
            raise PlanError(f"has both {' and '.join(BATCH_UNITS)}", "Keep one of them.")
        if self.model_width and not self.width:
            raise PlanError("needs `width`", "Add the width that was tuned.", ("model_width",))
        if self.power is not None and not batches:
            raise PlanError("needs a batch", f"Add {' or '.join(BATCH_UNITS)}.", ("power",))
        if not (self.width or batches):
            raise PlanError("says nothing", f"Give it width, {' or '.join(BATCH_UNITS)}.")
