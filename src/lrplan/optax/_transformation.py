"""`lrplan.optax.optimizer`."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from lrplan._checkpoints import fingerprint
from lrplan._errors import PlanError, some, within
from lrplan._parameters.patterns import parse_pattern
from lrplan._plan.plan import PlanSource
from lrplan._rates.traced import Rows, rows_at
from lrplan._run import Controller, Era, Request, TotalLike, Units
from lrplan._updates import rules
from lrplan.optax import _curves
from lrplan.optax._arrays import Arrays
from lrplan.optax._names import Leaf, describe, named_leaves
from lrplan.optax._state import Fingerprints, PlanState, record_of


def optimizer(
    plan: PlanSource,
    total: TotalLike = None,
    *,
    updates_per_epoch: float | None = None,
    samples_per_update: float | None = None,
    tokens_per_update: float | None = None,
    stacked: str | Sequence[str] = (),
) -> Any:
    """The plan as an Optax transformation. Its `update` also takes `lr_scale=`.

    Args:
        plan: A `Plan`, a mapping or a file's path.
        total: The whole run: a number of updates, or a length like "3 epochs".
        updates_per_epoch: For lengths in epochs.
        samples_per_update: For lengths in samples, over all ranks and accumulation.
        tokens_per_update: For lengths in tokens, likewise.
        stacked: Patterns for the leaves whose first axis counts layers, as `scan` makes them.
            With `stacked="blocks"`, layer 3 of `blocks.kernel` is named `blocks.3.kernel`.

    Raises:
        PlanError: If the plan has a mistake. One that depends on the parameters shows at `init`.

    >>> import jax.numpy as jnp
    >>> tx = optimizer({"optimizer": "sgd", "lr": 0.5, "rules": [{"match": "b", "frozen": True}]})
    >>> ones = {"a": jnp.ones(()), "b": jnp.ones(())}
    >>> updates, state = tx.update(ones, tx.init(ones))
    >>> float(updates["a"]), bool(updates["b"] == 0)
    (-0.5, True)
    """
    units = Units.of(updates_per_epoch, samples_per_update, tokens_per_update)
    request = Request.of(plan, total, units)
    if request.plan.freeze_stats:
        with request.plan._located():
            fix = "Remove it, and run frozen layers with use_running_average=True."
            raise PlanError(
                "cannot be honoured, as Optax sees no statistics", fix, ("freeze_stats",)
            )
    with within("stacked"):
        patterns = tuple(map(parse_pattern, [stacked] if isinstance(stacked, str) else stacked))
    planned = Planned(request, patterns)
    return optax.GradientTransformationExtraArgs(planned.init, planned.update)


class Planned:
    """A plan, and each tree of parameters that it has met."""

    def __init__(self, request: Request, stacked: Sequence[str]) -> None:
        self._request, self._stacked = request, stacked
        self._known: dict[Any, _Bound] = {}

    def _bound(self, tree: Any) -> "_Bound":
        # By names, not by structure: NNX passes boxed parameters to `init`, and bare ones later.
        key = tuple((name, np.shape(array)) for name, array, _ in named_leaves(tree))
        if key not in self._known:
            self._known[key] = _Bound(self._request, tree, self._stacked)
        return self._known[key]

    def init(self, params: Any) -> PlanState:
        if type(params).__name__ == "_ParamsPlaceholder":
            # optax.tree_map_params asks which parts of the state are shaped like the parameters.
            moments = dict.fromkeys(rules.moment_names(self._request.plan.optimizer), params)
            return PlanState(0, 0, 0, 0, 0, 0, 0, moments)
        return self._bound(params).init(params)

    def update(
        self,
        updates: Any,
        state: PlanState,
        params: Any = None,
        *,
        lr_scale: Any = None,
        **others: Any,
    ) -> tuple[Any, PlanState]:
        return self._bound(updates).update(updates, state, params, lr_scale)

    def fitting(self, state: PlanState) -> list["_Bound"]:
        """The plan on each tree that this state may be of."""
        shown = [[name for name, _, _ in named_leaves(tree)] for tree in state.moments.values()]
        return [
            bound
            for bound in self._known.values()
            if bound.fits(state) and all(n == [leaf.name for leaf in bound.leaves] for n in shown)
        ]


class _Bound:
    """The plan, resolved against one tree of parameters."""

    def __init__(self, request: Request, tree: Any, stacked: Sequence[str]) -> None:
        model, self.leaves = describe(tree, stacked)
        self.start = Controller.start(request, model).timeline()
        self.era = self.start.era
        self.names = [param.name for param in model.params]
        self.mark = fingerprint.of_plan(self.era)
        self.optimizer = self.era.optimizer
        self.groups = list(map(self.era.group_of, self.names))
        self.peaks = np.array([each.peak for each in self.groups], np.float32)
        with request.plan._located():
            jax.eval_shape(lambda step: rows_at(self.era, self.names, step), jnp.int32(0))

    def init(self, params: Any) -> PlanState:
        rows = len(self.names)
        return PlanState(
            step=jnp.zeros((), jnp.int32),
            count=jnp.zeros(rows, jnp.int32),
            factor=jnp.ones(rows, float),
            peak=jnp.array(self.peaks),
            ratio=jnp.ones(rows, jnp.float32),
            marks=jnp.array(Fingerprints(self.mark, 0, self.mark, 0), jnp.int32),
            record=jnp.array(record_of(self.start)),
            moments={
                key: jax.tree.map(_zero_moment, params)
                for key in rules.moment_names(self.optimizer)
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
        weights = self._weights(params)
        scales = self._scales(lr_scale)
        marks, eras = Fingerprints(*state.marks), _curves.eras_of(self.mark, self.era)
        rows, known = self._rows(state, eras)
        options = self.optimizer.__dict__ | rows.options[0]
        debias = rules.debiasing(self.optimizer, options, state.count + 1.0, jnp)
        table = jnp.stack([rows.rates, rows.decays, rows.training, *debias], 1)
        tables = _cut_up(table, self.leaves, state.step)

        moments = {key: jax.tree.leaves(tree) for key, tree in state.moments.items()}
        steps, ratios = [], []
        for index, leaf in enumerate(self.leaves):
            own = {key: arrays[index] for key, arrays in moments.items()}
            step, own, ratio = self._update_leaf(
                leaf, eras, options, tables[index], scales[index], weights[index], grads[index], own
            )
            for key, array in own.items():
                moments[key][index] = array
            steps.append(step)
            ratios.append(ratio)
        updated_by = jnp.where(known, self.mark, 0)
        since = jnp.where(updated_by == marks.updated_by, marks.since, state.step)
        return structure.unflatten(steps), state._replace(
            step=optax.safe_increment(state.step),
            count=jnp.where(rows.training, optax.safe_increment(state.count), state.count),
            ratio=self._all_ratios(ratios, rows.training, state.ratio),
            marks=jnp.stack(marks._replace(updated_by=updated_by, since=since)).astype(jnp.int32),
            moments={
                k: jax.tree.structure(state.moments[k]).unflatten(moments[k]) for k in moments
            },
        )

    def _update_leaf(
        self,
        leaf: Leaf,
        eras: dict[int, Era],
        options: dict[str, Any],
        table: Any,
        scale: Any,
        weight: Any,
        grad: Any,
        moments: rules.Moments,
    ) -> tuple[Any, rules.Moments, Any]:
        grad = jnp.asarray(grad)
        dtype = grad.dtype if weight is None else jnp.result_type(weight)
        groups = self.groups[leaf.rows.start : leaf.rows.stop]
        in_any_era = [era.group_of(self.names[row]) for era in eras.values() for row in leaf.rows]
        # Adding -0.0 changes no bit of a weight, not even of one that is -0.0.
        if not any(group.ever_trains for group in in_any_era):
            return jnp.full_like(grad, -0.0, dtype), moments, None
        along = (len(leaf.rows), *[1] * (grad.ndim - 1)) if leaf.stacked else ()
        wide = jnp.promote_types(dtype, jnp.float32)
        rate, decay, training, *debias = (
            column.reshape(along)
            for column in jax.lax.split(table.astype(wide), [1] * table.shape[1], 1)
        )
        if scale is not None:
            per_layer = leaf.stacked and jnp.shape(scale) == along[:1]
            rate *= jnp.reshape(scale, along) if per_layer else scale
        trusts = [
            (None if all(mask) else np.reshape(mask, along), trust)
            for trust in dict.fromkeys(each.trust for each in groups)
            if trust and (mask := [each.trust == trust for each in groups])
        ]
        args = rules.UpdateArgs(
            rate, decay if any(each.has_decay for each in groups) else None, debias, trusts
        )
        weight, grad, widened = jax.tree.map(
            lambda a: jnp.asarray(a, wide), (weight, grad, moments)
        )
        step, new, ratio = rules.update(
            groups[0].optimizer, options, args, weight, grad, widened, Arrays(leaf.stacked)
        )
        new = {key: array.astype(moments[key].dtype) for key, array in new.items()}
        if not all(group.always_trains for group in in_any_era):
            step = jnp.where(training > 0, step, -0.0)
            new = {key: jnp.where(training > 0, array, moments[key]) for key, array in new.items()}
        return step.astype(dtype), new, ratio

    def _all_ratios(self, ratios: list[Any], training: Any, old: Any) -> Any:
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
            and set(state.moments) == set(rules.moment_names(self.optimizer))
        )

    def _check(self, state: Any, params: Any) -> None:
        if not self.fits(state):
            raise PlanError(
                "the state is of other parameters, or of another optimizer",
                "Make it with tx.init(params), or with lrplan.optax.resume(tx, saved, params).",
            )
        if params is None and any(each.has_decay or each.trust for each in self.groups):
            raise PlanError(
                "weight decay and trust need the weights", "Call update(grads, state, params)."
            )

    def _weights(self, params: Any) -> list[Any]:
        """By name, as Equinox models hold leaves that have no gradient, such as functions."""
        if params is None:
            return [None] * len(self.leaves)
        by_name = {name: array for name, array, _ in named_leaves(params)}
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


def _cut_up(table: Any, leaves: list[Leaf], step: Any) -> Any:
    """Each leaf's rows of the table.

    The branch hides from XLA where they come from. Otherwise it copies the schedules and the
    slicing into every leaf's kernel and compiles each, though leaves of one shape could share one.
    """

    def cut(table: Any) -> Any:
        return jax.lax.split(table, [len(leaf.rows) for leaf in leaves])

    return jax.lax.cond(
        step >= 0, cut, lambda table: jax.tree.map(jnp.zeros_like, cut(table)), table
    )
