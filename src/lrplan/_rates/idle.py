"""Settings that are hardly meant, as they have no effect or count twice. They only warn."""

from collections import defaultdict
from collections.abc import Iterator

from lrplan._errors import warn
from lrplan._plan.rule import Rule
from lrplan._rates.era import Era
from lrplan._rates.resolve import Resolution
from lrplan._record import parts
from lrplan._schedules.phase import Phase

_USER_FROZE = (
    "its parameters were frozen before the plan was bound, and stay so. Leave them trainable, and "
    "let the plan freeze them."
)


def warn_of_idle_settings(era: Era) -> None:
    won: dict[int, dict[str, list[Resolution]]] = defaultdict(lambda: defaultdict(list))
    for resolution in {id(each): each for each in era.resolutions.values()}.values():
        for setting, index in (*resolution.winners, *resolution.unheeded):
            won[index][setting].append(resolution)
    plan = era.request.plan
    for index in sorted(won):
        if reason := next(_reasons(plan.rules[index], won[index]), None):
            warn(f"rule {index + 1} {reason}")
    if plan.thaw and all(
        "frozen" in dict(r.winners) or r.settings.user_frozen for r in era.resolutions.values()
    ):
        warn("thaw has no effect: a rule's own freezing wins, and every parameter has one")
    in_use = {optimizer.name for optimizer in era.optimizers.values()}
    if plan.optimizer.name == "muon" and "muon" not in in_use and not era.model.others:
        warn("muon has no effect: it takes the matrices with `role: hidden`, and none is left")
    if plan.freeze_stats and not any(
        param.kind == "norm" and not era.group_of(param.name).always_trains
        for param in era.model.params
    ):
        warn("freeze_stats has no effect: no normalisation layer is ever frozen")
    peaks = [(plan.schedule, plan.lr), *((r.schedule, r.lr or plan.lr) for r in plan.rules)]
    for schedule, peak in peaks:
        # `Plan` refuses this at the top of a schedule. Deeper down, released plans may hold it.
        rates = {part._absolute_rate() for part in parts(schedule) if isinstance(part, Phase)}
        if isinstance(peak, float) and peak != 1 and rates - {None, 1}:
            warn(f"lr, {peak}, multiplies a schedule of absolute rates. Make one of the two 1.")


def _reasons(rule: Rule, won: dict[str, list[Resolution]]) -> Iterator[str]:
    for setting, resolutions in won.items():
        key, value = rule._settings().get(setting, (setting, None))
        heeding = [each.settings for each in resolutions if not each.settings.user_frozen]
        # A rule that asks for less, such as no decay, has what it wants of a frozen layer.
        asks_to_train = key not in ("trust", "optimizer") and (
            value is False if key == "frozen" else value
        )
        if not heeding and asks_to_train and not rule.optional:
            what = "will thaw nothing" if setting == "frozen" else f"sets {key} in vain"
            yield f"{what}: {_USER_FROZE}"
        elif heeding and key == "wd_mult" and value and not any(each.decay for each in heeding):
            yield "sets wd_mult in vain: it multiplies a weight decay of 0. Give a `weight_decay`."
        elif (
            heeding and key == "frozen_after" and value.amount and not any(s.stop for s in heeding)
        ):
            yield "sets frozen_after in vain: none of its parameters trains before then."
