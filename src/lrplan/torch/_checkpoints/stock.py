"""Taking over the state of an optimizer that ran without lrplan."""

from collections.abc import Iterable, Mapping
from typing import Any

from lrplan._checkpoints.state import damaged
from lrplan._errors import PlanError, some
from lrplan._run import Change, Controller
from lrplan.torch._combined import member_for
from lrplan.torch._options import INCIDENTAL, plan_name
from lrplan.torch._params.groups import ParamGroups

_BY_ATTACH = (
    "Build the optimizer as that run did, without its scheduler, load the checkpoint into it, and "
    "call lrplan.torch.attach(optimizer, model, plan{})."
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
    live: ParamGroups,
    groups: list[Mapping[str, Any]],
    names: dict[Any, str],
    moments: dict[str, dict[str, Any]],
) -> Change:
    known = controller.era.model.by_name
    on_load = controller.request.plan.on_load
    if not known.keys() & set(names.values()) and not (on_load and on_load.rename):
        fix = f"The model's look like {some(known)}. {_BY_ATTACH.format('')}"
        raise PlanError(
            f"none of the checkpoint's names, such as {some(names.values())}, is known", fix
        )
    step = count_of(moments.values(), groups)
    try:
        rates = [None if group["lr"] is None else float(group["lr"]) for group in groups]
    except (KeyError, TypeError, ValueError, RuntimeError):
        raise damaged("a group's rate is missing, or is no number") from None
    had = {names[key]: rate for g, rate in zip(groups, rates, strict=True) for key in g["params"]}
    change = controller.started_at(step or 0, had)
    _check_algorithms(live, change, groups, names)
    if step is None and (moments or "dampening" in groups[0]):  # plain SGD leaves no trace
        reason = "this checkpoint does not say how many updates were applied"
        raise PlanError(reason, _BY_ATTACH.format(", step=..."))
    return change


def _check_algorithms(
    live: ParamGroups, change: Change, groups: list[Mapping[str, Any]], names: dict[Any, str]
) -> None:
    """Only the keys of a saved group tell which optimizer wrote it."""
    saved = {change.owner(names[key]): group for group in groups for key in group["params"]}
    for members, ours in zip(live.names, live.optimizer.param_groups, strict=True):
        member = member_for(live.optimizer, ours)
        needed = member.defaults.keys() - INCIDENTAL - {"maximize", "input_axes"}
        algorithm = change.timeline.era.algorithm_of(members[0])
        if misfits := [
            name
            for name in members
            if name in saved
            and (
                needed - saved[name].keys()
                or plan_name(type(member), saved[name]) != plan_name(type(member), ours)
                or "rate_in_momentum" in algorithm
            )
        ]:
            raise PlanError(
                f"this checkpoint is not of {algorithm}, which is to train {some(misfits)}",
                "Resume with the optimizer that wrote it, or give them fresh moments with "
                "`on_load: {reset: [...]}`.",
            )
