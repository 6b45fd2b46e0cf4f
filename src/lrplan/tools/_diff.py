"""What a resume would change."""

import math
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

from lrplan._checkpoints.state import misfit
from lrplan._errors import PlanError, printable, some
from lrplan._parameters.names import summary
from lrplan._parameters.param import Model, Param
from lrplan._plan.overrides import Overrides
from lrplan._run import (
    Change,
    Controller,
    Request,
    Run,
    Timeline,
    TotalLike,
    Units,
    controller_of,
    ended_adjustments,
    former_names,
    plan_differences,
)
from lrplan._updates.rules import moment_names
from lrplan.tools._checkpoints import is_checkpoint, runs_in
from lrplan.tools._keys import MOST_LISTED, KeyLike, Keys
from lrplan.tools._models import built, model_of
from lrplan.tools._plans import plan_in, without_a_model
from lrplan.tools._show import step_at

_MOST_ROWS = 16


@dataclass(frozen=True)
class Difference:
    """What `diff` found. It is true if a resume would change anything, and prints as a report.

    Args:
        step: The update at which rates are compared.
        changes: Each difference, in words.
        rates: (before, after) for each parameter whose rate differs there.
        remark: What else there is to say, such as that a resume would be refused.
    """

    step: int
    changes: list[str]
    rates: dict[str, tuple[float, float]] = field(default_factory=dict)
    remark: str = ""

    def __bool__(self) -> bool:
        return bool(self.changes)

    def __str__(self) -> str:
        lines = list(self.changes) or ["Nothing would change."]
        by_rates = defaultdict(list)
        for name, pair in self.rates.items():
            by_rates[pair].append(name)
        rows = [
            f"  {before:>9.3g} -> {after:<9.3g} "
            f"{f'x{after / before:.3g}' if before else '':<8} {summary(names)}"
            for (before, after), names in by_rates.items()
        ]
        if len(rows) > _MOST_ROWS:
            half = _MOST_ROWS // 2
            rows = [*rows[:half], f"  ... {len(rows) - 2 * half:,} more groups ...", *rows[-half:]]
        if rows:
            lines += ["", f"Rates at update {self.step:,}:", *rows]
        return "\n".join(map(printable, [*lines, *self.remark.splitlines()]))

    __repr__ = __str__


def diff(
    a: Any,
    b: Any,
    model: Any = None,
    *,
    at: int | str | None = None,
    total: TotalLike = None,
    optimizer: int | None = None,
    key: KeyLike = None,
    overrides: Overrides | None = None,
    **units: Any,
) -> Difference:
    """What would change if `a`, a plan, a checkpoint or a run, were resumed under `b`.

    What is not given (total, units, model) is the checkpoint's: that of `b`, if both are one.

    Args:
        a: A plan, a checkpoint's path or a `Run`.
        b: The plan that would take over; or, if `a` is none, a checkpoint or run that has it.
        model: A model, or a weights file, a folder, a Hugging Face name or `module:factory`.
        at: The update at which to compare, or a length like "50%". By default a checkpoint's
            own, or 0.
        total: The whole run: a number of updates, or a length like "3 epochs".
        optimizer: Which of a checkpoint's optimizers, counted from 1.
        key: Which of a file's optimizers, plans or models is meant. Several serve several files.
        overrides: Dotted paths to set in the plan `b`, as for `lrplan.load`.
        **units: `updates_per_epoch`, `samples_per_update` and `tokens_per_update`.

    Raises:
        PlanError: If a plan has a mistake, or a checkpoint cannot be read.

    Examples:
        >>> diff({"lr": 1}, {"lr": 0.5}).changes
        ['lr: 1 -> 0.5']
    """
    keys, sizes = Keys(key), Units(**units)
    old, other = (_saved(source, keys, optimizer) for source in (a, b))
    if other and not old:
        fix = "Swap them: the second takes over from the first."
        raise PlanError("the checkpoint comes first", fix)
    if not old:
        plans = plan_in(a, keys), plan_in(b, keys, overrides)
        requests = [Request.of(plan, total, sizes) for plan in plans]
        params = None if model is None else model_of(model, keys)
        keys.check_all_were_used()
        return _of_plans(requests, params, at or 0)
    params = (other or old).era.model
    if other:
        plan = plan_in(other.era.request.plan, keys, overrides) if overrides else None
        new = other.era.request.updated(plan, total, sizes, params)
    else:
        plan = plan_in(b, keys, overrides, old.given.defaults(params) if params.algorithm else {})
        new = old.given.updated(plan, total, sizes, params)
    if model is not None:
        params = _as_bound(built(model, keys), params)
    keys.check_all_were_used()
    difference = _resumed(old, new, params, at)
    new = new.over(old.era.request, old.given, params)  # with the live changes that stay
    taken = [] if total or new.plan.total or not new.total else [f"total {new.total}"]
    taken += [f"{k} {v:g}" for k, v in new.units._written().items() if k not in sizes._written()]
    taken += ["the parameters"] if model is None else []
    if other:
        said = f"Taken from the second: {', '.join(['the plan', *taken])}; not its adjustments."
    elif taken:
        said = f"Taken from the checkpoint: {', '.join(taken)}."
    else:
        return difference
    return replace(difference, remark=f"{difference.remark}\n{said}")


