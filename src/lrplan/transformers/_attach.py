"""`lrplan.transformers.attach`."""

from typing import Any

from lrplan._errors import PlanError
from lrplan._plan.plan import PlanSource, load_with
from lrplan._run import TotalLike, Units, interval_of
from lrplan.torch._deepspeed.engine import check_deepspeed_config
from lrplan.torch._ranks import edits_of
from lrplan.transformers._optimizers import Order
from lrplan.transformers._takeover import Takeover, has_foreign_scheduler


def attach(
    trainer: Any,
    plan: PlanSource,
    *,
    total: TotalLike = None,
    updates_per_epoch: float | None = None,
    samples_per_update: float | None = None,
    tokens_per_update: float | None = None,
    watch: bool = False,
    monitor: int | None = None,
    keep_optimizer: bool = False,
) -> None:
    """Make `trainer.train()` obey the plan. A second call replaces the plan.

    The trainer supplies `total` and the units that are not given, all but tokens. The run is
    `lrplan.torch.run_of(trainer.optimizer)` once training has begun.

    Args:
        trainer: A `transformers.Trainer`, or a subclass, that was given no scheduler.
        plan: A `Plan`, a mapping or a file's path. With `keep_optimizer`, or an optimizer of your
            own, it may leave `lr` out: each group's own rate is then its peak.
        total: The whole run: a number of updates, or a length like "3 epochs".
        updates_per_epoch: For lengths in epochs.
        samples_per_update: For lengths in samples, over all ranks and accumulation.
        tokens_per_update: For lengths in tokens, likewise.
        watch: Whether to follow edits to the plan's file while training.
        monitor: Measure every so many updates, from update 0, and add the figures to the logs.
        keep_optimizer: Whether to govern the optimizer that the trainer builds, from `optim`,
            `optimizer_cls_and_kwargs` or a subclass's methods, rather than to build the plan's.

    Raises:
        PlanError: If the plan has a mistake, or the trainer has a scheduler or FSDP1.
            Also if DeepSpeed's config has an optimizer or a scheduler.
    """
    _check_supported(trainer)
    takeover: Takeover | None = vars(trainer).get("_lrplan")
    if takeover:
        has_own = takeover.optimizers.has_own()
    else:
        has_own = trainer.optimizer is not None and not trainer._created_lr_scheduler
    plan = load_with(plan, {"lr": None} if keep_optimizer or has_own else {})
    edits_of(plan, watch)  # to refuse now what cannot be watched
    given = Units.of(updates_per_epoch, samples_per_update, tokens_per_update)._written()
    given |= {} if total is None else {"total": total}
    order = Order(plan, given, watch, keep_optimizer, interval_of(monitor))
    (takeover or Takeover(trainer)).take(order)


def _check_supported(trainer: Any) -> None:
    if trainer.is_deepspeed_enabled:
        check_deepspeed_config(trainer.accelerator.state.deepspeed_plugin.deepspeed_config)
    plugin = getattr(trainer.accelerator.state, "fsdp_plugin", None)
    if trainer.is_fsdp_enabled and getattr(plugin, "fsdp_version", 1) != 2:
        raise PlanError("FSDP1 flattens parameters, which hides them from a plan", "Use FSDP2.")
    if has_foreign_scheduler(trainer):
        raise PlanError("the trainer was given a scheduler", "Remove it: the plan takes its place.")
