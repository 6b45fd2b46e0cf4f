"""Saved state for bindings that keep their own moments: flat, by name, with the run as text."""

import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from lrplan._checkpoints.state import damaged, dump, misfit, restore
from lrplan._errors import PlanError, quote
from lrplan._history.timeline import Change, Timeline
from lrplan._updates.rules import Moments, moment_names

RUN_KEY = "lrplan"


class Saved(NamedTuple):
    timeline: Timeline
    counts: dict[str, int]  # each parameter's own updates
    moments: dict[str, Moments]


def flatten(
    timeline: Timeline, counts: Mapping[str, int], moments: Mapping[str, Moments]
) -> dict[str, Any]:
    """Arrays under keys that any store takes, and under RUN_KEY the text that explains them."""
    listed = [(name, key) for name, own in moments.items() for key in own]
    record = {"run": dump(timeline), "counts": dict(counts), "moments": listed}
    arrays = {f"moment_{index}": moments[name][key] for index, (name, key) in enumerate(listed)}
    return {RUN_KEY: json.dumps(record, separators=(",", ":")), **arrays}


def unflatten(text: str | bytes, arrays: Mapping[str, Any], read: Callable[[Any], Any]) -> Saved:
    """What `flatten` was given, if it is whole. `read` makes a NumPy array of a stored one."""
    try:
        record = json.loads(text)
        saved = Saved(restore(record["run"]), dict(record["counts"].items()), {})
        for index, (name, key) in enumerate(record["moments"]):
            saved.moments.setdefault(name, {})[key] = array = read(arrays[f"moment_{index}"])
            check_moment(name, key, array)
        _check_whole(saved)
    except PlanError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, OSError) as error:
        raise damaged(f"{type(error).__name__}: {error}") from None
    return saved


def check_moment(name: str, key: str, array: Any) -> None:
    if "float" not in str(getattr(array, "dtype", None)):
        raise damaged(f"the {key} of {quote(name)} is no array of real numbers")
    if key in ("nu", "nu_max") and (array < 0).any():
        raise damaged(f"the {key} of {quote(name)}, a mean of squares, is negative")


def _check_whole(saved: Saved) -> None:
    eras = saved.timeline.eras
    # Momentum may have been added since a parameter's last update, and a parameter that the user
    # froze lost its moments. All else that was ever updated has them.
    always: dict[str, set[str]] = {}
    for optimizer in (optimizer for era in eras for optimizer in era.optimizers.values()):
        keys = set(moment_names(optimizer))
        always[optimizer._algorithm] = always.get(optimizer._algorithm, keys) & keys
    models = {id(era.model): era.model for era in eras}.values()
    excused = {param.name for model in models for param in model.params if param.frozen}
    known = {name for model in models for name in model.by_name}
    for name in {**saved.counts, **saved.moments}:
        count, own = saved.counts.get(name), saved.moments.get(name, {})
        if name not in known:
            raise damaged(f"{quote(name)} is no parameter of its run")
        if type(count) is not int or not 0 <= count < 2**31:
            raise damaged(f"{quote(name)} has no valid count of updates")
        last = next((era for era in reversed(eras) if name in era.index_of), None)
        needed = always.get(last.algorithm_of(name), set()) if last else set()
        if missing := sorted(needed - own.keys()):
            if own or (count and name not in excused):
                raise damaged(f"the {missing[0]} of {quote(name)} is missing")
            saved.counts[name] = 0


def for_model(change: Change, saved: Saved) -> Saved:
    """The counts and moments that today's parameters get, under their first names."""
    params = change.timeline.era.model.by_name
    found = Saved(change.timeline, {}, {})
    for name, count in saved.counts.items():
        if (owner := change.owner(name)) is None:
            continue
        found.counts[owner] = count
        for key, array in saved.moments.get(name, {}).items():
            if array.shape != params[owner].shape:
                raise misfit(owner, key, array.shape, params[owner].shape)
            found.moments.setdefault(owner, {})[key] = array
    return found
