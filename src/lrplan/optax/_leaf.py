"""One leaf's part in an update."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from lrplan._plan.optimizers import Muon
from lrplan._run import Era, Group
from lrplan._updates import rules
from lrplan._updates.axes import Axes
from lrplan._updates.kernels import Kernels, axes_for
from lrplan.optax._arrays import Arrays
from lrplan.optax._names import Leaf


class Algorithm(NamedTuple):
    """One of the plan's optimizers, at one update."""

    options: Mapping[str, Any]
    debias: slice  # its columns of the table, which follow the rate, the decay and `training`


class LeafArrays(NamedTuple):
    weight: Any  # None if the caller gave none
    grad: Any
    moments: rules.Moments
    scale: Any  # its `lr_scale`, or None


class PlannedLeaf:
    """If it is stacked, each of its layers has a group, and so an optimizer, of its own."""

    def __init__(self, leaf: Leaf, era: Era, kernels: Kernels) -> None:
        self.name, self.rows, self.stacked = leaf.name, leaf.rows, leaf.stacked
        self._params = era.model.params[leaf.rows.start : leaf.rows.stop]
        self._groups = [era.group_of(param.name) for param in self._params]
        self._told, self._kernels = leaf.axes, kernels
        self.moments = rules.moments_of(group.optimizer for group in self._groups)
        for group in self._by_optimizer([era]):
            self._axes(group)  # a refusal comes before the first update

    def _by_optimizer(self, eras: Collection[Era]) -> list[Group]:
        """A group for each optimizer that ever moves a part of it."""
        training = (
            group
            for group, param in zip(self._groups, self._params, strict=True)
            if any(era.group_of(param.name).ever_trains for era in eras)
        )
        return list({group.optimizer_number: group for group in training}.values())

    def _axes(self, group: Group) -> Axes | None:
        if not isinstance(group.optimizer, Muon):
            return None
        param, told = self._params[0], self._told
        if told is None and len(param.shape) > 2:
            told = self._kernels.axes(param.name)
        elif told is None:
            as_torch = param.name.rpartition(".")[2].startswith("weight") and param.kind == "matrix"
            told = Axes.of([1 if as_torch else 0], 2)
        return axes_for(group.optimizer, param, told).shifted(self.stacked)

    def update(
        self,
        eras: Collection[Era],
        algorithms: Mapping[int, Algorithm],
        table: Any,
        arrays: LeafArrays,
    ) -> tuple[Any, rules.Moments, Any]:
        """What to add to the weight, the new moments, and the trust ratios if it has any."""
        groups, grad, moments = self._groups, jnp.asarray(arrays.grad), arrays.moments
        dtype = grad.dtype if arrays.weight is None else jnp.result_type(arrays.weight)
        # Adding -0.0 changes no bit of a weight, not even of one that is -0.0.
        if not self._by_optimizer(eras):
            return jnp.full_like(grad, -0.0, dtype), moments, None
        along = (len(groups), *[1] * (grad.ndim - 1)) if self.stacked else ()
        wide = jnp.promote_types(dtype, jnp.float32)
        rate, decay, training, *debias = (
            column.reshape(along)
            for column in jax.lax.split(table.astype(wide), [1] * table.shape[1], 1)
        )
        if (scale := arrays.scale) is not None:
            per_layer = self.stacked and jnp.shape(scale) == along[:1]
            rate *= jnp.reshape(scale, along) if per_layer else scale
        decay = decay if any(each.has_decay for each in groups) else None
        trusts = [
            (_mask([each.trust == trust for each in groups], along), trust)
            for trust in dict.fromkeys(each.trust for each in groups)
            if trust
        ]
        weight, grad, widened = jax.tree.map(
            lambda a: jnp.asarray(a, wide), (arrays.weight, grad, moments)
        )
        step: Any = -0.0
        new, ratio = dict(moments), None
        for group in self._by_optimizer(eras):
            options, columns = algorithms[group.optimizer_number]
            args = rules.UpdateArgs(rate, decay, debias[columns], trusts, self._axes(group))
            own = {key: widened[key] for key in rules.moment_names(group.optimizer)}
            change, own, trusted = rules.update(
                group.optimizer, options, args, weight, grad, own, Arrays(self.stacked)
            )
            mask = _mask([g.optimizer_number == group.optimizer_number for g in groups], along)
            step = _within(mask, change, step)
            new |= {key: _within(mask, own[key].astype(new[key].dtype), new[key]) for key in own}
            if trusted is not None:
                ratio = _within(mask, trusted, 1.0 if ratio is None else ratio)
        if not all(era.group_of(p.name).always_trains for era in eras for p in self._params):
            step = jnp.where(training > 0, step, -0.0)
            new = {key: jnp.where(training > 0, array, moments[key]) for key, array in new.items()}
        return step.astype(dtype), new, ratio


def _mask(layers: Sequence[bool], along: tuple[int, ...]) -> Any:
    return None if all(layers) else np.reshape(layers, along)


def _within(mask: Any, inside: Any, outside: Any) -> Any:
    return inside if mask is None else jnp.where(mask, inside, outside)
