"""Applying an update that torch's own optimizers cannot: one with a rate for each tensor."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_pre_hooks

from lrplan._errors import PlanError, quote
from lrplan._run.trust import TrustRatio
from lrplan.torch import _kernels, _trust
from lrplan.torch._ranks import is_sharded
from lrplan.torch._trust import Batch


def works_tensor_by_tensor(weight: Tensor) -> bool:
    """On the CPU that is fastest. An accelerator, or a shard, wants all tensors at once."""
    return weight.is_cpu and not is_sharded(weight)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def adam_directly(stock: type, optimizer: Optimizer) -> bool:
    """Take the stock fused Adam step without its overhead for each group, if nothing is unusual."""
    if stock not in (torch.optim.Adam, torch.optim.AdamW):
        return False
    if optimizer._optimizer_step_pre_hooks or _global_optimizer_pre_hooks:
        return False  # they may replace the gradients that are gathered here
    calls = [_kernels.adam_call(group, optimizer.state) for group in optimizer.param_groups]
    if not all(calls) or not any(call and call[1] for call in calls):
        return False
    Optimizer.profile_hook_step(lambda _: _kernels.adam(calls))(optimizer)
    return True


def needs_own_rmsprop(stock: type, optimizer: Optimizer) -> bool:
    """The stock step takes no rate on the device, so it would wait for each ratio."""
    groups = optimizer.param_groups
    if stock is not torch.optim.RMSprop or any(g["centered"] or g["capturable"] for g in groups):
        return False
    return not all(works_tensor_by_tensor(weight) for g in groups for weight in g["params"])


class LayerwiseUpdate:
    def __init__(self) -> None:
        self.ratios: dict[str, float | Tensor] = {}
        self._scratch = _kernels.Scratch()

    def batches(
        self, optimizer: Optimizer, names: list[list[str]], trusts: list[TrustRatio | None]
    ) -> list[Batch]:
        batches = []
        for group, group_names, trust in zip(optimizer.param_groups, names, trusts, strict=True):
            batch = Batch(group, trust, [], [], [])
            for name, weight in zip(group_names, group["params"], strict=True):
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
    def sgd(self, optimizer: Optimizer, batches: list[Batch], rate_in_momentum: bool) -> None:
        fused = functools.partial(_kernels.sgd, rate_in_momentum=rate_in_momentum)
        self._each(batches, fused, lambda some: _trust.sgd(some, rate_in_momentum))
        _keep_new_states(optimizer, batches)

    @torch.no_grad()
    def lamb(self, optimizer: Optimizer, batches: list[Batch]) -> None:
        self._each(batches, lambda batch: _kernels.lamb(batch, self._scratch), _trust.lamb)
        _keep_new_states(optimizer, batches)

    @torch.no_grad()
    def rmsprop(self, optimizer: Optimizer, batches: list[Batch]) -> None:
        self._record(batches, _trust.rmsprop(batches))
        _keep_new_states(optimizer, batches)

    def around(self, optimizer: Optimizer, batches: list[Batch], step: Callable[[], Any]) -> None:
        """Run any optimizer's own step, with a group for each tensor that has a ratio."""
        with torch.no_grad():
            trusted = [batch for batch in batches if batch.trust]
            self._each(trusted, _kernels.gradient_ratios, _trust.gradient_ratios)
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
        fused: Callable[[Batch], Iterator[float]],
        plain: Callable[[Sequence[Batch]], _trust.Ratios],
    ) -> None:
        together = []
        for batch in batches:
            if not all(map(works_tensor_by_tensor, batch.weights)):
                together.append(batch)
                continue
            suited = list(map(_kernels.suits, batch.weights, batch.states))
            for index in (index for index, suits in enumerate(suited) if not suits):
                alone = [batch.only([index])]  # to keep the temporary copies small
                self._record(alone, plain(alone))
            if any(suited):
                # Small tensors first, while the interpreter is still in the cache.
                sizes = {at: w.numel() for at, w in enumerate(batch.weights) if suited[at]}
                ours = batch.only(sorted(sizes, key=sizes.__getitem__))
                ratios = list(fused(ours))
                if batch.trust:
                    self.ratios.update(zip(ours.names, ratios, strict=True))
        self._record(together, plain(together))

    def _record(self, batches: list[Batch], all_ratios: _trust.Ratios) -> None:
        for batch, ratios in zip(batches, all_ratios, strict=True):
            if ratios is not None:
                self.ratios.update(zip(batch.names, ratios, strict=True))


def _keep_new_states(optimizer: Optimizer, batches: list[Batch]) -> None:
    for batch in batches:
        for weight, state in zip(batch.weights, batch.states, strict=True):
            if state:
                optimizer.state[weight] = state
