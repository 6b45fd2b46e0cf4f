"""The plan."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import astuple
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, PrivateAttr

from lrplan._errors import PlanError, quote, warn, within
from lrplan._plan.files import PlanFile, read_overrides, write
from lrplan._plan.foreign import check_not_foreign
from lrplan._plan.optimizers import AdamW, OptimizerSpec
from lrplan._plan.options import ANY_CASE, LayerDecaySpec, OnLoad, PlateauSpec, TrustSpec
from lrplan._plan.overrides import Overrides, applied
from lrplan._plan.rule import AN_OPTION, SELECTORS, Rule
from lrplan._plan.thaw import ThawSpec
from lrplan._plan.tuned_at import TunedAt
from lrplan._record import ONE_OR_MORE, PlainPickle, allow_weights_only, plain
from lrplan._schedules.layout import check_shape
from lrplan._schedules.lengths import Length, Span, Total
from lrplan._schedules.phase import Amount, PhaseList, Phases

_AN_ARGUMENT = "That is an argument, passed beside the plan, as it depends on the data."


class Plan(PlainPickle):
    """Which learning rate every parameter gets at every update.

    A plan is immutable, and equal by value. Its arguments are the keys of a plan file, and each
    also takes what a file would hold: `"1e-3"`, `"cosine"`, `{"warmup": 500}`. None leaves a key
    out. `Phases` stands for one phase or a list of them.

    Args:
        optimizer: A name, or a name with options: `{sgd: {momentum: 0.9}}`. The names are sgd,
            adam, amsgrad, adamw, rmsprop, lars, lamb and muon. Muon takes the hidden matrices, and
            leaves the rest to adamw.
        lr: The peak learning rate. Or a schedule of absolute rates, which rules out `schedule` and
            a rule's `lr`.
        weight_decay: A number, or a schedule of absolute values. It is decoupled under adamw, lamb
            and muon, and otherwise added to the gradient.
        total: The length of the whole run from update 0, in updates, epochs, samples or tokens. If
            it is also passed as an argument beside the plan, the two must agree.
        schedule: A phase or a list of phases, whose curve multiplies every peak. If left out, the
            curve is 1 throughout.
        layer_decay: The factor by which the peak falls with each block, from the head towards the
            input. Or its options: `factor`, `layers`, `before` and `after`.
        trust: Whether each tensor's rate is multiplied by a trust ratio, as in LARS. Or its
            options: `coefficient`, `offset`, `min`, `max` and `decay_in_gradient`. If left out, it
            is on only under lars and lamb.
        rules: Settings for some of the parameters. Each setting of a parameter comes from the first
            rule that selects the parameter and has that setting.
        plateau: Whether all rates are cut when the metric given to `run.observe` stops improving.
            Or its options: `factor`, `patience`, `mode`, `threshold`, `cooldown`, `min_scale` and
            `against`.
        thaw: Gradual unfreezing: the length between the thaws of two depths, from the head down. Or
            its options: `every` and `warmup`.
        freeze_stats: Whether a normalisation layer whose parameters are all frozen uses its running
            statistics, and keeps them as they are, until it thaws.
        tuned_at: Where the plan's numbers were found, so that the run carries them to its own model
            and batch: `width`, `model_width`, `samples_per_update`, `tokens_per_update`, `power`.
        on_change: How this plan takes over a run that had another. `follow` reads its curve at the
            current step, `continue` scales the curve to pass through the current rates, and
            `restart` begins it again in what is left of `total`.
        blend: The length over which, after a change, rates move in a straight line from where they
            were to this plan's.
        on_load: For a model that was edited since its checkpoint was saved: `rename` maps saved
            names to today's, and `reset` lists patterns for parameters that get fresh moments.

    Raises:
        PlanError: If a key is unknown, a value is invalid, or two values do not go together.

    Examples:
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
    thaw: ThawSpec | None = None
    freeze_stats: bool = False
    tuned_at: TunedAt | None = None
    on_change: Annotated[Literal["follow", "continue", "restart"], ANY_CASE] = "follow"
    blend: Length = Span(Fraction(0))
    on_load: OnLoad | None = None

    _file: PlanFile | None = PrivateAttr(None)
    _advice = {
        "learning_rate": "Write `lr`.",
        "warmup": "That is a phase: write `schedule: [{warmup: 500}, cosine]`.",
        "warmup_steps": "That is a phase: write `schedule: [{warmup: 500}, cosine]`.",
        **dict.fromkeys(
            ("updates_per_epoch", "samples_per_update", "tokens_per_update"), _AN_ARGUMENT
        ),
        **dict.fromkeys(("momentum", "betas", "beta1", "beta2", "eps", "nesterov"), AN_OPTION),
    }

    def __init__(self, /, **keys: Any) -> None:  # or a type checker may refuse lr="1e-3"
        super().__init__(**keys)
        for path in _empty_selectors(plain(keys.get("rules"))):
            said = f"rule {path[1] + 1}: `{path[2]}` is None, so it selects everything"
            warn(f"{said}. If that is meant, remove the key.")

    def replace(self, **keys: Any) -> Plan:
        """A copy of the plan with some keys changed.

        Args:
            **keys: Any arguments of `Plan`. Each replaces the whole value of its key, and None puts
                a key back to its default.

        Raises:
            PlanError: If the result is not a valid plan.

        Examples:
            >>> Plan(lr=1e-3, total=100).replace(lr=1e-4, total=None)
            Plan(lr=0.0001)
        """
        return plan_of_keys({**self._written(), **keys}, isinstance(self, PlanWithoutLr))

    def to_dict(self) -> dict[str, Any]:
        """The keys that were written, as plain data that `load` takes back.

        Examples:
            >>> Plan(lr="1e-3", schedule=cosine(to=0.1)).to_dict()
            {'lr': 0.001, 'schedule': {'cosine': {'to': 0.1}}}
        """
        return {key: value for key, value in self._spelled().items() if value is not None}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the keys of `to_dict` to a file that `load` reads back.

        A file that is already there is replaced in one move, so no reader sees half of it.

        Args:
            path: Where to write. Its ending gives the format: .yaml, .yml, .json or .toml.

        Raises:
            PlanError: If the name has another ending.
            OSError: If the file cannot be written.
        """
        write(path, self.to_dict())

    def __getstate__(self) -> dict[str, Any]:
        return {
            **super().__getstate__(),
            "file": self._file and [str(part) for part in astuple(self._file)],
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if file := state.get("file"):
            self._file = PlanFile(Path(file[0]), file[1], Path(file[2]), *file[3:])

    def _check(self) -> None:
        for key in ("lr", "weight_decay", "schedule"):
            check_shape(key, getattr(self, key))
        peak = self.lr if "lr" in self.model_fields_set else None
        self._check_peak(self.schedule, peak)
        with within("optimizer"):
            self.optimizer._over(self.optimizer)
        # Under mixed optimizers it shows only once a rule's parameters are known.
        all_lamb = {
            self.optimizer.name,
            *(r.optimizer.name for r in self.rules if r.optimizer),
        } == {"lamb"}
        if all_lamb:
            check_trust_under_lamb(self.trust)
        for index, rule in enumerate(self.rules):
            with within("rules", index):
                if rule.lr is not None and isinstance(self.lr, Phases):
                    fix = "Use `lr_mult`, or make the plan's `lr` a number."
                    raise PlanError("is ruled out, as the plan's lr is a schedule", fix, ("lr",))
                if not (isinstance(self.lr, Phases) and base_rates(rule.schedule)):
                    self._check_peak(rule.schedule, peak if rule.lr is None else rule.lr)
                if all_lamb:
                    check_trust_under_lamb(rule.trust)
                with within("optimizer"):
                    if rule.optimizer:
                        rule.optimizer._over(self.optimizer)

    @staticmethod
    def _check_peak(schedule: Phases | None, peak: float | Phases | None) -> None:
        if schedule and isinstance(peak, Phases):
            raise PlanError(
                "has no peak to multiply, as lr is itself a schedule",
                "Make `lr` a number, or remove this `schedule`.",
                ("schedule",),
            )
        if peak != 1 and any(rate != 1 for rate in base_rates(schedule)):
            by = "the peaks, as lr is left out" if peak is None else f"lr, {peak}"
            raise PlanError(
                f"gives absolute rates, which would be multiplied by {by}",
                "Write it as the plan's `lr`. Or give `lr: 1` beside it, or make its own rate 1.",
                ("schedule",),
            )

    def _has_absolute_rates(self) -> bool:
        schedules = (self.schedule, *(rule.schedule for rule in self.rules))
        return isinstance(self.lr, Phases) or any(r != 1 for s in schedules for r in base_rates(s))

    def _edited(self, **keys: Any) -> Plan:
        """A changed copy whose mistakes are still found in the plan's file."""
        edited = self.replace(**keys)
        edited._file = self._file
        return edited

    def _located(self) -> AbstractContextManager[None]:
        """Add the file and line to mistakes that show only once the plan meets a model."""
        return self._file.locating() if self._file else nullcontext()


