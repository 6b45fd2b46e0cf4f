"""Naming the leaves of a tree of parameters."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from lrplan._errors import PlanError, quote, within
from lrplan._parameters.param import Model, Param, guess_kind, kind_in_layer
from lrplan._parameters.patterns import Matcher, select
from lrplan._updates.axes import Axes

_NUMBER = re.compile(r"\d+")
_MOST_LAYERS = 256  # a first axis beyond this, before a shorter one that all share, is a width


class Leaf(NamedTuple):
    name: str
    rows: range  # of the state's vectors: one, or one for each layer of a stacked leaf
    stacked: bool
    axes: Axes | None  # of one layer, if its type tells them


def classes_of(node: Any, package: str) -> set[str]:
    """The names of its class and its bases, of those whose modules begin so."""
    return {base.__name__ for base in type(node).__mro__ if base.__module__.startswith(package)}


def dotted(path: tuple[Any, ...]) -> Any:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def is_box(node: Any) -> bool:
    """Flax wraps arrays in variables and partition boxes, which add `.value` to their paths."""
    return bool(classes_of(node, "flax.") & {"Variable", "VariableState", "AxisMetadata"})


def unboxed(node: Any) -> Any:
    """The array in a box, or in what a checkpoint read without a target makes of one."""
    if isinstance(node, dict) and node.keys() == {"value"}:
        return node["value"]
    return jax.tree.leaves(node)[0] if is_box(node) else node


def named_leaves(tree: Any) -> list[tuple[str, Any, tuple[Any, ...]]]:
    """Each array with its dotted name and its path, in the order of `jax.tree.leaves`."""
    return [
        (dotted(path), array, path)
        for path, node in jax.tree.leaves_with_path(tree, is_leaf=is_box)
        for array in jax.tree.leaves(node)
    ]


def leaves_of(tree: Any) -> dict[str, Any]:
    return {name: array for name, array, _ in named_leaves(tree)}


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
    stacks: dict[str, dict[str, tuple[int, ...]]] = {}
    shapes = {name: getattr(array, "shape", ()) for name, array, _ in found}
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
        layers = _layers(name, prefix, shape[0]) if prefix else [name]
        if prefix:
            stacks.setdefault(prefix, {})[name], shape = shape, shape[1:]
        holder = _holder(tree, path)
        kind = _kind(name, shape, holder, shapes)
        rows = range(len(params), len(params) + len(layers))
        leaves.append(Leaf(name, rows, bool(prefix), _axes_in_equinox(holder, len(shape))))
        params += [Param(layer, shape, kind) for layer in layers]
    counts = {prefix: _layer_count(held) for prefix, held in stacks.items()}
    others = tuple(enumerate(_masked(tree, params, matcher, counts), len(params)))
    return Model(tuple(params), ordered=False, others=others), leaves


def _layers(name: str, prefix: str, count: int) -> list[str]:
    return [f"{prefix}.{index}{name[len(prefix) :]}" for index in range(count)]


def _layer_count(shapes: dict[str, tuple[int, ...]]) -> int:
    """How many layers the leaves of one stack hold."""
    by_count = {shape[0]: name for name, shape in shapes.items()}
    count, *more = by_count
    second = {shape[1:2] for shape in shapes.values()}
    if more or (len(second) == 1 and () < min(second) < (_MOST_LAYERS,) < (count,)):
        shown = " and ".join(f"{quote(n)} is {shapes[n]}" for n in list(by_count.values())[:2])
        raise PlanError(
            f"the first axis cannot count the layers: {shown}",
            "Stack them on the first axis, as `scan` does by default. Leave out a leaf that the "
            "layers share, and name stacks of different lengths each by its own pattern.",
            ("stacked",),
        )
    return count


def _masked(
    tree: Any, params: list[Param], matcher: Matcher, counts: dict[str, int]
) -> Iterator[Param]:
    """The leaves that `partition` or `masked` hides. Their names still tell of the blocks."""

    def is_masked(node: Any) -> bool:
        return isinstance(node, optax.MaskedNode)

    leaves = jax.tree.leaves_with_path(tree, is_leaf=lambda node: is_masked(node) or is_box(node))
    hidden = [
        dotted(path)
        for path, node in leaves
        if any(map(is_masked, jax.tree.leaves(node, is_leaf=is_masked)))
    ]
    # A mask hides shapes, and may hide a whole module. The same in another block stands in.
    twins: dict[str, dict[str, dict[str, Param]]] = {}
    for param in params if hidden else ():
        for end in [found.start() for found in re.finditer(r"\.|$", param.name)]:
            module = param.name[:end]
            form = twins.setdefault(_NUMBER.sub("", module), {})
            form.setdefault(module, {})[param.name[end:]] = param
    for name in hidden:
        prefix = matcher.prefix(name) or ""
        for layer in _layers(name, prefix, counts[prefix]) if prefix in counts else [name]:
            if twin := next(iter(twins.get(_NUMBER.sub("", layer), {}).values()), None):
                yield from (Param(layer + rest, p.shape, p.kind) for rest, p in twin.items())
            elif layer[-1].isdigit():
                yield Param(f"{layer}.kernel", (1, 1))
            else:
                yield Param(layer, (1,) if guess_kind(layer, (1,)) in ("norm", "bias") else (1, 1))


def _holder(tree: Any, path: tuple[Any, ...]) -> Any:
    for key in path[:-1]:
        if isinstance(key, jax.tree_util.GetAttrKey):
            tree = getattr(tree, key.name, None)
        elif isinstance(tree, dict | list | tuple):
            tree = tree[key.key if isinstance(key, jax.tree_util.DictKey) else key.idx]
    return tree


def _axes_in_equinox(layer: Any, dimensions: int) -> Axes | None:
    """Its trees are the layers themselves. `vmap` adds axes in front of a layer's own."""
    types = classes_of(layer, "equinox.")
    if types & {"Conv", "ConvTranspose"} and dimensions >= (own := layer.num_spatial_dims + 2):
        return Axes.giving([0], own).shifted(dimensions - own)
    if types & {"Linear", "GRUCell", "LSTMCell", "Embedding"} and dimensions >= 2:
        return Axes.of([-2 if "Embedding" in types else -1], dimensions)
    return None


def _kind(name: str, shape: tuple[int, ...], holder: Any, shapes: dict[str, Any]) -> str:
    layer, _, leaf = name.rpartition(".")
    # Flax's normalisation layers, whatever they are called, hold a `scale` and no kernel.
    is_norm = layer and f"{layer}.scale" in shapes and f"{layer}.kernel" not in shapes
    if is_norm and leaf in ("scale", "bias") and shape:
        return "norm"
    # Where `scan` has added an axis, a norm's weight is shaped as its bias is, if it has one.
    is_scanned = len(shape) == 2 and shapes.get(f"{layer}.bias", shape) == shape
    if is_scanned and leaf not in ("kernel", "w") and guess_kind(name, shape[1:]) == "norm":
        return "norm"
    return kind_in_layer(holder, name, shape)
