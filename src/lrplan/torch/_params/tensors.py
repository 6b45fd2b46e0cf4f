"""Noticing that the tensors in the groups were resized or exchanged, before a kernel meets them."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from lrplan._errors import PlanError, quote
from lrplan.torch._options import SHAPED_LIKE_THE_WEIGHT
from lrplan.torch._params.groups import ParamGroups
from lrplan.torch._params.names import Modules, check_not_flattened


class TensorWatch:
    """It keeps ids, not tensors: one that sharding replaces must be freed."""

    def __init__(self, groups: ParamGroups, keys_are_known: bool) -> None:
        self._groups, self._keys_are_known = groups, keys_are_known
        self._known: dict[str, tuple[int, Sequence[int]]] = {}
        self._last: tuple[list[Any], ...] = ()

    def arrange(self) -> None:
        """Take note of new groups, and of the tensors that have joined."""
        self._last = ()
        for name, tensor in self._groups.named_tensors():
            self._known.setdefault(name, (id(tensor), tensor.shape))

    def checked(self, modules: Modules) -> list[Tensor]:
        """All the tensors. Raises if one may not be updated as it is."""
        lists = [group["params"] for group in self._groups.optimizer.param_groups]
        weights = [weight for some in lists for weight in some]
        now = (list(map(len, lists)), list(map(id, weights)), [w.shape for w in weights])
        if now != self._last:
            self._look_closer(modules)
            self._last = now
        return weights

    def check_none_is_flattened(self) -> None:
        for name, tensor in self._groups.named_tensors():
            check_not_flattened(name, tensor)
            if hasattr(tensor, "ds_id"):
                raise PlanError(
                    f"DeepSpeed has sharded {quote(name)}, so only its engine can train it",
                    "Pass this optimizer to deepspeed.initialize, and step the engine.",
                )

    def _look_closer(self, modules: Modules) -> None:
        tensors = dict(self._groups.named_tensors())
        if replaced := [name for name in tensors if id(tensors[name]) != self._known[name][0]]:
            names_of = {id(entry.tensor): entry.names for entry in modules.entries().values()}
            for name in replaced:
                if name not in (names := names_of.get(id(tensors[name]), [name])):
                    raise PlanError(
                        f"the optimizer's groups were refilled: {quote(names[0])} has taken the "
                        f"place of {quote(name)}, and would get its rate",
                        "Add parameters with add_param_group, with their names, or bind a new "
                        "optimizer.",
                    )
        for name, tensor in tensors.items():
            if tensor.shape != (before := self._known[name][1]):
                self._check_resized(name, tensor, before)
        self._known = {name: (id(tensor), tensor.shape) for name, tensor in tensors.items()}

    def _check_resized(self, name: str, tensor: Tensor, before: Sequence[int]) -> None:
        check_not_flattened(name, tensor)
        change = f"{quote(name)} had the shape {tuple(before)}, and now has {tuple(tensor.shape)}"
        if tensor.ndim != len(before):
            fix = "Flat buffers, as FSDP1 makes them, cannot be used."
            raise PlanError(change, f"Build the optimizer after the model is final. {fix}")
        state = self._groups.optimizer.state.get(tensor, {})
        stale = unfit_moment(state, tensor.shape, before, self._keys_are_known)
        if stale or (tensor.grad is not None and tensor.grad.shape != tensor.shape):
            raise PlanError(
                f"{change}, but its {stale or 'gradient'} was not resized with it",
                "Resize before building the optimizer. Or resize its entries in optimizer.state "
                "too, or delete them to start afresh, and clear its gradient.",
            )


def unfit_moment(
    state: Mapping[str, Any], shape: Sequence[int], before: Sequence[int], keys_are_known: bool
) -> str | None:
    """The key of a moment that does not go with a weight of `shape`, which once had `before`."""
    shapes = {key: v.shape for key, v in state.items() if isinstance(v, Tensor) and v.numel() > 1}
    for key, value in state.items():
        not_begun = key == "momentum_buffer" and value is None
        like_the_weight = keys_are_known and key in SHAPED_LIKE_THE_WEIGHT and not not_begun
        if like_the_weight and getattr(value, "shape", None) != shape:
            return key
        if shape != before and shapes.get(key) == before:
            return key
    # Factored moments have shapes of their own, so only one like the weight shows that they grew.
    return next(iter(shapes), None) if shape != before and shape not in shapes.values() else None
