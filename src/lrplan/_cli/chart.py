"""A run's highest rate as a small chart for the terminal."""

import bisect
import itertools

from lrplan._display.sampling import last_step, sample, steps_to_draw
from lrplan._run import Run, controller_of

_BLOCKS = " ▁▂▃▄▅▆▇█"
_ASCII = "  ..--==#"
_ROWS = 5
_MARGIN = 10


def chart(run: Run, width: int, ascii_only: bool) -> str:
    timeline = controller_of(run).timeline()
    columns, end = max(min(width, 80) - _MARGIN - 1, 10), last_step(timeline)
    steps = steps_to_draw(timeline, 2 * columns)
    series = sample(timeline, [group.names[0] for group in timeline.era.groups], steps)
    highest = [max(rate or 0.0 for rate in rates) for rates in zip(*series, strict=True)]
    edges = [steps[0] + (end - steps[0]) * column // columns for column in range(columns + 1)]
    # Each column shows the most that it spans, so that no short peak is missed.
    firsts = [bisect.bisect_right(steps, edge) - 1 for edge in edges]
    bars = [max(highest[a : max(b, a + 1)]) for a, b in itertools.pairwise(firsts)]
    top, blocks = max(bars), _ASCII if ascii_only else _BLOCKS
    eighths = [round(bar / (top or 1) * 8 * _ROWS) for bar in bars]
    lines = ["highest rate, by update"]
    for row in reversed(range(_ROWS)):
        label = f"{top:.3g}" if row == _ROWS - 1 else "0" if row == 0 else ""
        drawn = "".join(blocks[min(max(height - 8 * row, 0), 8)] for height in eighths)
        lines.append(f"{label:>{_MARGIN - 1}} {drawn}".rstrip())
    first = f"{steps[0]:,}"
    lines.append(" " * _MARGIN + first + f"{end:,}".rjust(columns - len(first)))
    return "\n".join(lines)
