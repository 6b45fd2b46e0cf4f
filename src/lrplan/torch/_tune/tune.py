"""`lrplan.torch.tune`."""

import functools
import math
import numbers
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any

from rich.console import Console
from rich.progress import Progress
from torch import Tensor, nn

from lrplan._errors import PlanError, quote
from lrplan._plan.plan import Plan, PlanSource, load_with
from lrplan._run import Controller, Era, Request, TotalLike, Units
from lrplan.torch._build import optimizer
from lrplan.torch._params.names import describe, entries_of, parts_of
from lrplan.torch._tune.guess import guess
from lrplan.torch._tune.plans import Plans, at_rate, own_lr, peaks
from lrplan.torch._tune.result import Trial, Tuning
from lrplan.torch._tune.search import Search
from lrplan.torch._tune.strides import is_steady
from lrplan.torch._tune.survey import Survey, survey
from lrplan.torch._tune.trials import Bench

_SHORTEST = 8  # updates of a run
_MOST_DIVERGED = 10


def tune(
    model: nn.Module,
    plan: PlanSource,
    loss: Callable[[Any], Tensor],
    batches: Iterable[Any],
    *,
    total: TotalLike = None,
    validate: Callable[[], Any] | None = None,
    budget: float = 3,
    progress: bool = True,
    updates_per_epoch: float | None = None,
    samples_per_update: float | None = None,
    tokens_per_update: float | None = None,
) -> Tuning:
    """Find the plan's peaks by a few trial runs, then undo them all.

    The plan keeps its optimizer, schedule, freezing and decay, and a rate that one of its rules
    sets keeps its ratio to the plan's `lr`. Ctrl-C ends the search with the best so far.

    Args:
        model: The module to train. Its weights, buffers, gradients and modes are restored.
        plan: A `Plan`, a mapping or a file's path. It may leave `lr` out.
        loss: A function from a batch to its loss, as a tensor.
        batches: A loader or a list, with a batch for each update. It is gone through again if it
            is too short.
        total: The whole run: a number of updates, or a length like "3 epochs".
        validate: A function that gives the model's held-out loss, in the units of `loss`. Without
            it the training loss decides, which cannot see overfitting.
        budget: How many runs it may cost: `loss` is called at most `budget` x `total` times.
        progress: Whether to show a progress bar.
        updates_per_epoch: For lengths in epochs.
        samples_per_update: For lengths in samples, over all ranks.
        tokens_per_update: For lengths in tokens, likewise.

    Raises:
        PlanError: Before any trial, if the plan has a mistake, the run has no length, `batches`
            can be gone through only once or are too few, or the first losses are not finite.

    Examples:
        >>> import torch
        >>> model, x = torch.nn.Linear(2, 1), torch.eye(2)
        >>> loss = lambda x: model(x).sub(1).square().mean()
        >>> tune(model, {"schedule": "cosine"}, loss, [x], total=20, progress=False).cost <= 3
        True
    """
    sizes = {
        "updates_per_epoch": updates_per_epoch,
        "samples_per_update": samples_per_update,
        "tokens_per_update": tokens_per_update,
    }
    _check_arguments(model, loss, batches, validate, budget, updates_per_epoch)
    plan, described = load_with(plan, {"lr": None}), describe(entries_of(parts_of(model)))

    def era_of(plan: Plan) -> Era:
        return Controller.start(Request.of(plan, total, Units.of(*sizes.values())), described).era

    unit = at_rate(plan, 1.0)
    with plan._located():
        era = era_of(unit)
    length = _length(era)
    bind = functools.partial(optimizer, model, total=total, **sizes)  # type: ignore[arg-type]
    bench = Bench(model, era, bind, loss, batches, validate)
    fixed = _fixed(plan, era, bench.tensors)
    allowed, trials, notes = math.floor(budget * length), list[Trial](), []
    bar = Progress(console=Console(stderr=True), disable=not progress, redirect_stdout=False)
    try:
        with bar:
            task = bar.add_task("First guess", total=allowed)
            surveyed = survey(bench, unit, min(max(length // 25, 1), 4))
            lr, parts = guess(era, surveyed, fixed)
            plans = Plans(plan, parts, era.model)
            if not any(is_steady(era.group_of(name)) for name in bench.tensors):
                parts = parts[:1]  # there are no pulls, and losses alone can place only the level
            if parts and parts[0].sort != "head":
                bench.head = [bench.tensors[n] for p in parts if p.sort == "head" for n in p.names]
            search = Search(surveyed, lr, parts)
            try:
                while updates := _updates(trials, allowed - bench.calls, length):
                    tried = plans.at(*search.proposal())
                    assert isinstance(tried.lr, float)
                    bar.update(task, description=f"Trial {len(trials) + 1}, at lr {tried.lr:.2g}")
                    outcome = bench.trial(
                        tried,
                        updates,
                        surveyed.start,
                        lambda: bar.update(task, completed=bench.calls),
                    )
                    search.record(outcome)
                    trials.append(Trial(tried, tried.lr, *outcome[:3]))
                bar.update(task, description="Tuned", completed=allowed)
            except KeyboardInterrupt:
                so_far = "the best so far" if trials else "the first guess"
                notes.append(f"Interrupted: this is {so_far}, an estimate which was not tried.")
    finally:
        bench.snapshot.restore()
    found = plans.at(*search.result())
    notes += _notes(trials, surveyed)
    rates_of = peaks(era_of(found), bench.tensors)
    return Tuning(found, tuple(trials), bench.calls / length, rates_of, tuple(notes))


def _check_arguments(
    model: Any, loss: Any, batches: Any, validate: Any, budget: Any, per_epoch: Any
) -> None:
    if not isinstance(model, nn.Module):
        fix = "Pass the model itself. Put several in a torch.nn.ModuleDict."
        raise PlanError(f"a {type(model).__name__} is no module", fix)
    for key, value in {"loss": loss, "validate": print if validate is None else validate}.items():
        if not callable(value):
            reason = f"a {type(value).__name__} is no function"
            raise PlanError(reason, "Pass one that gives a loss.", (key,))
    if not isinstance(budget, numbers.Real) or not 1 <= float(budget) < math.inf:
        raise PlanError(f"is {quote(budget)}", "Give a number of runs, 1 or more.", ("budget",))
    if isinstance(batches, Iterator):
        raise PlanError(
            "the batches are a one-shot iterator, but every trial goes through them",
            "Pass the DataLoader itself, or a list.",
        )
    if not isinstance(batches, Iterable) and not hasattr(batches, "__getitem__"):
        raise PlanError(f"{quote(batches)} are no batches", "Pass a DataLoader, or a list.")
    try:
        count = len(batches) if isinstance(batches, Sized) else math.inf
    except TypeError:  # a loader over a stream
        return
    if isinstance(per_epoch, numbers.Real) and count < math.floor(float(per_epoch)):
        raise PlanError(
            f"there are too few batches: {count:,}, but an epoch has {per_epoch:,} updates",
            "Pass all of them, with one batch for each update.",
        )


def _length(era: Era) -> int:
    if era.total is None:
        fix = "Pass `total`: the best rates depend on the length of the run."
        raise PlanError("is missing", fix, ("total",))
    if era.total < _SHORTEST:
        fix = f"Give the length of the whole run, at least {_SHORTEST} updates."
        raise PlanError(f"{era.total} updates are too few to tune on", fix, ("total",))
    return era.total


def _fixed(plan: Plan, era: Era, trained: Iterable[str]) -> set[str]:
    """Beside no `lr` of the plan's, a rule's own has no ratio to keep, and stays as it is."""
    fixed = set()
    for name in trained:
        rule = dict(era.resolutions[name].winners).get("lr")
        if rule is not None and plan.rules[rule].lr is not None and not own_lr(plan):
            fixed.add(name)
    if not any(era.group_of(name).peak for name in trained if name not in fixed):
        fix = "Give the plan an `lr`: the rules' rates then move with it."
        raise PlanError("the rules fix every rate, so there is none to find", fix)
    return fixed


def _updates(trials: list[Trial], left: int, length: int) -> int:
    """The length of the next trial, or 0 if there is no room.

    All that finish are equally long, and as long whatever the budget, so that a larger budget
    only adds trials. They make room for the calls that the survey and diverged trials took.
    """
    if sum(math.isinf(trial.loss) for trial in trials) >= _MOST_DIVERGED:
        return 0
    if finished := [trial.updates for trial in trials if math.isfinite(trial.loss)]:
        return finished[0] if finished[0] <= left else 0
    count = math.floor(left / length + 0.4)
    return count and length - math.ceil(max(count * length - left, 0) / min(count, 2))


def _notes(trials: list[Trial], surveyed: Survey) -> Iterator[str]:
    if not trials:
        return
    best, rates = min(trials, key=lambda trial: trial.loss), [trial.lr for trial in trials]
    if math.isinf(best.loss):
        yield "Every trial diverged. This lr is lower than all of them, and was not tried."
    elif best.lr in (min(rates), max(rates)):
        which = "only" if len(trials) == 1 else "lowest" if best.lr == min(rates) else "highest"
        yield (
            f"The best trial lies at the edge of what was tried: it has the {which} lr. "
            "A larger budget may find a better one."
        )
    reach = sum(each.weight * each.pull for each in surveyed.facts.values() if each.sort == "head")
    if 0 < 100 * reach < surveyed.start:
        yield (
            "The loss is far more than the new head can change at its first size, so trials may "
            "mislead. If the targets are large numbers, standardise them."
        )
    if (before := surveyed.held_out) is None:
        yield "The training loss decided, which cannot see overfitting. Pass `validate`."
    elif before < best.loss < math.inf:
        yield (
            "`validate` was higher after every trial than before training. The lowest value wins, "
            "so if it is an accuracy, return a loss instead. Otherwise no trial helped."
        )
