"""What a framework knows of a model beyond names and shapes, as plain data.

A structure lists each distinct module once, after its children, so the model itself comes last
and a thousand like experts take one row. A row is `(type, children, graph)`:

- `type` is the name of the module's class, or "Sequential" for any that runs its children in turn;
- `children` has `(segment, row)` for each child, with the segment that it adds to names;
- `graph` is empty unless the framework knows the flow of data. Then it has a step for each
  operation, in an order in which they can run: `(segment or "", the steps that feed it)`.

JSON turns the tuples into lists, which serve as well.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

Graph = Sequence[tuple[str, Sequence[int]]]
Row = tuple[str, Sequence[tuple[str, int]], Graph]
Structure = Sequence[Row]
SEQUENTIAL = "Sequential"


def structure_of(
    model: Any,
    children_of: Callable[[Any], Iterable[tuple[str, Any]]],
    graph_of: Callable[[Any], Graph] = lambda module: (),
) -> Structure:
    """The structure of a tree of modules. Children's segments may hold dots."""
    rows: dict[Row, int] = {}

    def add(module: Any) -> int:
        children = tuple([(segment, add(child)) for segment, child in children_of(module)])
        in_turn = children and any(base.__name__ == SEQUENTIAL for base in type(module).__mro__)
        row = (SEQUENTIAL if in_turn else type(module).__name__, children, graph_of(module))
        return rows.setdefault(row, len(rows))

    add(model)
    return tuple(rows)
