"""Several optimizers as one, with one list of groups, one state and one state dict."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lrplan.torch._options import MEMBER_KEY, ParamGroup, StateHolder
from lrplan.torch._params.parts import SET_BY_THE_RUN

_STOCK_KEYS = ("state", "param_groups")
_EXTRAS = "lrplan_members"  # what their classes save beside those


class Combined(StateHolder):
    """The groups and the state are its own. A member is lent its share whenever it is to act.

    What a member keeps in its state for all its parameters lies here under `label:key`.
    """

    def __init__(self, members: Mapping[str, Optimizer], groups: list[ParamGroup]) -> None:
        super().__init__([{"params": []}], {"lr": groups[0]["lr"]})
        self.members, self.param_groups = dict(members), groups

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "members": self.members}

    def assign(self, group: ParamGroup, label: str) -> bool:
        """Give a group to a member, with that one's defaults. False if it had it already."""
        if is_new := group.get(MEMBER_KEY) != label:
            kept = {key: group[key] for key in group.keys() & SET_BY_THE_RUN}
            group.clear()
            group.update({**self.members[label].defaults, **kept, MEMBER_KEY: label})
        return is_new

    def lend(self, label: str) -> Optimizer:
        member, state = self.members[label], self.state
        member.param_groups = [g for g in self.param_groups if g[MEMBER_KEY] == label]
        member.state = defaultdict(dict, _shared_by(label, state))
        member.state.update({w: state[w] for w in _weights_of(member) if w in state})
        return member

    def take_back(self, label: str) -> None:
        self.state.update(_labelled(label, self.members[label].state))

    def lend_to_all(self) -> None:
        """So that the user's own calls, like a schedule-free optimizer's `eval`, find it all."""
        for label in self.members:
            self.lend(label)

    def state_dict(self) -> dict[str, Any]:
        """Each member saves its own, since a class may have its own way."""
        for hook in self._optimizer_state_dict_pre_hooks.values():
            hook(self)
        states, groups, extras = {}, {}, {}
        for label, member, places, keys in self._shares():
            own = member.state_dict()
            for key, state in _labelled(label, own["state"]).items():
                states[key if isinstance(key, str) else keys[key]] = state
            for place, group in zip(places, own["param_groups"], strict=True):
                groups[place] = {**group, "params": [keys[key] for key in group["params"]]}
            if extra := {key: value for key, value in own.items() if key not in _STOCK_KEYS}:
                extras[label] = extra
        saved = {"state": states, "param_groups": [groups[place] for place in sorted(groups)]}
        saved |= {_EXTRAS: extras} if extras else {}
        for after in self._optimizer_state_dict_post_hooks.values():
            saved = after(self, saved) or saved
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The groups must be arranged as the live ones are. Those stay as they are."""
        for hook in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = hook(self, state_dict) or state_dict
        saved, state = state_dict["state"], defaultdict[Any, Any](dict)
        for label, member, places, keys in self._shares():
            number = {key: at for at, key in enumerate(keys)}
            groups = [state_dict["param_groups"][place] for place in places]
            own = {
                **state_dict.get(_EXTRAS, {}).get(label, {}),
                "state": _shared_by(label, saved)
                | {number[k]: saved[k] for k in keys if k in saved},
                "param_groups": [{**g, "params": [number[k] for k in g["params"]]} for g in groups],
            }
            member.load_state_dict(own)
            state.update(_labelled(label, member.state))
        self.state = state
        for after in self._optimizer_load_state_dict_post_hooks.values():
            after(self)

    def _shares(self) -> Iterator[tuple[str, Optimizer, list[int], list[int]]]:
        """Each member that has groups, with their places and those of their tensors among all."""
        key_of = {id(weight): key for key, weight in enumerate(_weights_of(self))}
        for label, places in self.places().items():
            member = self.lend(label)
            yield label, member, places, [key_of[id(weight)] for weight in _weights_of(member)]

    def places(self) -> dict[str, list[int]]:
        places = defaultdict(list)
        for place, group in enumerate(self.param_groups):
            places[group[MEMBER_KEY]].append(place)
        return places


def member_for(optimizer: Optimizer, group: Mapping[str, Any]) -> Optimizer:
    """The optimizer whose class moves this group."""
    return optimizer.members[group[MEMBER_KEY]] if isinstance(optimizer, Combined) else optimizer


def members_of(optimizer: Optimizer) -> list[Optimizer]:
    return list(optimizer.members.values()) if isinstance(optimizer, Combined) else [optimizer]


def options_of(optimizer: Optimizer) -> set[str]:
    return {key for member in members_of(optimizer) for key in member.defaults}


def _weights_of(optimizer: Optimizer) -> Iterator[Tensor]:
    return (weight for group in optimizer.param_groups for weight in group["params"])


def _labelled(label: str, state: Mapping[Any, Any]) -> dict[Any, Any]:
    return {f"{label}:{key}" if isinstance(key, str) else key: state[key] for key in state}


def _shared_by(label: str, state: Mapping[Any, Any]) -> dict[Any, Any]:
    ours = (key for key in state if isinstance(key, str) and key.startswith(f"{label}:"))
    return {key.removeprefix(f"{label}:"): state[key] for key in ours}
