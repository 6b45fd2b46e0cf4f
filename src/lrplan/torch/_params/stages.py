"""Stages of a pipeline. Each has a run of the whole model, and its optimizer holds only a part.

So depths, labels and what `set_lr` or `scale` does are the same on every rank.
"""

import gc
import re
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from lrplan._errors import PlanError, nearest, quote, some
from lrplan._parameters.param import Model, Param, without_wrappers
from lrplan._run import Era
from lrplan.torch._params.names import (
    Modules,
    NamedModel,
    NamedTensor,
    describe,
    entries_of,
    parts_of,
    shape_of,
    unwrapped,
)
from lrplan.torch._ranks import in_a_process_group

Whole = NamedModel | Mapping[str, Sequence[int]]

_KEEP_NAMES = (
    "A stage must keep the whole model's names. Hold the blocks in an nn.ModuleDict and delete "
    "those of other stages, or put nn.Identity() in their places: slicing a list renumbers them."
)
_BLOCK = re.compile(r"((?:[^.]*\.)*?)(\d+)\.")


def describe_within(entries: Mapping[str, NamedTensor], whole: Whole | None) -> Model:
    """The whole model, with what the stage knows better of its own parameters."""
    if whole is None:
        return describe(entries)
    model, knows_kinds = _described(whole)
    own: dict[str, Param | None] = {}
    for name, entry in entries.items():
        known = _counterparts(entry, model)
        names = dict.fromkeys([*entry.names, *(n for param in known for n in param._names)])
        mine = entry.param()
        if twin := next((own[param.name] for param in known if own.get(param.name)), None):
            raise PlanError(
                f"{quote(twin.name)} and {quote(name)} are one parameter in `whole`, but two here",
                "Tie them again: `to_empty` unties them.",
            )
        kind = known[0].kind if known[0].name in knows_kinds else mine.kind
        own |= dict.fromkeys(param.name for param in known)  # a table of shapes tells no ties
        own[known[0].name] = Param(name, mine.shape, kind, list(names)[1:], mine.frozen)
    if all(param is None or param.frozen for param in own.values()):
        raise PlanError(
            "this stage has no parameter to train, but every rank needs its run",
            "Leave its parameters trainable, and let a rule with `frozen: true` freeze them.",
        )
    _check_not_renumbered(entries, own.keys(), model)
    params = (own.get(param.name, param) for param in model.params)
    return replace(model, params=tuple(param for param in params if param))


def _described(whole: Any) -> tuple[Model, set[str]]:
    """With the names whose kinds their layers told."""
    try:
        if isinstance(whole, Mapping) and not any(isinstance(v, nn.Module) for v in whole.values()):
            return Model.of({without_wrappers(str(name)): v for name, v in whole.items()}), set()
        entries = entries_of(parts_of(whole))
        return describe(entries), {name for name, entry in entries.items() if entry.holders}
    except PlanError as mistake:
        mistake._fix += " (This is about `whole`: a module, or a mapping of names to shapes.)"
        raise


def _counterparts(entry: NamedTensor, model: Model) -> list[Param]:
    name, shape = entry.names[0], tuple(shape_of(entry.tensor))
    known = [model.by_name[each] for each in entry.names if each in model.by_name]
    if not known:
        advice = nearest(name, model.by_name) or f"Its names look like {some(model.by_name)}. "
        raise PlanError(f"the stage has {quote(name)}, but `whole` does not", advice + _KEEP_NAMES)
    if known[0].shape != shape:
        raise PlanError(
            f"{quote(name)} has the shape {shape} in the stage, but {known[0].shape} in `whole`",
            _KEEP_NAMES,
        )
    return known


def _stacks(names: Iterable[str]) -> dict[str, dict[int, list[str]]]:
    """The names in each block, under the path of the list that numbers the blocks."""
    stacks: dict[str, dict[int, list[str]]] = {}
    for name in names:
        if found := _BLOCK.match(name):
            stacks.setdefault(found[1], {}).setdefault(int(found[2]), []).append(name)
    return stacks


def _check_not_renumbered(
    entries: Mapping[str, NamedTensor], held: Collection[str], model: Model
) -> None:
    """The last stage cannot hold the first block of a stack, and yet not the last."""
    names = [param.name for param in model.params]
    for blocks in _stacks(names).values():
        first, last = blocks[min(blocks)], blocks[max(blocks)]
        if first[0] not in held or any(name in held for name in last):
            continue
        before, after = names[: names.index(first[0])], names[names.index(last[-1]) + 1 :]
        has_the_head = bool(after) and after[-1] in held and bool(before) and before[0] not in held
        tensor = entries[first[0]].tensor if first[0] in entries else None
        if has_the_head or any(s.is_last and id(tensor) in _ids(s) for s in _live_stages()):
            raise PlanError(
                f"this is the last stage, but it has {quote(first[0])} and not {quote(last[0])}",
                _KEEP_NAMES,
            )


def _live_stages() -> list[Any]:
    """Torch's pipelines leave no mark on a module, so their stages are looked for."""
    module = sys.modules.get("torch.distributed.pipelining.stage")
    if module is None or not in_a_process_group():
        return []
    stage = vars(module)["_PipelineStageBase"]
    found = (each for each in gc.get_objects() if issubclass(type(each), stage))
    return [each for each in found if getattr(each, "num_stages", 1) > 1]


def _ids(stage: Any) -> set[int]:
    return set(map(id, stage.submod.parameters()))


def check_is_no_stage(modules: Modules, era: Era) -> None:
    """For a model that was bound without `whole`."""
    if all(each.depth is None and each.role is None for each in era.resolutions.values()):
        return
    tensors = {name: tensor for name, tensor, *_ in modules.walk()}
    if sign := _in_a_pipeline(set(map(id, tensors.values()))) or _begins_late(modules, tensors):
        raise PlanError(
            f"the plan needs each layer's depth or role in the whole model, but {sign}",
            "Pass whole=, the whole model on the meta device. If this is all of it, pass it again.",
        )


def _in_a_pipeline(bound: set[int]) -> str | None:
    stages = [stage for stage in _live_stages() if bound & _ids(stage)]
    if not stages or len({stage.stage_index for stage in stages}) == stages[0].num_stages:
        return None
    if not bound <= set().union(*map(_ids, stages)):  # the stage is a part of what was bound
        return None
    return f"this is stage {stages[0].stage_index} of a pipeline of {stages[0].num_stages}"


def _begins_late(modules: Modules, names: Collection[str]) -> str | None:
    """Lists also count from 1, and a Sequential counts its activations."""
    for path, blocks in _stacks(names).items():
        size = sum(map(len, blocks.values()))
        if min(blocks) < 2 or size * 2 < len(names):
            continue
        holder = _module_at(modules, path.removesuffix("."))
        lacks_them = isinstance(holder, nn.ModuleDict) and "1" not in holder
        is_bare = size == len(names) and path and not isinstance(holder, nn.Sequential)
        if lacks_them or is_bare:
            return (
                f"its blocks begin at {quote(f'{path}{min(blocks)}')}, as in a stage of a pipeline"
            )
    return None


def _module_at(modules: Modules, path: str) -> nn.Module | None:
    for prefix, part in modules.parts():
        if not prefix or f"{path}.".startswith(f"{prefix}."):
            found: Any = part
            for segment in filter(None, path.removeprefix(prefix).split(".")):
                is_module = isinstance(found, nn.Module)
                found = unwrapped(found)._modules.get(segment) if is_module else None
            if isinstance(found, nn.Module):
                return unwrapped(found)
    return None
