"""`stair`, `over` and `shape` in every binding."""

import math

import numpy as np
import pytest
from bindings import BINDINGS


@pytest.mark.parametrize("name", BINDINGS)
def test_weights_move_by_a_logarithm_and_then_by_the_stairs_of_a_longer_cosine(name):
    schedule = [{"warmup": {"length": 4, "shape": "log"}}, {"cosine": {"stair": 3, "over": 12}}]
    ones = {"w": np.ones(1, "float32")}
    bound = BINDINGS[name]({"optimizer": "sgd", "lr": 0.1, "schedule": schedule}, ones, 13)
    weights = [1.0]
    for _ in range(13):
        bound.update({"w": np.ones(1, "float32")})
        weights.append(float(bound.weights()["w"][0]))
    rise = [math.log(u + 1) / math.log(4) for u in range(4)]
    fall = [(1 + math.cos(math.pi * (u // 3) / 4)) / 2 for u in range(9)]
    assert -10 * np.diff(weights) == pytest.approx(rise + fall, abs=2e-6)
