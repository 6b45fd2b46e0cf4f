"""`freeze_stats`, against Keras's own way: a layer that is not trainable."""

import keras
import numpy as np
import pytest
from helpers import refused

import lrplan.keras

X = np.arange(12, dtype="float32").reshape(4, 3) ** 1.5
PLAN = {
    "optimizer": "sgd",
    "lr": 0.01,
    "freeze_stats": True,
    "rules": [
        {"match": "first", "frozen_until": 2, "frozen_after": 3},
        {"match": "second", "frozen": True},
    ],
}


def net():
    keras.utils.set_random_seed(0)
    norms = [
        keras.layers.BatchNormalization(name=name, momentum=0.5)
        for name in ("first", "second", "third")
    ]
    return keras.Sequential([keras.Input((3,)), *norms, keras.layers.Dense(1, name="head")])


def fit(model, updates):
    model.fit(
        np.tile(X, (updates, 1)), np.tile(X[:, :1], (updates, 1)), 4, shuffle=False, verbose=0
    )


def stock_weights():
    model = net()
    model.get_layer("second").trainable = False
    for trainable, updates in ((False, 2), (True, 1), (False, 1)):
        model.get_layer("first").trainable = trainable
        model.compile(keras.optimizers.SGD(0.01), "mse")
        fit(model, updates)
    return [model.get_layer(name).get_weights() for name in ("first", "second", "third", "head")]


def test_statistics_follow_thaws_within_a_fit_and_after_a_load(tmp_path):
    model = net()
    model.compile(lrplan.keras.optimizer(model, PLAN), "mse")
    fit(model, 1)
    model.save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    fit(model, 3)
    for layer, wanted in zip(model.layers, stock_weights(), strict=True):
        np.testing.assert_allclose(
            np.concatenate(layer.get_weights(), None), np.concatenate(wanted, None), rtol=1e-5
        )
    assert model.get_layer("second").moving_mean.numpy().tolist() == [0, 0, 0]


@pytest.mark.parametrize("how", ["change", "compile"])
def test_they_move_again_under_another_plan_or_optimizer(how):
    model = net()
    model.compile(optimizer := lrplan.keras.optimizer(model, PLAN), "mse")
    fit(model, 1)
    assert not model.get_layer("first").moving_mean.numpy().any()
    if how == "change":
        optimizer.run.change({**PLAN, "freeze_stats": False})
    else:
        model.compile("sgd", "mse")
    fit(model, 1)
    assert model.get_layer("first").moving_mean.numpy().all()


@pytest.mark.skipif(keras.backend.backend() != "jax", reason="only JAX compiles the thaw away")
def test_a_compiled_step_of_ones_own_is_refused():
    import jax

    model = net()
    optimizer = lrplan.keras.optimizer(model, PLAN)
    values = [
        [v.value for v in each]
        for each in (model.trainable_variables, model.non_trainable_variables)
    ]
    with refused("freeze_stats", "compute_loss_and_updates"):
        jax.jit(lambda x: model.stateless_call(*values, x, training=True))(X)
    assert optimizer.run.step == 0
