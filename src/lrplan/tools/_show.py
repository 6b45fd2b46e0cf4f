"""What a plan gives a model, before any training."""

from typing import Any

from lrplan._errors import warn
from lrplan._parameters.param import Model, Param
from lrplan._plan.plan import Plan, PlanSource, load
from lrplan._plan.rule import SELECTORS
from lrplan._record import flow
from lrplan._run import Run, TotalLike, controller_of
from lrplan._schedules.maths import whole_step
from lrplan.tools._models import model_of


def show(
    plan: PlanSource,
    model: Any = None,
    *,
    at: int = 0,
    total: TotalLike = None,
    **units: Any,
) -> Run:
    """The plan's run at update `at`, which displays as the table.

    Without a model, each rule is shown alone.

    Args:
        plan: A `Plan`, a mapping or a file's path.
        model: A model, or a weights file, a folder, a Hugging Face name or `module:factory`.
        at: The update to show.
        total: The whole run: a number of updates, or a length like "3 epochs".
        **units: `updates_per_epoch`, `samples_per_update` and `tokens_per_update`.

    Raises:
        PlanError: If the plan has a mistake, or does not fit the model.

    >>> show({"lr": 1, "schedule": "linear"}, {"w": (4, 4)}, at=5, total=10).lr("w")
    0.5
    """
    plan = load(plan)
    plan, params = _without_a_model(plan) if model is None else (plan, model_of(model))
    run = Run(plan, params, total, **units)
    controller_of(run).set_step(whole_step(at))
    return run


def _without_a_model(plan: Plan) -> tuple[Plan, Model]:
    """A stand-in parameter for each rule, and one for what no rule selects."""
    if plan.rules or plan.layer_decay or plan.thaw:
        warn(
            "without a model no pattern is checked, each rule is shown alone, and layer "
            f"decay {'and thaw are' if plan.thaw else 'is'} left out"
        )
    names = ["other parameters" if plan.rules else "all parameters"]
    rules = []
    for index, rule in enumerate(plan.rules):
        spelled = rule._spelled()
        selectors = {key: spelled.pop(key) for key in SELECTORS if key in spelled}
        names.append(f"{index + 1}: {flow(selectors)[1:-1] or 'everything'}")
        rules.append({"name": f"rule_{index + 1}", **spelled, "regex": f"^{index + 1}: "})
    shown = plan.replace(rules=rules, layer_decay=None, thaw=None, freeze_stats=None)
    shown._file = plan._file
    return shown, Model(tuple(Param(name, (0,)) for name in names))


def as_data(run: Run, with_parameters: bool = True) -> dict[str, Any]:
    era, step = controller_of(run).era, run.step
    rates, decays = era.next_rates(step), era.next_decays(step)
    parameters = {}
    for param in era.model.params if with_parameters else ():
        index, resolution = era.index_of[param.name], era.resolutions[param.name]
        parameters[param.name] = {
            "lr": rates[index],
            "weight_decay": decays[index],
            "peak": era.groups[index].peak,
            "frozen": era.groups[index].frozen(step),
            "group": era.groups[index].label,
            "kind": param.kind,
            "shape": list(param.shape),
            "aliases": list(param.aliases),
            "depth": resolution.depth,
            **({"role": resolution.role} if resolution.role else {}),
            "rules": {key: rule + 1 for key, rule in resolution.winners},
        }
    return {"step": step, "total": era.total, "rates": run.rates(), "parameters": parameters}
