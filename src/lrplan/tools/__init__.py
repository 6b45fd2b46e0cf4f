"""What the `lrplan` command does, as functions for a notebook or a script."""

from lrplan._plan.schema import schema
from lrplan.tools._checkpoints import inspect
from lrplan.tools._diff import Difference, diff
from lrplan.tools._plot import plot
from lrplan.tools._show import show
from lrplan.tools._starter import init
from lrplan.tools._states import Checkpoint

__all__ = ["Checkpoint", "Difference", "diff", "init", "inspect", "plot", "schema", "show"]
