"""Finding things in a saved optimizer state, whatever wraps it and however it was restored."""

from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from lrplan._errors import PlanError, some
from lrplan.optax._names import is_box, named_leaves, unboxed
from lrplan.optax._state import replaced

# What MultiSteps and apply_if_finite keep. Starting these fresh changes no update.
_BOOKKEEPING = {"mini_step", "gradient_step", "acc_grads", "skip_state"}
_BOOKKEEPING |= {"notfinite_count", "last_finite", "total_notfinite"}


def _fields(node: Any) -> Mapping[Any, Any]:
    if isinstance(node, Mapping):
        return node
    if isinstance(node, tuple) and hasattr(node, "_asdict"):
        return node._asdict()  # type: ignore[no-any-return]
    if isinstance(node, tuple | list):
        return dict(enumerate(node))
    return {"opt_state": node.opt_state} if not is_box(node) and hasattr(node, "opt_state") else {}


def nodes_with(tree: Any, *keys: str) -> Iterator[Mapping[str, Any]]:
    """The outermost nodes that have all these fields."""
    fields = _fields(tree)
    if all(key in fields for key in keys):
        yield fields
    else:
        for child in fields.values():
            yield from nodes_with(child, *keys)


def only_node_with(tree: Any, *keys: str) -> Mapping[str, Any] | None:
    found = list(nodes_with(tree, *keys))
    if len(found) > 1:
        raise PlanError(
            f"the saved state holds {len(found)} optimizers", "Pass the part that holds one."
        )
    return found[0] if found else None


def our_node(tree: Any) -> Mapping[str, Any] | None:
    return only_node_with(tree, "record", "marks", "step")


def arrays_by_name(tree: Any, known: Any) -> dict[str, Any]:
    """Restored without a target, Flax's boxes are dicts, and add `.value` to the names."""
    return {
        name if name in known else name.removesuffix(".value"): array
        for name, array, _ in named_leaves(tree)
    }


def as_int(node: Any) -> int:
    return int(np.asarray(unboxed(node)))


def stock_count(tree: Any) -> int | None:
    """The real updates that a stock optimizer has applied, if any part of it counts them."""
    for key in ("count", "gradient_step"):
        for node in nodes_with(tree, key):
            return as_int(node[key])
    return None


def wrappers_carried(fresh: Any, saved: Any, step: int) -> tuple[Any, list[str]]:
    """`fresh` with its wrappers' saved state if they are the same, and else what was lost."""
    new = _around_the_plan(arrays_by_name(fresh, ()))
    old = _around_the_plan(arrays_by_name(getattr(saved, "opt_state", saved), ()))
    same = old.keys() == new.keys() and all(np.shape(old[name]) == new[name].shape for name in new)
    values = old if same else {name: step for name in new if name.split(".")[-1] == "gradient_step"}
    leaves = [
        replaced(a, values[name]) if name in values else a for name, a, _ in named_leaves(fresh)
    ]
    return jax.tree.structure(fresh).unflatten(leaves), [] if same else _losses(new, saved)


def _losses(new: Mapping[str, Any], saved: Any) -> list[str]:
    losses = []
    if pending := sum(as_int(each["mini_step"]) for each in nodes_with(saved, "mini_step")):
        losses.append(f"{pending} accumulated micro-batches are dropped")
    if fresh := [name for name in new if _BOOKKEEPING.isdisjoint(name.split("."))]:
        losses.append(f"the wrappers around the plan changed, and start fresh: {some(fresh)}")
    return losses


def _around_the_plan(arrays: dict[str, Any]) -> dict[str, Any]:
    ours = tuple(name.removesuffix("marks") for name in arrays if name.split(".")[-1] == "marks")
    return {name: array for name, array in arrays.items() if not name.startswith(ours[:1])}
