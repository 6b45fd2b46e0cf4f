"""Which axes of a weight are its inputs and which its outputs, as Muon needs to know."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple


class Axes(NamedTuple):
    """A kernel's spatial axes are among its inputs. Any axis in neither counts matrices."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    @classmethod
    def of(cls, input_axes: Sequence[int], dimensions: int) -> Axes:
        """The outputs follow the first input. If nothing does, they lie just before it.

        >>> Axes.of([0], 3).outputs, Axes.of([1], 3).outputs, Axes.of([-1], 3).outputs
        ((1, 2), (2,), (1,))
        """
        inputs = tuple(sorted({axis % dimensions for axis in input_axes}))
        after = tuple(axis for axis in range(inputs[0], dimensions) if axis not in inputs)
        return cls(inputs, after or (inputs[0] - 1,))

    @classmethod
    def giving(cls, outputs: Sequence[int], dimensions: int) -> Axes:
        """One matrix of (these, the rest), as a convolution is."""
        own = tuple(axis % dimensions for axis in outputs)
        return cls(tuple(axis for axis in range(dimensions) if axis not in own), own)

    def shifted(self, by: int) -> Axes:
        """With that many more axes in front, which count matrices."""
        return Axes(*(tuple(axis + by for axis in axes) for axes in self))
