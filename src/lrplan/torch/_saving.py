"""An optimizer's saved state: moments by name, with the run beside them.

The layout is what survives torch.distributed.checkpoint, which keeps only what lies in the groups
and in each parameter's state. docs/checkpoint-format.md describes it.
"""

from __future__ import annotations

import json
from typing import Any

from torch import Tensor

from lrplan._run.takeover import algorithm_of
from lrplan.torch import _dummy
from lrplan.torch._algorithms import STATE_KEYS
from lrplan.torch._driver import Driver
from lrplan.torch._dummy import COUNT_KEY, DUMMY, is_real
from lrplan.torch._groups import RUN_KEY
from lrplan.torch._ranks import is_sharded, may_be_distributed

NAMES_KEY = "lrplan_names"
_SET_BY_THE_RUN = {"params", "lr", "weight_decay", "name", RUN_KEY}
_OPTIONS = {"momentum", "dampening", "nesterov", "alpha", "eps", "betas", "fused", "foreach"}


def save(driver: Driver) -> dict[str, Any]:
    saved: dict[str, Any] = driver.stock.state_dict(driver.optimizer)
    names, step = [name for name, _ in driver.groups.named_tensors()], driver.run.step
    saved["state"] = {
        key: {COUNT_KEY: step, **state} if isinstance(key, int) else state
        for key, state in saved["state"].items()
        if not isinstance(key, int) or state
    }
    if driver.primed or may_be_distributed():
        _fill_gaps(driver, saved["state"])
    record = record_of(driver)
    for group in saved["param_groups"]:
        group[RUN_KEY] = record
        if isinstance(group["lr"], Tensor):
            group["lr"] = group["lr"].clone()
    return {**saved, NAMES_KEY: names}


def _fill_gaps(driver: Driver, states: dict[Any, Any]) -> None:
    """A strict distributed load, as trainers make, wants an entry for all that may train."""
    era, step = driver.run._era_at(None)
    example = next(filter(is_real, driver.optimizer.state.values()), None)
    for index, (name, tensor) in enumerate(driver.groups.named_tensors()):
        if index in states or not (tensor.requires_grad or may_be_distributed()):
            continue
        will_train = era.group_of(name).track.settings.thaw is not None
        if example is None:
            states[index] = {COUNT_KEY: step}  # with no moments, these entries carry the count
        elif will_train and is_sharded(tensor) and algorithm_of(era) in STATE_KEYS:
            states[index] = _dummy.made_for(tensor, example)
        else:
            states[index] = {COUNT_KEY: DUMMY}


def record_of(driver: Driver) -> str:
    state = driver.optimizer.state
    with_state = {n for n, tensor in driver.groups.named_tensors() if is_real(state.get(tensor))}
    record = {
        "run": driver.run.state_dict(),
        "stateless": [name for name, _ in driver.groups.named_tensors() if name not in with_state],
        "running": _running_keys(driver),
    }
    return json.dumps(record, separators=(",", ":"))


def _running_keys(driver: Driver) -> list[str]:
    """The keys of groups in which the optimizer itself keeps state, such as a count."""
    if not driver.is_foreign:
        return []
    first = driver.optimizer.param_groups[0]
    keys = first.keys() - _SET_BY_THE_RUN - _OPTIONS
    return sorted(key for key in keys if repr(first[key]) != driver.first_values.get(key))
