"""The optimizer that a trainer builds by itself, and names for what it holds beside the model."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor, nn
from torch.optim import Optimizer

from lrplan.torch._params.names import entries_of, parts_of

Parts = dict[str, nn.Module | Tensor]


@contextmanager
def replaced(holder: Any, **attributes: Any) -> Iterator[None]:
    before = {name: getattr(holder, name) for name in attributes}
    vars(holder).update(attributes)
    try:
        yield
    finally:
        vars(holder).update(before)


def unwrapped(optimizer: Any) -> Any:
    while isinstance(optimizer, AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    binding = getattr(optimizer, "_lrplan", None)
    return binding.groups.optimizer if binding and binding.engine else optimizer


def build(trainer: Any, builder: Callable[[], Any], parts: Parts) -> Optimizer:
    """What `builder` makes for a trainer that has no optimizer, and whose `parts` no plan froze."""
    entries = entries_of(parts_of(parts)).values()
    held = [e.tensor for e in entries if not e.tensor.requires_grad and not e.param().frozen]
    given = trainer.optimizer_cls_and_kwargs
    # Trainer takes the groups out of these keywords, and the optimizer then writes into them.
    given = given and (given[0], {key: _copied(value) for key, value in given[1].items()})
    blank = {"optimizer": None, "lr_scheduler": None, "_created_lr_scheduler": False}
    try:
        for tensor in held:
            tensor.requires_grad = True  # the method would count as the user's choice
        with replaced(trainer, optimizer_cls_and_kwargs=given, **blank):
            returned = builder()
            return unscheduled(returned if trainer.optimizer is None else trainer.optimizer)
    finally:
        for tensor in held:
            tensor.requires_grad = False


def _copied(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    return [copy.copy(each) if isinstance(each, dict) else each for each in value]


def unscheduled(wrapped: Any) -> Optimizer:
    """The optimizer as it was before the trainer's scheduler took hold of it."""
    optimizer: Optimizer = unwrapped(wrapped)
    vars(optimizer).pop("step", None)
    for group in optimizer.param_groups:
        if "initial_lr" in group and "initial_lr" not in optimizer.defaults:
            is_one_cycle = "max_lr" in group and "max_lr" not in optimizer.defaults
            group["lr"] = group["max_lr" if is_one_cycle else "initial_lr"]
    return optimizer


def added_parts(trainer: Any, model: nn.Module, optimizer: Optimizer) -> Parts:
    """What the optimizer holds and the model does not, named as the trainer holds it."""
    tensors = (tensor for group in optimizer.param_groups for tensor in group["params"])
    known = {id(tensor) for tensor in model.parameters()}
    added = {id(tensor): tensor for tensor in tensors if id(tensor) not in known}
    parts: Parts = {}
    for name, holder in _holders(trainer) if added else ():
        parts.update(_taken_from(added, name, holder))
    parts.update({f"added.{index}": tensor for index, tensor in enumerate(added.values())})
    taken = {name.split(".")[0] for name in entries_of(parts_of(model))}
    return {f"trainer.{n}" if n.split(".")[0] in taken else n: part for n, part in parts.items()}


def _holders(trainer: Any) -> Iterator[tuple[str, Any]]:
    for name, value in vars(trainer).items():
        if isinstance(value, Mapping | list | tuple):
            members = value.items() if isinstance(value, Mapping) else enumerate(value)
            yield from ((f"{name}.{k}", v) for k, v in members if isinstance(v, nn.Module | Tensor))
        else:
            yield name, value


def _taken_from(added: dict[int, Tensor], name: str, holder: Any) -> Iterator[tuple[str, Any]]:
    """Whole layers, which tell their parameters' kinds; but a loss holds the model too."""
    if isinstance(holder, Tensor) and added.pop(id(holder), None) is not None:
        yield name, holder
    elif isinstance(holder, nn.Module):
        inside = {id(tensor) for tensor in holder.parameters()}
        if inside and inside <= added.keys():
            for key in inside:
                del added[key]
            yield name, holder
        elif inside & added.keys():
            for segment, part in (
                *holder.named_parameters(recurse=False),
                *holder.named_children(),
            ):
                yield from _taken_from(added, f"{name}.{segment}", part)
