"""Overrides: dotted paths into a plan's keys, each with the value that it is to have."""

import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from lrplan._errors import PlanError, nearest, quote
from lrplan._plan.optimizers import OPTIMIZERS
from lrplan._record import flow, number, plain, spell
from lrplan._schedules.phase import PHASES, Phase

Overrides = Mapping[str, Any] | Iterable[str]
Override = tuple[str, Any]

_SCHEDULES = ("lr", "schedule", "weight_decay", "momentum", "beta1", "phases", "learning_rate")
_SHORT_FOR = {"layer_decay": "factor", "thaw": "every"}  # what a bare value stands for
_FORM = "Write path=value, like lr=3e-4 or schedule.warmup.length=2%."


def parse(given: Overrides, read_yaml: Callable[[str], Any]) -> list[Override]:
    """Paths and plain values, from a mapping or from texts like `lr=3e-4`."""
    if isinstance(given, Mapping):
        return [(path, _data(value, path)) for path, value in plain(given).items()]
    texts = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    return [_from_text(text, read_yaml) for text in texts]


def _from_text(text: object, read_yaml: Callable[[str], Any]) -> Override:
    if not isinstance(text, str) or "=" not in text:
        raise PlanError(f"{quote(text)} is not an override", _FORM)
    path, _, value = map(str.strip, text.partition("="))
    if not value:  # as from a shell variable that is not set
        raise PlanError(f"{quote(text)} has no value", f"To remove the key, write {path}=null.")
    if value.lower() in ("null", "none", "~"):
        return path, None
    # All else stays text, which every key reads. YAML would make a number of the layer 1.10.
    if value[0] not in "[{'\"":
        return path, value
    try:
        return path, _data(plain(read_yaml(value)), path)
    except PlanError as mistake:
        mistake._place = f"override {quote(path)}"
        raise


def _data(value: Any, path: str) -> Any:
    """A value as a file would hold it, so that a pickle can."""

    def spelled(part: Any) -> Any:
        if isinstance(part, type) and issubclass(part, Phase):
            part = part()
        if hasattr(part, "_spelled"):
            return spell(part)
        if hasattr(part, "__float__"):
            return number(part)
        fix = "Give numbers, text, lists, mappings, rules or phases."
        raise PlanError(f"override {quote(path)}: a plan cannot hold {quote(part)}", fix)

    return json.loads(json.dumps(value, default=spelled))


def shown(overrides: Iterable[Override]) -> str:
    return ", ".join(f"{path}={flow(value)}"[:80] for path, value in overrides)


def applied(keys: dict[str, Any], overrides: Iterable[Override]) -> dict[str, Any]:
    """The keys with each override made in turn. A value of None removes its key."""
    for path, value in overrides:
        try:
            if not all(segments := path.split(".")):
                raise PlanError("is not a path", _FORM)
            keys = _Setter(value, _implied(keys, segments[0])).in_keys(keys, segments)
        except PlanError as mistake:
            mistake._place = f"override {quote(path)}"
            raise
    return keys


def _implied(keys: dict[str, Any], key: str) -> Any:
    """The optimizer that an option under `key` is for, if none is named and that is clear."""
    own = keys.get("optimizer") or "adamw"
    if key != "rules":
        return own
    others = (
        rule.get("optimizer") for rule in _listed(keys.get("rules")) if isinstance(rule, dict)
    )
    names = {_named(each)[0].lower() for each in (own, *others) if each}
    return own if len(names) == 1 and names != {"muon"} else None


