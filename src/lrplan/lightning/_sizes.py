"""Reading a run's length and units off the trainer, and leaving its data as it would be."""

import functools
import math
from typing import Any

import torch

from lrplan.lightning._checks import is_a


def load_data(trainer: Any) -> bool:
    """Set the training data up ahead of Lightning. False if it has done that itself."""
    if trainer.train_dataloader is not None:
        return False
    loop, before = trainer.fit_loop, torch.get_rng_state()
    loop.setup_data()
    loop.on_load_checkpoint = functools.partial(_unload_data, loop, before, torch.get_rng_state())
    return True


def keep_data(loop: Any) -> None:
    vars(loop).pop("on_load_checkpoint", None)


def _unload_data(loop: Any, before: torch.Tensor, after: torch.Tensor, state: Any) -> None:
    """A resumed run's data is set up after its progress is restored, with the loader's state."""
    keep_data(loop)
    loop.teardown()
    loop._combined_loader = None  # noqa: SLF001
    if torch.equal(torch.get_rng_state(), after):
        torch.set_rng_state(before)
    loop.on_load_checkpoint(state)


def sizes_of(trainer: Any, is_only_optimizer: bool, done: tuple[int, int]) -> dict[str, int]:
    """What the trainer knows for certain. `done` has the updates and epochs of earlier fits."""
    if any(is_a(each, "GradientAccumulationScheduler") for each in trainer.callbacks):
        return {}
    sizes, limits = {}, []
    accumulated = trainer.accumulate_grad_batches
    if 0 < trainer.num_training_batches < math.inf:
        sizes["updates_per_epoch"] = epoch = math.ceil(trainer.num_training_batches / accumulated)
        if trainer.max_epochs != -1:
            limits.append(done[0] + epoch * max(trainer.max_epochs - done[1], 0) or epoch)
    if trainer.max_steps > 0:
        limits.append(trainer.max_steps)
    # `max_steps` counts the steps of all optimizers together.
    if limits and (is_only_optimizer or trainer.max_steps == -1):
        sizes["total"] = min(limits)
    if size := getattr(trainer.train_dataloader, "batch_size", None):
        replicas = (trainer.distributed_sampler_kwargs or {}).get("num_replicas", 1)
        sizes["samples_per_update"] = size * accumulated * replicas
    return sizes
