"""Telling a matrix that was only drawn from one that was trained, as `find` and `tune` must."""

import functools

import pytest
import torch
from torch import nn

from lrplan.torch._untrained import looks_random

INITS = [
    nn.init.normal_,
    nn.init.uniform_,
    nn.init.xavier_uniform_,
    nn.init.orthogonal_,
    nn.init.zeros_,
    nn.init.ones_,
    functools.partial(nn.init.trunc_normal_, std=1e-6),
]


@pytest.mark.parametrize("init", INITS)
@pytest.mark.parametrize(
    "shape", [(1, 64), (2, 64), (10, 3), (64, 1), (16, 1, 3, 3), (1, 50, 32), (3000, 48)]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_no_way_of_drawing_looks_trained(init, shape, dtype):
    torch.manual_seed(0)
    assert all(looks_random(init(torch.empty(shape)).to(dtype)) for _ in range(10))


def test_a_little_training_shows_though_the_rows_keep_their_lengths():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 4))
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    assert looks_random(model[0].weight)
    for x in torch.randn(60, 64, 32):
        nn.functional.cross_entropy(model(x), x[:, :4].argmax(1)).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert not looks_random(model[0].weight)
    assert not looks_random(nn.functional.normalize(model[0].weight))
    assert not looks_random(model[0].weight[None])
