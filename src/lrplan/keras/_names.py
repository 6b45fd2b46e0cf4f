"""Naming weights by walking the layers, as `variable.path` is neither stable nor unique."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import keras
from keras.src.backend.common.global_state import get_global_attribute
from keras.src.utils.naming import to_snake_case

from lrplan._errors import PlanError
from lrplan._parameters.param import Model, gather, kind_in_layer
from lrplan._parameters.structure import Graph, structure_of

NAME_COUNTS = "object_name_uids"  # in Keras's global state: the layers it has named, by stem


def describe(model: Any, known: dict[int, str]) -> tuple[Model, dict[str, Any]]:
    """The model, and its variables by name. `known` has names that variables must keep."""
    if not isinstance(model, keras.Layer):
        raise PlanError(
            "the parameters have no names, and a plan selects by name", "Pass the model."
        )
    if not model.built:
        raise PlanError("the model has no weights yet", "Build it, or call it on one batch, first.")
    renamed, found = dict(known), []
    for name, variable, kind in _walk("", model):
        found.append((renamed.pop(id(variable), name), variable, kind))
    params, variables = gather(found, lambda variable: not variable.trainable)
    return Model(params, structure=structure_of(model, _children, _graph)), variables


def _walk(prefix: str, layer: Any) -> Iterator[tuple[str, Any, str]]:
    attributes = _attributes(layer)
    taken: set[str] = set()
    for variable in layer._trainable_variables:
        automatic = re.fullmatch(r"variable(_\d+)?", variable.name)
        stem = attributes.get(id(variable), "variable") if automatic else variable.name
        name = prefix + _numbered(stem, taken)
        yield name, variable, kind_in_layer(layer, name, variable.shape)
    for segment, child in _children(layer, taken):
        yield from _walk(f"{prefix}{segment}.", child)


def _children(layer: Any, own: Iterable[str] = ()) -> Iterator[tuple[str, Any]]:
    """The layers in it that have weights. `own` has the names of its variables."""
    attributes = _attributes(layer)
    taken = set(own)
    children = [child for child in layer._layers if child.weights]
    unnamed = [child for child in children if not _was_named(child) and id(child) not in attributes]
    for child in children:
        alike = [each for each in unnamed if type(each) is type(child)]
        if _was_named(child):
            segment = child.name
        elif id(child) in attributes:
            segment = attributes[id(child)]
        elif len(alike) == 1:
            segment = to_snake_case(type(child).__name__)
        else:
            # Not `dense_1`, which `summary()` may show for another of them.
            segment = f"{type(child).__name__}_{alike.index(child)}"
        yield _numbered(segment, taken), child


def _graph(layer: Any) -> Graph:
    """Each call in a functional model, in the order in which the model makes them."""
    by_depth = getattr(layer, "_nodes_by_depth", {})
    nodes = [node for depth in sorted(by_depth, reverse=True) for node in by_depth[depth]]
    step = {id(node): index for index, node in enumerate(nodes)}
    segments = {id(child): segment for segment, child in _children(layer)} if nodes else {}
    return tuple(
        (
            segments.get(id(node.operation), ""),
            tuple(step[id(parent)] for parent in node.parent_nodes if id(parent) in step),
        )
        for node in nodes
    )


def _was_named(layer: Any) -> bool:
    """Keras numbers the other layers by how many the process has made, so their names drift."""
    stem, number = automatic_name(layer)
    return number is None or number >= (get_global_attribute(NAME_COUNTS) or {}).get(stem, 0)


def automatic_name(layer: Any) -> tuple[str, int | None]:
    """The stem of the names that Keras gives such layers, and its number if its name is one."""
    stem = to_snake_case(type(layer).__name__)
    found = re.fullmatch(rf"{stem}(?:_(\d+))?", layer.name)
    return stem, int(found[1] or 0) if found else None


def _attributes(layer: Any) -> dict[int, str]:
    """The public attribute under which a layer holds each thing, as `blocks.0` within a list."""
    found: dict[int, str] = {}
    for key, value in {**vars(layer), **vars(layer).get("_modules", {})}.items():
        if not key.startswith("_"):
            items = dict(enumerate(value)) if isinstance(value, list | tuple) else value
            if isinstance(items, dict):
                found |= {id(item): f"{key}.{index}" for index, item in items.items()}
            found[id(value)] = key
    return found


def _numbered(stem: str, taken: set[str]) -> str:
    name, number = stem, 1
    while name in taken:
        name, number = f"{stem}_{number}", number + 1
    taken.add(name)
    return name
