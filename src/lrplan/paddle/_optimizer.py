"""`lrplan.paddle.optimizer`."""

from __future__ import annotations

import types
from typing import Any

import numpy as np
import paddle

from lrplan._checkpoints import by_name
from lrplan._errors import PlanError
from lrplan._plan.optimizers import Optimizer
from lrplan._plan.plan import PlanSource
from lrplan._run import (
    Binding,
    Controller,
    Era,
    Request,
    Sums,
    TotalLike,
    Units,
    announce,
    controller_of,
    interval_of,
    run_for,
)
from lrplan._schedules.maths import SCALAR
from lrplan._updates import figures, interrupts, rules
from lrplan.paddle._axes import muon_axes
from lrplan.paddle._names import describe
from lrplan.paddle._statistics import check_statistics, hold_statistics
from lrplan.paddle._weights import Weights, gradient_of

_MASTER = "master"  # among a half-precision weight's moments, the weight in float32


def optimizer(
    model: Any,
    plan: PlanSource,
    total: TotalLike = None,
    *,
    updates_per_epoch: float | None = None,
    samples_per_update: float | None = None,
    tokens_per_update: float | None = None,
    grad_clip: Any = None,
    monitor: int | None = None,
) -> PlannedOptimizer:
    """The plan's optimizer, with a `.run`, and no scheduler to step.

    A parameter's own `learning_rate` multiplies its peak.

    Args:
        model: A layer, or a mapping of names to parameters or layers.
        plan: A `Plan`, a mapping or a file's path.
        total: The whole run: a number of updates, or a length like "3 epochs".
        updates_per_epoch: For lengths in epochs.
        samples_per_update: For lengths in samples, over all ranks and accumulation.
        tokens_per_update: For lengths in tokens, likewise.
        grad_clip: One of Paddle's clips, such as `paddle.nn.ClipGradByGlobalNorm`.
        monitor: Measure every so many updates, from update 0, for `run.stats()`.

    Raises:
        PlanError: If the plan has a mistake, the graph is static, or a parameter has a regularizer.
    """
    _require_dynamic_mode()
    described, tensors = describe(model)
    units = Units.of(updates_per_epoch, samples_per_update, tokens_per_update)
    controller = Controller.start(Request.of(plan, total, units), described)
    return PlannedOptimizer(controller, Weights(model, tensors), grad_clip, interval_of(monitor))


def _require_dynamic_mode() -> None:
    if not paddle.in_dynamic_mode():
        raise PlanError(
            "static graphs are not supported",
            "Call paddle.disable_static(), and keep the optimizer's step out of to_static.",
        )


def _tensor(value: Any, like: Any) -> Any:
    return value if isinstance(value, paddle.Tensor) else paddle.full_like(like, value)


def _where(condition: Any, yes: Any, no: Any) -> Any:
    return paddle.where(condition, yes, _tensor(no, yes))


_ARRAYS = types.SimpleNamespace(
    sqrt=paddle.sqrt,
    where=_where,
    transpose=paddle.transpose,
    minimum=lambda a, b: paddle.minimum(a, _tensor(b, a)),
    maximum=lambda a, b: paddle.maximum(a, _tensor(b, a)),
    norm=lambda x: paddle.sqrt(paddle.sum(x * x)),
)


def _widened(tensor: Any) -> Any:
    return tensor if tensor.dtype == paddle.float64 else tensor.astype("float32")


def _stored(array: Any) -> Any:
    """`paddle.Model.load` unpickles a file itself, which leaves each tensor as (name, array)."""
    return np.array(array[1] if isinstance(array, tuple) else array)


