"""The controller: all that bindings and tools may do to a run."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

from lrplan._checkpoints import state
from lrplan._errors import PlanChanged, PlanError, warn
from lrplan._history.differences import adopted, report
from lrplan._history.edits import Edit, edit_of, joined
from lrplan._history.plateau import cut
from lrplan._history.takeover import first_era
from lrplan._history.timeline import Change, Timeline
from lrplan._parameters.param import Model
from lrplan._parameters.ranges import check_ranges
from lrplan._plan.files import PlanFile
from lrplan._plan.options import OnLoad, Plateau
from lrplan._plan.plan import load_with
from lrplan._rates.era import Adjustment, Era
from lrplan._rates.idle import warn_of_idle_settings
from lrplan._rates.request import Request, TotalLike
from lrplan._run.binding import Binding
from lrplan._run.monitor import Measurement, Monitor, Sums
from lrplan._run.watch import report_ignored
from lrplan._schedules.clock import Units


class Controller:
    """A change is first proposed, which alters nothing, and then committed."""

    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self.binding, self.monitor = Binding(), Monitor()
        self.request = timeline.era.request  # what a load compares the saved plan with
        self._passed_total = self.request.passed_total
        self._warned_past: int | None = None

    @classmethod
    def start(cls, request: Request, model: Model) -> Controller:
        era = first_era(request, model)
        if (decay := request.plan.layer_decay) and decay.layers:
            with request.plan._located():
                check_ranges(model.whole(), decay.layers)
        warn_of_idle_settings(era)
        return cls(Timeline([era], request, on_load=request.plan.on_load))

    @property
    def era(self) -> Era:
        return self._timeline.eras[-1]

    @property
    def step(self) -> int:
        """The count as it was last known. Only `timeline` and `logs` ask the binding."""
        return self._timeline.step

    def timeline(self) -> Timeline:
        if (step := self.binding.read_step()) is not None:
            self.set_step(step)
            self.warn_if_past_total()
        return self._timeline

    def rates(self, step: int) -> dict[str, float]:
        era = self._timeline.era_at(step)
        past = (era.rate(index, step) for index in range(len(era.groups)))
        pairs = zip(era.groups, era.next_rates(step) if step >= self.step else past, strict=True)
        return {group.label: rate for group, rate in pairs if not group.user_frozen}

    def logs(self) -> dict[str, float]:
        """The rates of the last update and the figures last measured, as trainers log them."""
        step = max(self.timeline().step - 1, self._timeline.known_from)
        era = self._timeline.era_at(step)
        rates = {
            f"learning_rate/{label}": era.rate(era.index_of[names[0]], step)
            for label, names in era.logged.items()
        }
        logs = {"learning_rate": max(rates.values()), **rates}
        if measured := self.measurement():
            for label, figures in measured.figures(measured.era.logged).items():
                del figures["step"], figures["lr"]
                logs |= {f"{key}/{label}": value for key, value in figures.items()}
        return logs

    def record(self, step: int, sums: Mapping[str, Sums]) -> None:
        """Take what a binding measured around an update that has been counted."""
        if step >= self._timeline.known_from:
            era = self._timeline.era_at(step)
            self.monitor.record(era, step, {n: s for n, s in sums.items() if n in era.index_of})

    def measurement(self) -> Measurement | None:
        """The last one, unless a load has taken the run back to before it."""
        step = self.timeline().step
        self.binding.read_measurement()
        last = self.monitor.last
        return last if last and last.step < step else None

    def set_step(self, step: int) -> None:
        self._timeline.step = step

    def warn_if_past_total(self) -> None:
        total = self.era.total
        if total is not None and self._timeline.step > total and self._warned_past != total:
            self._warned_past = total
            warn(
                f"training has gone past total, {total:,} updates: a schedule that has ended "
                "holds its last value. To stretch it, raise total."
            )

    def resumed(self, saved: Timeline) -> Change:
        """The run after loading `saved`."""
        edit = self._edit(saved.on_load, saved.era.model.by_name)
        timeline, warning = saved.given_anew(self.request, self.era.model, "resume", edit)
        return Change(self._loaded(timeline, edit), warning)

    def followed(self, saved: Timeline, since: int) -> Change:
        """The same, if this plan made the updates from `since` on, and `saved` missed that."""
        edit = self._edit(saved.on_load, saved.era.model.by_name)
        plain = replace(self.request, plan=self.request.plan.replace(blend=None))
        new = replace(saved, step=since).changed(plain, self.era.model, "resume", "follow", edit)
        timeline = replace(self._loaded(new, edit), step=saved.step, given=self.request)
        return Change(timeline, report(saved.era, new.era))

    def started_at(self, step: int, had: Mapping[str, float | None]) -> Change:
        """The run after `step` updates without lrplan, in which parameters had these rates."""
        era = first_era(self.request, self.era.model)
        edit = self._edit(None, had) if had else Edit()
        timeline = self._loaded(Timeline([era], self.request, step), edit)
        return Change(timeline, adopted(era, step, had, edit))

    def _on_load(self) -> OnLoad | None:
        return joined(self._timeline.on_load, self.request.plan.on_load)

    def _edit(self, saved_under: OnLoad | None, saved: Collection[str]) -> Edit:
        with self.request.plan._located():
            return edit_of(self._on_load(), saved_under, saved, self.era.model)

    def _loaded(self, timeline: Timeline, edit: Edit) -> Timeline:
        given, step = self._timeline.given, timeline.step
        return replace(timeline, given=given, on_load=self._on_load(), edit=edit, loaded_at=step)

    def with_model(self, model: Model) -> Change:
        """The run under the same plan with other parameters."""
        return Change(self.timeline().changed(self.era.request, model, "parameters", None))

    def commit(self, change: Change, install: Callable[[], None] = lambda: None) -> None:
        """`install` puts moments or new tensors in place. The caller then warns."""
        self.binding.check(change.timeline.era)
        install()
        self._timeline = change.timeline
        self.binding.apply()

    def change(self, request: Request, with_plan: bool = False) -> None:
        timeline, in_force, model = self.timeline(), self.era.request, self.era.model
        same = request.asks_the_same(in_force, model)
        was_restart = in_force.plan.on_change == "restart"
        restarts = with_plan and request.plan.on_change == "restart" and (same or not was_restart)
        if same and request.hands_over_alike(in_force) and not (restarts and self._is_anew()):
            if request.plan.on_load != in_force.plan.on_load:
                self.request = request
            return
        self.commit(
            Change(timeline.changed(request, model, "call", "restart" if restarts else "plan"))
        )
        self.request = request
        if request.plan != in_force.plan:
            warn_of_idle_settings(self.era)
        had_own, has_own = ("lr" not in each.plan.model_fields_set for each in (in_force, request))
        if had_own and not has_own and len(set(model.rates.values())) > 1:
            warn(
                "the plan's `lr` replaces the different rates of the optimizer's own groups. To "
                "keep their ratios, leave `lr` out and use `scale` or `set_lr`."
            )

    def resize(self, total: TotalLike, units: Units) -> None:
        """Other sizes before the first update, when there is no rate to hand over."""
        request = self.era.request.updated(None, total, units, self.era.model)
        self.commit(Change(self.timeline().changed(request, self.era.model, "call", None)))
        self.request = request

    def _is_anew(self) -> bool:
        """Whether to restart the plan in force. A script that loads and then calls does so once."""
        timeline = self._timeline
        if self.era.origin == self.step:
            return False
        repeated = self.era.restarted and timeline.loaded_at == self.step
        timeline.loaded_at = None
        if repeated:
            warn(
                f"the run that was just loaded has restarted under this plan, at update "
                f"{self.era.origin:,}, and goes on. To restart it again, repeat the call."
            )
        return not repeated

    def take_up_edit(self, file: PlanFile, defaults: Mapping[str, Any]) -> None:
        """Follow an edit of the plan file, or say why not."""
        timeline = self.timeline()
        try:
            given = Request.of(load_with(file, defaults), self._passed_total, timeline.given.units)
            request = replace(
                given, total=given.total or timeline.given.total or self.era.request.total
            )
            timeline, warning = timeline.given_anew(request, self.era.model, "watch")
            self.commit(Change(replace(timeline, given=given)))
        except Exception as problem:  # even a fault in a curve of the user's must not end the run
            report_ignored(problem)
        else:
            self.request = given
            announce(warning)
            warn_of_idle_settings(self.era)

    def adjust(self, adjustment: Adjustment) -> None:
        era = self.era
        if groups := era.split_for(adjustment.match):
            era = era.replaced(groups=groups)
            self.binding.check(era)
        for index in era.selection(adjustment.match):
            if not 1e-100 < era.groups[index].factor * adjustment.factor < 1e100:
                raise PlanError(
                    "the adjustments would multiply to less than 1e-100 or more than 1e100",
                    "`scale` compounds. To give a rate outright, use `set_lr`.",
                )
        factors = dict.fromkeys(era.selection(adjustment.match), adjustment.factor)
        self.binding.check_adjustment(era, factors)
        self._timeline.eras[-1] = era
        self._timeline.adjust(adjustment)
        self.binding.apply()

    def observe(self, metric: float, options: Plateau) -> None:
        timeline = self.timeline()
        plateau, is_due = timeline.plateau.after(metric, options)
        if is_due:
            self._cut(options, metric if math.isfinite(metric) else None)
        timeline.plateau = plateau
        self.binding.apply()

    def plateau_is_unfed(self) -> bool:
        seen = self.timeline().plateau
        return bool(self.era.request.plan.plateau) and seen.best is None and not seen.waited

    def _cut(self, options: Plateau, metric: float | None) -> None:
        """Each parameter's cuts have their own floor."""
        timeline, scale, overall = self._timeline, self._timeline.plateau.scale, self.era.overall
        common = cut(scale, options) / scale
        members: dict[float, list[str]] = {}
        for param in self.era.model.params if timeline.cuts else ():
            if not param.frozen:
                own = timeline.cuts.get(param.name, scale)
                factor = cut(own, options) / own
                members.setdefault(common if math.isclose(factor, common) else factor, []).append(
                    param.name
                )
        alike = members.keys() <= {common}
        for factor, names in [(common, [])] if alike else members.items():
            if factor < 1:
                self.adjust(Adjustment(self.step, "plateau", factor, tuple(names) or None, metric))
        self.era.overall = overall * common
        timeline.cuts = {name: cut(own, options) for name, own in timeline.cuts.items()}

    def pickled(self) -> dict[str, Any]:
        """Plain data. The plans bring their files, and the classes of the user's curves."""
        plans = [self.request.plan, *(era.request.plan for era in self._timeline.eras)]
        request = {**state.dump_request(self.request), "passed_total": self._passed_total}
        saved = {"state": state.dump(self.timeline()), "request": request}
        return {"plans": plans, **saved, "warned_past": self._warned_past}

    @classmethod
    def unpickled(cls, data: dict[str, Any]) -> Controller:
        self, request = cls(state.restore(data["state"])), dict(data["request"])
        self._passed_total, self._warned_past = request.pop("passed_total"), data["warned_past"]
        self.request = replace(state.StoredRequest(**request).restored(), plan=data["plans"][0])
        for era, plan in zip(self._timeline.eras, data["plans"][1:], strict=True):
            era.request = replace(era.request, plan=plan)
        return self


def announce(*warnings: str) -> None:
    """One warning with all that is not empty, if anything is."""
    if any(warnings):
        warn("\n  ".join(filter(None, warnings)), PlanChanged)
