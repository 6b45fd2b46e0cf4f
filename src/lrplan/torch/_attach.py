"""`lrplan.torch.attach`: putting an optimizer that the user built under a plan."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lrplan._errors import PlanError, some
from lrplan._parameters.param import Model
from lrplan._plan.plan import Plan, PlanSource, load_with
from lrplan._run.brief import TotalLike
from lrplan._run.run import Run
from lrplan._schedules.maths import whole_step
from lrplan.torch._algorithms import Group, plan_name
from lrplan.torch._build import check_watchable
from lrplan.torch._driver import Driver
from lrplan.torch._dummy import COUNT_KEY
from lrplan.torch._governed import Governed, govern
from lrplan.torch._groups import RUN_KEY, Groups
from lrplan.torch._names import Modules, NamedModel, entries_of, parts_of
from lrplan.torch._stock import count_of

# What schedulers leave behind in groups, and would mislead once the groups are new.
_LEFT_BEHIND = ("initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "lr_scale")
_NOT_OPTIONS = {"params", "param_names", "lr", "weight_decay", "name", "step", RUN_KEY}
_IGNORES_RATES = {
    torch.optim.Rprop: "Rprop reads its rate only at the first update",
    torch.optim.ASGD: "ASGD applies each rate one update late, and decays it by itself",
}


def attach(
    optimizer: Optimizer,
    model: NamedModel,
    plan: PlanSource,
    step: int | None = None,
    *,
    total: TotalLike = None,
    updates_per_epoch: float | None = None,
    samples_per_update: float | None = None,
    tokens_per_update: float | None = None,
    watch: bool = False,
) -> Governed:
    """Put your own optimizer, of any class, under a plan. It is regrouped in place and returned.

    Its moments are kept, and so are its values for the keys that the plan leaves out. `step` is
    the number of updates already applied, for an optimizer that does not count them.

    >>> import torch
    >>> model = torch.nn.Linear(2, 2)
    >>> opt = attach(torch.optim.NAdam(model.parameters()), model, {"lr": 0.01})
    >>> opt.run.rates()
    {'default': 0.01}
    """
    _check_attachable(optimizer)
    groups = optimizer.param_groups
    defaults = _rate_of(groups)
    plan = load_with(plan, defaults)
    check_watchable(plan, watch)
    _check_scales(groups, plan)
    parts = parts_of(model)
    entries = entries_of(parts)
    names = _names_in(groups, {id(entry.tensor): name for name, entry in entries.items()})
    home = {name: index for index, members in enumerate(names) for name in members}
    variants = _variants(optimizer)
    params = [entry.param() for entry in entries.values()]
    ours = home.keys() | {param.name for param in params if param.frozen}
    described = Model(
        tuple(param for param in params if param.name in ours),
        others=tuple(each for each in enumerate(params) if each[1].name not in ours),
        algorithm=_algorithm(optimizer),
        decays={name: float(groups[at].get("weight_decay") or 0) for name, at in home.items()},
        variants={name: variants[at] for name, at in home.items() if variants[at]},
    )
    run = Run(
        plan,
        described,
        total,
        updates_per_epoch=updates_per_epoch,
        samples_per_update=samples_per_update,
        tokens_per_update=tokens_per_update,
    )
    run._timeline.step = _count(optimizer) if step is None else whole_step(step)
    driver = Driver(run, Groups(optimizer, names), Modules(parts))
    driver.plan_defaults = defaults
    if watch:
        driver.watch()
    _tidy(optimizer)
    return govern(driver)


def _check_attachable(optimizer: Any) -> None:
    kind = type(optimizer).__name__
    if not isinstance(optimizer, Optimizer) or any(
        isinstance(vars(optimizer).get(key), Optimizer)
        for key in ("optimizer", "_optimizer", "optim", "base_optimizer")
    ):
        raise PlanError(
            f"{kind} is a wrapper or an engine, or no torch optimizer; its updates would "
            "bypass the plan",
            "Attach the plan to the optimizer itself, before anything wraps it. Engines that "
            "replace the optimizer, such as DeepSpeed, cannot be used.",
        )
    if isinstance(optimizer, Governed):
        raise PlanError("this optimizer obeys a plan already", "Use optimizer.run.change(plan).")
    if "step" in vars(optimizer):
        raise PlanError(
            "a scheduler or a wrapper has taken hold of this optimizer's `step`, and "
            "would bypass the plan",
            "The plan replaces the scheduler: build none. To take over its run, load the saved "
            "state into a new optimizer and attach that.",
        )
    reason = next(
        (why for base, why in _IGNORES_RATES.items() if isinstance(optimizer, base)), None
    )
    if any(g.get("lr") is None or g.get("relative_step") for g in optimizer.param_groups):
        reason = f"this {kind} computes its own rates"
    if reason:
        fix = "Use another optimizer; for transformers' Adafactor, pass relative_step=False."
        raise PlanError(f"{reason}, so it cannot obey a plan", fix)


def _rate_of(groups: list[Group]) -> dict[str, float]:
    """The optimizer's own rate, for a plan that gives none, if there is no doubt what it is."""
    rates = {float(group[key]) for group in groups for key in ("lr", "initial_lr") if key in group}
    return {"lr": rates.pop()} if len(rates) == 1 else {}


