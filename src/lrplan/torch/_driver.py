"""The driver: it makes one torch optimizer obey one run, update by update."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lrplan._errors import PlanError, quote, warn
from lrplan._plan.files import PlanFile
from lrplan._run.binding import Binding
from lrplan._run.era import Era
from lrplan._run.run import Run, announce
from lrplan._run.watch import Watcher, report_ignored
from lrplan.torch import _dummy, _freezing
from lrplan.torch._algorithms import Lamb
from lrplan.torch._groups import Groups
from lrplan.torch._layout import step_fitted
from lrplan.torch._names import Entry, Modules
from lrplan.torch._ranks import AgreedEdits, local, mean_over_ranks
from lrplan.torch._refusals import (
    check_not_under_deepspeed,
    check_plan_suits,
    check_tensors_are_in_use,
)
from lrplan.torch._updates import LayerwiseUpdate, adam_directly, needs_own_rmsprop


class Driver(Binding):
    def __init__(self, run: Run, groups: Groups, modules: Modules) -> None:
        self.run = run
        self.groups = groups
        self.optimizer = groups.optimizer
        self.stock: Any = type(groups.optimizer)
        self.modules = modules
        self.layerwise = LayerwiseUpdate()
        self.joining: dict[str, Tensor] = {}
        self.edits: AgreedEdits | None = None
        self.plan_defaults: Mapping[str, Any] = {}
        # Set by a trainer that can tell the names of a stock checkpoint's parameters.
        self.with_names: Callable[[Any], Any] | None = None
        self.loads = 0
        self.first_values = {
            k: repr(v) for k, v in self.optimizer.param_groups[0].items() if k != "params"
        }
        self.primed = False  # by a distributed checkpoint's dummy step, since the last real one
        self._inspected = self._told_of_unfreezing = self._reached_frozen = False
        self._arranged: Era | None = None
        self._overruled: PlanError | None = None
        self._frozen: list[int] = []
        self._refreeze_at = 0.0
        self._written_for = 0
        self.approve(run._timeline.era)  # before anything has changed the optimizer

    def start(self) -> None:
        self.run._binding = self
        self.rewrite()

    def watch(self) -> None:
        file = self.run.plan._file
        assert file
        self.edits = AgreedEdits(Watcher(file))

    def _entries(self, held: Mapping[str, Entry]) -> dict[str, Entry]:
        """The tensors in the groups, each with its layers if the model still holds it."""
        return {
            name: held[name]
            if name in held and held[name].tensor is tensor
            else Entry(tensor, [name])
            for name, tensor in self.groups.named_tensors()
        }

    def approve(self, era: Era) -> None:
        check_plan_suits(self.stock, self.optimizer.param_groups[0], era)
        self._check_thaws(era, self.modules.entries())

    def _check_thaws(self, era: Era, held: Mapping[str, Entry]) -> None:
        entries = self._entries(held)
        thawing = (g.names for g in era.groups if g.track.settings.thaw is not None)
        _freezing.check_thaws_are_averaged(entries[n] for ns in thawing for n in ns if n in entries)

    @property
    def needs_closure(self) -> bool:
        return issubclass(self.stock, torch.optim.LBFGS)

    @property
    def is_foreign(self) -> bool:
        """Whether the class is neither torch's nor ours, so that nothing is known of its ways."""
        return self.stock.__module__.split(".")[0] not in ("torch", "lrplan")

    def rewrite(self) -> None:
        self._arranged = None
        self._write()

    def push(self) -> None:
        try:
            self.groups.check_untouched()
        except PlanError as overruled:
            self._overruled = overruled  # the run has changed already, so the next step tells
        self._write()

    def _write(self) -> None:
        era, step = self.run._timeline.era, self.run._timeline.step
        anew = era is not self._arranged or step < self._written_for
        if anew:
            self.groups.arrange(era, self.joining)
            self._trusts = [era.groups[index].track.settings.trust for index in self.groups.indices]
            self._is_layerwise = any(self._trusts) or self.rate_in_momentum or self.stock is Lamb
            self._is_fused = any(group.get("fused") for group in self.optimizer.param_groups)
            self._arranged = era
        if anew or step >= self._refreeze_at:
            self._refreeze(era, step)
            self.groups.write_decays(era, step)
        elif era.decay_is_scheduled:
            self.groups.write_decays(era, step)
        self.groups.write_rates(era, step, anew)
        self._written_for = step

    @property
    def rate_in_momentum(self) -> bool:
        return getattr(self.run.plan.optimizer, "rate_in_momentum", False)

    def _refreeze(self, era: Era, step: int) -> None:
        planned = [era.groups[index] for index in self.groups.indices]
        self._frozen = [index for index, group in enumerate(planned) if group.frozen(step)]
        self._refreeze_at = era.next_thaw(step)
        self._inspected = False
        # With nothing left to train, backward() itself would raise.
        may_skip = 0 < len(self._frozen) < len(planned) and not _freezing.needs_input_gradients(
            part for _, part in self.modules.parts() if isinstance(part, torch.nn.Module)
        )
        held = self.modules.entries()
        entries = self._entries(held)
        for group in planned:
            for_good = group.track.settings.thaw is None
            for entry in map(entries.__getitem__, group.names):
                if not group.frozen(step):
                    _freezing.thaw(entry)
                    # Where the group holds a master copy, the model's own tensor is frozen too.
                    _freezing.thaw(held.get(entry.names[0], entry))
                    continue
                # A distributed checkpoint loads no state for what requires no gradient.
                skip = may_skip and (for_good or not self.primed)
                _freezing.freeze(entry, skip and _freezing.may_skip_backward(entry, for_good))

    def agree(self, metric: float) -> float:
        return mean_over_ranks(metric, self.optimizer.param_groups[0]["params"][0].device)

    def trust_ratios(self) -> dict[str, float]:
        era = self.run._timeline.era
        ratios = self.layerwise.ratios
        return {n: float(r) for n, r in ratios.items() if era.group_of(n).track.settings.trust}

    def before_update(self) -> bool:
        """Whether there is an update to apply."""
        optimizer = self.optimizer
        if not optimizer.state and self._is_dummy_step():
            self._take_dummy_step()
            return False
        if self.primed:
            self.forget_dummy_state()
        overruled, self._overruled = self._overruled, None
        if overruled:
            raise overruled
        self.groups.check_untouched()
        if self.needs_closure:
            return True
        self.drop_frozen_gradients()
        has_gradients = any(w.grad is not None for g in optimizer.param_groups for w in g["params"])
        if not self._inspected or not has_gradients:
            self._inspect()
        if self.groups.left_out:
            self._notice_unfreezing()
        # While all is frozen no update has gradients, and the count must still reach the thaw.
        return has_gradients or len(self._frozen) == len(optimizer.param_groups) or self._waits()

    def _waits(self) -> bool:
        """Whether the loss reached nothing but tensors that are waiting to thaw."""
        return self._reached_frozen and self._refreeze_at < math.inf

    def drop_frozen_gradients(self) -> None:
        self._reached_frozen = replaced = False
        for index in self._frozen:
            for weight in self.optimizer.param_groups[index]["params"]:
                if weight.grad is not None:
                    self._reached_frozen = True
                    replaced = replaced or not _freezing.is_held(weight)
                    weight.grad = None
        if replaced:
            self._refreeze(self.run._timeline.era, self.run._timeline.step)

    def update(self, *arguments: Any, **keywords: Any) -> Any:
        """Move the weights, and run the user's step hooks once around that."""
        step = functools.partial(self.stock.step, self.optimizer, *arguments, **keywords)
        if self._is_layerwise:
            return self._update_layerwise(step)
        if not self._is_fused:
            return step()
        if not torch.compiler.is_compiling() and adam_directly(self.stock, self.optimizer):
            return None
        return step_fitted(self.optimizer, step)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _update_layerwise(self, stock_step: Callable[[], Any]) -> None:
        def batches() -> Any:
            return self.layerwise.batches(self.optimizer, self.groups.names, self._trusts)

        def own_step(optimizer: Optimizer) -> None:
            if self.stock is Lamb:
                self.layerwise.lamb(optimizer, batches())
            elif self.stock is torch.optim.SGD:
                self.layerwise.sgd(optimizer, batches(), self.rate_in_momentum)
            else:
                self.layerwise.rmsprop(optimizer, batches())

        if self.stock in (Lamb, torch.optim.SGD) or needs_own_rmsprop(self.stock, self.optimizer):
            Optimizer.profile_hook_step(own_step)(self.optimizer)
        else:
            self.layerwise.around(
                self.optimizer, batches(), lambda: step_fitted(self.optimizer, stock_step)
            )

    def after_update(self) -> None:
        self.run._timeline.step += 1
        try:
            if (
                self.optimizer._optimizer_step_pre_hooks
                or self.optimizer._optimizer_step_post_hooks
            ):
                self.groups.check_untouched()
        finally:
            self._write()
        if self.edits and (text := self.edits.after_update()) is not None:
            self._follow(self.edits.watcher, text)
        self.run._notice_overrun()

    def _follow(self, watcher: Watcher, text: str) -> None:
        if text == watcher.handled:
            return
        watcher.handled = text
        try:
            news = self.run._follow(PlanFile(watcher.path, text), self.plan_defaults)
        except Exception as problem:  # even a fault in a curve of the user's must not end the run
            report_ignored(problem)
        else:
            announce(news)

    def _inspect(self) -> None:
        era, step = self.run._era_at(None)
        check_not_under_deepspeed()
        held = self.modules.entries()
        check_tensors_are_in_use(self.groups, held, era, step)
        self.modules.left_out = {n: held[n].tensor for n in self.groups.left_out if n in held}
        self._check_thaws(era, held)
        self._inspected = True

    def _notice_unfreezing(self) -> None:
        for name, tensor in self.modules.left_out.items():
            if tensor.requires_grad and tensor.grad is not None and not self._told_of_unfreezing:
                self._told_of_unfreezing = True
                warn(
                    f"{quote(name)} now gets gradients, but it was frozen when the plan was bound "
                    "and is not trained. Let the plan freeze and thaw it, or pass it to "
                    "add_param_group with its name."
                )

    def _is_dummy_step(self) -> bool:
        """torch.distributed.checkpoint makes an optimizer create state by a step of zeros."""
        if not self.groups.rates_were_zeroed():
            return False
        grads = [weight.grad for _, weight in self.groups.named_tensors()]
        return not any(grad is not None and local(grad).any() for grad in grads)

    def _take_dummy_step(self) -> None:
        era = self.run._timeline.era
        self.primed = True
        self._refreeze(era, self.run._timeline.step)
        for name, weight in self.groups.named_tensors():
            may_train = era.group_of(name).track.settings.thaw is not None
            weight.grad = torch.zeros_like(weight) if may_train else None
        ratios = dict(self.layerwise.ratios)
        self.update()
        self.layerwise.ratios = ratios
        for state in self.optimizer.state.values():
            _dummy.mark(state)

    def forget_dummy_state(self) -> None:
        state = self.optimizer.state
        for weight in [weight for weight in state if not _dummy.is_real(state[weight])]:
            del state[weight]
        self.primed = False
        self._refreeze_at = 0
