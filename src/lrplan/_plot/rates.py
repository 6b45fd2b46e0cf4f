"""The picture of runs: a curve for each group, above a map of layers by steps."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from lrplan._display.applied import resolutions
from lrplan._display.measured import Stats
from lrplan._display.sampling import last_step, sample, steps_to_draw
from lrplan._errors import require
from lrplan._parameters.names import summary
from lrplan._parameters.param import natural_order
from lrplan._plot import ratios
from lrplan._plot.figure import Destination, label_rows, literal, new_figure, save, spread
from lrplan._run import Timeline

_MOST_IN_LEGEND = 8
_FROZEN = "#d9d9d9"


class _Drawn(NamedTuple):
    title: str
    timeline: Timeline
    steps: list[int]
    labels: list[str]
    rates: Any  # rows by steps, with NaN where frozen
    peaks: list[float]  # of the rows that ever rise above 0


def draw(runs: Sequence[tuple[str, Timeline, Stats]], path: Destination) -> Any:
    """Below them, each run that has been measured gets the picture of its update ratios."""
    require("matplotlib", extra="plot")
    drawn = [_sampled(title, timeline) for title, timeline, _ in runs]
    measured = [run for run in runs if run[2]]
    rows = [len(each.labels) for each in drawn] + [len(ratios.layers(*r[1:])) for r in measured]
    heights = [3.0, *(min(0.7 + 0.19 * count, 4.2) for count in rows)]
    figure = new_figure(10.5, sum(heights) + 0.6 * (1 + len(measured)))
    top, *below = figure.subplots(len(heights), height_ratios=heights)
    maps = below[: len(drawn)]
    for above, axes in itertools.pairwise([top, *maps]):
        axes.sharex(top)
        above.tick_params(labelbottom=False)
    for axes, run in zip(below[len(drawn) :], measured, strict=True):
        ratios.draw_on(axes, *run)
    _curves(top, drawn)
    _heat_maps(figure, maps, drawn)
    maps[-1].set_xlabel("update")
    top.set_xlim(
        min(each.steps[0] for each in drawn), max(last_step(each.timeline) for each in drawn)
    )
    return save(figure, path)


def _sampled(title: str, timeline: Timeline) -> _Drawn:
    """One row for each distinct curve that a parameter's rate takes, the deepest first."""
    era = timeline.era
    curves: dict[tuple[int | None, ...], list[str]] = {}
    names = [param.name for param in era.model.params]
    pasts = [(each, timeline.names_since(each)) for each in timeline.eras]
    for name in names if era.model.ordered else sorted(names, key=natural_order):
        curves.setdefault(
            tuple(each.index_of.get(then.get(name, name)) for each, then in pasts), []
        ).append(name)
    steps = steps_to_draw(timeline, 400)
    rows: dict[tuple[float | None, ...], list[str]] = {}
    firsts = [members[0] for members in curves.values()]
    for members, rates in zip(curves.values(), sample(timeline, firsts, steps), strict=True):
        rows.setdefault(tuple(rates), []).extend(members)
    ordered = list(rows.items())
    if era.request.plan.layer_decay and not era.model.ordered:
        ordered.sort(key=lambda row: -(resolutions(era)[row[1][0]].depth or 0))
    labels = [era.group_of(members[0]).name or summary(members, 44) for _, members in ordered]
    labels = labels if len(labels) > 1 else ["all parameters"]
    import numpy as np

    table = np.array([rates for rates, _ in ordered], float)
    peaks = [np.nanmax(row) for row in table if np.nan_to_num(row).any()]
    return _Drawn(title, timeline, steps, labels, table, peaks)


def _curves(axes: Any, drawn: list[_Drawn]) -> None:
    import matplotlib
    import numpy as np

    legend = []
    for number, each in enumerate(drawn):
        count = len(each.labels)
        for row, (label, rates) in enumerate(zip(each.labels, each.rates, strict=True)):
            if len(drawn) > 1:
                color: Any = f"C{number}"
            elif count <= _MOST_IN_LEGEND:
                color = f"C{row}"
            else:
                color = matplotlib.colormaps["plasma"](0.85 * row / (count - 1))
            [curve] = axes.plot(
                each.steps, rates, color=color, linewidth=1.5 if count < 30 else 0.7
            )
            if len(drawn) > 1:
                if row == 0:
                    legend.append((curve, each.title))
            elif row in spread(count, _MOST_IN_LEGEND) and not np.isnan(rates).all():
                legend.append((curve, label))
    legend += _mark_changes(axes, drawn)
    peaks = [peak for each in drawn for peak in each.peaks]
    if peaks and max(peaks) > 50 * min(peaks):
        axes.set(yscale="log", ylim=(min(peaks) / 30, max(peaks) * 2))
    else:
        axes.set_ylim(bottom=0)
    axes.set_ylabel("learning rate")
    axes.grid(alpha=0.3)
    axes.set_title(literal(drawn[0].title, 80) if len(drawn) == 1 else "", loc="left", fontsize=10)
    # Labels are set afterwards, as a legend hides any that begins with an underscore.
    beside = {"loc": "upper left", "bbox_to_anchor": (1.005, 1), "frameon": False, "fontsize": 7}
    shown = axes.legend([handle for handle, _ in legend], ["-"] * len(legend), **beside)
    for text, (_, label) in zip(shown.get_texts(), legend, strict=True):
        text.set_text(literal(label))


def _mark_changes(axes: Any, drawn: list[_Drawn]) -> list[tuple[Any, str]]:
    marks = {}
    for each in drawn:
        history = each.timeline.history()
        steps = {
            "plan changed": [e["step"] for e in history if e["kind"] == "change"],
            "adjusted": [e["step"] for e in history if e["kind"] in ("scale", "set_lr")],
            "trained so far": [each.timeline.step] if each.timeline.step else [],
        }
        for (label, at), style in zip(steps.items(), ("--", ":", "-"), strict=True):
            if at:
                height = 1 if len(at) <= 30 else 0.04  # many would hide the curves
                across = axes.get_xaxis_transform()
                marks[label] = axes.vlines(
                    at, 0, height, "0.25", style, transform=across, linewidth=0.9
                )
    return [(handle, label) for label, handle in marks.items()]


def _heat_maps(figure: Any, maps: list[Any], drawn: list[_Drawn]) -> None:
    import numpy as np
    from matplotlib.colors import LogNorm

    every = np.concatenate([each.rates.ravel() for each in drawn])
    positive = every[every > 0] if (every > 0).any() else np.ones(1)
    peaks = [peak for each in drawn for peak in each.peaks] or [1]
    scale: Any = LogNorm(
        min(max(positive.min(), min(peaks) / 100), positive.max() / 2), positive.max()
    )
    for axes, each in zip(maps, drawn, strict=True):
        count = len(each.labels)
        edges = [*each.steps, max(last_step(each.timeline), each.steps[-1] + 1)]
        values = np.ma.masked_invalid(np.maximum(each.rates, scale.vmin))
        mesh = axes.pcolormesh(edges, np.arange(count + 1), values, norm=scale, rasterized=True)
        axes.set_facecolor(_FROZEN)
        label_rows(axes, each.labels)
        _mark_changes(axes, [each])
        title = [literal(each.title, 60)] if len(drawn) > 1 else []
        if values.mask.any():
            title.append("grey: frozen")
        axes.set_title("; ".join(title), loc="left", fontsize=8)
    figure.colorbar(mesh, maps[0].inset_axes((1.02, 0, 0.02, 1)), label="learning rate")
