"""Listing a Paddle model's parameters under their structured names."""

from collections.abc import Iterator, Mapping
from typing import Any

import paddle

from lrplan._errors import PlanError, quote
from lrplan._parameters.param import Model, gather, kind_in_layer
from lrplan._parameters.structure import structure_of


def own_multiplier(tensor: Any) -> float:
    return float(getattr(tensor, "optimize_attr", {}).get("learning_rate", 1.0))


def describe(model: Any) -> tuple[Model, dict[str, Any]]:
    """The model, and the tensors by name."""
    if not isinstance(model, paddle.nn.Layer | Mapping):
        raise PlanError(
            "the parameters have no names, and a plan selects by name",
            "Pass the model itself, or a mapping of names to its parameters or layers.",
        )
    params, tensors = gather(_walk("", model), lambda tensor: tensor.stop_gradient)
    for name, tensor in tensors.items():
        if getattr(tensor, "regularizer", None) is not None:
            raise PlanError(
                f"{quote(name)} has a regularizer of its own, which the plan would not apply",
                "Remove it, and give the parameter a rule with `weight_decay`.",
            )
    own = {name: own_multiplier(tensor) for name, tensor in tensors.items()}
    multipliers = {name: factor for name, factor in own.items() if factor != 1}
    structure = structure_of(_unwrapped(model), _layers)
    return Model(params, multipliers=multipliers, structure=structure), tensors


def layers_in(part: Any) -> Iterator[Any]:
    if isinstance(part, paddle.nn.Layer):
        yield from part.sublayers(include_self=True)
    elif isinstance(part, Mapping):
        yield from (layer for child in part.values() for layer in layers_in(child))


def _unwrapped(part: Any) -> Any:
    return part._layers if isinstance(part, paddle.DataParallel) else part


def _layers(part: Any) -> Iterator[tuple[str, Any]]:
    for segment, child in (part if isinstance(part, Mapping) else part._sub_layers).items():
        if isinstance(child, paddle.nn.Layer | Mapping):
            yield str(segment), _unwrapped(child)


def _walk(name: str, part: Any, holder: Any = None) -> Iterator[tuple[str, Any, str]]:
    part = _unwrapped(part)
    if isinstance(part, paddle.Tensor):
        # Batch norm keeps its running statistics as parameters.
        if not name.endswith(("._mean", "._variance")):
            yield name, part, kind_in_layer(holder, name, part.shape)
        return
    children = part if isinstance(part, Mapping) else {**part._parameters, **part._sub_layers}
    for segment, child in children.items():
        if child is not None:
            yield from _walk(f"{name}.{segment}" if name else segment, child, part)
