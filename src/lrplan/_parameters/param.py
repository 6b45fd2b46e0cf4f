"""What a run knows of a parameter."""

from __future__ import annotations

import functools
import math
import operator
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from lrplan._errors import PlanError, nearest, quote
from lrplan._parameters.structure import Structure

Kind = Literal["norm", "bias", "embedding", "matrix", "vector"]
KINDS: tuple[str, ...] = get_args(Kind)
# What compiling, activation checkpointing and FSDP add to names.
WRAPPER_SEGMENTS = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}


@dataclass(frozen=True, init=False, slots=True)
class Param:
    """A parameter of a model, without its numbers: what the rules of a plan select from.

    The bindings make these from a model. Make them yourself to build a `Run` with no framework.

    Args:
        name: The dotted name that patterns match, such as `blocks.0.norm1.bias`.
        shape: The size of each dimension.
        kind: `norm`, `bias`, `embedding`, `matrix` or `vector`. If left out, it is taken from
            the name and the shape.
        aliases: The other names of a tied parameter.
        frozen: Whether the model itself froze it, as `requires_grad=False` does.

    Raises:
        PlanError: If the name is empty, a size is not a whole number of 0 or more, or the kind
            is unknown.

    Examples:
        >>> Param("blocks.0.norm1.bias", (8,)).kind
        'norm'
    """

    name: str
    shape: tuple[int, ...]
    kind: str
    aliases: tuple[str, ...]
    frozen: bool

    def __init__(
        self,
        name: str,
        shape: Sequence[int],
        kind: str | None = None,
        aliases: Sequence[str] = (),
        frozen: bool = False,
    ) -> None:
        if not isinstance(name, str) or not name:
            raise PlanError(f"{quote(name)} is no name for a parameter", "Name it with a string.")
        try:
            sizes = tuple(map(operator.index, shape))
        except TypeError:
            sizes = (-1,)
        if sizes and min(sizes) < 0:
            raise PlanError(f"{quote(name)} has no valid shape", "Give sizes, like (768, 3072).")
        if kind is not None and kind not in KINDS:
            fix = f"{nearest(str(kind), KINDS)}The kinds are: {', '.join(KINDS)}."
            raise PlanError(f"{quote(kind)}, given for {quote(name)}, is no kind", fix)
        assign = object.__setattr__  # past the frozen class's own
        assign(self, "name", name)
        assign(self, "shape", sizes)
        assign(self, "kind", kind or guess_kind(name, sizes))
        assign(self, "aliases", (aliases,) if isinstance(aliases, str) else tuple(aliases))
        assign(self, "frozen", bool(frozen))

    @property
    def _names(self) -> tuple[str, ...]:
        return (self.name, *self.aliases)


def without_wrappers(name: str) -> str:
    return ".".join(segment for segment in name.split(".") if segment not in WRAPPER_SEGMENTS)


def natural_order(name: str) -> list[tuple[int, str]]:
    """A sort key that puts `layer_2` before `layer_10`."""
    return [
        (int(part), "") if part.isdecimal() else (-1, part) for part in re.split(r"(\d+)", name)
    ]


def size_of(params: Iterable[Param]) -> int:
    return sum(math.prod(param.shape) for param in params)


