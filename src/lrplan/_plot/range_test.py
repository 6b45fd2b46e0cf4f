"""The picture of a range test."""

from collections.abc import Sequence
from typing import Any

from lrplan._plot.figure import Destination, new_figure, save


def draw(
    peaks: Sequence[float], losses: Sequence[float], suggestion: float | None, path: Destination
) -> Any:
    figure = new_figure(6.4, 3.6)
    axes = figure.subplots()
    axes.plot(peaks, losses)
    axes.set(xscale="log", xlabel="peak learning rate", ylabel="loss, smoothed")
    axes.grid(alpha=0.3)
    if suggestion is not None:
        axes.axvline(
            suggestion, color="tab:red", linestyle="--", label=f"suggested: {suggestion:.2g}"
        )
        axes.legend()
    return save(figure, path)
