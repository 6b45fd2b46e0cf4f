"""Whether code runs, or is being traced into a step."""

import keras
from keras.src.backend.common.stateless_scope import in_stateless_scope


def is_compiled() -> bool:
    if keras.backend.backend() != "jax":
        return False
    import jax

    return isinstance(jax.lax.add(0, 0), jax.core.Tracer)


def is_traced() -> bool:
    """Whether variables stand for a step's arguments here, rather than hold values."""
    return bool(in_stateless_scope()) or is_compiled()
