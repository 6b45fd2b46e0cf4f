"""Feeding a plan's `plateau` from the trainer's evaluations."""

from typing import Any

from lrplan._errors import PlanError, warn
from lrplan._run import Run, controller_of


class Feeder:
    """For one train(). Each step feeds at most once, and the step that it starts at does not."""

    def __init__(self, trainer: Any, run: Run) -> None:
        self._args = trainer.args
        self._key = "eval_" + (self._args.metric_for_best_model or "loss").removeprefix("eval_")
        self._last_step = self._first_step = trainer.state.global_step
        self._mode: str | None = None
        self._told_of_hunger = False
        self._check_mode(run, may_refuse=True)

    def _check_mode(self, run: Run, may_refuse: bool) -> None:
        plateau = run.plan.plateau
        if not plateau or plateau.mode == self._mode:
            return
        self._mode = plateau.mode
        if (plateau.mode == "max") == bool(self._args.greater_is_better):
            return
        problem = (
            f"plateau's mode is {plateau.mode}, but to the trainer a "
            f"{'lower' if plateau.mode == 'max' else 'higher'} {self._key} is better"
        )
        fix = "Make `plateau: {mode: ...}` and the argument greater_is_better agree."
        if may_refuse and "mode" not in plateau.model_fields_set:
            raise PlanError(problem, fix)
        warn(f"{problem}; the plan's mode is followed. {fix}")

    def feed(self, run: Run, step: int, metrics: dict[str, Any], must: bool) -> None:
        if not run.plan.plateau or step == self._last_step:
            return
        if self._key in metrics:
            self._check_mode(run, may_refuse=False)
            self._last_step = step
            run.observe(metrics[self._key])
        elif must:
            fix = f"Set metric_for_best_model to one of: {', '.join(metrics)}."
            raise PlanError(
                f"plateau needs the metric {self._key}, which the evaluation lacks", fix
            )

    def tell_if_unfed(self, run: Run, step: int) -> None:
        if self._told_of_hunger or step == self._first_step:
            return
        if controller_of(run).plateau_is_unfed():
            self._told_of_hunger = True
            warn(
                "nothing has fed the plan's plateau, so it cuts no rate. Have the trainer "
                "evaluate, with eval_strategy, or call `run.observe(metric)` in a callback."
            )
