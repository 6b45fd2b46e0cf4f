"""Muon's orthogonalisation, with the coefficients and the scales of `torch.optim.Muon`."""

import math
from collections.abc import Mapping
from typing import Any

from lrplan._schedules.maths import Number
from lrplan._updates.axes import Axes

COEFFICIENTS = 3.4445, -4.7750, 2.0315


def scale_factor(scale: str, outputs: int, inputs: int) -> float:
    """What multiplies an orthogonalised matrix."""
    if scale == "original":
        return math.sqrt(max(1, outputs / max(inputs, 1)))
    return 0.2 * math.sqrt(max(outputs, inputs))


def orthogonalised(direction: Number, axes: Axes, options: Mapping[str, Any], xp: Any) -> Number:
    """Each matrix after the Newton-Schulz iteration, scaled, in the layout that it came in."""
    shape = tuple(direction.shape)

    def size(some: tuple[int, ...]) -> int:
        return math.prod(shape[axis] for axis in some)

    # Either way round gives the same. With the shorter side as rows, the Gram matrix is smaller.
    rows, columns = sorted(axes, key=size)
    counted = tuple(axis for axis in range(len(shape)) if axis not in rows + columns)
    order = counted + rows + columns
    x = xp.transpose(direction, order).reshape((size(counted), size(rows), size(columns)))
    x = x / xp.maximum(xp.sqrt((x * x).sum((1, 2))), options["eps"])[:, None, None]
    a, b, c = COEFFICIENTS
    for _ in range(options["ns_steps"]):
        gram = x @ xp.transpose(x, (0, 2, 1))
        x = a * x + (b * gram + c * (gram @ gram)) @ x
    x = x * scale_factor(options["scale"], size(axes.outputs), size(axes.inputs))
    back = tuple(map(order.index, range(len(shape))))
    return xp.transpose(x.reshape(tuple(shape[axis] for axis in order)), back)
