"""Naming a Keras model's weights by walking its layers. `variable.path` is neither stable nor unique."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import keras
from keras.src.utils.naming import to_snake_case

from lrplan._errors import PlanError
from lrplan._parameters.param import Model, gather, kind_in_layer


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
    return Model(params), variables


def _walk(prefix: str, layer: Any) -> Iterator[tuple[str, Any, str]]:
    attributes = _attributes(layer)
    taken: Counter[str] = Counter()
    for variable in layer._trainable_variables:
        automatic = re.fullmatch(r"variable(_\d+)?", variable.name)
        stem = attributes.get(id(variable), "variable") if automatic else variable.name
        name = prefix + _numbered(stem, taken)
        types = (base.__name__ for base in type(layer).__mro__)
        yield name, variable, kind_in_layer(types, name, variable.shape)
    children = [child for child in layer._layers if child.weights]
    given = {id(child): child.name for child in children if _was_named(child)}
    taken.update(dict.fromkeys(given.values(), 1))
    seen: Counter[str] = Counter()
    for child in children:
        if id(child) in given:
            segment = _numbered(child.name, seen)
        else:
            segment = _numbered(
                attributes.get(id(child), to_snake_case(type(child).__name__)), taken
            )
        yield from _walk(f"{prefix}{segment}.", child)


def _was_named(layer: Any) -> bool:
    """Keras numbers the other layers by how many the process has made, so their names drift."""
    if not re.fullmatch(rf"{to_snake_case(type(layer).__name__)}(_\d+)?", layer.name):
        return True
    arguments = getattr(getattr(layer, "_auto_config", None), "config", {})
    return bool(arguments.get("name"))


def _attributes(layer: Any) -> dict[int, str]:
    """The public attribute under which a layer holds each thing, as `blocks.0` within a list."""
    found = {}
    for key, value in {**vars(layer), **vars(layer).get("_modules", {})}.items():
        if not key.startswith("_"):
            items = (
                value.items()
                if isinstance(value, dict)
                else enumerate(value)
                if isinstance(value, list | tuple)
                else ()
            )
            found |= {id(item): f"{key}.{index}" for index, item in items} | {id(value): key}
    return found


def _numbered(stem: str, taken: Counter[str]) -> str:
    name = stem
    while taken[name]:
        name = f"{stem}_{int(name.removeprefix(stem).lstrip('_') or 0) + 1}"
    taken[name] += 1
    return name
