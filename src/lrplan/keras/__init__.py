"""A Keras 3 optimizer that obeys a plan, on the JAX and torch backends."""

from lrplan._errors import require as _require

_require("keras", extra="keras")

from lrplan.keras._logs import LogRates  # noqa: E402
from lrplan.keras._optimizer import optimizer  # noqa: E402

__all__ = ["LogRates", "optimizer"]
