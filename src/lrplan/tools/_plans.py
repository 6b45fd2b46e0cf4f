"""The plan that a command is given: a plan file, or a section of a larger config."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lrplan._errors import KeyPath, PlanError, require, some, warn
from lrplan._parameters.param import Model, Param
from lrplan._plan.files import PlanFile
from lrplan._plan.plan import Plan, load_with
from lrplan._plan.rule import SELECTORS
from lrplan._record import flow
from lrplan.tools._files import nested
from lrplan.tools._keys import MOST_LISTED, Keys

_HYDRA_OWN = ("_target_", "_convert_", "_recursive_")


def plan_in(source: Any, keys: Keys, defaults: Mapping[str, Any] | None = None) -> Plan:
    if not isinstance(source, str | os.PathLike):
        return load_with(source, defaults or {})
    file = PlanFile.read(source)
    with file.locating():
        config = file.parse()
    sections = {
        key: node
        for key, node in nested(config, lambda node: node is not config and _is_a_plan(node))
        if key and not Plan.model_fields.keys().isdisjoint(node) and not key.startswith("rules.")
    }
    if (key := keys.one_among(sections, source)) is not None:
        return load_with(_Section(file.path, file.text, file.folder, key), defaults or {})
    try:
        return load_with(file, defaults or {})
    except PlanError as mistake:
        # The file is never taken for one of its sections unasked: training would refuse it.
        if plans := [key for key, node in sections.items() if _is_a_plan(node)]:
            mistake._fix += f" If the plan is {some(plans, MOST_LISTED)}, pick it with --key."
        raise


def _is_a_plan(node: Mapping[Any, Any]) -> bool:
    return "lr" in node and all(key in Plan.model_fields or key in _HYDRA_OWN for key in node)


@dataclass(frozen=True)
class _Section(PlanFile):
    """Part of a file, whose mistakes are still found on their lines."""

    key: str = ""

    def parse(self) -> dict[str, Any]:
        config = super().parse()
        section = dict(dict(nested(config))[self.key])
        if "defaults" in config:
            warn(f"{self.path}: `defaults` is not followed; a run's .hydra/config.yaml has them in")
        if "${" in repr(section):
            section = _interpolated(config, self.key)
        if section.get("_target_") == "lrplan.Plan":
            return {key: value for key, value in section.items() if key not in _HYDRA_OWN}
        return section

    def _line_of(self, path: KeyPath) -> int | None:
        outer = (int(key) if key.isdecimal() else key for key in self.key.split("."))
        return super()._line_of((*outer, *path))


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
    fitted = plan.replace(rules=rules, **dict.fromkeys(left_out))
    fitted._file = plan._file
    return fitted
