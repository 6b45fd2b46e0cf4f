"""Which of a model's stacks are depth, which of those run in turn, and which side by side."""

import functools
import itertools
from dataclasses import dataclass, field

from lrplan._parameters.inputs import channels, is_input, is_vocabulary
from lrplan._parameters.param import natural_order, words
from lrplan._parameters.structure import SEQUENTIAL
from lrplan._parameters.tree import (
    Node,
    Path,
    Stack,
    common,
    has_several_layers,
    matrices,
    words_in,
)
from lrplan._parameters.vocabulary import (
    ATTENTION_WORDS,
    LISTS_OF_BLOCKS,
    MIDDLE_WORDS,
    NECK_WORDS,
    QUERY_WORDS,
    STEM_WORDS,
)

# The parts of one network, in the order in which data passes them.
_RANKED = (
    {"backbone"},
    {"encoder", "encoders", "enc", "down", "downs", "pre"},
    MIDDLE_WORDS,
    {"decoder", "decoders", "dec", "up", "ups", "post"},
)
_BACKBONE, _DOWN, _MIDDLE, _UP = range(4)
_RANKED_LISTS = {"input_blocks": _DOWN, "output_blocks": _UP}
# What a network with an input of its own is called: after that input, or after its task.
_NETWORKS = {"text", "txt", "language", "vision", "visual", "image", "img", "video", "audio"}
_NETWORKS |= {"speech", "actor", "critic", "policy", "value", "generator", "discriminator"}
_COPIES = {"ema", "teacher", "target", "momentum"}


@dataclass(eq=False)
class Tower:
    stacks: list[Stack]  # in the order in which they run
    heads: list[Path] = field(default_factory=list)  # modules known to follow them all
    middles: dict[Path, Stack] = field(default_factory=dict)  # and to follow one of them


class Unsettled(Exception):
    """The facts do not tell whether some stacks run in turn or side by side."""

    def __init__(self, titles: list[str], likely_in_turn: bool) -> None:
        self.titles = titles
        self.likely_in_turn = likely_in_turn


@dataclass(eq=False)
class _Part:
    """A module's child that holds stacks, or a stack that is made of its children."""

    title: str
    node: Node
    stacks: list[Stack]
    is_list: bool  # whether it holds nothing but one stack
    span: tuple[int, int]  # the first and the last of the module's children that it takes up

    @property
    def size(self) -> int:
        return sum(stack.size for stack in self.stacks)

    @property
    def rank(self) -> int | None:
        return _rank(self.title)

    @property
    def compound(self) -> list[Stack]:
        """Its stacks whose blocks are mostly more than one layer, with its norm."""
        model = self.node.model
        return [
            stack
            for stack in self.stacks
            if 2 * sum(has_several_layers(model, b) for b in stack.blocks) > len(stack.blocks)
        ]

    @functools.cached_property
    def takes_input(self) -> bool:
        model, names = self.node.model, self.node.names
        inside = {name for stack in self.compound for block in stack.blocks for name in block}
        # Inside a `vision_tower`, `vision` sets no part apart from another.
        if _NETWORKS.intersection(words(self.title)) - words_in(self.node.path[:-1]):
            return True
        # A first convolution of one channel takes in sound. In a block it is a depthwise one.
        first = next(matrices(model, names), None) if model.ordered else None
        if first and channels(first) in ((3,) if first.name in inside else (1, 3)):
            return True
        return any(is_input(model, name) for name in names if name not in inside)


def _rank(title: str) -> int | None:
    ranks = (rank for rank, group in enumerate(_RANKED) if group.intersection(words(title)))
    return next(ranks, _RANKED_LISTS.get(title))


def find_towers(
    node: Node, stacks: list[Stack], in_turn: bool | None = None, fed: bool = False
) -> list[Tower]:
    """The towers that a module's stacks make.

    `in_turn` is what to assume of stacks whose relation nothing tells, instead of raising
    `Unsettled`. `fed` says that all the module's data comes from a part that runs before it.
    """
    if len(stacks) == 1:
        return [Tower(stacks)]
    node = node.at(common([stack.path for stack in stacks]))
    every = _parts(node, stacks)
    main = max(every, key=lambda part: part.size)
    parts = [part for part in every if part is main or _is_depth(part, main, node)]
    if trunks := _trunks(node, parts):
        towers = [t for part in trunks for t in find_towers(part.node, part.stacks, in_turn)]
        towers[0].heads += _fed_by(trunks, node, every)
        return towers
    groups = [parts] if fed else _side_by_side(node, parts)
    towers = [tower for group in groups for tower in _joined(node, group, in_turn, fed)]
    towers[0].heads += [p.node.path for p in every if p not in parts and _is_head(p, node)]
    return towers