@functools.lru_cache(maxsize=4096)
def words(segment: str) -> tuple[str, ...]:
    """The lower-case words of `pos_embed`, `LayerNorm_0` or `conv1`."""
    return tuple(word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", segment))


_NORM = re.compile(r"(?:^| )(?:\w*norms?|\w*normali[sz]ation|ln|bn|gn|layrnorm)(?: |$)")
_BIAS = re.compile(r"(?:^| )bias(?:es)?(?: |$)|(?:^| )b$")
_TABLE = re.compile(r"(?:^| )(?:\w*embed(?:ding)?s?|emb|wte|wpe|tokens?|pos|cls|table)(?: |$)")
_PROJECTION = re.compile(r"patch|proj|conv|dense|linear|(?:^| )(?:out|fc|head)(?: |$)|unembed")
_PLAIN_LEAVES = ("weight", "kernel", "w", "weight g", "weight v")
_PARAMETRIZED = re.compile(r"parametrizations\.(\w+)\.original\d*$|(weight|bias)_orig$")


def unparametrized(name: str) -> str:
    """The name that a tensor had before weight norm, pruning or the like took its place."""
    return _PARAMETRIZED.sub(r"\1\2", name)


def guess_kind(name: str, shape: Sequence[int]) -> str:
    """The kind that a name and a shape suggest, where the type of the layer is not known."""
    path, _, leaf = (unparametrized(name) if "orig" in name else name).rpartition(".")
    path, _, owner = path.rpartition(".")
    while path and owner.isdigit():
        path, _, owner = path.rpartition(".")  # in `norms.0.weight`, the list's name tells
    return _guess_kind(owner, leaf, len(shape))


@functools.lru_cache(maxsize=4096)
def _guess_kind(owner: str, leaf: str, dimensions: int) -> str:
    owner, leaf = " ".join(words(owner)), " ".join(words(leaf))
    if dimensions <= 1 and (_NORM.search(owner) or _NORM.search(leaf)):
        return "norm"
    is_lora_b = dimensions > 1 and "lora" in leaf
    if _BIAS.search(leaf) and "table" not in leaf and not is_lora_b:
        return "bias"
    if leaf in _PLAIN_LEAVES:
        is_table = dimensions == 2 and leaf != "kernel" and _names_a_table(owner)
    else:
        is_table = dimensions > 0 and _names_a_table(leaf)
    if is_table:
        return "embedding"
    return "matrix" if dimensions >= 2 else "vector"


def _names_a_table(text: str) -> bool:
    return bool(_TABLE.search(text)) and not _PROJECTION.search(text)


def kind_in_layer(layer: object, name: str, shape: Sequence[int]) -> str:
    """The kind of a parameter that a layer holds, from the names of its class and base classes."""
    leaf = unparametrized(name).rpartition(".")[2]
    for layer_type in (base.__name__ for base in type(layer).__mro__):
        if re.search(r"Norm(?:alization)?(?:\d[dD]|Gated|Base|Act\w*)?$", layer_type):
            return "norm"
        if re.fullmatch(r"Embed(?:ding(?:Bag)?)?", layer_type) and "bias" not in leaf:
            return "embedding"
        if re.fullmatch(r"Linear|Dense|Conv(?:Transpose)?\d[dD]?", layer_type):
            return guess_kind(leaf, shape)
    return guess_kind(name, shape)


@dataclass(frozen=True)
class Model:
    """The parameters of one run, and what the binding knows about them."""

    params: tuple[Param, ...]
    ordered: bool = True  # whether their order is the model's own, and so says something
    # For an optimizer that the user built: its class, each parameter's decay for a plan that gives
    # none, and a number that keeps parameters with different options in different groups.
    algorithm: str | None = None
    decays: Mapping[str, float] = field(default_factory=dict)
    option_sets: Mapping[str, int] = field(default_factory=dict)
    multipliers: Mapping[str, float] = field(default_factory=dict)  # of the rate, set in the model
    # The model's parameters that another optimizer trains, each with its place in the model.
    others: tuple[tuple[int, Param], ...] = ()
    rates: Mapping[str, float] = field(default_factory=dict)  # the peaks, if the plan gives none
    # Its layers' types, and what feeds what. A model that was saved without them is the same one.
    structure: Structure = field(default=(), compare=False)
    algorithms: Mapping[str, str] = field(default_factory=dict)  # if the user built several

    def __post_init__(self) -> None:
        if not self.params:
            raise PlanError("the model has no parameters", "Build it before binding the plan.")
        if len(self.by_name) < sum(1 + len(param.aliases) for param in self.params):
            seen: set[str] = set()
            for name in (name for param in self.params for name in param._names):
                if name in seen:
                    raise PlanError(f"two parameters are named {quote(name)}", "Rename one.")
                seen.add(name)

    @functools.cached_property
    def by_name(self) -> dict[str, Param]:
        """Every name, aliases too."""
        return {name: p for p in self.params for name in (p.name, *p.aliases)}

    def algorithm_of(self, name: str) -> str | None:
        """That of the user's optimizer that holds it."""
        return self.algorithms.get(name, self.algorithm)

    def whole(self) -> Model:
        """With the other optimizers' parameters, which have a say in how deep each block lies."""
        params = list(self.params)
        for place, param in self.others:
            if param.name not in self.by_name:
                params.insert(place, param)
        if len(params) == len(self.params):
            return self
        others = tuple(other for other in self.others if other[1].name not in self.by_name)
        return Model(tuple(params), self.ordered, others=others, structure=self.structure)

    @classmethod
    def of(cls, params: Any) -> Model:
        if isinstance(params, Model):
            return params
        if isinstance(params, Mapping):
            return cls(
                tuple(Param(k, v.shape if hasattr(v, "shape") else v) for k, v in params.items())
            )
        listed = tuple(params) if isinstance(params, Iterable) else (params,)
        if not all(isinstance(param, Param) for param in listed):
            raise PlanError(
                "the parameters have no names",
                "Give a mapping of names to shapes, or a list of lrplan.Param.",
            )
        return cls(listed)


def gather(
    found: Iterable[tuple[str, Any, str]], is_frozen: Callable[[Any], bool]
) -> tuple[tuple[Param, ...], dict[str, Any]]:
    """Parameters from each (name, tensor, kind) of a walk, and the tensors by name.

    A tensor that is met again is tied: it keeps its first name, and gains an alias.
    """
    met: dict[int, tuple[Any, dict[str, str]]] = {}
    for name, tensor, kind in found:
        met.setdefault(id(tensor), (tensor, {}))[1][name] = kind
    params, tensors = [], {}
    for tensor, kinds in met.values():
        name, *aliases = kinds
        kind = "embedding" if "embedding" in kinds.values() else kinds[name]
        params.append(Param(name, tensor.shape, kind, aliases, is_frozen(tensor)))
        tensors[name] = tensor
    return tuple(params), tensors
