"""Refusing a plan that asks more of an optimizer's class than it was found to do."""

import math
from collections.abc import Iterable, Iterator, Mapping

from lrplan._errors import PlanError
from lrplan._run import Era
from lrplan.torch._params.groups import ParamGroups
from lrplan.torch._trial import Conduct

_FAR = 2**24  # how far a run without a total is looked into


def check_obeys(conduct: Conduct, groups: ParamGroups, era: Era) -> None:
    if not conduct.takes_new_groups and _regroups(groups, era):
        raise PlanError(
            f"{type(groups.optimizer).__name__} trains only the groups that it was built with, "
            "each in its place, and this would split them or leave some out",
            "Build it with one group, not empty, for each set of parameters that the plan treats "
            "alike. It goes with neither freezing nor trust.",
        )
    check_rates(conduct, groups, era, steps_across(era))


def check_rates(
    conduct: Conduct,
    groups: ParamGroups,
    era: Era,
    steps: Iterable[int],
    factors: Mapping[int, float] = {},
) -> None:
    if conduct.follows_schedule and conduct.rates_by_group:
        return
    moves, differ = _what_rates_do(era, steps, factors)
    kind = type(groups.optimizer).__name__
    if moves and not conduct.follows_schedule:
        raise PlanError(
            f"in a trial, {kind} did not apply a new rate at the next update, so it cannot follow "
            "a schedule, an adjustment, or any rate but the one that it was built with",
            "Use another optimizer, or switch off its own warmup or schedule if it has one.",
        )
    if moves and differ:
        raise PlanError(
            f"{kind} does not give each group its own rate, and here the rates differ",
            "Give all parameters that train one rate, or use another optimizer.",
        )


def asks_anything(groups: ParamGroups, era: Era) -> bool:
    """Whether the plan would have the optimizer do other than it does alone."""
    return _regroups(groups, era) or _what_rates_do(era, steps_across(era), {})[0]


def _regroups(groups: ParamGroups, era: Era) -> bool:
    origins = [groups.parts[at].origin for some in groups.shares(era).values() for at, _ in some]
    planned = (group for group in era.groups if not group.user_frozen)
    return sorted(origins) != list(range(groups.built)) or any(
        group.trust or group.turns or not group.ever_trains for group in planned
    )


def _what_rates_do(
    era: Era, steps: Iterable[int], factors: Mapping[int, float]
) -> tuple[bool, bool]:
    """Whether any leaves the rate that its group was built with, and whether they differ."""
    trust = any(group.trust for group in era.groups)
    moves, differ = trust or bool(era.request.plan.plateau), trust
    own = [{era.model.rates.get(name, math.nan) for name in group.names} for group in era.groups]
    for step in steps:
        rates = [rate * factors.get(at, 1) for at, rate in enumerate(era.next_rates(step))]
        training = [at for at, group in enumerate(era.groups) if not group.frozen(step)]
        moves |= any(own[at] != {rates[at]} for at in training)
        differ |= len({rates[at] for at in training}) > 1
    return moves, differ


def steps_across(era: Era) -> Iterator[int]:
    """A sample. What it misses is caught at the update itself."""
    end = max(era.total or _FAR, era.step + 1)
    powers = (era.step + 2**power - 1 for power in range(25))
    turns = (turn for group in era.groups for turn in group.turns)
    yield from (step for step in (*powers, *turns, end - 1) if era.step <= step < end)
