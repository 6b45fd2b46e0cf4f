"""`lrplan.paddle.optimizer`."""

from __future__ import annotations

import types
from typing import Any

import numpy as np
import paddle

from lrplan._errors import PlanError, quote
from lrplan._plan.plan import PlanSource
from lrplan._run import by_name, updates
from lrplan._run.binding import Binding
from lrplan._run.brief import TotalLike
from lrplan._run.era import Era
from lrplan._run.run import Run, announce
from lrplan._schedules.maths import SCALAR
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
    """The plan's optimizer over a layer, or a mapping of names to parameters or layers.

    There is no scheduler to step. A parameter's own `learning_rate` multiplies its peak.
    """
    if not paddle.in_dynamic_mode():
        raise PlanError("static graphs are not supported", "Call paddle.disable_static().")
    described, tensors = describe(model)
    run = Run(
        plan,
        described,
        total,
        updates_per_epoch=updates_per_epoch,
        samples_per_update=samples_per_update,
        tokens_per_update=tokens_per_update,
    )
    trained = {param.name: tensors[param.name] for param in described.params if not param.frozen}
    return PlannedOptimizer(run, trained, grad_clip)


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
    def __init__(self, run: Run, tensors: dict[str, Any], grad_clip: Any) -> None:
        super().__init__(0.0, list(tensors.values()), grad_clip=grad_clip)
        self.run = run
        self._tensors = tensors
        self._multi_precision = True  # amp.decorate(master_weight=False) turns it off
        self._counts: dict[str, int] = {}
        self._moments: dict[str, updates.Moments] = {}
        self._ratios: dict[str, Any] = {}
        run._binding = self

    def trust_ratios(self) -> dict[str, float]:
        return {name: float(ratio) for name, ratio in self._ratios.items()}

    @paddle.no_grad()  # type: ignore[untyped-decorator]
    def step(self) -> None:
        era, step = self.run._era_at(None)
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
            self._check(name, reached[name], era)
        pairs = [(reached[name], reached[name].grad) for name in names]
        if self._grad_clip is not None and pairs:
            pairs = self._grad_clip(pairs)
        rates, decays, options = era.next_rates(step), era.next_decays(step), era.options(step)
        for name, (_, grad) in zip(names, pairs, strict=True):
            index = era.index_of[name]
            self._counts[name] = count = self._counts.get(name, 0) + 1
            debias = updates.debiasing(era.brief.plan.optimizer, options, count, SCALAR)
            trust = era.groups[index].track.settings.trust
            trusts = [(None, trust)] if trust else []
            turn = updates.Turn(rates[index], decays[index] or None, debias, trusts)
            self._update(name, _widened(grad), turn, options)
        self.run.advance()

    def _update(self, name: str, grad: Any, turn: updates.Turn, options: dict[str, Any]) -> None:
        weight, held = self._tensors[name], self._moments.get(name, {})
        optimizer, wide = self.run.plan.optimizer, _widened(weight)
        if _MASTER in held:  # but where something else has written the weight, that holds
            rounded = _widened(held[_MASTER].astype(weight.dtype))
            wide = paddle.where(rounded == wide, held[_MASTER], wide)
        moments = {
            key: held[key] if key in held else paddle.zeros_like(wide)
            for key in updates.moment_names(optimizer)
        }
        change, moments, ratio = updates.update(
            optimizer, options, turn, wide, grad, moments, _ARRAYS
        )
        wide = wide + change
        paddle.assign(wide.astype(weight.dtype), weight)
        has_master = self._multi_precision and wide.dtype != weight.dtype
        self._moments[name] = {**moments, _MASTER: wide} if has_master else moments
        if ratio is not None:
            self._ratios[name] = ratio

    @staticmethod
    def _check(name: str, weight: Any, era: Era) -> None:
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
        return by_name.flatten(self.run, self._counts, self._moments)

    def set_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take moments and progress from the checkpoint, by name, and rates from the plan."""
        if not isinstance(state_dict, dict) or by_name.RUN_KEY not in state_dict:
            raise PlanError(
                "this is not the state of an lrplan optimizer; Paddle's own are keyed by names "
                "that change from process to process",
                "Load none, and call optimizer.run.advance(n) with the updates that are done.",
            )
        loaded = by_name.unflatten(self.run, state_dict[by_name.RUN_KEY], state_dict)
        moments = {
            name: {
                k: paddle.to_tensor(np.array(a), place=self._tensors[name].place)
                for k, a in own.items()
            }
            for name, own in loaded.moments.items()
        }
        self.run._adopt(loaded.line)
        self._counts, self._moments = loaded.counts, moments
        announce(loaded.news)

    load_state_dict = set_state_dict
