"""Carrying saved moments over to today's parameters, row by row."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from lrplan._checkpoints.by_name import check_moment
from lrplan._checkpoints.state import damaged, misfit
from lrplan._errors import quote
from lrplan.optax._names import named_leaves
from lrplan.optax._state import replaced


class Place(NamedTuple):
    """Where a row lies in a tree."""

    leaf: str
    layer: int | None = None  # if the leaf is stacked


def leaves_of(tree: Any) -> dict[str, Any]:
    return {name: array for name, array, _ in named_leaves(tree)}


def layerings(leaf: str, array: Any) -> Iterator[list[str]]:
    """Each way to name the layers of a leaf, if it is stacked."""
    parts, shape = leaf.split("."), np.shape(array)
    for at in range(1, len(parts) + 1) if shape and shape[0] else ():
        yield [".".join([*parts[:at], str(layer), *parts[at:]]) for layer in range(shape[0])]


def places(rows: Sequence[str], leaves: Mapping[str, Any]) -> dict[str, Place]:
    """The rows that these leaves hold. A stacked leaf's follow one another."""
    order, found = {row: index for index, row in enumerate(rows)}, dict[str, Place]()

    def within(name: str, leaf: str) -> dict[str, Place]:
        if name in order:
            return {name: Place(leaf)}
        for layers in layerings(name, leaves[leaf]):
            first = order.get(layers[0], len(rows))
            if list(rows[first : first + len(layers)]) == layers:
                return {row: Place(leaf, layer) for layer, row in enumerate(layers)}
        return {}

    for leaf in leaves:
        # Restored without a target, Flax's boxes are dicts, and add `.value` to the names.
        found |= within(leaf, leaf) or within(leaf.removesuffix(".value"), leaf)
    return found


def carried(
    key: str,
    blank: Any,
    rows: Sequence[str],
    saved: Mapping[str, Any],
    owners: Mapping[str, str | None],
) -> tuple[Any, dict[str, str]]:
    """`blank`, a tree of one moment, with each saved row where its owner has it today.

    Also the saved row that each of today's came from.
    """
    wanted, sources = leaves_of(blank), places(list(owners), saved)
    targets = places(rows, wanted)
    parts: dict[str, dict[int | None, Place]] = {}
    origins = {}
    for row, name in owners.items():
        if row not in sources:
            raise damaged(f"the {key} of {quote(row)} is missing")
        if name:
            source, target = sources[row], targets[name]
            found = np.shape(saved[source.leaf])[source.layer is not None :]
            shape = wanted[target.leaf].shape[target.layer is not None :]
            if found != shape:
                raise misfit(name, key, found, shape)
            parts.setdefault(target.leaf, {})[target.layer], origins[name] = source, row
    # A leaf that `stacked` names only now, or no longer, has other rows but is the same leaf.
    whole = {at.leaf.removesuffix(".value"): (row, at) for row, at in sources.items()}
    for name, target in targets.items():
        row, source = whole.get(target.leaf, (name, target))
        restacked = (source.layer is None) != (target.layer is None) and name not in origins
        if restacked and np.shape(saved[source.leaf]) == wanted[target.leaf].shape:
            parts[target.leaf], origins[name] = {None: Place(source.leaf)}, row
    for leaf, own in parts.items():
        for held in {place.leaf for place in own.values()}:
            check_moment(held, key, saved[held])
        wanted[leaf] = replaced(wanted[leaf], _assembled(wanted[leaf], own, saved))
    return jax.tree.structure(blank).unflatten(wanted.values()), origins


def _assembled(blank: Any, parts: dict[int | None, Place], saved: Mapping[str, Any]) -> Any:
    def read(place: Place) -> Any:
        return saved[place.leaf] if place.layer is None else saved[place.leaf][place.layer]

    if None in parts:
        return read(parts[None])
    leaf = next(iter(parts.values())).leaf
    in_order = parts == {layer: Place(leaf, layer) for layer in range(len(blank))}
    if in_order and np.shape(saved[leaf]) == blank.shape:
        return saved[leaf]
    layers = (read(parts[at]) if at in parts else blank[at] for at in range(len(blank)))
    return jax.numpy.stack([jax.numpy.asarray(layer, blank.dtype) for layer in layers])
