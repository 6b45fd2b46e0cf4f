"""The subclass that puts any optimizer class under a run."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.optim import Optimizer

from lrplan._errors import PlanError, quote, some
from lrplan._run.run import Run
from lrplan.torch import _loading, _saving
from lrplan.torch._driver import Driver
from lrplan.torch._names import entries_of, parts_of


class Governed(Optimizer):
    """Stands before the stock class. Hooks would not survive a deepcopy, and may fire twice."""

    _lrplan: Driver
    # So GradScaler skips an update by not calling `step`, rather than inside a fused kernel.
    _step_supports_amp_scaling = False

    @property
    def run(self) -> Run:
        """The run that decides this optimizer's rates."""
        return self._lrplan.run

    def step(self, closure: Callable[[], Any] | None = None, **keywords: Any) -> Any:
        driver = self._lrplan
        loss, arguments = None, []
        if closure is not None and driver.needs_closure:
            arguments.append(closure)
        elif closure is not None:
            with torch.enable_grad():
                loss = closure()
            if driver.is_foreign:
                arguments.append(_replaying(driver, closure, loss))
        if not _before_update(driver):
            return loss
        result = driver.update(*arguments, **keywords)
        _after_update(driver)
        return loss if result is None else result

    step.hooked = True  # type: ignore[attr-defined]  # the stock `step` runs the user's hooks

    def state_dict(self) -> dict[str, Any]:
        return _saving.save(self._lrplan)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take moments and progress from the checkpoint, by name, and rates from the plan."""
        _loading.load(self._lrplan, state_dict)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Let named parameters join the plan, which decides their settings."""
        _join(self._lrplan, param_group)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        driver = self._lrplan
        return _blank, (driver.stock,), {**driver.stock.__getstate__(self), "_lrplan": driver}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_lrplan" in state and self._lrplan.optimizer is self:
            self._lrplan.start()


# A compiled step would otherwise be traced again for every new count.
_before_update = torch.compiler.disable(Driver.before_update)  # type: ignore[no-untyped-call]
_after_update = torch.compiler.disable(Driver.after_update)  # type: ignore[no-untyped-call]


def _replaying(driver: Driver, closure: Callable[[], Any], loss: Any) -> Callable[[], Any]:
    """For an optimizer that calls the closure itself: its first call has been made already."""
    done = [loss]

    def evaluate() -> Any:
        if done:
            return done.pop()
        result = closure()
        driver.drop_frozen_gradients()
        return result

    return evaluate


@functools.cache
def _governed(stock: type) -> type:
    return type(stock.__name__, (Governed, stock), {"__module__": "lrplan.torch"})


def _blank(stock: type) -> Any:
    return object.__new__(_governed(stock))


def govern(driver: Driver) -> Governed:
    optimizer: Any = driver.optimizer
    vars(optimizer).pop("_step_supports_amp_scaling", None)
    optimizer.__class__ = _governed(driver.stock)
    optimizer._lrplan = driver
    driver.start()
    return optimizer  # type: ignore[no-any-return]


def _join(driver: Driver, group: dict[str, Any]) -> None:
    if settings := sorted(group.keys() - {"params", "param_names"}):
        raise PlanError(
            f"add_param_group was given {some(settings)}, but the plan decides the settings",
            "Pass only the named parameters, and write a rule for them with `optional: true`.",
        )
    given = group.get("params", ())
    if "param_names" in group:
        given = list(
            zip(group["param_names"], [given] if torch.is_tensor(given) else given, strict=True)
        )
    try:
        entries = entries_of(parts_of(given))
    except PlanError as mistake:
        mistake._fix = 'Pass {"params": layer.named_parameters(prefix="its.name")}.'
        raise
    held = driver.modules.entries()
    model = driver.run._model
    params = {param.name: param for param in model.params}
    taken = {id(tensor) for _, tensor in driver.groups.named_tensors()}
    for name, entry in entries.items():
        if id(entry.tensor) in taken or (name in model.by_name and not model.by_name[name].frozen):
            raise PlanError(f"{quote(name)} is in the run already", "Add only new parameters.")
        in_the_model = name in held and held[name].tensor is entry.tensor
        params[name] = (held[name] if in_the_model else entry).param()
    # In the model's order, so that layer decay places them as it will on resume.
    ordered = (
        [*(name for name in held if name in params), *params]
        if held.keys() >= params.keys()
        else params
    )
    driver.joining = {name: entry.tensor for name, entry in entries.items()}
    try:
        driver.run._joined_by(
            replace(model, params=tuple(params[n] for n in dict.fromkeys(ordered)))
        )
    finally:
        driver.joining = {}


def driver_of(optimizer: Any) -> Driver:
    inner = optimizer
    for _ in range(10):
        if isinstance(inner, Governed):
            return inner._lrplan
        inner = getattr(inner, "optimizer", None)
    raise PlanError(
        f"this {type(optimizer).__name__} obeys no plan",
        "Build it with lrplan.torch.optimizer, or pass it to lrplan.torch.attach.",
    )


def run_of(optimizer: Any) -> Run:
    """An optimizer's run, also through Accelerate's and Lightning's wrappers."""
    return driver_of(optimizer).run
