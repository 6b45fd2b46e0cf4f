"""Which axes of each weight are its outputs, by the type of its layer."""

import re
from typing import Any

from lrplan._errors import PlanError, quote
from lrplan._parameters.param import Param
from lrplan._plan.optimizers import Muon
from lrplan._run import Era
from lrplan._updates.axes import Axes
from lrplan._updates.kernels import Kernels, axes_for
from lrplan.paddle._names import layers_in
from lrplan.paddle._weights import Weights


def muon_axes(weights: Weights, era: Era) -> dict[str, tuple[Axes, int]]:
    """The `axes` and `groups` of `UpdateArgs`, for each weight that Muon moves."""
    trained = [(g.names, g.optimizer) for g in era.groups if g.ever_trains]
    muons = {name: each for names, each in trained if isinstance(each, Muon) for name in names}
    if not muons:
        return {}
    layers = reversed(list(layers_in(weights.model)))  # a tied weight goes by its first
    holders = {id(tensor): layer for layer in layers for tensor in layer._parameters.values()}
    kernels, found = Kernels(era.model), {}
    with era.request.plan._located():
        for name, optimizer in muons.items():
            tensor, param = weights.tensors[name], era.model.by_name[name]
            if getattr(tensor, "is_distributed", False):
                raise PlanError(
                    f"muon needs whole matrices, but this rank has a part of {quote(name)}",
                    "Give the tensor-parallel layers a rule with another optimizer.",
                )
            layer = holders.get(id(tensor))
            found[name] = axes_for(optimizer, param, _told(param, tensor, layer, kernels)), 1
            # A transposed convolution lists only one group's outputs: (inputs, outputs / groups).
            if (groups := getattr(layer, "_groups", 1)) > 1 and found[name][0].outputs == (1,):
                found[name] = Axes.giving([0, 2], len(param.shape) + 1), groups
    return found


def _told(param: Param, tensor: Any, layer: Any, kernels: Kernels) -> Axes | None:
    dimensions, bases = len(param.shape), type(layer).__mro__
    # A tensor that was passed without its layer is still called after it: `conv2d_0.w_0`.
    maker = re.sub(r"_\d+\..*|_", "", tensor.name)
    types = [maker] if layer is None else [base.__name__.lower() for base in bases]
    if any(re.fullmatch(r"conv\ddtranspose", each) for each in types):
        return Axes.giving([1], dimensions)
    as_torch = (
        any(re.fullmatch(r"conv\dd|bilinear", each) for each in types)
        or any(base.__module__.startswith("paddle.compat.") for base in bases)
        or (dimensions == 2 and re.search(r"(?:^|\.)weight_[ih]h", param.name))
    )
    if as_torch:
        return Axes.giving([0], dimensions)
    if dimensions == 2:
        return Axes.of([0], 2)
    return kernels.in_a_layer(param.name, "" if layer is None else bases[0].__name__)
