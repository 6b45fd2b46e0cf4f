"""Monitoring. A compiled step can hand on its figures only in variables."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from keras import ops

from lrplan._run import Controller, Sums
from lrplan._updates import figures
from lrplan.keras._arrays import arrays, widened
from lrplan.keras._tracing import is_compiled


def sums_of(variable: Any, grad: Any, after: Any, trains: Any) -> list[Any]:
    """A row of `Sums`, if the update makes the variable `after`; or None, if it leaves it out."""
    before, is_half = widened(variable.value), variable.dtype in ("float16", "bfloat16")
    if after is None:
        grad, after = ops.zeros_like(before), before
    else:
        if variable.constraint is not None:
            after = ops.cast(variable.constraint(after), variable.dtype)
        xp = arrays()
        grad = xp.where(trains, widened(grad), 0.0)
        after = xp.where(trains, widened(xp.rounded(after)), before)
    found = figures.sums(before, grad, after, lambda values: values.sum(dtype=before.dtype))
    return [*found, float(is_half)]


class Meter:
    def __init__(self, optimizer: Any, interval: int, rows: int) -> None:
        self._interval, self._rows = interval, rows
        self._count = optimizer.add_variable((), dtype="int32", name="measured")  # after it
        self._table = optimizer.add_variable(
            (rows, figures.COLUMNS), dtype="float32", name="figures"
        )
        self._recorded = 0

    def measure(
        self, step: Any, applies: Any, training: Any, sums: Callable[[], Mapping[int, list[Any]]]
    ) -> Any:
        """Take the `sums` of each row, if they are due. Gives a truth that is known only then."""

        def renewed() -> tuple[Any, Any]:
            found = sums()
            rows = (found.get(row, figures.UNMEASURED) for row in range(self._rows))
            new = ops.stack([ops.stack([ops.cast(x, "float32") for x in row]) for row in rows])
            updates = step + 1 - self._count.value
            return step + 1, figures.next_table(self._table.value, new, training, updates, arrays())

        def unchanged() -> tuple[Any, Any]:
            return self._count.value, self._table.value

        is_due = (step % self._interval == 0) & applies
        if is_compiled():
            count, table = ops.cond(is_due, renewed, unchanged)
        elif is_due:
            count, table = renewed()
        else:
            return True
        self._count.assign(count)
        self._table.assign(table)
        return count >= 0

    def read(self, controller: Controller, names: Sequence[str]) -> None:
        """Give the controller the last measurement, if it is new."""
        count = int(self._count.numpy())
        if count and count != self._recorded:
            self._recorded = count
            for step, rows in figures.measurements(count - 1, names, self._table.numpy().tolist()):
                controller.record(step, {name: Sums(*row) for name, row in rows.items()})

    def clear(self) -> None:
        """The run is now another, which was loaded."""
        self._recorded = 0
        self._count.assign(0)
        self._table.assign(ops.zeros(self._table.shape, "float32"))
