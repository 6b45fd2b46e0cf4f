"""Giving each train() an optimizer that stands at the start of a run."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer
from transformers.training_args import OptimizerNames

import lrplan.torch
from lrplan._errors import PlanError, some, warn
from lrplan._plan.plan import Plan
from lrplan._run import Controller, Request, Units
from lrplan.torch._optimizer import binding_of
from lrplan.torch._params.names import entries_of, parts_of
from lrplan.torch._ranks import edits_of
from lrplan.transformers import _stock
from lrplan.transformers._arguments import OF_THE_OPTIMIZER, overrides, own_builders, values_of


class Order(NamedTuple):
    """What `attach` was asked for."""

    plan: Plan
    sizes: dict[str, Any]  # the total and the units
    watch: bool
    keeps: bool
    monitor: int


class Optimizers:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._left_behind = trainer.optimizer if trainer._created_lr_scheduler else None
        self.current: Any = None
        self.is_own = False  # the user gave it, so it cannot be built again
        self.is_spent = False  # a train() has begun with it
        self._order: Order | None = None
        self._monitors = False
        self._built_from: Any = None
        self._added: _stock.Parts = {}
        self._stock_names: list[list[str]] | None = None

    def _given(self) -> Any:
        """An optimizer that the user has put in the trainer since we last looked."""
        held = self._trainer.optimizer
        is_known = held is self._left_behind or _stock.unwrapped(held) is self.current
        return None if is_known else held

    def has_own(self) -> bool:
        return self._given() is not None or (self.is_own and self._trainer.optimizer is not None)

    def provide(self, model: nn.Module, order: Order, builder: Callable[[], Any]) -> Any:
        """`builder` is the trainer's own way to an optimizer."""
        held, given = self._trainer.optimizer, self._given()
        if given is None and order.keeps and held is not None and held is self._left_behind:
            given = _stock.unscheduled(held)
        if given is not None:
            self._govern(model, given, order)
        elif held is None or held is self._left_behind or not self._serves(model, order):
            self._build(model, order, builder)
        elif self.is_spent or order != self._order:
            _restart(self.current, order)
        self.monitor(order.monitor)
        self._order, self._built_from = order, self._sources(model, order)
        self.is_own, self._left_behind = given is not None or self.has_own(), None
        self.is_spent = False
        return self.current

    def monitor(self, interval: int) -> None:
        """An optimizer that came with a `monitor` of its own keeps that, unless one is given."""
        if interval or self._monitors:
            binding_of(self.current).meter.interval, self._monitors = interval, bool(interval)

    def _sources(self, model: nn.Module, order: Order) -> Any:
        entries = entries_of(parts_of(model)).values()
        arguments = values_of(self._trainer.args, OF_THE_OPTIMIZER)
        return order.keeps, arguments, [(id(entry.tensor), entry.param()) for entry in entries]

    def _serves(self, model: nn.Module, order: Order) -> bool:
        """Trainer goes on with the optimizer that it has. Only the plan's own is always new."""
        is_unused = not (self.is_spent or self.current.run.step) and order == self._order
        return self.is_own or (
            (order.keeps or is_unused) and self._built_from == self._sources(model, order)
        )

    def _build(self, model: nn.Module, order: Order, builder: Callable[[], Any]) -> None:
        trainer = self._trainer
        if order.keeps:
            _check_steps_itself(trainer)
            self._govern(model, _stock.build(trainer, builder, {"": model, **self._added}), order)
            return
        self._stock_names, added = None, {}
        if own_builders(trainer) or overrides(trainer, "get_optimizer_cls_and_kwargs"):
            try:
                stock = self._unused(model, builder)
            except Exception as error:  # it is not trained with, so it may need what is not here
                warn(
                    f"the trainer's own optimizer cannot be built ({error!r}), so parameters that "
                    "it would add to the model's are not trained"
                )
            else:
                added = _stock.added_parts(trainer, model, stock)
                self._stock_names = _names_in(stock, {"": model, **added})
                _tell_what_is_lost(trainer, model, stock)
        self._added = added
        parts = {"": model, **added}
        self.current = lrplan.torch.optimizer(parts, order.plan, watch=order.watch, **order.sizes)

    def _unused(self, model: nn.Module, builder: Callable[[], Any]) -> Optimizer:
        """Only to see its groups. Some values of `optim` would hook steps into the model."""
        args = copy.copy(self._trainer.args)
        args.optim = OptimizerNames.ADAMW_TORCH
        with _stock.replaced(self._trainer, args=args), torch.random.fork_rng(devices=[]):
            return _stock.build(self._trainer, builder, {"": model, **self._added})

    def _govern(self, model: nn.Module, optimizer: Any, order: Order) -> None:
        if hasattr(planned := _stock.unwrapped(optimizer), "_lrplan"):
            if planned.run.plan != order.plan:
                _restart(planned, order)
            self.current, self._stock_names = planned, None
            return
        added = _stock.added_parts(self._trainer, model, optimizer)
        parts = {"": model, **added}
        names = _names_in(optimizer, parts)
        self.current = lrplan.torch.attach(
            optimizer,
            parts,
            order.plan,
            0,
            watch=order.watch,
            monitor=order.monitor or None,
            **order.sizes,
        )
        self._added, self._stock_names = added, names

    def stock_names(self, builder: Callable[[], Any]) -> list[list[str]] | None:
        """The groups of the optimizer that this trainer would save without a plan."""
        if self._stock_names is None and not self.is_own:
            model = self._trainer.model
            return _names_in(self._unused(model, builder), {"": model, **self._added})
        return self._stock_names


