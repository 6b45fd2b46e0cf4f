"""What `tune` gives."""

import math
from dataclasses import dataclass, field
from typing import Any

from lrplan._plan.plan import Plan


@dataclass(frozen=True)
class Trial:
    """One run that `tune` tried.

    Args:
        plan: What it trained with.
        lr: That plan's `lr`.
        loss: What `validate` gave at the end, or else `training_loss`. Infinite if it diverged.
        training_loss: The mean over its last updates.
        updates: How many it took.
    """

    plan: Plan = field(repr=False)
    lr: float
    loss: float
    training_loss: float
    updates: int


@dataclass(frozen=True)
class Tuning:
    """What `tune` found. Printed, it shows each part's rate and the trials.

    Args:
        plan: The plan that was given, with its `lr` and with rules for the parts that differ.
        trials: In order, each with its `plan`, `lr`, `loss`, `training_loss` and `updates`. The
            loss of one that diverged is infinite.
        cost: The calls of `loss`, in runs.
        parts: For each part that has a rate of its own, its peak and its parameters, as text.
        notes: Reasons for care, such as that the best trial lies at the edge of what was tried.
    """

    plan: Plan
    trials: tuple[Trial, ...]
    cost: float
    parts: tuple[tuple[str, str], ...]
    notes: tuple[str, ...]

    def __str__(self) -> str:
        best = min(self.trials, key=lambda trial: trial.loss, default=None)
        lines = [f"lr {self.plan.lr:.2g}, found for the cost of {self.cost:.1f} runs", ""]
        lines += [f"{peak:>18}  {names}" for peak, names in (("peak", "parameters"), *self.parts)]
        ratios = [{r.name: r.lr_mult for r in trial.plan.rules if r.name} for trial in self.trials]
        names = dict.fromkeys(name for each in ratios for name in each)
        varied = [name for name in names if len({each.get(name) for each in ratios}) > 1]
        heads = "".join(f"{name:>11}" for name in ("lr", *varied, "loss", "training"))
        lines += ["", f"{'trial':>7}{heads}"] if self.trials else []
        for number, (trial, each) in enumerate(zip(self.trials, ratios, strict=True), 1):
            rates = (f"{trial.lr:.2g}", *(f"x{each.get(name, 1):g}" for name in varied))
            result = f"{trial.loss:>11.4g}{trial.training_loss:>11.4g}{'  best' * (trial is best)}"
            if math.isinf(trial.loss):
                result = f"   diverged by update {trial.updates:,}"
            lines.append(f"{number:>7}{''.join(f'{rate:>11}' for rate in rates)}{result}")
        return "\n".join([*lines, *([""] if self.notes else []), *self.notes])

    def plot(self, path: Any = None) -> Any:
        """Each trial's loss over its `lr`, as a matplotlib figure.

        Args:
            path: A .png, .svg or .pdf file to save it to.

        Raises:
            PlanError: If `path` has another ending.
        """
        from lrplan._plot.tuning import draw

        assert isinstance(self.plan.lr, float)
        return draw([(trial.lr, trial.loss) for trial in self.trials], self.plan.lr, path)
