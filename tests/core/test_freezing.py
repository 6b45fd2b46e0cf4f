"""Selecting by depth, thawing by depth, freezing again, and settings that can have no effect."""

import pytest
from helpers import blocks, close, one_warning, refused, saved, shapes

from lrplan import Param, Plan, Run, tools

MODEL = shapes("embed.weight", *blocks(4), "head.weight")
LAYERS = ["head", "blocks.3", "blocks.2", "blocks.1", "blocks.0", "embed"]  # by depth


def rates(run, step=None):
    return [run.lr(layer, step) for layer in LAYERS]


@pytest.mark.parametrize(
    ("depth", "frozen"),
    [
        (2, [2]),
        ("2", [2]),
        ("0..2", [0, 1, 2]),
        ("3..", [3, 4, 5]),
        (" ..1", [0, 1]),
        ([0, "4 .. 9"], [0, 4, 5]),
    ],
)
@pytest.mark.parametrize("decay", [None, 0.5, {"factor": 1, "layers": "blocks.*"}])
def test_depth_selects_by_layer_decays_numbering(depth, frozen, decay):
    plan = Plan(lr=1, layer_decay=decay, rules=[{"depth": depth, "frozen": True}])
    factor = 0.5 if decay == 0.5 else 1
    assert rates(Run(plan, MODEL)) == [0 if k in frozen else factor**k for k in range(6)]
    assert Plan(**plan.to_dict()) == plan


def test_depth_combines_with_other_selectors_and_labels_its_groups():
    run = Run({"lr": 1, "rules": [{"depth": "3..", "kind": "bias", "lr_mult": 2}]}, MODEL)
    assert run.rates() == {"default": 1, "bias_depth_3_up": 2}
    assert "depth       4" in run.explain("blocks.0.fc.bias")


@pytest.mark.parametrize(
    ("depth", "says"),
    [
        (-1, "no depth"),
        (1.5, "no depth"),
        (True, "no depth"),
        ("..", "no depth"),
        ("1-3", "no depth"),
        ("3..1", '"1..3"'),
        (9, "0 to 5"),
    ],
)
def test_a_depth_that_is_none_is_a_mistake(depth, says):
    with refused("rule 1", says):
        Run({"lr": 1, "rules": [{"depth": depth, "frozen": True}]}, MODEL)


@pytest.mark.parametrize("keys", [{"thaw": 3}, {"rules": [{"depth": 0, "lr_mult": 2}]}])
def test_depth_that_cannot_be_known_is_refused_until_the_stack_is_named(keys):
    model = shapes("a.weight", "b.weight", "c.weight")
    with refused("layers"):
        Run({"lr": 1, **keys}, model)
    named = {"factor": 1, "layers": ["a", "b"], "after": "c"}
    assert Run({"lr": 1, "layer_decay": named, **keys}, model).lr("c", 9) in (1, 2)


def test_role_selects_embeddings_and_matrices_only():
    rules = [{"role": "Hidden", "lr_mult": 2}, {"role": ["input", "output"], "lr_mult": 3}]
    run = Run({"lr": 1, "rules": rules}, MODEL)
    assert run.rates() == {"input_output": 3, "hidden": 2, "default": 1}
    assert [run.lr(name) for name in ("embed", "fc.weight", "fc.bias", "head")] == [3, 2, 1, 3]
    assert "role        output" in run.explain("head")
    with refused("rule 1", "is no role", '"hidden"'):
        Plan(lr=1, rules=[{"role": "hiden", "lr": 1}])


def test_frozen_after_combines_with_frozen_until_from_another_rule():
    rules = [
        {"match": "head", "frozen_until": 2},
        {"match": ["head", "embed"], "frozen_after": "50%"},
    ]
    run = Run({"lr": 1, "weight_decay": 0.1, "rules": rules}, MODEL, 10)
    assert [run.lr("head", step) for step in range(7)] == [0, 0, 1, 1, 1, 0, 0]
    assert [run.weight_decay("embed", step) for step in (0, 4, 5, 99)] == [0.1, 0.1, 0, 0]
    assert "frozen from update 5" in str(run)
    assert "from update 5, from rule 2" in run.explain("head")
    run.advance(6)
    assert sorted(run.rates().values()) == [0, 0, 1]


@pytest.mark.parametrize("every", [3, "1 epoch", "10%"])
def test_thaw_moves_depth_k_from_k_times_every(every):
    run = Run({"lr": 1, "thaw": {"every": every}}, MODEL, 30, updates_per_epoch=3)
    for step in range(20):
        assert rates(run, step) == [float(step >= 3 * k) for k in range(6)]
    assert "until update 6, from the plan's thaw, at depth 2" in run.explain("blocks.2.fc.bias")


