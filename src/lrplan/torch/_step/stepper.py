"""The stepper: all that moves weights. Torch's own steps take no rate for each tensor."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from lrplan._errors import PlanError, quote
from lrplan.torch._muon import update as muon
from lrplan.torch._options import Lamb, Muon, is_third_party, without_hooks
from lrplan.torch._params.groups import ParamGroups
from lrplan.torch._ranks import is_sharded
from lrplan.torch._step import foreach, fused
from lrplan.torch._step.devices import Placement
from lrplan.torch._step.foreach import Batch
from lrplan.torch._step.layout import step_fitted


def works_tensor_by_tensor(weight: Tensor) -> bool:
    """On the CPU that is fastest. An accelerator, or a shard, wants all tensors at once."""
    return weight.is_cpu and not is_sharded(weight)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _step_directly(stock: type, optimizer: Optimizer) -> bool:
    """Take the stock fused step without its overhead for each group, if nothing is unusual."""
    if stock not in (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD):
        return False
    is_sgd = stock is torch.optim.SGD
    calls = [fused.call_for(group, optimizer.state, is_sgd) for group in optimizer.param_groups]
    if not all(calls):
        return False
    (fused.plain_sgd if is_sgd else fused.adam)([call for call in calls if call and call[1]])
    return True


def _would_wait(stock: type, optimizer: Optimizer) -> bool:
    """Whether the stock step takes no rate on the device, and `foreach` has its twin."""
    groups = optimizer.param_groups
    if stock not in (torch.optim.Adam, torch.optim.AdamW, torch.optim.RMSprop):
        return False
    if any(g.get("fused") or g["capturable"] or g["differentiable"] for g in groups):
        return False
    return not all(works_tensor_by_tensor(weight) for g in groups for weight in g["params"])


class Stepper:
    def __init__(self, groups: ParamGroups, stock: Any, prepares_closure: bool) -> None:
        self.stock, self._stock_step = stock, without_hooks(stock.step)
        self.needs_closure = prepares_closure or issubclass(stock, torch.optim.LBFGS)
        self.is_third_party = is_third_party(stock)
        # A subclass that is fused hands its moments to torch's kernels.
        self.has_known_moments = not self.is_third_party or (
            issubclass(stock, torch.optim.Adam | torch.optim.SGD)
            and bool(groups.optimizer.defaults.get("fused"))
        )
        self.runs_its_own_hooks = getattr(self._stock_step, "hooked", False) or not hasattr(
            groups.optimizer, "_optimizer_step_pre_hooks"
        )
        self.ratios: dict[str, float | Tensor] = {}
        self._groups = groups
        self._placement = Placement(groups, stock)
        self._scratch = fused.Scratch()

    def arrange(self) -> None:
        """Take note of new groups."""
        planned = self._groups.planned
        self.rate_in_momentum = any(getattr(g.optimizer, "rate_in_momentum", 0) for g in planned)
        self._is_layerwise = (
            any(g.trust for g in planned) or self.rate_in_momentum or self.stock in (Lamb, Muon)
        )
        self._reorders = any(part.missed for part in self._groups.parts)
        self._placement.arrange()

    def has_hooks(self) -> bool:
        own = vars(self._groups.optimizer)
        hooks = own.get("_optimizer_step_pre_hooks") or own.get("_optimizer_step_post_hooks")
        return bool(hooks or _global_optimizer_pre_hooks or _global_optimizer_post_hooks)

    def update(self, *arguments: Any, **keywords: Any) -> Any:
        """Move the weights that are not frozen. The user's hooks are not run."""
        groups = self._groups
        if not self.is_third_party or not (groups.resting or self._reorders):
            return self.update_all(*arguments, **keywords)
        # Such a class may count in its groups, and may keep in the first what all of them share.
        # So it sees no frozen group, and one that has thawed comes last, as if it had been added.
        resting, live = set(groups.resting), self._groups.optimizer.param_groups
        order = sorted(
            set(range(len(live))) - resting, key=lambda at: (groups.parts[at].missed, at)
        )
        result = None
        try:
            if order:
                groups.show([live[at] for at in order])
                result = self.update_all(*arguments, **keywords)
            elif self.needs_closure and arguments:
                result = arguments[0]()
        finally:
            groups.show_all()
        for at in resting:
            groups.parts[at].missed += 1
        self._reorders = True
        return result

    def update_all(self, *arguments: Any, **keywords: Any) -> Any:
        self._placement.follow()
        step = self._placement.apart(
            functools.partial(self._stock_step, self._groups.optimizer, *arguments, **keywords)
        )
        if self._is_layerwise:
            return self._update_layerwise(step)
        if not self._placement.is_fused:
            return step()
        if not torch.compiler.is_compiling() and _step_directly(self.stock, self._groups.optimizer):
            return None
        return step_fitted(self._groups.optimizer, step)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _update_layerwise(self, stock_step: Callable[[], Any]) -> None:
        is_ours = self.stock in (Lamb, Muon, torch.optim.SGD)
        if is_ours or _would_wait(self.stock, self._groups.optimizer):
            self._own_step()
        else:
            self._around(self._batches(), lambda: step_fitted(self._groups.optimizer, stock_step))

    def _batches(self) -> list[Batch]:
        batches, optimizer = [], self._groups.optimizer
        planned_for = dict(zip(map(id, self._groups.every()), self._groups.planned, strict=True))
        for group in optimizer.param_groups:
            planned = planned_for[id(group)]
            if group.get("maximize"):
                raise PlanError(
                    f"{quote(group['name'])} has maximize, which trust, lars, lamb and "
                    "rate_in_momentum do not support",
                    "Negate the loss instead.",
                )
            batch = Batch(group, planned.trust, [], [], [])
            for name, weight in zip(planned.names, group["params"], strict=True):
                if weight.grad is None:
                    continue
                if weight.grad.is_sparse or weight.is_complex():
                    raise PlanError(
                        f"{quote(name)} is complex or has a sparse gradient, which trust, lars, "
                        "lamb, muon and rate_in_momentum do not support",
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
        elif self.stock is Muon:
            self._take_ratios(batches)
            muon.update(batches, self._groups.layouts, self.ratios)
        elif self.stock is torch.optim.SGD:
            self._each(
                batches, lambda one: fused.sgd(one, inside), lambda some: foreach.sgd(some, inside)
            )
        else:
            plain = foreach.rmsprop if self.stock is torch.optim.RMSprop else foreach.adam
            self.ratios.update(plain(batches))
        for batch in batches:
            pairs = zip(batch.weights, batch.states, strict=True)
            self._groups.optimizer.state.update((weight, state) for weight, state in pairs if state)

    @torch.no_grad()
    def _take_ratios(self, batches: list[Batch]) -> None:
        trusted = [batch for batch in batches if batch.trust]
        self._each(trusted, fused.gradient_ratios, foreach.gradient_ratios)

    def _around(self, batches: list[Batch], step: Callable[[], Any]) -> None:
        """Run any optimizer's own step, with a group for each tensor that has a ratio."""
        self._take_ratios(batches)
        split = [(batch, group) for batch in batches for group in self._split(batch)]
        try:
            self._groups.show([group for _, group in split])
            step()
        finally:
            self._groups.show_all()
        for batch, group in split:  # some optimizers count or estimate things in their groups
            ours = {"params", "lr", *self._groups.lists}
            batch.group.update({key: group[key] for key in group.keys() - ours})

    def _split(self, batch: Batch) -> Iterator[dict[str, Any]]:
        if not batch.trust:
            yield batch.group
            return
        takes_tensors = batch.group.get("fused") or batch.group.get("capturable")
        for name, weight in zip(batch.names, batch.weights, strict=True):
            ratio = self.ratios[name]
            ratio = ratio.float() if takes_tensors and isinstance(ratio, Tensor) else float(ratio)
            names = {key: [name] for key in self._groups.lists & batch.group.keys()}
            yield {**batch.group, **names, "params": [weight], "lr": batch.group["lr"] * ratio}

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
                self.ratios.update(plain(alone))
            if any(suited):
                # Small tensors first, while the interpreter is still in the cache.
                sizes = {at: w.numel() for at, w in enumerate(batch.weights) if suited[at]}
                ours = batch.only(sorted(sizes, key=sizes.__getitem__))
                ratios = list(kernel(ours))
                if batch.trust:
                    self.ratios.update(zip(ours.names, ratios, strict=True))
        self.ratios.update(plain(together))
