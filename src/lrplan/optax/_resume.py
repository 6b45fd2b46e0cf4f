"""`lrplan.optax.resume`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from lrplan._errors import PlanError, quote, some
from lrplan._plan.optimizers import Adam, Sgd
from lrplan._run import stored
from lrplan._run.differences import adopted, report
from lrplan._run.run import Run, announce
from lrplan._run.timeline import Timeline
from lrplan._run.updates import moment_names
from lrplan._schedules.curves import Constant
from lrplan._schedules.maths import whole_step
from lrplan.optax import _courses, _saved
from lrplan.optax._names import named_leaves, unboxed
from lrplan.optax._state import (
    Marks,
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

    `saved` is our state or that of a stock adam, adamw or sgd, under any wrappers, restored with
    or without a target. `step` is for a stock state that does not count its updates.
    """
    fresh = tx.init(params)
    blank = only_state(fresh)
    run = Run._of(timeline_of(blank.record, blank.step))
    first, mark = run._timeline.era, int(blank.marks[0])
    if node := _saved.our_node(saved):
        line, news, old_counts = _from_ours(run, node, mark)
        moments = node.get("moments") or {}
    else:
        line, moments = _from_stock(run, saved, blank.moments, step)
        news, old_counts = "", None
    # The state's rows are in the order of these parameters, whatever order the saved ones had.
    line.eras[-1] = line.era.regrouped(line.era.groups)
    line.era.model = first.model
    names = row_names(line)
    new_moments, arrived = _moments_by_name(blank.moments, moments)
    if old_counts is None:
        leaves = {name for name, _, _ in named_leaves(params)}
        had = {row for row in names if _leaf_of(row, leaves) in arrived or not moments}
        old_counts = dict.fromkeys(had, line.step)
        news = adopted(line.era, line.step, dict.fromkeys([*had, *sorted(arrived - leaves)]))
    elif blank.moments and not moments:
        old_counts = {}
    state = blank._replace(
        step=replaced(blank.step, line.step),
        count=replaced(blank.count, [old_counts.get(name, 0) for name in names]),
        factor=replaced(blank.factor, factors(line, names)),
        marks=replaced(blank.marks, Marks(mark, _courses.register(first, line.era), mark, 0)),
        record=replaced(blank.record, record_of(line)),
        moments=new_moments,
    )
    if node and np.shape(unboxed(node["ratio"])) == blank.ratio.shape and not news:
        state = state._replace(ratio=replaced(blank.ratio, unboxed(node["ratio"])))
    fresh, losses = _saved.wrappers_carried(fresh, saved, line.step)
    announce(news, *losses)
    return with_state(fresh, state)


def _from_ours(
    run: Run, node: Mapping[str, Any], mark: int
) -> tuple[Timeline, str, dict[str, int]]:
    past = timeline_of(node["record"], node["step"])
    counts = np.asarray(unboxed(node["count"])).tolist()
    kept = set(moment_names(past.era.brief.plan.optimizer))
    if np.shape(counts) != (len(row_names(past)),) or set(node.get("moments") or ()) != kept:
        raise stored.damaged("its counts or its moments do not go with its record")
    by_name = dict(zip(row_names(past), counts, strict=True))
    marks = Marks(*np.asarray(unboxed(node["marks"])).tolist())
    if marks.updated_by != marks.plan:
        # Another plan has updated it, as `follow` would have. Only if it was this one, on the
        # course that it takes from update 0, can the rates since then be told.
        brief = run._in_hand
        plain = replace(brief, plan=brief.plan.replace(blend=None))
        since = replace(past, step=marks.since).changed(plain, run._model, "resume", "follow")
        if marks.updated_by == mark and not _courses.register(run._timeline.era, since.era):
            return replace(since, step=past.step, given=brief), report(past.era, since.era), by_name
        past.horizon = past.step
    return *run._resumed(past), by_name


def _from_stock(
    run: Run, saved: Any, wanted: Mapping[str, Any], step: int | None
) -> tuple[Timeline, dict[str, Any]]:
    optimizer, line = run.plan.optimizer, run._timeline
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
    era = line.era
    curves = [curve(g.track) for g in era.groups for curve in (era.rate_curve, era.decay_curve)]
    moves = (
        era.option_curves
        or era.next_thaw(0) < np.inf
        or not all(isinstance(c, Constant) for c in curves)
    )
    if count is None and moves:
        raise PlanError(
            "this stock state does not count its updates, so the plan cannot know where "
            "the run stands",
            "Pass step=, the number of updates already applied.",
        )
    return replace(line, step=count or 0), moments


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
