"""What a change changes, in words."""

import difflib
from collections import defaultdict
from collections.abc import Mapping

from lrplan._errors import some
from lrplan._history.edits import Edit, renamed
from lrplan._history.handover import former_names
from lrplan._parameters.names import summary
from lrplan._rates.era import Era
from lrplan._rates.request import Request
from lrplan._record import flow

_MOST_GROUPS = 6  # that a warning lists


def plan_differences(old: Request, new: Request) -> list[str]:
    before, after = ({**b.plan_keys(), "total": b.total, **b.units.__dict__} for b in (old, new))
    lines = []
    for key in before:
        if key == "rules":
            lines += _rule_differences(old, new)
        elif before[key] != after[key]:
            lines.append(f"{key}: {flow(before[key])} -> {flow(after[key])}")
    return lines


def _rule_differences(old: Request, new: Request) -> list[str]:
    before, after = old.plan.rules, new.plan.rules
    lines = []
    for tag, i, i_end, j, j_end in difflib.SequenceMatcher(None, before, after).get_opcodes():
        if tag == "replace" and i_end - i == j_end - j:
            pairs = zip(range(i, i_end), range(j, j_end), strict=True)
            lines += [f"rule {b + 1}: {flow(before[a])} -> {flow(after[b])}" for a, b in pairs]
        elif tag != "equal":
            lines += [f"rule {a + 1} removed: {flow(before[a])}" for a in range(i, i_end)]
            lines += [f"rule {b + 1} added: {flow(after[b])}" for b in range(j, j_end)]
    return lines


def parameter_differences(old: Era, new: Era) -> list[str]:
    former, after = former_names(old, new), new.model.by_name
    pairs = [(old.model.by_name[was], after[name]) for name, was in former.items()]
    sorts = {
        "new parameters, which start fresh": [
            p.name for p in new.model.params if p.name not in former
        ],
        "dropped parameters": [
            p.name for p in old.model.params if renamed(p.name, new.rename) not in after
        ],
        "now frozen outside the plan": [p.name for was, p in pairs if p.frozen and not was.frozen],
        "no longer frozen outside the plan": [p.name for was, p in pairs if was.frozen > p.frozen],
        "now of another kind": [p.name for was, p in pairs if p.kind != was.kind],
    }
    return [f"{sort}: {some(names)}" for sort, names in sorts.items() if names]


def ended_adjustments(old: Era, new: Era) -> list[str]:
    """A line, if there are any: a lower `lr` may then raise a rate."""
    pairs = ((n, old.group_of(was), new.group_of(n)) for n, was in former_names(old, new).items())
    names = [n for n, was, now in pairs if was.factor != 1 == now.factor and not now.user_frozen]
    return [f"a new peak ends the adjustments of {some(names)}"] if names else []


def rate_differences(old: Era, new: Era, step: int) -> dict[tuple[str, str], list[str]]:
    """The parameters whose rate or decay differs at `step`, by what they had and what they get."""
    changes = defaultdict(list)
    before, after = _described(old, step), _described(new, step)
    former = former_names(old, new)
    for name, index in new.index_of.items():
        if was := former.get(name):
            had, gets = before[old.index_of[was]], after[index]
            if had != gets:
                shown = 1 if had[1] == gets[1] or "frozen" in (had[0], gets[0]) else 2
                changes[", ".join(had[:shown]), ", ".join(gets[:shown])].append(name)
    return changes


def _described(era: Era, step: int) -> list[tuple[str, str]]:
    return [
        (
            "frozen" if group.frozen(step) else f"{era.rate(index, step):.6g}",
            f"decay {era.decay(index, step):.6g}",
        )
        for index, group in enumerate(era.groups)
    ]


def report(old: Era, new: Era) -> str:
    """The text of the `PlanChanged` warning."""
    assert new.event
    step, mode = new.step, new.event["on_change"]
    blends = mode and new.blend[1] and new.blend[0] == step
    blend = f", blended over {new.blend[1]:,} updates" if blends else ""
    what = f"the plan changed at update {step:,} (on_change: {mode}{blend})"
    lines = [what if mode else f"the parameters changed at update {step:,}"]
    lines += _first(new.event["changes"], 2 * _MOST_GROUPS, "changes")
    lines += ended_adjustments(old, new)
    changes = [
        f"  {summary(names)}: {had} -> {gets}"
        for (had, gets), names in rate_differences(old, new, step).items()
    ]
    if changes:
        lines += ["rates at the next update:", *_first(changes, _MOST_GROUPS, "groups")]
    else:
        lines.append(
            f"rates at the next update stay, the highest at {max(new.next_rates(step)):.6g}"
        )
    return "\n  ".join(line if len(line) <= 300 else f"{line[:297]}..." for line in lines)


def adopted(era: Era, step: int, had: Mapping[str, float | None], edit: Edit) -> str:
    """The same for a run that began without lrplan, whose parameters had the rates `had`."""
    lines = [f"the plan takes over a run at update {step:,}", *edit.changes]
    had = {renamed(name, edit.rename): rate for name, rate in had.items()}
    if fresh := [
        p.name for p in era.model.params if not p.frozen and had.keys().isdisjoint(p._names)
    ]:
        lines.append(f"new parameters, which start fresh: {some(fresh)}")
    if dropped := [name for name in had if name not in era.model.by_name]:
        lines.append(f"dropped parameters: {some(dropped)}")
    changes, rates = defaultdict(list), _described(era, step)
    for name, index in era.index_of.items():
        before = had.get(name)
        changes[f"{'' if before is None else f'{before:.6g} -> '}{rates[index][0]}"].append(name)
    listed = [f"  {summary(names)}: {change}" for change, names in changes.items()]
    return "\n  ".join(
        [*lines, "rates at the next update:", *_first(listed, _MOST_GROUPS, "groups")]
    )


def _first(lines: list[str], most: int, what: str) -> list[str]:
    if len(lines) <= most + 1:
        return lines
    return [*lines[: most - 1], f"  ... {len(lines) - most:,} more {what} ...", lines[-1]]
