"""A kernel's axes from its name, where no layer tells them; and the axes that Muon then takes."""

import math
import re
from collections.abc import Iterator, Sequence

from lrplan._errors import PlanError, quote
from lrplan._parameters.param import Model, Param, words
from lrplan._parameters.vocabulary import ATTENTION_WORDS
from lrplan._plan.optimizers import Muon
from lrplan._updates.axes import Axes

_QUERIES = ("query", "q", "q_proj", "to_q", "wq")
_KEYS_AND_VALUES = ("key", "k", "k_proj", "to_k", "wk", "value", "v", "v_proj", "to_v", "wv")
_OUTS = ("out", "o", "o_proj", "out_proj", "to_out", "wo", "output")
_EXPERTS = {"expert", "experts", "moe"}
_CONVOLUTION = re.compile(r"(?:de|dw|pw|up|down)?conv(?:olution)?s?")
_FLAX_DENSE = re.compile(r"(?:Vmap|Scan)*Dense_\d+")  # whose own kernel has two dimensions


def axes_for(optimizer: Muon, param: Param, told: Axes | None) -> Axes:
    """Those that the option gives, or else those that the layer or the name `told`."""
    given, dimensions = optimizer.input_axes or (), len(param.shape)
    distinct = {axis % dimensions for axis in given if -dimensions <= axis < dimensions}
    if 0 < len(distinct) == len(given) < dimensions:
        return Axes.of(given, dimensions)
    # An option that is meant for the kernels beside it leaves a plain matrix as it is.
    if told and (not given or dimensions == 2):
        return told
    shown = f"{quote(param.name)}, of the shape {list(param.shape)}"
    if given:
        raise PlanError(
            f"input_axes {list(given)} does not fit {shown}",
            "List each input axis once, and leave out those of the outputs. For kernels of "
            "several shapes, give each its own rule.",
        )
    raise PlanError(
        f"muon cannot tell the inputs from the outputs of {shown}",
        "Give it a rule with `optimizer: {muon: {input_axes: [...]}}`: [0] for (inputs, heads, "
        "size), [0, 1] for (heads, size, outputs), [1] for (experts, inputs, outputs). In Optax, "
        "name the layers that `scan` stacks in `stacked`.",
    )


class Kernels:
    """Reads the names in one model, and believes one only if the shapes around it agree."""

    def __init__(self, model: Model) -> None:
        self._params = model.by_name
        # A norm's scale is a vector. One with more axes shows that its block is stacked.
        self._stacks = {
            ("".join(f"{segment}." for segment in param.name.split(".")[:-2]), param.shape[0])
            for param in model.params
            if param.kind == "norm" and len(param.shape) > 1
        }

    def in_a_layer(self, name: str, layer_type: str) -> Axes | None:
        """In a layer of the user's own. With three axes it is a stack, unless a name says no."""
        named = self.axes(name, layer_type, inputs_first=True)
        return named or (Axes.of([1], 3) if len(self._params[name].shape) == 3 else None)

    def axes(self, name: str, layer_type: str = "", inputs_first: bool = False) -> Axes | None:
        """For more than two dimensions. A `weight` has torch's layout, and all else Flax's.

        With `inputs_first`, as in Keras and Paddle, that holds of convolutions alone.
        """
        shape, layer = self._params[name].shape, name.rpartition(".")[0]
        biases = (self._params.get(f"{layer}.{leaf}") for leaf in ("bias", "b"))
        bias = next(filter(None, biases), None) if _is_plain(name) else None
        stacked = any(name.startswith(block) and shape[0] == n for block, n in self._stacks)
        for axes in self._named(name, layer_type, inputs_first):
            given = math.prod(size for axis, size in enumerate(shape) if axis not in axes.inputs)
            is_one = len(axes.inputs + axes.outputs) == len(shape)
            if not (stacked and is_one) and (bias is None or math.prod(bias.shape) == given):
                return axes
        is_a_vector = max(shape) == math.prod(shape)  # one row or column, however it is read
        return Axes.giving([0], len(shape)) if is_a_vector else None

    def _named(self, name: str, layer_type: str, inputs_first: bool) -> Iterator[Axes]:
        """The layouts that go by this name, the usual one first."""
        dimensions = len(self._params[name].shape)
        *path, leaf = (segment for segment in name.split(".") if not segment.isdecimal())
        owner = path[-1] if path and _is_plain(name) else leaf
        own = {*words(owner), *words(layer_type)}
        around = {word for segment in (*path, leaf, layer_type) for word in words(segment)}
        attends, as_torch = bool(around & ATTENTION_WORDS), leaf == "weight"
        if any(map(_CONVOLUTION.fullmatch, own)) or ("patch" in around and dimensions > 3):
            swapped = leaf == "w" and bool(own & {"transpose", "deconv"})  # as Haiku has it
            outputs = (0, 1) if as_torch else (-2, -1) if swapped else (-1, -2)
            yield from (Axes.giving([axis], dimensions) for axis in outputs)
        elif (around & _EXPERTS and not attends) or _FLAX_DENSE.fullmatch(owner):
            inputs = (-1, -2) if as_torch and not inputs_first else (-2, -1)
            yield from (Axes.of([axis], dimensions) for axis in inputs)
        elif dimensions == 3 and not as_torch and owner in (*_QUERIES, *_KEYS_AND_VALUES, *_OUTS):
            query, out = (self._beside(name, owner, called) for called in (_QUERIES, _OUTS))
            heads_agree = not (query and out) or query[1] == out[0]
            if heads_agree and (owner not in _OUTS or query or attends):
                yield Axes.of([0, 1] if owner in _OUTS else [0], 3)

    def _beside(self, name: str, owner: str, called: Sequence[str]) -> tuple[int, ...]:
        """The shape of the kernel in the same module that is called so, if it has three axes."""
        before, _, after = name.rpartition(owner)
        found = (self._params.get(before + other + after) for other in called)
        return next((param.shape for param in found if param and len(param.shape) == 3), ())


def _is_plain(name: str) -> bool:
    """Whether it is a layer's one kernel, so that the layer's name and bias are its own."""
    return name.rpartition(".")[2] in ("kernel", "weight", "w")
