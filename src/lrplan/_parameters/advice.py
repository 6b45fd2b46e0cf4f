"""Refusing a model whose depths the facts do not settle, with keys for the user to paste."""

import json
import re
from collections.abc import Sequence

from lrplan._errors import PlanError, some
from lrplan._parameters.param import Model, natural_order
from lrplan._parameters.placing import Layout
from lrplan._parameters.towers import Tower, Unsettled
from lrplan._parameters.tree import Node
from lrplan._parameters.vocabulary import likely_side, side_by_name

Keys = dict[str, Sequence[str] | None]  # `layers`, `before` and `after`
_NO_DECAY = "A factor of 1 names the blocks without decaying them."
_SCANNED = "If `scan` has stacked the layers in one leaf, pass `stacked=` instead. "
_CHECK = (
    "The order is only a guess: check every layer's depth, as `lrplan show` gives it, against the "
    "model's forward pass."
)


def no_stack(model: Model, keys: Keys) -> PlanError:
    scanned = "" if model.ordered else _SCANNED
    return PlanError(
        f"the model has no stack of repeated blocks: its names look like {some(model.by_name)}",
        f"Name its levels, as in {_spelled(keys)}. {_CHECK} {scanned}{_NO_DECAY}",
    )


def unsettled(error: Unsettled, options: list[Keys]) -> PlanError:
    ways = ["side by side, or a block of each in turn", "one after another, in this order"]
    first, second = reversed(ways) if error.likely_in_turn else ways
    return PlanError(
        f"cannot tell how data flows between the blocks of {some(error.titles)}",
        f"If they run {first}, write {_spelled(options[0])}. If {second}, write "
        f"{_spelled(options[1])}. {_CHECK} {_NO_DECAY}",
    )


def unplaced(names: list[str], keys: Keys) -> PlanError:
    return PlanError(
        f"cannot tell whether {some(names)} comes before or after the blocks",
        f"Say which, as in {_spelled(keys)}. {_CHECK} What feeds the blocks belongs in `before`, "
        "what follows them in `after`, and what lies between them in `layers`.",
    )


def _spelled(keys: Keys) -> str:
    given = (
        f"{key}: {json.dumps(patterns[0] if len(patterns) == 1 else list(patterns))}"
        for key in ("layers", "before", "after")
        if (patterns := keys[key])
    )
    return f"`layer_decay: {{factor: 0.75, {', '.join(given)}}}`"


def for_no_stack(node: Node) -> list[str]:
    """A level for each child of the module that holds most of the model."""
    while larger := [
        child
        for child in node.children.values()
        if 2 * len(child.names) > len(node.names) and child.children
    ]:
        node = larger[0]
    prefix = "".join(f"{segment}." for segment in node.path)
    are_numbered = [len(family) for family in node.families()] == [len(node.children)]
    if node.model.ordered or are_numbered or len(node.children) < 2:
        return [f"^{prefix}*" if prefix else "*"]

    def order(segment: str) -> tuple[int, list[tuple[int, str]]]:
        side = side_by_name((segment,), "")
        side = likely_side((segment,)) if side is None else side
        return {True: 0, None: 1, False: 2}[side], natural_order(segment)

    return [f"^{prefix}{segment}" for segment in sorted(node.children, key=order)]


def patterns_of(towers: list[Tower]) -> list[str]:
    """The `layers` that name these towers' blocks."""
    if len(towers) == 1:
        return [f"^{pattern}" for stack in towers[0].stacks for pattern in stack.patterns]
    # Only a single pattern makes a tower of each list, so each tower gives its largest.
    largest = [max(tower.stacks, key=lambda stack: stack.size) for tower in towers]
    patterns = (re.sub(r"\{.*\}$", "*", p) for stack in largest for p in stack.patterns)
    return [f"^{{{','.join(dict.fromkeys(patterns))}}}"]


def with_guesses(keys: Keys, layouts: list[Layout]) -> Keys:
    """The keys, with each layer that they leave unplaced put where it most likely is."""
    lists = {key: list(patterns or ()) for key, patterns in keys.items()}
    for layout in layouts:
        placed = [name.split(".") for name in layout.root.names if name not in layout.unplaced]
        taken = {".".join(path[:n]) for path in placed for n in range(1, len(path))}
        modules = {}
        for name, guess in layout.unplaced.items():
            path = name.split(".")
            prefixes = (".".join(path[:n]) for n in range(1, len(path) + 1))
            modules[f"^{next((p for p in prefixes if p not in taken), name)}"] = guess
        for module, guess in modules.items():
            if guess != "between":
                lists[guess].append(module)
        if between := [module for module, guess in modules.items() if guess == "between"]:
            lists["layers"] = _with_between(lists["layers"] or patterns_of(layout.towers), between)
    return dict(lists)


def _with_between(layers: list[str], modules: list[str]) -> list[str]:
    """Each module ahead of the blocks of its own stage, or else of the decoder's."""
    layers = list(layers)
    for module in modules:
        holder = module.rpartition(".")[0]
        inside = [i for i, p in enumerate(layers) if p.startswith(f"{holder}." if holder else "^")]
        decoder = [i for i in inside if "decoder" in layers[i][len(holder) :]]
        layers.insert((decoder or inside or [0])[0], module)
    return layers
