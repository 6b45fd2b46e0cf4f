"""How far below the top each parameter lies: the exponent of its layer decay."""

import re
from collections.abc import Sequence

from lrplan._errors import PlanError, quote, within
from lrplan._parameters import advice
from lrplan._parameters.graph import by_inputs
from lrplan._parameters.param import Model, natural_order
from lrplan._parameters.patterns import Matcher, select
from lrplan._parameters.placing import Layout
from lrplan._parameters.stacks import find_stacks
from lrplan._parameters.towers import Tower, Unsettled, find_towers
from lrplan._parameters.tree import Node, Stack, common

Patterns = Sequence[str] | None


def exponents(
    model: Model, layers: Patterns = None, before: Patterns = None, after: Patterns = None
) -> dict[str, int]:
    """For each parameter, the power to which the layer decay is raised."""
    layouts = lay_out(model, layers, before, after)
    if not layouts or any(layout.unplaced for layout in layouts):
        raise refusal(model, layouts, layers, before, after)
    depths = layouts[0].depths
    for layout in layouts[1:]:
        depths |= layout.depths
    for param in model.params if len(model.by_name) > len(model.params) else ():
        depths[param.name] = max(depths.pop(name, 0) for name in param._names)
    return depths


def lay_out(model: Model, layers: Patterns, before: Patterns, after: Patterns) -> list[Layout]:
    """The model's names in their towers; nothing if it has no stack."""
    root = Node.root(model)
    if layers:
        with within("layers"):
            layouts = [Layout(root, _named_towers(model, layers))]
    else:
        pieces = _pieces(root)
        try:
            layouts = [Layout(piece, find_towers(piece, stacks)) for piece, stacks in pieces]
        except Unsettled as unsettled:
            ways = (unsettled.likely_in_turn, not unsettled.likely_in_turn)
            options = [
                advice.patterns_of([t for p, s in pieces for t in find_towers(p, s, in_turn)])
                for in_turn in ways
            ]
            raise advice.unsettled(unsettled, [_completed(model, o) for o in options]) from None
    sides = chosen_sides(model, before, after, layouts)
    for layout in layouts:
        layout.place_the_rest(sides)
    return layouts


def refusal(
    model: Model, layouts: list[Layout], layers: Patterns, before: Patterns, after: Patterns
) -> PlanError:
    """The error for a model with no stack or with names left over, and the keys that mend it."""
    if not layouts:
        return advice.no_stack(model, _completed(model, advice.for_no_stack(Node.root(model))))
    unplaced = [name for layout in layouts for name in layout.unplaced]
    keys = advice.with_guesses({"layers": layers, "before": before, "after": after}, layouts)
    if not keys["layers"] and len(layouts) == 1:
        # Name the blocks too, where patterns can say all that was found.
        named = keys | {"layers": advice.patterns_of(layouts[0].towers)}
        if _depths(model, named) == _depths(model, keys):
            keys = named
    return advice.unplaced(unplaced, _completed(model, keys["layers"], keys))


def _depths(model: Model, keys: advice.Keys) -> list[dict[str, int]] | None:
    try:
        return [layout.depths for layout in lay_out(model, **keys)]
    except PlanError:  # not every name can be written as a pattern
        return None


def _completed(model: Model, layers: Patterns, keys: advice.Keys | None = None) -> advice.Keys:
    """The keys, with a guess for whatever they would leave unplaced."""
    keys = {"before": None, "after": None, **(keys or {}), "layers": layers}
    if _depths(model, keys) is None:
        return keys
    return advice.with_guesses(keys, lay_out(model, **keys))


def _pieces(root: Node) -> list[tuple[Node, list[Stack]]]:
    """The model with its stacks; in several pieces if its graph shows that there are towers."""
    graphs = by_inputs(root.graph)
    if len(graphs) < 2:
        return [(root, stacks)] if (stacks := find_stacks(root)) else []
    # A layer that is called twice, as in a siamese network, goes with its first call.
    first = {s: inputs for inputs, graph in reversed(graphs.items()) for s, _ in graph}
    inputs_of = {n: first.get(n.partition(".")[0], frozenset()) for n in root.names}
    found = {}
    for inputs, graph in graphs.items():
        names = [name for name in root.names if inputs_of[name] == inputs]
        if names and (stacks := find_stacks(root.only(names, graph))):
            found[inputs] = stacks

    def home(inputs: frozenset[int]) -> frozenset[int]:
        """What has no stack goes with the first that it feeds, or else the last that feeds it."""
        fed = [each for each in found if each >= inputs]
        return (fed or [each for each in found if each <= inputs][-1:] or list(found))[0]

    return [
        (root.only([n for n in root.names if home(inputs_of[n]) == inputs]), stacks)
        for inputs, stacks in found.items()
    ]


def chosen_sides(
    model: Model, before: Patterns, after: Patterns, layouts: list[Layout]
) -> dict[str, bool]:
    """Whether each name that the plan places itself feeds the stack."""
    sides: dict[str, bool] = {}
    for key, patterns in (("before", before), ("after", after)):
        with within(key):
            names = select(patterns, model.by_name) if patterns else []
            # `after: norm` means the final norm, not the one in each block.
            loose = [n for n in names if not any(n in layout.depths for layout in layouts)]
            for name in loose or names:
                if name in sides:
                    raise PlanError(f"{quote(name)} is in `before` too", "Narrow one of the two.")
                sides[name] = key == "before"
    return sides


def _named_towers(model: Model, patterns: Sequence[str]) -> list[Tower]:
    select(patterns, model.by_name)
    matchers = [Matcher([pattern]) for pattern in patterns]
    blocks: dict[tuple[int, str], list[str]] = {}
    for name in Node.root(model).names:
        for rank, matcher in enumerate(matchers):
            if prefix := matcher.prefix(name):
                blocks.setdefault((rank, prefix), []).append(name)
                break
    if len(blocks) == 1 and "*" not in patterns[0] and "{" not in patterns[0]:
        raise PlanError(
            f"{quote(patterns[0])} names a single block",
            f'Write "{patterns[0]}.*" to make each of its children one.',
        )
    listed = (
        list(blocks) if model.ordered else sorted(blocks, key=lambda k: (k[0], natural_order(k[1])))
    )
    towers: dict[str, list[tuple[int, str]]] = {}
    for key in sorted(listed, key=lambda key: key[0]):
        holder = re.sub(r"\d+", "", key[1].rpartition(".")[0])
        towers.setdefault(holder if len(patterns) == 1 else "", []).append(key)
    stacks = [
        Stack(
            common([tuple(prefix.split("."))[:-1] for _, prefix in keys]),
            [blocks[key] for key in keys],
            [prefix for _, prefix in keys],
        )
        for keys in towers.values()
    ]
    return [Tower([stack]) for stack in stacks]
