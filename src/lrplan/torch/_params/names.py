"""Listing a torch model's parameters under the model's own names."""

import gc
import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Size, Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from lrplan._errors import PlanError, quote
from lrplan._parameters.param import (
    WRAPPER_SEGMENTS,
    Model,
    Param,
    guess_kind,
    kind_in_layer,
    without_wrappers,
)
from lrplan._parameters.structure import structure_of
from lrplan.torch._ranks import is_sharded

NamedModel = nn.Module | Mapping[str, Tensor | nn.Module] | Iterable[tuple[str, Tensor]]

# Set on a tensor and on its layer. Models that the first release saved carry it for good.
FROZEN_BY_PLAN = "_lrplan_frozen"


@dataclass
class NamedTensor:
    """One tensor, and all that is known of it."""

    tensor: Tensor
    names: list[str] = field(default_factory=list)
    kinds: list[str] = field(default_factory=list)
    holders: list[tuple[nn.Module, str]] = field(default_factory=list)
    layer: nn.Module | None = None  # that it belongs to under its first name
    part: tuple[str, Any] = ("", None)  # of those that were given, the one that it was found in

    def is_marked(self) -> bool:
        marked = any(attribute in vars(m).get(FROZEN_BY_PLAN, ()) for m, attribute in self.holders)
        return marked or FROZEN_BY_PLAN in vars(self.tensor)

    def frozen_by_plan(self) -> bool:
        wanted = getattr(vars(self.tensor).get(FROZEN_BY_PLAN), "wanted", True)
        return not self.tensor.requires_grad and wanted and self.is_marked()

    def param(self) -> Param:
        kind = "embedding" if "embedding" in self.kinds else self.kinds[0]
        frozen = not self.tensor.requires_grad and not self.frozen_by_plan()
        return Param(self.names[0], shape_of(self.tensor), kind, self.names[1:], frozen)


def shape_of(tensor: Tensor) -> Size:
    """ZeRO 3 empties a tensor, and notes its shape."""
    return Size(getattr(tensor, "ds_shape", tensor.shape))


def parts_of(model: Any) -> list[tuple[str, Any]]:
    """The modules and tensors that were given, each with its prefix."""
    if isinstance(model, nn.Module):
        return [("", model)]
    listed = model.items() if isinstance(model, Mapping) else model
    is_listed = isinstance(listed, Iterable) and not isinstance(model, Tensor)
    parts: list[Any] = list(listed) if is_listed else [None]
    for part in parts:
        named = isinstance(part, tuple) and len(part) == 2 and isinstance(part[0], str)
        if not named or not isinstance(part[1], Tensor | nn.Module):
            raise PlanError(
                "the parameters have no names, and a plan selects by name",
                "Pass the model itself, or a mapping of names to its tensors or modules.",
            )
    return [(without_wrappers(name), value) for name, value in parts]


def entries_of(parts: Iterable[tuple[str, Any]]) -> dict[str, NamedTensor]:
    """Each tensor once, under its first name, in the model's order."""
    by_tensor: dict[int, NamedTensor] = {}
    for prefix, part in parts:
        for name, tensor, holder, attribute in _walk(prefix, part):
            _check(name, tensor)
            entry = by_tensor.setdefault(id(tensor), NamedTensor(tensor, part=(prefix, part)))
            if name in entry.names:
                continue
            entry.names.append(name)
            if holder is None:
                entry.kinds.append(guess_kind(name, shape_of(tensor)))
            else:
                layer = _layer_of(holder, name.removeprefix(prefix), part)
                entry.kinds.append(kind_in_layer(layer, name, shape_of(tensor)))
                entry.holders.append((holder, attribute))
                entry.layer = layer if entry.layer is None else entry.layer
    entries = {entry.names[0]: entry for entry in by_tensor.values()}
    if len(entries) < len(by_tensor):
        twice = next(e.names[0] for e in by_tensor.values() if entries[e.names[0]] is not e)
        raise PlanError(f"two parameters are named {quote(twice)}", "Rename one.")
    return entries


def describe(entries: Mapping[str, NamedTensor]) -> Model:
    parts = dict(entry.part for entry in entries.values() if isinstance(entry.part[1], nn.Module))
    structure = structure_of(unwrapped(parts[""]) if "" in parts else parts, _children)
    return Model(tuple(entry.param() for entry in entries.values()), structure=structure)


