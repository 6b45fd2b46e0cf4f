"""A timeline as plain JSON data, and back. docs/checkpoint-format.md describes the format."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictInt, ValidationError

from lrplan._errors import PlanError, quote
from lrplan._history.plateau import PlateauState
from lrplan._history.timeline import Timeline
from lrplan._parameters.param import Model, Param
from lrplan._plan.plan import plan_of_keys
from lrplan._rates.checks import check
from lrplan._rates.era import Adjustment, Era
from lrplan._rates.groups import Group, GroupSchedule
from lrplan._rates.request import Request
from lrplan._rates.resolve import Settings
from lrplan._record import spell
from lrplan._schedules.clock import Clock, Units
from lrplan._schedules.lengths import parse_total
from lrplan._updates.trust import TrustRatio

VERSION = 1


def dump(timeline: Timeline) -> dict[str, Any]:
    models: list[Model] = []
    for era in timeline.eras:
        if era.model not in models:
            models.append(era.model)
    return {
        "format": "lrplan",
        "version": VERSION,
        "step": timeline.step,
        "given": dump_request(timeline.given),
        "horizon": timeline.known_from,
        "merged": timeline.merged,
        "plateau": list(timeline.plateau),
        "models": [_dump_model(model) for model in models],
        "eras": [_dump_era(era, models.index(era.model)) for era in timeline.eras],
    }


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
        **({"rates": dict(model.rates)} if model.rates else {}),
    }


def dump_param(param: Param) -> list[Any]:
    return [param.name, list(param.shape), param.kind, list(param.aliases), param.frozen]


def _dump_era(era: Era, model: int) -> dict[str, Any]:
    return {
        **dump_request(era.request),
        "step": era.step,
        "model": model,
        "paces": [[since, spell(units)] for since, units in era.clock.unit_sizes],
        "origin": era.origin,
        "restarted": era.restarted,
        "blend": list(era.blend),
        "overall": era.overall,
        "groups": [dump_group(group.label, group.schedule, group.base) for group in era.groups],
        "members": [era.index_of[param.name] for param in era.model.params],
        "adjustments": spell(era.adjustments),
        "event": era.event and {**era.event, "changes": list(era.event["changes"])},
    }


def dump_group(label: str, schedule: tuple[Any, ...], base: float) -> dict[str, Any]:
    values = spell([label, *schedule[0][:9], *schedule[1:], base, *schedule[0][9:]])
    pairs = enumerate(zip(_Group.model_fields, values, strict=False))
    return {key: value for place, (key, value) in pairs if value or place < 14}


_Step = Annotated[StrictInt, Field(ge=0)]
_Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]
_Factor = Annotated[float, Field(gt=0, allow_inf_nan=False)]
_Param = tuple[str, list[int], str, list[str], bool]
_RuleIndex = Annotated[StrictInt, Field(ge=-1)]


class _Stored(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)


class StoredRequest(_Stored):
    plan: dict[str, Any]
    total: int | str | None
    units: dict[str, float]

    def restored(self) -> Request:
        total = None if self.total is None else parse_total(self.total)
        return Request(plan_of_keys(self.plan, may_lack_lr=True), total, Units(**self.units))


class _Model(_Stored):
    params: list[_Param]
    others: list[tuple[_Step, _Param]]
    ordered: bool
    algorithm: str | None
    decays: dict[str, _Amount]
    variants: dict[str, int]
    multipliers: dict[str, _Amount]
    rates: dict[str, _Amount] = {}

    def restored(self) -> Model:
        params = tuple(Param(*row) for row in self.params)
        others = tuple((place, Param(*row)) for place, row in self.others)
        inherited = (self.algorithm, self.decays, self.variants, self.multipliers)
        return Model(params, self.ordered, *inherited, others, self.rates)


class _Group(_Stored):
    """The saved keys. Between label and base lie the fields of Settings, then GroupSchedule's."""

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

    def restored(self, era: Era) -> Group:
        values = list(self.__dict__.values())
        settings = Settings(*values[1:10], *values[14:])
        settings = settings._replace(trust=self.trust and TrustRatio(*self.trust))
        schedule = GroupSchedule(settings, self.begins, self.fit, self.blend_from)
        return Group(self.label, [], era.optimizer, schedule, self.base, self.base)


class _Event(_Stored):
    cause: str
    on_change: str | None
    changes: list[str]


class _Era(StoredRequest):
    step: _Step
    model: _Step
    paces: Annotated[list[tuple[_Step, dict[str, float]]], Field(min_length=1)]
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

    def restored_with(self, models: list[Model]) -> Era:
        clock = Clock(tuple((since, Units(**units)) for since, units in self.paces))
        era = Era(
            self.restored(), models[self.model], clock, self.step, self.origin, self.restarted
        )
        era.blend, era.event = self.blend, self.event.model_dump() if self.event else None
        era.groups = [group.restored(era) for group in self.groups]
        for param, index in zip(era.model.params, self.members, strict=True):
            era.groups[index].names.append(param.name)
        if not all(group.names for group in era.groups):
            raise ValueError("a group has no parameters")
        for row in self.adjustments:
            era.adjust(Adjustment(*row))
        era.overall = self.overall
        check(era)
        return era


class _Timeline(_Stored):
    format: Literal["lrplan"]
    version: Literal[1]
    step: _Step
    given: StoredRequest
    horizon: _Step
    merged: _Step
    plateau: tuple[float | None, _Step, _Step, _Factor]
    models: list[_Model]
    eras: Annotated[list[_Era], Field(min_length=1)]

    def restored(self) -> Timeline:
        steps = [s for era in self.eras for s in (era.step, *(row[0] for row in era.adjustments))]
        if [*steps, self.step] != sorted([*steps, self.step]):
            raise ValueError("its history is out of order")
        if not self.eras[0].step <= self.horizon <= self.step:
            raise ValueError("its history has a gap")
        models = [model.restored() for model in self.models]
        eras = [era.restored_with(models) for era in self.eras]
        plateau = PlateauState(*self.plateau)
        return Timeline(eras, self.given.restored(), self.step, self.horizon, self.merged, plateau)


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
        return _Timeline.model_validate(dict(state)).restored()
    except ValidationError as error:
        detail = error.errors()[0]
        raise damaged(f"{'.'.join(map(str, detail['loc']))}: {detail['msg']}") from None
    except PlanError as error:
        raise PlanError(f"the saved plan cannot be read: {error}") from None
    except (ValueError, LookupError, TypeError) as error:
        raise damaged(str(error)) from error


def damaged(detail: str) -> PlanError:
    return PlanError(f"the saved state is damaged: {detail}", "Load an earlier checkpoint.")
