"""Everything that a run is asked to do: a plan, a length, and the sizes of the units."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field, replace
from typing import Any

from lrplan._errors import PlanError, within
from lrplan._parameters.param import Model
from lrplan._plan.plan import Plan, PlanSource, PlanWithoutLr, load, load_with
from lrplan._record import plain
from lrplan._schedules.clock import Clock, Units, same_total
from lrplan._schedules.lengths import Span, parse_total, without_lengths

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
        with plan._located():
            if plan.total is not None and not same_total(Clock(((0, units),)), span, plan.total):
                raise PlanError(
                    f"is {plan.total} in the plan, but {span} was passed",
                    "Give it once, or make the two agree.",
                    ("total",),
                )
        return cls(plan, plan.total or span, units, total)

    def defaults(self, model: Model) -> dict[str, float | None]:
        """What stands in for an `lr` that a later plan leaves out, as it would have in this one."""
        rates = set() if isinstance(self.plan, PlanWithoutLr) else set(model.rates.values())
        return {"lr": rates.pop() if len(rates) == 1 else None}

    def updated(
        self, source: PlanSource | None, total: TotalLike, units: Units, model: Model
    ) -> Request:
        """With what is given in place of what it had."""
        units = Units(**{**self.units._written(), **units._written()})
        if source is None and total is None:
            return Request(self.plan, self.total, units)
        if source is None:
            source = self.plan if self.plan.total is None else self.plan._edited(total=total)
        new = Request.of(load_with(source, self.defaults(model)), total, units)
        return Request(new.plan, new.total or self.total, units)

    def over(self, in_force: Request, given: Request, model: Model) -> Request:
        """With the live changes that made `given` into `in_force`, unless this gives a new value.

        The plan, the total and each unit's size count on their own.
        """
        plan = self.plan
        if self.same_plan(given, model) and not self.same_plan(in_force, model):
            edited = () if self.hands_over_alike(given) else _HANDOVER
            plan = in_force.plan._edited(**{key: getattr(plan, key) for key in edited})
        live = in_force.total != given.total
        total = in_force.total if live and self._leaves(given.total) else self.total
        if plan.total not in (None, total):
            plan = plan._edited(total=total)
        sizes = {
            key: now if now != was and size in (None, was) else size
            for key, size in vars(self.units).items()
            for now, was in [(getattr(in_force.units, key), getattr(given.units, key))]
        }
        return replace(self, plan=plan, total=total, units=Units(**sizes))

    def _leaves(self, total: Span | None) -> bool:
        """Whether it has no other total than this one, in whatever unit."""
        clock = Clock(((0, self.units),))
        with contextlib.suppress(PlanError):
            return self.total is None or same_total(clock, self.total, total)
        return False

    def plan_keys(self) -> dict[str, Any]:
        """The plan without its length, and without how it takes over."""
        keys = {k: v for k, v in self.plan.__dict__.items() if k not in _NOT_COMPARED}
        return {**keys, "lr": None} if isinstance(self.plan, PlanWithoutLr) else keys

    def asks_the_same(self, other: Request, model: Model) -> bool:
        same_lengths = (self.total, self.units) == (other.total, other.units)
        return same_lengths and self.same_plan(other, model)

    def same_plan(self, other: Request, model: Model) -> bool:
        return self._compared(model) == other._compared(model)

    def same_but_for_lengths(self, other: Request, model: Model) -> bool:
        plans = (self.plan, other.plan)
        mine, theirs = ([plan.trust, *(rule._merged for rule in plan.rules)] for plan in plans)
        before, after = self._compared(model), other._compared(model)
        return mine == theirs and without_lengths(before) == without_lengths(after)

    def _compared(self, model: Model) -> tuple[Any, ...]:
        # Over an optimizer that the user built, leaving a key out is not writing its default.
        return (*self.plan_keys().values(), model.algorithm and self._overrides())

    def _overrides(self) -> set[str]:
        return self.plan.optimizer.model_fields_set | self.plan.model_fields_set & {"weight_decay"}

    def hands_over_alike(self, other: Request) -> bool:
        return all(getattr(self.plan, key) == getattr(other.plan, key) for key in _HANDOVER)