def _children(part: nn.Module | dict[str, nn.Module]) -> Iterator[tuple[str, nn.Module]]:
    for segment, child in (part if isinstance(part, dict) else part._modules).items():
        if child is not None:
            yield segment, unwrapped(child) if child._modules else child


def _layer_of(holder: nn.Module, name: str, part: nn.Module) -> nn.Module:
    """The layer that a tensor belongs to. Parametrizing moves it two modules down from there."""
    if not isinstance(holder, ParametrizationList):
        return holder
    for segment in name.lstrip(".").split(".")[:-3]:
        part = unwrapped(part).get_submodule(segment)
    return unwrapped(part)


def _walk(prefix: str, part: Any) -> Iterator[tuple[str, Tensor, nn.Module | None, str]]:
    if isinstance(part, Tensor):
        yield prefix, part, None, ""
        return
    for attribute, tensor in part._parameters.items():
        if tensor is not None:
            yield _joined(prefix, attribute), tensor, part, attribute
    for segment, child in part._modules.items():
        if child is not None:
            yield from _walk(prefix if _wraps(part, segment) else _joined(prefix, segment), child)


def _wraps(module: nn.Module, segment: str) -> bool:
    parallel = isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel)
    if segment in ("_forward_module", "_original_module"):
        return type(module).__name__ == "_FabricModule"
    return segment in WRAPPER_SEGMENTS or (parallel and segment == "module")


def unwrapped(module: nn.Module) -> nn.Module:
    inner = next((c for name, c in module.named_children() if _wraps(module, name)), None)
    return module if inner is None else unwrapped(inner)


def _joined(prefix: str, segment: str) -> str:
    return f"{prefix}.{segment}" if prefix else segment


def _check(name: str, tensor: Tensor) -> None:
    if isinstance(tensor, nn.parameter.UninitializedParameter):
        raise PlanError(f"{quote(name)} has no shape yet", "Run one forward pass before binding.")
    check_not_flattened(name, tensor)


def check_not_flattened(name: str, tensor: Tensor) -> None:
    if any(hasattr(tensor, mark) for mark in ("_fsdp_flattened", "_is_flat_param")):
        raise PlanError(
            f"{quote(name)} was flattened by FSDP1, which hides its shape and its "
            "gradient from the plan",
            "Shard with FSDP2 (torch.distributed.fsdp.fully_shard), which keeps both.",
        )


def layers_around(tensors: Iterable[tuple[str, Tensor]]) -> list[tuple[str, nn.Module]]:
    """The outermost live modules that hold these tensors under these names, with their prefixes.

    A copy of an optimizer is not told of the copy of its model, and a tensor knows no layer.
    """
    name_of, found = {id(tensor): name for name, tensor in tensors}, {}
    for layer in gc.get_objects():
        if issubclass(type(layer), nn.Module) and "_modules" in vars(layer):
            for path, tensor, *_ in _walk("", layer):
                if (name := f".{name_of.get(id(tensor))}").endswith(f".{path}"):
                    found[name.removesuffix(path)] = layer
    outermost = (p for p in found if not any(p != other and p.startswith(other) for other in found))
    return [(prefix.strip("."), found[prefix]) for prefix in outermost]


class Modules:
    """What was bound, held weakly: an optimizer neither keeps nor saves its model."""

    def __init__(self, parts: Iterable[tuple[str, Any]] = ()) -> None:
        # Torch cannot convert a sharded tensor to which there is a weak reference.
        self._parts = [(name, p if is_sharded(p) else weakref.ref(p)) for name, p in parts]

    def parts(self) -> list[tuple[str, nn.Module | Tensor]]:
        held = ((name, p() if isinstance(p, weakref.ref) else p) for name, p in self._parts)
        return [(name, part) for name, part in held if part is not None]

    def walk(self) -> Iterator[tuple[str, Tensor, nn.Module | None, str]]:
        """Each name with its tensor, layer and attribute. Far quicker than `entries`."""
        for prefix, part in self.parts():
            yield from _walk(prefix, part)

    def layers(self) -> Iterator[nn.Module]:
        return (
            m for _, part in self.parts() if isinstance(part, nn.Module) for m in part.modules()
        )

    def entries(self) -> dict[str, NamedTensor]:
        """Their parameters as they are now."""
        return entries_of(self.parts())
