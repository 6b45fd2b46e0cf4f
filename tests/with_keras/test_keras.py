"""Run once for each backend, chosen by KERAS_BACKEND."""

import contextlib
import copy
import pickle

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
    with one_warning("in vain", category=UserWarning):
        optimizer = lrplan.keras.optimizer(model, SGD.replace(rules=[{"match": "body", "lr": 2}]))
    model.compile(optimizer, mean_output)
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


STEADY = Plan(optimizer="sgd", lr=1)


def test_layers_that_are_frozen_after_binding_stay_so_through_a_file(tmp_path):
    optimizer = lrplan.keras.optimizer(
        model := net(), SGD.replace(rules=[{"match": "head", "lr": 2}])
    )
    model.get_layer("body").trainable = False
    model.compile(optimizer, mean_output)
    fit(model, 1)
    model.save(tmp_path / "model.keras")
    fit(loaded := keras.saving.load_model(tmp_path / "model.keras"), 1)
    assert_same_weights(loaded.get_layer("body"), net().get_layer("body"))
    assert (moved(model), moved(loaded)) == (2, 3.75)


@pytest.mark.parametrize("edit", ["swap", "lora", "layer"])
def test_weights_that_train_only_since_binding_are_refused_before_any_update(edit):
    model = keras.Sequential([keras.Input((2,)), *(layers.Dense(2, name=n) for n in "ab")])
    model.get_layer("a").trainable = edit != "swap"
    optimizer = lrplan.keras.optimizer(model, SGD)
    if edit == "swap":  # the shapes are as before
        model.get_layer("a").trainable, model.get_layer("b").trainable = True, False
    elif edit == "lora":
        model.get_layer("a").enable_lora(1)
    else:
        model.add(layers.Dense(1))
    model.compile(optimizer, mean_output)
    with refused("the plan was bound while", "load_weights"):
        fit(model, 1)


def test_a_model_that_is_quantized_after_binding_trains_the_rest_and_loads():
    model, _ = compiled(SGD)
    model.get_layer("body").quantize("int8")
    fit(twin := pickle.loads(pickle.dumps(model)), 2)
    assert moved(twin) == 1.875


def test_a_float8_model_saves_and_loads(tmp_path):
    (model := net()).get_layer("body").quantize("float8")
    model.compile(lrplan.keras.optimizer(model, ADAMW), mean_output)
    model.optimizer.run.advance(2)
    model.save(tmp_path / "model.keras")
    assert keras.saving.load_model(tmp_path / "model.keras").optimizer.run.step == 2


def test_a_copy_of_the_optimizer_alone_takes_up_its_moments_once_it_is_built():
    model, optimizer = compiled(ADAMW)
    grads = [keras.ops.ones(v.shape) for v in model.trainable_variables]
    optimizer.apply([grad * 3 for grad in grads])
    twin, other = copy.deepcopy(optimizer), net()
    other.set_weights(model.get_weights())
    optimizer.apply(grads)
    twin.apply(grads, other.trainable_variables)
    assert_same_weights(model, other)


def test_log_rates_feeds_the_plateau_on_the_epochs_that_validate():
    model, _ = compiled(STEADY.replace(plateau={"patience": 0, "factor": 0.5}))
    validation = np.float32([[1, 2]]), np.float32([[0]])
    logger = lrplan.keras.LogRates(monitor="val_loss")
    fit(model, 1, epochs=5, validation_data=validation, validation_freq=2, callbacks=[logger])
    assert moved(model) == 4.5
    with refused('"accuracy"', '"loss"'):
        fit(model, 1, callbacks=[lrplan.keras.LogRates(monitor="accuracy")])


def test_a_plateau_that_nothing_feeds_warns_but_not_in_a_loop_that_feeds_it():
    model, optimizer = compiled(STEADY.replace(plateau={}))
    for _ in range(3):
        fit(model, 1, callbacks=[lrplan.keras.LogRates()])
        optimizer.run.observe(1)
    with one_warning("plateau", "monitor=", category=UserWarning):
        fit(compiled(STEADY.replace(plateau={}))[0], 1, epochs=2)


def test_callbacks_that_write_the_rate_adjust_the_run():
    model, optimizer = compiled(STEADY)
    fit(model, 1, epochs=3, callbacks=[keras.callbacks.LearningRateScheduler(lambda e: 2.0**-e)])
    assert moved(model) == 1.75
    optimizer.learning_rate.assign(2.0)
    fit(model, 1)
    assert (moved(model), f"{optimizer.learning_rate:.1f}") == (3.75, "2.0")

    model, optimizer = compiled(STEADY.replace(schedule={"warmup": 4}))
    cutter = keras.callbacks.ReduceLROnPlateau("loss", 0.5, patience=1, min_delta=1e9)
    fit(model, 1, epochs=4, callbacks=[cutter])
    assert moved(model) == close(0.25 + 0.5 + 0.75 / 2 + 1 / 4, rel=1e-6)


