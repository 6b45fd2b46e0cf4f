"""Finding a model's stacks of repeated blocks, from the structure of its names."""

from __future__ import annotations

import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from lrplan._parameters.param import Model, Param, words

_NUMBERED = re.compile(r"(.*?)(\d+)", re.ASCII)
_NUMBERS = re.compile(r"\d+(?=\.)", re.ASCII)
HEAD_WORDS = {"head", "heads", "classifier", "pooler"}
_SIDE_BY_SIDE = {"expert", "experts", "heads", "branch", "branches", "adapters"}
_LISTS_OF_BLOCKS = {"h", "layer", "layers", "block", "blocks", "resblocks", "stage", "stages"}


class Node:
    """A module, as far as names show it. It is taken apart only as far as the search looks."""

    def __init__(self, model: Model, path: tuple[str, ...], names: list[str]) -> None:
        self.path = path
        self.names = names  # of all that lies under it
        self._model = model
        self._offset = sum(len(segment) + 1 for segment in path)

    @functools.cached_property
    def children(self) -> dict[str, Node]:
        below, offset = defaultdict(list), self._offset
        for name in self.names:
            if (end := name.find(".", offset)) >= 0:
                below[name[offset:end]].append(name)
            elif name[offset:].isdecimal():  # an entry in a list of bare tensors
                below[name[offset:]].append(name)
        return {key: Node(self._model, (*self.path, key), names) for key, names in below.items()}

    def params(self) -> Iterator[Param]:
        return map(self._model.by_name.__getitem__, self.names)

    @functools.cached_property
    def outline(self) -> frozenset[tuple[str, int]]:
        """What lies under it, with numbers and sizes left out."""
        return frozenset(
            (_NUMBERS.sub("", name[self._offset :]), len(param.shape))
            for name, param in zip(self.names, self.params(), strict=True)
        )

    @property
    def has_children(self) -> bool:
        return any(name.find(".", self._offset) >= 0 for name in self.names)

    def shapes(self) -> frozenset[tuple[int, ...]]:
        return frozenset(param.shape for param in self.params())

    def families(self) -> list[list[Node]]:
        """Its children that differ only by a number, each family in order."""
        by_stem: dict[str, dict[int, Node]] = {}
        for segment, child in self.children.items():
            if numbered := _NUMBERED.fullmatch(segment):
                by_stem.setdefault(numbered[1], {})[int(numbered[2])] = child
        return [[members[n] for n in sorted(members)] for members in by_stem.values()]


@dataclass
class Stack:
    path: tuple[str, ...]  # of the module that holds it
    blocks: list[list[str]]  # each block's names
    stages: list[int] = field(default_factory=list)  # the number of blocks in each, if it has any
    beside: dict[str, int] = field(default_factory=dict)  # names that go with a block outside it


def find_stacks(model: Model) -> list[Stack]:
    root = Node(model, (), list(model.by_name))
    found = list(_search(root, _stack_of_modules))
    # A head may repeat a layer too, but it follows the model's stack.
    return _outside_heads(found) or _outside_heads(_search(root, _stack_of_layers)) or found


def _outside_heads(stacks: Iterable[Stack]) -> list[Stack]:
    return [s for s in stacks if not any(HEAD_WORDS.intersection(words(part)) for part in s.path)]


def _search(node: Node, recognise: Callable[[list[Node]], Stack | None]) -> Iterator[Stack]:
    """The outermost stacks under a node."""
    families = [family for family in node.families() if not _side_by_side(family)]
    stacks = {family[0]: stack for family in families if (stack := recognise(family))}
    if any(stack.stages for stack in stacks.values()):
        # Numbered siblings of stages, such as DenseNet's transitions, lie between them.
        stacks = {first: stack for first, stack in stacks.items() if stack.stages}
    taken = {member for family in families if family[0] in stacks for member in family}
    yield from stacks.values()
    lists = {}
    for child in node.children.values():
        if child not in taken:
            lists[child] = list(_search(child, recognise))
    yield from _without_companions(lists)


