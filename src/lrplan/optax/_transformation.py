"""`lrplan.optax.optimizer`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import optax

from lrplan._errors import PlanError, within
from lrplan._parameters.patterns import parse_pattern
from lrplan._plan.plan import PlanSource
from lrplan._run import Request, TotalLike, Units, interval_of
from lrplan._updates import rules
from lrplan.optax._bound import Bound
from lrplan.optax._names import leaves_of, named_leaves
from lrplan.optax._state import PlanState


def optimizer(
    plan: PlanSource,
    total: TotalLike = None,
    *,
    updates_per_epoch: float | None = None,
    samples_per_update: float | None = None,
    tokens_per_update: float | None = None,
    stacked: str | Sequence[str] = (),
    monitor: int | None = None,
) -> Any:
    """The plan as an Optax transformation. Its `update` also takes `lr_scale=`.

    Args:
        plan: A `Plan`, a mapping or a file's path.
        total: The whole run: a number of updates, or a length like "3 epochs".
        updates_per_epoch: For lengths in epochs.
        samples_per_update: For lengths in samples, over all ranks and accumulation.
        tokens_per_update: For lengths in tokens, likewise.
        stacked: Patterns for the leaves whose first axis counts layers, as `scan` makes them.
            With `stacked="blocks"`, layer 3 of `blocks.kernel` is named `blocks.3.kernel`.
        monitor: Measure every so many updates, from update 0, for `run_of(state).stats()`.

    Raises:
        PlanError: If the plan has a mistake. One that depends on the parameters shows at `init`.

    Examples:
        >>> import jax.numpy as jnp
        >>> rules = [{"match": "b", "frozen": True}]
        >>> tx = optimizer({"optimizer": "sgd", "lr": 0.5, "rules": rules})
        >>> ones = {"a": jnp.ones(()), "b": jnp.ones(())}
        >>> updates, state = tx.update(ones, tx.init(ones))
        >>> float(updates["a"]), bool(updates["b"] == 0)
        (-0.5, True)
    """
    units = Units.of(updates_per_epoch, samples_per_update, tokens_per_update)
    request = Request.of(plan, total, units)
    if request.plan.freeze_stats:
        with request.plan._located():
            fix = "Remove it, and run frozen layers with use_running_average=True."
            raise PlanError(
                "cannot be honoured, as Optax sees no statistics", fix, ("freeze_stats",)
            )
    with within("stacked"):
        patterns = tuple(map(parse_pattern, [stacked] if isinstance(stacked, str) else stacked))
    planned = Planned(request, patterns, interval_of(monitor))
    return optax.GradientTransformationExtraArgs(planned.init, planned.update)


class Planned:
    """A plan, and each tree of parameters that it has met."""

    def __init__(self, request: Request, stacked: Sequence[str], interval: int) -> None:
        self._request, self._stacked, self._interval = request, stacked, interval
        self._known: dict[Any, Bound] = {}

    def _bound(self, tree: Any) -> Bound:
        # By names, not by structure: NNX passes boxed parameters to `init`, and bare ones later.
        key = tuple((name, np.shape(array)) for name, array, _ in named_leaves(tree))
        if key not in self._known:
            self._known[key] = Bound(self._request, tree, self._stacked, self._interval)
        return self._known[key]

    def init(self, params: Any) -> PlanState:
        if type(params).__name__ == "_ParamsPlaceholder":
            # optax.tree_map_params asks which parts of the state are shaped like the parameters.
            met = [bound.holders for bound in self._known.values()]
            keys = met[-1] if met else rules.moment_names(self._request.plan.optimizer)
            return PlanState(0, 0, 0, 0, 0, 0, 0, dict.fromkeys(keys, params))
        return self._bound(params).init(params)

    def update(
        self,
        updates: Any,
        state: PlanState,
        params: Any = None,
        *,
        lr_scale: Any = None,
        **others: Any,
    ) -> tuple[Any, PlanState]:
        return self._bound(updates).update(updates, state, params, lr_scale)

    def fitting(self, state: PlanState) -> list[Bound]:
        """The plan on each tree that this state may be of."""
        shown = {key: list(leaves_of(tree)) for key, tree in state.moments.items()}
        return [each for each in self._known.values() if each.fits(state) and each.holders == shown]
