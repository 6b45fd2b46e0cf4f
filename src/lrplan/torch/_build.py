"""`lrplan.torch.optimizer`."""

from torch import Tensor
from torch.optim import Optimizer

from lrplan._plan.optimizers import AdamW
from lrplan._plan.plan import PlanSource, load
from lrplan._run import Controller, Era, Request, TotalLike, Units, interval_of, run_for
from lrplan.torch._binding import TorchBinding
from lrplan.torch._combined import Combined, members_of
from lrplan.torch._muon.layouts import layouts_of
from lrplan.torch._optimizer import PlannedOptimizer, govern
from lrplan.torch._options import Muon, build
from lrplan.torch._params.groups import ParamGroups
from lrplan.torch._params.names import Modules, NamedModel, entries_of, parts_of
from lrplan.torch._params.stages import Whole, describe_within
from lrplan.torch._ranks import edits_of
from lrplan.torch._trial import Conduct


def optimizer(
    model: NamedModel,
    plan: PlanSource,
    total: TotalLike = None,
    *,
    updates_per_epoch: float | None = None,
    samples_per_update: float | None = None,
    tokens_per_update: float | None = None,
    watch: bool = False,
    monitor: int | None = None,
    whole: Whole | None = None,
) -> PlannedOptimizer:
    """The plan's optimizer: an instance of the stock class, with a `.run` and no scheduler.

    A plan with several algorithms, such as Muon beside AdamW, still gives one `Optimizer`.

    Args:
        model: A module, or a mapping of names to tensors or modules.
        plan: A `Plan`, a mapping or a file's path.
        total: The whole run: a number of updates, or a length like "3 epochs".
        updates_per_epoch: For lengths in epochs.
        samples_per_update: For lengths in samples, over all ranks and accumulation.
        tokens_per_update: For lengths in tokens, likewise.
        watch: Whether to follow edits to the plan's file while training.
        monitor: Measure every so many updates, from update 0, for `run.stats()`.
        whole: If `model` is a stage of a pipeline, the whole model: on the meta device, or as a
            mapping of names to shapes. The run covers all of it, and the optimizer the stage.

    Raises:
        PlanError: If the plan has a mistake, or does not fit the model.

    Examples:
        >>> import torch
        >>> opt = optimizer(torch.nn.Linear(2, 2), {"lr": 0.1, "schedule": {"warmup": 4}})
        >>> isinstance(opt, torch.optim.AdamW), opt.run.lr("weight")
        (True, 0.025)
    """
    plan = load(plan)
    edits, interval = edits_of(plan, watch), interval_of(monitor)
    parts = parts_of(model)
    entries = entries_of(parts)
    described = describe_within(entries, whole)
    units = Units.of(updates_per_epoch, samples_per_update, tokens_per_update)
    controller = Controller.start(Request.of(plan, total, units), described)
    trained = (p.name for p in described.params if not p.frozen)
    tensors = {name: entries[name].tensor for name in trained if name in entries}
    stock = _stock_for(controller.era, tensors)
    groups = ParamGroups(stock, [list(tensors)], attached=False)
    groups.is_stage = whole is not None
    if any(isinstance(member, Muon) for member in members_of(stock)):
        groups.layouts = layouts_of(entries)
    binding = TorchBinding(run_for(controller), groups, Modules(parts), type(stock), Conduct())
    binding.edits, binding.meter.interval = edits, interval
    return govern(binding)


def _stock_for(era: Era, tensors: dict[str, Tensor]) -> Optimizer:
    """One class if one algorithm serves all that train, and all that may be added later."""
    plan, weights = era.request.plan, list(tensors.values())
    named = [*era.optimizers.values()]
    some_are_left_out = any(param.frozen for param in era.model.params)
    for rule in plan.rules:
        if rule.optimizer and (rule.optional or some_are_left_out):
            named.append(rule.optimizer._over(plan.optimizer))
    if some_are_left_out:
        named += [plan.optimizer, *([AdamW()] if plan.optimizer.name == "muon" else [])]
    members = {
        algorithm: build(algorithm, weights) for algorithm in sorted({o._algorithm for o in named})
    }
    if len(members) == 1:
        return members.popitem()[1]
    return Combined(members, [{"params": weights, "lr": 0.0}])
