import copy
import json
import sys

import pytest
from helpers import blocks, close, one_warning, refused, saved, shapes

import lrplan
from lrplan import Plan, Run

PARAMS = shapes("body.w", "head.w")
LINEAR = Plan(lr=1e-3, schedule="linear")


def at(step, plan=LINEAR, total=100, params=PARAMS, **units):
    run = Run(plan, params, total, **units)
    run.advance(step)
    return run


def reloaded(run):
    fresh = Run(run.plan, PARAMS, run.total)
    fresh.load_state_dict(saved(run))
    return fresh


def test_warmup_rises_in_fifths():
    run = at(0, Plan(lr=8e-4, schedule={"warmup": 5}))
    assert [run.lr("body.w", s) for s in range(5)] == close([1.6e-4, 3.2e-4, 4.8e-4, 6.4e-4, 8e-4])


@pytest.mark.parametrize("length", [0, 1])
def test_no_warmup_leaves_the_right_first_rate(length):
    assert at(0, Plan(lr=0.1, schedule=[{"warmup": length}, "hold"])).lr("body") == 0.1
    assert at(0, Plan(lr=[lrplan.warmup(length, 0.1), "hold"])).lr("body") == 0.1


def test_the_last_rate_and_the_next_are_both_readable():
    run = at(4, Plan(lr=1, schedule={"repeat": {"phases": {"cosine": 4}}}))
    assert (run.lr("head", run.step - 1), run.lr("head")) == close((0.1464, 1), rel=1e-3)


def test_a_pattern_is_read_only_if_its_parameters_agree():
    run = at(0)
    run.scale(0.5, "body")
    with refused("body.w", "head.w", "different"):
        run.lr("*.w")
    with refused('"head"'):
        run.lr("haed")
    assert run.weight_decay("*.w") == 0


def test_total_given_twice_must_agree():
    assert Run(LINEAR.replace(total="2 epochs"), PARAMS, 20, updates_per_epoch=10).total == 20
    with refused("total", "100", "200"):
        Run(LINEAR.replace(total=100), PARAMS, 200)


def test_training_past_total_warns_once_and_holds_the_end():
    run = at(100)
    with one_warning("past total", category=UserWarning):
        run.advance()
        run.advance()
    assert run.lr("head") == 0


def test_a_scheduled_momentum_is_checked_before_training():
    with refused("momentum", "below 1"):
        at(0, Plan(lr=1, optimizer={"sgd": {"momentum": {"linear": {"start": 0.5, "to": 2}}}}))


def test_the_table_shows_each_group_and_the_rules_that_decided_it():
    rules = [
        {"name": "[red]x", "match": "<b>", "lr_mult": 0.1},
        {"kind": "bias", "frozen_until": 7},
    ]
    run = Run({"lr": 1e-3, "weight_decay": 0.05, "rules": rules}, shapes("<b>.w", *blocks(12)))
    text = str(run)
    for part in (
        "[red]x",
        "1e-4",
        "0.05",
        "lr by rule 1",
        "blocks.{0..11}.fc.bias",
        "thaws at update 7",
    ):
        assert part in text
    assert "&lt;b&gt;.w" in run._repr_html_()


def test_the_table_of_a_deep_model_is_short_and_narrow():
    lines = str(Run({"lr": 1, "layer_decay": 0.99}, shapes(*blocks(80)))).splitlines()
    assert len(lines) < 20
    assert max(map(len, lines)) <= 80


def test_scale_applies_from_now_on_and_is_recorded():
    run = at(50)
    run.scale(0.5, match="body")
    run.advance(10)
    run.scale(0.1)
    assert [run.lr("body", s) for s in (49, 50, 60)] == close([5.1e-4, 2.5e-4, 2e-5])
    assert run.rates() == close({"default": 4e-5, "default/body": 2e-5})
    assert [(e["step"], e["kind"], e["match"]) for e in run.history] == [
        (50, "scale", "body"),
        (60, "scale", None),
    ]


def test_set_lr_sets_the_highest_and_keeps_the_ratios():
    run = at(50, LINEAR.replace(rules=[{"match": "body", "lr_mult": 0.1}]))
    run.set_lr(1e-2)
    assert (run.lr("head"), run.lr("body"), run.lr("head", 75)) == close((1e-2, 1e-3, 5e-3))


