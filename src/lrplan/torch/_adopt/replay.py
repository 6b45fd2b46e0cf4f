"""Stepping copies of the user's schedulers, and noting what they write into the groups."""

import contextlib
import copy
import inspect
import itertools
import math
import operator
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim import lr_scheduler as stock

from lrplan._errors import PlanError
from lrplan.torch._adopt import schedulers as known
from lrplan.torch._adopt.traces import Trace, as_written, record
from lrplan.torch._options import ParamGroup, key_of, read_options

_AS_BUILT = "Pass the optimizer and the scheduler as they were built, before any training."


def numbers_of(group: ParamGroup) -> dict[str, float]:
    """Those that a plan could schedule, or must at least keep."""
    values = {"lr": group["lr"], "weight_decay": group.get("weight_decay") or 0}
    values |= {k: v for k, v in read_options(group).items() if not isinstance(v, bool)}
    return {k: float(v) for k, v in values.items() if isinstance(v, int | float | Tensor)}


class Copies:
    """Of optimizers and their schedulers, as before the first update. They share the weights."""

    def __init__(self, optimizers: Sequence[Optimizer], schedulers: Sequence[Any]) -> None:
        for group in (group for each in optimizers for group in each.param_groups):
            if isinstance(group["lr"], Tensor) and group["lr"] is group.get("initial_lr"):
                # As an older torch's SequentialLR leaves it.
                reason = "the rate and its peak are one tensor, so each step rewrites the peak"
                raise PlanError(reason, "Give the optimizer its lr as a float.")
        memo = {id(each): each for each in _shared(optimizers, schedulers)}
        memo |= {id(tensor): as_written(tensor) for tensor in _scalars(optimizers, schedulers)}
        self.groups: list[ParamGroup] = []
        try:
            for optimizer in optimizers:
                groups = copy.deepcopy(optimizer.param_groups, memo)
                twin = memo[id(optimizer)] = object.__new__(type(optimizer))
                vars(twin).update(vars(optimizer), param_groups=groups)
                self.groups += groups
                for each in known.with_members(*schedulers):
                    if each.optimizer.param_groups is optimizer.param_groups:
                        memo[id(each.optimizer)] = twin  # it may be a wrapper
            self.schedulers: list[Any] = copy.deepcopy(list(schedulers), memo)
        except (TypeError, RuntimeError, copy.Error) as error:
            reason = f"the scheduler cannot be copied, so it cannot be replayed: {error}"
            raise PlanError(reason, "Keep files and locks out of it.") from error
        with _quietly():
            for each in self.schedulers:
                _rewind(each)

    def traces(self, steps: int, only: Any = None) -> list[dict[str, Trace]]:
        """Each group's numbers, over that many steps of the schedulers or of `only` one."""
        stepped = self.schedulers if only is None else [only]
        numbers = [numbers_of(group) for group in self.groups]
        traces = [{key: np.array([value]) for key, value in own.items()} for own in numbers]
        cells = [(at, "lr") for at in range(len(numbers))]
        if not all(map(_writes_only_rates, stepped)):
            cells += [(at, key) for at, own in enumerate(numbers) for key in own if key != "lr"]
        others = [(self.groups[at], key) for at, key in cells[len(numbers) :]]
        rate = operator.itemgetter("lr")

        def row_at(step: int) -> Iterable[float]:
            for each in stepped if step else ():
                _step(each, step)
            rates = map(rate, self.groups)
            return itertools.chain(rates, itertools.starmap(_read, others)) if others else rates

        with _quietly():
            columns = record(row_at, steps if stepped else 1)
        for (at, key), trace in zip(cells, columns, strict=True):
            traces[at][key] = trace
        return traces

    def floors(self) -> list[float]:
        """For each group, the share of its rate at which a plateau's cuts end."""
        [plateau] = filter(None, map(known.plateau_in, self.schedulers))
        rates = peaks = [float(group["lr"]) for group in self.groups]
        plateau.patience = plateau.cooldown = 0
        while any(rate > 1e-9 * peak for rate, peak in zip(rates, peaks, strict=True)):
            plateau.step(math.nan)
            before, rates = rates, [float(group["lr"]) for group in self.groups]
            if rates == before:
                break
        return [rate / peak if peak else 0.0 for rate, peak in zip(rates, peaks, strict=True)]


def _read(group: ParamGroup, key: str) -> Any:
    return group["betas"][key == "beta2"] if key_of(key) == "betas" else group.get(key) or 0


