"""Naming the leaves of a tree of parameters."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from lrplan._errors import PlanError, quote, within
from lrplan._parameters.param import Model, Param, kind_in_layer
from lrplan._parameters.patterns import Matcher, select


class Leaf(NamedTuple):
    name: str
    rows: range  # of the state's vectors: one, or one for each layer of a stacked leaf
    stacked: bool


def is_box(node: Any) -> bool:
    """Flax wraps arrays in variables and partition boxes, which add `.value` to their paths."""
    return any(
        base.__module__.startswith("flax.")
        and base.__name__ in ("Variable", "VariableState", "AxisMetadata")
        for base in type(node).__mro__
    )


def unboxed(node: Any) -> Any:
    """The array in a box, or in what a checkpoint read without a target makes of one."""
    if isinstance(node, dict) and node.keys() == {"value"}:
        return node["value"]
    return jax.tree.leaves(node)[0] if is_box(node) else node


def named_leaves(tree: Any) -> list[tuple[str, Any, tuple[Any, ...]]]:
    """Each array with its dotted name and its path, in the order of `jax.tree.leaves`."""
    return [
        (jax.tree_util.keystr(path, simple=True, separator="."), array, path)
        for path, node in jax.tree.leaves_with_path(tree, is_leaf=is_box)
        for array in jax.tree.leaves(node)
    ]


def describe(tree: Any, stacked: Sequence[str]) -> tuple[Model, list[Leaf]]:
    found = named_leaves(tree)
    names = dict.fromkeys(name for name, _, _ in found)
    if "" in names or (isinstance(tree, list | tuple) and all(map(str.isdigit, names))):
        raise PlanError("the parameters have no names", "Put them in a dict, or in a module.")
    with within("stacked"):
        is_stacked = set(select(stacked, names)) if stacked and names else set()
    matcher = Matcher(stacked)
    params: list[Param] = []
    leaves = []
    for name, array, path in found:
        shape = jnp.shape(array) if hasattr(array, "shape") or isinstance(array, float) else None
        if shape is None or not jnp.issubdtype(jnp.result_type(array), jnp.floating):
            raise PlanError(
                f"{quote(name)} is no array of real numbers",
                "Pass only the parameters; in Equinox, eqx.filter(model, eqx.is_inexact_array).",
            )
        if name in is_stacked and not shape:
            raise PlanError(f"{quote(name)} has no axis for layers", "Leave it out.", ("stacked",))
        prefix = matcher.prefix(name) or ""
        layers = (
            [f"{prefix}.{i}{name[len(prefix) :]}" for i in range(shape[0])] if prefix else [name]
        )
        shape = shape[1:] if prefix else shape
        kind = _kind(name, shape, _holder(tree, path), names)
        leaves.append(Leaf(name, range(len(params), len(params) + len(layers)), bool(prefix)))
        params += [Param(layer, shape, kind) for layer in layers]
    return Model(tuple(params), ordered=False), leaves


def _holder(tree: Any, path: tuple[Any, ...]) -> Any:
    for key in path[:-1]:
        if isinstance(key, jax.tree_util.GetAttrKey):
            tree = getattr(tree, key.name, None)
        elif isinstance(tree, dict | list | tuple):
            tree = tree[key.key if isinstance(key, jax.tree_util.DictKey) else key.idx]
    return tree


def _kind(name: str, shape: tuple[int, ...], holder: Any, names: dict[str, None]) -> str:
    layer, _, leaf = name.rpartition(".")
    # Flax's normalisation layers, whatever they are called, hold a `scale` and no kernel.
    is_norm = layer and f"{layer}.scale" in names and f"{layer}.kernel" not in names
    if is_norm and leaf in ("scale", "bias") and len(shape) == 1:
        return "norm"
    return kind_in_layer(holder, name, shape)
