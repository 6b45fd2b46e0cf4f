"""What each embedding and matrix does: take in the data, give out the result, or neither."""

import math
from collections.abc import Sequence

from lrplan._parameters.depth import Patterns, chosen_sides, lay_out, refusal
from lrplan._parameters.param import Model, Param, natural_order, words
from lrplan._parameters.placing import Layout
from lrplan._parameters.tree import NUMBERED, common, features, matrices, words_in
from lrplan._parameters.vocabulary import ATTENTION_WORDS, likely_side, side_by_name

ROLES = ("input", "hidden", "output")
# Siblings that are both called so are alternatives: `box_head` does not feed `class_head`.
_ONE_OF_SEVERAL = {"head", "heads", "classifier", "predictor", "projection"}
_LAST = {"head", "classifier", "out", "output", "logits", "final", "last", "unembed"}
_CONNECTORS = {"projector", "connector", "merger", "adapter", "mm"}  # from one tower to the next


def roles(
    model: Model, layers: Patterns = None, before: Patterns = None, after: Patterns = None
) -> dict[str, str]:
    """The role of each embedding and matrix, by name. The patterns are those of layer decay."""
    layouts = lay_out(model, layers, before, after)
    if any(any(matrices(model, layout.unplaced)) for layout in layouts):
        raise refusal(model, layouts, layers, before, after)
    if layouts:
        inputs = {name for layout in layouts for name in _inputs(layout)}
        outputs = {name for layout in layouts for name in _outputs(layout)}
    else:
        inputs, outputs = _ends(model, chosen_sides(model, before, after, []))
    found = {}
    for param in model.params:
        if param.kind == "embedding":
            found[param.name] = "input"
        elif param.kind == "matrix":
            is_input, is_output = (not ends.isdisjoint(param._names) for ends in (inputs, outputs))
            found[param.name] = "input" if is_input else "output" if is_output else "hidden"
    return found


def _inputs(layout: Layout) -> set[str]:
    if any(len(layout.model.by_name[name].shape) > 1 for name in layout.feeders):
        return layout.feeders
    return _lone_matrices(layout.model, [tower.stacks[0].blocks[0] for tower in layout.towers])


def _lone_matrices(model: Model, blocks: list[list[str]]) -> set[str]:
    """In a list of single layers with nothing around it, the ends are the model's own."""
    held = [[param.name for param in matrices(model, block)] for block in blocks]
    return {names[0] for names in held if len(names) == 1}


def _outputs(layout: Layout) -> set[str]:
    """The matrices after the blocks whose output no other takes in."""
    model = layout.model
    # A table that is tied to the head counts here, as it keeps the layer before it hidden.
    heads = [
        name
        for name in layout.root.names
        if not layout.depths.get(name) and _is_layer(model.by_name[name])
    ]
    if not heads:
        return _lone_matrices(model, [tower.stacks[-1].blocks[-1] for tower in layout.towers])
    if not model.ordered:
        heads.sort(key=lambda name: (_is_called_last(name), natural_order(name)))
    sizes = {name: features(model, name) for name in heads}
    towers = {name: layout.tower_of(name) for name in heads}
    place = {name: index for index, name in enumerate(heads)}

    def feeds(name: str, other: str) -> bool:
        apart = towers[name] and towers[other] and towers[name] is not towers[other]
        if apart or name == other or not _fits(model, name, other, sizes):
            return False
        if _are_alternatives(name, other):
            return False
        if place[other] > place[name]:
            return True
        if model.ordered:  # a head may list its last layer first
            return _are_near(name, other) and _is_called_last(other) > _is_called_last(name)
        return not _fits(model, other, name, sizes) and not _is_called_last(name)

    def is_inner(name: str) -> bool:
        own = words_in(name.split("."))
        connects = own & _CONNECTORS and len(layout.towers) > 1
        return bool(connects or (own & ATTENTION_WORDS and name != heads[-1]))

    return {n for n in heads if not is_inner(n) and not any(feeds(n, other) for other in heads)}


