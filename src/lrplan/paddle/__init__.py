"""A PaddlePaddle optimizer that obeys a plan, in dynamic mode."""

from lrplan._errors import require as _require

_require("paddle", extra="paddle")

from lrplan.paddle._optimizer import optimizer  # noqa: E402

__all__ = ["optimizer"]
