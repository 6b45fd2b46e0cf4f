"""Optimizers that hold another, as Lookahead and SAM do. The plan belongs to the one inside."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer

from lrplan._errors import PlanError
from lrplan.torch._binding import TorchBinding
from lrplan.torch._combined import Combined

_TRAINERS = ("accelerate.", "lightning.", "pytorch_lightning.")  # they expect the optimizer final


def to_govern(optimizer: Any) -> Optimizer:
    """The optimizer itself, or the one inside a wrapper that saves and loads it whole."""
    inner = _held_by(optimizer)
    if isinstance(optimizer, Combined) or (isinstance(optimizer, Optimizer) and not inner):
        return optimizer
    kind = type(optimizer).__name__
    path, held = next(iter(inner.items()), ("", None))
    shares = len(inner) == 1 and getattr(optimizer, "param_groups", 0) is inner[path].param_groups
    of_a_trainer = any(base.__module__.startswith(_TRAINERS) for base in type(optimizer).__mro__)
    if held is None or not shares or of_a_trainer or _has_taken_hold(optimizer, held):
        raise PlanError(
            f"{kind} is a wrapper or an engine, or no torch optimizer; its updates would "
            "bypass the plan",
            "Attach the plan to the optimizer itself, before anything wraps it, and before "
            "DeepSpeed takes it.",
        )
    if _saves(optimizer, held):
        return to_govern(held)
    way = (
        f"Call attach(optimizer.{path}, ...), and go on stepping the wrapper. Save and load with "
        f"the state_dict and load_state_dict of optimizer.{path}."
    )
    raise PlanError(
        f"{kind} is a wrapper, and its state would not hold the run of the optimizer inside it",
        "Use another optimizer." if _methods_with_rates(optimizer) else way,
    )


def pass_through(wrapper: Any, binding: TorchBinding) -> None:
    """Give a wrapper the run of the optimizer inside it."""
    vars(wrapper).update(run=binding.run, _lrplan=binding)
    for name in _methods_with_rates(wrapper):
        setattr(wrapper, name, binding.holding_rates()(getattr(wrapper, name)))
    if binding.meter.interval:  # it may move the weights too, as Lookahead does
        wrapper.step = binding.meter.around_wrapper(lambda: binding.controller)(wrapper.step)


def _held_by(wrapper: Any) -> dict[str, Optimizer]:
    """Each optimizer among its attributes, or in their lists and dicts, by its path."""
    found: dict[int, tuple[str, Optimizer]] = {}
    for key, value in getattr(wrapper, "__dict__", {}).items():
        listed = dict(enumerate(value)) if isinstance(value, list | tuple) else value
        inside = listed.items() if isinstance(listed, Mapping) and key != "state" else ()
        for at, each in [(None, value), *inside]:
            if isinstance(each, Optimizer) and each is not wrapper:
                found.setdefault(id(each), (key if at is None else f"{key}[{at!r}]", each))
    return dict(found.values())


def _has_taken_hold(wrapper: Any, inner: Optimizer) -> bool:
    """A method that it bound earlier would still be the stock class's."""
    return any(getattr(value, "__self__", None) is inner for value in vars(wrapper).values())


def _methods_with_rates(wrapper: Any) -> set[str]:
    """Its step, and the methods that name the key "lr", if its class has any."""
    kind = type(wrapper)
    owner = next((base for base in kind.__mro__ if "step" in vars(base)), kind)
    methods = {name: inspect.unwrap(each) for name, each in vars(owner).items() if callable(each)}
    reading = {
        name
        for name, method in methods.items()
        if inspect.isfunction(method) and "lr" in method.__code__.co_consts and name != "__init__"
    }
    return reading and reading | {"step"}


def _saves(wrapper: Any, inner: Optimizer) -> bool:
    """Whether its state is the inner optimizer's, or holds that."""
    made: list[Any] = []
    with inner.register_state_dict_post_hook(lambda _, state: made.append(state)):
        saved = wrapper.state_dict()
    return any(state is each for state in made for each in (saved, *saved.values()))
