"""Keeping arrays where the user has put them."""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec


def on_automatic_axes(function: Callable[..., Any], like: Any, *arguments: Any) -> Any:
    """Its result, sharded as the arrays in `like` are.

    On a mesh's explicit axes, JAX refuses whatever joins, reshapes or multiplies arrays that are
    sharded in different ways. Within the call the compiler settles that, as on automatic axes.
    """
    meshes = (jax.typeof(array).sharding.mesh for array in jax.tree.leaves((like, arguments)))
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return function(*arguments)
    shardings = jax.tree.map(lambda a: NamedSharding(mesh, jax.typeof(a).sharding.spec), like)
    automatic = jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=shardings)
    return jax.jit(automatic)(*arguments)  # outside jit it would need the mesh to be set


def whole(array: Any) -> Any:
    """On each of its devices, so that it can be cut up on any mesh."""
    sharding = getattr(array, "sharding", None)
    if not isinstance(sharding, NamedSharding):
        return array
    return jax.device_put(array, NamedSharding(sharding.mesh, PartitionSpec()))


def place_for(fresh: Any, saved: Any) -> Any:
    """The sharding for an array that `init` gave, or None if it may lie anywhere.

    Moments are often split further than their weights. The saved sharding stays, unless it is of
    other devices or splits less than today's.
    """
    now, then = (a.sharding if getattr(a, "committed", False) else None for a in (fresh, saved))
    if then is None or saved.shape != fresh.shape:
        return now
    if now is None:
        return None if then.is_fully_replicated else then
    same_devices = getattr(now, "mesh", now.device_set) == getattr(then, "mesh", then.device_set)
    new, old = (math.prod(sharding.shard_shape(fresh.shape)) for sharding in (now, then))
    return then if same_devices and old <= new else now