def _are_near(name: str, other: str) -> bool:
    return name.partition(".")[0] == other.partition(".")[0]


def _is_layer(param: Param) -> bool:
    return param.kind == "matrix" or (param.kind == "embedding" and bool(param.aliases))


def _is_called_last(name: str) -> bool:
    return bool(_LAST & words_in(name.split(".")[-2:]))


def _fits(model: Model, name: str, other: str, sizes: dict[str, tuple[int, int]]) -> bool:
    """Whether the other layer can take in what this one gives out."""
    (_, gives), (takes, gives_next) = sizes[name], sizes[other]
    if gives == takes or (takes == 1 and gives == gives_next):  # the second is depthwise
        return True
    if gives and len(model.by_name[name].shape) > 2 == len(model.by_name[other].shape):
        return takes == gives * math.isqrt(takes // gives) ** 2  # a square map, flattened
    if not _are_near(name, other):
        return False
    # Within one module it may be split, as for a gate or attention, or be joined with others.
    if gives in (2 * takes, 3 * takes) or takes in (2 * gives, 3 * gives):
        return True
    return any(gives + more == takes and _are_near(name, n) for n, (_, more) in sizes.items())


def _are_alternatives(name: str, other: str) -> bool:
    paths = [tuple(each.split(".")) for each in (name, other)]
    shared = len(common(paths))
    one, two = (path[shared] for path in paths)
    if one.isdecimal() and two.isdecimal():
        return shared > 0 and "heads" in words(paths[0][shared - 1])
    called = [words(one), words(two)]
    same_form = len(called[0]) == len(called[1]) and called[0][-1:] == called[1][-1:]
    return same_form and bool(_ONE_OF_SEVERAL.intersection(called[0][-1:]))


def _ends(model: Model, sides: dict[str, bool]) -> tuple[set[str], set[str]]:
    """The first matrix and the last of a model that has no stack."""
    names = [param.name for param in model.params if param.kind == "matrix"]
    chosen = [{name for name in names if sides.get(name) is side} for side in (True, False)]
    if len(names) > 1 and not model.ordered and not _are_numbered(names):
        first, last = chosen[0] or _named_end(names, True), chosen[1] or _named_end(names, False)
        if not first or not last:
            raise refusal(model, [], None, None, None)
        return first, last
    if not model.ordered:
        names.sort(key=natural_order)
    is_tied = any(
        param.kind == "embedding" and _is_called_last(name)
        for param in model.params
        for name in (param._names if param.aliases else ())
    )
    last = chosen[1] or (set() if is_tied else set(names[-1:]))
    return chosen[0] or set(names[:1]) - last, last


def _are_numbered(names: Sequence[str]) -> bool:
    """Whether they differ only by a number, in one segment."""
    paths = [tuple(name.split(".")) for name in names]
    shared = len(common(paths))
    found = [NUMBERED.fullmatch(path[shared]) for path in paths]
    stems, numbers = ({each[i] if each else None for each in found} for i in (1, 2))
    return None not in stems and len(stems) == 1 and len(numbers) == len(names)


def _named_end(names: list[str], feeds: bool) -> set[str]:
    """The matrix that the names put first or last, if they single one out."""
    paths = {name: tuple(name.split(".")) for name in names}
    shared = len(common(list(paths.values())))
    sides = {}
    for name, path in paths.items():
        side = side_by_name(path[shared:], "matrix")
        sides[name] = likely_side(path[shared:]) if side is None else side
    # If no name says so, it is among those that say nothing.
    found = [n for n in names if sides[n] is feeds] or [n for n in names if sides[n] is None]
    if len(found) > 1 and _are_numbered(found):
        found = [(min if feeds else max)(found, key=natural_order)]
    return set(found) if len(found) == 1 else set()