class PlannedOptimizer(paddle.optimizer.Optimizer, Binding):  # type: ignore[misc]
    _applied: Era | None = None
    _interval = 0  # of monitoring

    def __init__(
        self, controller: Controller, weights: Weights, grad_clip: Any, interval: int
    ) -> None:
        # With those that the user froze: once unfrozen, they must be unscaled and cleared too.
        super().__init__(0.0, list(weights.tensors.values()), grad_clip=grad_clip)
        self.run = run_for(controller)
        self._weights, self._interval = weights, interval
        self._multi_precision = True  # amp.decorate(master_weight=False) turns it off
        self._counts: dict[str, int] = {}
        self._moments: dict[str, rules.Moments] = {}
        self._ratios: dict[str, Any] = {}
        controller.binding = self
        self.check(controller.era)
        self.apply()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_applied": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        controller_of(self.run).binding = self
        self.apply()

    def check(self, era: Era) -> None:
        check_statistics(self._weights.model, era)
        muon_axes(self._weights, era)

    def apply(self) -> None:
        controller = controller_of(self.run)
        if controller.era is not self._applied:
            hold_statistics(self._weights.model, self._weights.tensors, controller)
            self._axes = muon_axes(self._weights, controller.era)
            self._applied = controller.era

    def trust_ratios(self) -> dict[str, float]:
        return {name: float(ratio) for name, ratio in self._ratios.items()}

    def step(self) -> None:
        self._step(None)

    def minimize(
        self,
        loss: Any,
        startup_program: Any = None,
        parameters: Any = None,
        no_grad_set: Any = None,
    ) -> tuple[None, None]:
        """As in Paddle's dynamic mode, this follows `loss.backward()`."""
        self._step(set(map(id, parameters)) if parameters else None)
        return None, None

    @paddle.no_grad()  # type: ignore[untyped-decorator]
    def _step(self, only: set[int] | None) -> None:
        _require_dynamic_mode()
        # GradScaler steps an optimizer even after an overflow, and leaves the skipping to it.
        overflowed = bool(self._get_auxiliary_var("found_inf"))
        self._set_auxiliary_var("found_inf", overflowed)
        controller = controller_of(self.run)
        reached = self._weights.reached(controller)
        if overflowed or not reached:
            return
        era, step = controller.era, controller.step
        # Frozen tensors keep their gradients: to_static and DataParallel read `stop_gradient`
        # once, and would never see a thaw.
        names = [
            name
            for name, tensor in reached.items()
            if not era.group_of(name).frozen(step) and (only is None or id(tensor) in only)
        ]
        for name in names:
            self._weights.check(name, controller)
        pairs = [(reached[name], gradient_of(reached[name])) for name in names]
        if self._grad_clip is not None and pairs:
            pairs = self._grad_clip(pairs)
        rates, decays = era.next_rates(step), era.next_decays(step)
        scheduled = era.scheduled_options(step)
        is_measured, sums = self._interval and step % self._interval == 0, {}
        with interrupts.held_back():
            for name, (_, grad) in zip(names, pairs, strict=True):
                index, count = era.index_of[name], self._counts.get(name, 0) + 1
                group, decay = era.groups[index], decays[index] or None
                options = group.optimizer.__dict__ | scheduled[group.optimizer_number]
                debias = rules.debiasing(group.optimizer, options, count, SCALAR)
                trusts = [(None, group.trust)] if group.trust else []
                layout = self._axes.get(name, (None, 1))
                args = rules.UpdateArgs(rates[index], decay, debias, trusts, *layout)
                before = self._weights.tensors[name].clone() if is_measured else None
                self._update(name, _widened(grad), group.optimizer, options, args)
                self._counts[name] = count
                controller.set_step(step + 1)  # it counts once a weight has moved, come what may
                if is_measured:
                    sums[name] = self._sums(name, before, grad)
            controller.set_step(step + 1)
        if is_measured:
            for name, weight in self._weights.tensors.items():
                if name not in sums and not weight.stop_gradient:
                    sums[name] = self._sums(name, weight, paddle.zeros_like(weight))
            controller.record(step, sums)
        controller.warn_if_past_total()

    def _update(
        self, name: str, grad: Any, optimizer: Optimizer, options: Any, args: rules.UpdateArgs
    ) -> None:
        weight, held = self._weights.tensors[name], self._moments.get(name, {})
        wide = _widened(weight)
        if _MASTER in held:  # but where something else has written the weight, that holds
            rounded = _widened(held[_MASTER].astype(weight.dtype))
            wide = paddle.where(rounded == wide, held[_MASTER], wide)
        moments = {
            key: held[key] if key in held else paddle.zeros_like(wide)
            for key in rules.moment_names(optimizer)
        }
        change, moments, ratio = rules.update(
            optimizer, options, args, wide, grad, moments, _ARRAYS
        )
        wide = wide + change
        paddle.assign(wide.astype(weight.dtype), weight)
        has_master = self._multi_precision and wide.dtype != weight.dtype
        self._moments[name] = {**moments, _MASTER: wide} if has_master else moments
        if ratio is not None:
            self._ratios[name] = ratio

    def _sums(self, name: str, before: Any, grad: Any) -> Sums:
        def total(values: Any) -> float:
            return float(values.sum())

        weight = self._weights.tensors[name]
        found = figures.sums(_widened(before), _widened(grad), _widened(weight), total)
        # A master copy keeps what rounding takes from the weight.
        return Sums._make([*found, weight.element_size() == 2 and not self._multi_precision])

    def get_lr(self) -> float:
        """The highest rate of the next update."""
        return max(self.run.rates().values())

    def set_lr(self, value: Any) -> None:
        raise PlanError(
            "the plan decides this optimizer's rates",
            "Use optimizer.run.set_lr(value), run.scale(factor) or run.change(plan).",
        )

    set_lr_scheduler = set_lr

    @property
    def _learning_rate(self) -> float:
        return self.get_lr()

    @_learning_rate.setter
    def _learning_rate(self, value: Any) -> None:
        """`paddle.callbacks.ReduceLROnPlateau` cuts the rate by writing this."""
        if not hasattr(self, "run"):  # the base class is being built
            return
        if not isinstance(value, float) or not 0 < value <= self.get_lr():
            self.set_lr(value)
        self.run.scale(value / self.get_lr())

    def apply_gradients(self, *arguments: Any, **keywords: Any) -> None:
        raise PlanError(
            "this optimizer updates the model that it was bound to, from the gradients it holds",
            "Call step() or minimize(loss). For more parameters, bind the plan again.",
        )

    _apply_optimize = _add_param_group = apply_gradients

    def state_dict(self) -> dict[str, Any]:
        return by_name.flatten(controller_of(self.run).timeline(), self._counts, self._moments)

    def set_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take moments and progress from the checkpoint, by name, and rates from the plan."""
        if not isinstance(state_dict, dict) or by_name.RUN_KEY not in state_dict:
            raise PlanError(
                "this is not the state of an lrplan optimizer; Paddle's own are keyed by names "
                "that change from process to process",
                "Load none, and call optimizer.run.advance(n) with the updates that are done.",
            )
        saved = by_name.unflatten(state_dict[by_name.RUN_KEY], state_dict, _stored)
        controller = controller_of(self.run)
        change = controller.resumed(saved.timeline)
        _, counts, moments = by_name.for_model(change, saved)
        for name, own in moments.items():
            weight = self._weights.tensors[name]
            dtype = "float64" if weight.dtype == paddle.float64 else "float32"
            for key, array in own.items():
                own[key] = paddle.to_tensor(array.astype(dtype), place=weight.place)
        controller.commit(change)
        self._counts, self._moments, self._ratios = counts, moments, {}
        announce(change.warning)

    load_state_dict = set_state_dict
