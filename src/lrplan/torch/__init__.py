"""PyTorch optimizers that obey a plan."""

from lrplan._errors import require as _require

_require("torch", extra="torch")

from lrplan.torch._adopt.calls import compare, plan_of  # noqa: E402
from lrplan.torch._adopt.stand_in import scheduler  # noqa: E402
from lrplan.torch._attach import attach  # noqa: E402
from lrplan.torch._build import optimizer  # noqa: E402
from lrplan.torch._find import RangeTest, find  # noqa: E402
from lrplan.torch._optimizer import run_of  # noqa: E402
from lrplan.torch._tune.result import Tuning  # noqa: E402
from lrplan.torch._tune.tune import tune  # noqa: E402

__all__ = [
    "RangeTest",
    "Tuning",
    "attach",
    "compare",
    "find",
    "optimizer",
    "plan_of",
    "run_of",
    "scheduler",
    "tune",
]
