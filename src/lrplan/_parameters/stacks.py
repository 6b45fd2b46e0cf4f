"""Finding the runs of repeated blocks in a model. Which of them are depth is decided later."""

import itertools
from collections.abc import Callable, Iterable

from lrplan._parameters import flat
from lrplan._parameters.companions import with_companions
from lrplan._parameters.inputs import is_input
from lrplan._parameters.param import Param, words
from lrplan._parameters.tree import Node, Stack, words_in
from lrplan._parameters.vocabulary import HEAD_WORDS, LISTS_OF_BLOCKS

_SIDE_BY_SIDE = {"expert", "experts", "heads", "branch", "branches", "adapters"}


def find_stacks(root: Node) -> list[Stack]:
    found = _search(root, _stack_of_modules)
    # A head may repeat a layer too, but it follows the model's stack.
    return _outside_heads(found) or _outside_heads(_search(root, _stack_of_layers)) or found


def _outside_heads(stacks: Iterable[Stack]) -> list[Stack]:
    return [stack for stack in stacks if not HEAD_WORDS & words_in(stack.path)]


def _search(node: Node, recognise: Callable[[list[Node]], Stack | None]) -> list[Stack]:
    """The outermost stacks under a node."""
    families = [family for family in node.families() if not _side_by_side(family)]
    stacks = [stack for family in families if (stack := recognise(family))]
    if any(stack.stages for stack in stacks):
        # Numbered siblings of stages, such as DenseNet's transitions, lie between them.
        stacks = [stack for stack in stacks if stack.stages]
    begun = {stack.members[0] for stack in stacks}
    taken = {member for family in families if begun.intersection(family) for member in family}
    for child in node.children.values():
        if child not in taken:
            stacks += _search(child, recognise)
    held = sum(stack.size for stack in stacks if stack.path != node.path)
    held += sum(len(member.names) for member in taken)
    if 2 * held < len(node.names) > len(node.model.params) / 4:
        # Numbers explain little of this module: its blocks may be marked in another way.
        for groups in flat.groupings(node):
            blocks = [[name for member in group for name in member.names] for group in groups]
            if sum(map(len, blocks)) > len(node.names) / 2:
                firsts = [group[0] for group in groups]
                return [Stack(node.path, blocks, [".".join(f.path) for f in firsts], firsts)]
    return with_companions(node, stacks)


def _patterns(members: list[Node]) -> list[str]:
    """Patterns for these siblings, which differ only by a number, in their order."""
    first, last = (members[end].path[-1].removeprefix(members[0].stem) for end in (0, -1))
    if int(first) >= int(last):
        return [".".join(member.path) for member in members]
    return [".".join((*members[0].path[:-1], f"{members[0].stem}{{{first}..{last}}}"))]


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
        return modules if _title(family) & LISTS_OF_BLOCKS else []
    pairs = itertools.chain(itertools.pairwise(modules), zip(modules, modules[2:], strict=False))
    pair = next((pair for pair in pairs if _alike(*pair)), None)
    if pair is None:
        return []
    # A Sequential may hold a stem and a head beside its blocks.
    while not modules[0].outline & pair[0].outline:
        del modules[0]
    end = len(modules)
    while not modules[end - 1].outline & pair[0].outline:
        end -= 1
    return modules if _is_the_bulk(modules[end:], modules[:end]) else modules[:end]


def _is_the_bulk(tail: list[Node], rest: list[Node]) -> bool:
    """Whether the unlike modules at a list's end are too many, and too large, to be its head."""
    return len(tail) > 2 and sum(len(m.names) for m in tail) > sum(len(m.names) for m in rest)


def _stack_of_modules(family: list[Node]) -> Stack | None:
    members = _stages_among(family) or _repeated(family)
    if not members:
        return None
    path = members[0].path[:-1]
    inner = list(itertools.takewhile(bool, map(_inner_blocks, members)))
    if len(inner) == len(members):
        extras = [_outside(member, blocks) for member, blocks in zip(members, inner, strict=True)]
        entered = (any(is_input(members[0].model, p.name) for p in extra) for extra in extras)
        if _title(inner[0]) & LISTS_OF_BLOCKS and all(entered):
            return None  # whole models, side by side
        # Stages hold little but blocks, or grow wider. Blocks that hold parallel parts do neither.
        if not all(extras) or len({blocks[0].shapes() for blocks in inner}) > 1:
            return _staged(members, inner)
    return Stack(path, [member.names for member in members], _patterns(members), members)


def _staged(stages: list[Node], inner: list[list[Node]]) -> Stack:
    blocks: list[list[str]] = []
    beside: dict[str, int] = {}
    for stage, own in zip(stages, inner, strict=True):
        # A stage may keep each part of its blocks in a list of its own.
        for child in stage.children.values() if len(own) > 1 else ():
            for parts in child.families() if child not in own else ():
                if len(parts) == len(own) and parts != own and _repeated(parts) == parts:
                    for index, part in enumerate(parts, len(blocks)):
                        beside.update(dict.fromkeys(part.names, index))
        blocks += [block.names for block in own]
    patterns = [pattern for own in inner for pattern in _patterns(own)]
    return Stack(stages[0].path[:-1], blocks, patterns, stages, list(map(len, inner)), beside)


def _stages_among(family: list[Node]) -> list[Node]:
    """The members that are stages, however unlike the blocks of one are to those of the next."""

    def is_stage(member: Node) -> bool:
        blocks = _inner_blocks(member)
        return bool(blocks) and not _outside(member, blocks)

    if not any(map(is_stage, family[:2])):
        return []
    stages = [member for member in family if _inner_blocks(member)]
    if _is_the_bulk(family[family.index(stages[-1]) + 1 :], stages):
        return []
    # They hold only blocks, and a Sequential has other layers between them. Or each keeps its
    # blocks under the same name.
    lists = {_inner_blocks(stage)[0].path[len(stage.path) : -1] for stage in stages}
    same_list = len(stages) == len(family) and len(lists) == 1 and () not in lists
    return stages if len(stages) > 1 and (same_list or all(map(is_stage, stages))) else []


def _inner_blocks(member: Node) -> list[Node]:
    holders = sorted(member.children.values(), key=lambda child: child.path[-1] != "blocks")
    for holder in (member, *holders):
        for family in holder.families():
            if _side_by_side(family):
                continue
            # The one block of a short stage need not be in a list named like blocks.
            first = family[0]
            is_all = first.path[-1][-1] in "01" and len(first.names) == len(member.names)
            lone = family if len(family) == 1 and (first.path[-1] == "0" or is_all) else []
            if blocks := _repeated(family) or [block for block in lone if block.has_children]:
                return blocks
    return []


def _outside(member: Node, blocks: list[Node]) -> list[Param]:
    inside = {param.name for block in blocks for param in block.params()}
    return [param for param in member.params() if param.name not in inside]


def _stack_of_layers(family: list[Node]) -> Stack | None:
    """A list of single layers counts only if it is named, has no gaps and repeats."""
    path, stem = family[0].path, family[0].stem
    numbers = [int(member.path[-1][len(stem) :]) for member in family]
    titled = bool(_title(family) & LISTS_OF_BLOCKS)
    named = titled or stem.endswith("_") or (not stem and len(path) > 1)
    if not named or numbers[-1] - numbers[0] + 1 != len(family) or (len(family) < 2 and not titled):
        return None
    if titled:
        repeats = all(_alike(family[0], member) for member in family)
    else:
        repeats = len({(member.outline, member.shapes()) for member in family}) == 1
    if not repeats:
        return None
    return Stack(path[:-1], [member.names for member in family], _patterns(family), family)