def _parts(node: Node, stacks: list[Stack]) -> list[_Part]:
    place = {segment: index for index, segment in enumerate(node.children)}
    parts, by_child = [], dict[str, list[Stack]]()
    for stack in stacks:
        if stack.path != node.path:
            by_child.setdefault(stack.path[len(node.path)], []).append(stack)
            continue
        own = node.only([name for member in stack.members for name in member.names])
        places = [place[member.path[-1]] for member in stack.members]
        title = stack.place[-1] if stack.place != stack.path else ""
        parts.append(_Part(title, own, [stack], True, (min(places), max(places))))
    for segment, held in by_child.items():
        child = node.children[segment]
        is_list = len(held) == 1 and held[0].place == child.path
        parts.append(_Part(segment, child, held, is_list, (place[segment],) * 2))
    if node.model.ordered:
        return sorted(parts, key=lambda part: part.span)
    return sorted(parts, key=lambda part: natural_order(part.title))


def _is_head(part: _Part, node: Node) -> bool:
    if part.node.path == node.path:
        return False
    typed = {"head", *NECK_WORDS}.intersection(words(part.node.type))
    return bool(NECK_WORDS.intersection(words(part.title)) or (typed and not part.takes_input))


def _is_depth(part: _Part, main: _Part, node: Node) -> bool:
    """Whether what a part repeats are levels, as in the model's main part.

    If not, it is a stem, a neck or the like, and is placed as any other layer is.
    """
    own = set(words(part.title))
    if own & NECK_WORDS or _is_head(part, node):
        return False
    is_tower = part.takes_input and main.takes_input
    if own & STEM_WORDS:
        return is_tower and bool(part.compound)
    if part.rank is not None or is_tower:
        return True
    in_turns = node.model.ordered and part.span[0] < main.span[1] and part.span[1] > main.span[0]
    if in_turns or (main.compound and not part.compound):
        return False
    called = words_in(s for stack in part.stacks for s in stack.place[len(node.path) :])
    outlines = [{stack.members[0].outline for stack in each.stacks} for each in (part, main)]
    like_main = own == set(words(main.title)) or outlines[0] & outlines[1]
    return bool(like_main or called & LISTS_OF_BLOCKS or part.takes_input)


def _loose(node: Node, parts: list[_Part]) -> list[str]:
    held = {name for part in parts for name in part.node.names}
    return [name for name in node.names if name not in held]


def _trunks(node: Node, parts: list[_Part]) -> list[_Part]:
    """The parts that take in the data, in a model that has a backbone or detects by queries."""
    if len(parts) < 2 or not (any(part.rank == _BACKBONE for part in parts) or _has_queries(node)):
        return []
    if any(is_vocabulary(node.model, name) for name in _loose(node, parts)):
        return []  # the other parts read tokens
    entered = [part for part in parts if part.takes_input and not _has_queries(part.node)]
    return [p for p in parts if (p.rank == _BACKBONE or p in entered) and not p.is_list]


def _has_queries(node: Node) -> bool:
    for param in node.params():
        if "quer" in param.name and len(param.shape) == 2:
            layer = words_in(param.name.split(".")[-2:-1])
            if layer & QUERY_WORDS and (param.kind == "embedding" or layer & STEM_WORDS):
                return True
    return False


def _fed_by(trunks: list[_Part], node: Node, parts: list[_Part]) -> list[Path]:
    """What a backbone feeds is the model's neck and heads, however many blocks those have."""
    # Unless the backbone takes in the data itself, some other layer may be its stem.
    others = node.children.values() if trunks[0].takes_input else [part.node for part in parts]
    return [
        other.path
        for other in others
        if other.path not in (node.path, *(part.node.path for part in trunks))
        and not any(is_input(node.model, name) for name in other.names)
    ]


