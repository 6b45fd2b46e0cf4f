"""Muon reads each kernel as its layer does. Run once for each backend."""

import contextlib

import keras
import numpy as np
import pytest
from formulas import ORIGINAL, assert_read_as, muon
from helpers import refused
from keras import layers

import lrplan.keras


class Own(layers.Layer):
    def __init__(self, shape, **keywords):
        super().__init__(**keywords)
        self.w, self.built = self.add_weight(shape, name="w"), True


def built(layer, *shapes):
    layer.build(*((None, *shape) for shape in shapes))
    return layer


def with_lora(layer):
    layer.enable_lora(3)
    return layer


def update(optimizer, variables, seed=0):
    random = np.random.default_rng(seed)
    grads = [random.normal(size=v.shape).astype(v.dtype) for v in variables]
    optimizer.apply([keras.ops.convert_to_tensor(g, str(g.dtype)) for g in grads], variables)
    return grads


LAYERS = {
    "dense": (lambda: built(layers.Dense(7), (2,)), ["io"]),
    "embedding": (lambda: built(layers.Embedding(2, 7), ()), ["io"]),
    "conv": (lambda: built(layers.Conv2D(12, 2), (4, 4, 2)), ["iiio"]),
    "transposed": (lambda: built(layers.Conv1DTranspose(7, 2), (4, 2)), ["ioi"]),
    "depthwise": (lambda: built(layers.DepthwiseConv1D(2, depth_multiplier=2), (4, 3)), ["ioo"]),
    "separable": (lambda: built(layers.SeparableConv1D(7, 2), (4, 3)), ["ioo", "iio"]),
    "conv lstm": (lambda: built(layers.ConvLSTM1D(2, 2), (2, 4, 3)), ["iio", "iio"]),
    "gru": (lambda: built(layers.GRU(3), (4, 2)), ["io", "io"]),
    "attention": (
        lambda: built(layers.MultiHeadAttention(2, 4), (4, 3), (4, 3)),
        [*["ioo"] * 3, "iio"],
    ),
    "outputs first": (lambda: built(layers.EinsumDense("...a,ba->...b", (7,)), (2,)), ["oi"]),
    "einsum experts": (lambda: built(layers.EinsumDense("bei,ieo->beo", (3, 7)), (3, 2)), ["iso"]),
    "lora": (lambda: with_lora(built(layers.Conv1D(7, 2), (4, 2))), ["iio", "io"]),
    "own experts": (lambda: Own((3, 2, 7)), ["sio"]),
    "own conv": (lambda: keras.Sequential([Own((3, 2, 7), name="conv")]), ["iio"]),
}


@pytest.mark.parametrize("case", LAYERS)
def test_outputs_are_told_from_inputs(case):
    make, readings = LAYERS[case]
    (layer := make()).built = True
    variables = layer.trainable_variables
    before = [variable.numpy().copy() for variable in variables]
    grads = update(lrplan.keras.optimizer(layer, ORIGINAL), variables)
    kernels = [at for at, v in enumerate(variables) if v.ndim > 1 and v.name != "bias"]
    for at, reading in zip(kernels, readings, strict=True):
        assert_read_as(reading, before[at], [grads[at]], variables[at].numpy())


def test_a_weight_of_four_axes_in_a_layer_of_ones_own_needs_input_axes():
    with refused('"w"', "input_axes"):
        lrplan.keras.optimizer(Own((2, 2, 2, 2)), ORIGINAL)


def test_in_float64_it_is_the_formula():
    wide = contextlib.nullcontext()
    if keras.backend.backend() == "jax":
        import jax

        wide = jax.enable_x64()
    with wide:
        layer = built(layers.Dense(7, use_bias=False, dtype="float64"), (3,))
        optimizer = lrplan.keras.optimizer(layer, {**ORIGINAL, "weight_decay": 0.3})
        before = layer.kernel.numpy().copy()
        grads = [update(optimizer, layer.trainable_variables, seed)[0].T for seed in range(3)]
        expected = muon(before.T, grads, 0.1, 0.3, scale="original")
        np.testing.assert_allclose(layer.kernel.numpy().T, expected, 0, 1e-12)


def test_a_loaded_model_goes_on_bit_for_bit_without_its_layers_being_asked(tmp_path):
    hidden = [layers.Conv1DTranspose(9, 2), layers.DepthwiseConv1D(2)]
    model = keras.Sequential([keras.Input((3, 2)), layers.Dense(2), *hidden, layers.Dense(1)])
    optimizer = lrplan.keras.optimizer(model, {"lr": 0.1, "optimizer": "muon"})
    assert sum(variable.name.endswith("kernel_nu") for variable in optimizer.variables) == 2
    model.compile(optimizer, "mse")
    x = np.random.default_rng(0).normal(size=(4, 3, 2)).astype("float32")
    model.fit(x, x[..., :1], verbose=0, shuffle=False)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    for each in (model, loaded):
        each.fit(x, x[..., :1], verbose=0, shuffle=False)
    for ours, theirs in zip(model.get_weights(), loaded.get_weights(), strict=True):
        np.testing.assert_array_equal(ours, theirs)
