"""`lrplan.torch.scheduler`."""

from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from lrplan._errors import warn
from lrplan._run import controller_of
from lrplan.torch._checks import is_called_by
from lrplan.torch._optimizer import run_of


class StandIn(LRScheduler):
    """It leaves out the base class's `__init__`, which takes hold of the optimizer's `step`."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.base_lrs = []
        self._step_count = 0  # Accelerate adds to it
        self._warned = False

    @property
    def last_epoch(self) -> int:  # type: ignore[override]
        return run_of(self.optimizer).step

    def get_last_lr(self) -> list[Any]:
        """Each group's rate for the next update, as a stock scheduler has it after its `step`."""
        if is_called_by("transformers"):  # Trainer asks before `step`, for the update just made
            return [controller_of(run_of(self.optimizer)).logs()["learning_rate"]]
        return [float(group["lr"]) for group in self.optimizer.param_groups]

    get_lr = get_last_lr
    _last_lr = property(get_last_lr)

    def step(self, *arguments: Any, **keywords: Any) -> None:
        """Nothing: the optimizer counts its own updates."""
        if (arguments or keywords) and run_of(self.optimizer).plan.plateau and not self._warned:
            self._warned = True
            warn("scheduler.step does nothing, so `plateau` needs optimizer.run.observe(metric)")

    def step_update(self, *arguments: Any, **keywords: Any) -> None:
        """Nothing, for scripts that were written for timm."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Nothing: the run is in the optimizer's state."""


def scheduler(optimizer: Optimizer) -> LRScheduler:
    """A scheduler for code that insists on one. The plan still decides every rate.

    Its `step` does nothing, `get_last_lr` gives each group's rate, and its state is empty.

    Args:
        optimizer: One that `optimizer` or `attach` gave, or a wrapper around it.

    Raises:
        PlanError: If the optimizer obeys no plan.

    Examples:
        >>> import torch, lrplan.torch
        >>> model = torch.nn.Linear(2, 2)
        >>> opt = lrplan.torch.optimizer(model, {"lr": 0.1, "schedule": {"warmup": 4}})
        >>> scheduler(opt).get_last_lr()
        [0.025]
    """
    run_of(optimizer)
    return StandIn(optimizer)
