"""Layer decay in functional models, whose graph tells what their layers' names do not."""

import math

import keras
from keras import layers

import lrplan.keras


def residual(x, count):
    """Gives the output, and a layer of each block."""
    found = []
    for _ in range(count):
        found.append(layers.Dense(8))
        x = x + layers.Dense(4)(found[-1](layers.LayerNormalization()(x)))
    return x, found


def depths(model, chosen):
    """By how far one update moves them."""
    optimizer = lrplan.keras.optimizer(model, {"optimizer": "sgd", "lr": 1, "layer_decay": 0.5})
    weights = model.trainable_variables
    for weight in weights:
        weight.assign(keras.ops.zeros(weight.shape))
    optimizer.apply([keras.ops.ones(weight.shape) for weight in weights], weights)
    return [-math.log2(-layer.weights[0].numpy().flat[0]) for layer in chosen]


def test_each_residual_branch_is_a_level():
    given, first, last = keras.Input((3,)), layers.Dense(4), layers.Dense(2)
    x, blocks = residual(first(given), 3)
    model = keras.Model(given, last(x))
    assert depths(model, [first, *blocks, last]) == [4, 3, 2, 1, 0]


def test_each_input_begins_a_tower():
    given, firsts = [keras.Input((3,)), keras.Input((3,))], [layers.Dense(4), layers.Dense(4)]
    left, lefts = residual(firsts[0](given[0]), 2)
    right, rights = residual(firsts[1](given[1]), 4)
    last = layers.Dense(1)
    model = keras.Model(given, last(layers.Concatenate()([left, right])))
    chosen = [firsts[0], *lefts, firsts[1], *rights, last]
    assert depths(model, chosen) == [3, 2, 1, 5, 4, 3, 2, 1, 0]


def test_a_base_inside_a_model_keeps_its_levels():
    given, first, last = keras.Input((3,)), layers.Dense(4), layers.Dense(2)
    x, blocks = residual(first(given), 3)
    model = keras.Sequential([keras.Input((3,)), keras.Model(given, x), last])
    assert depths(model, [first, *blocks, last]) == [4, 3, 2, 1, 0]
