"""`lrplan.optax.resume`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from lrplan._checkpoints.state import damaged
from lrplan._errors import PlanError, quote, some
from lrplan._plan.optimizers import Adam, Sgd
from lrplan._rates.traced import is_steady
from lrplan._run import Change, Controller, Era, announce
from lrplan._schedules.maths import whole_step
from lrplan._updates.rules import moment_names
from lrplan.optax import _curves, _saved
from lrplan.optax._names import named_leaves, unboxed
from lrplan.optax._state import (
    Fingerprints,
    factors,
    only_state,
    record_of,
    replaced,
    row_names,
    timeline_of,
    with_state,
)


def resume(tx: Any, saved: Any, params: Any, *, step: int | None = None) -> Any:
    """A state for `tx`: progress and moments from `saved`, by name, and rates from the plan.

    Call it after every restore. If the saved plan differs, a `PlanChanged` warning says how.

    Args:
        tx: The transformation, with any wrappers around it.
        saved: Our state or that of a stock adam, adamw or sgd, under any wrappers, restored with
            or without a target.
        params: The parameters, as `tx.init` takes them.
        step: The number of updates applied, for a stock state that does not count them.

    Raises:
        PlanError: If `saved` is damaged or does not fit, or the plan cannot take over.

    >>> import jax.numpy as jnp, lrplan.optax
    >>> tx, params = lrplan.optax.optimizer({"lr": 1}), {"w": jnp.ones(2)}
    >>> _, saved = tx.update(params, tx.init(params))
    >>> int(resume(tx, saved, params).step)
    1
    """
    fresh = tx.init(params)
    blank = only_state(fresh)
    controller = Controller(timeline_of(blank.record, blank.step))
    first, mark, names = controller.era, int(blank.marks[0]), row_names(controller.timeline())
    if node := _saved.our_node(saved):
        (timeline, warning), old_counts = _from_ours(controller, node, mark)
        new_moments, _ = _moments_by_name(blank.moments, node.get("moments") or {})
    else:
        count, moments = _from_stock(first, saved, blank.moments, step)
        new_moments, arrived = _moments_by_name(blank.moments, moments)
        leaves = {name for name, _, _ in named_leaves(params)}
        had = {row for row in names if _leaf_of(row, leaves) in arrived or not moments}
        old_counts = dict.fromkeys(had, count)
        timeline, warning = controller.started_at(
            count, dict.fromkeys([*had, *sorted(arrived - leaves)])
        )
    if node and blank.moments and not node.get("moments"):
        old_counts = {}
    state = blank._replace(
        step=replaced(blank.step, timeline.step),
        count=replaced(blank.count, [old_counts.get(name, 0) for name in names]),
        factor=replaced(blank.factor, factors(timeline, names)),
        marks=replaced(
            blank.marks, Fingerprints(mark, _curves.register(first, timeline.era), mark, 0)
        ),
        record=replaced(blank.record, record_of(timeline)),
        moments=new_moments,
    )
    if node and np.shape(unboxed(node["ratio"])) == blank.ratio.shape and not warning:
        state = state._replace(ratio=replaced(blank.ratio, unboxed(node["ratio"])))
    fresh, losses = _saved.wrappers_carried(fresh, saved, timeline.step)
    announce(warning, *losses)
    return with_state(fresh, state)


def _from_ours(
    controller: Controller, node: Mapping[str, Any], mark: int
) -> tuple[Change, dict[str, int]]:
    past = timeline_of(node["record"], node["step"])
    counts = np.asarray(unboxed(node["count"])).tolist()
    kept = set(moment_names(past.era.optimizer))
    if np.shape(counts) != (len(row_names(past)),) or set(node.get("moments") or ()) != kept:
        raise damaged("its counts or its moments do not go with its record")
    by_name = dict(zip(row_names(past), counts, strict=True))
    marks = Fingerprints(*np.asarray(unboxed(node["marks"])).tolist())
    if marks.updated_by != marks.plan:
        # Another plan has updated it, as `follow` would have. Only if it was this one, on the
        # curves that it has from update 0, can the rates since then be told.
        change = controller.followed(past, marks.since)
        if marks.updated_by == mark and not _curves.register(controller.era, change.timeline.era):
            return change, by_name
        past = replace(past, known_from=past.step)
    return controller.resumed(past), by_name


def _from_stock(
    era: Era, saved: Any, wanted: Mapping[str, Any], step: int | None
) -> tuple[int, dict[str, Any]]:
    optimizer = era.optimizer
    node = _saved.only_node_with(saved, "nu") or _saved.only_node_with(saved, "trace") or {}
    moments = {key: node[key] for key in ("mu", "nu", "nu_max", "trace") if key in node}
    # Optax's amsgrad, rmsprop and lars keep other quantities under the same names.
    takes = optimizer._algorithm in ("adam", "adamw", "lamb", "sgd")
    fits = (
        moments.keys() == wanted.keys()
        if isinstance(optimizer, Adam)
        else moments.keys() <= {"trace"}
    )
    count = _saved.stock_count(saved) if step is None else whole_step(step)
    foreign = not moments and count is None and jax.tree.leaves(saved)
    if not takes or not fits or foreign or (isinstance(optimizer, Sgd) and moments and not wanted):
        found = some([name for name, _, _ in named_leaves(saved)]) or "nothing"
        raise PlanError(
            f"the saved state does not fit {optimizer._algorithm}: it holds {found}",
            "Pass the state of lrplan.optax.optimizer, or of Optax's adam, adamw or sgd, and give "
            "the plan the same optimizer.",
        )
    if count is None and not is_steady(era):
        raise PlanError(
            "this stock state does not count its updates, so the plan cannot know where "
            "the run stands",
            "Pass step=, the number of updates already applied.",
        )
    return count or 0, moments


def _moments_by_name(
    blank: dict[str, Any], saved: Mapping[str, Any]
) -> tuple[dict[str, Any], set[str]]:
    filled, arrived = dict(blank), set[str]()
    for key in blank.keys() & saved.keys():
        wanted = {name: array for name, array, _ in named_leaves(blank[key])}
        found = _saved.arrays_by_name(saved[key], wanted)
        if not found.keys() & wanted.keys():
            raise PlanError(
                f"none of the saved leaves, such as {some(found)}, is among the parameters",
                f"Their names look like {some(wanted)}. Is the tree nested as it was?",
            )
        for name in found.keys() & wanted.keys():
            if np.shape(found[name]) != wanted[name].shape:
                raise PlanError(
                    f"the saved {key} of {quote(name)} has the shape {np.shape(found[name])}, but "
                    f"the parameter has {wanted[name].shape}",
                    "Is this the checkpoint of another model? A replaced layer needs a new name.",
                )
        leaves = [replaced(a, found[name]) if name in found else a for name, a in wanted.items()]
        filled[key] = jax.tree.structure(blank[key]).unflatten(leaves)
        arrived |= found.keys()
    return filled, arrived


def _leaf_of(row: str, leaves: set[str]) -> str:
    """The leaf that a row is, or is one layer of."""
    parts = row.split(".")
    without = (
        ".".join(parts[:i] + parts[i + 1 :]) for i, part in enumerate(parts) if part.isdigit()
    )
    return row if row in leaves else next(name for name in without if name in leaves)
