"""Optax transformations that obey a plan."""

from lrplan._errors import require as _require

_require("optax", extra="optax")

from lrplan.optax._report import rates  # noqa: E402
from lrplan.optax._resume import resume  # noqa: E402
from lrplan.optax._state import run_of, with_run  # noqa: E402
from lrplan.optax._transformation import optimizer  # noqa: E402

__all__ = ["optimizer", "rates", "resume", "run_of", "with_run"]
