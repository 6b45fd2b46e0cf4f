"""Saved state for bindings that keep their own moments: flat, by name, with the run as bytes."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from lrplan._errors import PlanError, quote
from lrplan._run import stored
from lrplan._run.run import Run
from lrplan._run.timeline import Timeline
from lrplan._run.updates import Moments

RUN_KEY = "lrplan"


def flatten(run: Run, counts: Mapping[str, int], moments: Mapping[str, Moments]) -> dict[str, Any]:
    """Arrays under keys that any store takes, and under RUN_KEY the text that explains them."""
    listed = [(name, key) for name, own in moments.items() for key in own]
    record = {"run": run.state_dict(), "counts": dict(counts), "moments": listed}
    arrays = {f"moment_{index}": moments[name][key] for index, (name, key) in enumerate(listed)}
    return {RUN_KEY: json.dumps(record, separators=(",", ":")), **arrays}


class Loaded(NamedTuple):
    line: Timeline
    news: str
    counts: dict[str, int]
    moments: dict[str, Moments]


def unflatten(run: Run, text: str, arrays: Mapping[str, Any]) -> Loaded:
    """What the run and its moments would be after the load. Nothing is changed yet."""
    try:
        record = json.loads(text)
        past = stored.restore(record["run"])
        counts = {name: int(count) for name, count in record["counts"].items()}
        found = [(n, k, arrays[f"moment_{i}"]) for i, (n, k) in enumerate(record["moments"])]
    except PlanError:
        raise
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise stored.damaged(f"{type(error).__name__}: {error}") from None
    line, news = run._resumed(past)
    params = run._model.by_name
    moments: dict[str, Moments] = {}
    for name, key, array in found:
        if name in params and not params[name].frozen:
            if tuple(getattr(array, "shape", (None,))) != params[name].shape:
                raise stored.damaged(f"the {key} of {quote(name)} has the wrong shape")
            moments.setdefault(params[name].name, {})[key] = array
    return Loaded(
        line, news, {params[n].name: c for n, c in counts.items() if n in params}, moments
    )
