"""What every binding must do, judged by the weights that its updates move."""

import numpy as np
import pytest
from bindings import BINDINGS, Torch
from helpers import close, one_warning, reference, refused

from lrplan import Plan

SHAPES = {
    "embed.weight": (5, 3),
    "blocks.0.fc.weight": (3, 3),
    "blocks.0.fc.bias": (3,),
    "blocks.1.fc.weight": (3, 3),
    "blocks.1.fc.bias": (3,),
    "head.weight": (2, 3),
}
RICH = Plan(
    lr=0.05,
    weight_decay={"linear": {"start": 0.1, "to": 0.3}},
    schedule=[{"warmup": 3}, {"cosine": {"to": 0.1}}],
    layer_decay=0.7,
    rules=[
        {"match": "embed", "frozen_until": 4, "schedule": [{"warmup": 2}, "linear"]},
        {"match": "blocks.0.fc.bias", "frozen": True},
        {"kind": "bias", "wd_mult": 0},
    ],
)
RISING = {"linear": {"start": 0, "to": 0.9}}
OPTIMIZERS = [
    {"optimizer": "sgd"},
    {"optimizer": {"sgd": {"momentum": 0.9, "dampening": 0.2}}},
    {"optimizer": {"sgd": {"momentum": RISING, "nesterov": True}}},
    {"optimizer": "adam"},
    {"optimizer": {"amsgrad": {"beta2": 0.5}}},
    {"optimizer": {"adamw": {"beta1": RISING, "eps": 1e-3}}},
    {"optimizer": "rmsprop"},
    {"optimizer": {"rmsprop": {"momentum": 0.5, "alpha": 0.9}}},
    {"optimizer": "lars", "trust": {"coefficient": 0.5}},
    {"optimizer": "lamb", "trust": {"max": 1.1}},
    {"optimizer": "adamw", "trust": {"coefficient": 1, "min": 0.7, "decay_in_gradient": True}},
]


@pytest.fixture(params=BINDINGS)
def bind(request):
    return BINDINGS[request.param]


def arrays(seed, names=SHAPES):
    return {
        name: np.random.default_rng([seed, *name.encode()])
        .normal(size=SHAPES.get(name, 3))
        .astype("float32")
        for name in names
    }


def ones(*names):
    return {name: np.ones(1, "float32") for name in names}


def train(bound, steps):
    for step in steps:
        bound.update(arrays(step + 1, bound.weights()))
    return bound.weights()


def moves(bound):
    """How far one update with gradients of 1 moves each weight."""
    before = bound.weights()
    bound.update({name: np.ones_like(weight) for name, weight in before.items()})
    return {name: float((before[name] - w).mean()) for name, w in bound.weights().items()}


def assert_same(one, other, tolerance=0):
    assert one.keys() == other.keys()
    for name in one:
        np.testing.assert_allclose(one[name], other[name], tolerance, tolerance, err_msg=name)


@pytest.mark.parametrize("keys", OPTIMIZERS, ids=str)
@pytest.mark.parametrize("other", [name for name in BINDINGS if name != "torch"])
def test_the_same_plan_and_gradients_give_the_same_weights_as_in_torch(other, keys):
    ours, torchs = (each(RICH.replace(**keys), arrays(0), 10) for each in (BINDINGS[other], Torch))
    assert_same(train(ours, range(10)), train(torchs, range(10)), 1e-5)
    assert ours.run.trust_ratios() == close(torchs.run.trust_ratios(), rel=1e-4)


@reference("conformance/reference/updates.json")
def test_the_weights_that_the_real_system_gave(bind, case):
    start, grads = (
        {n: np.float32(p[key]) for n, p in case["params"].items()} for key in ("init", "grad")
    )
    bound = bind(case["plan"], start)
    for step in range(5):
        bound.update(grads)
        assert_same(bound.weights(), {n: w[step] for n, w in case["weights"].items()}, 1e-5)


def test_each_update_applies_the_rate_that_the_run_reported(bind):
    bound = bind(RICH.replace(optimizer="sgd", weight_decay=None, lr=1), arrays(0), 8)
    for step in range(8):
        reported = {name: bound.run.lr(name) for name in SHAPES}
        assert moves(bound) == pytest.approx(reported, abs=1e-6)
        assert bound.run.step == step + 1


def test_the_first_update_of_a_warmup_is_not_wasted(bind):
    bound = bind({"optimizer": "sgd", "lr": 0.1, "schedule": {"warmup": 4}}, ones("w"))
    bound.update(ones("w"))
    assert bound.weights()["w"] == close([0.975], rel=1e-6)


@pytest.mark.parametrize("rule", [{"frozen": True}, {"lr_mult": 0}])
def test_only_what_is_trained_moves(bind, rule):
    bound = bind({"optimizer": "sgd", "lr": 0.1, "rules": [{"match": "b", **rule}]}, ones("a", "b"))
    assert moves(bound) == close({"a": 0.1, "b": 0}, rel=1e-6)


def test_frozen_is_bit_identical_and_a_thaw_gets_adams_first_step(bind):
    plan = Plan(lr=0.1, weight_decay=0.5, rules=[{"match": "a", "frozen_until": 5}])
    start = {"a": np.float32([-0.0, 1]), "b": np.float32([1, 1])}
    bound = bind(plan, start)
    for _ in range(5):
        bound.update({"a": np.float32([np.nan, 3]), "b": np.float32([1, 1])})
    assert bound.weights()["a"].tobytes() == start["a"].tobytes()
    bound.update({"a": np.float32([2, 2]), "b": np.float32([1, 1])})
    assert bound.weights()["a"] == close([-0.1, 0.85], rel=1e-5)


