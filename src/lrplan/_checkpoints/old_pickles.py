"""Pickles of the first release, which hold its private objects, as plain data.

Importing this registers stand-ins under the old modules' names. It imports no framework.
"""

from __future__ import annotations

import importlib
import sys
import types
from typing import Any

from lrplan._checkpoints.state import dump_group, dump_param, dump_request
from lrplan._record import spell


class _Object:
    """It only holds the attributes."""


class _Tuple(tuple[Any, ...]):
    def __new__(cls, *values: Any) -> _Tuple:
        return super().__new__(cls, values)


_MODULES = {
    "_run": ("brief", "era", "groups", "plateau", "resolve", "timeline", "trust"),
    "torch": ("_algorithms", "_driver", "_governed", "_groups", "_kernels", "_names", "_updates"),
}
_TUPLES = ("Adjustment", "Patience", "Settings", "Track", "TrustRatio", "Verdict")
_MOVED = {"_blank": "lrplan.torch._optimizer", "Lamb": "lrplan.torch._options"}


def _look_up(name: str) -> Any:
    if name in _MOVED:
        return getattr(importlib.import_module(_MOVED[name]), name)
    if not name[0].isupper():  # no class; tools that scan sys.modules ask for such names
        raise AttributeError(name)
    return _Tuple if name in _TUPLES else _Object


for _name in (f"lrplan.{package}.{each}" for package in _MODULES for each in _MODULES[package]):
    sys.modules[_name] = types.ModuleType(_name)
    vars(sys.modules[_name])["__getattr__"] = _look_up


def of_run(old: dict[str, Any]) -> dict[str, Any]:
    """What `Controller.pickled` gives today."""
    past, in_hand = old["_timeline"], old["_in_hand"]
    state = {"format": "lrplan", "version": 1, **_some(past, "step", "horizon", "merged")}
    state |= {"given": dump_request(past.given), "plateau": list(past.patience)}
    state["models"] = [_model(era.model) for era in past.eras]
    state["eras"] = [_era(era, index) for index, era in enumerate(past.eras)]
    plans = [in_hand.plan, *(era.brief.plan for era in past.eras)]
    in_hand = {**dump_request(in_hand), "passed_total": old["_total_argument"]}
    return {"plans": plans, "state": state, "request": in_hand, "warned_past": old["_warned_past"]}


def _some(old: Any, *keys: str) -> dict[str, Any]:
    return {key: vars(old)[key] for key in keys}


def _model(old: Any) -> dict[str, Any]:
    others = [[place, dump_param(param)] for place, param in old.others]
    rest = _some(old, "ordered", "algorithm", "decays", "variants", "multipliers")
    return {"params": list(map(dump_param, old.params)), "others": others, **rest}


def _era(old: Any, model: int) -> dict[str, Any]:
    index_of = {name: index for index, group in enumerate(old.groups) for name in group.names}
    return {
        **dump_request(old.brief),
        **_some(old, "step", "origin", "restarted", "blend", "overall", "adjustments", "event"),
        "model": model,
        "paces": spell(old.clock.paces),
        "groups": [dump_group(group.label, group.track, group.base) for group in old.groups],
        "members": [index_of[param.name] for param in old.model.params],
    }


def of_torch_binding(old: Any) -> dict[str, Any]:
    """What `TorchBinding.pickled` gives today."""
    groups = {"names": old.groups.names, "own_options": vars(old.groups)["_own_options"]}
    kept = _some(old, "run", "plan_defaults", "first_values", "primed")
    edits = old.edits and old.edits.pickled()
    return {**groups, **kept, "edits": edits, "ratios": old.layerwise.ratios}
