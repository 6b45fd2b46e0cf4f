"""What monitoring measures in one update, and the table in which a compiled step keeps that.

The table has a row for each parameter. Its columns are those of `Sums`, and then `_IDLE`.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from lrplan._schedules.maths import Number

COLUMNS = 7
_WEIGHT, _UPDATE, _REACHED = 0, 2, 3
_IDLE = 6  # over how many updates all the measured ones gave it no gradient
UNMEASURED = [-1.0] + [0.0] * (_IDLE - 1)


def sums(
    before: Number, grad: Number, after: Number, total: Callable[[Number], Number]
) -> list[Number]:
    """The numbers in `Sums`, of one tensor. `total` adds up real numbers, or counts truths."""
    update, reached = after - before, grad != 0
    parts = (before * before, grad * grad, update * update, reached, reached & (after == before))
    return list(map(total, parts))


def next_table(old: Number, new: Number, training: Number, updates: Number, xp: Any) -> Number:
    """The table with the `new` rows of `Sums`, which were measured so many updates later."""
    trained = (old[:, _UPDATE] == 0) & (old[:, _WEIGHT] != new[:, _WEIGHT])  # in between
    idle = xp.where((old[:, _IDLE] > 0) & ~trained, old[:, _IDLE] + updates, 1.0)
    idle = xp.where(training & (new[:, _REACHED] == 0), idle, 0.0)
    return xp.concatenate([new, idle[:, None]], 1)


def measurements(
    step: int, names: Sequence[str], table: list[list[float]]
) -> Iterator[tuple[int, dict[str, list[Any]]]]:
    """What to record, so that a run knows as much as if it had been told of each measurement."""
    rows = {name: row for name, row in zip(names, table, strict=True) if row[_WEIGHT] != -1}
    yield step, {}  # what it concluded from earlier ones is in the table too
    for idle in sorted({row[_IDLE] for row in rows.values() if row[_IDLE] > 1}, reverse=True):
        yield (
            step + 1 - int(idle),
            {n: row[:_IDLE] for n, row in rows.items() if row[_IDLE] >= idle},
        )
    yield step, {name: row[:_IDLE] for name, row in rows.items()}
