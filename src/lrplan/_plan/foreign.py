"""Telling another system's configuration from a plan that has a mistake."""

from collections.abc import Mapping
from typing import Any

from lrplan._errors import PlanError, some

USE_PLAN_OF = (
    "Let that system build its optimizer and scheduler. Then lrplan.torch.plan_of(optimizer, "
    "model, scheduler) gives the same as a plan."
)
_TELLING_KEYS = {
    "a DeepSpeed config": "zero_optimization train_batch_size train_micro_batch_size_per_gpu "
    "gradient_clipping steps_per_print wall_clock_breakdown zero_allow_untested_optimizer",
    "an mmengine config": "optim_wrapper param_scheduler train_cfg default_hooks default_scope "
    "_base_ lr_config paramwise_cfg",
    "a transformers Trainer config": "lr_scheduler_type per_device_train_batch_size output_dir "
    "num_train_epochs warmup_ratio adam_beta1 adam_epsilon optim log_history",
    "an Accelerate config": "compute_environment distributed_type",
    "a Lightning config": "seed_everything ckpt_path trainer",
    "a timm config": "opt sched warmup_lr cooldown_epochs",
    "an Ultralytics config": "lr0 lrf",
}


def check_not_foreign(keys: Mapping[str, Any]) -> None:
    found = {what: [k for k in own.split() if k in keys] for what, own in _TELLING_KEYS.items()}
    for key in ("optimizer", "scheduler"):
        if isinstance(keys.get(key), Mapping) and keys[key].keys() >= {"type", "params"}:
            found["a DeepSpeed config"].append(f"{key}.params")
    what, signs = max(found.items(), key=lambda pair: len(pair[1]))
    # One such key beside an `lr` is more likely a slip in a plan.
    if len(signs) > (keys.get("lr") is not None):
        raise PlanError(f"this looks like {what}, not a plan: it has {some(signs)}", USE_PLAN_OF)
