"""`freeze_stats`. A layer that the user froze keeps its statistics anyway, as Keras has it."""

import functools
import gc
import inspect
import weakref
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from lrplan._errors import PlanError, some
from lrplan._rates.traced import rows_at
from lrplan.keras._tracing import is_compiled

_STEP: list[Any] = []  # the count of updates, while a training step on JAX runs or is traced


def hold_statistics(binding: Any) -> None:
    """Let the model's normalisation layers ask this binding, for as long as it is in charge."""
    model, era = binding.model() or _loaded_model(binding.optimizer), binding.controller.era
    binding.model, in_charge = weakref.ref(model), weakref.ref(binding)
    name_of = binding.optimizer._name_by_variable()  # noqa: SLF001
    for layer in model._flatten_layers():  # noqa: SLF001
        names = [name_of[id(v)] for v in layer._trainable_variables if id(v) in name_of]
        is_norm = names and all(era.model.by_name[name].kind == "norm" for name in names)
        if is_norm and layer.non_trainable_weights:
            _replace(layer, "call", functools.partial(_call, in_charge, layer, names))
    if hasattr(model, "compute_loss_and_updates"):
        _replace(model, "compute_loss_and_updates", functools.partial(_with_the_step, in_charge))


def _loaded_model(optimizer: Any) -> Any:
    """`load_model` builds the optimizer, and tells it only of the variables."""
    for model in gc.get_objects():
        own = vars(model).get("optimizer") if issubclass(type(model), keras.Model) else None
        if getattr(own, "inner_optimizer", own) is optimizer:
            return model
    raise PlanError("needs the model, which is gone", "Bind the plan again.", ("freeze_stats",))


def _replace(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """On the instance, so that no saved or cloned model inherits it."""
    stock = getattr(vars(owner).get(name), "lrplan_stock", None) or getattr(owner, name)
    replacement = functools.wraps(stock)(lambda *a, **k: wrapper(stock, *a, **k))
    vars(replacement)["lrplan_stock"], vars(owner)[name] = stock, replacement


def _current(in_charge: Any) -> Any:
    binding = in_charge()
    if binding is None or not binding.controller.era.request.plan.freeze_stats:
        return None
    compiled_with = getattr(binding.model(), "optimizer", None) or binding.optimizer
    is_ours = getattr(compiled_with, "inner_optimizer", compiled_with) is binding.optimizer
    return binding if is_ours else None


def _with_the_step(in_charge: Any, stock: Any, *arguments: Any, **keywords: Any) -> Any:
    """On JAX the forward pass sees no optimizer, but this is handed its variables' values."""
    values, binding = keywords.get("optimizer_variables"), _current(in_charge)
    if values is None or binding is None:
        return stock(*arguments, **keywords)
    pairs = zip(binding.model().optimizer.variables, values, strict=True)
    _STEP.append(next(value for v, value in pairs if v is binding.optimizer._step))  # noqa: SLF001
    try:
        return stock(*arguments, **keywords)
    finally:
        _STEP.pop()


def _call(
    in_charge: Any, layer: Any, names: list[str], stock: Any, *inputs: Any, **keys: Any
) -> Any:
    bound = inspect.signature(stock).bind(*inputs, **keys)
    binding = _current(in_charge)
    if binding is None or not bound.arguments.get("training"):
        return stock(*inputs, **keys)
    era = binding.controller.era
    if any(era.group_of(name).always_trains for name in names):
        return stock(*inputs, **keys)
    bound.arguments["training"] = False
    turns = any(era.group_of(name).turns for name in names)
    if turns and _STEP:
        trains = ops.any(rows_at(era, names, _STEP[-1]).training)
        still = stock(*bound.args, **bound.kwargs)
        before = [(variable, variable.value) for variable in layer.non_trainable_weights]
        moving = stock(*inputs, **keys)
        for variable, value in before:
            variable.assign(ops.where(trains, variable.value, value))
        return ops.where(trains, moving, still)
    if turns and is_compiled():
        raise PlanError(  # in one part, as Keras rebuilds an error from its first argument
            f"freeze_stats cannot follow the thaw of {some(names)} in a compiled step of your own. "
            "Have it call self.compute_loss_and_updates(..., optimizer_variables=...)."
        )
    if turns and not era.holds_statistics(names, int(binding.optimizer._step.numpy())):  # noqa: SLF001
        return stock(*inputs, **keys)
    return stock(*bound.args, **bound.kwargs)
