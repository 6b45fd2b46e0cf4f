"""Muon reads each weight as its layer does."""

import copy

import numpy as np
import paddle
import pytest
from formulas import ORIGINAL, assert_read_as, muon
from helpers import refused
from paddle import nn

import lrplan.paddle


class Own(nn.Layer):
    def __init__(self, *shape):
        super().__init__()
        self.w = self.create_parameter(shape)


def update(optimizer, layer, seed=0):
    random, params = np.random.default_rng(seed), layer.parameters()
    grads = [random.normal(size=p.shape).astype(p.numpy().dtype) for p in params]
    sum((p * paddle.to_tensor(g)).sum() for p, g in zip(params, grads, strict=True)).backward()
    optimizer.step()
    optimizer.clear_grad()
    return grads


LAYERS = {
    "linear": (lambda: nn.Linear(2, 7), ["io"]),
    "linear as in torch": (lambda: paddle.compat.nn.Linear(2, 7), ["oi"]),
    "embedding": (lambda: nn.Embedding(2, 7), ["io"]),
    "conv": (lambda: nn.Conv2D(2, 12, 2), ["oiii"]),
    "depthwise": (lambda: nn.Conv1D(3, 6, 2, groups=3), ["oii"]),
    "transposed": (lambda: nn.Conv1DTranspose(2, 7, 2), ["ioi"]),
    "bilinear": (lambda: nn.Bilinear(2, 2, 7), ["oii"]),
    "gru": (lambda: nn.GRU(2, 3), ["oi", "oi"]),
    "own experts": (lambda: Own(3, 2, 7), ["sio"]),
}


@pytest.mark.parametrize(
    ("case", "form"),
    [*((case, "layer") for case in LAYERS), ("conv", "dict"), ("transposed", "dict")],
)
def test_outputs_are_told_from_inputs(case, form):
    make, readings = LAYERS[case]
    named = dict((layer := make()).named_parameters())
    before = [param.numpy().copy() for param in named.values()]
    grads = update(lrplan.paddle.optimizer(layer if form == "layer" else named, ORIGINAL), layer)
    kernels = [(at, p) for at, (name, p) in enumerate(named.items()) if "bias" not in name]
    for (at, param), reading in zip(kernels, readings, strict=True):
        assert_read_as(reading, before[at], [grads[at]], param.numpy())


def test_a_grouped_transposed_convolution_is_one_matrix_of_all_its_outputs():
    layer = nn.Conv1DTranspose(4, 10, 2, groups=2, bias_attr=False)
    before = layer.weight.numpy().copy()
    [grad] = update(lrplan.paddle.optimizer(layer, ORIGINAL), layer)
    before, grad, after = (a.reshape(2, 2, 5, 2) for a in (before, grad, layer.weight.numpy()))
    assert_read_as("oioi", before, [grad], after)


def test_in_float64_it_is_the_formula_also_in_a_copy_and_once_the_user_unfreezes_it():
    layer = nn.Sequential(nn.Linear(3, 7))
    layer[0].weight = layer[0].create_parameter((3, 7), dtype="float64")
    layer[0].weight.stop_gradient, before = True, layer[0].weight.numpy().copy()
    optimizer = lrplan.paddle.optimizer(layer, {**ORIGINAL, "weight_decay": 0.3})
    layer[0].weight.stop_gradient = False
    grads = [update(optimizer, layer)[0].T]
    layer, optimizer = copy.deepcopy((layer, optimizer))
    grads.append(update(optimizer, layer, 1)[0].T)
    expected = muon(before.T, grads, 0.1, 0.3, scale="original")
    np.testing.assert_allclose(layer[0].weight.numpy().T, expected, 0, 1e-12)


def test_what_cannot_be_read_as_whole_matrices_is_refused():
    with refused('"w"', "input_axes"):
        lrplan.paddle.optimizer(Own(2, 2, 2, 2), ORIGINAL)
    (layer := nn.Linear(2, 2)).weight.is_distributed = True
    with refused('"weight"', "tensor-parallel"):
        lrplan.paddle.optimizer(layer, ORIGINAL)
