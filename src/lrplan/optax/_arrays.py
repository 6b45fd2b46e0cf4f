"""JAX's arrays as the update rules expect them."""

from typing import Any

import jax
import jax.numpy as jnp


@jax.custom_jvp  # type: ignore[untyped-decorator]
def _sqrt(x: Any) -> Any:
    return jnp.sqrt(x)


@_sqrt.defjvp  # type: ignore[untyped-decorator]
def _sqrt_slope(primals: tuple[Any], tangents: tuple[Any]) -> tuple[Any, Any]:
    # The slope at 0 is infinite: one gradient entry of 0 would make a meta-gradient NaN.
    root = _sqrt(primals[0])
    return root, jnp.where(root > 0, 0.5 / jnp.where(root > 0, root, 1), 0) * tangents[0]


class Arrays:
    """With `stacked`, the first axis counts layers, and each has a norm of its own."""

    sqrt = staticmethod(_sqrt)
    where = staticmethod(jnp.where)
    minimum = staticmethod(jnp.minimum)
    maximum = staticmethod(jnp.maximum)
    transpose = staticmethod(jnp.transpose)

    def __init__(self, stacked: bool = False) -> None:
        self._stacked = stacked

    def norm(self, x: Any) -> Any:
        axes = tuple(range(self._stacked, x.ndim))
        return _sqrt(jnp.sum(x * x, axis=axes, keepdims=self._stacked))
