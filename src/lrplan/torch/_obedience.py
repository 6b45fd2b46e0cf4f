"""Refusing a plan that asks more of an optimizer's class than it was found to do."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from lrplan._errors import PlanError, warn
from lrplan._run import Era
from lrplan.torch._agreement import check_algorithms
from lrplan.torch._combined import Combined
from lrplan.torch._options import MEMBER_KEY
from lrplan.torch._params.groups import ParamGroups
from lrplan.torch._trial import Conduct

_FAR = 2**24  # how far a run without a total is looked into


class _Tried(NamedTuple):
    """The optimizer that was attached, or one of several."""

    conduct: Conduct
    kind: str
    label: str | None = None


def _each(conduct: Conduct, groups: ParamGroups) -> Iterator[_Tried]:
    if not isinstance(optimizer := groups.optimizer, Combined):
        yield _Tried(conduct, type(optimizer).__name__)
        return
    for label, own in conduct.members.items():
        yield _Tried(Conduct(*own), type(optimizer.members[label]).__name__, label)


def check_obeys(conduct: Conduct, groups: ParamGroups, era: Era) -> None:
    check_algorithms(groups, era)
    for tried in _each(conduct, groups):
        if not tried.conduct.takes_new_groups and _regroups(tried, groups, era):
            raise PlanError(
                f"{tried.kind} trains only the groups that it was built with, each in its place, "
                "and this would split them or leave some out",
                "Build it with one group, not empty, for each set of parameters that the plan "
                "treats alike. It goes with neither freezing nor trust.",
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
    steps = list(steps)
    for tried in _each(conduct, groups):
        moves, differ = _what_rates_do(era, _trained_by(tried, groups, era), steps, factors)
        if moves and not tried.conduct.follows_schedule:
            raise PlanError(
                f"in a trial, {tried.kind} did not apply a new rate at the next update, so it "
                "cannot follow a schedule, an adjustment, or any rate but the one that it was "
                "built with",
                "Use another optimizer, or switch off its own warmup or schedule if it has one.",
            )
        if moves and differ and not tried.conduct.rates_by_group:
            raise PlanError(
                f"{tried.kind} does not give each group its own rate, and here the rates differ",
                "Give all parameters that train one rate, or use another optimizer.",
            )


def warn_of_doubts(conduct: Conduct, groups: ParamGroups, era: Era) -> None:
    """If the plan would have a class that could not be tried do other than it does alone."""
    for tried in _each(conduct, groups):
        if tried.conduct.doubt and (
            _regroups(tried, groups, era)
            or _what_rates_do(era, _trained_by(tried, groups, era), steps_across(era), {})[0]
        ):
            warn(
                f"{tried.kind} could not be tried on scratch tensors ({tried.conduct.doubt}). "
                'Make sure that each update reads group["lr"] from every one of its groups.'
            )


def _trained_by(tried: _Tried, groups: ParamGroups, era: Era) -> list[int]:
    """The indices of the era's groups."""
    if tried.label is None:
        return [at for at, group in enumerate(era.groups) if not group.user_frozen]
    live = zip(groups.names, groups.optimizer.param_groups, strict=True)
    ours = (name for names, group in live if group[MEMBER_KEY] == tried.label for name in names)
    return sorted({era.index_of[name] for name in ours})


def _regroups(tried: _Tried, groups: ParamGroups, era: Era) -> bool:
    ours, shares = _trained_by(tried, groups, era), groups.shares(era)
    origins = [groups.parts[at].origin for index in ours for at, _ in shares.get(index, ())]
    built = [at for at, label in enumerate(groups.built) if label == tried.label]
    planned = (era.groups[index] for index in ours if index in shares)
    return sorted(origins) != built or any(
        group.trust or group.turns or not group.ever_trains for group in planned
    )


def _what_rates_do(
    era: Era, ours: list[int], steps: Iterable[int], factors: Mapping[int, float]
) -> tuple[bool, bool]:
    """Whether any leaves the rate that its group was built with, and whether they differ."""
    trust = any(era.groups[at].trust for at in ours)
    moves, differ = trust or bool(era.request.plan.plateau), trust
    own = [{era.model.rates.get(name, math.nan) for name in group.names} for group in era.groups]
    for step in steps:
        rates = [rate * factors.get(at, 1) for at, rate in enumerate(era.next_rates(step))]
        training = [at for at in ours if not era.groups[at].frozen(step)]
        moves |= any(own[at] != {rates[at]} for at in training)
        differ |= len({rates[at] for at in training}) > 1
    return moves, differ


def steps_across(era: Era) -> Iterator[int]:
    """A sample. What it misses is caught at the update itself."""
    end = max(era.total or _FAR, era.step + 1)
    powers = (era.step + 2**power - 1 for power in range(25))
    turns = (turn for group in era.groups for turn in group.turns)
    yield from (step for step in (*powers, *turns, end - 1) if era.step <= step < end)