@pytest.mark.parametrize(
    ("step", "act", "part"),
    [
        (2, lambda run: run.set_lr(1e-4), "rises"),
        (100, lambda run: run.set_lr(1e-4), "is 0"),
        (50, lambda run: run.scale(-1), "above 0"),
        (50, lambda run: run.scale(0), "freezes"),
        (50, lambda run: run.scale(float("nan")), "not a number"),
        (50, lambda run: run.scale(1e200, "body"), "compounds"),
        (50, lambda run: run.scale(2, "bdy"), '"body"'),
        (50, lambda run: run.advance(-1), "whole number"),
        (50, lambda run: run.observe(1), "plateau"),
        (50, lambda run: run.change(total=40), "from update 0"),
        (50, lambda run: run.change(run.plan.replace(optimizer="sgd")), "adamw"),
        (
            50,
            lambda run: run.change(run.plan.replace(rules=[{"match": "x", "lr": 1}])),
            "no parameter",
        ),
        (50, lambda run: run.change(run.plan.replace(lr=1, on_change="continue")), "peak"),
        (100, lambda run: run.change(run.plan.replace(on_change="continue"), 200), "is 0"),
        (100, lambda run: run.change(run.plan.replace(on_change="restart")), "ends at 100"),
    ],
)
def test_a_refusal_leaves_the_run_as_it_was(step, act, part):
    run = at(step, LINEAR.replace(schedule=[{"warmup": 10}, "linear"]))
    before = saved(run)
    with refused(part):
        act(run)
    assert saved(run) == before


WARM = Plan(lr=1e-3, schedule=[{"warmup": 10}, "linear"])


@pytest.mark.parametrize(
    ("on_change", "rates"),
    [
        ("follow", [7.5e-4, 3.75e-4]),
        ("continue", [5e-4, 2.5e-4]),
        ("restart", [1e-4, 7.5e-4 / 1.4]),
    ],
)
def test_how_a_new_plan_takes_over(on_change, rates):
    run = at(60, WARM, 110)
    run.change(WARM.replace(on_change=on_change), total=210)
    assert [run.lr("head", s) for s in (60, 135)] == close(rates)
    assert run.lr("head", 59) == close(5.1e-4)


def test_a_later_change_counts_from_the_restart_and_does_not_restart_again():
    run = at(50)
    run.change(LINEAR.replace(on_change="restart"))
    run.advance(25)
    run.change(total=150)
    assert run.lr("head") == close(7.5e-4)
    run.change(LINEAR.replace(lr=1))
    assert run.lr("head") == close(0.75)


def test_blend_moves_from_the_old_rate_which_stays_fixed():
    run = at(50)
    run.scale(0.5)
    run.change(Plan(lr=1e-3, blend=4))
    assert [run.lr("head", s) for s in range(50, 56)] == close(
        [2.5e-4, 3.125e-4, 3.75e-4, 4.375e-4, 5e-4, 5e-4]
    )


def test_a_change_keeps_adjustments_unless_it_changes_the_peak():
    run = at(0, Plan(lr=1))
    run.scale(0.5)
    run.change({"lr": 1, "rules": [{"match": "head", "lr": 2}]})
    assert (run.lr("body"), run.lr("head")) == (0.5, 2)


def test_the_peak_of_an_absolute_schedule_is_its_top():
    plan = Plan(lr=[lrplan.warmup(10, 0.1), "linear"], on_change="continue")
    run = at(55, plan)
    run.scale(0.5)
    with refused("0.1 to 0.01"):
        run.change(plan.replace(lr=[lrplan.warmup(10, 0.01), "linear"]))
    run.change(total=200)
    assert run.lr("head") == close(0.025)
    run.change({"lr": lrplan.hold(start=0.2)})
    assert run.lr("head") == 0.2


def test_a_parameter_thawed_by_a_change_begins_its_own_schedule_then():
    run = at(50, Plan(lr=1, rules=[{"match": "body", "frozen": True}]))
    thawed = Plan(lr=1, rules=[{"match": "body", "schedule": {"warmup": 10}}])
    run.change(thawed)
    run.advance(4)
    run.change(thawed.replace(weight_decay=0.1))
    assert [run.lr("body", s) for s in (49, 50, 54)] == close([0, 0.1, 0.5])


