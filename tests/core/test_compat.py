import numpy as np
import pytest
from helpers import close, one_warning, reference, refused, saved, shapes

import lrplan
from lrplan.compat import caffe, caffe2, mxnet, paddle


@reference("core/reference/schedules.json")
def test_the_rates_that_the_real_system_gave(case):
    plan = lrplan.load(lrplan.Plan(lr=case["schedule"]).to_dict())
    run = lrplan.Run(plan, shapes("w"))
    at_ints = [run.lr("w", step) for step in case["updates"]]
    at_an_array = lrplan.schedule(case["schedule"])(np.array(case["updates"]))
    for rates in (at_ints, at_an_array):
        np.testing.assert_allclose(rates, case["rates"], case["rtol"], case["atol"])


@pytest.mark.parametrize(
    ("spec", "step", "rate"),
    [
        (caffe.solver(0.1, "poly", max_iter=10, power=0.5), 50, 0),
        (caffe.solver(0.1, "inv", gamma=1, power=-1), 3, 0.4),
        (caffe.solver(0.1, "sigmoid", gamma=-5, stepsize=10), 10**6, 0),
        (caffe.solver(1, "multistep", gamma=0.5, stepvalue=[15, 6]), 15, 0.5),
        (caffe.solver(1, "multistep", gamma=0.5, stepvalue=[0, 0]), 0, 0.5),
        (caffe.solver(0, "fixed", max_iter=100), 3, 0),
        (caffe2.build_lr(0.1, "poly", power=2), 10**5, 0.1),
        (caffe2.build_lr(1, "cosine", period=4, t_mult=3, lr_shrink=1), 483, 0.5),
        (caffe2.build_lr(1, "cosine", period=4, t_mult=0.5, lr_shrink=1), 100, 0.1),
        (caffe2.build_lr(1, "slope", num_iter_1=2, num_iter_2=4, multiplier_2=1), 7, 3),
        (caffe2.build_lr(1, "cyclical", stepsize=2, max_lr=-0.5), 1, 0.5),
        (caffe2.build_lr(1, "pieceWarmup", n1=5, n2=2, m1=1, m2=2, m3=3), 4, 3),
        (mxnet.FactorScheduler(2, 0, base_lr=0.1), 2, 1e-8),
        (mxnet.PolyScheduler(10, 0.1, 0), 50, 0.1),
        (paddle.exponential_decay(0.1, 41, 0.5, True), 41, 0.05),
        (paddle.exponential_decay(0.1, 5, 0), 0, 0.1),
        (paddle.piecewise_decay([20_000_001], [1, 2]), 20_000_000, 1),
        (paddle.polynomial_decay(1, 1000, 0, cycle=True), 3000, 0),
        (paddle.linear_lr_warmup(0.1, 0, 0, 1), 0, 0.1),
        (paddle.linear_lr_warmup(paddle.noam_decay(64, 10), 4, 0, 1), 0, 0.25),
    ],
    ids=lambda value: repr(value)[:50],
)
def test_edges_without_the_originals_accidents(spec, step, rate):
    assert lrplan.schedule(spec)(step) == close(rate)
    assert lrplan.schedule(spec)(np.array([step])) == close([rate])


@pytest.mark.parametrize(
    ("name", "arguments", "part"),
    [
        ("caffe.solver", {"base_lr": 1, "lr_policy": "stepp"}, '"step"'),
        ("caffe.solver", {"base_lr": 1, "lr_policy": "step"}, "stepsize"),
        ("caffe.solver", {"base_lr": 1, "lr_policy": "inv", "gamma": -0.1, "power": 1}, "update"),
        ("caffe.solver", {"base_lr": -1, "lr_policy": "fixed"}, "base_lr"),
        ("caffe2.build_lr", {"base_learning_rate": 1, "policy": "exp", "gama": 1}, '"gamma"'),
        ("caffe2.build_lr", {"base_learning_rate": 1, "policy": "multistep"}, "policies"),
        ("caffe2.build_lr", {"base_learning_rate": 1, "iter_val": -1}, "iter_val"),
        ("caffe2.build_lr", {"base_learning_rate": 1, "policy": "gate", "multiplier_2": -1}, "-1"),
        (
            "caffe2.build_lr",
            {"base_learning_rate": 1, "policy": "composite"},
            "sub_policy_num_iters",
        ),
        (
            "caffe2.build_lr",
            {"base_learning_rate": 1, "sub_policy_0_polcy": "x"},
            "sub_policy_0_polcy",
        ),
        ("mxnet.FactorScheduler", {"step": 1, "factor": 2}, "factor"),
        ("mxnet.MultiFactorScheduler", {"step": [3, 3]}, "does not rise"),
        ("mxnet.CosineScheduler", {"max_update": 5, "warmup_steps": 5}, "max_update"),
        ("mxnet.PolyScheduler", {"max_update": 5, "warmup_begin_lr": 1}, "warmup_begin_lr"),
        ("paddle.noam_decay", {"d_model": 0, "warmup_steps": 1}, "d_model"),
        ("paddle.piecewise_decay", {"boundaries": [1], "values": [1]}, "2 values"),
    ],
)
def test_what_the_original_could_not_run_is_a_mistake(name, arguments, part):
    with refused(name, part):
        lrplan.schedule({name: arguments})


def test_an_argument_that_the_policy_does_not_read_is_reported():
    with one_warning("fixed", "gamma", category=UserWarning):
        caffe2.build_lr(0.1, gamma=0.5)


def test_a_recipe_is_scaled_by_rules_and_changed_on_resume():
    rules = [{"match": "b", "lr_mult": 2}]
    plan = lrplan.Plan(lr=caffe.solver(0.1, "step", stepsize=2, gamma=0.5), rules=rules)
    run = lrplan.Run(plan, shapes("w", "b"))
    run.advance(2)
    resumed = lrplan.Run(
        plan.replace(lr=mxnet.FactorScheduler(1, 0.5, base_lr=1)), shapes("w", "b")
    )
    with one_warning("caffe.solver", "0.1 -> 0.5"):
        resumed.load_state_dict(saved(run))
    assert (resumed.lr("b", 1), resumed.lr("b")) == (0.2, 0.5)


def test_absolute_rates_are_never_silently_multiplied_by_the_peak():
    recipe = caffe.solver(0.1, "fixed")
    with refused("absolute"):
        lrplan.Plan(lr=0.1, schedule=recipe)
    run = lrplan.Run(
        {"lr": 0.5, "rules": [{"match": "b", "lr": 1, "schedule": recipe}]}, shapes("w", "b")
    )
    assert (run.lr("w"), run.lr("b")) == (0.5, 0.1)


def test_absolute_rates_deep_in_a_schedule_warn_if_a_peak_multiplies_them():
    schedule = lrplan.product(of=[caffe.solver(0.1, "fixed"), lrplan.warmup(5)])
    with one_warning("lr, 0.5, multiplies", category=UserWarning):
        lrplan.Run(lrplan.Plan(lr=0.5, schedule=schedule), shapes("w"))
    assert lrplan.Run(lrplan.Plan(lr=1, schedule=schedule), shapes("w")).lr("w", 9) == 0.1
