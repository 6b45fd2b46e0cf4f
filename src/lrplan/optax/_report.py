"""`lrplan.optax.rates`."""

import functools
import types
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from lrplan._errors import PlanError
from lrplan.optax._names import is_box, unboxed
from lrplan.optax._state import only_state
from lrplan.optax._transformation import Planned


def rates(tx: Any, opt_state: Any) -> dict[str, Any]:
    """Each group's rate at the next update, under its label. It works inside `jit`.

    The labels are those of the plan, so an adjustment adds none: a group that is adjusted in part
    shows its highest rate. `lr_scale` and trust ratios are not included.

    Args:
        tx: The transformation, with any wrappers around it.
        opt_state: Its state, a `TrainState` or an `nnx.Optimizer`. If `tx` holds several plans,
            the part of the state that holds one.

    Raises:
        PlanError: If the state holds no plan or several, or is not of `tx`.

    Examples:
        >>> import lrplan.optax
        >>> tx = lrplan.optax.optimizer({"lr": 1, "rules": [{"match": "a", "lr_mult": 0.5}]})
        >>> state = tx.init({"a": jnp.ones(2), "b": jnp.ones(2)})
        >>> {label: float(rate) for label, rate in jax.jit(lambda s: rates(tx, s))(state).items()}
        {'a': 0.5, 'default': 1.0}
    """
    state = jax.tree.map(lambda n: jnp.asarray(unboxed(n)), only_state(opt_state), is_leaf=is_box)
    plans = {bound.mark: bound for plan in _plans_in(tx, set()) for bound in plan.fitting(state)}
    if len(plans) != 1:
        raise PlanError(
            f"tx holds {len(plans) or 'no'} plans that were initialised on such parameters",
            "Pass the very transformation that lrplan.optax.optimizer gave, after its `init`.",
        )
    return plans.popitem()[1].rates(state)


def _plans_in(part: Any, seen: set[int]) -> Iterator[Planned]:
    """Optax's wrappers tell nothing of what they wrap, but their functions refer to it."""
    if id(part) in seen:
        return
    seen.add(id(part))
    children: Any = ()
    if isinstance(part, Planned):
        yield part
    elif isinstance(part, types.FunctionType):
        children = [cell.cell_contents for cell in part.__closure__ or () if cell != _EMPTY]
    elif isinstance(part, types.MethodType):
        children = [part.__self__]
    elif isinstance(part, functools.partial):
        children = [part.func, *part.args, *part.keywords.values()]
    elif isinstance(part, dict | tuple | list):
        children = part.values() if isinstance(part, dict) else part
    elif hasattr(part, "init") and hasattr(part, "update"):  # such as MultiSteps
        children = getattr(part, "__dict__", {}).values()
    for child in children:
        yield from _plans_in(child, seen)


_EMPTY = types.CellType()