@pytest.mark.parametrize("optimizer", ["lars", "lamb"])
def test_zero_weights_learn_and_zero_norms_give_no_nan(bind, optimizer):
    zero, one = np.zeros(2, "float32"), np.ones(2, "float32")
    plan = {"lr": 0.1, "optimizer": optimizer, "rules": [{"match": "exempt", "trust": False}]}
    bound = bind(plan, {"new": zero, "idle": one, "dead": zero, "exempt": 9 * one})
    bound.update({"new": one, "idle": zero, "dead": zero, "exempt": one})
    assert_same(
        bound.weights(), {"new": -0.1 * one, "idle": one, "dead": zero, "exempt": 8.9 * one}, 1e-5
    )
    assert bound.run.trust_ratios() == {"new": 1, "idle": 1, "dead": 1}


def test_adjustments_reach_the_weights(bind):
    bound = bind(
        {"optimizer": "sgd", "lr": 0.5, "plateau": {"patience": 0, "factor": 0.5}}, ones("a", "b")
    )
    bound.adjust(lambda run: run.scale(0.5, match="a"))
    assert moves(bound) == {"a": 0.25, "b": 0.5}
    bound.adjust(lambda run: run.set_lr(1))
    assert moves(bound) == {"a": 0.5, "b": 1}
    bound.adjust(lambda run: run.observe(1))
    bound.adjust(lambda run: run.observe(2))
    assert moves(bound) == {"a": 0.25, "b": 0.5}
    assert [bound.run.lr("a", step) for step in range(3)] == [0.25, 0.5, 0.25]


@pytest.mark.parametrize(
    ("handover", "rates"),
    [
        ({"on_change": "follow"}, [0.25, 0.140625]),
        ({"on_change": "continue"}, [0.5, 0.28125]),
        ({"on_change": "restart"}, [1, 0.5625]),
        ({"blend": 2}, [0.5, 0.3203125]),
    ],
    ids=str,
)
def test_a_new_plan_reaches_the_weights(bind, handover, rates):
    plan = Plan(optimizer="sgd", lr=1, schedule="linear")
    bound = bind(plan, ones("w"), 8)
    earlier = [moves(bound) for _ in range(4)]
    bound.change(plan.replace(schedule={"polynomial": {"power": 2}}, **handover))
    assert [moves(bound)["w"] for _ in rates] == close(rates, rel=1e-5)
    assert [bound.run.lr("w", s) for s in range(4)] == close([m["w"] for m in earlier])


@pytest.mark.parametrize("optimizer", ["adamw", "lars"])
def test_a_preempted_run_ends_bit_identical(bind, optimizer):
    def finish(stops):
        bound = bind(plan, arrays(0), 10)
        for step in range(10):
            if step == 3:
                bound.adjust(lambda run: run.scale(0.3, match="blocks.1"))
            if step in stops:
                saved, bound = bound.save(), bind(plan, bound.weights(), 10)
                bound.load(saved)
            train(bound, [step])
        return bound.weights()

    plan = RICH.replace(optimizer=optimizer)
    assert_same(finish({0, 2, 6}), finish(set()))


def test_on_resume_state_follows_names_and_rates_follow_the_plan(bind):
    plan = Plan(optimizer={"sgd": {"momentum": 0.5}}, lr=1)
    first = bind(plan, ones("a", "b", "gone"))
    first.update({"a": np.float32([1]), "b": np.float32([2]), "gone": np.float32([3])})
    second = bind(plan.replace(lr=0.5, rules=[{"match": "b", "lr_mult": 2}]), ones("c", "b", "a"))
    with one_warning("lr: 1 -> 0.5", 'fresh: "c"', '"gone"'):
        second.load(first.save())
    assert moves(second) == {"a": 0.75, "b": 2, "c": 0.5}
    assert second.run.step == 2


def test_a_state_that_does_not_fit_is_refused_and_changes_nothing(bind):
    bound, untouched = (bind({"lr": 0.1}, ones("w")) for _ in range(2))
    for other, part in [
        (bind({"lr": 0.1}, {"w": np.ones(2, "float32")}), '"w"'),
        (bind({"lr": 0.1, "optimizer": "rmsprop"}, ones("w")), "rmsprop"),
    ]:
        moves(other)
        with refused(part):
            bound.load(other.save())
    assert (bound.run.step, moves(bound)) == (0, moves(untouched))


def test_no_trust_ratio_is_reported_once_trust_is_off(bind):
    plan = Plan(lr=0.1, optimizer="sgd", trust=True)
    bound = bind(plan, ones("a", "b"))
    bound.update(ones("a", "b"))
    bound.change(plan.replace(rules=[{"match": "a", "trust": False}]))
    bound.update(ones("a", "b"))
    assert list(bound.run.trust_ratios()) == ["b"]


def test_depths_thaw_in_turn_warm_up_and_freeze_again(bind):
    names = ("embed.weight", "blocks.0.fc.weight", "blocks.1.fc.weight", "head.weight")
    plan = Plan(
        lr=1,
        optimizer="sgd",
        thaw={"every": 2, "warmup": 2},
        layer_decay={"factor": 1, "layers": "blocks.*"},
        rules=[{"depth": 0, "frozen_after": 3}, {"depth": "3..", "frozen": True}],
    )
    bound, moves = bind(plan, ones(*names)), []
    for step in range(6):
        if step == 3:
            saved, bound = bound.save(), bind(plan, bound.weights())
            bound.load(saved)
        before = bound.weights()
        bound.update(ones(*names))
        moves.append([float((before[name] - bound.weights()[name])[0]) for name in names])
    assert np.transpose(moves).tolist() == [
        [0, 0, 0, 0, 0, 0],
        [0, 0, 0, 0, 0.5, 1],
        [0, 0, 0.5, 1, 1, 1],
        [0.5, 1, 1, 0, 0, 0],
    ]
