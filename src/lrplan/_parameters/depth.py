"""How far below the top each parameter lies: the exponent of its layer decay."""

from __future__ import annotations

import bisect
import re
from collections.abc import Sequence

from lrplan._errors import PlanError, quote, some, within
from lrplan._parameters.param import Model, guess_kind, natural_order, words
from lrplan._parameters.patterns import Matcher, select
from lrplan._parameters.stacks import HEAD_WORDS, Stack, find_stacks

Path = tuple[str, ...]

# Words that place a parameter wherever it is listed: modules are not always built in the order
# in which they run.
_FOLLOWS = {*HEAD_WORDS, "final", "logit", "logits", "unembed"}
_FOLLOWS_WHOLE = {"ln_f", "norm_f", "embed_out", "project_out", "temperature", "score"}
_FEEDS = {"embed", "embedding", "embeddings", "embedder", "emb", "stem", "wte", "wpe"}
# Words that decide only where the order says nothing.
_LIKELY_FOLLOWS = {"out", "output", "readout", "post", "last"}
_LIKELY_FOLLOWS_WHOLE = {"norm", "ln", "layernorm", "layer_norm", "encoder_norm", "fc", "fc_norm"}
_LIKELY_FEEDS = {"in", "inp", "input", "pre", "patch", "pos", "token", "tokens", "init"}


def exponents(
    model: Model,
    layers: Sequence[str] | None = None,
    before: Sequence[str] | None = None,
    after: Sequence[str] | None = None,
) -> dict[str, int]:
    """For each parameter, the power to which the layer decay is raised."""
    with within("layers"):
        stacks = _named_stacks(model, layers) if layers else find_stacks(model)
    if not stacks:
        raise PlanError(
            "the model has no stack of repeated blocks that can be told from its names",
            'Name the blocks, as in `layer_decay: {factor: 0.75, layers: "blocks.*"}`, or with '
            f'`layers: "*"` for a flat Sequential. Names look like {some(model.by_name)}.',
        )
    powers = {
        name: len(stack.blocks) - index
        for stack in stacks
        for index, block in enumerate(stack.blocks)
        for name in block
    }
    placer = _Placer(model, stacks, powers)
    chosen = _chosen_sides(model, before, after, powers)
    unplaced = []
    for name in model.by_name:
        if name not in powers or name in chosen:
            power = placer.place(name, chosen.get(name))
            if power is None:
                unplaced.append(name)
            else:
                powers[name] = power
    if unplaced := [n for n in unplaced if not any(a in powers for a in model.by_name[n]._names)]:
        raise PlanError(
            f"cannot tell whether {some(unplaced)} comes before or after the blocks",
            f"Say which, as in `layer_decay: {{factor: 0.75, before: {quote(unplaced[0])}}}`, or "
            "the same with `after`. List what lies between blocks in `layers`.",
        )
    return {
        param.name: max(powers.get(name, 0) for name in param._names)
        if param.aliases
        else powers[param.name]
        for param in model.params
    }


def _chosen_sides(
    model: Model, before: Sequence[str] | None, after: Sequence[str] | None, blocks: dict[str, int]
) -> dict[str, bool]:
    """Whether each name that the plan places itself feeds the stack."""
    sides: dict[str, bool] = {}
    for key, patterns in (("before", before), ("after", after)):
        with within(key):
            names = select(patterns, model.by_name) if patterns else []
            # `after: norm` means the final norm, not the one in each block.
            for name in [name for name in names if name not in blocks] or names:
                if name in sides:
                    raise PlanError(f"{quote(name)} is in `before` too", "Narrow one of the two.")
                sides[name] = key == "before"
    return sides


def _named_stacks(model: Model, patterns: Sequence[str]) -> list[Stack]:
    select(patterns, model.by_name)
    matchers = [Matcher([pattern]) for pattern in patterns]
    blocks: dict[tuple[int, str], list[str]] = {}
    for name in model.by_name:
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
    return [
        Stack(_common([tuple(p.split("."))[:-1] for _, p in keys]), [blocks[key] for key in keys])
        for keys in towers.values()
    ]