def _check_scales(groups: list[Group], plan: Plan) -> None:
    scales = plan.layer_decay or any("lr" in rule._rows() for rule in plan.rules)
    if not scales and any(group.get("lr_scale", 1) != 1 for group in groups):
        raise PlanError(
            "the optimizer's groups have an `lr_scale`, as timm's layer decay sets, and the plan "
            "would drop it",
            "Write it in the plan, as `layer_decay` or as rules with `lr_mult`.",
        )


def _names_in(groups: list[Group], name_of: dict[int, str]) -> list[list[str]]:
    tensors = [tensor for group in groups for tensor in group["params"]]
    if strangers := [str(tuple(t.shape)) for t in tensors if id(t) not in name_of]:
        raise PlanError(
            "the optimizer holds tensors that the model does not, with the shapes "
            f"{some(strangers)}",
            'Pass a mapping that names them all, like {"model": model, "scale": tensor}. Build '
            "the optimizer after fully_shard.",
        )
    return [[name_of[id(tensor)] for tensor in group["params"]] for group in groups]


def _variants(optimizer: Optimizer) -> list[int]:
    """For each group, a number that is equal where the options are."""
    ignored = _NOT_OPTIONS | (set(_LEFT_BEHIND) - optimizer.defaults.keys())
    seen: dict[str, int] = {}
    return [
        seen.setdefault(repr(sorted((k, v) for k, v in g.items() if k not in ignored)), len(seen))
        for g in optimizer.param_groups
    ]


def _algorithm(optimizer: Optimizer) -> str:
    stock = type(optimizer)
    name = plan_name(stock, optimizer.param_groups[0])
    return name if name and stock.__module__.startswith("torch.") else stock.__name__


def _count(optimizer: Optimizer) -> int:
    states = [state for state in optimizer.state.values() if isinstance(state, dict) and state]
    count = count_of(states, optimizer.param_groups)
    if count is not None:
        return count
    # Without momentum SGD leaves no trace, so a new one cannot be told from one that has trained.
    keeps_nothing = isinstance(optimizer, torch.optim.SGD) and not all(
        group["momentum"] for group in optimizer.param_groups
    )
    if states or keeps_nothing:
        raise PlanError(
            f"{type(optimizer).__name__} does not count its updates, so the plan cannot know "
            "where the run stands",
            "Pass step=, the number of updates already applied: 0 for a new run.",
        )
    return 0


def _tidy(optimizer: Optimizer) -> None:
    for state in optimizer.state.values():
        if isinstance(state, dict):
            state.pop(COUNT_KEY, None)
    shared: set[int] = set()
    for group in optimizer.param_groups:
        for key in set(_LEFT_BEHIND) - optimizer.defaults.keys():
            group.pop(key, None)
        if isinstance(group["lr"], Tensor) and id(group["lr"]) in shared:
            group["lr"] = group["lr"].clone()  # groups inherit one default tensor
        shared.add(id(group["lr"]))
