"""`lrplan.torch.attach`: putting an optimizer that the user built under a plan."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

import torch
from torch import Tensor
from torch.optim import Optimizer

from lrplan._errors import PlanError, some
from lrplan._parameters.param import Model
from lrplan._plan.plan import PlanSource, PlanWithoutLr, load_with
from lrplan._run import Controller, Request, TotalLike, Units, interval_of, run_for
from lrplan._schedules.maths import whole_step
from lrplan.torch._binding import TorchBinding
from lrplan.torch._checkpoints.placeholders import COUNT_KEY
from lrplan.torch._checkpoints.stock import count_of
from lrplan.torch._checks import check_attachable, is_called_by
from lrplan.torch._combined import Combined, member_for, members_of, options_of
from lrplan.torch._obedience import warn_of_doubts
from lrplan.torch._optimizer import PlannedOptimizer, govern
from lrplan.torch._options import LEFT_BEHIND, ParamGroup, algorithm_of
from lrplan.torch._own_rates import OwnRates
from lrplan.torch._params.groups import ParamGroups
from lrplan.torch._params.names import (
    Modules,
    NamedModel,
    NamedTensor,
    entries_of,
    parts_of,
)
from lrplan.torch._params.parts import SET_BY_THE_RUN
from lrplan.torch._params.stages import Whole, describe_within
from lrplan.torch._ranks import edits_of
from lrplan.torch._several import combining
from lrplan.torch._trial import Conduct
from lrplan.torch._wrappers import pass_through, to_govern


def attach(
    optimizer: Optimizer | Sequence[Optimizer],
    model: NamedModel,
    plan: PlanSource,
    step: int | None = None,
    *,
    total: TotalLike = None,
    updates_per_epoch: float | None = None,
    samples_per_update: float | None = None,
    tokens_per_update: float | None = None,
    watch: bool = False,
    monitor: int | None = None,
    whole: Whole | None = None,
) -> PlannedOptimizer:
    """Put your own optimizer under a plan. It is changed in place and returned.

    Its moments are kept, and so are its groups, which are split only where the plan needs it. Keys
    that the plan leaves out keep each group's own value, `lr` too. A class from outside torch is
    first tried on scratch tensors, and refused if it would not apply the plan's rates.

    Args:
        optimizer: A torch optimizer without a scheduler, or a wrapper such as Lookahead. A list
            of optimizers gives a new one that steps them all, and is to be used in their place.
        model: A module, or a mapping of names to tensors or modules, that names all it trains.
        plan: A `Plan`, a mapping or a file's path.
        step: The number of updates already applied, for an optimizer that does not count them.
        total: The whole run: a number of updates, or a length like "3 epochs".
        updates_per_epoch: For lengths in epochs.
        samples_per_update: For lengths in samples, over all ranks and accumulation.
        tokens_per_update: For lengths in tokens, likewise.
        watch: Whether to follow edits to the plan's file while training.
        monitor: Measure every so many updates, from update 0, for `run.stats()`.
        whole: If `model` is a stage of a pipeline, the whole model: on the meta device, or as a
            mapping of names to shapes. The run covers all of it, and the optimizer the stage.

    Raises:
        PlanError: If the plan has a mistake, or the optimizer cannot obey it. Nothing changes then.

    Examples:
        >>> import torch
        >>> model = torch.nn.Linear(2, 2)
        >>> opt = attach(torch.optim.NAdam(model.parameters()), model, {"lr": 0.01})
        >>> opt.run.rates()
        {'default': 0.01}
    """
    units = Units.of(updates_per_epoch, samples_per_update, tokens_per_update)
    if isinstance(optimizer, Sequence) and len(optimizer) == 1:
        [optimizer] = optimizer
    with ExitStack() as stack:
        if isinstance(optimizer, Sequence):
            optimizer, conduct = stack.enter_context(combining(optimizer))
            inner: Optimizer = optimizer
        else:
            inner = to_govern(optimizer)
            conduct = check_attachable(inner)
        own = OwnRates(inner, conduct.reads)
        defaults = own.plan_defaults()
        plan = load_with(plan, defaults)
        own.check(plan)
        edits, interval = edits_of(plan, watch), interval_of(monitor)
        parts = parts_of(model)
        described, names = _describe(inner, entries_of(parts), own.peaks(plan), whole)
        if optimizer is not inner:
            described = replace(described, algorithm=type(optimizer).__name__)
        controller = Controller.start(Request.of(plan, total, units), described)
        controller.set_step(_count(inner) if step is None else whole_step(step))
        groups = ParamGroups(inner, names, attached=True)
        groups.is_stage = whole is not None
        groups.lists = _lists_of_names(inner, conduct)
        # Its LearningRateMonitor refuses names that repeat, as those of a split group would.
        in_lightning = is_called_by("lightning", "pytorch_lightning")
        groups.unique_names = in_lightning and "name" not in conduct.reads
        binding = TorchBinding(run_for(controller), groups, Modules(parts), type(inner), conduct)
        binding.edits, binding.meter.interval = edits, interval
        binding.plan_defaults = {"lr": None} if isinstance(plan, PlanWithoutLr) else defaults
        own.report(controller.era, names, has_lr="lr" in plan.model_fields_set)
        warn_of_doubts(conduct, groups, controller.era)
        _tidy(inner, conduct)
        govern(binding)
        if optimizer is not inner:
            pass_through(optimizer, binding)
    return optimizer  # type: ignore[return-value]


def _describe(
    optimizer: Optimizer, entries: dict[str, NamedTensor], peaks: list[float], within: Whole | None
) -> tuple[Model, list[list[str]]]:
    """The parameters as this optimizer has them, and its groups' names. It changes nothing."""
    groups, whole = optimizer.param_groups, describe_within(entries, within)
    names = _names_in(groups, {id(entry.tensor): name for name, entry in entries.items()})
    home = {name: index for index, members in enumerate(names) for name in members}
    option_sets = _option_sets(optimizer)
    algorithms = [algorithm_of(member_for(optimizer, group)) for group in groups]
    several = isinstance(optimizer, Combined)
    # Only other ranks know the groups of other stages. Here they are taken for the fastest one.
    fastest = max(home.values(), key=lambda at: peaks[at] if peaks else 0)
    home |= {param.name: fastest for param in whole.params if param.name not in entries}
    ours = home.keys() | {param.name for param in whole.params if param.frozen}
    return replace(
        whole,
        params=tuple(param for param in whole.params if param.name in ours),
        others=tuple(each for each in enumerate(whole.params) if each[1].name not in ours),
        algorithm="+".join(sorted(map(algorithm_of, members_of(optimizer)))),
        algorithms={name: algorithms[at] for name, at in home.items() if several},
        rates={name: peaks[at] for name, at in home.items() if peaks},
        decays={name: float(groups[at].get("weight_decay") or 0) for name, at in home.items()},
        option_sets={name: option_sets[at] for name, at in home.items() if option_sets[at]},
    ), names


