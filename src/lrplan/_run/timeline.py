"""A run's whole past: its eras, its adjustments and its count of updates."""

from __future__ import annotations

import bisect
from dataclasses import dataclass, field, replace
from typing import Any

from lrplan._errors import PlanError, quote
from lrplan._parameters.param import Model
from lrplan._run.brief import Brief
from lrplan._run.differences import parameter_differences, plan_differences, report
from lrplan._run.era import Adjustment, Era
from lrplan._run.plateau import Patience
from lrplan._run.takeover import algorithm_of, mode_for, next_era

MAX_ADJUSTMENTS = 1_000


@dataclass
class Timeline:
    eras: list[Era]
    given: Brief  # the last that this process was given, at construction or by watching a file
    step: int = 0
    horizon: int = 0  # rates before it are forgotten
    merged: int = 0  # how many entries of the history went with them
    patience: Patience = field(default_factory=Patience)

    @property
    def era(self) -> Era:
        return self.eras[-1]

    def era_at(self, step: int) -> Era:
        if step < self.horizon:
            raise PlanError(
                f"the rate of update {step:,} is no longer known: the history keeps about "
                f"{MAX_ADJUSTMENTS:,} adjustments, and older ones were merged",
                f"Ask for update {self.horizon:,} or later, or log `run.rates()` as you train.",
            )
        return self.eras[bisect.bisect_right(self.eras, step, key=lambda era: era.step) - 1]

    def adjust(self, adjustment: Adjustment) -> None:
        self.era.adjust(adjustment)
        if sum(len(era.adjustments) for era in self.eras) > MAX_ADJUSTMENTS:
            self._merge(MAX_ADJUSTMENTS // 10)

    def _merge(self, count: int) -> None:
        for era in self.eras:
            if folded := era.adjustments[:count]:
                era.merge(len(folded))
                self.horizon = max(self.horizon, folded[-1].step)
                self.merged += len(folded)
                count -= len(folded)

    def forget_more(self) -> bool:
        """Give up some of the oldest history, for a store of fixed size. False if none is left."""
        if listed := sum(len(era.adjustments) for era in self.eras):
            self._merge((listed + 1) // 2)
        elif len(self.eras) > 1:
            self.merged += self.eras.pop(0).event is not None
            self.horizon = max(self.horizon, self.eras[0].step)
        else:
            return False
        return True

    def history(self) -> list[dict[str, Any]]:
        entries: list[dict[str, Any]] = []
        if self.merged:
            entries.append({"step": self.horizon, "kind": "merged", "count": self.merged})
        for era in self.eras:
            if era.event:
                event = {**era.event, "changes": list(era.event["changes"])}
                entries.append({"step": era.step, "kind": "change", **event})
            entries += map(_entry, era.adjustments)
        return sorted(entries, key=lambda entry: entry["step"])

    def changed(self, brief: Brief, model: Model, cause: str, mode: str | None) -> Timeline:
        """The timeline after a change now. This one stays as it is."""
        old = self.era
        new = next_era(old, self.step, brief, model, mode)
        _check_moments_fit(old, new)
        changes = plan_differences(old.brief, brief) + parameter_differences(old, new)
        new.event = {"cause": cause, "on_change": mode, "changes": changes}
        patience = self.patience
        if new.overall != old.overall:
            patience = patience._replace(scale=1.0)
        before, after = (getattr(each.plan.plateau, "mode", None) for each in (old.brief, brief))
        if before != after:
            patience = Patience(scale=patience.scale)
        return replace(self, eras=[*self.eras, new], patience=patience)

    def given_anew(self, brief: Brief, model: Model, cause: str) -> tuple[Timeline, str]:
        """The resume rule: the timeline under the plan in hand, and what to tell the user."""
        old = self.era
        known = [each for each in (old.brief, self.given) if each.asks_the_same(brief, model)]
        if not known:
            line = self.changed(brief, model, cause, mode_for(old, brief))
            return line, report(old, line.era)
        line = self.changed(old.brief, model, cause, None)
        if _same_settings(old, line.era):
            line, notes = replace(self, eras=list(self.eras)), []
        else:
            assert line.era.event
            if not line.era.event["changes"]:
                line.era.event["changes"].append("the same plan now finds other depths or settings")
            notes = [report(old, line.era)]
        if not any(each.hands_over_alike(brief) for each in known):
            notes.append(
                "only on_change or blend was edited, which has no effect: they say how a plan "
                "takes over when something else in it changes"
            )
        return line, "\n  ".join(notes)


def _same_settings(old: Era, new: Era) -> bool:
    return old.index_of.keys() == new.index_of.keys() and all(
        new.group_of(name).track.settings == group.track.settings
        for group in old.groups
        for name in group.names
    )


def _check_moments_fit(old: Era, new: Era) -> None:
    if algorithm_of(old) != algorithm_of(new):
        raise PlanError(
            f"the run's optimizer is {algorithm_of(old)}, and its state does not fit "
            f"{algorithm_of(new)}",
            "Keep the optimizer. Or build the new one, load no state into it, and call "
            "`run.advance(n)` with the number of updates that are done.",
        )
    for param in new.model.params:
        was = old.model.by_name.get(param.name)
        if was and was.shape != param.shape and not (was.frozen or param.frozen):
            raise PlanError(
                f"{quote(param.name)} had the shape {was.shape}, and now has {param.shape}",
                "Its saved state does not fit. Give a replaced layer a new name: it starts fresh.",
            )


def _entry(adjustment: Adjustment) -> dict[str, Any]:
    step, kind, factor, match, value = adjustment
    patterns = match and (match[0] if len(match) == 1 else list(match))
    entry = {"step": step, "kind": kind, "factor": factor, "match": patterns}
    if kind == "plateau":
        return {**entry, "kind": "scale", "cause": "plateau", "metric": value}
    return entry if value is None else {**entry, "value": value}
