"""Pictures of plans, checkpoints and live runs."""

import os
from typing import Any

from lrplan._errors import PlanError
from lrplan._plot import rates
from lrplan._plot.figure import Destination, check_destination
from lrplan._run import Run, TotalLike, controller_of
from lrplan.tools._checkpoints import is_checkpoint, runs_in
from lrplan.tools._models import model_of
from lrplan.tools._show import show


def plot(
    *sources: Any,
    model: Any = None,
    output: Destination = None,
    total: TotalLike = None,
    **units: Any,
) -> Any:
    """A matplotlib figure of plans, checkpoints or runs, overlaid.

    Args:
        *sources: Plans, checkpoints' paths or `Run`s.
        model: A model, or a weights file, a folder, a Hugging Face name or `module:factory`.
        output: A .png, .svg or .pdf file to save it to.
        total: The whole run: a number of updates, or a length like "3 epochs".
        **units: `updates_per_epoch`, `samples_per_update` and `tokens_per_update`.

    Raises:
        PlanError: If a plan has a mistake, or a checkpoint cannot be read.
    """
    if not sources:
        raise PlanError("there is nothing to plot", "Give a plan, a checkpoint or a run.")
    check_destination(output)
    params = None if model is None else model_of(model)
    runs = []
    for number, source in enumerate(sources, 1):
        title = (
            os.fspath(source)
            if isinstance(source, str | os.PathLike)
            else f"{'run' if isinstance(source, Run) else 'plan'} {number}"
        )
        if isinstance(source, Run):
            runs.append((title, source))
        elif is_checkpoint(source):
            saved = runs_in(source)
            runs += [(f"{title}: {key}" if len(saved) > 1 else title, run) for key, run in saved]
        else:
            runs.append((title, show(source, params, total=total, **units)))
    return rates.draw([(title, controller_of(run).timeline()) for title, run in runs], output)
