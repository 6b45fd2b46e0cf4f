"""Pictures of plans, checkpoints and live runs."""

import os
from typing import Any

from lrplan._errors import PlanError
from lrplan._plan.overrides import Overrides
from lrplan._plot import rates
from lrplan._plot.figure import Destination, check_destination
from lrplan._run import Run, TotalLike, controller_of
from lrplan.tools._checkpoints import is_checkpoint, runs_in
from lrplan.tools._keys import KeyLike, Keys
from lrplan.tools._models import model_of
from lrplan.tools._plans import plan_in
from lrplan.tools._show import show


def plot(
    *sources: Any,
    model: Any = None,
    output: Destination = None,
    total: TotalLike = None,
    key: KeyLike = None,
    overrides: Overrides | None = None,
    **units: Any,
) -> Any:
    """A matplotlib figure of plans, checkpoints or runs, overlaid.

    A run that `monitor=` has measured also gets a picture of its update ratios, by layer.

    Args:
        *sources: Plans, checkpoints' paths or `Run`s.
        model: A model, or a weights file, a folder, a Hugging Face name or `module:factory`.
        output: A .png, .svg or .pdf file to save it to.
        total: The whole run: a number of updates, or a length like "3 epochs".
        key: Which of a file's optimizers, plans or models is meant. Several serve several files.
        overrides: Dotted paths to set in each plan, as for `lrplan.load`.
        **units: `updates_per_epoch`, `samples_per_update` and `tokens_per_update`.

    Raises:
        PlanError: If a plan has a mistake, or a checkpoint cannot be read.
    """
    if not sources:
        raise PlanError("there is nothing to plot", "Give a plan, a checkpoint or a run.")
    if overrides and all(isinstance(each, Run) or is_checkpoint(each) for each in sources):
        raise PlanError("there is no plan to override", "A checkpoint or a run is drawn as it was.")
    check_destination(output)
    keys = Keys(key)
    params = None if model is None else model_of(model, keys)
    runs = []
    for number, source in enumerate(sources, 1):
        title = os.fspath(source) if isinstance(source, str | os.PathLike) else f"plan {number}"
        if isinstance(source, Run):
            runs.append((f"run {number}", source))
        elif is_checkpoint(source):
            saved = runs_in(source)
            for each in keys.all_among(saved, source) or saved:
                runs.append((f"{title}: {each}" if len(saved) > 1 else title, saved[each]))
        else:
            runs.append(
                (title, show(plan_in(source, keys, overrides), params, total=total, **units))
            )
    keys.check_all_were_used()
    drawn = [(title, controller_of(run).timeline(), run.stats("parameter")) for title, run in runs]
    return rates.draw(drawn, output)
