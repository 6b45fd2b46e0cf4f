"""Numbering the blocks of each tower, and placing what lies outside them."""

import bisect
import itertools
from collections.abc import Mapping
from dataclasses import dataclass

from lrplan._parameters.loose import Guess, Loose
from lrplan._parameters.param import guess_kind, natural_order, words
from lrplan._parameters.structure import SEQUENTIAL
from lrplan._parameters.towers import Tower
from lrplan._parameters.tree import (
    NUMBERED,
    Node,
    Path,
    Stack,
    common,
    matrices,
    sizes,
    width,
    words_in,
)
from lrplan._parameters.vocabulary import POSITION_WORDS, likely_side, side_by_name

_CLOSE = 2  # levels: what is this close to its right depth is no reason to refuse
_SHORTCUTS = {"shortcut", "skip"}


@dataclass(eq=False)
class _Run:
    """A stack in its tower."""

    stack: Stack
    tower: Tower
    depths: range  # of each block
    openings: list[int]  # where in the model each block is listed


class Layout:
    """Each name's depth: that of its block, or else of the block that runs before it."""

    def __init__(self, root: Node, towers: list[Tower]) -> None:
        self.root = root
        self.model = root.model
        self.towers = towers
        self.depths: dict[str, int] = {}
        self.feeders: set[str] = set()  # what runs before the first block of a tower
        self.unplaced: dict[str, Guess] = {}
        self._position = dict(zip(root.names, itertools.count()))
        self._heads = {path for tower in towers for path in tower.heads}
        self._under: dict[Path, list[_Run]] = {}
        self._modules: dict[Path, Loose] = {}
        self._bottom: dict[Tower, int] = {}
        for tower in towers:
            self._number(tower)

    def _number(self, tower: Tower) -> None:
        counts = [len(stack.blocks) for stack in tower.stacks]
        tops = [sum(counts[index:]) for index in range(len(counts))]
        # A block or two after a long stack, such as those for a class token, shift no other.
        if len(counts) == 2 and counts[1] <= _CLOSE < counts[0] / 2:
            tops = counts
        self._bottom[tower] = tops[0] + 1
        for stack, top, count in zip(tower.stacks, tops, counts, strict=True):
            openings = [self._position[block[0]] for block in stack.blocks]
            run = _Run(stack, tower, range(top, top - count, -1), openings)
            for block, depth in zip(stack.blocks, run.depths, strict=True):
                self.depths.update(dict.fromkeys(block, depth))
            self.depths.update({name: top - index for name, index in stack.beside.items()})
            self.feeders.update(n for n, index in stack.beside.items() if top - index > tops[0])
            for length in range(len(stack.path) + 1):
                self._under.setdefault(stack.path[:length], []).append(run)

    def place_the_rest(self, sides: Mapping[str, bool]) -> None:
        """Place what is in no block, and what `sides` says comes before the blocks or not."""
        by_name = self.model.by_name
        others = {name for _, param in self.model.others for name in param._names}
        rest = [name for name in self.root.names if name not in self.depths]
        # A layer that the model holds only to share it among blocks goes with those.
        rest = [name for name in rest if by_name[name].kind == "embedding" or not self._has(name)]
        for name in dict.fromkeys([*rest, *filter(self._position.__contains__, sides)]):
            depth = self._place(name, sides.get(name))
            if isinstance(depth, int):
                self.depths[name] = depth
            elif name in others:  # only its blocks have a say in this optimizer's depths
                self.depths[name] = 0
            else:
                self.unplaced[name] = depth
        self.unplaced = {name: g for name, g in self.unplaced.items() if not self._has(name)}

    def tower_of(self, name: str) -> Tower | None:
        """None for what lies outside every tower's module."""
        near = self._near(self._shared(name), name)
        return near[0].tower if near else None

    def _shared(self, name: str) -> Path:
        """The deepest module that holds both the name and a stack."""
        path = tuple(name.split("."))
        return next(path[:n] for n in range(len(path) - 1, -1, -1) if path[:n] in self._under)

    def _has(self, name: str) -> bool:
        return any(each in self.depths for each in self.model.by_name[name]._names)

    def _place(self, name: str, feeds: bool | None) -> int | Guess:
        path = tuple(name.split("."))
        if feeds is None and any(path[:length] in self._heads for length in range(len(path))):
            return 0
        shared = self._shared(name)
        near = self._near(shared, name)
        bottom = self._bottom[near[0].tower] if near else max(self._bottom.values())
        if feeds is None and not near:
            feeds = self._feeds_the_towers(name, shared)
            if feeds and (self._kind(name) != "embedding" or words_in(path) & POSITION_WORDS):
                # Only a table of inputs runs earlier than the rest of its module.
                loose = self._loose(path[: len(shared) + 1], self._under[shared])
                feeds = self._feeds_the_towers(loose.leader.name, shared)
        depth = self._in_tower(name, shared, near) if feeds is None else bottom * feeds
        if depth == bottom:
            self.feeders.add(name)
        return depth

    def _near(self, shared: Path, name: str) -> list[_Run]:
        """The stacks under the name's own module, unless those are of several towers."""
        under = self._under[shared]
        if len({run.tower for run in under}) == 1:
            return under
        # Lists side by side share the module that holds them.
        lists = [run for run in under if len(run.stack.path) <= len(shared) + 1]
        begun = [run for run in lists if run.openings[0] < self._position[name]]
        nearest = begun[-1:] if begun and self.model.ordered else lists[:1]
        return [run for run in under if nearest and run.tower is nearest[0].tower]

    def _has_a_place(self, name: str) -> bool:
        """Whether where it is listed says something. A tied parameter is listed once."""
        return self.model.ordered and name == self.model.by_name[name].name

    def _kind(self, name: str) -> str:
        param = self.model.by_name[name]
        is_alias = name != param.name and param.kind == "embedding"
        return guess_kind(name, param.shape) if is_alias else param.kind

    def _feeds_the_towers(self, name: str, shared: Path) -> bool:
        below, runs = tuple(name.split("."))[len(shared) :], self._under[shared]
        side = side_by_name(below, self._kind(name))
        if side is not None:
            return side or self._kind(name) == "embedding"
        if self._has_a_place(name) and len(below) > 1:
            return self._position[name] < min(run.openings[0] for run in runs)
        return self._kind(name) == "embedding" or bool(likely_side(below))

    def _in_tower(self, name: str, shared: Path, near: list[_Run]) -> int | Guess:
        path = tuple(name.split("."))
        for length in range(1, len(path)):
            if stack := near[0].tower.middles.get(path[:length]):
                return next(run.depths[-1] for run in self._under[()] if run.stack is stack)
        for run in near:
            for index, stage in enumerate(run.stack.members if run.stack.stages else ()):
                if path[: len(stage.path)] == stage.path:
                    return self._in_stage(name, run, index)
        start = max(run.depths[0] for run in near) + 1
        end = min(run.depths[-1] for run in near)
        end = end if end > 1 else 0  # what follows the last block is the head
        below, loose = path[len(shared) :], self._loose(path[: len(shared) + 1], near)
        side = side_by_name(below, self._kind(name))
        runs_as_listed = loose.holder.type == SEQUENTIAL or bool(loose.holder.graph)
        if not self._has_a_place(name):
            for run in near:
                if (depth := self._by_number(name, run, range(len(run.depths)))) is not None:
                    return depth if depth > 1 else 0
            if side and loose.leader.kind == "norm" and (doubt := loose.doubt_if_listed_last):
                return doubt
        elif passed := self._passed(name, near):
            if len(passed) < sum(len(run.depths) for run in near):
                is_past = len(near) > 1 and (side is False or min(passed) == 1)
                return end if is_past else min(passed)
            if runs_as_listed:
                return end
            feeds = loose.takes_an_image or loose.normalises_a_table if side is None else side
            return loose.doubt_if_listed_last or (start if feeds else end)
        # Frameworks list a module's own parameters before its children's, whatever they do.
        elif len(below) > 1 and (side is None or runs_as_listed):
            return start if runs_as_listed else loose.doubt_if_listed_first or start
        if side is None:
            likely = likely_side(below[:1])
            side = loose.takes_an_image or (None if likely and loose.cannot_feed else likely)
        return loose.guess if side is None else start if side else end

    def _loose(self, path: Path, near: list[_Run]) -> Loose:
        if path not in self._modules:
            holder = self.root.at(path[:-1])
            node = holder.children.get(path[-1]) or holder.tensor(path[-1])
            self._modules[path] = Loose(node, holder, [run.stack for run in near])
        return self._modules[path]

    def _passed(self, name: str, near: list[_Run]) -> list[int]:
        """The depths of the blocks that are listed before the name."""
        listed = (pair for run in near for pair in zip(run.openings, run.depths, strict=True))
        return [depth for opening, depth in listed if opening < self._position[name]]

    def _by_number(self, name: str, run: _Run, blocks: range) -> int | None:
        """The depth of a numbered sibling of some blocks, or of their stages."""
        path, first = (tuple(n.split(".")) for n in (name, run.stack.blocks[blocks[0]][0]))
        shared = len(common([path, first]))
        own, other = (NUMBERED.fullmatch(each[shared]) for each in (path, first))
        if not own or not other or own[1] != other[1]:
            return None
        earlier = (natural_order(run.stack.blocks[i][0]) < natural_order(name) for i in blocks)
        return run.depths[blocks[0]] + 1 - sum(earlier)

    def _in_stage(self, name: str, run: _Run, index: int) -> int | Guess:
        """The depth of what a stage holds beside its blocks, such as its downsampler."""
        stack, depths = run.stack, run.depths
        stage, begin = stack.members[index], sum(stack.stages[:index])
        end = begin + stack.stages[index]
        below = tuple(name.split("."))[len(stage.path) :]
        part = stage.children.get(below[0])
        mixes = part is not None and any(matrices(self.model, part.names))
        held = [below[0] in member.children for member in stack.members]
        # What joins two stages is missing from the first if it leads, or else from the last.
        joins = mixes and held.count(False) == 1 and held[0] != held[-1]
        if joins and (len(held) > 2 or not self.model.ordered):
            leads: bool | None = held[-1]
        elif self._has_a_place(name):
            passed = bisect.bisect_left(run.openings, self._position[name], begin, end)
            # A shortcut spans its stage, and may be run at either end.
            if _SHORTCUTS.intersection(words(below[0])):
                passed = max(passed, end - _CLOSE)
            return depths[0] + 1 - passed
        elif (depth := self._by_number(name, run, range(begin, end))) is not None:
            return depth
        else:
            # Or it has the width of the stage that it comes from, or of the one that it leads to.
            own = sizes(self.model, part.names if part and mixes else [])
            earlier = index > 0 and width(self.model, stack.blocks[begin - 1]) in own
            later = end < len(depths) and width(self.model, stack.blocks[end]) in own
            leads = earlier if earlier != later else side_by_name(below, self._kind(name))
            leads = likely_side(below) if leads is None else leads
        if leads is None:
            return depths[begin] if end - begin <= _CLOSE + 1 else "between"
        return depths[begin] + 1 if leads else depths[end - 1]
