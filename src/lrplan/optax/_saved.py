"""Finding things in a saved optimizer state, whatever wraps it and however it was restored."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from lrplan._checkpoints.state import damaged
from lrplan._errors import PlanError, quote, some
from lrplan._run import Timeline
from lrplan._updates.rules import moments_of
from lrplan.optax._names import is_box, leaves_of, named_leaves, unboxed
from lrplan.optax._state import (
    Fingerprints,
    PlanState,
    refuse_copies,
    replaced,
    row_names,
    timeline_of,
)

# What MultiSteps and apply_if_finite keep. Starting these fresh changes no update.
_BOOKKEEPING = {"mini_step", "gradient_step", "acc_grads", "skip_state"}
_BOOKKEEPING |= {"notfinite_count", "last_finite", "total_notfinite"}
_PART = re.compile(r"inner_states\.(.+?)\.inner_state(?:\.|$)")  # of a partition

Fields = Mapping[Any, Any]


def _fields(node: Any) -> Fields:
    if isinstance(node, Mapping):
        return node
    if isinstance(node, tuple) and hasattr(node, "_asdict"):
        return node._asdict()  # type: ignore[no-any-return]
    if isinstance(node, tuple | list):
        return dict(enumerate(node))
    return {"opt_state": node.opt_state} if not is_box(node) and hasattr(node, "opt_state") else {}


def _nodes(
    tree: Any, wanted: Callable[[str, Fields], bool], path: str = ""
) -> Iterator[tuple[str, Fields]]:
    """The outermost that are wanted, each after its path, which ends in a dot."""
    fields = _fields(tree)
    if wanted(path, fields):
        yield path, fields
    else:
        for key, child in fields.items():
            yield from _nodes(child, wanted, f"{path}{key}.")


def _nodes_with(tree: Any, key: str) -> list[Fields]:
    return [node for _, node in _nodes(tree, lambda path, fields: key in fields)]


def only_node_with(tree: Any, key: str) -> Fields | None:
    if len(found := _nodes_with(tree, key)) > 1:
        raise PlanError(
            f"the saved state holds {len(found)} optimizers", "Pass the part that holds one."
        )
    return found[0] if found else None


def our_nodes(tree: Any) -> list[tuple[str, Fields]]:
    """Most of the fields are enough to know one by, so that a damaged one is found."""
    return list(_nodes(tree, lambda _, fields: sum(k in fields for k in PlanState._fields) > 4))


def labels_on(path: str) -> tuple[str, ...]:
    """The labels of the partitions that a path leads through."""
    return tuple(_PART.findall(path))


def part_under(tree: Any, labels: tuple[str, ...]) -> Fields | None:
    found = _nodes(tree, lambda path, _: labels_on(path) == labels)
    return next((node for _, node in found), None) if labels else None


class SavedPlan(NamedTuple):
    timeline: Timeline
    counts: dict[str, int]
    ratios: dict[str, float]
    marks: Fingerprints
    moments: Fields


def read_plan(node: Fields) -> SavedPlan:
    if missing := [key for key in PlanState._fields[:-1] if node.get(key) is None]:
        raise damaged(f"its {missing[0]} is missing")
    refuse_copies(node["step"])
    past = timeline_of(node["record"], _whole(node, "step"))
    rows, moments = row_names(past), node.get("moments")
    counts = _whole(node, "count", (len(rows),))
    marks = Fingerprints(*_whole(node, "marks", (len(Fingerprints._fields),)))
    if _fields(moments).keys() != set(moments_of(past.era.optimizers.values())):
        raise damaged("its moments do not go with its record")
    if marks.updated_by != marks.plan and not past.era.step <= marks.since <= past.step:
        raise damaged("its marks do not go with its record")
    ratios = _numbers(node, "ratio", (len(rows),)).tolist()
    count_of, ratio_of = (dict(zip(rows, column, strict=True)) for column in (counts, ratios))
    return SavedPlan(past, count_of, ratio_of, marks, _fields(moments))


def _numbers(node: Fields, key: str, shape: tuple[int, ...]) -> Any:
    array = unboxed(node[key])
    with contextlib.suppress(TypeError, ValueError):
        if np.shape(array) == shape:
            return np.asarray(array, float)
    raise damaged(f"its {key} is {quote(array)}")


def _whole(node: Fields, key: str, shape: tuple[int, ...] = ()) -> Any:
    array = _numbers(node, key, shape)
    if not ((array >= 0) & (array < 2**31) & (array == array.round())).all():
        raise damaged(f"its {key} is {quote(array.tolist())}")
    return array.astype(int).tolist()


def stock_count(tree: Any) -> int | None:
    """The real updates that a stock optimizer has applied, if any part of it counts them."""
    for key in ("count", "gradient_step"):
        for node in _nodes_with(tree, key):
            return int(_whole(node, key))
    return None


def wrappers_carried(fresh: Any, saved: Any, step: int) -> tuple[Any, list[str]]:
    """`fresh` with its wrappers' saved state where they are the same, and else what was lost.

    Each part of a partition is judged on its own, and so is what lies around them.
    """
    arrays = leaves_of(fresh)
    new, old = _around_the_plans(fresh), _around_the_plans(_fields(saved).get("opt_state", saved))
    pending, lost = 0, []
    for labels in {**new, **old}:
        now, then = new[labels], old[labels]
        if _shapes(now) == _shapes(then):
            values = {now[key][0]: array for key, (_, array) in then.items()}
        else:
            values = {name: step for key, (name, _) in now.items() if key.endswith("gradient_step")}
            pending += sum(int(a) for key, (_, a) in then.items() if key.endswith("mini_step"))
            lost += [name for name, _ in now.values() if _BOOKKEEPING.isdisjoint(name.split("."))]
        arrays |= {name: replaced(arrays[name], value, value) for name, value in values.items()}
    losses = [f"{pending} accumulated micro-batches are dropped"] if pending else []
    if lost:
        losses.append(f"the wrappers around the plan changed, and start fresh: {some(lost)}")
    return jax.tree.structure(fresh).unflatten(arrays.values()), losses


def _shapes(part: dict[str, tuple[str, Any]]) -> dict[str, Any]:
    return {key: np.shape(array) for key, (_, array) in part.items()}


def _around_the_plans(tree: Any) -> dict[tuple[str, ...], dict[str, tuple[str, Any]]]:
    """For each part, the arrays with their full names, under their names within the part."""
    ours = tuple(path for path, _ in our_nodes(tree))
    parts: dict[tuple[str, ...], dict[str, tuple[str, Any]]] = defaultdict(dict)
    for name, array, _ in named_leaves(tree):
        if not name.startswith(ours):
            parts[labels_on(name)][_PART.split(name)[-1].removesuffix(".value")] = name, array
    return parts
