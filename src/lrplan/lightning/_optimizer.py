"""`lrplan.lightning.optimizer`."""

import functools
from pathlib import Path
from typing import Any

import lrplan.torch
from lrplan._errors import PlanError
from lrplan._plan.plan import PlanSource, load
from lrplan._run import TotalLike
from lrplan.lightning._checks import check_trainer, is_a
from lrplan.lightning._fit import Fit
from lrplan.torch._checkpoints.sharded import is_distributed_checkpoint, load_sharded
from lrplan.torch._optimizer import PlannedOptimizer, binding_of
from lrplan.torch._params.names import NamedModel, parts_of


def optimizer(
    module: Any,
    plan: PlanSource,
    model: NamedModel | None = None,
    *,
    total: TotalLike = None,
    updates_per_epoch: float | None = None,
    samples_per_update: float | None = None,
    tokens_per_update: float | None = None,
    watch: bool = False,
    monitor: int | None = None,
) -> PlannedOptimizer:
    """An optimizer to return from `configure_optimizers`, over the module or its part `model`.

    The trainer supplies `total` and the units that are not given, all but tokens.

    Args:
        module: The LightningModule, that is, `self`.
        plan: A `Plan`, a mapping or a file's path.
        model: The part to train, if not the whole module; as `lrplan.torch.optimizer` takes it.
        total: The whole run: a number of updates, or a length like "3 epochs".
        updates_per_epoch: For lengths in epochs.
        samples_per_update: For lengths in samples, over all ranks and accumulation.
        tokens_per_update: For lengths in tokens, likewise.
        watch: Whether to follow edits to the plan's file while training.
        monitor: Measure every so many updates, from update 0, and send the figures to the loggers.

    Raises:
        PlanError: If the plan has a mistake, there is no trainer yet, or the trainer has a
            callback that sets rates.
    """
    plan = load(plan)
    trainer = getattr(module, "_trainer", None)
    if trainer is None:
        raise PlanError("the module has no trainer yet", "Call this in `configure_optimizers`.")
    check_trainer(trainer)
    if is_a(trainer.strategy, "ModelParallelStrategy"):
        trainer.strategy.load_checkpoint = functools.partial(_load_checkpoint, trainer.strategy)
    parts = parts_of(module if model is None else model)
    given: dict[str, Any] = {
        "total": plan.total if total is None else total,
        "updates_per_epoch": updates_per_epoch,
        "samples_per_update": samples_per_update,
    }
    wanted = [key for key, value in given.items() if value is None]
    fit = Fit(trainer, parts, module.automatic_optimization or model is None, wanted)
    sizes = {**given, "total": total, **fit.supplied}
    planned = lrplan.torch.optimizer(
        parts, plan, tokens_per_update=tokens_per_update, watch=watch, monitor=monitor, **sizes
    )
    fit.follow(planned)
    return planned


def _load_checkpoint(strategy: Any, path: Any, *arguments: Any, **keywords: Any) -> Any:
    """The strategy's own method, except that we read our optimizers out of a sharded checkpoint."""
    folder, optimizers = Path(strategy.broadcast(path)), strategy.optimizers
    are_ours = all(isinstance(each, PlannedOptimizer) for each in optimizers)
    ours = optimizers if are_ours and is_distributed_checkpoint(folder) else []
    strategy.optimizers = [] if ours else optimizers
    try:
        checkpoint = type(strategy).load_checkpoint(strategy, path, *arguments, **keywords)
    finally:
        strategy.optimizers = optimizers
    for index, planned in enumerate(ours):
        load_sharded(binding_of(planned).checkpointer, strategy.model, folder, f"optimizer_{index}")
    return checkpoint
