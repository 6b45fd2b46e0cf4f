"""A Keras optimizer's saved state, by name. docs/checkpoint-format.md describes it."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
from keras import ops

from lrplan._checkpoints import by_name
from lrplan._checkpoints.state import damaged
from lrplan._errors import quote, warn
from lrplan._run import Change, Controller, Timeline, announce

_ACCUMULATED = "accumulated"  # among a parameter's moments, the gradients of its micro-batches
_PENDING = "pending"  # how many those are


def _slots(optimizer: Any) -> Iterator[tuple[str, str, Any]]:
    """Each variable that belongs to a parameter, after the parameter's name and its own."""
    columns = dict(optimizer._moments)
    if optimizer.gradient_accumulation_steps:
        columns[_ACCUMULATED] = optimizer._accumulated_gradients
    for row, name in enumerate(optimizer._binding.names):
        for key, variables in columns.items():
            if variables[row] is not None:
                yield name, key, variables[row]


def save(optimizer: Any, store: Any) -> None:
    binding = optimizer._binding
    for key, array in (_flat(optimizer) if optimizer.built else binding.waiting).items():
        store[key] = array


def _flat(optimizer: Any) -> dict[str, Any]:
    timeline = optimizer._binding.controller.timeline()
    moments: dict[str, dict[str, Any]] = defaultdict(dict)
    for name, key, slot in _slots(optimizer):
        moments[name][key] = slot.numpy()
    counts = dict(zip(optimizer._binding.names, optimizer._counts.numpy().tolist(), strict=True))
    flat = by_name.flatten(timeline, counts, moments)
    flat[by_name.RUN_KEY] = np.frombuffer(flat[by_name.RUN_KEY].encode(), np.uint8)
    return {**flat, _PENDING: np.array(optimizer._binding.pending())}


def load(optimizer: Any, store: Any) -> None:
    keys, binding = set(store.keys()), optimizer._binding
    if keys.isdisjoint((by_name.RUN_KEY, _PENDING, "moment_0")):
        if keys:
            warn(
                "the file's optimizer is not lrplan's, and its state has no names to match: it "
                "is not loaded. To go on from its count, call optimizer.run.advance(n)."
            )
        return
    if not optimizer.built:  # a copy of the optimizer alone, or one that a subclass restores
        binding.waiting = {key: np.array(store[key]) for key in keys}
        return
    try:
        text, stored = (np.array(store[key]) for key in (by_name.RUN_KEY, _PENDING))
    except (KeyError, ValueError) as error:
        raise damaged(f"{type(error).__name__}: {error}") from None
    saved = by_name.unflatten(text.tobytes(), store, np.array)
    pending, dropped = _pending(stored, saved), ""
    if pending >= binding.per_update:
        pending, dropped = 0, f"{pending} accumulated micro-batches are dropped"
    change, names = _resumed(binding, saved.timeline)
    _, counts, moments = by_name.for_model(change, saved)

    def install() -> None:
        binding.take_up(names)
        for name, key, slot in _slots(optimizer):
            array = moments.get(name, {}).get(key) if pending or key != _ACCUMULATED else None
            slot.assign(ops.zeros_like(slot.value) if array is None else array.astype(slot.dtype))
        optimizer._counts.assign([counts.get(name, 0) for name in names])
        optimizer._iterations.assign(pending)

    binding.synchronise()
    binding.controller.commit(change, install)
    announce(change.warning, dropped)


def load_what_waits(optimizer: Any) -> None:
    store, optimizer._binding.waiting = optimizer._binding.waiting, {}
    load(optimizer, store)


def _pending(stored: Any, saved: by_name.Saved) -> int:
    if stored.shape or stored.dtype.kind not in "iu" or stored < 0:
        raise damaged(f"{quote(_PENDING)} is no count of micro-batches")
    for name in saved.counts if stored else ():
        if _ACCUMULATED not in saved.moments.get(name, {}):
            raise damaged(f"the accumulated gradient of {quote(name)} is missing")
    return int(stored)


def _resumed(binding: Any, past: Timeline) -> tuple[Change, tuple[str, ...]]:
    """The run after loading, under whichever naming of the layers the checkpoint has more of."""
    saved, controller = past.era.model.by_name, binding.controller
    model, names = max(
        [(None, binding.names), *binding.namings],
        key=lambda naming: sum(name in saved for name in naming[1]),
    )
    if model is not None:
        controller = Controller.start(controller.request, model)
    return controller.resumed(past), tuple(names)


def adopt(optimizer: Any, past: Timeline) -> None:
    """Resume the run whose variables Keras has assigned, by their paths."""
    binding = optimizer._binding
    change, names = _resumed(binding, past)

    def install() -> None:
        binding.take_up(names)
        kept = {name: change.owner(name) == name for name in names}
        for name, _, slot in _slots(optimizer):
            if not kept[name]:
                slot.assign(ops.zeros_like(slot.value))
        optimizer._counts.assign(optimizer._counts.numpy() * list(kept.values()))

    binding.controller.commit(change, install)
    announce(change.warning)


def adopt_factors(optimizer: Any, ratios: Any) -> None:
    """The same, for variables that were saved without the run: they still have its adjustments."""
    names_by_ratio = defaultdict(list)
    for name, ratio in zip(optimizer._binding.names, ratios.tolist(), strict=True):
        names_by_ratio[ratio].append(name)
    for ratio, names in names_by_ratio.items():
        if ratio != 1:
            optimizer.run.scale(ratio, names if len(names_by_ratio) > 1 else None)
