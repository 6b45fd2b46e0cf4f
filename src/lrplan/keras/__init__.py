"""A Keras 3 optimizer that obeys a plan, on the JAX and torch backends."""

from lrplan._errors import require as _require

try:
    _require("keras", extra="keras")
except ModuleNotFoundError as _missing:
    if _missing.name == "keras":
        raise
    raise ModuleNotFoundError(
        f"Keras's backend is not installed ({_missing}). Set KERAS_BACKEND to jax or torch.",
        name=_missing.name,
    ) from _missing

from lrplan.keras._build import optimizer
from lrplan.keras._logs import LogRates

__all__ = ["LogRates", "optimizer"]
