"""What a resume would change."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from lrplan._errors import PlanError, printable
from lrplan._parameters.names import summary
from lrplan._run import (
    Controller,
    Request,
    Run,
    Timeline,
    TotalLike,
    Units,
    controller_of,
    former_names,
    plan_differences,
)
from lrplan._schedules.maths import whole_step
from lrplan.tools._checkpoints import is_checkpoint, runs_in
from lrplan.tools._models import model_of
from lrplan.tools._show import show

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
    at: int | None = None,
    total: TotalLike = None,
    optimizer: int | None = None,
    **units: Any,
) -> Difference:
    """What would change if `a`, a plan, a checkpoint or a run, were resumed under `b`.

    What is not given (total, units, model) is the checkpoint's.

    Args:
        a: A plan, a checkpoint's path or a `Run`.
        b: The plan that would take over; or, if `a` is none, a checkpoint or run that has it.
        model: A model, or a weights file, a folder, a Hugging Face name or `module:factory`.
        at: The update at which to compare. By default a checkpoint's own, or 0.
        total: The whole run: a number of updates, or a length like "3 epochs".
        optimizer: Which of a checkpoint's optimizers, counted from 1.
        **units: `updates_per_epoch`, `samples_per_update` and `tokens_per_update`.

    Raises:
        PlanError: If a plan has a mistake, or a checkpoint cannot be read.

    >>> diff({"lr": 1}, {"lr": 0.5}).changes
    ['lr: 1 -> 0.5']
    """
    params = None if model is None else model_of(model)
    if _is_saved(b):
        if not _is_saved(a):
            raise PlanError(
                "the checkpoint comes first", "Swap them: the second takes over from the first."
            )
        b = _saved(b, optimizer).era.request.plan
    if _is_saved(a):
        old = _saved(a, optimizer)
        new = old.given.updated(b, total, Units(**units))
    elif params is None:
        return _of_plans_alone(a, b, at or 0, total, units)
    else:
        old = _saved(show(a, params, at=at or 0, total=total, **units), None)
        new = Request.of(b, total, Units(**units))
    params = params or old.era.model
    controller = Controller.start(
        new, params
    )  # a mistake in the plan itself is an error, not a difference
    step = old.step if at is None else whole_step(at)
    if step < old.step:
        raise PlanError(
            f"update {step:,} lies before the checkpoint's, {old.step:,}", "Ask for a later one."
        )
    try:
        timeline, warning = controller.resumed(old)
    except PlanError as refusal:
        changes = plan_differences(old.era.request, new) or ["the model differs"]
        return Difference(step, changes, remark=f"\nA resume would be refused: {refusal}")
    if len(timeline.eras) == len(old.eras):
        return Difference(step, [], remark=warning)
    return _between(old, timeline, step)


def _between(old: Timeline, new: Timeline, step: int) -> Difference:
    before, after = old.era.next_rates(step), new.era.next_rates(step)
    pairs = {
        name: (before[old.era.index_of[was]], after[new.era.index_of[name]])
        for name, was in former_names(old.era, new.era).items()
    }
    rates = {name: pair for name, pair in pairs.items() if not math.isclose(*pair, rel_tol=1e-12)}
    remark = "" if rates else f"\nNo rate differs at update {step:,}."
    assert new.era.event
    return Difference(step, new.era.event["changes"], rates, remark)


def _of_plans_alone(a: Any, b: Any, at: int, total: TotalLike, units: dict[str, Any]) -> Difference:
    """Without a model, rates are those of a parameter that no rule selects."""
    requests = [Request.of(plan, total, Units(**units)) for plan in (a, b)]
    first, second = [
        each.plan.replace(rules=None, layer_decay=None, thaw=None, freeze_stats=None)
        for each in requests
    ]
    shared = diff(first, second, {"what no rule selects": ()}, at=at, total=total, **units)
    changes = plan_differences(*requests)
    selects = any(each.plan.rules or each.plan.layer_decay or each.plan.thaw for each in requests)
    remark = shared.remark if shared or not changes else ""
    if changes and selects:
        remark += "\nGive a model to see what each layer would get."
    return Difference(at, changes, shared.rates, remark)


def _is_saved(source: Any) -> bool:
    return isinstance(source, Run) or is_checkpoint(source)


def _saved(source: Any, optimizer: int | None) -> Timeline:
    if isinstance(source, Run):
        return controller_of(source).timeline()
    runs = runs_in(source)
    if optimizer not in range(1, len(runs) + 1) and (optimizer is not None or len(runs) > 1):
        fix = f"Choose one with --optimizer, from 1 to {len(runs)}."
        raise PlanError(f"{source}: holds {len(runs)} runs", fix)
    return _saved(runs[(optimizer or 1) - 1][1], None)
