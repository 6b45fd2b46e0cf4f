"""`lrplan.optax.resume`."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax

from lrplan._errors import PlanError, quote, some
from lrplan._plan.optimizers import Optimizer, Sgd
from lrplan._rates.traced import is_steady
from lrplan._run import Change, Controller, Era, announce
from lrplan._schedules.maths import whole_step
from lrplan._updates.rules import moment_names
from lrplan.optax import _curves, _moments, _saved
from lrplan.optax._names import leaves_of
from lrplan.optax._saved import SavedPlan
from lrplan.optax._state import (
    Fingerprints,
    PlanState,
    factors,
    is_nnx_optimizer,
    record_of,
    replaced,
    row_names,
    states_in,
    timeline_of,
    with_states,
)


def resume(tx: Any, saved: Any, params: Any, *, step: int | None = None) -> Any:
    """A state for `tx`: progress and moments from `saved`, by name, and rates from the plan.

    Call it after every restore. If the saved plan differs, a `PlanChanged` warning says how.

    Args:
        tx: The transformation, with any wrappers around it and any number of plans in it. Or an
            `nnx.Optimizer`, which is also changed in place.
        saved: Our state or that of a stock adam, adamw or sgd, under any wrappers, restored with
            or without a target. Or an `nnx.Optimizer` that it was restored into: unless `tx` is
            one too, that is changed in place, and goes on under `tx`.
        params: The parameters, as `tx.init` takes them.
        step: The number of updates applied, for a stock state that does not count them.

    Raises:
        PlanError: If `saved` is damaged or does not fit, or the plan cannot take over.

    Examples:
        >>> import jax.numpy as jnp, lrplan.optax
        >>> tx, params = lrplan.optax.optimizer({"lr": 1}), {"w": jnp.ones(2)}
        >>> _, saved = tx.update(params, tx.init(params))
        >>> int(resume(tx, saved, params).step)
        1
    """
    holder = next(filter(is_nnx_optimizer, (tx, saved)), None)
    tx = tx.tx if is_nnx_optimizer(tx) else tx
    fresh = tx.init(params)
    blanks = states_in(fresh)
    ours = [(path, _saved.read_plan(node)) for path, node in _saved.our_nodes(saved)]
    unused = dict(zip(_positions([path for path, _ in ours]), (p for _, p in ours), strict=True))
    plans, states, warnings = dict(unused), [], []
    for position, blank in zip(_positions(list(blanks)), blanks.values(), strict=True):
        controller = Controller(timeline_of(blank.record, blank.step))
        rows = row_names(controller.timeline())
        match = _counterpart(position, rows, plans)
        stock = _saved.part_under(saved, position.labels)
        if match is None and len(blanks) == len(plans) == 1 and not jax.tree.leaves(stock):
            match = next(iter(plans))
        if match is not None:
            arrival = _from_ours(controller, plans[match], int(blank.marks[0]))
            unused.pop(match, None)
        elif plans and not jax.tree.leaves(stock):  # a part that is new
            done = max(plan.timeline.step for plan in plans.values())
            arrival = _Arrival(controller.started_at(done, {}), {}, {}, {})
        else:
            arrival = _from_stock(controller, saved if stock is None else stock, blank, step)
        states.append(_filled(blank, controller.era, arrival))
        where = f"under {quote('/'.join(position.labels))}, " if len(blanks) > 1 else ""
        if warning := arrival.change.warning:
            warnings.append(where + warning if position.labels else warning)
    warnings += [f"the saved plan over {some(plan.counts)} is dropped" for plan in unused.values()]
    fresh, losses = _saved.wrappers_carried(fresh, saved, max(int(s.step) for s in states))
    announce(*warnings, *losses)
    state = with_states(fresh, states)
    if holder is not None:
        _put_into(holder, tx, state)
    return state


class _Position(NamedTuple):
    """Where a plan lies, in terms that outlast a change of wrappers."""

    labels: tuple[str, ...]  # of the partitions around it
    number: int  # among the plans under those


def _positions(paths: Sequence[str]) -> list[_Position]:
    labels = list(map(_saved.labels_on, paths))
    return [_Position(each, labels[:at].count(each)) for at, each in enumerate(labels)]


def _counterpart(
    position: _Position, rows: Sequence[str], plans: Mapping[_Position, SavedPlan]
) -> _Position | None:
    """The saved plan that had most of these parameters, or else the one that lay here."""
    scores = {
        at: (len(plan.counts.keys() & set(rows)), at == position) for at, plan in plans.items()
    }
    return max((at for at in scores if any(scores[at])), key=scores.__getitem__, default=None)


class _Arrival(NamedTuple):
    """What a checkpoint brings, under the names that it has."""

    change: Change
    counts: dict[str, int]
    ratios: dict[str, float]
    moments: dict[str, dict[str, Any]]
    past: Era | None = None  # the last, unless the state is a stock one


def _from_ours(controller: Controller, saved: SavedPlan, mark: int) -> _Arrival:
    past, marks, change = saved.timeline, saved.marks, None
    if marks.updated_by != marks.plan:
        # Another plan has updated it, as `follow` would have. Only if it was this one, on the
        # curves that it has from update 0, can the rates since then be told.
        change = controller.followed(past, marks.since)
        if marks.updated_by != mark or _curves.register(controller.era, change.timeline.era):
            past, change = replace(past, known_from=past.step), None
    moments = {key: leaves_of(tree) for key, tree in saved.moments.items()}
    change = change or controller.resumed(past)
    return _Arrival(change, saved.counts, saved.ratios, moments, past.era)


def _from_stock(controller: Controller, saved: Any, blank: PlanState, step: int | None) -> _Arrival:
    era, rows = controller.era, row_names(controller.timeline())
    node = _saved.only_node_with(saved, "nu") or _saved.only_node_with(saved, "trace") or {}
    moments = {key: leaves_of(node[key]) for key in ("mu", "nu", "nu_max", "trace") if key in node}
    if moments:
        held = {leaf: array for each in moments.values() for leaf, array in each.items()}
        wanted = {leaf: a for tree in blank.moments.values() for leaf, a in leaves_of(tree).items()}
        rows = _stock_rows(controller, held, _moments.places(rows, wanted))
    count = _saved.stock_count(saved) if step is None else whole_step(step)
    change = controller.started_at(count or 0, dict.fromkeys(rows))
    foreign = not moments and count is None and jax.tree.leaves(saved)
    owners = [*filter(None, map(change.owner, rows))]
    takers = owners if owners or (era.request.plan.on_load and not foreign) else era.index_of
    if misfits := [n for n in takers if foreign or not _takes(era.group_of(n).optimizer, moments)]:
        fix = "Pass the state of lrplan.optax.optimizer, or of Optax's adam, adamw or sgd, and "
        fix += "give the plan the same optimizer."
        if len(misfits) < len(takers):
            fix += f" Or name {some(misfits)} in `on_load.reset`, for fresh moments."
        raise PlanError(
            f"the saved state does not fit {era.algorithm_of(misfits[0])}: it holds "
            f"{some(leaves_of(saved)) or 'nothing'}",
            fix,
        )
    if count is None and not is_steady(era):
        raise PlanError(
            "this stock state does not count its updates, so the plan cannot know where "
            "the run stands",
            "Pass step=, the number of updates already applied.",
        )
    return _Arrival(change, dict.fromkeys(rows, count or 0), {}, moments)


def _takes(optimizer: Optimizer, stock: Collection[str]) -> bool:
    """Whether it can go on from a stock state with these moments."""
    # Optax's amsgrad, rmsprop and lars keep other quantities under the same names.
    if optimizer._algorithm not in ("adam", "adamw", "lamb", "sgd"):
        return False
    own = set(moment_names(optimizer))
    return set(stock) <= own if isinstance(optimizer, Sgd) else set(stock) == own


def _stock_rows(
    controller: Controller, leaves: Mapping[str, Any], today: Mapping[str, _moments.Place]
) -> list[str]:
    """A stock state does not say which leaves are stacked: those that are so today."""
    known = {place.leaf for place in today.values()}
    arrays = {k if k in known else k.removesuffix(".value"): a for k, a in leaves.items()}
    layers = {row: place.layer for row, place in today.items() if place.layer is not None}
    if not layers:
        return list(arrays)
    most = max(layers.values()) + 1
    ways = {leaf: list(_moments.layerings(leaf, array)) for leaf, array in arrays.items()}
    guesses = [*arrays, *(row for each in ways.values() for way in each for row in way[:most])]
    owner = controller.started_at(0, dict.fromkeys(guesses)).owner

    def is_right(way: list[str]) -> bool:
        found = [layers.get(owner(row) or row) for row in way[:most]]
        return any(at is not None for at in found) and all(
            at in (None, layer) for layer, at in enumerate(found)
        )

    return [row for leaf, each in ways.items() for row in next(filter(is_right, each), [leaf])]


def _filled(blank: PlanState, first: Era, arrival: _Arrival) -> PlanState:
    timeline, mark, past = arrival.change.timeline, int(blank.marks[0]), arrival.past
    rows, moments = [param.name for param in first.model.params], dict(blank.moments)
    owners = {row: arrival.change.owner(row) for row in arrival.counts}

    def keeps(era: Era, row: str) -> tuple[str, ...]:
        return moment_names(era.group_of(row).optimizer)

    def fits(row: str, name: str) -> bool:
        if name in timeline.edit.reset:
            return False
        if past is None:
            return _takes(first.group_of(name).optimizer, arrival.moments)
        return past.algorithm_of(row) == first.algorithm_of(name)

    # A momentum that is new begins with its first update.
    origins = {name: row for row, name in owners.items() if name and not keeps(first, name)}
    for key in (shared := sorted(moments.keys() & arrival.moments.keys())):
        takers = {row: n if n and key in keeps(first, n) else None for row, n in owners.items()}
        lacking = {row for row in owners if past and key not in keeps(past, row)}
        saved = arrival.moments[key]
        moments[key], found = _moments.carried(
            key, moments[key], rows, saved, takers, lacking, fits
        )
        origins |= found
    if shared and not (origins or any(owners.values()) or first.request.plan.on_load):
        raise PlanError(
            f"none of the saved leaves, such as {some(saved)}, is among the parameters",
            f"Their names look like {some(rows)}. Is the tree nested as it was? If they were "
            "renamed, say how in `on_load.rename`.",
        )
    counts = {name: arrival.counts[row] for name, row in origins.items()}
    ratios = {} if arrival.change.warning else arrival.ratios
    curves = _curves.register(first, timeline.era)
    return blank._replace(
        step=replaced(blank.step, timeline.step),
        count=replaced(blank.count, [counts.get(row, 0) for row in rows]),
        factor=replaced(blank.factor, factors(timeline, rows)),
        ratio=replaced(blank.ratio, [ratios.get(row, 1.0) for row in rows]),
        marks=replaced(blank.marks, Fingerprints(mark, curves, mark, 0)),
        record=replaced(blank.record, record_of(timeline)),
        moments=moments,
    )


def _put_into(optimizer: Any, tx: Any, state: Any) -> None:
    """An `nnx.Optimizer` keeps each array in a variable, which others may hold too."""
    from flax import nnx
    from flax.nnx.training.optimizer import to_opt_state

    optimizer.tx, boxed = tx, to_opt_state(state)  # type: ignore[no-untyped-call]
    if jax.tree.structure(boxed) == jax.tree.structure(optimizer.opt_state):
        nnx.update(optimizer.opt_state, nnx.state(boxed))
    else:
        optimizer.opt_state = nnx.data(boxed)