def _resumed(old: Timeline, request: Request, model: Model, at: int | str | None) -> Difference:
    """By the calls that every binding's load makes."""
    controller = Controller.start(request, model)  # a mistake here is an error, not a difference
    try:
        _check_shapes(old, change := controller.resumed(old))
    except PlanError as refusal:
        changes = plan_differences(old.era.request, request) or ["the model differs"]
        step = old.step if at is None else step_at(at, controller.era)
        return Difference(step, changes, remark=f"\nA resume would be refused: {refusal}")
    new = change.timeline
    step = old.step if at is None else step_at(at, new.era)
    if step < old.step:
        raise PlanError(
            f"update {step:,} lies before the checkpoint's, {old.step:,}", "Ask for a later one."
        )
    if len(new.eras) == len(old.eras):
        return Difference(step, [], remark=change.warning)
    before, after = old.era.next_rates(step), new.era.next_rates(step)
    pairs = {
        name: (before[old.era.index_of[was]], after[new.era.index_of[name]])
        for name, was in former_names(old.era, new.era).items()
    }
    rates = {name: pair for name, pair in pairs.items() if not math.isclose(*pair, rel_tol=1e-12)}
    remark = "" if rates else f"\nNo rate differs at update {step:,}."
    remark += "".join(f"\nNote that {line}." for line in ended_adjustments(old.era, new.era))
    assert new.era.event
    return Difference(step, new.era.event["changes"], rates, remark)


def _check_shapes(old: Timeline, change: Change) -> None:
    """A binding finds this out from the moments themselves."""
    today = change.timeline.era.model.by_name
    for param in old.era.model.params:
        group, owner = old.era.group_of(param.name), change.owner(param.name)
        has_trained = any(step < old.step and not group.frozen(step) for step in (0, *group.turns))
        has_state = has_trained and (old.era.model.algorithm or moment_names(group.optimizer))
        if owner and has_state and today[owner].shape != param.shape:
            raise misfit(owner, "state", param.shape, today[owner].shape)


def _of_plans(requests: list[Request], model: Model | None, at: int | str) -> Difference:
    if model is None:
        plans, model = without_a_model(*(r.plan for r in requests), rest="what no rule selects")
        fitted = [replace(each, plan=plan) for each, plan in zip(requests, plans, strict=True)]
        found, changes = _of_plans(fitted, model, at), plan_differences(*requests)
        remark = found.remark if found or not changes else ""
        if changes and any(r.plan != each for r, each in zip(requests, plans, strict=True)):
            remark += "\nGive a model to see what each layer would get."
        return replace(found, changes=changes, remark=remark)
    first = Controller.start(requests[0], model)
    first.set_step(step_at(at, first.era))
    return _resumed(first.timeline(), requests[1], model, None)


def _as_bound(source: Any, saved: Model) -> Model:
    """The model with what only the script knew: its optimizer, and what a weights file lacks."""
    model = model_of(source)
    if isinstance(source, Model):
        known = saved.whole().by_name
        params = {
            was.name: Param(was.name, p.shape, was.kind, was.aliases, was.frozen)
            for p in model.params
            if (was := known.get(p.name))
        }
        new = tuple(param for param in model.params if param.name not in known)
        kept = tuple(params[p.name] for p in saved.whole().params if p.name in params)
        model = replace(model, params=kept + new) if new else replace(saved, params=kept)
    theirs = {param.name for _, param in saved.others}
    return replace(
        saved if saved.algorithm else model,
        params=tuple(param for param in model.params if param.name not in theirs),
        others=tuple(each for each in enumerate(model.params) if each[1].name in theirs),
        ordered=model.ordered,
        structure=model.structure,
    )


def _saved(source: Any, keys: Keys, optimizer: int | None) -> Timeline | None:
    """None for a plan."""
    if isinstance(source, Run):
        return controller_of(source).timeline()
    if not is_checkpoint(source):
        return None
    runs = runs_in(source)
    key = keys.one_among(runs, source)
    if key is None and (optimizer is not None or len(runs) == 1):
        key = dict(enumerate(runs, 1)).get(1 if optimizer is None else optimizer)
    if key is None:
        fix = f"Choose one with --key, or with --optimizer, from 1 to {len(runs)}."
        raise PlanError(f"{source}: holds {len(runs)} runs: {some(runs, MOST_LISTED)}", fix)
    return controller_of(runs[key]).timeline()
