"""The state that lies in groups: counts, step sizes, modes, and options that the user wrote."""

from collections.abc import Mapping
from typing import Any

from lrplan._run import Change
from lrplan.torch._checkpoints.checkpointer import Checkpointer
from lrplan.torch._combined import member_for, options_of
from lrplan.torch._options import INCIDENTAL, LEFT_BEHIND, MEMBER_KEY, OPTION_KEYS, read_options
from lrplan.torch._params.groups import Restored
from lrplan.torch._params.parts import SET_BY_THE_RUN, same


def keys_to_save(saver: Checkpointer) -> list[str]:
    saver.groups.notice_edits()
    return sorted(_off_default(saver) | saver.groups.edited)


def _off_default(checkpointer: Checkpointer) -> set[str]:
    """A key at its default may be an option, which the resuming script is free to change."""
    keys = set()
    for group in checkpointer.optimizer.param_groups:
        defaults = member_for(checkpointer.optimizer, group).defaults
        ours = _state_keys(checkpointer, group)
        keys |= {key for key in ours if key not in defaults or not same(group[key], defaults[key])}
    return keys - checkpointer.placeholder_keys


def _state_keys(checkpointer: Checkpointer, group: Mapping[str, Any]) -> set[str]:
    others = SET_BY_THE_RUN | OPTION_KEYS | INCIDENTAL | checkpointer.groups.lists | {"param_names"}
    left_behind = LEFT_BEHIND - options_of(checkpointer.optimizer)
    return group.keys() - others - left_behind - {MEMBER_KEY}


def restored(
    loader: Checkpointer,
    groups: list[Mapping[str, Any]],
    names: Mapping[Any, str],
    record: Mapping[str, Any] | None,
    change: Change,
) -> dict[str, Restored]:
    """For each live parameter, what its saved group held. Without a record, that is a stock one."""
    listed, missed = (record["running"], dict(record.get("missed", {}))) if record else ((), {})
    wanted = {*listed, *_off_default(loader)}
    found: dict[str | None, Restored] = {}
    for group in groups:
        keys = _state_keys(loader, group)
        if record or not loader.stepper.is_third_party:
            keys &= wanted if record else set()
        values = {key: group[key] for key in keys}
        options = {key: value for key, value in read_options(group).items() if key in listed}
        alike: dict[int, Restored] = {}
        for name in map(names.__getitem__, group["params"]):
            count = missed.get(name, 0)
            found[change.owner(name)] = alike.setdefault(count, Restored(values, options, count))
    fresh = Restored({}, {}, change.timeline.step if loader.stepper.is_third_party else 0)
    return {name: found.get(name, fresh) for name, _ in loader.groups.named_tensors()}