def test_an_adjustment_adds_no_key_to_the_logs():
    model, optimizer = compiled(STEADY)
    speeding = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda epoch, logs: optimizer.run.scale(2, "head")
    )
    history = fit(model, 1, epochs=2, callbacks=[lrplan.keras.LogRates(), speeding]).history
    del history["loss"]
    assert history == {"learning_rate": [1, 2], "learning_rate/default": [1, 2]}


def test_a_fit_says_by_its_next_epoch_that_it_is_past_total():
    model, _ = compiled(STEADY, total=1)
    with pytest.raises(UserWarning, match="past total"):
        fit(model, 1, epochs=9)
    assert moved(model) == 2


def test_a_backup_resumes_an_interrupted_fit(tmp_path):
    def stop(epoch, logs):
        if epoch == 2:
            raise KeyboardInterrupt

    model, optimizer = compiled(SGD)
    optimizer.run.scale(0.5)
    stopping = keras.callbacks.LambdaCallback(on_epoch_begin=stop)
    with pytest.raises(KeyboardInterrupt):
        fit(model, 1, epochs=3, callbacks=[keras.callbacks.BackupAndRestore(tmp_path), stopping])
    model, _ = compiled(SGD)
    fit(model, 1, epochs=3, callbacks=[keras.callbacks.BackupAndRestore(tmp_path)])
    assert moved(model) == 2.625 / 2


@pytest.mark.parametrize("with_the_run", [True, False])
def test_a_state_tree_as_in_orbax_checkpoints_carries_the_run(with_the_run):
    def fresh(plan):
        keras.utils.clear_session()  # the tree goes by paths
        return compiled(plan)

    model, optimizer = fresh(SGD)
    optimizer.run.advance(2)
    optimizer.run.scale(0.5, "head")
    tree = model.get_state_tree("numpy_array")
    if not with_the_run:  # as the first release saved it
        own = tree["optimizer_variables"][optimizer.name]
        del own["record"], own["checksum"]
    model, optimizer = fresh(SGD.replace(schedule=None) if with_the_run else SGD)
    model.set_state_tree(tree)
    with one_warning("schedule") if with_the_run else contextlib.nullcontext():
        fit(model, 1)
    optimizer.run.scale(0.5)
    fit(model, 1)
    assert moved(model) == (0.75 if with_the_run else 0.75 / 2 + 0.625 / 4)


def test_what_is_written_to_the_optimizer_in_vain_is_reported():
    model, optimizer = compiled(STEADY)
    ones = [keras.ops.ones(v.shape) for v in model.trainable_variables]
    optimizer.iterations.assign(7)
    with one_warning("run.advance", category=UserWarning):
        optimizer.apply(ones)
    optimizer.weight_decay = 0.5
    with one_warning("weight_decay", category=UserWarning):
        optimizer.apply(ones)
    assert (moved(model), int(optimizer.iterations)) == (2, 2)


def test_a_model_that_is_loaded_without_its_optimizer_answers_to_both_its_namings(tmp_path):
    def rule(name):
        return STEADY.replace(optimizer="adam", rules=[{"match": name, "lr": 2}])

    def loaded(plan):
        keras.utils.clear_session()  # as in a new process
        model = keras.saving.load_model(tmp_path / "model.keras", compile=False)
        model.compile(lrplan.keras.optimizer(model, plan), mean_output)
        return model

    def update(model):
        before = model.layers[1].bias.numpy()
        model.optimizer.apply([keras.ops.ones(v.shape) for v in model.trainable_variables])
        return float((before - model.layers[1].bias.numpy())[0])

    keras.utils.clear_session()
    model = keras.Sequential([keras.Input((2,)), layers.Dense(2), layers.Dense(1)])
    model.save(tmp_path / "model.keras")
    assert update(loaded(rule("Dense_1"))) == close(2, rel=1e-5)
    shown = loaded(rule("dense_1"))
    assert update(shown) == close(2, rel=1e-5)
    shown.save_weights(tmp_path / "shown.weights.h5")
    with one_warning("rule"):
        (model := loaded(STEADY.replace(optimizer="adam"))).load_weights(
            tmp_path / "shown.weights.h5"
        )
    assert model.optimizer._counts.numpy().tolist() == [1] * 4


def test_half_precision_weights_have_wide_moments():
    """In bfloat16, adding a thousandth to a mean of squares that is near 1 changes nothing."""
    layer = layers.Dense(1, use_bias=False, dtype="bfloat16", kernel_initializer="zeros")
    model = keras.Sequential([keras.Input((1,)), layer])
    plan = Plan(lr=1, optimizer={"rmsprop": {"alpha": 0.999}})
    optimizer = lrplan.keras.optimizer(model, plan)
    for grad in [32.0] + [2.0] * 30:
        layer.kernel.assign([[0.0]])
        optimizer.apply([keras.ops.full((1, 1), grad, "bfloat16")])
    squares = 1.024 * 0.999**30 + 4 * (1 - 0.999**30)
    assert float(layer.kernel.numpy()[0, 0]) == close(-2 / squares**0.5, rel=2**-8)
