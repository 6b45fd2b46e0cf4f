"""Keeping the run's count and the trainer's together, through a checkpoint."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import transformers.trainer
from transformers import TrainerState

from lrplan._errors import PlanError, warn
from lrplan._run import controller_of
from lrplan.torch._checkpoints.sharded import is_distributed_checkpoint, load_sharded
from lrplan.torch._optimizer import binding_of, run_of
from lrplan.transformers._stock import replaced

_SKIPPED = "lrplan_skipped"


class Reporter:
    """Stands where Trainer expects a scheduler. It only tells the rate that was last applied."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.skipped: int | None = None  # the checkpoint's steps that were no update

    def get_last_lr(self) -> list[float]:
        return [controller_of(run_of(self._trainer.optimizer)).logs()["learning_rate"]]

    def step(self, *arguments: Any) -> None:
        """The optimizer counts its own updates."""

    def state_dict(self) -> dict[str, Any]:
        return {_SKIPPED: self._trainer.state.global_step - run_of(self._trainer.optimizer).step}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.skipped = state.get(_SKIPPED)


def load(
    trainer: Any,
    checkpoint: str,
    stock_load: Callable[[str], None],
    stock_names: Callable[[], list[list[str]] | None],
) -> bool:
    """Run the trainer's own method, which a subclass may extend. True if an optimizer loaded."""
    loader = binding_of(trainer.optimizer).checkpointer
    sharded, instead = Path(checkpoint, "optimizer_0"), {}
    if is_distributed_checkpoint(sharded):
        instead["load_fsdp_optimizer"] = lambda *_, **__: load_sharded(
            loader, trainer.model, sharded, "optimizer"
        )
    loads, with_names = loader.loads, functools.partial(_with_names, checkpoint, stock_names)
    with replaced(loader, with_names=with_names), replaced(transformers.trainer, **instead):
        stock_load(checkpoint)
    return loader.loads > loads or trainer.is_deepspeed_enabled  # its engine has loaded it before


def _with_names(
    checkpoint: str, stock_names: Callable[[], list[list[str]] | None], saved: dict[str, Any]
) -> dict[str, Any]:
    """Name a stock checkpoint's parameters after those of the optimizer that wrote it."""
    groups = saved["param_groups"]
    if any(isinstance(key, str) for group in groups for key in group["params"]):
        return saved
    names = stock_names()
    if names and list(map(len, names)) == [len(group["params"]) for group in groups]:
        groups = [{**group, "param_names": own} for group, own in zip(groups, names, strict=True)]
    elif names and not all("param_names" in group for group in groups):
        raise PlanError(
            "the checkpoint's optimizer had other parameters than this trainer would give it",
            "Freeze in the model what that run had frozen, and use the same Trainer class.",
        )
    if not any("step" in holder for holder in (*groups, *saved["state"].values())):  # as under SGD
        progress = TrainerState.load_from_json(Path(checkpoint, "trainer_state.json"))
        groups = [{**groups[0], "step": progress.global_step}, *groups[1:]]
    return {**saved, "param_groups": groups}


def catch_up(trainer: Any, loaded_from: str | None) -> None:
    """Bring the run to the trainer's step, or refuse."""
    run, expected = run_of(trainer.optimizer), trainer.state.global_step
    if run.step == expected or (
        loaded_from and _skipped(trainer, loaded_from, expected - run.step)
    ):
        return
    if loaded_from or run.step:
        raise PlanError(
            f"the optimizer has applied {run.step:,} updates, but the trainer is at "
            f"step {expected:,}",
            "Resume from a checkpoint whose optimizer.pt and trainer_state.json belong together.",
        )
    run.advance(expected)
    warn(
        f"the checkpoint holds no optimizer: the plan goes on from update {expected:,}, with "
        "fresh moments and without earlier adjustments"
    )


def _skipped(trainer: Any, checkpoint: str, count: int) -> bool:
    """Trainer counts steps that apply no update, as after an overflow. The run does not."""
    if (recorded := getattr(trainer.lr_scheduler, "skipped", None)) is not None:
        return bool(recorded == count)
    if trainer.is_deepspeed_enabled:
        return bool(trainer.model_wrapped.skipped_steps == count)
    scales = trainer.args.fp16 or trainer.accelerator.scaler is not None
    return count > 0 and (scales or Path(checkpoint, "scaler.pt").is_file())
