"""Recording many numbers at each of many steps. Columns that stay equal share one array."""

import array
from collections.abc import Callable, Iterable
from typing import SupportsFloat

import numpy as np
from numpy.typing import NDArray

Trace = NDArray[np.float64]  # a value for each step, or one for all of them

_BLOCK = 2**20  # numbers


def record(row_at: Callable[[int], Iterable[float]], steps: int) -> list[Trace]:
    """The columns of the rows, which are asked for in turn."""
    block, kinds = array.array("d"), list[int]()
    pasts: list[list[bytes]] = [[]] if steps else []  # of each kind of column
    for step in range(steps):
        block.extend(row_at(step))
        kinds = kinds or [0] * len(block)
        if len(block) >= _BLOCK or step == steps - 1:
            columns = np.array(block).reshape(-1, len(kinds)).T.copy()
            found: dict[tuple[int, bytes], int] = {}
            pairs = zip(kinds, columns, strict=True)
            kinds = [found.setdefault((kind, col.tobytes()), len(found)) for kind, col in pairs]
            pasts = [[*pasts[kind], values] for kind, values in found]
            del block[:]
    traces = [np.frombuffer(b"".join(pasts.pop(0))) for _ in range(len(pasts))]
    traces = [trace[:1].copy() if (trace == trace[0]).all() else trace for trace in traces]
    return [traces[kind] for kind in kinds]


def as_written(value: SupportsFloat) -> float:
    """A number that may have been through float32, as it was before."""
    short = np.float32(number := float(value))
    return float(str(short)) if float(short) == number else number
