"""A plan, resolved against one tree of parameters."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from lrplan._checkpoints import fingerprint
from lrplan._errors import PlanError, some
from lrplan._rates.traced import Rows, rows_at
from lrplan._run import Controller, Era, Request
from lrplan._updates import rules
from lrplan._updates.kernels import Kernels
from lrplan.optax import _curves, _monitor
from lrplan.optax._leaf import Algorithm, LeafArrays, PlannedLeaf
from lrplan.optax._names import describe, leaves_of, named_leaves
from lrplan.optax._sharding import on_automatic_axes
from lrplan.optax._state import Fingerprints, PlanState, record_of


class Bound:
    def __init__(self, request: Request, tree: Any, stacked: Sequence[str], interval: int) -> None:
        self._interval = interval  # of monitoring
        model, leaves = describe(tree, stacked)
        self.start = Controller.start(request, model).timeline()
        self.era = self.start.era
        self.names = [param.name for param in model.params]
        self.mark = fingerprint.of_plan(self.era)
        self.groups = list(map(self.era.group_of, self.names))
        self.peaks = np.array(list(map(self.era.standing_peak, self.names)), np.float32)
        kernels = Kernels(model)
        with request.plan._located():
            self.leaves = [PlannedLeaf(leaf, self.era, kernels) for leaf in leaves]
            jax.eval_shape(lambda step: rows_at(self.era, self.names, step), jnp.int32(0))
        self.holders = {  # the names of the leaves that have each moment
            key: [leaf.name for leaf in self.leaves if key in leaf.moments]
            for key in rules.moments_of(self.era.optimizers.values())
        }

    def init(self, params: Any) -> PlanState:
        _monitor.begin(self.mark)
        rows, (arrays, structure) = len(self.names), jax.tree.flatten(params)
        return PlanState(
            step=jnp.zeros((), jnp.int32),
            count=jnp.zeros(rows, jnp.int32),
            factor=jnp.ones(rows, float),
            peak=jnp.array(self.peaks),
            ratio=jnp.ones(rows, jnp.float32),
            marks=jnp.array(Fingerprints(self.mark, 0, self.mark, 0), jnp.int32),
            record=jnp.array(record_of(self.start)),
            moments={
                key: structure.unflatten(
                    _zero_moment(array) if key in leaf.moments else optax.MaskedNode()
                    for leaf, array in zip(self.leaves, arrays, strict=True)
                )
                for key in self.holders
            },
        )

    def _rows(self, state: PlanState, eras: dict[int, Era]) -> tuple[Rows, Any]:
        """The next update's, with the adjustments; and whether the state's curves are known."""
        marks = Fingerprints(*state.marks)
        is_ours = marks.plan == self.mark
        rows, known = _curves.rows_on(
            jnp.where(is_ours, marks.curves, 0), eras, self.names, state.step
        )
        # Under another plan, as in any change, an adjustment lasts only while its peak does.
        factor = jnp.where(is_ours | (state.peak == self.peaks), state.factor, 1)
        return rows._replace(rates=rows.rates * factor), known

    def rates(self, state: PlanState) -> dict[str, Any]:
        rows, _ = self._rows(state, _curves.eras_of(self.mark, self.era))
        members = np.array([self.era.index_of[name] for name in self.names])
        rates = jnp.where(rows.training, rows.rates, 0.0)
        highest = jax.ops.segment_max(rates, members, len(self.era.groups))
        return dict(zip((g.label for g in self.era.groups), jnp.unstack(highest), strict=True))

    def update(
        self, updates: Any, state: PlanState, params: Any, lr_scale: Any
    ) -> tuple[Any, PlanState]:
        self._check(state, params)
        grads, structure = jax.tree.flatten(updates)
        state = jax.tree.map(jnp.asarray, state)  # a restored one may hold NumPy's arrays
        weights, scales = self._weights(params), self._scales(lr_scale)
        like = (grads if params is None else weights), state
        steps, state = on_automatic_axes(self._update, like, state, weights, grads, scales)
        return structure.unflatten(steps), state

    def _update(
        self, state: PlanState, weights: list[Any], grads: list[Any], scales: list[Any]
    ) -> tuple[list[Any], PlanState]:
        marks, eras = Fingerprints(*state.marks), _curves.eras_of(self.mark, self.era)
        rows, known = self._rows(state, eras)
        table, algorithms = self._table(rows, state.count)
        held = {
            key: dict(zip(self.holders[key], jax.tree.leaves(tree), strict=True))
            for key, tree in state.moments.items()
        }
        arrays = [
            LeafArrays(weight, grad, {key: held[key][leaf.name] for key in leaf.moments}, scale)
            for leaf, weight, grad, scale in zip(self.leaves, weights, grads, scales, strict=True)
        ]
        moves = [functools.partial(leaf.update, eras.values(), algorithms) for leaf in self.leaves]
        tables = _cut_up(table, self.leaves, state.step)
        if self._interval:
            state, arrays = self._measured(state, rows.training, moves, tables, arrays)
        steps, moments, ratios = zip(
            *(move(*given) for move, *given in zip(moves, tables, arrays, strict=True)), strict=True
        )
        updated_by = jnp.where(known, self.mark, 0)
        since = jnp.where(updated_by == marks.updated_by, marks.since, state.step)
        return list(steps), state._replace(
            step=optax.safe_increment(state.step),
            count=jnp.where(rows.training, optax.safe_increment(state.count), state.count),
            ratio=self._all_ratios(ratios, rows.training, state.ratio),
            marks=jnp.stack(marks._replace(updated_by=updated_by, since=since)).astype(jnp.int32),
            moments={
                key: jax.tree.structure(tree).unflatten(own[key] for own in moments if key in own)
                for key, tree in state.moments.items()
            },
        )

    def _measured(
        self,
        state: PlanState,
        training: Any,
        moves: list[Any],
        tables: Any,
        arrays: list[LeafArrays],
    ) -> tuple[PlanState, list[LeafArrays]]:
        """A measured update is worked out twice, first within a branch that only adds it up.

        If the branch took the real one, XLA could not fuse and write in place at any update.
        """

        def sums() -> Any:
            parts = []
            for leaf, move, table, own in zip(self.leaves, moves, tables, arrays, strict=True):
                trains, step = training[leaf.rows.start : leaf.rows.stop], move(table, own)[0]
                parts.append(_monitor.leaf_sums(own.weight, own.grad, step, trains, leaf.stacked))
            return jnp.concatenate(parts)

        tail = _monitor.measured(state.record, state.step, self._interval, training, sums)
        # Unless the real one waits for the branch, XLA copies all that the two of them read.
        done = tail.astype(jnp.int32)[:2].sum() >= 0
        waiting = [own._replace(grad=jnp.where(done, own.grad, 0)) for own in arrays]
        return state._replace(record=_monitor.with_tail(state.record, tail)), waiting

    def _table(self, rows: Rows, counts: Any) -> tuple[Any, dict[int, Algorithm]]:
        """Each row's numbers for this update, and how each optimizer reads them."""
        debias: list[Any] = []
        algorithms = {}
        for number, optimizer in self.era.optimizers.items():
            options = optimizer.__dict__ | rows.options[number]
            own = rules.debiasing(optimizer, options, counts + 1.0, jnp)
            algorithms[number] = Algorithm(options, slice(len(debias), len(debias) + len(own)))
            debias += own
        return jnp.stack([rows.rates, rows.decays, rows.training, *debias], 1), algorithms

    def _all_ratios(self, ratios: Sequence[Any], training: Any, old: Any) -> Any:
        if all(ratio is None for ratio in ratios):
            return old
        parts = [
            jnp.ones(len(leaf.rows), old.dtype)
            if ratio is None
            else ratio.reshape(-1).astype(old.dtype)
            for leaf, ratio in zip(self.leaves, ratios, strict=True)
        ]
        return jnp.where(training, jnp.concatenate(parts), old)

    def fits(self, state: Any) -> bool:
        return (
            isinstance(state, PlanState)
            and state.count.shape == (len(self.names),)
            and {key: len(jax.tree.leaves(tree)) for key, tree in state.moments.items()}
            == {key: len(names) for key, names in self.holders.items()}
            # Where some leaves lack a moment, it must be the same ones.
            and all(
                len(names) == len(self.leaves) or names == list(leaves_of(state.moments[key]))
                for key, names in self.holders.items()
            )
        )

    def _check(self, state: Any, params: Any) -> None:
        if not self.fits(state):
            raise PlanError(
                "the state is of other parameters, or of another optimizer",
                "Make it with tx.init(params), or with lrplan.optax.resume(tx, saved, params).",
            )
        if params is None and self._interval:
            raise PlanError("monitor needs the weights", "Call update(grads, state, params).")
        if params is None and any(each.has_decay or each.trust for each in self.groups):
            raise PlanError(
                "weight decay and trust need the weights", "Call update(grads, state, params)."
            )

    def _weights(self, params: Any) -> list[Any]:
        """By name, as Equinox models hold leaves that have no gradient, such as functions."""
        if params is None:
            return [None] * len(self.leaves)
        by_name = leaves_of(params)
        if missing := [leaf.name for leaf in self.leaves if leaf.name not in by_name]:
            raise PlanError(f"the parameters lack {some(missing)}", "Pass the gradients' own tree.")
        return [by_name[leaf.name] for leaf in self.leaves]

    def _scales(self, lr_scale: Any) -> list[Any]:
        if lr_scale is None or jax.tree_util.all_leaves([lr_scale]):
            if jnp.ndim(0 if lr_scale is None else lr_scale):
                raise PlanError(
                    "is an array", "Give one number, or a tree like the parameters.", ("lr_scale",)
                )
            return [lr_scale] * len(self.leaves)
        scales = named_leaves(lr_scale)
        if [name for name, _, _ in scales] != [leaf.name for leaf in self.leaves]:
            fix = "Give one number, or a tree with a number for each leaf."
            raise PlanError("is not shaped like the parameters", fix, ("lr_scale",))
        return [scale for _, scale, _ in scales]


def _zero_moment(param: Any) -> Any:
    """In half precision a running mean stalls far from its value, so none is that narrow."""
    return jnp.zeros_like(param, jnp.promote_types(jnp.result_type(param), jnp.float32))


def _cut_up(table: Any, leaves: Sequence[PlannedLeaf], step: Any) -> Any:
    """Each leaf's rows of the table.

    The branch hides from XLA where they come from. Otherwise it copies the schedules and the
    slicing into every leaf's kernel and compiles each, though leaves of one shape could share one.
    """

    def cut(table: Any) -> Any:
        return jax.lax.split(table, [len(leaf.rows) for leaf in leaves])

    return jax.lax.cond(
        step >= 0, cut, lambda table: jax.tree.map(jnp.zeros_like, cut(table)), table
    )
