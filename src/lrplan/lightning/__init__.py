"""A plan in charge of a LightningModule's optimizer."""

from lrplan._errors import require

require("torch", extra="lightning")

from lrplan.lightning._optimizer import optimizer  # noqa: E402

__all__ = ["optimizer"]
