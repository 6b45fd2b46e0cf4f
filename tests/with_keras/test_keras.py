"""Run once for each backend, chosen by KERAS_BACKEND."""

import keras
import numpy as np
import pytest
from helpers import close, one_warning, refused
from keras import layers

import lrplan.keras
import lrplan.tools
from lrplan import Plan

SGD = Plan(optimizer="sgd", lr=1, schedule={"linear": 8})
ADAMW = Plan(
    lr=0.1, weight_decay=0.1, schedule={"cosine": 12}, rules=[{"match": "body", "frozen_until": 3}]
)


def net():
    keras.utils.set_random_seed(0)
    return keras.Sequential(
        [
            keras.Input((2,)),
            layers.Dense(2, name="body"),
            layers.LayerNormalization(),
            layers.Dense(1, name="head"),
        ]
    )


def compiled(plan, wrap=lambda optimizer: optimizer, **options):
    """The loss is the mean output, so the gradient of the head's bias is always 1."""
    model = net()
    optimizer = lrplan.keras.optimizer(model, plan, **options)
    model.compile(wrap(optimizer), mean_output)
    return model, optimizer


@keras.saving.register_keras_serializable("tests")
def mean_output(target, output):
    return output * target


def fit(model, batches, targets=1.0, **options):
    inputs = np.tile(np.float32([1, 2]), (batches, 1))
    targets = np.full((batches, 1), targets, "float32")
    return model.fit(inputs, targets, batch_size=1, shuffle=False, verbose=0, **options)


def moved(model):
    return -float(model.get_layer("head").bias.numpy()[0])


def assert_same_weights(one, other):
    for ours, theirs in zip(one.get_weights(), other.get_weights(), strict=True):
        np.testing.assert_array_equal(ours, theirs)


def names(model):
    return list(lrplan.tools.show({"lr": 1}, model).state_dict()["models"][0]["params"])


def test_names_are_stable_and_unique():
    class Custom(keras.Model):
        def __init__(self):
            super().__init__()
            self.blocks = [layers.Dense(1, use_bias=False) for _ in range(2)]
            self.out = layers.Dense(1, use_bias=False, name="dense_9000")
            self.parts = keras.Sequential([layers.Dense(1, use_bias=False) for _ in range(2)])
            self.gain = self.add_weight((1,))

        def call(self, x):
            return self.gain * self.parts(self.out(self.blocks[1](self.blocks[0](x))))

    for _ in range(2):
        (model := Custom())(np.ones((1, 1), "float32"))
        assert [row[0] for row in names(model)] == [
            "gain",
            "blocks.0.kernel",
            "blocks.1.kernel",
            "dense_9000.kernel",
            "parts.Dense_0.kernel",
            "parts.Dense_1.kernel",
        ]
    assert [(row[0], row[2]) for row in names(net())][1:3] == [
        ("body.bias", "bias"),
        ("layer_normalization.gamma", "norm"),
    ]


def test_a_layer_that_the_user_froze_stays_frozen():
    model = net()
    model.get_layer("body").trainable = False
    model.compile(
        lrplan.keras.optimizer(model, SGD.replace(rules=[{"match": "body", "lr": 2}])), mean_output
    )
    fit(model, 2)
    assert_same_weights(model.get_layer("body"), net().get_layer("body"))
    assert (moved(model), model.optimizer.run.lr("body")) == (1.875, 0)


def test_several_steps_per_execution():
    model = net()
    model.compile(lrplan.keras.optimizer(model, SGD), mean_output, steps_per_execution=2)
    fit(model, 4)
    assert (moved(model), model.optimizer.run.step) == (3.25, 4)


def test_accumulation_counts_updates_and_resumes_between_them(tmp_path):
    model, optimizer = compiled(SGD, gradient_accumulation_steps=2)
    fit(model, 5)
    assert (moved(model), optimizer.run.step) == (1.875, 2)
    model.save(tmp_path / "model.keras")
    fit(loaded := keras.saving.load_model(tmp_path / "model.keras"), 1)
    assert moved(loaded) == 2.625
    with one_warning("1 accumulated micro-batches are dropped"):
        (unaccumulated := compiled(SGD)[0]).load_weights(tmp_path / "model.keras")
    fit(unaccumulated, 1)
    assert moved(unaccumulated) == 2.625


