"""The stepper: all that moves weights. Torch's own steps take no rate for each tensor."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_pre_hooks

from lrplan._errors import PlanError, quote
from lrplan.torch._options import Lamb
from lrplan.torch._params.groups import ParamGroups
from lrplan.torch._ranks import is_sharded
from lrplan.torch._step import foreach, fused
from lrplan.torch._step.foreach import Batch
from lrplan.torch._step.layout import step_fitted


def works_tensor_by_tensor(weight: Tensor) -> bool:
    """On the CPU that is fastest. An accelerator, or a shard, wants all tensors at once."""
    return weight.is_cpu and not is_sharded(weight)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _adam_directly(stock: type, optimizer: Optimizer) -> bool:
    """Take the stock fused Adam step without its overhead for each group, if nothing is unusual."""
    if stock not in (torch.optim.Adam, torch.optim.AdamW):
        return False
    if optimizer._optimizer_step_pre_hooks or _global_optimizer_pre_hooks:
        return False  # they may replace the gradients that are gathered here
    calls = [fused.adam_call(group, optimizer.state) for group in optimizer.param_groups]
    if not all(calls) or not any(call and call[1] for call in calls):
        return False
    Optimizer.profile_hook_step(lambda _: fused.adam(calls))(optimizer)
    return True


def _needs_own_rmsprop(stock: type, optimizer: Optimizer) -> bool:
    """The stock step takes no rate on the device, so it would wait for each ratio."""
    groups = optimizer.param_groups
    if stock is not torch.optim.RMSprop or any(g["centered"] or g["capturable"] for g in groups):
        return False
    return not all(works_tensor_by_tensor(weight) for g in groups for weight in g["params"])


class Stepper:
    def __init__(self, groups: ParamGroups, stock: Any) -> None:
        self.stock = stock
        self.needs_closure = issubclass(stock, torch.optim.LBFGS)
        # Neither torch's class nor ours, so that nothing is known of its ways.
        self.is_third_party = stock.__module__.split(".")[0] not in ("torch", "lrplan")
        self.ratios: dict[str, float | Tensor] = {}
        self._groups, self._optimizer = groups, groups.optimizer
        self._scratch = fused.Scratch()

    def arrange(self) -> None:
        """Take note of new groups."""
        planned = self._groups.planned
        self.rate_in_momentum = any(getattr(g.optimizer, "rate_in_momentum", 0) for g in planned)
        self._is_layerwise = (
            any(g.trust for g in planned) or self.rate_in_momentum or self.stock is Lamb
        )
        self._is_fused = any(group.get("fused") for group in self._optimizer.param_groups)

    def update(self, *arguments: Any, **keywords: Any) -> Any:
        """Move the weights, and run the user's step hooks once around that."""
        step = functools.partial(self.stock.step, self._optimizer, *arguments, **keywords)
        if self._is_layerwise:
            return self._update_layerwise(step)
        if not self._is_fused:
            return step()
        if not torch.compiler.is_compiling() and _adam_directly(self.stock, self._optimizer):
            return None
        return step_fitted(self._optimizer, step)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _update_layerwise(self, stock_step: Callable[[], Any]) -> None:
        if self.stock in (Lamb, torch.optim.SGD) or _needs_own_rmsprop(self.stock, self._optimizer):
            Optimizer.profile_hook_step(lambda _: self._own_step())(self._optimizer)
        else:
            self._around(self._batches(), lambda: step_fitted(self._optimizer, stock_step))

    def _batches(self) -> list[Batch]:
        batches, optimizer = [], self._optimizer
        for group, planned in zip(optimizer.param_groups, self._groups.planned, strict=True):
            batch = Batch(group, planned.trust, [], [], [])
            for name, weight in zip(planned.names, group["params"], strict=True):
                if weight.grad is None:
                    continue
                if weight.grad.is_sparse or weight.is_complex():
                    raise PlanError(
                        f"{quote(name)} is complex or has a sparse gradient, which trust, lars, "
                        "lamb and rate_in_momentum do not support",
                        "Build the layer with sparse=False, or give it an optimizer of its own.",
                    )
                batch.names.append(name)
                batch.weights.append(weight)
                batch.states.append(optimizer.state.get(weight, {}))
            if batch.names:
                batches.append(batch)
        return batches

    @torch.no_grad()
    def _own_step(self) -> None:
        batches, inside = self._batches(), self.rate_in_momentum
        if self.stock is Lamb:
            self._each(batches, lambda batch: fused.lamb(batch, self._scratch), foreach.lamb)
        elif self.stock is torch.optim.SGD:
            self._each(
                batches, lambda one: fused.sgd(one, inside), lambda some: foreach.sgd(some, inside)
            )
        else:
            self._record(batches, foreach.rmsprop(batches))
        for batch in batches:
            pairs = zip(batch.weights, batch.states, strict=True)
            self._optimizer.state.update((weight, state) for weight, state in pairs if state)

    def _around(self, batches: list[Batch], step: Callable[[], Any]) -> None:
        """Run any optimizer's own step, with a group for each tensor that has a ratio."""
        optimizer = self._optimizer
        with torch.no_grad():
            trusted = [batch for batch in batches if batch.trust]
            self._each(trusted, fused.gradient_ratios, foreach.gradient_ratios)
        split = [(batch, group) for batch in batches for group in self._split(batch)]
        groups = optimizer.param_groups
        optimizer.param_groups = [group for _, group in split]
        try:
            step()
        finally:
            optimizer.param_groups = groups
        for batch, group in split:  # some optimizers count or estimate things in their groups
            batch.group.update({k: v for k, v in group.items() if k not in ("params", "lr")})

    def _split(self, batch: Batch) -> Iterator[dict[str, Any]]:
        if not batch.trust:
            yield batch.group
            return
        takes_tensors = batch.group.get("fused") or batch.group.get("capturable")
        for name, weight in zip(batch.names, batch.weights, strict=True):
            ratio = self.ratios[name]
            ratio = ratio.float() if takes_tensors and isinstance(ratio, Tensor) else float(ratio)
            yield {**batch.group, "params": [weight], "lr": batch.group["lr"] * ratio}

    def _each(
        self,
        batches: list[Batch],
        kernel: Callable[[Batch], Iterator[float]],
        plain: Callable[[Sequence[Batch]], foreach.Ratios],
    ) -> None:
        together = []
        for batch in batches:
            if not all(map(works_tensor_by_tensor, batch.weights)):
                together.append(batch)
                continue
            suited = list(map(fused.suits, batch.weights, batch.states))
            for index in (index for index, suits in enumerate(suited) if not suits):
                alone = [batch.only([index])]  # to keep the temporary copies small
                self._record(alone, plain(alone))
            if any(suited):
                # Small tensors first, while the interpreter is still in the cache.
                sizes = {at: w.numel() for at, w in enumerate(batch.weights) if suited[at]}
                ours = batch.only(sorted(sizes, key=sizes.__getitem__))
                ratios = list(kernel(ours))
                if batch.trust:
                    self.ratios.update(zip(ours.names, ratios, strict=True))
        self._record(together, plain(together))

    def _record(self, batches: list[Batch], all_ratios: foreach.Ratios) -> None:
        for batch, ratios in zip(batches, all_ratios, strict=True):
            if ratios is not None:
                self.ratios.update(zip(batch.names, ratios, strict=True))
