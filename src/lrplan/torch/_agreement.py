"""Whether each group's class is the algorithm that the plan names, and can take its options."""

from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer

from lrplan._errors import KeyPath, PlanError, some, within
from lrplan._run import Era, Group
from lrplan.torch._combined import Combined, member_for
from lrplan.torch._muon.layouts import layout_for
from lrplan.torch._options import in_torch, key_of, plan_name
from lrplan.torch._params.groups import ParamGroups


def check_algorithms(groups: ParamGroups, era: Era) -> None:
    live = groups.optimizer.param_groups
    with era.request.plan._located():
        for index, shares in groups.shares(era).items():
            for source, names in shares:
                if groups.attached:
                    member = member_for(groups.optimizer, live[source])
                    _check_attached(member, live[source], era, era.groups[index], names)
                else:
                    _check_built(groups, era, era.groups[index], names)


def _check_built(groups: ParamGroups, era: Era, planned: Group, names: list[str]) -> None:
    optimizer, algorithm = groups.optimizer, planned.optimizer._algorithm
    if isinstance(optimizer, Combined):
        built = [*optimizer.members]
    else:
        built = [each.optimizer._algorithm for each in groups.planned[:1]] or [algorithm]
    if algorithm not in built:
        raise PlanError(
            f"{some(names)} would need {algorithm}, but this optimizer was built for "
            f"{' and '.join(built)}",
            "Build a new one from the model as it is now, and load this one's state into it.",
        )
    if algorithm == "muon":
        with within(*_written_at(era, names[0])):
            for name in names:
                axes = vars(planned.optimizer)["input_axes"]
                layout_for(name, era.model.by_name[name].shape, axes, groups.layouts)


def _check_attached(
    member: Optimizer, group: Mapping[str, Any], era: Era, planned: Group, names: list[str]
) -> None:
    kind, wanted = type(member), planned.optimizer._algorithm
    mine = plan_name(kind, group) or kind.__name__
    if wanted != mine and (named := [name for name in names if _written_at(era, name)]):
        if wanted == mine.lower():
            mine = f"{kind.__module__}.{kind.__name__}, whose options may mean other things"
        raise PlanError(
            f"is {wanted}, but the optimizer that was attached is {mine}, for {some(named)}",
            "Remove the key, or make the two agree.",
            _written_at(era, named[0]),
        )
    for option in in_torch(planned.optimizer._written()):
        if key_of(option) not in group:
            reason = f"cannot be honoured, as the attached {kind.__name__} has no such option"
            path = (*_written_at(era, names[0]), planned.optimizer.name, option)
            raise PlanError(reason, "Remove it, or use lrplan.torch.optimizer.", path)
    if planned.has_decay and "weight_decay" not in group:
        raise PlanError(f"cannot be honoured, as {mine} has none", "Remove it.", ("weight_decay",))


def _written_at(era: Era, name: str) -> KeyPath:
    """Where the plan names this parameter's optimizer, if it does."""
    plan = era.request.plan
    if any(rule.optimizer for rule in plan.rules):
        rule = dict(era.resolutions[name].winners).get("optimizer")
        if rule is not None:
            return ("rules", rule, "optimizer")
    return ("optimizer",) if "optimizer" in plan.model_fields_set else ()
