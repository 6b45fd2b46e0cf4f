"""What a plan gives a model, before any training."""

from __future__ import annotations

from typing import Any

from lrplan._errors import warn
from lrplan._parameters.param import Model, Param
from lrplan._plan.plan import Plan, PlanSource, load
from lrplan._run.brief import TotalLike
from lrplan._run.differences import flow
from lrplan._run.run import Run
from lrplan._schedules.maths import whole_step
from lrplan.tools._models import model_of

_SELECTORS = ("match", "regex", "kind", "exclude")


def show(
    plan: PlanSource,
    model: Any = None,
    *,
    at: int = 0,
    total: TotalLike = None,
    **units: Any,
) -> Run:
    """The plan's run at update `at`, which displays as the table.

    `model` is a model, or anything that `--model` takes. Without one, each rule is shown alone.
    """
    plan = load(plan)
    plan, params = _without_a_model(plan) if model is None else (plan, model_of(model))
    run = Run(plan, params, total, **units)
    run._timeline.step = whole_step(at)
    return run


def _without_a_model(plan: Plan) -> tuple[Plan, Model]:
    """A stand-in parameter for each rule, and one for what no rule selects."""
    if plan.rules or plan.layer_decay:
        warn(
            "without a model no pattern is checked, each rule is shown alone, and layer "
            "decay is left out"
        )
    names = ["other parameters" if plan.rules else "all parameters"]
    rules = []
    for index, rule in enumerate(plan.rules):
        spelled = rule._spelled()
        selectors = {key: spelled.pop(key) for key in _SELECTORS if key in spelled}
        names.append(f"{index + 1}: {flow(selectors)[1:-1] or 'everything'}")
        rules.append({"name": f"rule_{index + 1}", **spelled, "regex": f"^{index + 1}: "})
    shown = plan.replace(rules=rules, layer_decay=None)
    shown._file = plan._file
    return shown, Model(tuple(Param(name, (0,)) for name in names))


def as_data(run: Run, with_parameters: bool = True) -> dict[str, Any]:
    era, step = run._era_at(None)
    rates, decays = era.next_rates(step), era.next_decays(step)
    parameters = {}
    for param in era.model.params if with_parameters else ():
        index, verdict = era.index_of[param.name], era.verdicts[param.name]
        parameters[param.name] = {
            "lr": rates[index],
            "weight_decay": decays[index],
            "peak": verdict.settings.peak,
            "frozen": era.groups[index].frozen(step),
            "group": era.groups[index].label,
            "kind": param.kind,
            "shape": list(param.shape),
            "aliases": list(param.aliases),
            "depth": verdict.exponent,
            "rules": {row: rule + 1 for row, rule in verdict.winners},
        }
    return {"step": step, "total": era.total, "rates": run.rates(), "parameters": parameters}
