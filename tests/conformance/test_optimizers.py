"""An optimizer per rule, and Muon, in every binding."""

import numpy as np
import pytest
from bindings import BINDINGS, Torch
from formulas import muon
from helpers import close, one_warning, refused

from lrplan import Plan

SHAPES = {
    "embed.weight": (5, 3),
    "blocks.0.fc.weight": (6, 3),
    "blocks.0.fc.bias": (6,),
    "blocks.1.fc.weight": (3, 6),
    "blocks.1.fc.bias": (3,),
    "head.weight": (2, 3),
}
HIDDEN = ["blocks.0.fc.weight", "blocks.1.fc.weight"]
RISING = {"linear": {"start": 0.2, "to": 0.9}}
MUON = Plan(lr=0.05, weight_decay=0.1, optimizer="muon")
MIXED = Plan(
    lr=0.05,
    total=8,
    weight_decay=0.1,
    schedule=[{"warmup": 2}, {"cosine": {"to": 0.1}}],
    optimizer={"adamw": {"beta2": 0.9}},
    rules=[
        {"match": "blocks.0", "frozen_until": 2},
        {"match": "blocks.1.fc.weight", "trust": {"coefficient": 0.5}},
        {"role": "hidden", "optimizer": {"muon": {"momentum": RISING}}},
        {"match": "embed", "optimizer": {"adamw": {"beta1": RISING, "eps": 1e-2}}},
        {"match": "blocks.0.fc.bias", "optimizer": {"sgd": {"momentum": 0.5, "dampening": 0.3}}},
        {"match": "blocks.1.fc.bias", "optimizer": "rmsprop"},
        {"match": "head", "optimizer": "lamb"},
    ],
)


@pytest.fixture(params=BINDINGS)
def bind(request):
    return BINDINGS[request.param]


def arrays(seed):
    random = np.random.default_rng(seed)
    return {name: random.normal(size=shape).astype("float32") for name, shape in SHAPES.items()}


def train(bound, steps):
    for step in steps:
        bound.update(arrays(step + 1))
    return bound.weights()


def assert_same(one, other, tolerance=0, names=SHAPES):
    for name in names:
        np.testing.assert_allclose(one[name], other[name], tolerance, tolerance, err_msg=name)


@pytest.mark.parametrize(
    "options", [{}, {"momentum": 0.5, "nesterov": False, "ns_steps": 2}], ids=str
)
def test_muon_takes_the_hidden_matrices_and_adamw_the_rest(bind, options):
    moved = train(bind(MUON.replace(optimizer={"muon": options}), arrays(0)), range(3))
    for name in HIDDEN:
        grads = [arrays(step + 1)[name] for step in range(3)]
        np.testing.assert_allclose(
            moved[name], muon(arrays(0)[name], grads, 0.05, 0.1, **options), 0, 1e-5
        )
    adamw = train(Torch(MUON.replace(optimizer="adamw"), arrays(0)), range(3))
    assert_same(moved, adamw, 1e-5, SHAPES.keys() - HIDDEN)


@pytest.mark.parametrize("other", [name for name in BINDINGS if name != "torch"])
def test_a_plan_of_many_optimizers_moves_weights_as_in_torch(other):
    ours, torchs = (each(MIXED, arrays(0)) for each in (BINDINGS[other], Torch))
    assert_same(train(ours, range(8)), train(torchs, range(8)), 1e-5)
    assert ours.run.trust_ratios() == close(torchs.run.trust_ratios(), rel=1e-4)
    assert ours.run.trust_ratios().keys() == {"blocks.1.fc.weight", "head.weight"}


def test_a_preempted_run_of_many_optimizers_ends_bit_identical(bind):
    whole, stopped = bind(MIXED, arrays(0)), bind(MIXED, arrays(0))
    for steps in (range(1), range(1, 4)):
        weights, saved = train(stopped, steps), stopped.save()
        (stopped := bind(MIXED, weights)).load(saved)
    assert_same(train(stopped, range(4, 6)), train(whole, range(6)))


def test_a_change_of_options_keeps_the_moments_and_one_of_algorithm_is_refused(bind):
    def changed(bound):
        train(bound, range(2))
        bound.change(MUON.replace(optimizer={"muon": {"momentum": 0.5, "ns_steps": 3}}))
        return train(bound, range(2, 4))

    assert_same(changed(bound := bind(MUON, arrays(0))), changed(Torch(MUON, arrays(0))), 1e-5)
    with refused("blocks.0.fc.weight", "muon", "on_load"):
        bound.change(MUON.replace(optimizer="adamw"))


@pytest.mark.parametrize(("old", "new"), [("adamw", "muon"), ("muon", "adamw")])
def test_a_parameter_whose_algorithm_changed_resumes_only_with_fresh_moments(bind, old, new):
    first = bind(MUON.replace(optimizer=old), arrays(0))
    weights, saved = train(first, range(2)), first.save()
    with refused("blocks.0.fc.weight", "reset"):
        bind(MUON.replace(optimizer=new), weights).load(saved)
    second = bind(MUON.replace(optimizer=new, on_load={"reset": HIDDEN}), weights)
    with one_warning("fresh moments"):
        second.load(saved)
    moved = train(second, [2])
    assert_same(moved, train(Torch(MUON.replace(optimizer=new), weights), [2]), 1e-5, HIDDEN)
    assert_same(moved, train(first, [2]), 0, SHAPES.keys() - HIDDEN)


def test_a_frozen_matrix_keeps_its_bits_and_a_zero_gradient_gives_no_nan(bind):
    bound = bind(
        MUON.replace(weight_decay=0, rules=[{"match": "blocks.0", "frozen_until": 1}]), arrays(0)
    )
    bound.update({n: np.full(s, np.nan if "0" in n else 0, "float32") for n, s in SHAPES.items()})
    assert_same(bound.weights(), arrays(0))
    for name, weight in train(bound, [0]).items():
        if name in HIDDEN:
            np.testing.assert_allclose(
                weight, muon(arrays(0)[name], [arrays(1)[name]], 0.05), 0, 1e-5
            )


def test_input_axes_says_how_a_kernel_is_read(bind):
    random = np.random.default_rng(0)
    start, grad = (random.normal(size=(2, 3, 7)).astype("float32") for _ in range(2))

    def bound(input_axes):
        options = {"input_axes": input_axes, "scale": "original"}
        return bind(
            {"lr": 1, "rules": [{"kind": "matrix", "optimizer": {"muon": options}}]}, {"x": start}
        )

    (merged := bound([0, 1])).update({"x": grad})
    expected = muon(start.reshape(6, 7).T, [grad.reshape(6, 7).T], 1, scale="original")
    np.testing.assert_allclose(merged.weights()["x"], expected.T.reshape(2, 3, 7), 0, 5e-5)
    for wrong in ([3], [0, 1, 2]):
        with refused("input_axes", '"x"'):
            bound(wrong)
