"""Carrying saved moments over to today's parameters, row by row."""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from lrplan._checkpoints.by_name import check_moment
from lrplan._checkpoints.state import damaged, misfit
from lrplan._errors import quote
from lrplan.optax._names import leaves_of
from lrplan.optax._sharding import whole
from lrplan.optax._state import replaced


class Place(NamedTuple):
    """Where a row lies in a tree."""

    leaf: str
    layer: int | None = None  # if the leaf is stacked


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
    lacking: Collection[str],
    fits: Callable[[str, str], bool],
) -> tuple[Any, dict[str, str]]:
    """`blank`, a tree of one moment, with each saved row where its owner has it today.

    Also the saved row that each of today's came from. The saved rows in `lacking` have no such
    moment. `fits` says whether a saved row's moments mean the same to one of today's.
    """
    wanted, sources = leaves_of(blank), places(list(owners), saved)
    targets = places(rows, wanted)
    parts: dict[str, dict[int | None, Place]] = {}
    origins = {}
    for row, name in owners.items():
        if row in lacking:
            continue
        if row not in sources:
            raise damaged(f"the {key} of {quote(row)} is missing")
        if name in targets:
            source, target = sources[row], targets[name]
            found = np.shape(saved[source.leaf])[source.layer is not None :]
            shape = wanted[target.leaf].shape[target.layer is not None :]
            if found != shape:
                raise misfit(name, key, found, shape)
            parts.setdefault(target.leaf, {})[target.layer], origins[name] = source, row
    # A leaf that `stacked` names only now, or no longer, has other rows but is the same leaf.
    before, after = _rows_by_leaf(sources), _rows_by_leaf(targets)
    for leaf in before.keys() & after.keys():
        olds, news = before[leaf], after[leaf]
        source, target = sources[olds[-1]], targets[news[0]]
        if (
            (source.layer is None) != (target.layer is None)
            and origins.keys().isdisjoint(news)
            and np.shape(saved[source.leaf]) == wanted[target.leaf].shape
            and all(fits(old, new) for old in olds for new in news)
        ):
            parts[target.leaf] = {None: Place(source.leaf)}
            origins |= dict.fromkeys(news, olds[-1])
    for leaf, fresh in wanted.items():
        held = [place.leaf for place in parts.get(leaf, {}).values()]
        for each in dict.fromkeys(held):
            check_moment(each, key, saved[each])
        values = _assembled(fresh, parts[leaf], saved) if held else fresh
        # Fresh moments too lie as the saved ones did, since a compiled step expects them there.
        wanted[leaf] = replaced(fresh, values, saved.get(held[0] if held else leaf))
    return jax.tree.structure(blank).unflatten(wanted.values()), origins


def _rows_by_leaf(found: Mapping[str, Place]) -> dict[str, list[str]]:
    rows: dict[str, list[str]] = {}
    for row, place in found.items():
        rows.setdefault(place.leaf.removesuffix(".value"), []).append(row)
    return rows


def _assembled(blank: Any, parts: dict[int | None, Place], saved: Mapping[str, Any]) -> Any:
    gathered = functools.cache(lambda leaf: whole(saved[leaf]))

    def read(place: Place) -> Any:
        return saved[place.leaf] if place.layer is None else gathered(place.leaf)[place.layer]

    if None in parts:
        return read(parts[None])
    leaf = next(iter(parts.values())).leaf
    in_order = parts == {layer: Place(leaf, layer) for layer in range(len(blank))}
    if in_order and np.shape(saved[leaf]) == blank.shape:
        return saved[leaf]
    zeros = np.zeros(blank.shape[1:], blank.dtype)
    layers = (whole(read(parts[at])) if at in parts else zeros for at in range(len(blank)))
    return jax.numpy.stack([jax.numpy.asarray(layer, blank.dtype) for layer in layers])
