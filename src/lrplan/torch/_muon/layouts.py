"""Which matrices a weight holds, and which side of them is the outputs. Its layer tells."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from lrplan._errors import PlanError, quote
from lrplan._parameters.param import unparametrized, words
from lrplan._updates.axes import Axes
from lrplan.torch._params.names import NamedTensor

_CONVOLVES = re.compile(r"conv|patch|bilinear")
_TRANSPOSES = re.compile(r"conv ?transpose|transposed? ?conv|deconv")
_STACKS = re.compile(r"expert|moe|stack|ensemble|grouped")
# transformers' layers that keep (inputs, outputs), and do not say so in `is_transposed`.
_INPUTS_FIRST = {"Conv1D", "Llama4TextExperts"}


class Layout(NamedTuple):
    axes: Axes
    groups: int = 1  # if several, the first axis is split into these and the rest, before `axes`

    def view(self, tensor: Tensor) -> tuple[Tensor, Matrices]:
        """With the axes that count matrices first. The sides stay in the order of memory."""
        if self.groups > 1:
            tensor = tensor.unflatten(0, (self.groups, -1))  # type: ignore[no-untyped-call]
        rows, columns = sorted(self.axes)
        counted = [axis for axis in range(tensor.ndim) if axis not in rows + columns]
        sides = (math.prod(tensor.shape[axis] for axis in side) for side in (rows, columns))
        return tensor.permute(*counted, *rows, *columns), Matrices(*sides)

    def sizes(self, shape: Sequence[int]) -> tuple[int, int]:
        """Each matrix's outputs and inputs."""
        if self.groups > 1:
            shape = (self.groups, shape[0] // self.groups, *shape[1:])
        inputs, outputs = (math.prod(shape[axis] for axis in side) for side in self.axes)
        return outputs, inputs

    def counts_along(self, axis: int) -> bool:
        return self.groups == 1 and axis not in self.axes.inputs + self.axes.outputs


class Matrices(NamedTuple):
    rows: int
    columns: int


def layouts_of(entries: Mapping[str, NamedTensor]) -> dict[str, Layout]:
    """Of those for which it can be known."""
    found = ((name, _layout(entry)) for name, entry in entries.items() if entry.tensor.ndim > 1)
    return {name: layout for name, layout in found if layout}


def _layout(entry: NamedTensor) -> Layout | None:
    dimensions, layer = entry.tensor.ndim, entry.layer
    classes = [base.__name__ for base in type(layer).__mro__] if layer is not None else []
    if dimensions == 2 or "embedding" in entry.kinds:
        return _stacked(entry, classes)
    if max(entry.tensor.shape) == entry.tensor.numel():
        return Layout(Axes.giving([0], dimensions))  # one row or column, however it is read
    *path, leaf = unparametrized(entry.names[0]).split(".")
    owner = next((segment for segment in reversed(path) if not segment.isdecimal()), "")
    # The layer's class knows best, and what holds the layer least.
    for told in (" ".join(words(" ".join(each))) for each in (classes, [leaf], [owner])):
        if _TRANSPOSES.search(told) or getattr(layer, "transposed", None) is True:
            if (groups := getattr(layer, "groups", 1)) > 1:
                return Layout(Axes.giving([0, 2], dimensions + 1), groups)
            return Layout(Axes.giving([1], dimensions))
        if _CONVOLVES.search(told) or hasattr(layer, "kernel_size"):
            return Layout(Axes.giving([0], dimensions))
        if _STACKS.search(told):
            return _stacked(entry, classes)
    # A `weight` whose layer was not given may well be that of a convolution.
    if dimensions == 3 and (layer is not None or leaf != "weight"):
        return _stacked(entry, classes)
    return Layout(Axes.giving([0], dimensions)) if dimensions > 3 and leaf == "weight" else None


def _stacked(entry: NamedTensor, classes: list[str]) -> Layout:
    """The last two axes are a matrix, by default as in `nn.Linear`."""
    says_so = getattr(entry.layer, "is_transposed", None) is True
    inputs_first = says_so or "embedding" in entry.kinds or _INPUTS_FIRST.intersection(classes)
    return Layout(Axes.of([-2 if inputs_first else -1], entry.tensor.ndim))


def layout_for(
    name: str, shape: Sequence[int], input_axes: Sequence[int] | None, known: Mapping[str, Layout]
) -> Layout:
    if input_axes is None and name in known:
        return known[name]
    if input_axes is None:
        raise PlanError(
            f"muon cannot tell whether {quote(name)}, of the shape {list(shape)}, is one kernel or "
            "a stack of matrices",
            "Pass the model rather than its tensors. Or name the inputs in a rule: {muon: "
            f"{{input_axes: {list(range(1, len(shape)))}}}}} for a convolution, and [-1] for a "
            "stack.",
        )
    within = all(-len(shape) <= axis < len(shape) for axis in input_axes)
    if not within or len({axis % len(shape) for axis in input_axes}) == len(shape):
        raise PlanError(
            f"input_axes {list(input_axes)} does not fit {quote(name)}, of the shape {list(shape)}",
            "Name axes that it has, and leave one for the outputs. A rule can give it its own.",
        )
    return Layout(Axes.of(input_axes, len(shape)))