class PlanWithoutLr(Plan):
    """A plan for an optimizer that the user built, whose groups' own rates are the peaks."""

    lr: Amount = 1.0

    def __repr__(self) -> str:
        return super().__repr__().replace("PlanWithoutLr", "Plan", 1)

    __str__ = __repr__


allow_weights_only(Plan, PlanWithoutLr, Rule)


def plan_of_keys(keys: Mapping[str, Any], may_lack_lr: bool) -> Plan:
    check_not_foreign(keys)
    return (PlanWithoutLr if may_lack_lr and keys.get("lr") is None else Plan)(**keys)


def check_trust_under_lamb(trust: TrustSpec | None) -> None:
    for key in sorted(trust.model_fields_set - {"min", "max"}) if trust else ():
        raise PlanError("has no effect under lamb", "Keep `min` and `max`.", ("trust", key))


def base_rates(schedule: Phases | float | None) -> list[float]:
    """The rates on which other systems' recipes in a schedule are built."""
    phases = schedule if isinstance(schedule, Phases) else ()
    return [rate for phase in phases if (rate := phase._absolute_rate()) is not None]


PlanSource = Plan | Mapping[str, Any] | str | os.PathLike[str]


def load(source: PlanSource, overrides: Overrides | None = None) -> Plan:
    """A plan from a file or a mapping. Reading a file never imports or runs code.

    Args:
        source: The path of a .yaml, .yml, .json or .toml file, or any mapping with the keys of
            `Plan`, such as a Hydra config. A `Plan` is returned as it is, if nothing overrides it.
        overrides: Dotted paths to set, in turn: a mapping, or texts like `"lr=3e-4"`,
            `"rules.backbone.lr_mult=0.3"` and `"schedule.warmup.length=2%"`. Rules and phases go by
            name, or by index from 0. None, or `null`, removes a key. They outlast a reload by
            `watch`.

    Raises:
        PlanError: If the file cannot be read, or the plan has a mistake. The message gives the line
            and the fix.

    Examples:
        >>> load({"lr": "1e-3", "optimizer": "SGD"})
        Plan(optimizer='sgd', lr=0.001)
        >>> load({"lr": 0.1, "schedule": "cosine"}, ["schedule.cosine.to=0.1"])
        Plan(lr=0.1, schedule={'cosine': {'to': 0.1}})
    """
    return load_with(source, {}, overrides)


