"""`monitor=` in every binding, against weights that are copied by hand around an update."""

import warnings

import numpy as np
import pytest
from bindings import BINDINGS
from formulas import figures
from helpers import close, one_warning, refused

from lrplan import Plan

PLAN = Plan(
    lr=0.1,
    schedule={"warmup": 4},
    rules=[
        {"match": "late", "frozen_until": 3},
        {"match": "matrix", "optimizer": "muon", "weight_decay": 0.1},
        {"match": "large", "optimizer": "sgd", "lr": 1e-3},
    ],
)
RANDOM = np.random.default_rng(0)
START = {
    "late": np.float32([1, 2, 3]),
    "matrix": RANDOM.normal(size=(2, 3)).astype("float32"),
    "large": np.float32([1e9, 1e9, 1e-3]),  # whose first two elements no update changes
    "zero": np.zeros(3, "float32"),
}


@pytest.fixture(params=BINDINGS)
def bind(request):
    return BINDINGS[request.param]


def grads_at(step):
    random = np.random.default_rng(step)
    grads = {name: random.normal(size=w.shape).astype("float32") for name, w in START.items()}
    return grads | {"large": np.float32([0, 1, 1])}


def test_every_figure_and_no_effect_on_the_weights(bind):
    bound, plain = bind(PLAN, START, monitor=3), bind(PLAN, START)
    assert bound.run.stats() == {}
    for step in range(5):
        before, grads = bound.weights(), grads_at(step)
        rates = {name: bound.run.lr(name) for name in START}
        for each in (bound, plain):
            each.update(grads)
        if step % 3 == 0:
            grads["late"] *= step >= 3
            expected = {
                name: {"step": step, "lr": rates[name], **figures(before[name], grads[name], after)}
                for name, after in bound.weights().items()
            }
        run = bound.run
        assert run.stats(by="parameter") == {n: close(own, 1e-5) for n, own in expected.items()}
        assert run.logs()["update_ratio/matrix"] == close(expected["matrix"]["update_ratio"], 1e-5)
        assert run.logs()["learning_rate/matrix"] == close(rates["matrix"])
    assert run.stats()["large"]["stalled"] == 0.5
    assert plain.run.stats() == {}
    for name, weight in plain.weights().items():
        np.testing.assert_array_equal(bound.weights()[name], weight)
    bound.adjust(lambda run: run.scale(0.5))
    assert bound.run.stats() == run.stats()


def sgd(bind, *names, **keywords):
    weights = {name: np.ones(2, "float32") for name in names}
    return bind({"optimizer": "sgd", "lr": 0.25}, weights, **keywords)


def update(bound, **grads):
    bound.update({name: np.full(2, grad, "float32") for name, grad in grads.items()})


@pytest.mark.parametrize(("then", "now"), [(None, 1), (1, None)])
def test_a_checkpoint_loads_with_monitoring_on_or_off(bind, then, now):
    update(first := sgd(bind, "w", monitor=then), w=1)
    (second := sgd(bind, "w", monitor=now)).load(first.save())
    assert (second.run.step, second.run.stats()) == (1, {})
    update(second, w=2)
    assert [own["update_rms"] for own in second.run.stats().values()] == ([0.5] if now else [])


@pytest.mark.parametrize("read", ["after each update", "at the end"])
def test_one_warning_names_a_layer_that_gets_no_gradient(bind, read):
    bound = sgd(bind, "cut", "fine", monitor=1)
    with one_warning('"cut"', "no gradient", category=UserWarning):
        for step in range(6):
            update(bound, cut=0, fine=1)
            if read == "after each update" or step == 5:
                bound.run.stats()


def test_a_layer_that_trains_between_the_measured_updates_is_not_warned_of(bind):
    bound = sgd(bind, "expert", "fine", monitor=2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", UserWarning)
        for step in range(7):
            update(bound, expert=step % 2, fine=1)
            stats = bound.run.stats(by="parameter")
    assert (caught, stats["expert"]["grad_rms"]) == ([], 0)


def test_monitor_is_a_number_of_updates(bind):
    with refused("monitor", "number of updates"):
        sgd(bind, "w", monitor="val_loss")