@pytest.mark.parametrize(
    "spec",
    [
        [{"warmup": "10%"}, "cosine", {"hold": "0.5 epochs"}],
        {"exponential": {"factor": 0.5, "every": "1 epoch", "staircase": True}},
        {"piecewise": {"boundaries": ["1 epoch", "7 epochs"], "values": [1, 0.5, 0.1]}},
        {"repeat": {"phases": {"cosine": "1 epoch"}, "stretch": 2}},
        [
            {"repeat": {"phases": {"linear": {"length": "2 epochs", "to": 0.5}}, "times": 3}},
            "linear",
        ],
        {"maximum": {"of": ["linear", {"rsqrt": {"timescale": "1 epoch"}}]}},
    ],
)
def test_a_new_batch_size_keeps_the_position_in_epochs(spec):
    plan = Plan(
        lr=1,
        total="10 epochs",
        schedule=spec,
        rules=[{"match": "body", "frozen_until": "5 epochs"}],
    )
    run = at(100, plan, None, updates_per_epoch=40)
    run.change(updates_per_epoch=80)
    run.advance(40)
    run.change(updates_per_epoch=20)
    steady = Run(plan, PARAMS, updates_per_epoch=20)
    assert (run.step, run.total) == (140, 280)
    for name in PARAMS:
        assert [run.lr(name, 140 + s) for s in range(140)] == close(
            [steady.lr(name, 60 + s) for s in range(140)]
        )


def test_a_new_batch_size_leaves_lengths_in_updates_alone():
    plan = Plan(lr=1, total="1000 samples", schedule=[{"warmup": 20}, "linear"])
    run = at(10, plan, None, samples_per_update=10)
    run.change(samples_per_update=30)
    assert [run.lr("head", s) for s in (10, 19, 30, 40)] == close([0.55, 1, 0.5, 0])


def test_plateau_scales_on_top_of_a_warmup_down_to_its_floor():
    plateau = {"factor": 0.5, "patience": 1, "cooldown": 1, "min_scale": 0.2}
    run = at(0, Plan(lr=1, schedule={"warmup": 100}, plateau=plateau))
    scales = []
    for metric in [3, 2, 2, float("nan"), *[2] * 9]:
        run = reloaded(run)
        run.observe(metric)
        scales.append(run.lr("head") * 100 / (run.step + 1))
        run.advance()
    assert scales == close([1, 1, 1, 0.5, 0.5, 0.5, 0.25, 0.25, 0.25, 0.2, 0.2, 0.2, 0.2])
    assert [entry["kind"] for entry in run.history] == ["scale"] * 3


def test_plateau_sees_that_a_negative_metric_has_stalled():
    run = at(0, Plan(lr=1, plateau={"patience": 0, "mode": "max"}))
    run.observe(-5)
    run.observe(-5)
    assert run.lr("head") == 0.1


def test_endless_adjustments_keep_the_state_bounded_and_recent_rates_exact():
    run, applied, sizes = at(0, total=10**6), [], []
    for step in range(6000):
        run.set_lr(1e-3 * (1 + step % 7), "head" if step % 2 else None)
        applied.append(run.lr("head.w"))
        run.advance()
        if step % 1000 == 999:
            sizes.append(len(json.dumps(run.state_dict())))
    assert max(sizes) < 1.2 * sizes[0]
    for each in (run, copy.deepcopy(run), reloaded(run)):
        assert [each.lr("head.w", s) for s in range(5200, 6000, 9)] == applied[5200::9]
        assert each.history[0]["kind"] == "merged"
        with refused("merged"):
            each.lr("head.w", 10)


def test_an_adjustment_that_interrupts_the_working_out_of_rates_is_not_lost():
    """As a signal handler's does."""
    run, done = Run({"lr": 1}, {"w": ()}), []

    def handler(frame, event, _):
        if event == "return" and frame.f_code.co_name == "_terms" and not done:
            done.append(run.scale(0.5))

    sys.setprofile(handler)
    try:
        run.rates()
    finally:
        sys.setprofile(None)
    assert run.rates() == {"default": 0.5}
