"""The plan."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from fractions import Fraction
from typing import Annotated, Any, Literal

from pydantic import Field, PrivateAttr

import lrplan.compat  # noqa: F401 - it registers the schedules that files may name
from lrplan._errors import PlanError, quote, within
from lrplan._plan.files import PlanFile, write
from lrplan._plan.optimizers import AdamW, OptimizerSpec
from lrplan._plan.options import ANY_CASE, LayerDecaySpec, PlateauSpec, TrustSpec
from lrplan._plan.rule import Rule
from lrplan._record import ONE_OR_MORE, Record, plain
from lrplan._schedules.layout import check_shape
from lrplan._schedules.lengths import Length, Span, Total
from lrplan._schedules.phase import Amount, PhaseList, Phases

_AN_ARGUMENT = "That is an argument, passed beside the plan, as it depends on the data."
_AN_OPTION = "That is an option of the optimizer, as in `optimizer: {sgd: {momentum: 0.9}}`."


class Plan(Record):
    """Which learning rate every parameter gets at every update. Its keys are a plan file's.

    >>> plan = Plan(lr=1e-3, schedule=[warmup("5%"), cosine()])
    >>> plan.replace(lr=1e-4).to_dict()
    {'lr': 0.0001, 'schedule': [{'warmup': '5%'}, 'cosine']}
    """

    optimizer: OptimizerSpec = Field(default_factory=AdamW)
    lr: Amount
    weight_decay: Amount = 0.0
    total: Total | None = None
    schedule: PhaseList | None = None
    layer_decay: LayerDecaySpec | None = None
    trust: TrustSpec | None = None
    rules: Annotated[tuple[Rule, ...], ONE_OR_MORE] = ()
    plateau: PlateauSpec | None = None
    on_change: Annotated[Literal["follow", "continue", "restart"], ANY_CASE] = "follow"
    blend: Length = Span(Fraction(0))

    _file: PlanFile | None = PrivateAttr(None)
    _advice = {
        "learning_rate": "Write `lr`.",
        "warmup": "That is a phase: write `schedule: [{warmup: 500}, cosine]`.",
        "warmup_steps": "That is a phase: write `schedule: [{warmup: 500}, cosine]`.",
        **dict.fromkeys(
            ("updates_per_epoch", "samples_per_update", "tokens_per_update"), _AN_ARGUMENT
        ),
        **dict.fromkeys(("momentum", "betas", "beta1", "beta2", "eps", "nesterov"), _AN_OPTION),
    }

    def __init__(self, /, **keys: Any) -> None:
        super().__init__(**keys)

    def replace(self, **keys: Any) -> Plan:
        """A plan with these keys changed. None puts a key back to its default."""
        return Plan(**{**self._written(), **keys})

    def to_dict(self) -> dict[str, Any]:
        """The keys that were written, as plain data that `load` takes back."""
        return {key: value for key, value in self._spelled().items() if value is not None}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the plan as YAML, JSON or TOML, by the ending of the file's name."""
        write(path, self.to_dict())

    def _check(self) -> None:
        for key in ("lr", "weight_decay", "schedule"):
            if isinstance(phases := getattr(self, key), Phases):
                with within(key):
                    check_shape(phases, absolute=key != "schedule")
        self._check_peak(self.schedule, self.lr)
        self._check_trust(self.trust)
        for index, rule in enumerate(self.rules):
            with within("rules", index):
                if rule.lr is not None and isinstance(self.lr, Phases):
                    fix = "Use `lr_mult`, or make the plan's `lr` a number."
                    raise PlanError("is ruled out, as the plan's lr is a schedule", fix, ("lr",))
                if not (isinstance(self.lr, Phases) and base_rates(rule.schedule)):
                    self._check_peak(rule.schedule, self.lr if rule.lr is None else rule.lr)
                self._check_trust(rule.trust)

    @staticmethod
    def _check_peak(schedule: Phases | None, peak: float | Phases) -> None:
        if schedule and isinstance(peak, Phases):
            raise PlanError(
                "has no peak to multiply, as lr is itself a schedule",
                "Make `lr` a number, or remove this `schedule`.",
                ("schedule",),
            )
        if peak != 1 and any(rate != 1 for rate in base_rates(schedule)):
            raise PlanError(
                f"gives absolute rates, which would be multiplied by lr, {peak}",
                "Write it as the plan's `lr`. Or give `lr: 1` beside it, or make its own rate 1.",
                ("schedule",),
            )

    def _check_trust(self, trust: Any) -> None:
        if trust and self.optimizer.name == "lamb":
            for key in sorted(trust.model_fields_set - {"min", "max"}):
                raise PlanError("has no effect under lamb", "Keep `min` and `max`.", ("trust", key))

    @contextmanager
    def _located(self) -> Iterator[None]:
        """Add the file and line to mistakes that show only once the plan meets a model."""
        with self._file.locating() if self._file else within():
            yield


def base_rates(schedule: Phases | float | None) -> list[float]:
    """The rates on which other systems' recipes in a schedule are built."""
    phases = schedule if isinstance(schedule, Phases) else ()
    return [rate for phase in phases if (rate := phase._absolute_rate()) is not None]


PlanSource = Plan | Mapping[str, Any] | str | os.PathLike[str]


def load(source: PlanSource) -> Plan:
    """A plan from a YAML, JSON or TOML file, or from any mapping.

    >>> load({"lr": "1e-3", "optimizer": "SGD"})
    Plan(optimizer='sgd', lr=0.001)
    """
    return load_with(source, {})


def load_with(source: PlanSource | PlanFile, defaults: Mapping[str, Any]) -> Plan:
    if isinstance(source, Plan):
        return source
    if isinstance(source, Mapping):
        return Plan(**{**defaults, **plain(source)})
    if not isinstance(source, PlanFile | str | os.PathLike):
        raise PlanError(
            f"{quote(source)} is not a plan", "Give a Plan, a mapping or a file's path."
        )
    file = source if isinstance(source, PlanFile) else PlanFile.read(source)
    with file.locating():
        keys = file.parse()
        _check_no_selector_is_empty(keys.get("rules"))
        plan = Plan(**{**defaults, **keys})
    plan._file = file
    return plan


def _check_no_selector_is_empty(rules: Any) -> None:
    """Other keys may be left empty, but these would then select every parameter."""
    for index, rule in enumerate(rules if isinstance(rules, list) else [rules]):
        for key in ("match", "regex", "kind"):
            if isinstance(rule, dict) and rule.get(key, "") is None:
                fix = "Give it a value, or remove the key to select everything."
                raise PlanError("is empty", fix, ("rules", index, key))
