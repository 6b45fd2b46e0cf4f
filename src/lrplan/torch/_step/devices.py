"""Following the weights to the devices and meshes where they lie when an update comes."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lrplan._errors import PlanError, quote
from lrplan._run import Era
from lrplan.torch._options import SHAPED_LIKE_THE_WEIGHT, ParamGroup, is_third_party
from lrplan.torch._params.groups import ParamGroups
from lrplan.torch._params.names import Modules
from lrplan.torch._ranks import is_sharded, mesh_of


class Placement:
    """A model may move after it was bound, so what depends on its device is decided here."""

    def __init__(self, groups: ParamGroups, stock: type) -> None:
        self.is_fused = False
        self._groups = groups
        self._is_known = not is_third_party(stock)  # others may keep state elsewhere on purpose
        self._may_split = self._is_known and stock is not torch.optim.LBFGS
        self._is_mixed = False
        self._seen: object = None

    def arrange(self) -> None:
        """Take note of new groups. Those that lrplan built are fused wherever they can be."""
        self._seen, groups = None, self._groups.every()
        for group in () if self._groups.attached else groups:
            if "fused" in group:
                group["fused"] = all(map(_can_fuse, group["params"])) or None
        self.is_fused = any(group.get("fused") for group in groups)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def follow(self) -> None:
        """Before an update."""
        if not self._is_known:
            return
        groups, state = self._groups.every(), self._groups.optimizer.state
        now = [(weight.device, type(weight)) for group in groups for weight in group["params"]]
        if now != self._seen:
            self.arrange()
            for group in groups:
                for weight in group["params"]:
                    _bring_along(state.get(weight, {}), weight, group)
            self._is_mixed = self._may_split and any(len(_by_mesh(g)) > 1 for g in groups)
            self._seen = now

    def apart(self, step: Callable[[], Any]) -> Callable[[], Any]:
        """The stock step, shown a group for each mesh: its kernels take no mixture."""
        return functools.partial(self._step_apart, step) if self._is_mixed else step

    def _step_apart(self, step: Callable[[], Any]) -> Any:
        shown = self._groups.optimizer.param_groups
        try:
            self._groups.show([{**g, "params": some} for g in shown for some in _by_mesh(g)])
            return step()
        finally:
            self._groups.show_all()


def _can_fuse(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.device.type in ("cpu", "cuda")


def _by_mesh(group: ParamGroup) -> list[list[Tensor]]:
    found: dict[Any, list[Tensor]] = {}
    for weight in group["params"]:
        found.setdefault(mesh_of(weight), []).append(weight)
    return list(found.values())


def _bring_along(state: dict[str, Any], weight: Tensor, group: ParamGroup) -> None:
    """Fused kernels read the counts on the device. The other steps read them on the host."""
    for_counts = weight.device if group.get("fused") or group.get("capturable") else "cpu"
    for key, value in state.items():
        if isinstance(value, Tensor) and not is_sharded(value):
            if value.ndim or key in SHAPED_LIKE_THE_WEIGHT:
                state[key] = value.to(weight.device)
            elif key == "step":
                state[key] = value.to(for_counts)


def follow_replacements(groups: ParamGroups, modules: Modules, era: Era, stock: type) -> bool:
    """Take the new tensors that a move to or from `meta` or XLA has made. Says if it found any."""
    if is_third_party(stock):  # it may hold the old ones elsewhere
        return False
    held = {name: tensor for name, tensor, *_ in modules.walk()}
    moved = {n: held[n] for n, old in groups.named_tensors() if _has_moved(old, held.get(n, old))}
    for name, new in moved.items():
        if untied := [a for a in era.model.by_name[name].aliases if held.get(a, new) is not new]:
            raise PlanError(
                f"{quote(name)} and {quote(untied[0])} were one parameter when the plan was bound, "
                "but torch untied them as it moved the model",
                "Tie them again after the move.",
            )
    state = groups.optimizer.state
    for names, group in zip(groups.names, groups.optimizer.param_groups, strict=True):
        for at, name in enumerate(names if moved else ()):
            old = group["params"][at]
            group["params"][at] = new = moved.get(name, old)
            if new is not old and (moments := state.pop(old, None)) and not old.is_meta:
                state[new] = moments
    return bool(moved)


def _has_moved(old: Tensor, new: Tensor) -> bool:
    """Where torch could have moved it in place, another tensor is the user's doing."""
    return (
        new is not old
        and new.device.type != old.device.type
        and (new.shape, is_sharded(new)) == (old.shape, is_sharded(old))
        and not torch._has_compatible_shallow_copy_type(old, new)  # noqa: SLF001
    )
