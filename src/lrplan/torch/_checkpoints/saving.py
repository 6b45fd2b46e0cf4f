"""An optimizer's saved state: moments by name, with the run beside them.

The layout is what survives torch.distributed.checkpoint, which keeps only what lies in the groups
and in each parameter's state. docs/checkpoint-format.md describes it.
"""

import json
from typing import Any

from torch import Tensor

from lrplan._run import Run, controller_of
from lrplan.torch._checkpoints import flattened, placeholders, running
from lrplan.torch._checkpoints.checkpointer import Checkpointer
from lrplan.torch._checkpoints.forms import FORMS_KEY, forms_in
from lrplan.torch._checkpoints.placeholders import COUNT_KEY, PLACEHOLDER, is_real
from lrplan.torch._options import STATE_KEYS
from lrplan.torch._params.parts import RUN_KEY
from lrplan.torch._ranks import is_sharded, may_be_distributed

NAMES_KEY = "lrplan_names"


def save(saver: Checkpointer, run: Run) -> dict[str, Any]:
    saved: dict[str, Any] = saver.stepper.stock.state_dict(saver.optimizer)
    names, step = [name for name, _ in saver.groups.named_tensors()], run.step
    saved["state"] = {
        key: {COUNT_KEY: step, **state} if isinstance(key, int) else state
        for key, state in saved["state"].items()
        if not isinstance(key, int) or state
    }
    if saver.primed or may_be_distributed():
        _fill_gaps(saver, run, saved["state"])
    record = record_of(saver, run)
    for group in saved["param_groups"]:
        group[RUN_KEY] = record
        if isinstance(group["lr"], Tensor):
            group["lr"] = group["lr"].clone()
    saved["param_groups"] = flattened.thinned(saved["param_groups"], record)
    return {**saved, NAMES_KEY: names, FORMS_KEY: forms_in(saved, running.keys_to_save(saver))}


def _fill_gaps(saver: Checkpointer, run: Run, states: dict[Any, Any]) -> None:
    """A strict distributed load, as trainers make, wants an entry for all that may train."""
    era, step = controller_of(run).era, run.step
    tensors, live = dict(saver.groups.named_tensors()), saver.optimizer.state
    examples = {era.algorithm_of(n): live[t] for n, t in tensors.items() if is_real(live.get(t))}
    groups = (group for group in saver.optimizer.param_groups for _ in group["params"])
    for index, ((name, tensor), group) in enumerate(zip(tensors.items(), groups, strict=True)):
        if index in states or not (tensor.requires_grad or may_be_distributed()):
            continue
        will_train, algorithm = era.group_of(name).ever_trains, era.algorithm_of(name)
        if not examples:
            states[index] = {COUNT_KEY: step}  # with no moments, these entries carry the count
        elif will_train and is_sharded(tensor) and algorithm in STATE_KEYS:
            example = examples.get(algorithm) or placeholders.example_of(algorithm, group)
            states[index] = placeholders.made_for(tensor, example)
        else:
            states[index] = {COUNT_KEY: PLACEHOLDER}


def record_of(saver: Checkpointer, run: Run) -> str:
    state = saver.optimizer.state
    with_state = {n for n, tensor in saver.groups.named_tensors() if is_real(state.get(tensor))}
    record: dict[str, Any] = {
        "run": run.state_dict(),
        "stateless": [name for name, _ in saver.groups.named_tensors() if name not in with_state],
        "running": running.keys_to_save(saver),
    }
    parts = zip(saver.groups.names, saver.groups.parts, strict=True)
    if missed := {name: part.missed for names, part in parts for name in names if part.missed}:
        record["missed"] = missed
    return json.dumps(record, separators=(",", ":"))