def _side_by_side(node: Node, parts: list[_Part]) -> list[list[_Part]]:
    """The parts, with those apart that there is evidence to call towers of their own."""
    if node.type == SEQUENTIAL or len(parts) == 1:
        return [parts]
    if copies := [part for part in parts if any(_is_copy(part, other) for other in parts)]:
        others = [part for part in parts if part not in copies]
        return _side_by_side(node, others) + [[copy] for copy in copies]
    apart = [[part] for part in parts]
    entered = [part for part in parts if part.takes_input]
    if len(entered) > 1:
        return apart
    loose = _loose(node, parts)
    ranks = [part.rank for part in parts]
    if _DOWN in ranks and _UP in ranks:
        encoder, decoder = parts[ranks.index(_DOWN)], parts[ranks.index(_UP)]
        # A decoder is a tower if it reads tokens of its own, or attends to the encoder's.
        shares_table = not entered and any(is_vocabulary(node.model, name) for name in loose)
        is_tower = decoder in entered or shares_table or _attention(decoder) > _attention(encoder)
        return apart if is_tower and "decoder" in words(decoder.title) else [parts]
    if entered:
        rest = [part for part in parts if part not in entered]
        is_late = node.model.ordered and entered[0] is not parts[0] and not entered[0].is_list
        if is_late or any(is_input(node.model, name) for name in loose):
            return [entered, rest]
    return [parts]


def _is_copy(part: _Part, other: _Part) -> bool:
    """Whether it is an average or a teacher of the other."""
    named = [bool(_COPIES.intersection(words(each.title))) for each in (part, other)]
    return named == [True, False] and part.size == other.size


def _attention(part: _Part) -> int:
    """How many matrices of attention a block has."""
    block = max(part.stacks, key=lambda stack: stack.size).blocks[-1]
    layers = (words_in(param.name.split(".")) for param in matrices(part.node.model, block))
    return sum(bool(layer & ATTENTION_WORDS) for layer in layers)


def _joined(node: Node, parts: list[_Part], in_turn: bool | None, fed: bool) -> list[Tower]:
    """The tower that some parts make together, or each part's towers if one has several."""
    if len(parts) == 1:
        return find_towers(parts[0].node, parts[0].stacks, in_turn, fed)
    parts = _in_order(node, parts)
    towers = []
    for index, part in enumerate(parts):
        if part.rank == _MIDDLE and not part.is_list:  # it mixes its lists in ways of its own
            path = part.node.path
            towers.append(Tower([Stack(path, [part.node.names], [".".join(path)], [part.node])]))
        else:
            towers += find_towers(part.node, part.stacks, in_turn, fed or index > 0)
    if len(towers) > len(parts):
        return towers
    if not (in_turn or node.type == SEQUENTIAL or all(map(_feeds, parts, parts[1:]))):
        if in_turn is False:
            return towers
        lengths = {len(part.stacks[0].blocks) for part in parts}
        titles = [".".join(tower.stacks[0].place) for tower in towers]
        raise Unsettled(titles, len(lengths) > 1)
    middles = {path: stack for tower in towers for path, stack in tower.middles.items()}
    down = [tower for tower, part in zip(towers, parts, strict=True) if part.rank == _DOWN]
    if down and parts[-1].rank == _UP:
        # The middle of a U-Net lies between its halves, wherever it is listed.
        middle = (child.path for s, child in node.children.items() if _rank(s) == _MIDDLE)
        middles |= dict.fromkeys(middle, down[-1].stacks[-1])
    return [Tower([s for tower in towers for s in tower.stacks], towers[-1].heads, middles)]


def _in_order(node: Node, parts: list[_Part]) -> list[_Part]:
    """By what their names say, and otherwise as they are listed."""
    if node.type == SEQUENTIAL:
        return parts
    ranks, rank = {}, _BACKBONE
    for part in parts:
        unknown = rank if node.model.ordered else _BACKBONE if part.takes_input else _MIDDLE
        ranks[part] = rank = unknown if part.rank is None else part.rank
    return sorted(parts, key=ranks.__getitem__)


def _feeds(earlier: _Part, later: _Part) -> bool:
    """Whether there is evidence that one part's output goes into the other."""
    ordered = later.node.model.ordered
    if earlier.rank != later.rank:
        if later.rank == _UP or (earlier.rank is not None and (ordered or later.rank)):
            return True
        if later.title.startswith(("enc", "down")) and (ordered or earlier.takes_input):
            return True
    if words(later.title) == words(earlier.title):  # they differ by a number
        return later.is_list or later.node.shapes() != earlier.node.shapes()
    if not ordered:
        return False
    if later.is_list and earlier.is_list:
        # If one's length divides the other's, their blocks may run in turns, or side by side.
        short, long = sorted(len(part.stacks[0].blocks) for part in (earlier, later))
        is_staged = any(part.stacks[0].stages for part in (earlier, later)) and short < long
        return bool(long % short) or short < min(3, long) or is_staged or earlier.takes_input
    names = later.node.names
    ahead = itertools.takewhile(later.stacks[0].blocks[0][0].__ne__, names)
    return (earlier.is_list or earlier.takes_input) and not any(matrices(later.node.model, ahead))
