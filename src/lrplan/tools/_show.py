"""What a plan gives a model, before any training."""

from typing import Any

from lrplan._errors import warn, within
from lrplan._plan.overrides import Overrides
from lrplan._plan.plan import Plan, PlanSource
from lrplan._record import spell
from lrplan._run import Era, Run, TotalLike, controller_of
from lrplan._schedules.lengths import parse_length
from lrplan._schedules.maths import whole_step
from lrplan.tools._keys import KeyLike, Keys
from lrplan.tools._models import model_of
from lrplan.tools._plans import plan_in, without_a_model


def show(
    plan: PlanSource,
    model: Any = None,
    *,
    at: int | str = 0,
    total: TotalLike = None,
    key: KeyLike = None,
    overrides: Overrides | None = None,
    **units: Any,
) -> Run:
    """The plan's run at update `at`, which displays as the table.

    Without a model, each rule is shown alone.

    Args:
        plan: A `Plan`, a mapping or a file's path.
        model: A model, or a weights file, a folder, a Hugging Face name or `module:factory`.
        at: The update to show, or a length from the start like "50%" or "3 epochs".
        total: The whole run: a number of updates, or a length like "3 epochs".
        key: Where in a config the plan lies, or which of a file's models is meant; or both.
        overrides: Dotted paths to set in the plan, as for `lrplan.load`.
        **units: `updates_per_epoch`, `samples_per_update` and `tokens_per_update`.

    Raises:
        PlanError: If the plan has a mistake, or does not fit the model.

    Examples:
        >>> show({"lr": 1, "schedule": "linear"}, {"w": (4, 4)}, at="50%", total=10).lr("w")
        0.5
    """
    plan = plan_in(plan, keys := Keys(key), overrides)
    params = None if model is None else model_of(model, keys)
    keys.check_all_were_used()
    if params is None:
        _say_what_is_left_out(plan)
        rest = "other parameters" if plan.rules else "all parameters"
        [plan], params = without_a_model(plan, rest=rest)
    run = Run(plan, params, total, **units)
    controller_of(run).set_step(step_at(at, controller_of(run).era))
    return run


def step_at(at: int | str, era: Era) -> int:
    with within("at"):
        if not isinstance(at, str) or at.startswith("-"):
            return whole_step(at)
        return era.frame(0).after(0, parse_length(at))


def _say_what_is_left_out(plan: Plan) -> None:
    width = plan.tuned_at and plan.tuned_at.width
    asked = {"layer decay": plan.layer_decay, "thaw": plan.thaw, "tuned_at's width": width}
    said = ["no pattern is checked, and each rule is shown alone"] if plan.rules else []
    if left_out := [what for what, is_asked in asked.items() if is_asked]:
        said.append(f"{' and '.join(left_out)} {'are' if left_out[1:] else 'is'} left out")
    if said:
        warn(f"without a model {'; '.join(said)}")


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
            "optimizer": spell(era.groups[index].optimizer),
            "kind": param.kind,
            "shape": list(param.shape),
            "aliases": list(param.aliases),
            "depth": resolution.depth,
            **({"role": resolution.role} if resolution.role else {}),
            "rules": {key: rule + 1 for key, rule in resolution.winners},
        }
    return {"step": step, "total": era.total, "rates": run.rates(), "parameters": parameters}
