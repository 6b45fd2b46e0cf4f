"""Everything that a run is asked to do: a plan, a length, and the sizes of the units."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from lrplan._errors import PlanError, within
from lrplan._parameters.param import Model
from lrplan._plan.plan import Plan, PlanSource, PlanWithoutLr, load, load_with
from lrplan._record import plain
from lrplan._schedules.clock import Clock, Frame, Units
from lrplan._schedules.lengths import Span, parse_total

TotalLike = int | float | str | None
_HANDOVER = ("on_change", "blend")
_NOT_COMPARED = ("total", "on_load", *_HANDOVER)


@dataclass(frozen=True)
class Request:
    plan: Plan
    total: Span | None
    units: Units
    # The total that was passed beside the plan. An edited file is read with it again.
    passed_total: TotalLike = field(default=None, compare=False)

    @classmethod
    def of(cls, source: PlanSource, total: TotalLike, units: Units) -> Request:
        plan = load(source)
        if total is None:
            return cls(plan, plan.total, units)
        with within("total"):
            span = parse_total(plain(total))
        if plan.total is not None:
            clock = Clock(((0, units),))
            with plan._located():
                if span != plan.total and (
                    Frame.of_run(clock, span).end != Frame.of_run(clock, plan.total).end
                ):
                    raise PlanError(
                        f"is {plan.total} in the plan, but {span} was passed",
                        "Give it once, or make the two agree.",
                        ("total",),
                    )
        return cls(plan, plan.total or span, units, total)

    def updated(self, source: PlanSource | None, total: TotalLike, units: Units) -> Request:
        """With what is given in place of what it had."""
        units = Units(**{**self.units._written(), **units._written()})
        if source is None:
            keeps_its_total = total is None or self.plan.total is None
            source = self.plan if keeps_its_total else self.plan.replace(total=total)
        new = Request.of(load_with(source, {"lr": None}), total, units)
        return Request(new.plan, new.total or self.total, units)

    def plan_keys(self) -> dict[str, Any]:
        """The plan without its length, and without how it takes over."""
        keys = {k: v for k, v in self.plan.__dict__.items() if k not in _NOT_COMPARED}
        return {**keys, "lr": None} if isinstance(self.plan, PlanWithoutLr) else keys

    def asks_the_same(self, other: Request, model: Model) -> bool:
        # Over an optimizer that the user built, leaving a key out is not writing its default.
        if model.algorithm and self._overrides() != other._overrides():
            return False
        return (self.plan_keys(), self.total, self.units) == (
            other.plan_keys(),
            other.total,
            other.units,
        )

    def _overrides(self) -> set[str]:
        return self.plan.optimizer.model_fields_set | self.plan.model_fields_set & {"weight_decay"}

    def hands_over_alike(self, other: Request) -> bool:
        return all(getattr(self.plan, key) == getattr(other.plan, key) for key in _HANDOVER)
