"""A run's whole past: its eras, its adjustments and its count of updates."""

from __future__ import annotations

import bisect
import functools
import itertools
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from lrplan._errors import PlanError
from lrplan._history.differences import parameter_differences, plan_differences, report
from lrplan._history.edits import Edit, renamed
from lrplan._history.handover import Handover
from lrplan._history.moments import check_moments_fit
from lrplan._history.plateau import PlateauState
from lrplan._history.takeover import take_over
from lrplan._parameters.param import Model
from lrplan._plan.options import OnLoad
from lrplan._rates.era import Adjustment, Era
from lrplan._rates.request import Request

MAX_ADJUSTMENTS = 1_000
_NO_EDIT = Edit()


class Change(NamedTuple):
    """What a run would become, and what to tell the user then."""

    timeline: Timeline
    warning: str = ""

    def owner(self, saved_name: str) -> str | None:
        """After a load, the first name of the parameter that gets what was saved under a name.

        None if it was dropped, is frozen by the user, or is reset.
        """
        edit = self.timeline.edit
        param = self.timeline.era.model.by_name.get(renamed(saved_name, edit.rename))
        return None if param is None or param.frozen or param.name in edit.reset else param.name


@dataclass
class Timeline:
    eras: list[Era]
    given: Request  # the last that this process was given, at construction or by watching a file
    step: int = 0
    known_from: int = 0  # rates before it are forgotten
    merged: int = 0  # how many entries of the history went with them
    plateau: PlateauState = field(default_factory=PlateauState)
    # The product of a parameter's cuts, where a change of peak has parted it from the plateau's.
    cuts: dict[str, float] = field(default_factory=dict)
    on_load: OnLoad | None = None  # the entries that the run began under, or was last loaded under
    edit: Edit = _NO_EDIT  # what they did at that load; it is not saved
    loaded_at: int | None = None  # the step of that load; nor is this
    listed: int | None = None  # how many adjustments the eras hold, once they have been counted

    @property
    def era(self) -> Era:
        return self.eras[-1]

    def era_at(self, step: int) -> Era:
        if step < self.known_from:
            raise PlanError(
                f"the rate of update {step:,} is no longer known: the history keeps about "
                f"{MAX_ADJUSTMENTS:,} adjustments, and older ones were merged",
                f"Ask for update {self.known_from:,} or later, or log `run.rates()` as you train.",
            )
        return self.eras[bisect.bisect_right(self.eras, step, key=lambda era: era.step) - 1]

    def names_since(self, past: Era) -> dict[str, str]:
        """If `on_load` has renamed anything since an era: its names, under today's."""
        later = itertools.takewhile(lambda era: era is not past, reversed(self.eras))
        renames = [era.rename for era in later if era.rename][::-1]
        if not renames:
            return {}
        return {functools.reduce(renamed, renames, name): name for name in past.model.by_name}

    def adjust(self, adjustment: Adjustment) -> None:
        if self.listed is None:
            self.listed = sum(len(era.adjustments) for era in self.eras)
        self.era.adjust(adjustment)
        self.listed += 1
        if self.listed > MAX_ADJUSTMENTS:
            self._merge(MAX_ADJUSTMENTS // 10)

    def _merge(self, count: int) -> None:
        self.listed = None
        for era in self.eras:
            if folded := era.adjustments[:count]:
                era.merge(len(folded))
                self.known_from = max(self.known_from, folded[-1].step)
                self.merged += len(folded)
                count -= len(folded)

    def forget_more(self) -> bool:
        """Give up some of the oldest history, for a store of fixed size. False if none is left."""
        if listed := sum(len(era.adjustments) for era in self.eras):
            self._merge((listed + 1) // 2)
        elif len(self.eras) > 1:
            self.merged += self.eras.pop(0).event is not None
            self.known_from = max(self.known_from, self.eras[0].step)
        else:
            return False
        return True

    def history(self) -> list[dict[str, Any]]:
        entries: list[dict[str, Any]] = []
        if self.merged:
            entries.append({"step": self.known_from, "kind": "merged", "count": self.merged})
        for era in self.eras:
            if era.event:
                event = {**era.event, "changes": list(era.event["changes"])}
                entries.append({"step": era.step, "kind": "change", **event})
            entries += map(_entry, era.adjustments)
        return sorted(entries, key=lambda entry: entry["step"])

    def changed(
        self, request: Request, model: Model, cause: str, how: str | None, edit: Edit = _NO_EDIT
    ) -> Timeline:
        """The timeline after a change now. This one stays as it is. For `how`, see `take_over`."""
        old = self.era
        new, handover, mode = take_over(old, self.step, request, model, how, edit.rename)
        check_moments_fit(old, new, edit.reset if cause == "resume" else None)
        handover.check_ratios(self._blended_from())
        changes = plan_differences(old.request, request)
        changes += [*edit.changes, *parameter_differences(old, new)]
        new.event = {"cause": cause, "on_change": mode, "changes": changes}
        plateau = self.plateau
        if not handover.keeps_overall:
            plateau = plateau._replace(scale=1.0)
        before, after = (each.plan.plateau for each in (old.request, request))
        if not (before and after) or (before.mode, before.against) != (after.mode, after.against):
            plateau = PlateauState(scale=plateau.scale)
        cuts = self._cuts_after(handover, new, plateau.scale)
        return replace(self, eras=[*self.eras, new], plateau=plateau, cuts=cuts)

    def _blended_from(self) -> Era | None:
        begin, length = self.era.blend
        earlier = (era for era in reversed(self.eras) if era.step < begin)
        return next(earlier, None) if self.step < begin + length else None

    def _cuts_after(self, handover: Handover, new: Era, overall: float) -> dict[str, float]:
        """A parameter's cuts stay or go with its adjustments."""
        cuts = {}
        for param in new.model.params if self.cuts or self.plateau.scale != 1 else ():
            was = handover.adjustments_from(param.name)
            own = self.cuts.get(was, self.plateau.scale) if was else 1.0 if was is None else overall
            if own != overall and not param.frozen:
                cuts[param.name] = own
        return cuts

    def given_anew(
        self, request: Request, model: Model, cause: str, edit: Edit = _NO_EDIT
    ) -> Change:
        """The resume rule: the timeline under the plan in hand, and what to tell the user."""
        old = self.era
        known = [each for each in (old.request, self.given) if each.same_plan(request, model)]
        wanted = request.over(old.request, self.given, model)
        if not wanted.asks_the_same(old.request, model):
            timeline = self.changed(wanted, model, cause, "plan", edit)
            return Change(timeline, report(old, timeline.era))
        timeline = self.changed(old.request, model, cause, None, edit)
        if not edit.changes and _same_settings(old, timeline.era):
            # With today's order of the parameters, which is that of an Optax state's rows.
            timeline, notes = replace(self, eras=[*self.eras[:-1], old.replaced(model=model)]), []
        else:
            assert timeline.era.event
            if not timeline.era.event["changes"]:
                timeline.era.event["changes"].append(
                    "the same plan now finds other depths or settings"
                )
            notes = [report(old, timeline.era)]
        if not any(each.hands_over_alike(request) for each in known):
            notes.append(
                "only on_change or blend was edited, which has no effect: they say how a plan "
                "takes over when something else in it changes"
            )
        return Change(timeline, "\n  ".join(notes))


def _same_settings(old: Era, new: Era) -> bool:
    # The patterns of past adjustments may need a tied parameter's other names.
    named = any(adjustment.match for adjustment in old.adjustments)
    if named and old.model.by_name.keys() != new.model.by_name.keys():
        return False
    return old.index_of.keys() == new.index_of.keys() and all(
        new.group_of(name).settings == group.settings
        for group in old.groups
        for name in group.names
    )


def _entry(adjustment: Adjustment) -> dict[str, Any]:
    step, kind, factor, match, value = adjustment
    patterns = match and (match[0] if len(match) == 1 else list(match))
    entry = {"step": step, "kind": kind, "factor": factor, "match": patterns}
    if kind == "plateau":
        return {**entry, "kind": "scale", "cause": "plateau", "metric": value}
    return entry if value is None else {**entry, "value": value}
