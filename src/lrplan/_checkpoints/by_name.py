"""Saved state for bindings that keep their own moments: flat, by name, with the run as text."""

import json
from collections.abc import Mapping
from typing import Any

from lrplan._checkpoints.state import damaged, dump, restore
from lrplan._errors import PlanError, quote
from lrplan._history.timeline import Timeline
from lrplan._parameters.param import Model
from lrplan._updates.rules import Moments

RUN_KEY = "lrplan"


def flatten(
    timeline: Timeline, counts: Mapping[str, int], moments: Mapping[str, Moments]
) -> dict[str, Any]:
    """Arrays under keys that any store takes, and under RUN_KEY the text that explains them."""
    listed = [(name, key) for name, own in moments.items() for key in own]
    record = {"run": dump(timeline), "counts": dict(counts), "moments": listed}
    arrays = {f"moment_{index}": moments[name][key] for index, (name, key) in enumerate(listed)}
    return {RUN_KEY: json.dumps(record, separators=(",", ":")), **arrays}


def unflatten(text: str, arrays: Mapping[str, Any]) -> tuple[Timeline, dict[str, int], list[Any]]:
    """The saved run, the counts, and each moment as (parameter, key, array)."""
    try:
        record = json.loads(text)
        found = [(n, k, arrays[f"moment_{i}"]) for i, (n, k) in enumerate(record["moments"])]
        return restore(record["run"]), {n: int(c) for n, c in record["counts"].items()}, found
    except PlanError:
        raise
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise damaged(f"{type(error).__name__}: {error}") from None


def for_model(
    model: Model, counts: dict[str, int], found: list[Any]
) -> tuple[dict[str, int], dict[str, Moments]]:
    """The counts and moments that this model's parameters get, under their first names."""
    params = model.by_name
    moments: dict[str, Moments] = {}
    for name, key, array in found:
        if name in params and not params[name].frozen:
            if tuple(getattr(array, "shape", (None,))) != params[name].shape:
                raise damaged(f"the {key} of {quote(name)} has the wrong shape")
            moments.setdefault(params[name].name, {})[key] = array
    return {params[n].name: c for n, c in counts.items() if n in params}, moments