def test_thaws_do_not_gather_rounding():
    run = Run({"lr": 1, "thaw": "0.5 epochs"}, MODEL, updates_per_epoch=5)
    assert (run.lr("embed", 12), run.lr("embed", 13)) == (0, 1)


def test_a_thaws_warmup_multiplies_the_schedule_and_may_outlast_the_run():
    plan = {"lr": 2, "schedule": "linear", "layer_decay": 0.5, "thaw": {"every": 3, "warmup": 4}}
    run = Run(plan, MODEL, 16)
    for step in range(16):
        ramps = [min(max(step - 3 * k + 1, 0) / 4, 1) for k in range(6)]
        wanted = [2 * 0.5**k * (1 - step / 16) * ramps[k] for k in range(6)]
        assert rates(run, step) == close(wanted)
    assert "x 0.5, the warmup from update 3" in run.explain("blocks.3.fc.bias", 4)


def test_a_rules_own_freezing_wins_over_thaw():
    rules = [
        {"match": "embed", "frozen": False},
        {"match": "head", "frozen_until": 1},
        {"match": "blocks.3", "frozen": True},
        {"match": "blocks.2", "frozen_after": 12},
    ]
    run = Run({"lr": 1, "thaw": {"every": 5, "warmup": 2}, "rules": rules}, MODEL)
    assert rates(run, 1) == [1, 0, 0, 0, 0, 1]
    assert [run.lr("blocks.2", step) for step in range(9, 13)] == [0, 0.5, 1, 0]
    assert run.lr("blocks.3", 99) == 0


def test_all_of_it_survives_a_resume_and_shows_in_a_difference():
    plan = Plan(lr=1, thaw={"every": 2, "warmup": 3}, rules=[{"depth": 0, "frozen_after": 7}])
    run = Run(plan, MODEL)
    run.advance(5)
    (resumed := Run(plan, MODEL)).load_state_dict(saved(run))
    assert [rates(resumed, step) for step in range(14)] == [rates(run, step) for step in range(14)]
    difference = tools.diff(run, plan.replace(thaw=1))
    assert difference.changes == ["thaw: {every: 2, warmup: 3} -> {every: 1}"]
    assert difference.rates["embed.weight"] == (0, 1)


PARTLY_FROZEN = [Param("body.weight", (2, 2), frozen=True), Param("head.weight", (2, 2))]


@pytest.mark.parametrize(
    ("keys", "says"),
    [
        ({"rules": [{"match": "head", "wd_mult": 2}]}, "a weight decay of 0"),
        ({"rules": [{"match": "body", "lr_mult": 2}]}, "lr_mult in vain"),
        ({"rules": [{"match": "body", "lr": 2}]}, "frozen before the plan was bound"),
        ({"rules": [{"match": "body", "schedule": {"warmup": 3}}]}, "schedule in vain"),
        ({"rules": [{"match": "body", "frozen": False}]}, "will thaw nothing"),
        ({"freeze_stats": True}, "no normalisation layer"),
    ],
)
def test_a_setting_that_can_have_no_effect_warns(keys, says):
    with one_warning(says, category=UserWarning):
        Run({"lr": 1, **keys}, PARTLY_FROZEN)
    run = Run({"lr": 1}, PARTLY_FROZEN)
    with one_warning(says, category=UserWarning):
        run.change({"lr": 1, **keys})


def test_freezing_again_before_the_thaw_warns():
    rules = [{"match": "embed", "frozen_until": 5, "frozen_after": 5}]
    with one_warning("frozen_after in vain", category=UserWarning):
        run = Run({"lr": 1, "rules": rules}, MODEL)
    assert [run.lr("embed", step) for step in (4, 5, 6)] == [0, 0, 0]


@pytest.mark.parametrize(
    "rule",
    [
        {"match": "body", "wd_mult": 0},
        {"match": "body", "lr_mult": 0},
        {"match": "body", "frozen": True},
        {"match": "body", "lr_mult": 2, "optional": True},
        {"match": ["body", "head"], "lr_mult": 1},
    ],
)
def test_a_rule_that_gets_what_it_asks_for_does_not(rule):
    assert Run({"lr": 1, "rules": [rule]}, PARTLY_FROZEN).lr("head") == 1


def test_a_selector_that_is_none_in_a_mapping_warns():
    with one_warning("`match` is None", category=UserWarning):
        Plan(lr=1, rules=[{"match": None, "lr_mult": 0.1}])
