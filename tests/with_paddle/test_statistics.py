"""`freeze_stats`, against layers that are put in evaluation mode by hand."""

import copy

import numpy as np
import paddle
import pytest
from helpers import refused
from paddle import nn

import lrplan.paddle

X = np.arange(12, dtype="float32").reshape(4, 3) ** 1.5
PLAN = {
    "optimizer": "sgd",
    "lr": 0.001,
    "rules": [{"match": "^0", "frozen_until": 2, "frozen_after": 3}],
}


def net(norm=nn.BatchNorm1D):
    paddle.seed(0)
    model = nn.Sequential(norm(3), norm(3), norm(3), nn.Linear(3, 1))
    model[1].weight.stop_gradient = model[1].bias.stop_gradient = True
    return model


def update(model, optimizer):
    model(paddle.to_tensor(X)).square().mean().backward()
    optimizer.step()
    optimizer.clear_grad()


@pytest.mark.parametrize("norm", [nn.BatchNorm1D, nn.BatchNorm])
def test_statistics_stand_still_exactly_while_a_layer_is_frozen(norm):
    model, plain = net(norm), net(norm)
    optimizer = lrplan.paddle.optimizer(model, {**PLAN, "freeze_stats": True})
    by_hand = lrplan.paddle.optimizer(plain, PLAN)
    for step in range(4):
        if step == 1:
            model, optimizer = copy.deepcopy((model, optimizer))
        model.train()
        update(model, optimizer)
        plain[0].training, plain[1].training = step == 2, False
        update(plain, by_hand)
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        np.testing.assert_array_equal(ours.numpy(), theirs.numpy())
    assert (model[0]._mean.numpy().all(), model[1]._mean.numpy().any()) == (True, False)
    assert all(layer.training for layer in model)
    twin = copy.deepcopy(model)
    twin[1](paddle.to_tensor(X))
    assert twin[1]._mean.numpy().all()


def test_to_static_is_refused():
    with refused("freeze_stats", "to_static"):
        lrplan.paddle.optimizer(paddle.jit.to_static(net()), {**PLAN, "freeze_stats": True})
