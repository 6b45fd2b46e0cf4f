"""The range test: sweep the peak upwards, and see where the loss falls and where it blows up."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from rich.console import Console
from rich.progress import track
from torch.optim import Optimizer

from lrplan._errors import PlanError
from lrplan._plan.plan import PlanWithoutLr
from lrplan.torch._binding import TorchBinding
from lrplan.torch._combined import members_of
from lrplan.torch._optimizer import binding_of
from lrplan.torch._params.parts import copy_of
from lrplan.torch._snapshot import Snapshot
from lrplan.torch._untrained import looks_random
from lrplan.torch._valley import read

_SMOOTHING = 0.8
_HIGHEST = 1000  # for LARS, and for SGD before normalisation layers
_DIVERGED = 4  # times the lowest loss


@dataclass(frozen=True)
class RangeTest:
    """What `find` saw.

    Args:
        peaks: The values of the plan's `lr` that were tried, in order.
        losses: The loss at each, smoothed.
        suggestion: A peak to train with: some way below the middle of the range where the loss
            was low. None if the losses do not tell.
        reason: Why there is no suggestion.
    """

    peaks: tuple[float, ...] = field(repr=False)
    losses: tuple[float, ...] = field(repr=False)
    suggestion: float | None
    reason: str | None = None

    def plot(self, path: Any = None) -> Any:
        """The curve as a matplotlib figure.

        Args:
            path: A .png, .svg or .pdf file to save it to.

        Raises:
            PlanError: If `path` has another ending.
        """
        from lrplan._plot.range_test import draw

        return draw(self.peaks, self.losses, self.suggestion, path)


def find(
    model: torch.nn.Module,
    optimizer: Any,
    loss: Callable[[Any], torch.Tensor],
    batches: Iterable[Any],
    *,
    low: float = 1e-7,
    high: float | None = None,
    steps: int = 100,
    progress: bool = True,
) -> RangeTest:
    """Train on `loss(batch)` while the plan's `lr` rises from `low` to `high`, then undo it all.

    The ratios between groups are kept, the schedule is left out, and what is frozen stays so.
    If the plan has no `lr`, the sweep is of the fastest group's rate.

    Args:
        model: The module whose buffers and gradients are restored afterwards.
        optimizer: One that obeys a plan.
        loss: A function from a batch to its loss, as a tensor.
        batches: A loader or a list. It is gone through again if it is too short.
        low: The first peak.
        high: The last peak, unless the loss diverges earlier. By default 1, and if the loss has
            not risen by then, the sweep goes on at the same pace, up to 1,000.
        steps: How many peaks to try, evenly spread on a logarithmic scale.
        progress: Whether to show a progress bar.

    Raises:
        PlanError: If the sweep is empty, there are no batches, or the optimizer is LBFGS.

    Examples:
        >>> import torch, lrplan.torch
        >>> model = torch.nn.Linear(2, 1)
        >>> opt = lrplan.torch.optimizer(model, {"lr": 1e-3})
        >>> loss = lambda x: model(x).square().sum()
        >>> found = find(model, opt, loss, [torch.ones(2)], progress=False)
        >>> found.peaks[0]
        1e-07
    """
    top = 1.0 if high is None else high
    if not 0 < low < top < math.inf or steps < 2:
        raise PlanError("the sweep is empty", "Give 0 < low < high, and at least 2 steps.")
    binding = binding_of(optimizer)
    binding.before_sweep()
    ratios, newness = _ratios(binding), _newness(model, binding)
    further = min(int((steps - 1) * math.log(_HIGHEST, top / low)), steps) if high is None else 0
    sweep = [low * (top / low) ** (index / (steps - 1)) for index in range(steps + further)]
    losses: list[float] = []
    smoothed: list[float] = []
    average, console = 0.0, Console(stderr=True, quiet=not progress)
    shown = track(sweep, "Range test", steps, console=console, disable=not progress)
    update = Optimizer.profile_hook_step(lambda _: binding.stepper.update())
    with _undone(model, binding, batches), torch.enable_grad():
        for peak, batch in zip(shown, _cycled(batches), strict=False):
            binding.groups.optimizer.zero_grad()
            value = loss(batch)
            if not math.isfinite(latest := binding.mean_over_ranks(value.item())):
                break
            losses.append(latest)
            average = _SMOOTHING * average + (1 - _SMOOTHING) * latest
            smoothed.append(average / (1 - _SMOOTHING ** len(losses)))
            if _has_diverged(smoothed) or (
                len(losses) >= steps and not read(sweep, losses, newness).is_open
            ):
                break
            value.backward()  # type: ignore[no-untyped-call]
            binding.freezer.drop_gradients(binding.controller.era, binding.controller.step)
            binding.groups.fill([peak * ratio for ratio in ratios])
            update(binding.groups.optimizer)
    suggestion, reason, _ = read(sweep, losses, newness)
    if reason:
        console.print(f"There is no suggestion: {reason}.", markup=False)
    return RangeTest(tuple(sweep[: len(losses)]), tuple(smoothed), suggestion, reason)


def _ratios(binding: TorchBinding) -> list[float]:
    era, step = binding.controller.era, binding.controller.step
    if binding.stepper.needs_closure or not binding.conduct.follows_schedule:
        raise PlanError(
            f"{binding.stepper.stock.__name__} searches for its own step",
            "Use the range test with another optimizer.",
        )
    plan, groups = era.request.plan, binding.groups.planned
    peak = plan.lr if isinstance(plan.lr, float) else 1.0
    if not peak or isinstance(plan, PlanWithoutLr):
        peak = max(group.peak for group in groups)
    return [0.0 if group.frozen(step) else group.peak / peak for group in groups]


def _newness(model: torch.nn.Module, binding: TorchBinding) -> float:
    """1 if the last matrix that trains is still as it was made, else 0. Ranks may differ."""
    matrices = [each for each in model.parameters() if each.requires_grad and each.dim() > 1]
    return binding.mean_over_ranks(float(not matrices or looks_random(matrices[-1])))


def _cycled(batches: Iterable[Any]) -> Iterator[Any]:
    """The batches over and over, unless they are an iterator, which ends the sweep when it does."""
    given = 0
    while True:
        before = given
        for batch in batches:
            given += 1
            yield batch
        if not given:
            raise PlanError("there are no batches", "Pass a DataLoader, or a list of batches.")
        if given == before:
            return


def _has_diverged(losses: list[float]) -> bool:
    # Also worse than at the start, so that noise around a tiny or negative loss does not end it.
    lowest, latest = min(losses), losses[-1]
    far_above = latest - lowest > (_DIVERGED - 1) * abs(lowest)
    return len(losses) > 5 and far_above and latest > losses[0]


@contextmanager
def _undone(model: torch.nn.Module, binding: TorchBinding, batches: object) -> Iterator[None]:
    optimizer = binding.groups.optimizer
    trained = (weight for group in optimizer.param_groups for weight in group["params"])
    snapshot = Snapshot(model, trained, batches)
    groups = [copy_of(group) | {"lr": group["lr"]} for group in optimizer.param_groups]
    parts = [part.copy() for part in binding.groups.parts]
    attributes = [(each, dict(vars(each))) for each in (optimizer, *members_of(optimizer))]
    state, ratios = optimizer.state, binding.stepper.ratios
    try:
        binding.stepper.ratios = {}
        binding.lookout.stand_down()
        optimizer.state = defaultdict(dict, {key: copy.deepcopy(state[key]) for key in state})
        snapshot.clear_gradients()
        yield
    finally:
        snapshot.restore()
        for group, entries in zip(optimizer.param_groups, groups, strict=True):
            group.clear()
            group.update(entries)
        for each, own in attributes:
            vars(each).update(own)
        binding.groups.parts, binding.stepper.ratios = parts, ratios
        binding.rewrite()
