"""Running trials from one start, on the same batches, and counting what they cost."""

import itertools
import math
import statistics
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lrplan._errors import PlanError, quote
from lrplan._plan.plan import Plan
from lrplan._run import Era
from lrplan.torch._optimizer import PlannedOptimizer
from lrplan.torch._params.names import entries_of, parts_of
from lrplan.torch._ranks import mean_over_ranks
from lrplan.torch._snapshot import Snapshot
from lrplan.torch._tune.pulls import Pull, Pulls
from lrplan.torch._tune.strides import rms

_BLOWN_UP = 10  # times the size of the first loss, over several updates
_OVERFIT = 0.15  # the gap between training and validation, as a share of the latter
_MOST_STEPS_BACK = 5
_NOTICEABLE = 0.005  # the least share of the loss that a step back must gain


class Outcome(NamedTuple):
    loss: float  # what decides, and infinite if it diverged
    training_loss: float
    updates: int
    pulls: dict[str, Pull]
    useful: float = 1.0  # the share of the way at which validation was best
    head_useful: float = 1.0  # the same, of a new head alone
    gain: float = 0.0  # by how much the latter lowered the loss

    @property
    def overfits(self) -> bool:
        return self.loss - self.training_loss > _OVERFIT * abs(self.loss)


class Bench:
    def __init__(
        self,
        model: nn.Module,
        era: Era,
        bind: Callable[[Plan], PlannedOptimizer],
        loss: Callable[[Any], Tensor],
        batches: Iterable[Any],
        validate: Callable[[], Any] | None,
    ) -> None:
        self.era, self.calls = era, 0
        self.head: list[Tensor] = []  # a new one, beside other layers that train
        self._bind, self._loss, self._batches, self._validate = bind, loss, batches, validate
        entries = entries_of(parts_of(model))
        self.tensors = {name: entry.tensor for name, entry in entries.items() if _trains(era, name)}
        if not self.tensors:
            raise PlanError("nothing trains", "Leave some parameters unfrozen.")
        self._device = next(iter(self.tensors.values())).device
        self.snapshot = Snapshot(model, self.tensors.values(), batches)

    @contextmanager
    def bound(self, plan: Plan) -> Iterator[PlannedOptimizer]:
        """An optimizer over the model as it was. Its holds and moments end with the block."""
        self.snapshot.rewind()
        optimizer = self._bind(plan)
        try:
            with torch.enable_grad():
                yield optimizer
        finally:
            optimizer._lrplan.lookout.stand_down()
            optimizer._lrplan.freezer.claim.release()
            optimizer.state.clear()

    def batches(self, count: int) -> Iterator[Any]:
        while count:
            before = count
            for batch in itertools.islice(self._batches, count):
                count -= 1
                yield batch
            if count == before:
                fix = "Pass a DataLoader or a list that gives its batches each time it is asked."
                raise PlanError("there are too few batches: a pass over them gave none", fix)

    def backward(self, batch: Any) -> float:
        """The batch's loss. Its gradients take the place of the last."""
        self.snapshot.clear_gradients()
        self.calls += 1
        value = self._loss(batch)
        if torch.is_tensor(value) and value.numel() != 1:
            raise PlanError(f"`loss` gave {value.numel():,} numbers", "Return their mean.")
        if not (torch.is_tensor(value) and value.requires_grad):
            fix = "Return one number as a tensor, without item(), detach() or no_grad."
            raise PlanError(f"`loss` gave {quote(value)}, which has no gradient to train on", fix)
        value.backward()  # type: ignore[no-untyped-call]
        return mean_over_ranks(value.item(), self._device)

    def held_out(self) -> float | None:
        if self._validate is None:
            return None
        with torch.enable_grad():
            value = self._validate()
        try:
            number = float(value.detach() if torch.is_tensor(value) else value)
        except (TypeError, ValueError, RuntimeError):
            fix = "Return the held-out loss, as one number."
            raise PlanError(f"`validate` gave {quote(value)}", fix) from None
        return mean_over_ranks(number, self._device)

    def trial(self, plan: Plan, updates: int, start: float, tick: Callable[[], None]) -> Outcome:
        """With fewer `updates` than the run has, it skips through the whole schedule evenly."""
        before = self.calls
        with self.bound(plan) as optimizer:
            try:
                outcome = self._train(optimizer, updates, start, tick)
            except (ValueError, RuntimeError, ArithmeticError, AssertionError):
                if all(rms(tensor) < 1e8 for tensor in self.tensors.values()):
                    raise
                outcome = None  # the user's code met what divergence left
        return outcome or Outcome(math.inf, math.inf, self.calls - before, {})

    def _train(
        self, optimizer: PlannedOptimizer, updates: int, start: float, tick: Callable[[], None]
    ) -> Outcome | None:
        run, era = optimizer.run, optimizer._lrplan.controller.era
        pulls, losses = Pulls(self.tensors, self.snapshot, updates), []
        window, ceiling = max(updates // 10, min(updates // 2, 10)), start + _BLOWN_UP * abs(start)
        above = 0
        for update, batch in enumerate(self.batches(updates)):
            if skipped := round(update * ((run.total or 0) - 1) / (updates - 1)) - run.step:
                run.advance(skipped)
            losses.append(self.backward(batch))
            tick()
            above = above + 1 if losses[-1] > ceiling else 0
            if not math.isfinite(losses[-1]) or above > window:
                return None
            pulls.note(era, run.step, update)
            optimizer.step()
        training, found = statistics.fmean(losses[-window:]), pulls.found()
        self.snapshot.clear_gradients()
        if (held_out := self.held_out()) is None:
            return Outcome(training, training, updates, found)
        if not math.isfinite(held_out):
            return None
        if not (outcome := Outcome(held_out, training, updates, found)).overfits:
            return outcome
        # A head that went too far only makes the model too sure of itself, and hides the rest.
        of_head, best = self._walk_back(held_out, 0.7, self.head) if self.head else (1, held_out)
        useful, _ = self._walk_back(best, 0.5)
        return outcome._replace(useful=useful, head_useful=of_head, gain=held_out - best)

    def _walk_back(
        self, best: float, step: float, tensors: list[Tensor] | None = None
    ) -> tuple[float, float]:
        """Towards the first weights, while validation gains: the share left, and its loss."""
        for steps in range(_MOST_STEPS_BACK):
            self.snapshot.stretch(step, tensors)
            if (loss := self.held_out()) is None or not loss < best - _NOTICEABLE * abs(best):
                self.snapshot.stretch(1 / step, tensors)
                return step**steps, best
            best = loss
        return step**_MOST_STEPS_BACK, best


def _trains(era: Era, name: str) -> bool:
    group = era.group_of(name)
    return not all(map(group.frozen, (s for s in (0, *group.turns) if s < (era.total or 0))))
