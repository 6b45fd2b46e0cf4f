"""The run: a plan bound to a model's parameters and to a count of updates."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from lrplan._errors import PlanChanged, PlanError, quote, warn, within
from lrplan._parameters.param import Model, Param
from lrplan._parameters.patterns import parse_pattern
from lrplan._plan.files import PlanFile
from lrplan._plan.plan import Plan, PlanSource, load_with
from lrplan._record import number
from lrplan._run import stored
from lrplan._run.binding import Binding
from lrplan._run.brief import Brief, TotalLike
from lrplan._run.era import Adjustment, Era, Match
from lrplan._run.takeover import first_era, mode_for
from lrplan._run.timeline import Timeline
from lrplan._schedules.clock import Units
from lrplan._schedules.maths import whole_step


class Run:
    """A plan bound to parameters. It needs no framework; bindings keep one as `.run`.

    >>> run = Run({"lr": 0.1, "schedule": "linear"}, {"body.w": (4, 4), "head.w": (4,)}, total=10)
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
        units = Units(
            updates_per_epoch=updates_per_epoch,
            samples_per_update=samples_per_update,
            tokens_per_update=tokens_per_update,
        )
        brief = Brief.of(plan, total, units)
        self._begin(Timeline([first_era(brief, Model.of(params))], brief))
        self._total_argument = total

    def _begin(self, line: Timeline) -> None:
        self._timeline = line
        self._binding = Binding()
        self._in_hand = line.era.brief  # what a load compares the saved plan with
        self._model = line.era.model
        self._total_argument = None
        self._warned_past: int | None = None

    @classmethod
    def _of(cls, line: Timeline) -> Run:
        run = cls.__new__(cls)
        run._begin(line)
        return run

    def __getstate__(self) -> dict[str, Any]:
        # A copy of a run alone is free of the optimizer; a copy of the optimizer binds it again.
        return {**self.__dict__, "_timeline": self._line, "_binding": Binding()}

    @property
    def _line(self) -> Timeline:
        self._binding.pull(self._timeline)
        return self._timeline

    @property
    def plan(self) -> Plan:
        """The plan in force."""
        return self._timeline.era.brief.plan

    @property
    def total(self) -> int | None:
        """The length of the whole run in updates, if it has one."""
        return self._timeline.era.total

    @property
    def step(self) -> int:
        """The number of updates applied."""
        return self._line.step

    @property
    def history(self) -> list[dict[str, Any]]:
        """Every change and adjustment, in order."""
        return self._timeline.history()

    def advance(self, n: int = 1) -> None:
        """Count `n` updates as applied. Bindings do this themselves."""
        self._line.step += whole_step(n)
        self._binding.push()
        self._notice_overrun()

    def _notice_overrun(self) -> None:
        total = self._timeline.era.total
        if total is not None and self._timeline.step > total and self._warned_past != total:
            self._warned_past = total
            warn(
                f"training has gone past total, {total:,} updates: a schedule that has ended "
                "holds its last value. To stretch it, raise total."
            )

    def lr(self, name: str, step: int | None = None) -> float:
        """The rate of a parameter, or of a pattern's, at the next update or at `step`."""
        return self._read(Era.rate, "rates", name, step)

    def weight_decay(self, name: str, step: int | None = None) -> float:
        """The same for weight decay. A frozen parameter has none."""
        return self._read(Era.decay, "decays", name, step)

    def rates(self, step: int | None = None) -> dict[str, float]:
        """Each group's rate under its label, for loggers."""
        era, step = self._era_at(step)
        if step >= self._timeline.step:
            rates = era.next_rates(step)
        else:
            rates = [era.rate(index, step) for index in range(len(era.groups))]
        pairs = zip(era.groups, rates, strict=True)
        return {group.label: rate for group, rate in pairs if not group.track.settings.by_user}

    def _logs(self) -> dict[str, float]:
        """The rates of the last update, under the keys that trainers log."""
        line = self._line
        rates = self.rates(max(line.step - 1, line.horizon))
        groups = {f"learning_rate/{label}": rate for label, rate in rates.items()}
        return {"learning_rate": max(rates.values()), **groups}

    def trust_ratios(self) -> dict[str, float]:
        """The trust ratio that each parameter got at its last update, by name."""
        return self._binding.trust_ratios()

    def explain(self, name: str, step: int | None = None) -> str:
        """How one parameter's rate is made: its rules, its depth and its curve."""
        from lrplan._run.explain import explain

        return explain(*self._era_at(step), name)

    def _era_at(self, step: int | None) -> tuple[Era, int]:
        line = self._line
        step = line.step if step is None else whole_step(step)
        return line.era_at(step), step

    def _read(self, quantity: Any, plural: str, name: str, step: int | None) -> float:
        era, step = self._era_at(step)
        if isinstance(name, str) and name in era.model.by_name:
            return float(quantity(era, era.index_of[era.model.by_name[name].name], step))
        match = (parse_pattern(name),)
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
        """Multiply the selected rates from now on. The schedule goes on underneath."""
        self._adjust(
            Adjustment(self.step, "scale", _positive(factor, "factor"), self._match(match))
        )

    def set_lr(self, value: float, match: str | Sequence[str] | None = None) -> None:
        """Scale the selected rates so that the highest is `value` at the next update."""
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
        self._adjust(Adjustment(step, "set_lr", value / highest, patterns, value))

    def observe(self, metric: float) -> None:
        """Feed the plan's `plateau`, which scales all rates when the metric stops improving."""
        if not self.plan.plateau:
            raise PlanError(
                "the plan has no `plateau` for observe to feed",
                "Add one, as in `plateau: {factor: 0.5, patience: 3}`.",
            )
        try:
            value = float(metric.item() if hasattr(metric, "item") else metric)
        except (TypeError, ValueError, RuntimeError):
            raise PlanError(f"{quote(metric)} is not a metric", "Pass one number.") from None
        value = self._binding.agree(value)
        line = self._line
        patience = line.patience.after(value, self.plan.plateau)
        if patience.scale < line.patience.scale:
            factor = patience.scale / line.patience.scale
            seen = value if math.isfinite(value) else None
            self._adjust(Adjustment(line.step, "plateau", factor, None, seen))
        line.patience = patience
        self._binding.push()

    def _match(self, match: str | Sequence[str] | None) -> Match:
        if match is None:
            return None
        listed = match if isinstance(match, list | tuple) and match else [match]
        names = self._timeline.era.model.by_name
        with within("match"):
            return tuple(
                p if isinstance(p, str) and p in names else parse_pattern(p) for p in listed
            )

    def _adjust(self, adjustment: Adjustment) -> None:
        line = self._timeline
        era = line.era
        if groups := era.split_for(adjustment.match):
            era = era.regrouped(groups)
            self._binding.approve(era)
        for index in era.selection(adjustment.match):
            if not 1e-100 < era.groups[index].factor * adjustment.factor < 1e100:
                raise PlanError(
                    "the adjustments would multiply to less than 1e-100 or more than 1e100",
                    "`scale` compounds. To give a rate outright, use `set_lr`.",
                )
        line.eras[-1] = era
        line.adjust(adjustment)
        self._binding.push()

    def change(
        self,
        plan: PlanSource | None = None,
        total: TotalLike = None,
        *,
        updates_per_epoch: float | None = None,
        samples_per_update: float | None = None,
        tokens_per_update: float | None = None,
    ) -> None:
        """Let a new plan, length or unit size take over now. What is not given stays."""
        units = Units(
            updates_per_epoch=updates_per_epoch,
            samples_per_update=samples_per_update,
            tokens_per_update=tokens_per_update,
        )
        line = self._line
        brief = line.era.brief.updated(plan, total, units)
        in_force = line.era.brief
        if not (brief.asks_the_same(in_force, self._model) and brief.hands_over_alike(in_force)):
            self._adopt(line.changed(brief, self._model, "call", mode_for(line.era, brief)))
            self._in_hand = brief

    def state_dict(self) -> dict[str, Any]:
        """The whole run as plain JSON data."""
        return stored.dump(self._line)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take progress and history from `state`, and rates from this run's plan."""
        line, news = self._resumed(stored.restore(state))
        self._adopt(line)
        announce(news)

    def _resumed(self, saved: Timeline) -> tuple[Timeline, str]:
        """What this run would be after loading `saved`, and what to tell the user."""
        line, news = saved.given_anew(self._in_hand, self._model, "resume")
        line.given = self._timeline.given
        return line, news

    def _begun_at(self, step: int) -> Timeline:
        """What this run would be after `step` updates of which nothing else is known."""
        return Timeline([first_era(self._in_hand, self._model)], self._timeline.given, step)

    def _joined_by(self, model: Model) -> None:
        """Go on under the same plan with other parameters."""
        line = self._line
        self._adopt(line.changed(line.era.brief, model, "parameters", None))
        self._model = model

    def _adopt(self, line: Timeline) -> None:
        self._binding.approve(line.era)
        self._timeline = line
        self._binding.push()

    def _follow(self, file: PlanFile, defaults: Mapping[str, Any]) -> str:
        """Take up an edit of the plan file, and return what to tell the user."""
        line = self._line
        given = Brief.of(load_with(file, defaults), self._total_argument, line.given.units)
        in_force = line.era.brief
        if given.asks_the_same(line.given, self._model):
            brief = given  # as on resume, an edit that changes nothing undoes no live change
        else:
            total = in_force.total if given.total in (None, line.given.total) else given.total
            brief = Brief(given.plan, total, in_force.units)
        line, news = line.given_anew(brief, self._model, "watch")
        self._adopt(replace(line, given=given))
        self._in_hand = given
        return news

    def __rich__(self) -> Any:
        from lrplan._run.table import Table  # rich is loaded only to draw

        return Table(*self._era_at(None))

    def __str__(self) -> str:
        return str(self.__rich__())

    def _repr_html_(self) -> str:
        return str(self.__rich__().as_html())

    def __repr__(self) -> str:
        of = "" if self.total is None else f" of {self.total:,}"
        groups = len(self.rates())
        return f"<Run at update {self.step:,}{of}, with {groups} group{'s' * (groups != 1)}>"


def announce(*news: str) -> None:
    """One warning with all that is not empty, if anything is."""
    if any(news):
        warn("\n  ".join(filter(None, news)), PlanChanged)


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
