"""Loading an optimizer from the distributed checkpoint that a trainer wrote under FSDP2.

Trainers ask such a checkpoint for exactly what the live optimizer holds, which fails once the
groups or the frozen layers differ. Here the checkpoint's own index says what to read.
"""

import importlib
import itertools
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lrplan._parameters.param import without_wrappers
from lrplan.torch._checkpoints.checkpointer import Checkpointer
from lrplan.torch._checkpoints.saving import NAMES_KEY
from lrplan.torch._params.names import entries_of, parts_of
from lrplan.torch._params.parts import RUN_KEY


def is_distributed_checkpoint(folder: Path) -> bool:
    return (folder / ".metadata").is_file()


def load_sharded(loader: Checkpointer, model: nn.Module, folder: Path, root: str) -> None:
    """Load what was saved under the key `root`, with the names of `model`. Every rank calls it."""
    tensors = {n: e.tensor for e in entries_of(parts_of(model)).values() for n in e.names}
    groups, states = _read(folder, root, tensors)

    in_the_plan = {id(tensor): name for name, tensor in loader.groups.named_tensors()}
    # The plan may name them from a part of the model, and so must those that are gone be named.
    roots = (
        name.removesuffix(in_the_plan[id(t)]) for name, t in tensors.items() if id(t) in in_the_plan
    )
    part = next(roots, "")
    keys = {name: key for key, name in enumerate(itertools.chain(*(g["params"] for g in groups)))}
    for group in groups:
        names = map(without_wrappers, group["params"])
        group["param_names"] = [
            in_the_plan.get(id(tensors.get(n)), n.removeprefix(part)) for n in names
        ]
        group["params"] = [keys[name] for name in group["params"]]
    saved = {"state": {keys[name]: states[name] for name in states}, "param_groups": groups}
    if any(group.get(RUN_KEY) for group in groups):
        saved[NAMES_KEY] = [name for group in groups for name in group["param_names"]]
    loader.optimizer.load_state_dict(saved)


def _read(
    folder: Path, root: str, tensors: dict[str, torch.Tensor]
) -> tuple[list[dict[str, Any]], dict[str, dict[str, Any]]]:
    """The saved groups, and the parameters' states, sharded as `tensors` are."""
    dcp = importlib.import_module("torch.distributed.checkpoint")  # slow, and seldom needed
    index = dcp.FileSystemReader(folder).read_metadata()
    paths = {key: path[1:] for key, path in index.planner_data.items() if path[0] == root}
    values: dict[str, Any] = {}
    by_shape = {tensor.shape: tensor for tensor in tensors.values()}
    for key, (part, holder, *_) in paths.items():
        entry = index.state_dict_metadata[key]
        weight = tensors.get(without_wrappers(holder)) if part == "state" else None
        if not isinstance(entry, dcp.TensorStorageMetadata):
            values[key] = None
            continue
        if part == "state" and weight is None and entry.size:
            weight = by_shape.get(entry.size)  # `on_load` may rename it; only such a one can fit
        if weight is not None and entry.size == weight.shape:
            values[key] = torch.empty_like(weight, dtype=entry.properties.dtype)
        else:
            values[key] = torch.empty(entry.size, dtype=entry.properties.dtype)
    dcp.load(values, checkpoint_id=folder)

    parts: dict[str, Any] = defaultdict(lambda: defaultdict(dict))
    for key, value in values.items():
        part, holder, name = paths[key]
        parts[part][holder][name] = value
    return [group for _, group in sorted(parts["param_groups"].items())], parts["state"]
