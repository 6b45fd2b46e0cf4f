"""Groups: parameters that get the same rate at every update, and the labels that loggers show."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from lrplan._parameters.names import shared_prefix
from lrplan._plan.optimizers import Optimizer
from lrplan._plan.plan import Plan
from lrplan._rates.resolve import Resolution, Settings
from lrplan._updates.trust import TrustRatio

_LONGEST = 40  # of one part of a label


class GroupSchedule(NamedTuple):
    """What fixes a parameter's rate until the next change, but for adjustments."""

    settings: Settings
    start: int  # where its schedule begins
    continue_scale: float = 1.0  # what `on_change: continue` scaled the curve by
    blend_from: float | None = None


@dataclass
class Group:
    """Outside the core, nothing reads `schedule` or `settings`: the other members tell all."""

    label: str
    names: list[str]
    optimizer: Optimizer
    schedule: GroupSchedule
    base: float = 1.0  # the product of the adjustments that are no longer listed one by one
    factor: float = 1.0  # the product of all of them

    def __post_init__(self) -> None:
        self.settings = settings = self.schedule.settings
        self.name, self.peak, self.has_decay = settings.name, settings.peak, settings.decay > 0
        self.trust: TrustRatio | None = settings.trust
        self.optimizer_number = settings.optimizer  # equal for groups with one optimizer
        self.user_frozen, self.option_set = settings.user_frozen, settings.option_set
        self.ever_trains, self.always_trains = (
            settings.thaw is not None,
            settings.thaw == 0 and not settings.stop,
        )
        self.turns = tuple(filter(None, (settings.thaw, settings.stop)))  # where `frozen` changes

    def frozen(self, step: int) -> bool:
        return self.settings.frozen(step)


def common_resolution(group: Group, resolutions: Mapping[str, Resolution]) -> Resolution:
    """Different rules may give equal settings. The fewest that do describe the whole group."""
    return min(
        map(resolutions.__getitem__, group.names), key=lambda resolution: len(resolution.winners)
    )


def label_groups(groups: list[Group], plan: Plan, resolutions: Mapping[str, Resolution]) -> None:
    """Name each group after its rules, adding only as much as tells it from the others."""

    def rules_of(group: Group) -> list[str]:
        winners = sorted({index for _, index in common_resolution(group, resolutions).winners})
        unnamed = [index for index in winners if not plan.rules[index].name]
        titles = [_title(plan, index) for index in unnamed]
        if len("/".join(titles)) > _LONGEST:
            return ["_".join(["rules", *(str(index + 1) for index in unnamed)])]
        return titles

    def depth_of(group: Group) -> str:
        depth = resolutions[group.names[0]].depth
        return "" if depth is None or not (plan.layer_decay or plan.thaw) else f"depth_{depth}"

    for group in groups:
        settings = group.settings
        fallback = "frozen" if settings.user_frozen else "/".join(rules_of(group)) or "default"
        group.label = settings.name or fallback
    _tell_apart(groups, lambda group: "/".join(rules_of(group)) if group.settings.name else "")
    _tell_apart(groups, lambda group: group.optimizer.name)
    _tell_apart(groups, depth_of)
    _tell_apart(groups, lambda group: shared_prefix(group.names))
    taken: set[str] = set()
    for group in groups:
        group.label = unused(group.label, taken)
        taken.add(group.label)


def parted_by_rules(
    groups: list[Group], plan: Plan, resolutions: Mapping[str, Resolution]
) -> list[Group]:
    """The groups as they would be if no two rules or depths happened to give equal settings.

    Logs go by these, so that their keys stay when a sweep passes `lr_mult: 1` or a decay of 0.
    """
    parts = []
    for group in groups:
        members = defaultdict(list)
        for name in group.names:
            resolution = resolutions[name]
            depth = resolution.depth if plan.layer_decay or plan.thaw else None
            members[resolution.winners, depth].append(name)
        parts += [replace(group, names=names) for names in members.values()]
    if len(parts) > len(groups):
        label_groups(parts, plan, resolutions)
    return parts


def _tell_apart(groups: list[Group], detail: Callable[[Group], str]) -> None:
    namesakes = defaultdict(list)
    for group in groups:
        namesakes[group.label].append(group)
    for alike in namesakes.values():
        details = [detail(group) for group in alike] if len(alike) > 1 else []
        if len(set(details)) > 1:
            for group, text in zip(alike, _shortened(details), strict=True):
                group.label += f"/{text}" if text else ""


def _shortened(details: list[str]) -> list[str]:
    """If dotted names are long: from the last segment that all share, as far as they differ."""
    if max(map(len, details)) <= _LONGEST:
        return details
    start = shared_prefix(list(filter(None, details))).count(".")
    rests = [detail.split(".")[start:] for detail in details]
    for count in range(1, max(map(len, rests)) + 1):
        texts = [".".join(rest[:count]) for rest in rests]
        if len(set(texts)) == len(set(details)):
            break
    return [text[-_LONGEST:].lstrip(".") for text in texts]


def unused(label: str, taken: set[str]) -> str:
    candidate, count = label, 1
    while candidate in taken:
        count += 1
        candidate = f"{label}/{count}"
    return candidate


def _title(plan: Plan, index: int) -> str:
    rule = plan.rules[index]
    depths = (f"depth_{re.sub(r'[.]+$', '_up', str(depth))}" for depth in rule.depth or ())
    title = slug([*(rule.match or ()), *(rule.kind or ()), *(rule.role or ()), *depths])
    if not title and not rule.regex and not rule.exclude:
        return "default"
    return title if 0 < len(title) <= _LONGEST else f"rule_{index + 1}"


def slug(patterns: Iterable[str]) -> str:
    """Patterns in the characters that every logger accepts in a key."""
    parts = (re.sub(r"[^\w.]+", "_", p.replace("..", "_")).replace("._", ".") for p in patterns)
    return "_".join(filter(None, (re.sub(r"_?\.+", ".", part).strip("._") for part in parts)))
