"""The state of a planned transformation, and the run that it carries."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from lrplan._checkpoints import packed
from lrplan._checkpoints.state import damaged
from lrplan._errors import PlanError, some
from lrplan._run import Binding, Controller, Run, Timeline, controller_of, run_for
from lrplan.optax import _monitor
from lrplan.optax._names import classes_of, dotted, is_box, unboxed
from lrplan.optax._sharding import place_for


class PlanState(NamedTuple):
    """Its structure depends only on the parameters and algorithms. Vectors have a row each."""

    step: Any
    count: Any  # each row's own updates, so that a thawed one gets Adam's first step
    factor: Any  # the adjustments
    peak: Any  # under which they were made
    ratio: Any  # the last trust ratios
    marks: Any  # see Fingerprints
    record: Any  # the run's state, compressed into a buffer of fixed size; see also _monitor
    moments: dict[str, Any]


class Fingerprints(NamedTuple):
    plan: Any  # the fingerprint of the plan in the record
    curves: Any  # that of its era, where a restart, a blend or the like has shaped it; or 0
    updated_by: Any  # that of the plan that made the last update
    since: Any  # the first update that it made


def row_names(timeline: Timeline) -> list[str]:
    return [param.name for param in timeline.era.model.params]


def factors(timeline: Timeline, names: Sequence[str]) -> list[float]:
    return [timeline.era.group_of(name).factor for name in names]


def refuse_copies(step: Any) -> None:
    if getattr(unboxed(step), "ndim", 0):
        raise PlanError(
            "this state has an axis of copies, as pmap and vmap give it",
            "Pass one of them: jax.tree.map(lambda array: array[0], state).",
        )


def timeline_of(record: Any, step: Any) -> Timeline:
    refuse_copies(step)
    try:
        data = np.asarray(unboxed(record)).astype(np.uint8).tobytes()
    except (TypeError, ValueError):
        raise damaged("its record is no array of bytes") from None
    return packed.unpack(data, int(unboxed(step)))


def record_of(timeline: Timeline) -> Any:
    spare = _monitor.room(len(timeline.era.model.params))
    return np.frombuffer(packed.pack(timeline, spare), np.uint8)


def replaced(old: Any, values: Any, saved: Any = None) -> Any:
    """New values with the old array's type and place, so that nothing is compiled again.

    The `saved` array that they stand for has a say in the place.
    """

    def like(array: Any) -> Any:
        new = (
            values.astype(array.dtype)
            if isinstance(values, jax.Array)
            else np.asarray(values, array.dtype)
        )
        if (sharding := place_for(array, saved)) is not None:
            return jax.device_put(new, sharding)
        return jax.numpy.array(new)

    return jax.tree.map(like, old)


def _is_ours(node: Any) -> bool:
    return isinstance(node, PlanState)


def is_nnx_optimizer(holder: Any) -> bool:
    return hasattr(holder, "opt_state") and "Optimizer" in classes_of(holder, "flax.nnx")


def states_in(tree: Any) -> dict[str, PlanState]:
    """Each plan's state, under its dotted path."""
    nodes = jax.tree.leaves_with_path(getattr(tree, "opt_state", tree), is_leaf=_is_ours)
    found = {dotted(path): node for path, node in nodes if _is_ours(node)}
    if not found:
        raise PlanError(
            "this is not the state of lrplan.optax.optimizer",
            "Pass the optimizer's state, a TrainState or an nnx.Optimizer. For a stock state, or "
            "one restored without a target, call lrplan.optax.resume first.",
        )
    return found


def only_state(tree: Any) -> PlanState:
    if len(found := states_in(tree)) > 1:
        raise PlanError(
            f"this state holds {len(found)} plans",
            f"Pass the part that holds one: {some(found)}.",
        )
    return found.popitem()[1]


def with_states(tree: Any, states: Sequence[PlanState]) -> Any:
    """The tree with these in place of its own, in the order of `states_in`."""
    new = iter(states)
    return jax.tree.map(lambda node: next(new) if _is_ours(node) else node, tree, is_leaf=_is_ours)


class _Snapshot(Binding):
    def __init__(self, ratios: dict[str, float]) -> None:
        self._ratios = ratios

    def trust_ratios(self) -> dict[str, float]:
        return self._ratios


def run_of(opt_state: Any) -> Run:
    """The run in an optimizer's state, at any nesting. It is a copy: `with_run` puts it back.

    Args:
        opt_state: The state, a `TrainState` or an `nnx.Optimizer`, outside `jit`.

    Raises:
        PlanError: If it holds no plan or several, or was restored and updated without `resume`.
    """
    state = only_state(opt_state)
    if isinstance(unboxed(state.step), jax.core.Tracer):
        raise PlanError(
            "a run cannot be read inside jit", "Read it from the state that jit returns."
        )
    timeline = timeline_of(state.record, state.step)
    marks = Fingerprints(*np.asarray(unboxed(state.marks)).tolist())
    if marks.updated_by != marks.plan:
        raise PlanError(
            f"since update {marks.since:,} this state has been updated without the plan and "
            "history that it records",
            "After a restore, call state = lrplan.optax.resume(tx, state, params).",
        )
    controller, names = Controller(timeline), row_names(timeline)
    ratios, counts = (np.asarray(unboxed(v)).tolist() for v in (state.ratio, state.count))
    rows = zip(names, ratios, counts, strict=True)
    controller.binding = _Snapshot({name: ratio for name, ratio, count in rows if count})
    controller.warn_if_past_total()
    _monitor.read(controller, marks.plan, names, unboxed(state.record))
    return run_for(controller)


def with_run(opt_state: Any, run: Run) -> Any:
    """The state with the adjustments of a run that `run_of` gave. Nothing is compiled again.

    Args:
        opt_state: What `run_of` was given. An `nnx.Optimizer` is changed in place, and returned.
        run: The run, after `scale`, `set_lr` or `observe`.

    Raises:
        PlanError: If the run has another plan or another step than the state.

    Examples:
        >>> import jax.numpy as jnp, lrplan.optax
        >>> state = lrplan.optax.optimizer({"lr": 1}).init({"w": jnp.ones(2)})
        >>> run = run_of(state)
        >>> run.scale(0.5)
        >>> run_of(with_run(state, run)).lr("w")
        0.5
    """
    state = only_state(opt_state)
    held, timeline = (controller_of(each).timeline() for each in (run_of(opt_state), run))
    identity = operator.attrgetter("request", "step", "event", "model")
    if identity(timeline.era) != identity(held.era):
        raise PlanError(
            "the run has another plan than the state, and a plan is compiled into its "
            "transformation",
            "Build a new one with lrplan.optax.optimizer, and call lrplan.optax.resume.",
        )
    if timeline.step != held.step:
        raise PlanError(
            f"the run is at update {timeline.step:,}, but the state is at {held.step:,}",
            "Take a new run with run_of(state) for each adjustment.",
        )
    rows = row_names(timeline)
    record = _monitor.kept(record_of(timeline), unboxed(state.record), len(rows))
    new = state._replace(
        factor=replaced(state.factor, factors(timeline, rows)),
        record=replaced(state.record, record),
    )
    if is_box(state.factor) and hasattr(opt_state, "opt_state"):
        state.factor[...], state.record[...] = unboxed(new.factor), unboxed(new.record)
        return opt_state
    return with_states(opt_state, [new])
