"""`lrplan.torch.optimizer`."""

from __future__ import annotations

from lrplan._errors import PlanError
from lrplan._parameters.param import Model
from lrplan._plan.plan import Plan, PlanSource, load
from lrplan._run.brief import TotalLike
from lrplan._run.run import Run
from lrplan.torch._algorithms import build
from lrplan.torch._driver import Driver
from lrplan.torch._governed import Governed, govern
from lrplan.torch._groups import Groups
from lrplan.torch._names import Modules, NamedModel, entries_of, parts_of


def optimizer(
    model: NamedModel,
    plan: PlanSource,
    total: TotalLike = None,
    *,
    updates_per_epoch: float | None = None,
    samples_per_update: float | None = None,
    tokens_per_update: float | None = None,
    watch: bool = False,
) -> Governed:
    """The plan's optimizer over a module, or over a mapping of names to tensors or modules.

    There is no scheduler to step. `watch=True` follows edits to the plan's file.

    >>> import torch
    >>> opt = optimizer(torch.nn.Linear(2, 2), {"lr": 0.1, "schedule": {"warmup": 4}})
    >>> isinstance(opt, torch.optim.AdamW), opt.run.lr("weight")
    (True, 0.025)
    """
    plan = load(plan)
    check_watchable(plan, watch)
    parts = parts_of(model)
    entries = entries_of(parts)
    run = Run(
        plan,
        Model(tuple(entry.param() for entry in entries.values())),
        total,
        updates_per_epoch=updates_per_epoch,
        samples_per_update=samples_per_update,
        tokens_per_update=tokens_per_update,
    )
    tensors = {p.name: entries[p.name].tensor for p in run._model.params if not p.frozen}
    stock = build(plan.optimizer.name, list(tensors.values()))
    driver = Driver(run, Groups(stock, [list(tensors)]), Modules(parts))
    if watch:
        driver.watch()
    return govern(driver)


def check_watchable(plan: Plan, watch: bool) -> None:
    if watch and not plan._file:
        raise PlanError("watch=True needs a file to watch", "Pass the plan as a path.")
