"""What would set rates beside the plan, some of it only after many epochs.

Classes are known by name, as `lightning` and `pytorch_lightning` each have their own.
"""

from typing import Any

from lrplan._errors import PlanError


def is_a(thing: Any, name: str) -> bool:
    return any(base.__name__ == name for base in type(thing).__mro__)


def check_trainer(trainer: Any) -> None:
    for callback in trainer.callbacks:
        name = type(callback).__name__
        if is_a(callback, "StochasticWeightAveraging"):
            raise PlanError(
                f"{name} starts a scheduler of its own, which would overrule the plan",
                "Average with the WeightAveraging callback, and end the plan's schedule with a "
                "`hold` at the rate to average at.",
            )
        if is_a(callback, "LearningRateFinder") and not trainer.fast_dev_run:
            if callback._early_exit:  # noqa: SLF001 - the Tuner's, which it removes only on success
                trainer.callbacks = [each for each in trainer.callbacks if each is not callback]
            raise PlanError(
                "Lightning's lr_find writes rates, which the plan decides",
                "Use lrplan.torch.find, which keeps the ratios between the plan's groups.",
            )
        if is_a(callback, "BaseFinetuning"):
            if _adds_groups(callback, trainer):
                raise PlanError(
                    f"{name} adds groups with rates of its own, which the plan decides",
                    "Remove it, and write a rule like "
                    '`{match: backbone, frozen_until: "10 epochs", lr_mult: 0.1}`.',
                )
            # On resume it would put the saved groups in place of the plan's.
            callback._restarting = False  # noqa: SLF001


def _adds_groups(callback: Any, trainer: Any) -> bool:
    if 0 <= trainer.max_epochs <= getattr(callback, "unfreeze_backbone_at_epoch", -1):
        return False
    methods = (method for base in type(callback).__mro__ for method in vars(base).values())
    used = (method.__code__.co_names for method in methods if hasattr(method, "__code__"))
    return any("unfreeze_and_add_param_group" in names for names in used)


def check_no_scheduler(trainer: Any, optimizer: Any) -> None:
    for config in trainer.lr_scheduler_configs:
        kind = type(config.scheduler)
        if config.scheduler.optimizer is optimizer and not kind.__module__.startswith("lrplan."):
            raise PlanError(
                f"configure_optimizers returned {kind.__name__} beside a plan's optimizer",
                "Return the optimizer alone, and write the schedule, or `plateau`, in the plan.",
            )
