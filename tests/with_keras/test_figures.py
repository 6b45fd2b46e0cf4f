"""Monitoring during `fit`. Run once for each backend."""

import math

import keras
import numpy as np
import pytest
from formulas import figures
from helpers import close, one_warning
from keras import layers

import lrplan.keras
from lrplan import Plan

SGD = Plan(optimizer="sgd", lr=0.5, rules=[{"match": "bias", "name": "bias"}])


@keras.saving.register_keras_serializable("tests")
def output_sum(target, output):
    return keras.ops.sum(output, -1)


def compiled(plan=SGD, layer=None, wrap=lambda optimizer: optimizer, **options):
    """The gradient of the kernel is the input, and that of the bias 1."""
    keras.utils.clear_session()  # state trees go by paths
    model = keras.Sequential([keras.Input((2,)), layer or layers.Dense(1, name="fc")])
    optimizer = lrplan.keras.optimizer(model, plan, **options)
    model.compile(wrap(optimizer), output_sum)
    return model, optimizer.run


def fit(model, *inputs, **options):
    x = np.float32(inputs)
    return model.fit(x, x[:, :1], batch_size=1, shuffle=False, verbose=0, **options).history


def measured(run, name="fc.kernel"):
    return {k: v for k, v in run.stats(by="parameter")[name].items() if k not in ("step", "lr")}


def test_log_rates_logs_the_figures_under_the_same_keys_in_every_epoch():
    model, run = compiled(monitor=2)
    kernels = []
    copying = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: kernels.append(model.layers[0].kernel.numpy().copy())
    )
    history = fit(model, [1, 2], epochs=4, callbacks=[lrplan.keras.LogRates(), copying])
    expected = figures(kernels[1], [[1], [2]], kernels[2])
    assert {key: history[f"{key}/default"][2:] for key in expected} == {
        key: close([value] * 2, 1e-5) for key, value in expected.items()
    }
    assert math.isnan(history["update_ratio/bias"][0])  # as the bias began at 0
    assert history["update_ratio/bias"][2] == 0.5
    assert {key: history[key][-1] for key in run.logs()} == close(run.logs())


def test_accumulation_loss_scaling_clipping_and_a_constraint_all_count():
    layer = layers.Dense(1, name="fc", kernel_constraint=keras.constraints.UnitNorm())
    options = {"gradient_accumulation_steps": 2, "clipvalue": 2.0, "monitor": 1}
    model, run = compiled(layer=layer, wrap=keras.optimizers.LossScaleOptimizer, **options)
    before = layer.kernel.numpy() / np.linalg.norm(layer.kernel.numpy())  # after one micro-batch
    fit(model, [1, 2], [0, 6], [9, 9])
    assert run.stats()["default"]["step"] == 0
    assert measured(run) == close(figures(before, [[0.5], [2]], layer.kernel.numpy()), 1e-5)


def test_a_fit_of_one_epoch_warns_of_a_weight_without_a_gradient_with_no_callback():
    model, _ = compiled(monitor=1)
    with one_warning('"fc.kernel"', "no gradient", category=UserWarning):
        fit(model, *[[0, 0]] * 3)


def test_half_precision_that_rounds_an_update_away_is_measured_and_warned_of():
    ones = keras.initializers.Constant([[1], [2**-7]])
    layer = layers.Dense(
        1, name="fc", dtype="bfloat16", kernel_initializer=ones, bias_initializer="ones"
    )
    model, run = compiled(SGD.replace(lr=2**-10), layer, monitor=1)
    with one_warning('"fc.bias"', "half precision", category=UserWarning):
        fit(model, [1, 1])
    after = keras.ops.convert_to_numpy(keras.ops.cast(layer.kernel, "float32"))
    assert measured(run) == close(figures([[1], [2**-7]], [[1], [1]], after), 1e-5)
    assert measured(run)["stalled"] == 0.5


def test_a_layer_that_is_frozen_after_binding_is_left_out():
    model = keras.Sequential([keras.Input((2,)), *(layers.Dense(1, name=name) for name in "xy")])
    optimizer = lrplan.keras.optimizer(model, SGD, monitor=1)
    model.get_layer("x").trainable = False
    model.compile(optimizer, output_sum)
    fit(model, *[[1, 2]] * 3)
    assert optimizer.run.stats(by="parameter").keys() == {"y.kernel", "y.bias"}


@pytest.mark.parametrize(("then", "now"), [(None, 1), (1, None)])
def test_variables_load_with_monitoring_on_or_off(then, now):
    model, _ = compiled(monitor=then)
    model.optimizer.apply([keras.ops.ones(v.shape) for v in model.trainable_variables])
    tree, values = (
        model.get_state_tree("numpy_array"),
        [v.numpy() for v in model.optimizer.variables],
    )
    for load in (lambda m: m.set_state_tree(tree), lambda m: m.optimizer.set_weights(values)):
        model, run = compiled(monitor=now)
        load(model)
        model.optimizer.apply([keras.ops.ones(v.shape) for v in model.trainable_variables])
        assert (run.step, {own["step"] for own in run.stats().values()}) == (
            2,
            {1} if now else set(),
        )


def test_a_loaded_model_goes_on_measuring(tmp_path):
    compiled(monitor=1)[0].save(tmp_path / "model.keras")
    fit(loaded := keras.saving.load_model(tmp_path / "model.keras"), [3, 4])
    assert measured(loaded.optimizer.run)["grad_rms"] == close(12.5**0.5, 1e-6)
