"""`lrplan.torch.optimizer`."""

from lrplan._plan.plan import PlanSource, load
from lrplan._run import Controller, Request, TotalLike, Units, interval_of, run_for
from lrplan.torch._binding import TorchBinding
from lrplan.torch._optimizer import PlannedOptimizer, govern
from lrplan.torch._options import build
from lrplan.torch._params.groups import ParamGroups
from lrplan.torch._params.names import Modules, NamedModel, describe, entries_of, parts_of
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
) -> PlannedOptimizer:
    """The plan's optimizer: an instance of the stock class, with a `.run` and no scheduler.

    Args:
        model: A module, or a mapping of names to tensors or modules.
        plan: A `Plan`, a mapping or a file's path.
        total: The whole run: a number of updates, or a length like "3 epochs".
        updates_per_epoch: For lengths in epochs.
        samples_per_update: For lengths in samples, over all ranks and accumulation.
        tokens_per_update: For lengths in tokens, likewise.
        watch: Whether to follow edits to the plan's file while training.
        monitor: Measure every so many updates, from update 0, for `run.stats()`.

    Raises:
        PlanError: If the plan has a mistake, or does not fit the model.

    >>> import torch
    >>> opt = optimizer(torch.nn.Linear(2, 2), {"lr": 0.1, "schedule": {"warmup": 4}})
    >>> isinstance(opt, torch.optim.AdamW), opt.run.lr("weight")
    (True, 0.025)
    """
    plan = load(plan)
    edits, interval = edits_of(plan, watch), interval_of(monitor)
    parts = parts_of(model)
    entries = entries_of(parts)
    described = describe(entries)
    units = Units.of(updates_per_epoch, samples_per_update, tokens_per_update)
    controller = Controller.start(Request.of(plan, total, units), described)
    tensors = {p.name: entries[p.name].tensor for p in described.params if not p.frozen}
    stock = build(controller.era.optimizer.name, list(tensors.values()))
    groups = ParamGroups(stock, [list(tensors)], attached=False)
    binding = TorchBinding(run_for(controller), groups, Modules(parts), type(stock), Conduct())
    binding.edits, binding.meter.interval = edits, interval
    return govern(binding)
