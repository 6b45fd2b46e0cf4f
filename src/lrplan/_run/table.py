"""The table that shows what each group gets, and why."""

from __future__ import annotations

import html
import io
from collections import defaultdict
from collections.abc import Iterable

from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from lrplan._parameters.param import size_of
from lrplan._run.era import Era
from lrplan._run.names import compact, printable

_MOST_DEPTHS = 16  # more groups than this that differ only by depth share a row
_ROW_NAMES = {"weight_decay": "decay"}


def table(era: Era, step: int) -> RenderableType:
    of = "" if era.total is None else f" of {era.total:,}"
    trained = size_of(p for p in era.model.params if not era.group_of(p.name).frozen(step))
    title = f"{era.model.algorithm or era.brief.plan.optimizer.name} at update {step:,}{of}"
    if size := size_of(era.model.params):
        title += f": training {_size(trained) if trained else 0} of {_size(size)} weights"
    drawn = Table(title=Text(title), title_justify="left", box=box.SIMPLE_HEAD, show_edge=False)
    drawn.pad_edge, drawn.collapse_padding = False, True
    drawn.add_column("group, parameters", overflow="fold")
    for heading in ("size", "peak", "lr now", "decay"):
        drawn.add_column(heading, justify="right", no_wrap=True)
    drawn.add_column("decided by", no_wrap=True, max_width=22)
    for indices in rows(era):
        drawn.add_row(*_cells(era, indices, step))
    return drawn


def rows(era: Era) -> list[list[int]]:
    """The groups of each row. Of a deep stack, the middle shares one."""
    families = defaultdict(list)
    for index, group in enumerate(era.groups):
        verdict = era.verdicts[group.names[0]]
        families[verdict.winners if verdict.exponent is not None else index].append(index)
    found = []
    for family in families.values():
        if len(family) > _MOST_DEPTHS:
            family.sort(key=lambda index: era.groups[index].track.settings.peak)
            found += [*([i] for i in family[:2]), family[2:-2], *([i] for i in family[-2:])]
        else:
            found += [[index] for index in family]
    return sorted(found, key=min)


def _cells(era: Era, indices: list[int], step: int) -> list[Text]:
    groups = [era.groups[index] for index in indices]
    names = [name for group in groups for name in group.names]
    label = groups[0].label
    if len(groups) > 1:
        label += f" to {groups[-1].label.rpartition('/')[2]} ({len(groups)} groups)"
    parameters = Text(printable(label), style="bold")
    parameters = Text.assemble(parameters, *((f"\n {line}", "dim") for line in compact(names, 2)))
    settings = groups[0].track.settings
    absolute = not isinstance(era.brief.plan.lr, float)
    peaks = (group.track.settings.peak for group in groups)
    frozen = all(group.frozen(step) for group in groups)
    return [
        parameters,
        Text(_size(size_of(map(era.model.by_name.__getitem__, names)))),
        Text("-" if settings.thaw is None else _range(peaks, "x" if absolute else "")),
        Text("frozen" if frozen else _range(era.rate(index, step) for index in indices)),
        Text(
            "-"
            if settings.thaw is None
            else _range(era.decay(i, max(step, settings.thaw)) for i in indices)
        ),
        Text("\n".join(_reasons(era, indices, names, step))),
    ]


def _reasons(era: Era, indices: list[int], names: list[str], step: int) -> list[str]:
    group = era.groups[indices[0]]
    settings = group.track.settings
    if settings.by_user:
        return ["frozen by you"]
    deciders = defaultdict(set)
    for verdict in {id(v): v for v in map(era.verdicts.__getitem__, names)}.values():
        for row, index in verdict.winners:
            deciders[_ROW_NAMES.get(row, row)].add(index + 1)
    reasons = [f"{row}: rule {','.join(map(str, sorted(at)))}" for row, at in deciders.items()]
    if era.verdicts[names[0]].exponent:
        reasons.append("layer decay")
    if settings.thaw and step < settings.thaw:
        reasons.append(f"thaws at {settings.thaw:,}")
    if group.factor != 1:
        reasons.append(f"adjusted x{group.factor:.3g}")
    return reasons or ["the plan"]


def _range(values: Iterable[float], prefix: str = "") -> str:
    ordered = sorted(values)
    low, high = (prefix + _number(value) for value in (ordered[0], ordered[-1]))
    return low if low == high else f"{low}\n..{high}"


def _number(value: float) -> str:
    if value == 0 or value >= 0.01:
        return f"{value:.3g}"
    mantissa, exponent = f"{value:.2e}".split("e")
    return f"{mantissa.rstrip('0').rstrip('.')}e{int(exponent)}"


def _size(count: int) -> str:
    for unit, size in (("B", 10**9), ("M", 10**6), ("k", 10**3)):
        if count >= size:
            return f"{count / size:.1f}{unit}"
    return str(count or "-")


def as_text(drawing: RenderableType, width: int = 100) -> str:
    stream = io.StringIO()
    Console(file=stream, width=width, color_system=None, force_jupyter=False).print(drawing)
    return "\n".join(line.rstrip() for line in stream.getvalue().splitlines())


def as_html(drawing: RenderableType) -> str:
    return f"<pre>{html.escape(as_text(drawing, 120))}</pre>"