def load_with(
    source: PlanSource | PlanFile, defaults: Mapping[str, Any], overrides: Overrides | None = None
) -> Plan:
    """With `{"lr": None}` among the defaults, the plan may leave `lr` out."""
    made = [] if overrides is None else read_overrides(overrides)
    if isinstance(source, Plan) and made:
        plan = plan_of_keys(applied(source.to_dict(), made), isinstance(source, PlanWithoutLr))
        plan._file = source._file and source._file.with_overrides(made)
        return plan
    if isinstance(source, Plan):
        return source
    if isinstance(source, Mapping):
        return plan_of_keys({**defaults, **applied(plain(source), made)}, "lr" in defaults)
    if not isinstance(source, PlanFile | str | os.PathLike):
        raise PlanError(
            f"{quote(source)} is not a plan", "Give a Plan, a mapping or a file's path."
        )
    file = source if isinstance(source, PlanFile) else PlanFile.read(source)
    file = file.with_overrides(made)
    with file.locating():
        keys = file.parse()
        for path in _empty_selectors(keys.get("rules")):
            raise PlanError(
                "is empty", "Give it a value, or remove the key to select everything.", path
            )
        plan = plan_of_keys({**defaults, **keys}, "lr" in defaults)
    plan._file = file
    return plan


def _empty_selectors(rules: Any) -> Iterator[tuple[str, int, str]]:
    """Other keys may be left empty, but these would then select every parameter."""
    for index, rule in enumerate(rules if isinstance(rules, list) else [rules]):
        for key in SELECTORS if isinstance(rule, dict) else ():
            if key != "exclude" and rule.get(key, "") is None:
                yield "rules", index, key