def _names_in(optimizer: Optimizer, parts: _stock.Parts) -> list[list[str]]:
    name_of = {id(entry.tensor): name for name, entry in entries_of(parts_of(parts)).items()}
    return [[name_of[id(tensor)] for tensor in group["params"]] for group in optimizer.param_groups]


def _restart(optimizer: Any, order: Order) -> None:
    """Begin a new run on an optimizer, which keeps its moments."""
    binding, sizes = binding_of(optimizer), dict(order.sizes)
    total, old = sizes.pop("total", None), binding.controller.era
    controller = Controller.start(Request.of(order.plan, total, Units(**sizes)), old.model)
    new, trained = controller.era, (param.name for param in old.model.params if not param.frozen)
    if misfits := [name for name in trained if new.algorithm_of(name) != old.algorithm_of(name)]:
        raise PlanError(
            f"the trainer was given {old.algorithm_of(misfits[0])} for {some(misfits)}, but the "
            f"plan names {new.algorithm_of(misfits[0])}",
            "Make the two agree, or give the trainer no optimizer.",
        )
    binding.restart(controller, edits_of(order.plan, order.watch))
    if "run" in vars(optimizer):  # a wrapper's
        optimizer.run = binding.run


def _check_steps_itself(trainer: Any) -> None:
    name = values_of(trainer.args, ["optim"])["optim"]
    if name.endswith(("layerwise", "lomo")) and not trainer.optimizer_cls_and_kwargs:
        raise PlanError(
            f"optim={name} moves the weights during the backward pass, so it cannot obey a plan",
            "Choose an optimizer that moves them in its `step`.",
        )


def _tell_what_is_lost(trainer: Any, model: nn.Module, stock: Optimizer) -> None:
    """What no argument or method that `attach` has named would make the user expect."""
    if own_builders(trainer) or getattr(trainer.args, "learning_rate_mapping", None):
        return
    groups = [group for group in stock.param_groups if group["params"]]
    held = {id(tensor) for group in groups for tensor in group["params"]}
    left_out = [n for n, p in model.named_parameters() if p.requires_grad and id(p) not in held]
    lost = [f"is {type(stock).__name__}"] * (type(stock) is not torch.optim.AdamW)
    lost += ["has groups with different rates"] * (len({float(g["lr"]) for g in groups}) > 1)
    lost += [f"leaves out {some(left_out)}"] if left_out else []
    if lost:
        warn(
            f"the plan replaces the optimizer of {type(trainer).__name__}, which "
            f"{' and '.join(lost)}. To keep it, pass keep_optimizer=True."
        )
