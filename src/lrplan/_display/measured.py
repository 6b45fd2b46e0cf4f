"""The part of the table that shows what the last measured update did."""

import math
from collections.abc import Iterator, Mapping

from rich.text import Text

from lrplan._display.cells import COLUMN_WIDTH, heading, number, row
from lrplan._errors import printable

Stats = Mapping[str, Mapping[str, float]]  # as `Run.stats` gives them
_FIGURES = ("weight_rms", "grad_rms", "update_rms", "update_ratio")
_COLUMNS = ("weights", "gradient", "update", "ratio", "stalled")
_EXTREMES = 16  # of a deep model, only the groups that moved least and most are listed


def lines(stats: Stats, width: int) -> Iterator[Text]:
    width = max(width, COLUMN_WIDTH * len(_COLUMNS))
    yield Text(f"\nmeasured at update {next(iter(stats.values()))['step']:,.0f}", style="bold")
    yield from heading(_COLUMNS, width)
    shown = {label: figures for label, figures in stats.items() if figures["lr"]} or stats
    ratios = {label: figures.get("update_ratio", 0.0) for label, figures in shown.items()}
    ranked = sorted(shown, key=lambda label: (math.isnan(ratios[label]), ratios[label]))
    hidden = set(ranked[_EXTREMES:-_EXTREMES])
    for label, figures in shown.items():
        if label not in hidden:
            cells = [number(figures[key]) if key in figures else "-" for key in _FIGURES]
            stalled = f"{figures['stalled']:.0%}"
            yield row(Text(printable(label), style="bold"), (*cells, stalled), width)
    if hidden:
        yield Text(f"... and {len(hidden):,} groups whose ratios lie between", style="dim")
