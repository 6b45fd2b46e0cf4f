"""How one parameter's rate is made, line by line."""

from lrplan._display.applied import resolutions
from lrplan._errors import PlanError, printable, quote, some
from lrplan._rates.era import Era
from lrplan._rates.resolve import THE_PLAN
from lrplan._record import flow
from lrplan._schedules.function import checked_value


def explain(era: Era, step: int, name: str) -> str:
    names = era.selected((name,))
    if len(names) > 1:
        raise PlanError(f"{quote(name)} selects {some(sorted(names))}", "Name one parameter.")
    param = era.model.by_name[names.pop()]
    plan, index = era.request.plan, era.index_of[param.name]
    group = era.groups[index]
    tied = f", tied to {some(param.aliases)}" if param.aliases else ""
    head = f"{param.name}: {param.kind} {list(param.shape)}{tied}"
    if param.frozen:
        return f"{printable(head)}\n  frozen before the plan was bound, and stays so"
    rows = [("group", group.label), *_factors(era, param.name, step)]
    rows.append(("rate", f"{era.rate(index, step):.6g} at update {step:,}"))
    rows.append(
        ("decay", f"{era.decay(index, step):.6g} {_source(era, param.name, 'weight_decay')}")
    )
    if any(rule.optimizer for rule in plan.rules) or plan.optimizer.name == "muon":
        rows.append(
            ("optimizer", f"{flow(group.optimizer)} {_source(era, param.name, 'optimizer')}")
        )
    if trust := group.trust:
        rows.append(("trust", f"{flow(trust._asdict())} {_source(era, param.name, 'trust')}"))
    return "\n".join(map(printable, [head, *(f"  {key:<12}{text}" for key, text in rows)]))


def _source(era: Era, name: str, setting: str) -> str:
    index = dict(resolutions(era)[name].winners).get(setting)
    if index is None:
        left_out = setting in ("lr", "weight_decay") and setting not in era.request.plan._written()
        return "from your optimizer" if left_out and era.model.algorithm else "from the plan"
    return f"from rule {index + 1}: {flow(era.request.plan.rules[index])}"


def _factors(era: Era, name: str, step: int) -> list[tuple[str, str]]:
    plan, resolution, group = era.request.plan, resolutions(era)[name], era.group_of(name)
    schedule, settings = group.schedule, group.settings
    factors = dict(resolution.factors)
    lr = factors.pop("lr") * factors.pop("lr_mult")
    what = "lr" if isinstance(plan.lr, float) else "multiplier"
    rows = [(what, f"{lr:.6g} {_source(era, name, 'lr')}")]
    if not plan.layer_decay and resolution.depth is not None:
        rows.append(("depth", str(resolution.depth)))
    if resolution.role:
        rows.append(("role", resolution.role))
    notes = {"own rate": ", the learning_rate that the model gave it"}
    if plan.layer_decay:
        power = f"{plan.layer_decay.factor:g}^{resolution.depth}"
        notes["layer decay"] = f" = {power}, at depth {resolution.depth}"
    if tuned_at := plan.tuned_at:
        notes |= dict.fromkeys(("width", "batch"), f", from tuned_at: {flow(tuned_at)}")
    rows += [(key, f"x {value:.6g}{notes[key]}") for key, value in factors.items()]
    if group.ever_trains:
        if (rule := settings.schedule_rule) == THE_PLAN:
            owner, phases = "the plan", plan.schedule if isinstance(plan.lr, float) else plan.lr
        else:
            owner, phases = f"rule {rule + 1}", plan.rules[rule].schedule
        value = checked_value(era.phases_curve(schedule), step)
        rows.append(("schedule", f"x {value:.6g} from {owner}: {flow(phases or 'constant')}"))
    if settings.warms_up and settings.thaw is not None and not group.frozen(step):
        value = checked_value(era.warmup_curve(settings.thaw), step)
        rows.append(("thaw", f"x {value:.6g}, the warmup from update {settings.thaw:,}"))
    if schedule.continue_scale != 1:
        rows.append(
            ("continue", f"x {schedule.continue_scale:.6g}, to pass through the rate at the change")
        )
    if schedule.blend_from is not None and step < sum(era.blend):
        rows.append(("blend", f"from the old rate, until update {sum(era.blend):,}"))
    if (factor := era.factor(era.index_of[name], step)) != 1:
        rows.append(("adjustments", f"x {factor:.6g}"))
    winners = dict(resolution.winners)
    by_thaw = f"from the plan's thaw, at depth {resolution.depth}"
    for turn in group.turns:
        if group.frozen(turn):
            rows.append(("frozen", f"from update {turn:,}, {_source(era, name, 'frozen_after')}"))
        else:
            source = _source(era, name, "frozen") if "frozen" in winners else by_thaw
            rows.append(("frozen", f"until update {turn:,}, {source}"))
    if not group.ever_trains:
        for_good = "frozen" in winners and plan.rules[winners["frozen"]].frozen
        source = _source(era, name, "frozen" if for_good else "frozen_after")
        rows.append(("frozen", f"for the whole run, {source}"))
    if plan.freeze_stats and era.model.by_name[name].kind == "norm" and not group.always_trains:
        rows.append(("statistics", "stand still while the whole layer is frozen, by freeze_stats"))
    return rows
