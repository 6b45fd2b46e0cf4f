"""How one parameter's rate is made, line by line."""

from __future__ import annotations

from lrplan._errors import PlanError, quote, some
from lrplan._parameters.patterns import parse_pattern
from lrplan._run.differences import flow
from lrplan._run.era import Era
from lrplan._run.names import printable
from lrplan._run.resolve import THE_PLAN
from lrplan._schedules.function import checked_value


def explain(era: Era, step: int, name: str) -> str:
    names = era.selected((name if name in era.model.by_name else parse_pattern(name),))
    if len(names) > 1:
        raise PlanError(f"{quote(name)} selects {some(sorted(names))}", "Name one parameter.")
    param = era.model.by_name[names.pop()]
    index = era.index_of[param.name]
    tied = f", tied to {some(param.aliases)}" if param.aliases else ""
    head = f"{param.name}: {param.kind} {list(param.shape)}{tied}"
    if param.frozen:
        return f"{printable(head)}\n  frozen before the plan was bound, and stays so"
    rows = [("group", era.groups[index].label), *_factors(era, param.name, step)]
    rows.append(("rate", f"{era.rate(index, step):.6g} at update {step:,}"))
    rows.append(
        ("decay", f"{era.decay(index, step):.6g} {_source(era, param.name, 'weight_decay')}")
    )
    if trust := era.groups[index].track.settings.trust:
        rows.append(("trust", f"{flow(trust._asdict())} {_source(era, param.name, 'trust')}"))
    return "\n".join(map(printable, [head, *(f"  {key:<12}{text}" for key, text in rows)]))


def _source(era: Era, name: str, row: str) -> str:
    index = dict(era.verdicts[name].winners).get(row)
    if index is None:
        return "from the plan"
    return f"from rule {index + 1}: {flow(era.brief.plan.rules[index])}"


def _factors(era: Era, name: str, step: int) -> list[tuple[str, str]]:
    plan, verdict, group = era.brief.plan, era.verdicts[name], era.group_of(name)
    track, settings = group.track, group.track.settings
    depth = plan.layer_decay.factor ** (verdict.exponent or 0) if plan.layer_decay else 1.0
    what = "lr" if isinstance(plan.lr, float) else "multiplier"
    rows = [(what, f"{settings.peak / (depth or 1):.6g} {_source(era, name, 'lr')}")]
    if plan.layer_decay:
        power = f"{plan.layer_decay.factor:g}^{verdict.exponent}"
        rows.append(("layer decay", f"x {depth:.6g} = {power}, at depth {verdict.exponent}"))
    if settings.thaw is not None:
        shared = plan.schedule if isinstance(plan.lr, float) else plan.lr
        phases = shared if settings.schedule == THE_PLAN else plan.rules[settings.schedule].schedule
        owner = "the plan" if settings.schedule == THE_PLAN else f"rule {settings.schedule + 1}"
        value = checked_value(era.rate_curve(track), step)
        rows.append(("schedule", f"x {value:.6g} from {owner}: {flow(phases or 'constant')}"))
    if track.fit != 1:
        rows.append(("continue", f"x {track.fit:.6g}, to pass through the rate at the change"))
    if track.blend_from is not None and step < sum(era.blend):
        rows.append(("blend", f"from the old rate, until update {sum(era.blend):,}"))
    if (factor := era.factor(era.index_of[name], step)) != 1:
        rows.append(("adjustments", f"x {factor:.6g}"))
    if settings.thaw != 0:
        until = "for the whole run" if settings.thaw is None else f"until update {settings.thaw:,}"
        rows.append(("frozen", f"{until}, {_source(era, name, 'frozen')}"))
    return rows
