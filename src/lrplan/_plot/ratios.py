"""The picture of a measured update: how far each layer moved, for its size."""

from typing import Any

from lrplan._display.measured import Stats
from lrplan._parameters.param import KINDS, natural_order
from lrplan._plot.figure import label_rows, literal
from lrplan._run import Timeline


def layers(timeline: Timeline, stats: Stats) -> dict[str, int]:
    """Each layer's row, in the model's order."""
    names = stats if timeline.era.model.ordered else sorted(stats, key=natural_order)
    return {layer: row for row, layer in enumerate(dict.fromkeys(map(_layer, names)))}


def _layer(name: str) -> str:
    return name.rpartition(".")[0] or name


def draw_on(axes: Any, title: str, timeline: Timeline, stats: Stats) -> None:
    rows, step = layers(timeline, stats), int(next(iter(stats.values()))["step"])
    params = timeline.era_at(max(step, timeline.known_from)).model.by_name
    ratios = {name: each.get("update_ratio", 0.0) for name, each in stats.items()}
    for color, kind in enumerate(reversed(KINDS)):
        names = [n for n in stats if 0 < ratios[n] < float("inf") and params[n].kind == kind]
        if names:
            places = [rows[_layer(name)] + 0.5 for name in names]
            axes.plot([ratios[n] for n in names], places, f"oC{color}", markersize=4, label=kind)
    # A logarithmic axis has no place for these, so they stand at its edges.
    still = [name for name, each in stats.items() if not each["update_rms"]]
    edges = {
        "at a rate of 0": (0.01, "|k", [name for name in still if not stats[name]["lr"]]),
        "did not move": (0.01, "xr", [name for name in still if stats[name]["lr"]]),
        "not finite": (0.99, "Xr", [n for n in stats if not ratios[n] < float("inf")]),
    }
    for label, (edge, style, names) in edges.items():
        if names:
            places = [rows[_layer(name)] + 0.5 for name in names]
            across = axes.get_yaxis_transform()
            axes.plot([edge] * len(names), places, style, transform=across, label=label)
    label_rows(axes, list(rows))
    if any(0 < ratio < float("inf") for ratio in ratios.values()):
        axes.set_xscale("log")
    axes.set_xlabel("update ratio: the size of the update over that of the weights")
    axes.grid(alpha=0.3)
    axes.set_title(f"{literal(title, 60)}: measured at update {step:,}", loc="left", fontsize=8)
    if axes.lines:
        axes.legend(loc="upper left", bbox_to_anchor=(1.005, 1), frameon=False, fontsize=7)