def _without_companions(found: dict[Node, list[Stack]]) -> Iterator[Stack]:
    """Attach lists that run beside a stack, one entry to a stage or block, to that stack."""
    order = list(found)
    companions = set()
    for owner, stacks in found.items():
        if len(stacks) != 1 or stacks[0].path != owner.path or owner in companions:
            continue
        stack = stacks[0]
        sizes = stack.stages or [1] * len(stack.blocks)
        for other in order:
            entries = [str(index) for index in range(len(sizes))]
            is_tower = found[other] and (not stack.stages or found[other][0].stages)
            if is_tower or len(sizes) < 2 or set(other.children) != set(entries):
                continue
            if not stack.stages and any(p.kind != "norm" for p in other.params()):
                continue
            companions.add(other)
            leads = bool(stack.stages) and order.index(other) < order.index(owner)
            for entry, size, end in zip(entries, sizes, itertools.accumulate(sizes), strict=True):
                block = end - 1 - (size if leads else 0)
                stack.beside.update(dict.fromkeys(other.children[entry].names, block))
    return (stack for node in order if node not in companions for stack in found[node])


def _title(family: list[Node]) -> set[str]:
    path = family[0].path
    return set(words(path[-1]) or words(path[-2] if len(path) > 1 else ""))


def _side_by_side(family: list[Node]) -> bool:
    return bool(_title(family) & _SIDE_BY_SIDE)


def _alike(one: Node, other: Node) -> bool:
    return 2 * len(one.outline & other.outline) > min(len(one.outline), len(other.outline))


def _repeated(family: list[Node]) -> list[Node]:
    """The members that are blocks: modules of modules, of which some are alike."""
    modules = [member for member in family if member.has_children]
    if len(family) == 1:
        return modules if _title(family) & _LISTS_OF_BLOCKS else []
    pairs = itertools.chain(itertools.pairwise(modules), zip(modules, modules[2:], strict=False))
    pair = next((pair for pair in pairs if _alike(*pair)), None)
    if pair is None:
        return []
    # A Sequential may hold a stem and a head beside its blocks.
    while not modules[0].outline & pair[0].outline:
        del modules[0]
    while not modules[-1].outline & pair[0].outline:
        del modules[-1]
    return modules


def _stack_of_modules(family: list[Node]) -> Stack | None:
    members = _stages_among(family) or _repeated(family)
    if not members:
        return None
    path = members[0].path[:-1]
    inner = list(itertools.takewhile(bool, map(_inner_blocks, members)))
    if len(inner) == len(members):
        extras = [_outside(member, blocks) for member, blocks in zip(members, inner, strict=True)]
        if all(any(param.kind == "embedding" for param in extra) for extra in extras):
            return None  # whole models, side by side
        # Stages hold little but blocks, or grow wider. Blocks that hold parallel parts do neither.
        if not all(extras) or len({blocks[0].shapes() for blocks in inner}) > 1:
            blocks = [block.names for blocks in inner for block in blocks]
            return Stack(path, blocks, list(map(len, inner)))
    return Stack(path, [member.names for member in members])


def _stages_among(family: list[Node]) -> list[Node]:
    """The members that hold only blocks, where a Sequential has other layers between those."""

    def is_stage(member: Node) -> bool:
        blocks = _inner_blocks(member)
        return bool(blocks) and not _outside(member, blocks)

    if not any(map(is_stage, family[:2])):
        return []
    stages = [member for member in family if _inner_blocks(member)]
    return stages if len(stages) > 1 and all(map(is_stage, stages)) else []


def _inner_blocks(member: Node) -> list[Node]:
    for holder in (member, *member.children.values()):
        for family in holder.families():
            # The one block of a short stage need not be in a list named like blocks.
            first = family[0]
            is_all = first.path[-1][-1] in "01" and len(first.names) == len(member.names)
            lone = family if len(family) == 1 and (first.path[-1] == "0" or is_all) else []
            blocks = _repeated(family) or [block for block in lone if block.has_children]
            if blocks and not _side_by_side(family):
                return blocks
    return []


def _outside(member: Node, blocks: list[Node]) -> list[Param]:
    inside = {param.name for block in blocks for param in block.params()}
    return [param for param in member.params() if param.name not in inside]


def _stack_of_layers(family: list[Node]) -> Stack | None:
    """A list of single layers counts only if it is named, has no gaps and repeats."""
    path = family[0].path
    stem = path[-1].rstrip("0123456789")
    numbers = [int(member.path[-1][len(stem) :]) for member in family]
    titled = bool(_title(family) & _LISTS_OF_BLOCKS)
    named = titled or stem.endswith("_") or (not stem and len(path) > 1)
    if not named or numbers[-1] - numbers[0] + 1 != len(family) or (len(family) < 2 and not titled):
        return None
    if titled:
        repeats = all(_alike(family[0], member) for member in family)
    else:
        repeats = len({(member.outline, member.shapes()) for member in family}) == 1
    if not repeats:
        return None
    return Stack(path[:-1], [member.names for member in family])
