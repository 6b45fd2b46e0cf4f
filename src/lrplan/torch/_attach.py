"""`lrplan.torch.attach`: putting an optimizer that the user built under a plan."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.optim import Optimizer

from lrplan._errors import PlanError, some
from lrplan._parameters.param import Model
from lrplan._plan.plan import PlanSource, load_with
from lrplan._run import Controller, Request, TotalLike, Units, run_for
from lrplan._schedules.maths import whole_step
from lrplan.torch._binding import TorchBinding
from lrplan.torch._checkpoints.placeholders import COUNT_KEY
from lrplan.torch._checkpoints.stock import count_of
from lrplan.torch._checks import check_attachable, check_scales
from lrplan.torch._optimizer import PlannedOptimizer, govern
from lrplan.torch._options import ParamGroup, plan_name
from lrplan.torch._params.groups import RUN_KEY, ParamGroups
from lrplan.torch._params.names import (
    Modules,
    NamedModel,
    NamedTensor,
    describe,
    entries_of,
    parts_of,
)
from lrplan.torch._ranks import edits_of

# What schedulers leave behind in groups, and would mislead once the groups are new.
_LEFT_BEHIND = ("initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "lr_scale")
_NOT_OPTIONS = {"params", "param_names", "lr", "weight_decay", "name", "step", RUN_KEY}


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
) -> PlannedOptimizer:
    """Put your own optimizer, of any class, under a plan. It is regrouped in place and returned.

    Its moments are kept, and so are its values for the keys that the plan leaves out.

    Args:
        optimizer: A torch optimizer that no scheduler or wrapper has taken hold of.
        model: A module, or a mapping of names to tensors or modules, that names all it trains.
        plan: A `Plan`, a mapping or a file's path.
        step: The number of updates already applied, for an optimizer that does not count them.
        total: The whole run: a number of updates, or a length like "3 epochs".
        updates_per_epoch: For lengths in epochs.
        samples_per_update: For lengths in samples, over all ranks and accumulation.
        tokens_per_update: For lengths in tokens, likewise.
        watch: Whether to follow edits to the plan's file while training.

    Raises:
        PlanError: If the plan has a mistake, or the optimizer cannot obey it. Nothing changes then.

    >>> import torch
    >>> model = torch.nn.Linear(2, 2)
    >>> opt = attach(torch.optim.NAdam(model.parameters()), model, {"lr": 0.01})
    >>> opt.run.rates()
    {'default': 0.01}
    """
    check_attachable(optimizer)
    defaults = _rate_of(optimizer.param_groups)
    plan = load_with(plan, defaults)
    edits = edits_of(plan, watch)
    check_scales(optimizer.param_groups, plan)
    parts = parts_of(model)
    described, names = _describe(optimizer, entries_of(parts))
    units = Units.of(updates_per_epoch, samples_per_update, tokens_per_update)
    controller = Controller.start(Request.of(plan, total, units), described)
    controller.set_step(_count(optimizer) if step is None else whole_step(step))
    groups = ParamGroups(optimizer, names)
    binding = TorchBinding(run_for(controller), groups, Modules(parts), type(optimizer))
    binding.edits, binding.plan_defaults = edits, defaults
    _tidy(optimizer)
    return govern(binding)


def _describe(
    optimizer: Optimizer, entries: dict[str, NamedTensor]
) -> tuple[Model, list[list[str]]]:
    """The parameters as this optimizer has them, and its groups' names. It changes nothing."""
    groups, whole = optimizer.param_groups, describe(entries)
    names = _names_in(groups, {id(entry.tensor): name for name, entry in entries.items()})
    home = {name: index for index, members in enumerate(names) for name in members}
    option_sets = _option_sets(optimizer)
    ours = home.keys() | {param.name for param in whole.params if param.frozen}
    return replace(
        whole,
        params=tuple(param for param in whole.params if param.name in ours),
        others=tuple(each for each in enumerate(whole.params) if each[1].name not in ours),
        algorithm=_algorithm(optimizer),
        decays={name: float(groups[at].get("weight_decay") or 0) for name, at in home.items()},
        option_sets={name: option_sets[at] for name, at in home.items() if option_sets[at]},
    ), names


def _rate_of(groups: list[ParamGroup]) -> dict[str, float]:
    """The optimizer's own rate, for a plan that gives none, if there is no doubt what it is."""
    rates = {float(group[key]) for group in groups for key in ("lr", "initial_lr") if key in group}
    return {"lr": rates.pop()} if len(rates) == 1 else {}


def _names_in(groups: list[ParamGroup], name_of: dict[int, str]) -> list[list[str]]:
    tensors = [tensor for group in groups for tensor in group["params"]]
    if strangers := [str(tuple(t.shape)) for t in tensors if id(t) not in name_of]:
        raise PlanError(
            "the optimizer holds tensors that the model does not, with the shapes "
            f"{some(strangers)}",
            'Pass a mapping that names them all, like {"model": model, "scale": tensor}. Build '
            "the optimizer after fully_shard.",
        )
    return [[name_of[id(tensor)] for tensor in group["params"]] for group in groups]


def _option_sets(optimizer: Optimizer) -> list[int]:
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