class _Setter:
    """Each method gives a copy of one part of a plan, with the value at the end of `path`."""

    def __init__(self, value: Any, optimizer: Any) -> None:
        self._value, self._optimizer = value, optimizer
        self._is_bare = value is not None and not isinstance(value, dict)

    def in_keys(self, keys: Any, path: list[str]) -> dict[str, Any]:
        keys = spell(keys)
        if not isinstance(keys, dict | None):
            raise PlanError(f"{quote(keys)} has no {quote(path[0])}", "End the path before it.")
        key, *rest = path
        new = self._under(key, spell((keys or {}).get(key)), rest)
        return {k: v for k, v in {**(keys or {}), key: new}.items() if k != key or v is not None}

    def _under(self, key: str, old: Any, path: list[str]) -> Any:
        if key in _SHORT_FOR and isinstance(old, dict) and self._is_bare:
            path = path or [_SHORT_FOR[key]]
        if not path:
            return self._value
        if key in _SHORT_FOR and not isinstance(old, dict | None):
            old = {_SHORT_FOR[key]: old}
        elif key in ("trust", "plateau") and not isinstance(old, dict):
            if self._value is None:  # an empty mapping would switch it on
                return old
            old = None
        elif key == "rename":  # its keys are names, with dots
            path = [".".join(path)]
        elif key == "optimizer":
            return self._in_optimizer(old, path)
        elif key == "rules":
            rules = _listed(old)
            return self._in_list(rules, *_find("rule", _rule_names(rules), path), self.in_keys)
        elif key in _SCHEDULES:
            return self._in_schedule(old, path)
        elif isinstance(old, list):
            within = self._in_schedule if key == "of" else self.in_keys
            return self._in_list(old, *_find("item", [None] * len(old), path), within)
        return self.in_keys(old, path)

    def _in_list(
        self, items: list[Any], index: int, path: list[str], within: Callable[..., Any]
    ) -> list[Any]:
        new = within(spell(items[index]), path) if path else self._value
        return [*items[:index], *([] if new is None else [new]), *items[index + 1 :]]

    def _in_schedule(self, schedule: Any, path: list[str]) -> Any:
        phases = _listed(schedule)
        names = [_phase_name(phase) for phase in phases]
        if not any(names):
            had = "no schedule is set" if schedule is None else f"{quote(schedule)} is no schedule"
            raise PlanError(had, "Set a whole one, like schedule=[{warmup: 5%}, cosine].")
        index, rest = _find("phase", names, path)
        name = names[index] or ""
        if not path[0].isdecimal():
            rest = [*name.split("."), *rest]
        return self._in_list(phases, index, rest, self._in_phase) or None

    def _in_phase(self, phase: Any, path: list[str]) -> Any:
        name, arguments = _named(phase)
        if not isinstance(arguments, dict | None):
            arguments = {"length": arguments}
        rest = _after(name, path)
        if rest == [] and not self._is_bare:
            return None if self._value is None else {name: self._value}
        return {name: self.in_keys(arguments, path if rest is None else rest or ["length"])}

    def _in_optimizer(self, optimizer: Any, path: list[str]) -> Any:
        name, options = _named(optimizer) if optimizer else ("", None)
        if path[0].lower() in OPTIMIZERS:
            if optimizer and _after(name, path) is None:
                fix = f"To change it, set optimizer={path[0]} first."
                raise PlanError(f"the optimizer is {name}", fix)
            name, *path = path
        elif not (optimizer or self._optimizer):
            fix = f"Name the one that is meant, as in optimizer.adamw.{path[0]}."
            raise PlanError("the rule names no optimizer, and the plan has several", fix)
        name = name or _named(self._optimizer)[0]
        return {name: self.in_keys(options, path) if path else self._value}


def _listed(value: Any) -> list[Any]:
    return [spell(item) for item in (value if isinstance(value, list) else [value]) if item]


def _named(spec: Any) -> tuple[str, Any]:
    """A phase's or an optimizer's name, and what stands under it."""
    spec = spell(spec)
    if isinstance(spec, type) and issubclass(spec, Phase):
        spec = spell(spec())
    if isinstance(spec, dict) and len(spec) == 1:
        [(name, below)] = spec.items()
        return name.strip(), below
    if not isinstance(spec, str):
        raise PlanError(f"{quote(spec)} is not one name with its keys", "Mend the plan first.")
    return spec.strip(), None


def _phase_name(phase: Any) -> str | None:
    if isinstance(phase, int | float):
        return None
    name = _named(phase)[0]
    return name if name[:1].isalpha() or name in PHASES else None


def _rule_names(rules: list[Any]) -> list[str | None]:
    """A rule without a name goes by its one selector, as its groups' labels do."""

    def selector(rule: dict[str, Any]) -> str | None:
        given = [each for key in ("match", "kind", "role") for each in _listed(rule.get(key))]
        return str(given[0]) if len(given) == 1 else None

    keys = [rule if isinstance(rule, dict) else {} for rule in rules]
    names = [None if rule.get("name") is None else str(rule["name"]) for rule in keys]
    others = [None if (each := selector(rule)) in names else each for rule in keys]
    return [name or other for name, other in zip(names, others, strict=True)]


def _after(name: str | None, path: list[str]) -> list[str] | None:
    """The rest of the path, if it begins with that name, which may have dots."""
    count = len((name or "").split("."))
    return path[count:] if name and ".".join(path[:count]).lower() == name.lower() else None


def _find(what: str, names: list[str | None], path: list[str]) -> tuple[int, list[str]]:
    """The index of the item with whose name or index the path begins, and the rest of the path."""
    found = {i: rest for i, name in enumerate(names) if (rest := _after(name, path)) is not None}
    shortest = min(map(len, found.values()), default=0)
    found = {index: rest for index, rest in found.items() if len(rest) == shortest}
    if path[0] in map(str, range(len(names))):
        found.setdefault(int(path[0]), path[1:])
    if len(found) == 1:
        return found.popitem()
    if found:
        indices = " or ".join(map(str, sorted(found)))
        fix = f"Give the index of the one that you mean ({indices}), or a name that no other has."
        raise PlanError(f"{quote(path[0])} could be {len(found)} {what}s", fix)
    listed = ", ".join(f"{i} ({name})" if name else str(i) for i, name in enumerate(names))
    there = f"The {what}s are: {listed}." if names else f"The plan has no {what}s."
    raise PlanError(
        f"there is no {what} {quote(path[0])}", nearest(path[0], filter(None, names)) + there
    )
