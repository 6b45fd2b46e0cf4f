"""The plan that a command is given: a plan file, or a section of a larger config."""

import json
import os
from collections.abc import Mapping
from typing import Any

from lrplan._errors import KeyPath, PlanError, require, some, warn
from lrplan._parameters.param import Model, Param
from lrplan._plan.files import PlanFile
from lrplan._plan.overrides import Overrides, applied
from lrplan._plan.plan import Plan, load_with
from lrplan._plan.rule import SELECTORS
from lrplan._record import flow
from lrplan.tools._files import nested
from lrplan.tools._keys import MOST_LISTED, Keys

_HYDRA_OWN = ("_target_", "_convert_", "_recursive_")
_NOT_COMPOSED = "Hydra's `defaults` are not followed; a run's .hydra/config.yaml has them filled in"


def plan_in(
    source: Any,
    keys: Keys,
    overrides: Overrides | None = None,
    defaults: Mapping[str, Any] | None = None,
) -> Plan:
    if not isinstance(source, str | os.PathLike):
        return load_with(source, defaults or {}, overrides)
    file = PlanFile.read(source)
    with file.locating():
        config = file.parse()
    sections = {
        key: node
        for key, node in nested(config, lambda node: node is not config and _is_a_plan(node))
        if key and not Plan.model_fields.keys().isdisjoint(node) and not key.startswith("rules")
    }
    if (key := keys.one_among(sections, source)) is not None:
        if "defaults" in config:
            warn(f"{source}: {_NOT_COMPOSED}")
        with file.locating():
            file = _section(file, key, _resolved(config, key, sections[key]))
    try:
        return load_with(file, defaults or {}, overrides)
    except PlanError as mistake:
        # The file is never taken for one of its sections unasked: training would refuse it.
        plans = [each for each, node in sections.items() if _is_a_plan(node)]
        if key is None and plans:
            mistake._fix += f"\n  If the plan is {some(plans, MOST_LISTED)}, pick it with --key."
        elif key is None and "defaults" in config:
            mistake._fix += f"\n  {_NOT_COMPOSED}."
        raise


def _is_a_plan(node: Mapping[Any, Any]) -> bool:
    return "lr" in node and all(key in Plan.model_fields or key in _HYDRA_OWN for key in node)


def _section(file: PlanFile, key: str, data: dict[str, Any]) -> PlanFile:
    """Part of a file, whose mistakes are still found on their lines."""
    outer = [int(segment) if segment.isdecimal() else segment for segment in key.split(".")]

    class Section(PlanFile):
        def parse(self) -> dict[str, Any]:
            return applied(data, json.loads(self.overridden))

        def _line_of(self, path: KeyPath) -> int | None:
            return super()._line_of((*outer, *path))

    return Section(file.path, file.text, file.folder)


def _resolved(config: dict[str, Any], key: str, section: Mapping[str, Any]) -> dict[str, Any]:
    """As Hydra would hand it over."""
    if "${" in repr(section):
        section = _interpolated(config, key)
    dropped = _HYDRA_OWN if section.get("_target_") == "lrplan.Plan" else ()
    return {name: value for name, value in section.items() if name not in dropped}


def _interpolated(config: dict[str, Any], key: str) -> Any:
    require("omegaconf", extra="hydra")
    from omegaconf import OmegaConf, errors

    try:
        section = OmegaConf.select(OmegaConf.create(config), key)
        return OmegaConf.to_container(section, resolve=True, throw_on_missing=True)
    except errors.OmegaConfBaseException as error:
        fix = "Write the config out with Hydra's `--cfg job --resolve`, and name that file."
        raise PlanError(str(error).splitlines()[0], fix) from None


def without_a_model(*plans: Plan, rest: str) -> tuple[list[Plan], Model]:
    """A stand-in parameter for what each rule selects and one for the `rest`, with plans to fit."""
    numbers = {rest: 0}
    fitted = [_for_stand_ins(plan, numbers) for plan in plans]
    names = (f"{number}: {name}" if number else name for name, number in numbers.items())
    return fitted, Model(tuple(Param(name, (0, 0), "matrix") for name in names))


def _for_stand_ins(plan: Plan, numbers: dict[str, int]) -> Plan:
    rules = [rule._spelled() for rule in plan.rules]
    left_out = ["layer_decay", "thaw", "freeze_stats", "on_load"]
    if plan.optimizer.name == "muon":  # it stands for a rule, as only a model tells what is hidden
        left_out.append("optimizer")
        for rule, keys in zip(plan.rules, rules, strict=True):
            keys["optimizer"] = rule.optimizer and rule.optimizer._over(plan.optimizer)
        hidden = {"name": "muon", "role": "hidden", "optimizer": plan.optimizer}
        is_ruled = any(
            r.optimizer and r._spelled().keys().isdisjoint(SELECTORS) for r in plan.rules
        )
        rules += [] if is_ruled else [hidden]
    for index, keys in enumerate(rules):
        if selectors := {key: keys.pop(key) for key in SELECTORS if key in keys}:
            text = flow(selectors)[1:-1] if index < len(plan.rules) else "hidden matrices"
            keys["regex"] = f"^{numbers.setdefault(text, len(numbers))}: "
            keys.setdefault("name", f"rule_{index + 1}")
    tuned_at = plan.tuned_at._written() if plan.tuned_at else {}
    batch = {key: value for key, value in tuned_at.items() if "width" not in key}
    return plan._edited(rules=rules, tuned_at=batch or None, **dict.fromkeys(left_out))
