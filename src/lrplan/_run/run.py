"""The run: a plan bound to a model's parameters and to a count of updates."""

import contextlib
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from lrplan._checkpoints import old_pickles
from lrplan._checkpoints.state import dump, restore
from lrplan._errors import PlanError, quote, some, within
from lrplan._parameters.param import Model, Param
from lrplan._parameters.patterns import parse_pattern, select
from lrplan._plan.plan import Plan, PlanSource
from lrplan._rates.ceiling import overshoot
from lrplan._rates.era import Adjustment, Era, Match
from lrplan._rates.request import Request, TotalLike
from lrplan._record import number
from lrplan._run.controller import Controller, announce
from lrplan._schedules.clock import Units
from lrplan._schedules.maths import whole_step


class Run:
    """A plan bound to parameters. It needs no framework; bindings keep one as `.run`.

    `print(run)`, rich and notebooks show a table of what each group gets.

    Args:
        plan: A `Plan`, a mapping or a file's path.
        params: Names with their shapes, in the model's order; or a list of `Param`.
        total: The whole run: a number of updates, or a length like "3 epochs".
        updates_per_epoch: For lengths in epochs.
        samples_per_update: For lengths in samples, over all ranks and accumulation.
        tokens_per_update: For lengths in tokens, likewise.

    Raises:
        PlanError: If the plan has a mistake, or does not fit these parameters.

    Examples:
        >>> shapes = {"body.w": (4, 4), "head.w": (4,)}
        >>> run = Run({"lr": 0.1, "schedule": "linear"}, shapes, total=10)
        >>> run.advance(5)
        >>> run.scale(0.5, match="body")
        >>> run.lr("body.w"), run.lr("head.w"), run.lr("body.w", step=0)
        (0.025, 0.05, 0.1)
    """

    def __init__(
        self,
        plan: PlanSource,
        params: Mapping[str, Sequence[int]] | Iterable[Param] | Model,
        total: TotalLike = None,
        *,
        updates_per_epoch: float | None = None,
        samples_per_update: float | None = None,
        tokens_per_update: float | None = None,
    ) -> None:
        units = Units.of(updates_per_epoch, samples_per_update, tokens_per_update)
        self._controller = Controller.start(Request.of(plan, total, units), Model.of(params))

    def __getstate__(self) -> dict[str, Any]:
        # A copy of a run alone is free of the optimizer; a copy of the optimizer binds it again.
        return self._controller.pickled()

    def __setstate__(self, data: dict[str, Any]) -> None:
        self._controller = Controller.unpickled(
            data if "state" in data else old_pickles.of_run(data)
        )

    @property
    def plan(self) -> Plan:
        """The plan in force."""
        return self._controller.era.request.plan

    @property
    def total(self) -> int | None:
        """The length of the whole run in updates, if it has one."""
        return self._controller.era.total

    @property
    def step(self) -> int:
        """The number of updates applied."""
        return self._controller.timeline().step

    @property
    def history(self) -> list[dict[str, Any]]:
        """Every change and adjustment, in order: dicts with a `step` and a `kind`."""
        return self._controller.timeline().history()

    def advance(self, n: int = 1) -> None:
        """Count updates as applied. Bindings do this themselves.

        Args:
            n: How many.

        Raises:
            PlanError: If `n` is not a whole number, 0 or more.
        """
        self._controller.set_step(self.step + whole_step(n))
        self._controller.binding.apply()
        self._controller.warn_if_past_total()

    def lr(self, name: str, step: int | None = None) -> float:
        """A parameter's rate, before any trust ratio. It is 0 while the parameter is frozen.

        Args:
            name: A parameter, or a pattern whose parameters all have one rate.
            step: An update, past or future, counted from 0. By default the next.

        Raises:
            PlanError: If `name` selects nothing or different rates, or `step` is forgotten.
        """
        return self._read(Era.rate, "rates", name, step)

    def weight_decay(self, name: str, step: int | None = None) -> float:
        """A parameter's weight decay. It is 0 while the parameter is frozen.

        Args:
            name: A parameter, or a pattern whose parameters all have one decay.
            step: An update, past or future, counted from 0. By default the next.

        Raises:
            PlanError: If `name` selects nothing or different decays, or `step` is forgotten.
        """
        return self._read(Era.decay, "decays", name, step)

    def rates(self, step: int | None = None) -> dict[str, float]:
        """Each group's rate under its label, for loggers.

        Args:
            step: An update, past or future, counted from 0. By default the next.

        Raises:
            PlanError: If `step` lies in the part of the history that was merged.

        Examples:
            >>> plan = {"lr": 1, "rules": [{"match": "a", "lr_mult": 0.1}]}
            >>> Run(plan, {"a": (), "b": ()}).rates()
            {'a': 0.1, 'default': 1.0}
        """
        return self._controller.rates(self._era_at(step)[1])

    def stats(self, by: str = "group") -> dict[str, dict[str, float]]:
        """What the last measured update did. It is empty until `monitor=` has measured one.

        Args:
            by: "group" for figures under each group's label, or "parameter" for each name.

        Returns:
            For each, the update's `step` and `lr`. Then the root mean squares `weight_rms` of the
            weights before it, `grad_rms`, and `update_rms` of the weights after it minus those
            before. `update_ratio` is `update_rms / weight_rms`, unless the weights are 0. `stalled`
            is the share of the elements with a gradient other than 0 that did not change.

        Raises:
            PlanError: If `by` is neither.
        """
        if by not in ("group", "parameter"):
            raise PlanError(f"{quote(by)} is not allowed", 'Write "group" or "parameter".', ("by",))
        if not (measured := self._controller.measurement()):
            return {}
        if by == "group":
            return measured.figures({group.label: group.names for group in measured.era.groups})
        return measured.figures({param.name: [param.name] for param in measured.era.model.params})

    def logs(self) -> dict[str, float]:
        """One flat dict of floats for any logger, to be read after an update.

        `learning_rate/<label>` has the rates of the update just applied, and `learning_rate` the
        highest. Under `monitor=`, `update_ratio/<label>` and so on have the figures of `stats`.

        Examples:
            >>> Run({"lr": 0.1}, {"w": (4,)}).logs()
            {'learning_rate': 0.1, 'learning_rate/default': 0.1}
        """
        return self._controller.logs()

    def trust_ratios(self) -> dict[str, float]:
        """The trust ratio that each parameter got at its last update, by name."""
        era, ratios = self._controller.era, self._controller.binding.trust_ratios()
        return {name: ratio for name, ratio in ratios.items() if era.group_of(name).trust}

    def explain(self, name: str, step: int | None = None) -> str:
        """How one parameter's rate is made, as text: its rules, its depth and its curve.

        Args:
            name: A parameter, or a pattern that selects just one.
            step: An update, past or future, counted from 0. By default the next.

        Raises:
            PlanError: If `name` selects no parameter, or several.
        """
        from lrplan._display.explain import explain

        era, step = self._era_at(step)
        then = self._as_then(era, name)
        if len(then) > 1:
            raise PlanError(f"{quote(name)} selects {some(then)}", "Name one parameter.")
        return explain(era, step, then[0])

    def _as_then(self, era: Era, name: str) -> tuple[str, ...]:
        """A name or a pattern of today's, as a past era knows it."""
        today = self._controller.timeline().names_since(era)
        pattern = name if isinstance(name, str) and name in era.model.by_name else None
        if isinstance(name, str) and name in today:
            return (era.model.by_name[today[name]].name,)
        if today and not pattern:
            with contextlib.suppress(PlanError):  # it may be in the names of that time
                selected = select([parse_pattern(name)], today)
                return tuple(dict.fromkeys(era.model.by_name[today[n]].name for n in selected))
        return (pattern or parse_pattern(name),)

    def _era_at(self, step: int | None) -> tuple[Era, int]:
        timeline = self._controller.timeline()
        step = timeline.step if step is None else whole_step(step)
        return timeline.era_at(step), step

    def _read(
        self, quantity: Callable[..., float], plural: str, name: str, step: int | None
    ) -> float:
        era, step = self._era_at(step)
        match = self._as_then(era, name)
        if len(match) == 1 and (param := era.model.by_name.get(match[0])):
            return float(quantity(era, era.index_of[param.name], step))
        values = {quantity(era, index, step): index for index in era.selection(match)}
        if not math.isclose(min(values), max(values), rel_tol=1e-12):
            selected = era.selected(match)
            low, high = (
                f"{quote(next(n for n in era.groups[values[v]].names if n in selected))} "
                f"has {v:.4g}"
                for v in (min(values), max(values))
            )
            raise PlanError(
                f"{quote(name)} selects parameters with different {plural}: {low} and {high}",
                "Name one parameter, narrow the pattern, or read `rates()`.",
            )
        return float(max(values))

    def scale(self, factor: float, match: str | Sequence[str] | None = None) -> None:
        """Multiply rates from now on. The schedule goes on underneath, and the run records it.

        Args:
            factor: A number above 0.
            match: A pattern or a list of them. By default all parameters.

        Raises:
            PlanError: If `factor` is not above 0, or `match` selects nothing.
        """
        factor, patterns = _positive(factor, "factor"), self._match(match)
        self._controller.adjust(Adjustment(self.step, "scale", factor, patterns))

    def set_lr(self, value: float, match: str | Sequence[str] | None = None) -> None:
        """Scale rates so that the highest is `value` at the next update. Their ratios stay.

        Args:
            value: A rate above 0.
            match: A pattern or a list of them. By default all parameters.

        Raises:
            PlanError: If the rates are 0 now, or their schedule is rising, or a later rate would
                be raised above both `value` and its peak in the plan.
        """
        value, patterns = _positive(value, "value"), self._match(match)
        era, step = self._era_at(None)
        selection = era.selection(patterns)
        now, following = era.next_rates(step), era.next_rates(step + 1)
        highest = max(now[index] for index in selection)
        if highest == 0:
            raise PlanError(
                f"set_lr cannot scale a rate that is 0, as it is at update {step:,}",
                "Use `change` to give the run a new plan or length, or to thaw parameters.",
            )
        if any(0 < now[index] * (1 + 1e-12) < following[index] for index in selection):
            raise PlanError(
                f"set_lr is refused while the schedule rises, as it does at update {step:,}: "
                "the peak would end up far above the rate you set",
                "Use `scale(factor)`, or `change` with another `lr`.",
            )
        for group in (era.groups[index] for index in selection if value > highest):
            if later := overshoot(era, group, step, value / highest, value):
                raise PlanError(
                    f"set_lr is refused at update {step:,}: {quote(group.names[0])} would later "
                    f"reach {later:.4g}, above both its peak and the rate you set",
                    "Use `scale(factor)`, or `change` with another `lr`.",
                )
        self._controller.adjust(Adjustment(step, "set_lr", value / highest, patterns, value))

    def observe(self, metric: float | None) -> None:
        """Feed the plan's `plateau`, which scales all rates when the metric stops improving.

        Args:
            metric: One number, such as a held-out loss. In torch it is averaged over the ranks,
                and a rank that has none, such as an early stage of a pipeline, passes None.

        Raises:
            PlanError: If the plan has no `plateau`, or `metric` is no number.
        """
        if not self.plan.plateau:
            raise PlanError(
                "the plan has no `plateau` for observe to feed",
                "Add one, as in `plateau: {factor: 0.5, patience: 3}`.",
            )
        binding = self._controller.binding
        given: Any = metric
        if metric is None and (theirs := binding.mean_of_other_ranks()) is not None:
            self._controller.observe(theirs, self.plan.plateau)
            return
        try:
            value = float(given.item() if hasattr(given, "item") else given)
        except (TypeError, ValueError, RuntimeError):
            raise PlanError(f"{quote(metric)} is not a metric", "Pass one number.") from None
        self._controller.observe(binding.mean_over_ranks(value), self.plan.plateau)

    def _match(self, match: str | Sequence[str] | None) -> Match:
        if match is None:
            return None
        listed = match if isinstance(match, list | tuple) and match else [match]
        names = self._controller.era.model.by_name
        with within("match"):
            return tuple(
                p if isinstance(p, str) and p in names else parse_pattern(p) for p in listed
            )

    def change(
        self,
        plan: PlanSource | None = None,
        total: TotalLike = None,
        *,
        updates_per_epoch: float | None = None,
        samples_per_update: float | None = None,
        tokens_per_update: float | None = None,
    ) -> None:
        """Let a new plan, length or unit size take over now. An argument that is left out stays.

        A plan replaces the whole plan, and its `on_change` and `blend` say how. With `restart`,
        even the plan in force begins again. To lengthen a run without a jump, pass
        `run.plan.replace(on_change="continue")` with the new total.

        Args:
            plan: A `Plan`, a mapping or a file's path.
            total: The whole run, counted from update 0.
            updates_per_epoch: For lengths in epochs.
            samples_per_update: For lengths in samples, over all ranks and accumulation.
            tokens_per_update: For lengths in tokens, likewise.

        Raises:
            PlanError: If the change cannot be honoured. The run is then as it was.

        Examples:
            >>> run = Run({"lr": 1, "schedule": "linear"}, {"w": (4,)}, total=10)
            >>> run.advance(5)
            >>> run.change(total=20)
            >>> run.lr("w")
            0.75
        """
        units = Units.of(updates_per_epoch, samples_per_update, tokens_per_update)
        era = self._controller.era
        request = era.request.updated(plan, total, units, era.model)
        self._controller.change(request, with_plan=plan is not None)

    def state_dict(self) -> dict[str, Any]:
        """The whole run as plain JSON data. An optimizer's own state holds it already."""
        return dump(self._controller.timeline())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take progress and history from a saved run, and rates from this run's plan.

        If the saved plan differs, a `PlanChanged` warning says how.

        Args:
            state: What `state_dict` gave.

        Raises:
            PlanError: If the state is damaged, or this plan cannot take over. Nothing changes then.
        """
        change = self._controller.resumed(restore(state))
        self._controller.commit(change)
        announce(change.warning)

    def __rich__(self) -> Any:
        from lrplan._display.table import Table  # rich is loaded only to draw

        return Table(*self._era_at(None), self.stats())

    def __str__(self) -> str:
        return str(self.__rich__())

    def _repr_html_(self) -> str:
        return str(self.__rich__().as_html())

    def __repr__(self) -> str:
        of = "" if self.total is None else f" of {self.total:,}"
        groups = len(self.rates())
        return f"<Run at update {self.step:,}{of}, with {groups} group{'s' * (groups != 1)}>"


def controller_of(run: Run) -> Controller:
    return run._controller


def run_for(controller: Controller) -> Run:
    run = Run.__new__(Run)
    run._controller = controller
    return run


def _positive(value: Any, key: str) -> float:
    with within(key):
        result = number(value)
        if not 0 < result < math.inf:
            raise PlanError(
                f"{quote(value)} is not allowed",
                "It should be finite and above 0. To stop parameters, `change` to a plan that "
                "freezes them.",
            )
    return result
