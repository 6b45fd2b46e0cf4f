"""A timeline as plain JSON data, and back. docs/checkpoint-format.md describes the format."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictInt, ValidationError

from lrplan._errors import PlanError, quote
from lrplan._history.handover import thaws_after
from lrplan._history.plateau import PlateauState
from lrplan._history.timeline import Timeline
from lrplan._parameters.param import Model, Param
from lrplan._plan.options import OnLoad
from lrplan._plan.plan import Plan, plan_of_keys
from lrplan._rates.checks import check
from lrplan._rates.era import Adjustment, Era
from lrplan._rates.groups import Group, GroupSchedule
from lrplan._rates.request import Request
from lrplan._rates.resolve import Settings
from lrplan._record import spell
from lrplan._schedules.clock import Clock, Units
from lrplan._schedules.lengths import parse_total
from lrplan._updates.trust import TrustRatio

VERSION = 2


def dump(timeline: Timeline) -> dict[str, Any]:
    models: list[Model] = []
    eras = []
    for era in timeline.eras:
        if not models or (era.model is not models[-1] and era.model != models[-1]):
            models.append(era.model)
        models[-1] = era.model  # of equal ones, the latest may know more of the structure
        eras.append(_dump_era(era, len(models) - 1))
    return {
        "format": "lrplan",
        "version": VERSION,
        "step": timeline.step,
        "given": dump_request(timeline.given),
        "horizon": timeline.known_from,
        "merged": timeline.merged,
        "plateau": list(timeline.plateau),
        "models": [_dump_model(model) for model in models],
        "paces": [[since, spell(units)] for since, units in timeline.eras[0].clock.unit_sizes],
        "eras": eras,
        **_those_set(on_load=spell(timeline.on_load), cuts=dict(timeline.cuts)),
    }


def _those_set(**optional: Any) -> dict[str, Any]:
    """An optional key is left out where it is empty, and its stored class gives the default."""
    return {key: value for key, value in optional.items() if value}


def dump_request(request: Request) -> dict[str, Any]:
    return {
        "plan": request.plan.to_dict(),
        "total": spell(request.total),
        "units": spell(request.units),
    }


def _dump_model(model: Model) -> dict[str, Any]:
    return {
        "params": list(map(dump_param, model.params)),
        "others": [[place, dump_param(param)] for place, param in model.others],
        "ordered": model.ordered,
        "algorithm": model.algorithm,
        "decays": dict(model.decays),
        "variants": dict(model.option_sets),
        "multipliers": dict(model.multipliers),
        **_those_set(rates=dict(model.rates), structure=spell(model.structure)),
        **_those_set(algorithms=dict(model.algorithms)),
    }


def dump_param(param: Param) -> list[Any]:
    return [param.name, list(param.shape), param.kind, list(param.aliases), param.frozen]


def _dump_era(era: Era, model: int) -> dict[str, Any]:
    return {
        **dump_request(era.request),
        "step": era.step,
        "model": model,
        "origin": era.origin,
        "restarted": era.restarted,
        "blend": list(era.blend),
        "overall": era.overall,
        "groups": [dump_group(group.label, group.schedule, group.base) for group in era.groups],
        "members": [era.index_of[param.name] for param in era.model.params],
        "adjustments": spell(era.adjustments),
        "event": era.event and {**era.event, "changes": list(era.event["changes"])},
        **_those_set(rename=dict(era.rename), drawn_to=spell(era.drawn_to)),
        **_those_set(format_1=era.clock.format == 1),
    }


# The keys of a group for the first fields of Settings, and for those of GroupSchedule. A later
# field of Settings is stored under its own name, where it is set: declare it in `_Group`.
_SETTINGS = ["peak", "schedule", "decay", "decay_schedule", "thaw", "by_user", "trust", "name"]
_SETTINGS += ["variant"]
_LATER_SETTINGS = Settings._fields[len(_SETTINGS) :]
_SCHEDULE = ("begins", "fit", "blend_from")


def dump_group(label: str, schedule: tuple[Any, ...], base: float) -> dict[str, Any]:
    settings, *rest = spell(schedule)
    later = dict(zip(_LATER_SETTINGS, settings[len(_SETTINGS) :], strict=False))
    return {
        "label": label,
        **dict(zip(_SETTINGS, settings, strict=False)),
        **dict(zip(_SCHEDULE, rest, strict=True)),
        "base": base,
        **_those_set(**later),
    }


_Step = Annotated[StrictInt, Field(ge=0)]
_Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]
_Factor = Annotated[float, Field(gt=0, allow_inf_nan=False)]
_Param = tuple[str, list[int], str, list[str], bool]
_Module = tuple[str, tuple[tuple[str, _Step], ...], tuple[tuple[str, tuple[_Step, ...]], ...]]
_RuleIndex = Annotated[StrictInt, Field(ge=-1)]


class _Stored(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)


class StoredRequest(_Stored):
    plan: dict[str, Any]
    total: int | str | None
    units: dict[str, float]

    def restored(self, known: dict[str, Plan] | None = None) -> Request:
        """`known` holds the plans that were read already, as most eras repeat one."""
        known, text = {} if known is None else known, repr(self.plan)
        if text not in known:
            known[text] = plan_of_keys(self.plan, may_lack_lr=True)
        total = None if self.total is None else parse_total(self.total)
        return Request(known[text], total, Units(**self.units))


class _Model(_Stored):
    params: list[_Param]
    others: list[tuple[_Step, _Param]]
    ordered: bool
    algorithm: str | None
    decays: dict[str, _Amount]
    variants: dict[str, int]
    multipliers: dict[str, _Amount]
    rates: dict[str, _Amount] = {}
    structure: tuple[_Module, ...] = ()
    algorithms: dict[str, str] = {}

    def restored(self) -> Model:
        params = tuple(Param(*row) for row in self.params)
        others = tuple((place, Param(*row)) for place, row in self.others)
        inherited = (self.algorithm, self.decays, self.variants, self.multipliers)
        for index, (_, children, graph) in enumerate(self.structure):
            ahead = (fed >= step for step, (_, feeders) in enumerate(graph) for fed in feeders)
            if any(row >= index for _, row in children) or any(ahead):
                raise ValueError("its model's structure is out of order")
        later = (self.rates, self.structure, self.algorithms)
        return Model(params, self.ordered, *inherited, others, *later)


class _Group(_Stored):
    label: str
    peak: _Amount
    schedule: _RuleIndex
    decay: _Amount
    decay_schedule: _RuleIndex | None
    thaw: _Step | None
    by_user: bool
    trust: tuple[_Factor, _Amount, _Amount, Annotated[float, Field(gt=0)], bool] | None
    name: str | None
    variant: int
    begins: _Step
    fit: _Factor
    blend_from: _Amount | None
    base: _Factor
    stop: _Step | None = None
    warms_up: bool = False
    optimizer: _RuleIndex = 0

    def restored(self, era: Era) -> Group:
        settings = Settings(*(getattr(self, key) for key in (*_SETTINGS, *_LATER_SETTINGS)))
        settings = settings._replace(trust=self.trust and TrustRatio(*self.trust))
        schedule = GroupSchedule(settings, self.begins, self.fit, self.blend_from)
        return era.new_group(self.label, [], schedule, self.base)


class _Event(_Stored):
    cause: str
    on_change: str | None
    changes: list[str]


class _Era(StoredRequest):
    step: _Step
    model: _Step
    origin: _Step
    restarted: bool
    blend: tuple[_Step, _Step]
    overall: _Factor
    groups: list[_Group]
    members: list[_Step]
    adjustments: list[
        tuple[
            _Step,
            Literal["scale", "set_lr", "plateau"],
            _Factor,
            tuple[str, ...] | None,
            float | None,
        ]
    ]
    event: _Event | None
    rename: dict[str, str] = {}
    drawn_to: int | str | None = None
    format_1: bool = False

    def restored_with(self, models: list[Model], before: Clock, plans: dict[str, Plan]) -> Era:
        request = self.restored(plans)
        clock = before.changed(self.step, request.units).by_format(1 if self.format_1 else 2)
        era = Era(request, models[self.model], clock, self.step, self.origin, self.restarted)
        era.rename = self.rename
        era.drawn_to = None if self.drawn_to is None else parse_total(self.drawn_to)
        era.blend, era.event = self.blend, self.event.model_dump() if self.event else None
        era.groups = [group.restored(era) for group in self.groups]
        for param, index in zip(era.model.params, self.members, strict=True):
            era.groups[index].names.append(param.name)
        if not all(group.names for group in era.groups):
            raise ValueError("a group has no parameters")
        for row in self.adjustments:
            era.adjust(Adjustment(*row))
        for stored, group in zip(self.groups, era.groups, strict=True):
            rate = max(stored.peak * stored.fit, stored.blend_from or 0.0)
            if not rate * max(group.base, group.factor, self.overall) < 1e300:
                raise ValueError("a rate multiplies to infinity")
        era.overall = self.overall
        check(era)
        return era


class _Timeline(_Stored):
    format: Literal["lrplan"]
    version: Literal[2]
    step: _Step
    given: StoredRequest
    horizon: _Step
    merged: _Step
    plateau: tuple[float | None, _Step, _Step, _Factor]
    models: list[_Model]
    paces: Annotated[list[tuple[_Step, dict[str, float]]], Field(min_length=1)]
    eras: Annotated[list[_Era], Field(min_length=1)]
    on_load: dict[str, Any] | None = None
    cuts: dict[str, _Factor] = {}

    def restored(self) -> Timeline:
        steps = [s for era in self.eras for s in (era.step, *(row[0] for row in era.adjustments))]
        if [*steps, self.step] != sorted([*steps, self.step]):
            raise ValueError("its history is out of order")
        if not self.eras[0].step <= self.horizon <= self.step:
            raise ValueError("its history has a gap")
        models = [model.restored() for model in self.models]
        clock = Clock(tuple((since, Units(**units)) for since, units in self.paces))
        eras: list[Era] = []
        plans: dict[str, Plan] = {}
        for era in self.eras:
            eras.append(era.restored_with(models, eras[-1].clock if eras else clock, plans))
        for old, new in itertools.pairwise(eras):
            new.thawed = thaws_after(old, new)
        timeline = Timeline(eras, self.given.restored(plans), self.step, self.horizon, self.merged)
        timeline.plateau, timeline.cuts = PlateauState(*self.plateau), self.cuts
        timeline.on_load = OnLoad(**self.on_load) if self.on_load else None
        return timeline


def _from_version_1(state: Mapping[str, Any]) -> dict[str, Any]:
    """Each era listed all the sizes that the units had had. Those of the later ones follow."""
    eras = [dict(era) for era in state["eras"]]
    paces = [era.pop("paces") for era in eras]
    for era, sizes in zip(eras, paces, strict=True):
        era["format_1"] = len(sizes) > 1  # with one size, the two formats have the same curves
    return {**state, "version": 2, "paces": paces[0], "eras": eras}


def check_version(state: Any) -> None:
    if not isinstance(state, Mapping) or state.get("format") != "lrplan":
        raise PlanError(
            f"{quote(state)} is not the state of an lrplan run", "Pass what `state_dict()` gave."
        )
    version = state.get("version")
    if isinstance(version, int) and version > VERSION:
        raise PlanError(
            f"the state has format version {version}, from a newer lrplan; this one reads up "
            f"to version {VERSION}",
            "Upgrade lrplan.",
        )


def restore(state: Any) -> Timeline:
    check_version(state)
    try:
        if state.get("version") == 1:
            state = _from_version_1(state)
        return _Timeline.model_validate(dict(state)).restored()
    except ValidationError as error:
        detail = error.errors()[0]
        raise damaged(f"{'.'.join(map(str, detail['loc']))}: {detail['msg']}") from None
    except PlanError as error:
        raise PlanError(f"the saved plan cannot be read: {error}") from None
    except (ValueError, LookupError, TypeError, ArithmeticError) as error:
        raise damaged(str(error)) from error


def misfit(name: str, key: str, found: Sequence[int] | None, wanted: Sequence[int]) -> PlanError:
    """For a saved moment, `key`, whose shape is not that which today's parameter needs."""
    layer = name.rpartition(".")[0] or name
    return PlanError(
        f"the saved {key} of {quote(name)} has the shape {found and tuple(found)}, but the "
        f"parameter needs {tuple(wanted)}",
        f"If the model was edited, give it fresh moments: `on_load: {{reset: [{quote(layer)}]}}`. "
        "If it is there already, it has acted once: spell the pattern another way.",
    )


def damaged(detail: str) -> PlanError:
    return PlanError(f"the saved state is damaged: {detail}", "Load an earlier checkpoint.")
