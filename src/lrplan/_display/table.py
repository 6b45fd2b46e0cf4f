"""The table that shows what each group gets, and why.

Groups that the same rules decided form a block: a line of numbers for each, then their parameters
and those rules. So layer decay costs one line a layer.
"""

import functools
import html
import io
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from rich.console import Console, ConsoleOptions
from rich.text import Text

from lrplan._display import measured
from lrplan._display.applied import resolutions
from lrplan._display.cells import COLUMN_WIDTH, heading, indented, number, row, size_text
from lrplan._errors import printable
from lrplan._parameters.names import compact, shared_prefix, summary
from lrplan._parameters.param import size_of
from lrplan._rates.era import Era
from lrplan._rates.groups import Group, common_resolution
from lrplan._rates.resolve import Resolution
from lrplan._record import flow, spell

_MOST_DEPTHS = 16  # of a deeper stack, only both ends are listed
_ENDS = 4
_MOST_TIES = 2  # more are summed up in one line
_COLUMNS = ("size", "peak", "lr now", "decay")


@dataclass(frozen=True)
class Table:
    era: Era
    step: int
    stats: measured.Stats

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Text]:
        width = max(min(options.max_width, 100), COLUMN_WIDTH * len(self._columns))
        yield Text(self._title(), style="bold")
        if len(self._optimizers) == 1 and self.era.request.plan.optimizer._written():
            yield from indented(min(self._optimizers), width, "dim")
        if tuned_at := self.era.request.plan.tuned_at:
            yield from indented(f"tuned at {flow(tuned_at)}", width, "dim")
        yield from heading(self._columns, width)
        for place, block in enumerate(self._blocks()):
            if place:
                yield Text("")
            yield from self._block(block, width)
        if self.stats:
            yield from measured.lines(self.stats, width)

    def __str__(self) -> str:
        stream = io.StringIO()
        Console(file=stream, width=80, color_system=None, force_jupyter=False).print(self)
        return stream.getvalue().rstrip()

    def as_html(self) -> str:
        return f"<pre>{html.escape(str(self))}</pre>"

    @functools.cached_property
    def _columns(self) -> tuple[str, ...]:
        any_thaws = any(map(_thaw, self.era.groups))
        return (*_COLUMNS, "thaws at") if any_thaws else _COLUMNS

    @functools.cached_property
    def _optimizers(self) -> set[str]:
        return {self._optimizer(group) for group in self.era.groups if not group.user_frozen}

    def _algorithm(self, group: Group) -> str:
        return self.era.model.algorithm_of(group.names[0]) or group.optimizer.name

    def _optimizer(self, group: Group) -> str:
        """With the options that the plan gives it."""
        options = {key: spell(value) for key, value in group.optimizer._written().items()}
        return printable(f"{self._algorithm(group)} {flow(options) if options else ''}".strip())

    def _title(self) -> str:
        era, params = self.era, self.era.model.params
        of = "" if era.total is None else f" of {era.total:,}"
        algorithms = {self._algorithm(group) for group in era.groups if not group.user_frozen}
        title = f"{' and '.join(sorted(algorithms))} at update {self.step:,}{of}"
        trained = size_of(p for p in params if not era.group_of(p.name).frozen(self.step))
        if size := size_of(params):
            title += f": training {size_text(trained)} of {size_text(size)} weights"
        return printable(title)

    def _blocks(self) -> list[list[int]]:
        blocks, plan = defaultdict(list), self.era.request.plan
        for index, group in enumerate(self.era.groups):
            resolution = common_resolution(group, resolutions(self.era))
            key = (
                resolution.winners,
                group.user_frozen,
                group.factor,
                self._optimizer(group),
                *_carried(resolution),
            )
            blocks[key if plan.layer_decay or plan.thaw else index].append(index)
        return [sorted(block, key=self._slowest_first) for block in blocks.values()]

    def _slowest_first(self, index: int) -> tuple[float, int]:
        return self.era.groups[index].peak, -min(self.era.groups[index].turns, default=0)

    def _block(self, block: list[int], width: int) -> Iterator[Text]:
        is_deep = len(block) > _MOST_DEPTHS
        for position, index in enumerate(block):
            if not is_deep or position < _ENDS or position >= len(block) - _ENDS:
                yield self._numbers(index, len(block) > 1, width)
            elif position == _ENDS:
                yield Text(f"... {len(block) - 2 * _ENDS:,} groups between ...", style="dim")
        names = [name for index in sorted(block) for name in self.era.groups[index].names]
        for line in (*compact(names, 8 if len(block) > 1 else 4), *self._ties(names)):
            yield from indented(line, width, "cyan")
        group = self.era.groups[block[0]]
        if len(self._optimizers) > 1 and not group.user_frozen:
            yield from indented(self._optimizer(group), width, "")
        yield from indented("; ".join(self._reasons(block[0], names)), width, "dim")

    def _ties(self, names: list[str]) -> Iterator[str]:
        tied = [param for param in map(self.era.model.by_name.__getitem__, names) if param.aliases]
        if len(tied) > _MOST_TIES:
            firsts = summary([param.name for param in tied])
            yield f"{firsts} are tied to {summary([n for param in tied for n in param.aliases])}"
        else:
            yield from (f"{printable(p.name)} is tied to {summary(p.aliases)}" for p in tied)

    def _numbers(self, index: int, with_place: bool, width: int) -> Text:
        era, group = self.era, self.era.groups[index]
        label = Text(printable(group.label), style="bold")
        place = printable(".".join(shared_prefix(group.names).split(".")[-2:]))
        if with_place and len(label) + len(place) + 2 < width - COLUMN_WIDTH * len(self._columns):
            label = Text.assemble(label, (f"  {place}", "cyan"))
        size = size_of(map(era.model.by_name.__getitem__, group.names))
        cells = [size_text(size) if size else "-", "-", "frozen", "-"]
        if group.ever_trains:
            # Under a schedule of absolute rates, the peak is a multiplier.
            times = "" if isinstance(era.request.plan.lr, float) else "x"
            cells[1] = times + number(group.peak)
            cells[3] = number(era.decay(index, max(self.step, _thaw(group))))
        if not group.frozen(self.step):
            cells[2] = number(era.rate(index, self.step))
        cells.append(f"{_thaw(group):,}" if _thaw(group) else "-")
        return row(label, tuple(cells[: len(self._columns)]), width)

    def _reasons(self, index: int, names: list[str]) -> list[str]:
        group = self.era.groups[index]
        if group.user_frozen:
            return ["frozen before the plan was bound"]
        deciders = defaultdict(set)
        distinct = {id(v): v for v in map(resolutions(self.era).__getitem__, names)}.values()
        for setting, rule in (winner for resolution in distinct for winner in resolution.winners):
            deciders[setting].add(rule + 1)
        reasons = []
        for setting, rules in deciders.items():
            what = "trained" if setting == "frozen" and not group.frozen(0) else setting
            partly = (
                ""
                if all(setting in dict(resolution.winners) for resolution in distinct)
                else " partly"
            )
            reasons.append(f"{what}{partly} by rule {', '.join(map(str, sorted(rules)))}")
        reasons = reasons or ["by the plan"]
        plan = self.era.request.plan
        if (
            plan.layer_decay
            and plan.layer_decay.factor < 1
            and resolutions(self.era)[group.names[0]].depth
        ):
            reasons.append("layer decay")
        carried = Counter(text for each in distinct for text in _carried(each))
        reasons += [text + ", partly" * (n < len(distinct)) for text, n in carried.items()]
        if plan.thaw and "frozen" not in deciders:
            reasons.append(f"a depth thaws every {plan.thaw.every}")
        for turn in group.turns:
            if group.frozen(turn):
                reasons.append(f"frozen from update {turn:,}")
            elif turn > self.step and "frozen" in deciders:
                reasons.append(f"thaws at update {turn:,}")
        if (
            plan.freeze_stats
            and not group.always_trains
            and any(self.era.model.by_name[n].kind == "norm" for n in names)
        ):
            reasons.append("statistics freeze too")
        if group.trust:
            reasons.append("times a trust ratio")
        if group.factor != 1:
            reasons.append(f"adjusted x{group.factor:.3g}")
        return reasons


def _carried(resolution: Resolution) -> Iterator[str]:
    """What `tuned_at` did to the peak."""
    factors = dict(resolution.factors)
    return (f"x{factors[k]:.3g} for the {k}" for k in ("width", "batch") if factors.get(k, 1) != 1)


def _thaw(group: Group) -> int:
    """The update at which it thaws, or 0 if it never does."""
    return next((turn for turn in group.turns if not group.frozen(turn)), 0)
