"""A model as a tree of modules, with the facts about each that bear on its depth."""

from __future__ import annotations

import functools
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from lrplan._parameters.param import Model, Param, words
from lrplan._parameters.structure import Graph, Row

Path = tuple[str, ...]

NUMBERED = re.compile(r"(.*?)(\d+)", re.ASCII)
_NUMBERS = re.compile(r"\d+(?=\.)", re.ASCII)
_UNKNOWN: Row = ("", (), ())


class Node:
    """A module. It is taken apart only as far as a search looks."""

    def __init__(self, model: Model, path: Path, names: list[str], row: Row) -> None:
        self.model = model
        self.path = path
        self.names = names  # of all that lies under it
        self.type = row[0]  # empty where only names are known
        self.graph: Graph = row[2]
        self._row = row
        self._offset = sum(len(segment) + 1 for segment in path)

    @classmethod
    def root(cls, model: Model) -> Node:
        names = [param.name for param in model.params]
        if len(names) < len(model.by_name):
            # A tied parameter is listed once, so the place of its other names says nothing.
            names += [alias for param in model.params for alias in param.aliases]
        return cls(model, (), names, (model.structure or [_UNKNOWN])[-1])

    def only(self, names: list[str], graph: Graph | None = None) -> Node:
        """The same module, as if it held only these."""
        row = (self.type, self._row[1], self.graph if graph is None else graph)
        return Node(self.model, self.path, names, row)

    @functools.cached_property
    def children(self) -> dict[str, Node]:
        below: dict[str, list[str]] = defaultdict(list)
        offset, prefix, latest = self._offset, "\0", list[str]()
        for name in self.names:
            if name.startswith(prefix):  # a child's names mostly come together
                latest.append(name)
            elif (end := name.find(".", offset)) >= 0:
                prefix, latest = name[: end + 1], below[name[offset:end]]
                latest.append(name)
            elif name[offset:].isdecimal():  # an entry in a list of bare tensors
                below[name[offset:]].append(name)
        rows = {segment: self.model.structure[index] for segment, index in self._row[1]}
        return {
            key: Node(self.model, (*self.path, key), names, rows.get(key, _UNKNOWN))
            for key, names in below.items()
        }

    def tensor(self, leaf: str) -> Node:
        """One of its own parameters, as if that were a module."""
        return Node(self.model, (*self.path, leaf), [".".join((*self.path, leaf))], _UNKNOWN)

    def at(self, path: Path) -> Node:
        """A module that lies under it, by its path from the root."""
        node = self
        for segment in path[len(self.path) :]:
            node = node.children[segment]
        return node

    def params(self) -> Iterator[Param]:
        return map(self.model.by_name.__getitem__, self.names)

    @functools.cached_property
    def outline(self) -> frozenset[tuple[str, int]]:
        """What lies under it, with numbers and sizes left out."""
        return frozenset(
            (_NUMBERS.sub("", name[self._offset :]), len(param.shape))
            for name, param in zip(self.names, self.params(), strict=True)
        )

    @property
    def stem(self) -> str:
        """What it is called, without its number."""
        return self.path[-1].rstrip("0123456789")

    @property
    def has_children(self) -> bool:
        return any(name.find(".", self._offset) >= 0 for name in self.names)

    def shapes(self) -> frozenset[tuple[int, ...]]:
        return frozenset(param.shape for param in self.params())

    def families(self) -> list[list[Node]]:
        """Its children that differ only by a number, each family in order."""
        by_stem: dict[str, dict[int, Node]] = {}
        for segment, child in self.children.items():
            if numbered := NUMBERED.fullmatch(segment):
                by_stem.setdefault(numbered[1], {})[int(numbered[2])] = child
        families = []
        for members in by_stem.values():
            # A decoder may count down, to match the encoder's levels: `up4`, `up3`, `up2`.
            counts_down = self.model.ordered and list(members) == sorted(members, reverse=True)
            family = [members[n] for n in sorted(members, reverse=counts_down)]
            families.append(family[::-1] if _runs_backwards(family) else family)
        return families


@dataclass(eq=False)
class Stack:
    """A run of repeated blocks."""

    path: Path  # of the module that holds it
    blocks: list[list[str]]  # each block's names
    patterns: list[str]  # that name its blocks, as `layers` does
    members: list[Node] = field(default_factory=list)  # its blocks, or its stages if it has any
    stages: list[int] = field(default_factory=list)  # the number of blocks in each
    beside: dict[str, int] = field(default_factory=dict)  # names that go with a block outside it

    @property
    def size(self) -> int:
        return sum(map(len, self.blocks))

    @property
    def place(self) -> Path:
        """Its path, and what its members are called if they have more than a number."""
        stem = self.members[0].stem if self.members else ""
        return (*self.path, stem) if stem else self.path


def _runs_backwards(family: list[Node]) -> bool:
    """Whether these are a convolutional decoder's levels, numbered from its narrow end."""
    model, title = family[0].model, family[0].stem or "".join(family[0].path[-2:-1])
    if not title.lower().startswith(("up", "dec")):
        return False
    layers = [[p.name for p in matrices(model, each.names) if len(p.shape) > 3] for each in family]
    if not all(layers):
        return False
    takes, gives = ([features(model, each[end])[-end] for each in layers] for end in (0, -1))
    return gives == sorted(gives) and gives[0] < gives[-1] and takes[1:] != gives[:-1]


def common(paths: Sequence[Path]) -> Path:
    """The deepest module that holds them all."""
    shared = paths[0]
    for path in paths:
        while path[: len(shared)] != shared:
            shared = shared[:-1]
    return shared


def words_in(path: Iterable[str]) -> set[str]:
    return {word for segment in path for word in words(segment)}


def matrices(model: Model, names: Iterable[str]) -> Iterator[Param]:
    return (param for name in names if (param := model.by_name[name]).kind == "matrix")


def has_several_layers(model: Model, names: Iterable[str]) -> bool:
    return len(list(itertools.islice(matrices(model, names), 2))) > 1


def features(model: Model, name: str) -> tuple[int, int]:
    """How many a layer takes in and gives out. Frameworks put them on either axis."""
    shape = (1, 1, *model.by_name[name].shape)[-max(2, len(model.by_name[name].shape)) :]
    layer, _, leaf = name.rpartition(".")
    takes, gives = (shape[1], shape[0]) if leaf.endswith("weight") else shape[-2:]
    bias = model.by_name.get(f"{layer}.bias")
    return (gives, takes) if bias and bias.shape == (takes,) else (takes, gives)


def sizes(model: Model, names: Iterable[str]) -> Counter[int]:
    return Counter(size for name in names for size in model.by_name[name].shape if size != 1)


def width(model: Model, names: Iterable[str]) -> int:
    """The size that is most common among a block's axes: that of what flows through it."""
    counts = sizes(model, names)
    return max(counts, key=lambda size: (size > 7, counts[size]), default=1)  # 7: not a kernel's