def _writes_only_rates(scheduler: Any) -> bool:
    return all(
        type(each).__module__.split(".")[0] in ("torch", "timm")
        and not getattr(each, "cycle_momentum", False)
        for each in known.with_members(scheduler)
    )


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of steps without an update between them
        yield


def _shared(optimizers: Sequence[Optimizer], schedulers: Sequence[Any]) -> Iterator[Any]:
    """What is large and no step changes: the weights, and a model or trainer that one calls."""
    yield from (group["params"] for each in optimizers for group in each.param_groups)
    for each in known.with_members(*schedulers):
        owners = (getattr(function, "__self__", None) for function in known.functions(each))
        for held in (*owners, *vars(each).values()):
            if isinstance(held, nn.Module) or isinstance(getattr(held, "model", 0), nn.Module):
                yield held


def _scalars(optimizers: Sequence[Optimizer], schedulers: Sequence[Any]) -> Iterator[Tensor]:
    """Rates that are tensors. As floats they step faster, and their rounding does not add up."""
    holders = [vars(each) for each in known.with_members(*schedulers)]
    for holder in (*holders, *(group for each in optimizers for group in each.param_groups)):
        for value in (value for key, value in holder.items() if key != "params"):
            for part in value if isinstance(value, list | tuple) else [value]:
                if isinstance(part, Tensor) and part.numel() == 1:
                    yield part


def _step(scheduler: Any, count: int) -> None:
    try:
        if known.is_timms(scheduler):
            (scheduler.step if scheduler.t_in_epochs else scheduler.step_update)(count)
        elif not isinstance(scheduler, stock.ReduceLROnPlateau):
            scheduler.step()
    except Exception as error:
        raise PlanError(
            f"{type(scheduler).__name__} fails at its step {count:,}: {error!r}",
            'Is `total` longer than it was built for, or does it need interval="epoch"?',
        ) from error


def check_can_replay(scheduler: Any, optimizers: Sequence[Optimizer]) -> None:
    kind = type(scheduler).__name__
    if hasattr(scheduler, "scheduler") and not hasattr(scheduler, "optimizer"):
        fix = "Pass the one inside it, its `.scheduler`, if that steps once an update."
        raise PlanError(f"{kind} is a wrapper, which may step any number of times", fix)
    if not hasattr(scheduler, "step") or not hasattr(scheduler, "optimizer"):
        fix = "Pass the scheduler itself. For a function of the step, build a LambdaLR of it."
        raise PlanError(f"this {kind} is no scheduler", fix)
    if all(scheduler.optimizer.param_groups is not each.param_groups for each in optimizers):
        raise PlanError(f"this {kind} belongs to another optimizer", "Pass that one.")
    arguments = inspect.signature(scheduler.step).parameters.values()
    needed = [a.name for a in arguments if a.default is a.empty and a.kind < a.VAR_POSITIONAL]
    if needed and not (known.is_timms(scheduler) or known.plateau_in(scheduler)):
        raise PlanError(
            f"{kind} sets rates by the `{needed[0]}` that it is given, so it cannot be replayed",
            "Write the plan by hand. To follow a metric, use `plateau` or optimizer.run.scale.",
        )


def _rewind(scheduler: Any) -> None:
    """Put it where it was before its first step, or refuse."""
    kind, groups = type(scheduler).__name__, scheduler.optimizer.param_groups
    counters = known.with_members(known.plateau_in(scheduler) or scheduler)
    steps = next((each.last_epoch for each in counters if hasattr(each, "last_epoch")), 0)
    if known.is_timms(scheduler) and steps <= 0 and hasattr(scheduler, "warmup_t"):
        first = scheduler.warmup_lr_init if scheduler.warmup_t else scheduler.base_values
        return scheduler.update_groups(first)  # type: ignore[no-any-return]
    if steps <= 0:
        return None
    mistake = PlanError(f"this {kind} has been stepped, and cannot be wound back", _AS_BUILT)
    if known.members(scheduler) or not hasattr(scheduler, "base_lrs"):
        raise mistake

    def begin() -> None:
        for group, rate in zip(groups, scheduler.base_lrs, strict=True):
            group["lr"] = rate
        scheduler.last_epoch = -1
        scheduler._initial_step()  # noqa: SLF001 - as its constructor does

    # It must come by the same way to where it stood.
    stood = [group["lr"] for group in groups]
    begin()
    for count in range(int(steps)):
        _step(scheduler, count + 1)
    if not np.allclose([group["lr"] for group in groups], stood, rtol=1e-6, atol=0):
        raise mistake
    return begin()
