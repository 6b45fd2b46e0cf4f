"""A plan in charge of a LightningModule's optimizer."""

import functools
import math
from pathlib import Path
from typing import Any

from lrplan._errors import PlanError, require, warn

require("torch", extra="lightning")

import lrplan.torch  # noqa: E402
from lrplan._plan.plan import PlanSource, load  # noqa: E402
from lrplan._run import TotalLike  # noqa: E402
from lrplan.torch._checkpoints.sharded import is_distributed_checkpoint, load_sharded  # noqa: E402
from lrplan.torch._checks import deepspeed_refused  # noqa: E402
from lrplan.torch._optimizer import PlannedOptimizer, binding_of  # noqa: E402
from lrplan.torch._params.names import NamedModel  # noqa: E402

__all__ = ["optimizer"]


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

    Raises:
        PlanError: If the plan has a mistake, there is no trainer yet, or it uses DeepSpeed.
    """
    plan = load(plan)
    trainer = getattr(module, "_trainer", None)
    if trainer is None:
        raise PlanError("the module has no trainer yet", "Call this in `configure_optimizers`.")
    if "deepspeed" in type(trainer.strategy).__name__.lower():
        raise deepspeed_refused()
    if any(base.__name__ == "ModelParallelStrategy" for base in type(trainer.strategy).__mro__):
        trainer.strategy.load_checkpoint = functools.partial(_load_checkpoint, trainer.strategy)
    is_only_optimizer = module.automatic_optimization or model is None
    supplied = _supplied_by(trainer, is_only_optimizer)
    if samples_per_update is None:
        samples_per_update = supplied.get("batch")
    planned = lrplan.torch.optimizer(
        module if model is None else model,
        plan,
        supplied.get("total") if total is None and plan.total is None else total,
        updates_per_epoch=supplied.get("epoch") if updates_per_epoch is None else updates_per_epoch,
        samples_per_update=samples_per_update,
        tokens_per_update=tokens_per_update,
        watch=watch,
    )
    if trainer.global_step and not trainer.ckpt_path:
        # With several optimizers, `global_step` counts the steps of all together.
        planned.run.advance(trainer.global_step if is_only_optimizer else 0)
        warn(
            f"fit was called again at step {trainer.global_step:,}, and Lightning builds a new "
            f"optimizer: the plan goes on from update {planned.run.step:,}, with fresh moments "
            "and without earlier adjustments. To keep them, pass ckpt_path."
        )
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


def _supplied_by(trainer: Any, is_only_optimizer: bool) -> dict[str, int]:
    """What the trainer knows for certain. A plan that needs more asks for it."""
    if any(type(each).__name__ == "GradientAccumulationScheduler" for each in trainer.callbacks):
        return {}
    supplied = {}
    estimate = trainer.estimated_stepping_batches
    if trainer.train_dataloader is None:
        trainer.fit_loop.setup_data()
    # `max_steps` counts the steps of all optimizers together.
    if 0 < estimate < math.inf and (is_only_optimizer or trainer.max_steps == -1):
        supplied["total"] = int(estimate)
    accumulated = trainer.accumulate_grad_batches
    if 0 < trainer.num_training_batches < math.inf:
        supplied["epoch"] = math.ceil(trainer.num_training_batches / accumulated)
    if size := getattr(trainer.train_dataloader, "batch_size", None):
        replicas = (trainer.distributed_sampler_kwargs or {}).get("num_replicas", 1)
        supplied["batch"] = size * accumulated * replicas
    return supplied
