"""A model's width: the size of what flows from one of its blocks to the next."""

import math
from collections import Counter
from collections.abc import Iterable

from lrplan._errors import PlanError
from lrplan._parameters.depth import Patterns, lay_out
from lrplan._parameters.param import Model
from lrplan._parameters.tree import matrices


def width_of(model: Model, layers: Patterns, before: Patterns, after: Patterns) -> int:
    """The one that all blocks have. The patterns are those of layer decay."""
    try:
        towers = [t for layout in lay_out(model, layers, before, after) for t in layout.towers]
    except PlanError:
        raise _unclear("its blocks cannot be told") from None
    blocks = [block for tower in towers for stack in tower.stacks for block in stack.blocks]
    if not blocks:
        counts = _counts(model, [param.name for param in model.params])
        count = sum(param.kind == "matrix" for param in model.params)
        widths = {size for size in counts if counts[size] == count}
    else:
        inside = {name for block in blocks for name in block}
        around = {size for p in model.params if p.name not in inside for size in p.shape}
        widths = {size for block in blocks for size in _likeliest(model, block, around)}
    if len(widths) != 1:
        listed = " or ".join(map(str, sorted(widths)[:4]))
        raise _unclear(f"it could be {listed}" if widths else "no size runs through it")
    return widths.pop()


def _counts(model: Model, names: Iterable[str]) -> Counter[int]:
    """How many of the matrices have each size."""
    return Counter(size for p in matrices(model, names) for size in set(p.shape) - {1})


def _likeliest(model: Model, block: list[str], around: set[int]) -> set[int]:
    """An inner size may be the most common, as in Mamba, but does not show outside the blocks."""
    counts = _counts(model, block)
    normed = {
        size for name in block if (p := model.by_name[name]).kind == "norm" for size in p.shape
    }
    # Sizes up to 7 may be a kernel's. Two that are both normalised are both widths.
    ranks = {s: (s > 7, s in around, math.inf if s in normed else n) for s, n in counts.items()}
    return {size for size, rank in ranks.items() if rank == max(ranks.values())}


def _unclear(reason: str) -> PlanError:
    fix = "Add `model_width`: the number for this model that `width` is for the one that was tuned."
    return PlanError(f"the model's own width is unclear, as {reason}", fix)
