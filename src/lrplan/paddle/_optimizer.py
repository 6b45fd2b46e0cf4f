"""`lrplan.paddle.optimizer`."""

from __future__ import annotations

import types
from typing import Any

import numpy as np
import paddle

from lrplan._checkpoints import by_name
from lrplan._errors import PlanError, quote
from lrplan._plan.optimizers import Optimizer
from lrplan._plan.plan import PlanSource
from lrplan._run import (
    Binding,
    Controller,
    Era,
    Request,
    TotalLike,
    Units,
    announce,
    controller_of,
    run_for,
)
from lrplan._schedules.maths import SCALAR
from lrplan._updates import rules
from lrplan.paddle._names import describe, own_multiplier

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

    Raises:
        PlanError: If the plan has a mistake, the graph is static, or a parameter has a regularizer.
    """
    if not paddle.in_dynamic_mode():
        raise PlanError("static graphs are not supported", "Call paddle.disable_static().")
    described, tensors = describe(model)
    units = Units.of(updates_per_epoch, samples_per_update, tokens_per_update)
    controller = Controller.start(Request.of(plan, total, units), described)
    trained = {param.name: tensors[param.name] for param in described.params if not param.frozen}
    return PlannedOptimizer(controller, trained, grad_clip)


def _tensor(value: Any, like: Any) -> Any:
    return value if isinstance(value, paddle.Tensor) else paddle.full_like(like, value)


def _where(condition: Any, yes: Any, no: Any) -> Any:
    return paddle.where(condition, yes, _tensor(no, yes))


_ARRAYS = types.SimpleNamespace(
    sqrt=paddle.sqrt,
    where=_where,
    minimum=lambda a, b: paddle.minimum(a, _tensor(b, a)),
    maximum=lambda a, b: paddle.maximum(a, _tensor(b, a)),
    norm=lambda x: paddle.sqrt(paddle.sum(x * x)),
)


def _widened(tensor: Any) -> Any:
    return tensor if tensor.dtype == paddle.float64 else tensor.astype("float32")


class PlannedOptimizer(paddle.optimizer.Optimizer, Binding):  # type: ignore[misc]
    def __init__(self, controller: Controller, tensors: dict[str, Any], grad_clip: Any) -> None:
        super().__init__(0.0, list(tensors.values()), grad_clip=grad_clip)
        self.run = run_for(controller)
        self._tensors = tensors
        self._multi_precision = True  # amp.decorate(master_weight=False) turns it off
        self._counts: dict[str, int] = {}
        self._moments: dict[str, rules.Moments] = {}
        self._ratios: dict[str, Any] = {}
        controller.binding = self

    def trust_ratios(self) -> dict[str, float]:
        return {name: float(ratio) for name, ratio in self._ratios.items()}

    @paddle.no_grad()  # type: ignore[untyped-decorator]
    def step(self) -> None:
        era, step = controller_of(self.run).era, self.run.step
        reached = {name: t for name, t in self._tensors.items() if t.grad is not None}
        # GradScaler steps an optimizer even after an overflow, and leaves the skipping to it.
        overflowed = bool(self._get_auxiliary_var("found_inf"))
        self._set_auxiliary_var("found_inf", overflowed)
        if overflowed or not reached:
            return
        # Frozen tensors keep their gradients: to_static and DataParallel read `stop_gradient`
        # once, and would never see a thaw.
        names = [name for name in reached if not era.group_of(name).frozen(step)]
        for name in names:
            self._check_weight(name, reached[name], era)
        pairs = [(reached[name], reached[name].grad) for name in names]
        if self._grad_clip is not None and pairs:
            pairs = self._grad_clip(pairs)
        rates, decays, scheduled = (
            era.next_rates(step),
            era.next_decays(step),
            era.scheduled_options(step),
        )
        for name, (_, grad) in zip(names, pairs, strict=True):
            index = era.index_of[name]
            self._counts[name] = count = self._counts.get(name, 0) + 1
            optimizer, trust = era.groups[index].optimizer, era.groups[index].trust
            options = optimizer.__dict__ | scheduled
            debias = rules.debiasing(optimizer, options, count, SCALAR)
            trusts = [(None, trust)] if trust else []
            args = rules.UpdateArgs(rates[index], decays[index] or None, debias, trusts)
            self._update(name, _widened(grad), optimizer, options, args)
        self.run.advance()

    def _update(
        self, name: str, grad: Any, optimizer: Optimizer, options: Any, args: rules.UpdateArgs
    ) -> None:
        weight, held = self._tensors[name], self._moments.get(name, {})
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

    @staticmethod
    def _check_weight(name: str, weight: Any, era: Era) -> None:
        if weight.grad.is_selected_rows():
            raise PlanError(
                f"{quote(name)} has a sparse gradient", "Build the layer with sparse=False."
            )
        own = own_multiplier(weight)
        if own != era.model.multipliers.get(name, 1.0):
            raise PlanError(
                f"the learning_rate of {quote(name)} was set to {own} behind the plan's back",
                "Use optimizer.run.scale(factor, match=...).",
            )

    def minimize(self, loss: Any, *arguments: Any, **keywords: Any) -> tuple[None, None]:
        """As in Paddle's dynamic mode, this follows `loss.backward()`."""
        self.step()
        return None, None

    def get_lr(self) -> float:
        """The highest rate of the next update."""
        return max(self.run.rates().values())

    def set_lr(self, value: Any) -> None:
        raise PlanError(
            "the plan decides this optimizer's rates",
            "Use optimizer.run.set_lr(value), run.scale(factor) or run.change(plan).",
        )

    set_lr_scheduler = set_lr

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
        past, counts, found = by_name.unflatten(state_dict[by_name.RUN_KEY], state_dict)
        controller = controller_of(self.run)
        change = controller.resumed(past)
        counts, moments = by_name.for_model(controller.era.model, counts, found)
        for name, own in moments.items():
            place = self._tensors[name].place
            own.update({key: paddle.to_tensor(np.array(a), place=place) for key, a in own.items()})
        controller.commit(change)
        self._counts, self._moments = counts, moments
        announce(change.warning)

    load_state_dict = set_state_dict
