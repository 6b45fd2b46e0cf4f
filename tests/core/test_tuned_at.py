"""Carrying a plan to another width and batch."""

import re

import pytest
from helpers import close, one_warning, refused, saved

from lrplan import Plan, Run


def gpt(width, inner=4, count=2):
    block = {
        "norm.weight": (width,),
        "up.weight": (inner * width, width),
        "up.bias": (inner * width,),
    }
    block["down.weight"] = (width, inner * width)
    blocks = {f"blocks.{i}.{name}": shape for i in range(count) for name, shape in block.items()}
    return {"embed.weight": (100, width), **blocks, "head.weight": (100, width)}


def peaks(run):
    names = ("embed", "blocks.0.norm", "blocks.0.up.bias", "blocks.0.up.weight", "head")
    return [run.lr(name) for name in names], [run.weight_decay(name) for name in names]


@pytest.mark.parametrize(
    ("optimizer", "hidden", "head", "decoupled"),
    [
        ("adamw", 1 / 4, 1 / 4, True),
        ("adam", 1 / 4, 1 / 4, False),
        ("amsgrad", 1 / 4, 1 / 4, False),
        ("muon", 1 / 2, 1 / 4, True),
        ({"muon": {"scale": "original"}}, 1, 1 / 4, True),
    ],
)
def test_width(optimizer, hidden, head, decoupled):
    plan = {"lr": 1, "weight_decay": 1, "optimizer": optimizer, "tuned_at": {"width": 16}}
    rates, decays = peaks(Run(plan, gpt(64)))
    assert rates == close([1, 1, 1, hidden, head])
    assert decays == close([1 / rate if decoupled else 1 for rate in rates])
    assert peaks(Run(plan, gpt(16))) == ([1] * 5, [1] * 5)


def test_it_scales_a_rules_own_rate_and_a_scheduled_decay_and_explains_itself():
    rule = {"match": "head", "lr": 8, "weight_decay": {"linear": {"start": 1, "to": 0}}}
    plan = {"lr": 1, "rules": rule, "tuned_at": {"width": 16, "tokens_per_update": 100}}
    run = Run(plan, gpt(32), total=10, tokens_per_update=900)
    assert (run.lr("head"), run.weight_decay("head", 5)) == close((8 / 2 * 3, 0.5 * 2))
    assert re.search(r"width +x 0.5, from tuned_at.*\n +batch +x 3, from", run.explain("head"))


@pytest.mark.parametrize(
    "keys", [{"optimizer": "sgd"}, {"optimizer": "lamb"}, {"optimizer": "rmsprop"}, {"trust": True}]
)
def test_width_is_refused_where_no_rule_is_known(keys):
    with refused("tuned_at.width", "has no rule for"):
        Run({"lr": 1, "tuned_at": {"width": 16}, **keys}, gpt(32))


def test_the_width_of_a_plain_network_is_the_size_that_all_layers_have():
    model = {"a.weight": (32, 9), "b.weight": (32, 32), "c.weight": (10, 32)}
    assert Run({"lr": 1, "tuned_at": {"width": 16}}, model).lr("b") == 0.5


@pytest.mark.parametrize(
    "model",
    [
        {"a.weight": (64, 9), "b.weight": (32, 64), "c.weight": (10, 32)},
        {f"text.{k}": v for k, v in gpt(32).items()}
        | {f"image.{k}": v for k, v in gpt(48).items()},
        gpt(32) | {k: v for k, v in gpt(64).items() if k.startswith("blocks.1")},
    ],
)
def test_an_unclear_width_must_be_given(model):
    with refused("unclear", "model_width"):
        Run({"lr": 1, "tuned_at": {"width": 16}}, model)
    run = Run({"lr": 1, "tuned_at": {"width": 16, "model_width": 64}}, model)
    assert set(run.rates().values()) == {1, 0.25}


def test_the_power_of_the_batch_goes_by_each_layers_optimizer():
    rules = [{"match": "head", "optimizer": "lars"}, {"match": "embed", "optimizer": "sgd"}]
    for power, expected in ((None, [4, 2, 2, 2, 4]), (0.25, [2**0.5] * 5), (0, [1] * 5)):
        tuned_at = {"samples_per_update": 8, "power": power}
        plan = {"lr": 1, "weight_decay": 1, "rules": rules, "tuned_at": tuned_at}
        rates, decays = peaks(Run(plan, gpt(8), samples_per_update=32))
        assert (rates, decays) == (close(expected), [1] * 5)
    with refused("tuned_at.samples_per_update", "samples_per_update="):
        Run(plan, gpt(8), tokens_per_update=32)


@pytest.mark.parametrize("resumed", [False, True])
@pytest.mark.parametrize("on_change", ["follow", "continue"])
@pytest.mark.parametrize("total", [100, "800 samples"])
def test_a_new_batch_is_followed_and_adjustments_stay(on_change, total, resumed):
    plan = Plan(lr=1, schedule="linear", total=total, on_change=on_change)
    plan = plan.replace(tuned_at={"samples_per_update": 8}, plateau={"patience": 0, "factor": 0.5})
    run = Run(plan, gpt(8), samples_per_update=8)
    run.advance(20)
    run.scale(0.1, "head")
    for metric in (1, 2):
        run.observe(metric)
    assert (run.lr("embed"), run.lr("head")) == close((0.4, 0.04))
    if resumed:
        state, run = saved(run), Run(plan, gpt(8), samples_per_update=32)
        with one_warning("samples_per_update: 8 -> 32", "0.4 -> 0.8"):
            run.load_state_dict(state)
    else:
        run.change(samples_per_update=32)
    half_way = (20 + run.total) // 2
    assert (run.lr("embed"), run.lr("head"), run.lr("head", half_way)) == close((0.8, 0.08, 0.04))
    assert run.lr("embed", 19) == close(0.81)


def test_continue_passes_through_the_rate_that_the_new_batch_gives():
    plan = {"lr": 1, "schedule": "linear", "tuned_at": {"samples_per_update": 8}}
    run = Run({**plan, "on_change": "continue"}, gpt(8), total=100, samples_per_update=8)
    run.advance(50)
    run.change(total=200, samples_per_update=32)
    assert (run.lr("head"), run.lr("head", 125)) == close((1.0, 0.5))


def test_editing_tuned_at_is_a_change_of_peak():
    plan = Plan(lr=1, tuned_at={"samples_per_update": 8})
    run = Run(plan, gpt(8), samples_per_update=8)
    run.scale(0.1)
    edited = plan.replace(tuned_at={"samples_per_update": 2})
    with refused("continue cannot be honoured", "from 1 to 2"):
        run.change(edited.replace(on_change="continue"))
    run.change(edited)
    assert run.lr("head") == 2


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({}, "says nothing"),
        ({"model_width": 8}, "needs `width`"),
        ({"width": 8, "power": 1}, "needs a batch"),
        ({"samples_per_update": 8, "tokens_per_update": 8}, "has both"),
        ({"batch_size": 8}, "Write `samples_per_update`"),
        ({"width": 0}, "tuned_at.width"),
        (256, "keys and values"),
    ],
)
def test_mistakes(keys, said):
    with refused(said):
        Plan(lr=1, tuned_at=keys)
