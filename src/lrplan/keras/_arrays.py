"""The backend's arrays as the update rules expect them. `keras.ops` would narrow float64."""

import functools
import types
from typing import Any

import keras


@functools.cache
def arrays() -> Any:
    if keras.backend.backend() == "jax":
        import jax.numpy as library

        own = {name: getattr(library, name) for name in ("minimum", "maximum", "transpose")}
        own["rounded"] = _rounded
    else:
        import torch as library  # type: ignore[no-redef]

        theirs = {"minimum": "clamp_max", "maximum": "clamp_min", "transpose": "permute"}
        own = {name: getattr(library, called) for name, called in theirs.items()}
        own["rounded"] = lambda x: x
    return types.SimpleNamespace(
        **{
            name: getattr(library, name)
            for name in ("sqrt", "where", "expm1", "log", "concatenate")
        },
        **own,
        norm=lambda x: library.sqrt((x * x).sum()),
    )


def _rounded(x: Any) -> Any:
    """What storing it would leave. XLA may skip a cast to half precision that is cast back."""
    import jax

    form = jax.numpy.finfo(x.dtype)
    return x if form.bits > 16 else jax.lax.reduce_precision(widened(x), 8, form.nmant)


def wide_type(*dtypes: Any) -> str:
    """In half precision a running mean stalls far from its value, so nothing is that narrow."""
    return "float64" if "float64" in map(keras.backend.standardize_dtype, dtypes) else "float32"


def widened(array: Any) -> Any:
    return keras.ops.cast(array, wide_type(array.dtype))