def _common(paths: Sequence[Path]) -> Path:
    shared = paths[0]
    for path in paths:
        while path[: len(shared)] != shared:
            shared = shared[:-1]
    return shared


class _Placer:
    """Places what lies outside the blocks."""

    def __init__(self, model: Model, stacks: list[Stack], powers: dict[str, int]) -> None:
        self._model = model
        self._deepest = max(len(stack.blocks) for stack in stacks) + 1
        self._position = {name: index for index, name in enumerate(model.by_name)}
        self._towers: dict[Path, list[Stack]] = {}
        for stack in stacks:
            self._towers.setdefault(_tower_of(stack, stacks), []).append(stack)
            powers.update({name: len(stack.blocks) - i for name, i in stack.beside.items()})
        # A tied parameter is listed once, so only its own name has a position that says something.
        self._openings = {
            id(stack): [self._opening(block) for block in stack.blocks] for stack in stacks
        }

    def _opening(self, block: list[str]) -> int:
        own = (name for name in block if self._model.by_name[name].name == name)
        return self._position[next(own, block[0])]

    def place(self, name: str, feeds: bool | None) -> int | None:
        path = tuple(name.split("."))
        param = self._model.by_name[name]
        is_alias = name != param.name
        kind = guess_kind(name, param.shape) if is_alias else param.kind
        root = next((path[:n] for n in range(len(path), -1, -1) if path[:n] in self._towers), None)
        if root is None:
            return self._deepest if (kind == "embedding" if feeds is None else feeds) else 0
        stack = self._nearest_stack(self._towers[root], name)
        count = len(stack.blocks)
        below = path[len(_common([path[:-1], stack.path])) :]
        in_a_stage = bool(stack.stages) and any(
            block[0].startswith(".".join(path[: len(stack.path) + 1]) + ".")
            for block in stack.blocks
        )
        by_order = feeds is None and self._model.ordered and not is_alias
        passed = bisect.bisect_left(self._openings[id(stack)], self._position[name])
        if feeds is None and not in_a_stage and not (by_order and 0 < passed < count):
            feeds = _side_by_name(below, kind)
        if feeds is None and by_order:
            if passed == count:
                return int(in_a_stage)
            # Frameworks list a module's own parameters before its children's, whatever they do.
            if passed or len(below) > 1:
                return count + 1 - passed
        if feeds is None and not in_a_stage:
            feeds = _likely_side(below)
        if feeds is None:
            return None
        return count + 1 if feeds else 0

    def _nearest_stack(self, stacks: list[Stack], name: str) -> Stack:
        """Of stacks that share a module, the last that begins before the name."""
        begun = [s for s in stacks if self._openings[id(s)][0] < self._position[name]]
        return begun[-1] if begun and self._model.ordered else stacks[0]


def _tower_of(stack: Stack, stacks: list[Stack]) -> Path:
    """The largest module that is this stack's own. Lists side by side share their parent."""
    shared = 0
    for other in stacks:
        common = len(_common([stack.path, other.path]))
        own = stack.path[common:]
        # A copy of the model inside the model (an average, a teacher) takes nothing from it.
        is_copy = other.path[common:][-len(own) :] == own and len(other.path) > len(stack.path)
        if other is not stack:
            shared = max(shared, common + (len(own) > 1 and not is_copy))
    return stack.path[:shared]


def _side_by_name(path: Path, kind: str) -> bool | None:
    for segment in path:
        if segment.lower() in _FOLLOWS_WHOLE or _FOLLOWS.intersection(words(segment)):
            return False
        if _FEEDS.intersection(words(segment)):
            return True
    return True if kind == "embedding" else None


def _likely_side(path: Path) -> bool | None:
    for segment in path:
        if _LIKELY_FEEDS.intersection(words(segment)):
            return True
        if segment.lower() in _LIKELY_FOLLOWS_WHOLE or _LIKELY_FOLLOWS.intersection(words(segment)):
            return False
    return None
