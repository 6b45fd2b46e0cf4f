"""Which axes of each weight are its outputs, by the type of its layer."""

import re
from collections.abc import Sequence
from typing import Any

from keras import layers

from lrplan._parameters.param import Model
from lrplan._plan.optimizers import Muon
from lrplan._run import Era
from lrplan._updates.axes import Axes
from lrplan._updates.kernels import Kernels, axes_for

_PLAIN = (layers.Conv1D, layers.Conv2D, layers.Conv3D)
_TRANSPOSED = (layers.Conv1DTranspose, layers.Conv2DTranspose, layers.Conv3DTranspose)
_DEPTHWISE = (layers.DepthwiseConv1D, layers.DepthwiseConv2D)


def told_by_layers(model: Any, described: Model, names: Sequence[str]) -> list[Axes | None]:
    """For each of the trainable variables, which have these names."""
    holders = {
        id(variable): layer
        for layer in reversed(model._flatten_layers())  # noqa: SLF001 - the first has a tied one
        for variable in layer._trainable_variables
    }
    kernels = Kernels(described)
    return [
        _told(name, variable, holders.get(id(variable)), kernels)
        for name, variable in zip(names, model.trainable_variables, strict=True)
    ]


def _told(name: str, variable: Any, layer: Any, kernels: Kernels) -> Axes | None:
    dimensions = len(variable.shape)
    if dimensions < 2:
        return None
    if isinstance(layer, layers.EinsumDense) and variable.name in ("kernel", "lora_kernel_a"):
        takes, own, gives = re.split(",|->", layer.equation)
        inputs = tuple(axis for axis, label in enumerate(own) if label not in gives)
        outputs = tuple(axis for axis, label in enumerate(own) if label not in takes)
        if inputs and outputs:
            return Axes(inputs, outputs)
    if dimensions == 2:
        return Axes.of([0], 2)
    if isinstance(layer, _DEPTHWISE) or variable.name == "depthwise_kernel":
        return Axes.giving([-2, -1], dimensions)  # each channel, times its multiplier
    if isinstance(layer, _PLAIN + _TRANSPOSED) or variable.name == "pointwise_kernel":
        return Axes.giving([-2 if isinstance(layer, _TRANSPOSED) else -1], dimensions)
    return kernels.in_a_layer(name, type(layer).__name__)


def muon_axes(era: Era, names: Sequence[str], told: Sequence[Axes | None]) -> dict[int, Axes]:
    """Those of each row that Muon moves."""
    with era.request.plan._located():
        return {
            row: axes_for(group.optimizer, era.model.by_name[name], told[row])
            for row, name in enumerate(names)
            if (group := era.group_of(name)).ever_trains and isinstance(group.optimizer, Muon)
        }
