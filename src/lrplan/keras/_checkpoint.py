"""A Keras optimizer's saved state, by name. docs/checkpoint-format.md describes it."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
from keras import ops

from lrplan._checkpoints import by_name
from lrplan._errors import warn
from lrplan._run import announce

_ACCUMULATED = "accumulated"  # among a parameter's moments, the gradients of its micro-batches


def _slots(optimizer: Any) -> Iterator[tuple[str, str, Any]]:
    """Each variable that belongs to a parameter, after the parameter's name and its own."""
    columns = dict(zip(optimizer._keys, optimizer._moments, strict=True))
    if optimizer.gradient_accumulation_steps:
        columns[_ACCUMULATED] = optimizer._accumulated_gradients
    for row, name in enumerate(optimizer._binding.names):
        for key, variables in columns.items():
            yield name, key, variables[row]


def save(optimizer: Any, store: Any) -> None:
    optimizer._binding.synchronise()
    moments: dict[str, dict[str, Any]] = defaultdict(dict)
    for name, key, slot in _slots(optimizer):
        moments[name][key] = slot.numpy()
    counts = dict(zip(optimizer._binding.names, optimizer._counts.numpy().tolist(), strict=True))
    flat = by_name.flatten(optimizer._binding.controller.timeline(), counts, moments)
    flat[by_name.RUN_KEY] = np.frombuffer(flat[by_name.RUN_KEY].encode(), np.uint8)
    per_update = optimizer.gradient_accumulation_steps or 1
    flat["pending"] = np.array(int(optimizer._iterations.numpy()) % per_update)
    for key, array in flat.items():
        store[key] = array


def load(optimizer: Any, store: Any) -> None:
    if by_name.RUN_KEY not in store.keys():  # noqa: SIM118 - a store is no mapping
        if len(store.keys()):
            warn(
                "the file's optimizer is not lrplan's, and its state has no names to match: it "
                "is not loaded. To go on from its count, call optimizer.run.advance(n)."
            )
        return
    text = np.array(store[by_name.RUN_KEY]).tobytes().decode()
    past, counts, found = by_name.unflatten(text, store)
    controller = optimizer._binding.controller
    change = controller.resumed(past)
    counts, moments = by_name.for_model(controller.era.model, counts, found)
    controller.commit(change)
    per_update = optimizer.gradient_accumulation_steps or 1
    pending, dropped = int(np.array(store["pending"])), ""
    if pending >= per_update:
        pending, dropped = 0, f"{pending} accumulated micro-batches are dropped"
    for name, key, slot in _slots(optimizer):
        saved = moments.get(name, {}).get(key) if pending or key != _ACCUMULATED else None
        slot.assign(ops.zeros_like(slot.value) if saved is None else np.array(saved))
    optimizer._counts.assign([counts.get(name, 0) for name in optimizer._binding.names])
    optimizer._iterations.assign(past.step * per_update + pending)
    announce(change.warning, dropped)