def test_an_update_that_loss_scaling_skips_does_not_count(tmp_path):
    model, optimizer = compiled(SGD, keras.optimizers.LossScaleOptimizer)
    fit(model, 3, [[1], [np.inf], [1]])
    assert (moved(model), optimizer.run.step) == (1.875, 2)
    model.save(tmp_path / "model.keras")
    fit(loaded := keras.saving.load_model(tmp_path / "model.keras"), 1)
    assert moved(loaded) == 2.625


def test_a_callback_changes_the_run_and_the_logs_show_the_rates():
    def steer(batch, logs):
        if optimizer.run.step == 1:
            optimizer.run.scale(0.5, "head")
        if optimizer.run.step == 2:
            optimizer.run.change(SGD.replace(schedule={"warmup": 4}, on_change="restart"))

    model, optimizer = compiled(SGD)
    steering = keras.callbacks.LambdaCallback(on_train_batch_end=steer)
    history = fit(model, 2, epochs=2, callbacks=[steering, lrplan.keras.LogRates()]).history
    assert moved(model) == 1 + 0.4375 + 0.125 + 0.25
    assert (history["learning_rate"], history["learning_rate/default/head"]) == (
        [0.875, 0.5],
        [0.4375, 0.25],
    )


def test_a_saved_model_resumes_bit_for_bit_and_takes_a_new_plan(tmp_path):
    model, optimizer = compiled(ADAMW)
    fit(model, 2)
    optimizer.run.scale(0.5, "head")
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    for each in (model, loaded):
        fit(each, 3)
        each.optimizer.run.change(Plan(lr=0.2))
        before = moved(each)
        fit(each, 1)
        assert moved(each) - before == close(0.2, rel=1e-5)
    assert_same_weights(model, loaded)
    assert names(loaded)[2][0] == "layer_normalization.gamma"


@pytest.mark.parametrize("name", ["model.keras", "model.weights.h5"])
def test_weights_load_under_a_new_plan(tmp_path, name):
    model, _ = compiled(SGD)
    fit(model, 4)
    (model.save if name.endswith("keras") else model.save_weights)(tmp_path / name)
    model, _ = compiled(SGD.replace(lr=2))
    with one_warning("0.5 -> 1"):
        model.load_weights(tmp_path / name)
    fit(model, 1)
    assert moved(model) == 4.25


def test_what_cannot_be_honoured_is_refused_by_name():
    model, _ = compiled(SGD)
    with refused("LearningRateScheduler"):
        fit(model, 1, callbacks=[keras.callbacks.LearningRateScheduler(lambda epoch: 0.1)])
    with refused("use_ema"):
        lrplan.keras.optimizer(net(), SGD, use_ema=True)
    with refused("momentum"):
        compiled(SGD)[1].run.change(SGD.replace(optimizer={"sgd": {"momentum": 0.9}}))
    with refused("Build it"):
        lrplan.keras.optimizer(keras.Sequential([layers.Dense(1)]), SGD)


def test_a_frozen_layer_escapes_its_constraint_and_has_no_share_in_a_clipped_norm():
    plan = SGD.replace(rules=[{"exclude": "head.bias", "frozen_until": 1}])
    model = keras.Sequential([keras.Input((2,)), layers.Dense(1, name="head")])
    kernel = model.get_layer("head").kernel
    kernel.assign([[3.0], [4.0]])
    kernel.constraint = keras.constraints.UnitNorm()
    model.compile(lrplan.keras.optimizer(model, plan, global_clipnorm=0.5), mean_output)
    fit(model, 1)
    assert (moved(model), kernel.numpy().tolist()) == (close(0.5, rel=1e-6), [[3], [4]])
    fit(model, 1)
    assert np.linalg.norm(kernel.numpy()) == close(1, rel=1e-6)
