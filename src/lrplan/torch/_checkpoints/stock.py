"""Taking over the state of an optimizer that ran without lrplan."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch.optim import Optimizer

from lrplan._checkpoints.state import damaged
from lrplan._errors import PlanError, some
from lrplan._run import Change, Controller
from lrplan.torch._options import INCIDENTAL, plan_name
from lrplan.torch._step.stepper import Stepper

_BY_ATTACH = (
    "Build the optimizer as that run did, load the checkpoint into it, and call "
    "lrplan.torch.attach(optimizer, model, plan{})."
)


def no_names() -> PlanError:
    return PlanError(
        "this checkpoint has no parameter names, and matching by position could swap moments",
        _BY_ATTACH.format(""),
    )


def count_of(
    states: Iterable[Mapping[str, Any]], groups: Iterable[Mapping[str, Any]]
) -> int | None:
    """The updates that an optimizer has applied, if it counts them."""
    counts = [int(holder["step"]) for holder in (*states, *groups) if "step" in holder]
    return max(counts, default=None)


def take_over(
    controller: Controller,
    optimizer: Optimizer,
    stepper: Stepper,
    groups: list[Mapping[str, Any]],
    names: dict[Any, str],
    moments: dict[str, dict[str, Any]],
) -> Change:
    known = controller.era.model.by_name
    mine = plan_name(stepper.stock, optimizer.param_groups[0])
    if (
        optimizer.defaults.keys() - INCIDENTAL - {"maximize"} - groups[0].keys()
        or plan_name(stepper.stock, groups[0]) != mine
        or stepper.rate_in_momentum
    ):
        raise PlanError(
            f"this checkpoint is not of {controller.era.algorithm}",
            "Resume with the optimizer that wrote it.",
        )
    on_load = controller.request.plan.on_load
    if not known.keys() & set(names.values()) and not (on_load and on_load.rename):
        fix = f"The model's look like {some(known)}. {_BY_ATTACH.format('')}"
        raise PlanError(
            f"none of the checkpoint's names, such as {some(names.values())}, is known", fix
        )
    step = count_of(moments.values(), groups)
    if step is None and (moments or mine == "sgd"):
        reason = "this checkpoint does not say how many updates were applied"
        raise PlanError(reason, _BY_ATTACH.format(", step=..."))
    try:
        rates = [None if group["lr"] is None else float(group["lr"]) for group in groups]
    except (KeyError, TypeError, ValueError, RuntimeError):
        raise damaged("a group's rate is missing, or is no number") from None
    had = {names[key]: rate for g, rate in zip(groups, rates, strict=True) for key in g["params"]}
    return controller.started_at(step or 0, had)
