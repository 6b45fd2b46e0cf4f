"""Lists that run beside a stack, an entry to each block or stage: downsamplers, norms, adapters."""

import itertools

from lrplan._parameters.inputs import is_input
from lrplan._parameters.tree import (
    Node,
    Stack,
    has_several_layers,
    matrices,
    sizes,
    width,
    words_in,
)
from lrplan._parameters.vocabulary import HEAD_WORDS, LISTS_OF_BLOCKS, MIDDLE_WORDS, NECK_WORDS

_FEWEST = 4  # entries, for their number alone to be no coincidence
_LARGEST_KERNEL = 16


def with_companions(node: Node, stacks: list[Stack]) -> list[Stack]:
    """The stacks under a module, with each list in it that runs beside one attached to that."""
    near = [stack for stack in stacks if len(stack.path) <= len(node.path) + 1]
    if not near:
        return stacks
    near.sort(key=lambda stack: -stack.size)
    lists = _lists(node, near)
    place = {segment: index for index, segment in enumerate(node.children)}

    def span(members: list[Node]) -> list[int]:
        return sorted(place[members[end].path[len(node.path)]] for end in (0, -1))

    attached: list[Stack] = []
    led: set[Stack] = set()
    for entries in lists:
        own = next((stack for stack in near if stack.members[0] in entries), None)
        for stack in near[: near.index(own)] if own else near:
            (early, late), (begin, end) = span(entries), span(stack.members)
            if stack in attached or (node.model.ordered and early < end and late > begin):
                continue  # where they are listed in turns, the order places them
            is_ahead = node.model.ordered and late < begin
            if stack.stages:
                # What is listed between such a list and the stages can be no stem.
                blocks = _beside_stages(entries, own, stack, is_ahead, is_ahead and stack in led)
            else:
                blocks = _beside_blocks(entries, own, stack, lists)
            for entry, block in zip(entries, blocks, strict=False):
                stack.beside.update(dict.fromkeys(entry.names, block))
            if blocks:
                attached += [own] if own else []
                led.update([stack] if is_ahead else [])
                break
    return [stack for stack in stacks if stack not in attached]


def _lists(node: Node, near: list[Stack]) -> list[list[Node]]:
    """The module's numbered children, and its children that are lists, but for stems and such."""
    stems = {stack.members[0].stem for stack in near[:1] if stack.path == node.path}
    lists = node.families() + [
        family
        for child in node.children.values()
        if child.stem not in stems
        for family in child.families()
        if len(family) == len(child.children)
    ]
    apart = {*HEAD_WORDS, *NECK_WORDS, *MIDDLE_WORDS, "stem"}
    return [e for e in lists if len(e) > 1 and not words_in(e[0].path[len(node.path) :]) & apart]


def _beside_stages(
    entries: list[Node], own: Stack | None, stack: Stack, is_ahead: bool, surely_leads: bool
) -> list[int]:
    """The block that each entry goes with, if they run between the stages."""
    ends = [end - 1 for end in itertools.accumulate(stack.stages)]
    extra = len(entries) - len(ends)
    if (own and own.stages) or extra not in (-1, 0, int(_all_norms(entries))):
        return []  # the one norm more is the final one
    if not (surely_leads or _fits(entries, [stack.blocks[end] for end in ends])):
        return []
    if extra < 0:
        return ends if _widen(stack, ends) else []
    first = next(matrices(entries[0].model, entries[0].names), None)
    named = words_in(entries[0].path[-2:]) & {"embed", "embeds", "embeddings", "pos"}
    leads = is_ahead or named or (first and is_input(entries[0].model, first.name))
    return [-1, *ends[:-1]] if leads else ends


def _beside_blocks(
    entries: list[Node], own: Stack | None, stack: Stack, lists: list[list[Node]]
) -> list[int]:
    """The block that each entry goes with, if they run in turns with the blocks."""
    model, count = entries[0].model, len(stack.blocks)
    blocks = list(range(count))
    if len(entries) == count:
        # Where the norms have lists of their own, each list holds one part of every block.
        has_norm = any(param.kind == "norm" for param in stack.members[0].params())
        parts = not has_norm and any(_all_norms(each) for each in lists if len(each) == count)
        if parts or (_all_norms(entries) and not own):
            return blocks
    is_single = not has_several_layers(model, entries[0].names)
    if own and not is_single and words_in(own.place[-1:]) & LISTS_OF_BLOCKS:
        return []
    if _widen(stack, blocks):
        is_beside = count - len(entries) in (0, 1) and (is_single or not own)
    else:
        is_alike = len({entry.shapes() for entry in entries}) == 1
        is_beside = count == len(entries) >= _FEWEST and is_alike
        is_beside &= entries[0].outline != stack.members[0].outline
    return blocks if is_beside and _fits(entries, stack.blocks) else []


def _all_norms(entries: list[Node]) -> bool:
    return all(param.kind == "norm" for entry in entries for param in entry.params())


def _widen(stack: Stack, blocks: list[int]) -> bool:
    """Whether the blocks have widths enough to tell by them what goes with which."""
    return len({width(stack.members[0].model, stack.blocks[index]) for index in blocks}) > 2


def _fits(entries: list[Node], blocks: list[list[str]]) -> bool:
    """Whether each entry has its block's width, and they do not all lead to one, as a neck's do."""
    model = entries[0].model
    widths = [width(model, block) for block in blocks]
    found = [set(sizes(model, entry.names)) for entry in entries]
    if len(set(widths)) > 2 and max(set.intersection(*found), default=0) > _LARGEST_KERNEL:
        return False
    return 2 * sum(each in own for each, own in zip(widths, found, strict=False)) > len(entries)
