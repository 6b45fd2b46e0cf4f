"""The picture of a tuning's trials."""

import math
from collections.abc import Sequence
from typing import Any

from lrplan._plot.figure import Destination, new_figure, save


def draw(trials: Sequence[tuple[float, float]], chosen: float, path: Destination) -> Any:
    figure = new_figure(6.4, 3.6)
    axes = figure.subplots()
    axes.set(xscale="log", xlabel="the plan's lr", ylabel="loss at the end of the trial")
    for number, (lr, loss) in enumerate(trials, 1):
        if math.isfinite(loss):
            axes.plot(lr, loss, "o", color="tab:blue")
            axes.annotate(str(number), (lr, loss), xytext=(5, 5), textcoords="offset points")
    if diverged := [lr for lr, loss in trials if not math.isfinite(loss)]:
        at_the_top = axes.get_xaxis_transform()
        axes.plot(diverged, [0.97] * len(diverged), "kx", transform=at_the_top, label="diverged")
    axes.axvline(chosen, color="tab:red", linestyle="--", label=f"chosen: {chosen:.2g}")
    axes.margins(0.1)
    axes.grid(alpha=0.3)
    axes.legend()
    return save(figure, path)
