"""`tuned_at` in every binding, judged by how far the weights move."""

import numpy as np
import pytest
from bindings import BINDINGS
from helpers import close, one_warning

from lrplan import Plan


@pytest.fixture(params=BINDINGS)
def bind(request):
    return BINDINGS[request.param]


def moves(bound, grad=1):
    before = bound.weights()
    bound.update({name: np.full_like(weight, grad) for name, weight in before.items()})
    return {name: float((before[name] - w).mean()) for name, w in bound.weights().items()}


def test_a_wider_model_gets_lower_rates_and_the_same_decay_for_each_update(bind):
    names = ("embed.weight", "blocks.0.fc.weight", "blocks.1.fc.weight", "head.weight")
    weights = {name: np.ones((8, 8), "float32") for name in names}
    bound = bind({"lr": 0.5, "weight_decay": 0.25, "tuned_at": {"width": 2}}, weights)
    assert moves(bound, 0) == close(dict.fromkeys(names, 0.125), 1e-6)
    bound = bind({"lr": 0.5, "tuned_at": {"width": 2}}, weights)
    assert moves(bound) == close(dict(zip(names, [0.5, 0.125, 0.125, 0.125], strict=True)), 1e-5)


@pytest.mark.parametrize("way", ["live", "resumed"])
@pytest.mark.parametrize("on_change", ["follow", "continue"])
def test_rates_follow_a_new_batch_and_adjustments_stay(bind, on_change, way):
    plan = Plan(
        lr=0.25,
        total="64 samples",
        schedule="linear",
        on_change=on_change,
        tuned_at={"samples_per_update": 1},
        rules=[{"match": "linear", "optimizer": "sgd"}],
    )
    weights = {name: np.zeros(2, "float32") for name in ("root", "linear")}
    bound = bind(plan, weights, samples_per_update=4)
    assert moves(bound) == close({"root": 0.5, "linear": 1}, 1e-5)
    bound.adjust(lambda run: run.scale(0.5, "root"))
    for _ in range(3):
        moves(bound)
    if way == "live":
        bound.change(plan, samples_per_update=16)
    else:
        saved, bound = bound.save(), bind(plan, bound.weights(), samples_per_update=16)
        with one_warning("samples_per_update: 4 -> 16"):
            bound.load(saved)
    for left in (0.75, 0.5):
        assert moves(bound) == close({"root": 0.5 * left, "linear": 4 * left}, 1e-5)