def _lists_of_names(optimizer: Optimizer, conduct: Conduct) -> set[str]:
    """The keys under which groups list a name for each tensor. Such a list is split with them."""
    keys = {
        key
        for group in optimizer.param_groups
        for key, value in group.items()
        if isinstance(value, list) and len(value) == len(group["params"])
        if value and all(isinstance(name, str) for name in value)
    }
    return keys - options_of(optimizer) - _needless(optimizer, conduct)


def _needless(optimizer: Optimizer, conduct: Conduct) -> set[str]:
    # In a distributed checkpoint, `param_names` can come to describe other parameters.
    return {*LEFT_BEHIND, "param_names"} - options_of(optimizer) - set(conduct.reads)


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
    ignored = SET_BY_THE_RUN | {"param_names", "step"} | (LEFT_BEHIND - options_of(optimizer))
    seen: dict[str, int] = {}
    return [
        seen.setdefault(repr(sorted((k, v) for k, v in g.items() if k not in ignored)), len(seen))
        for g in optimizer.param_groups
    ]


def _count(optimizer: Optimizer) -> int:
    states = [state for state in optimizer.state.values() if isinstance(state, dict) and state]
    count = count_of(states, optimizer.param_groups)
    if count is not None:
        return count
    # Without momentum SGD leaves no trace, so a new one cannot be told from one that has trained.
    members = members_of(optimizer)
    keeps_nothing = all(
        isinstance(member, torch.optim.SGD) and not all(g["momentum"] for g in member.param_groups)
        for member in members
    )
    if states or keeps_nothing:
        raise PlanError(
            f"{type(members[0]).__name__} does not count its updates, so the plan cannot know "
            "where the run stands",
            "Pass step=, the number of updates already applied: 0 for a new run.",
        )
    return 0


def _tidy(optimizer: Optimizer, conduct: Conduct) -> None:
    for state in optimizer.state.values():
        if isinstance(state, dict):
            state.pop(COUNT_KEY, None)
    shared: set[int] = set()
    for group in optimizer.param_groups:
        for key in _needless(optimizer, conduct):
            group.pop(key, None)
        if isinstance(group["lr"], Tensor) and id(group["lr"]) in shared:
            group["lr"] = group["lr"].clone()  # groups inherit one default tensor
        shared.add(id(group["lr"]))
