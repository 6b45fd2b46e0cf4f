"""Splitting the user's groups into parts, each of which lies within one of the run's groups."""

import copy
from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from lrplan._run import Era
from lrplan.torch._options import OPTION_KEYS, ParamGroup, read_options

RUN_KEY = "lrplan"  # in each saved group, the whole run as JSON
SET_BY_THE_RUN = {"params", "lr", "weight_decay", "name", RUN_KEY}


@dataclass
class Part:
    """What is known of one of the optimizer's groups, beyond what its dict holds."""

    origin: int  # which of the user's groups it is, or was split from
    own: dict[str, Any] = field(default_factory=dict)  # the name and options that the user gave
    written: dict[str, Any] = field(default_factory=dict)  # as the run last left them
    missed: int = 0  # the updates that it sat out, frozen
    set_by_plan: Sequence[str] = ()  # the options that are not the user's to write

    def copy(self) -> "Part":
        return replace(self, own=dict(self.own), written=dict(self.written))

    def notice(self, group: ParamGroup) -> set[str]:
        """Take what the run did not write for the user's own. Gives the keys that were changed."""
        found = read_options(group) | ({"name": group["name"]} if "name" in group else {})
        free = found.keys() - self.set_by_plan
        new = {key for key in free if not same(found[key], self.written.get(key, found))}
        changed = new & self.written.keys()
        self.own.update({key: found[key] for key in new})
        self.written.update({key: found[key] for key in new})
        return changed


Share = tuple[int, list[str]]  # the index of a present group, and the names that inherit from it


def shares_for(
    era: Era,
    groups: list[ParamGroup],
    parts: list[Part],
    names: list[list[str]],
    lists: set[str],
    joining: Container[str],
) -> dict[int, list[Share]]:
    """For each of the era's groups that the optimizer holds, the parts that it falls into.

    Parts of one origin come together again once nothing tells them apart. Others never do.
    """
    home = {name: index for index, members in enumerate(names) for name in members}

    def alike(one: int, other: int) -> bool:
        keys = (groups[one].keys() | groups[other].keys()) - SET_BY_THE_RUN - OPTION_KEYS - lists
        return (
            parts[one].missed == parts[other].missed
            and same(parts[one].own, parts[other].own)
            and all(same(groups[one].get(key), groups[other].get(key)) for key in keys)
        )

    shares: dict[int, list[Share]] = {}
    for index, planned in enumerate(era.groups):
        if planned.user_frozen:
            continue
        for_newcomers = next((home[name] for name in planned.names if name in home), 0)
        by_origin: dict[int, list[Share]] = {}
        share_of: dict[int, Share] = {}
        for name in planned.names:
            if name not in home and name not in joining:  # it lies in another stage of a pipeline
                continue
            source = home.get(name, for_newcomers)
            if source not in share_of:
                kin = by_origin.setdefault(parts[source].origin, [])
                if not (share := next((s for s in kin if alike(s[0], source)), None)):
                    kin.append(share := (source, []))
                share_of[source] = share
            share_of[source][1].append(name)
        shares[index] = [share for kin in by_origin.values() for share in kin]
    return shares


def same(one: Any, other: Any) -> bool:
    if one is other:
        return True
    if isinstance(one, Tensor) or isinstance(other, Tensor):
        return type(one) is type(other) and torch.equal(one, other.to(one.device))
    try:
        return bool(one == other)
    except (RuntimeError, ValueError):  # containers of arrays
        return False


def copy_of(group: ParamGroup) -> ParamGroup:
    def copied(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.clone()
        return copy.copy(value) if isinstance(value, list | dict | set) else value

    return {key: copied(value) for key, value in group.items()}


def name_parts(parts: list[Part], labels: list[str], all_unique: bool) -> list[Any]:
    """The user's name for each part, or else its label. Labels are numbered where they repeat."""
    wanted = [part.own.get("name", label) for part, label in zip(parts, labels, strict=True)]
    taken, counts, names = set(map(str, wanted)), Counter[str](), []
    for part, name in zip(parts, wanted, strict=True):
        stem = str(name)
        counts[stem] += 1
        if counts[stem] > 1 and (all_unique or "name" not in part.own):
            while (name := f"{stem}/{counts[stem]}") in taken:
                counts[stem] += 1
        names.append(name)
    return names
