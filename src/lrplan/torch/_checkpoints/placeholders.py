"""Placeholder state, which no real update made.

torch.distributed.checkpoint loads only into state that exists, so it first makes an optimizer
create some by a step of zeros. Such state is marked and holds only zeros, so that a load can tell
it from what arrived in it.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lrplan.torch._options import SHAPED_LIKE_THE_WEIGHT, STATE_KEYS
from lrplan.torch._ranks import local

COUNT_KEY = "lrplan_step"  # in each parameter's saved state, the count of updates
PLACEHOLDER = -1  # in its place, for placeholder state


def is_placeholder(state: Any) -> bool:
    return isinstance(state, Mapping) and state.get(COUNT_KEY) == PLACEHOLDER


def is_real(state: Any) -> bool:
    """Whether a parameter's state holds anything that an update made."""
    is_filled = isinstance(state, Mapping) and bool(state.keys() - {COUNT_KEY})
    return is_filled and not is_placeholder(state)


def mark(state: dict[str, Any]) -> None:
    for key, value in state.items():
        if isinstance(value, Tensor):
            state[key] = torch.zeros_like(value)
        elif key == "step":
            state[key] = 0
    state[COUNT_KEY] = PLACEHOLDER


def made_for(weight: Tensor, example: Mapping[str, Any]) -> dict[str, Any]:
    """Placeholder state with the keys of another parameter's."""
    state = {k: weight if k in SHAPED_LIKE_THE_WEIGHT else v for k, v in example.items()}
    mark(state)
    return state


def example_of(algorithm: str, group: Mapping[str, Any]) -> dict[str, Any]:
    """For an algorithm that has yet to move anything, while another has."""
    keys = set() if algorithm.startswith("sgd") else STATE_KEYS[algorithm]
    keys = keys | ({"momentum_buffer"} if group.get("momentum") else set())
    return {key: torch.zeros(()) for key in sorted(keys)}


def was_filled(state: Mapping[str, Any]) -> bool:
    """Whether a checkpoint that has no counts, a stock one, was loaded into placeholder state."""
    if not is_placeholder(state):
        return False
    if "step" in state:
        return bool(state["step"] != 0)
    return any(local(value).any() for value in state.values() if isinstance(value, Tensor))
