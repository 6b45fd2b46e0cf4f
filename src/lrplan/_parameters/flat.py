"""Blocks among siblings that no list numbers: told by their types, their names or the graph."""

import re
from collections.abc import Iterable, Iterator

from lrplan._parameters.graph import stretches
from lrplan._parameters.param import natural_order
from lrplan._parameters.structure import SEQUENTIAL
from lrplan._parameters.tree import Node, has_several_layers

Groups = list[list[Node]]  # the siblings that make up each block

# What the layers of one block share: `conv2_block1`, `block_3`, `block2a`, `Mixed_5b`.
_UP_TO_BLOCK = re.compile(r".*(?:block|layer)_?\d+[a-z]?(?=_|$)", re.ASCII)
_UP_TO_NUMBER = re.compile(r"\D*\d+[a-z]?(?=_|$)", re.ASCII)
_COUNTERS = re.compile(r"\d+[a-z]?", re.ASCII)


def groupings(node: Node) -> Iterator[Groups]:
    """The ways in which a module's children make two blocks or more."""
    if len(node.children) > 1:
        for grouping in (_by_shared_start, _by_type, _by_graph):
            if len(groups := grouping(node)) > 1:
                yield groups


def _by_shared_start(node: Node) -> Groups:
    """Siblings whose names have the block's number inside: `block_3_expand`, `block_3_project`."""
    forms: dict[str, dict[str, list[Node]]] = {}
    for segment, child in node.children.items():
        if start := _UP_TO_BLOCK.match(segment) or _UP_TO_NUMBER.match(segment):
            forms.setdefault(_COUNTERS.sub("", start[0]), {}).setdefault(start[0], []).append(child)
    blocks = max(forms.values(), key=lambda form: _size(list(form.values())), default={})
    if node.model.ordered and len(blocks) > 2:
        # Layers that are listed in turns and numbered alike: `conv_dw_1`, `conv_pw_1`, `conv_dw_2`.
        place = {child: index for index, child in enumerate(node.children.values())}
        opens = [place[group[0]] for group in blocks.values()]
        for form in forms.values():
            if form is not blocks and _numbers(form) == _numbers(blocks):
                first, *_, last = (place[group[0]] for group in form.values())
                if first < opens[1] and last > opens[-2]:
                    for group, more in zip(blocks.values(), form.values(), strict=True):
                        group.extend(more)
                        group.sort(key=place.__getitem__)
    if all(len(group) == 1 and group[0].path[-1][-1].isdigit() for group in blocks.values()):
        return []  # a numbered list, which was judged as one
    starts = list(blocks) if node.model.ordered else sorted(blocks, key=natural_order)
    return [blocks[start] for start in starts]


def _numbers(starts: Iterable[str]) -> list[list[str]]:
    return [_COUNTERS.findall(start) for start in starts]


def _size(groups: Groups) -> int:
    return sum(len(member.names) for group in groups for member in group)


def _by_type(node: Node) -> Groups:
    """Siblings of one class that each hold several layers, where their order is known."""
    kinds: dict[str, Groups] = {}
    for child in node.children.values():
        if child.type not in ("", SEQUENTIAL) and not child.graph and _is_one_block(child):
            kinds.setdefault(child.type, []).append([child])
    groups = max(kinds.values(), key=_size, default=[])
    # Two of a kind may as well run side by side, as an actor and a critic do.
    return groups if len(groups) > 2 or node.type == SEQUENTIAL else []


def _is_one_block(node: Node) -> bool:
    has_table = any(param.kind == "embedding" for param in node.params())
    return has_several_layers(node.model, node.names) and not has_table


def _by_graph(node: Node) -> Groups:
    left = dict(node.children)  # a layer that is called again goes with its first call
    groups = ([left.pop(s) for s in each if s in left] for each in stretches(node.graph))
    return [group for group in groups if group]
