"""Monitoring. The figures lie at the end of the state's record, which is otherwise zeros.

So a state has the same structure with monitoring on and off, and restores under either.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lrplan._run import Controller, Sums
from lrplan._updates import figures

# Zeros that show that the run's own bytes have ended, and then the count after the update.
_GAP, _HEAD = 12, 16
# By the plan's fingerprint. Each `run_of` makes a new run, but a warning is to come only once.
_MONITORS: dict[int, Any] = {}


def room(rows: int) -> int:
    """The bytes that the figures take."""
    return _HEAD + 4 * figures.COLUMNS * rows


def leaf_sums(weight: Any, grad: Any, step: Any, training: Any, stacked: bool) -> Any:
    """A row of `Sums` for each of a leaf's layers, if `step` is added as `apply_updates` does."""
    weight, layers = jnp.asarray(weight), len(training)
    wide, form = jnp.promote_types(weight.dtype, jnp.float32), jnp.finfo(weight.dtype)
    before = weight.astype(wide)
    after = before + step.astype(wide)
    if form.bits < 32:  # a cast there and back is one that the compiler may leave out
        after = jax.lax.reduce_precision(after, 8, form.nmant).astype(weight.dtype).astype(wide)
    along = (layers, *[1] * (weight.ndim - 1)) if stacked else ()
    grad = jnp.where(training.reshape(along), jnp.asarray(grad, wide), 0)

    def total(values: Any) -> Any:
        return values.sum(range(stacked, weight.ndim), dtype=wide).reshape(layers)

    columns = [*figures.sums(before, grad, after, total), jnp.full(layers, form.bits < 32, wide)]
    return jnp.stack(columns, 1).astype(jnp.float32)


def measured(record: Any, step: Any, interval: int, training: Any, sums: Callable[[], Any]) -> Any:
    """The end of the record after this update, with new figures if they are due."""
    rows = len(training)

    def renewed(tail: Any) -> Any:
        count = jax.lax.bitcast_convert_type(tail[_GAP:_HEAD], jnp.int32)
        old = jax.lax.bitcast_convert_type(tail[_HEAD:].reshape(rows, -1, 4), jnp.float32)
        new = jax.lax.stop_gradient(sums())
        table = figures.next_table(old, new, training, step + 1 - count, jnp)
        parts = (jax.lax.bitcast_convert_type(part, jnp.uint8) for part in (step + 1, table))
        return jnp.concatenate([tail[:_GAP], *(part.reshape(-1) for part in parts)])

    tail = record[-room(rows) :].astype(jnp.uint8)
    is_due = (step % interval == 0) & ~tail[:_GAP].any()
    if isinstance(is_due, jax.core.Tracer):
        return jax.lax.cond(is_due, renewed, lambda tail: tail, tail)
    return renewed(tail) if is_due else tail


def with_tail(record: Any, tail: Any) -> Any:
    return record.at[-len(tail) :].set(tail.astype(record.dtype))


def kept(new: Any, old: Any, rows: int) -> Any:
    """The bytes of a new record, with the figures of the old one."""
    tail = np.asarray(old)[-room(rows) :].astype(np.uint8)
    return new if tail[:_GAP].any() else np.concatenate([new[: -len(tail)], tail])


def begin(plan: int) -> None:
    _MONITORS.pop(plan, None)


def read(controller: Controller, plan: int, names: Sequence[str], record: Any) -> None:
    """Give the controller the last measurement, if there is one."""
    tail = np.asarray(record)[-room(len(names)) :].astype(np.uint8)
    count = int(tail[_GAP:_HEAD].view(np.int32)[0])
    if count and not tail[:_GAP].any():
        table = tail[_HEAD:].view(np.float32).reshape(len(names), -1).tolist()
        controller.monitor = _MONITORS.setdefault(plan, controller.monitor)
        for step, rows in figures.measurements(count - 1, names, table):
            controller.record(step, {name: Sums(*row) for name, row in rows.items()})
        controller.monitor = copy.copy(controller.monitor)
