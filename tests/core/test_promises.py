"""The promises of docs/resuming.md. For more histories, run `python tests/histories.py 10000`."""

import contextlib
import copy
import json
import random
import warnings
from collections import Counter

import histories
import pytest
from helpers import ROOT, close, one_warning, refused, saved, shapes

from lrplan import Plan, PlanError, Run

PARAMS = shapes("body.w", "head.w")
WARM = [{"warmup": "10%"}, "cosine"]
pytestmark = pytest.mark.filterwarnings("ignore::lrplan.PlanChanged")


def at(step, plan, total=100, **units):
    run = Run(plan, PARAMS, total, **units)
    run.advance(step)
    return run


def resumed(run, plan, total=100, **units):
    fresh = at(0, plan, total, **units)
    fresh.load_state_dict(saved(run))
    return fresh


def ahead(run, count=30):
    return [run.lr(name, run.step + k) for k in range(count) for name in PARAMS]


def test_generated_histories_go_as_the_manual_says():
    tally = Counter()
    for seed in (*range(120), 3672):
        histories.play(seed, tally)
    assert tally["cut short"] < 5
    for move in ("change", "set_lr", "resume", "watch"):
        assert 0 < tally[move, False] < tally[move, True]


@pytest.mark.parametrize("on_change", ["follow", "continue", "restart"])
def test_the_same_total_in_another_unit_moves_nothing_after_a_new_batch_size(on_change):
    plan = Plan(lr=1, schedule=WARM, on_change=on_change)
    run = at(30, plan, "10 epochs", updates_per_epoch=10)
    run.change(updates_per_epoch=20)
    before = ahead(run)
    run.change(total=170)
    assert ahead(run) == before == ahead(resumed(run, plan, "10 epochs", updates_per_epoch=10))
    run.change(updates_per_epoch=5)
    assert run.total == 170


DROP = {"exponential": {"factor": 0.5, "every": "1 epoch"}}


@pytest.mark.parametrize(
    "phase",
    [
        {"repeat": {"phases": {"linear": {"length": "0.25 epochs", "to": 0.2}}, "times": 8}},
        {"repeat": {"length": 35, "phases": {"cosine": "1 epoch"}, "stretch": 2}},
        {"plus": {"length": "3 epochs", "of": [DROP, {"linear": {"to": 0.1}}]}},
        {"product": {"length": 30, "of": [DROP, {"rsqrt": {"timescale": 10}}]}},
    ],
)
def test_a_finished_phase_hands_on_the_level_that_it_did(phase):
    run = at(60, Plan(lr=1, schedule=[phase, "hold"]), "20 epochs", updates_per_epoch=10)
    level = run.lr("head")
    for size in (40, 4, 7):
        run.change(updates_per_epoch=size)
        run.advance()
        assert run.lr("head", run.step + 5) == level


def test_where_units_meet_a_new_batch_size_is_blended_in():
    plan = Plan(lr=1, schedule=[{"linear": {"to": 0.5}}, {"cooldown": 200}])
    run = at(400, plan, "10 epochs", updates_per_epoch=100)
    with one_warning("blended over 100"):
        run = resumed(run, plan, "10 epochs", updates_per_epoch=200)
    steady = at(0, plan, "10 epochs", updates_per_epoch=200)
    assert (run.lr("head"), run.lr("head", 500)) == close((0.75, steady.lr("head", 900)))


def test_curves_that_move_against_each_other_keep_their_position_without_a_blend():
    falls = {"cosine": {"length": "0.5 epochs", "to": 0.5}}
    plan = Plan(
        lr=1, schedule={"product": {"of": [{"warmup": "2 epochs"}, {"repeat": {"phases": falls}}]}}
    )
    run = at(3, plan, "9 epochs", updates_per_epoch=4)
    run.change(updates_per_epoch=8)
    assert ahead(run) == ahead(at(6, plan, "9 epochs", updates_per_epoch=8))


def test_a_batch_size_may_change_during_a_warmup_under_continue():
    run = at(5, Plan(lr=1, schedule=WARM, on_change="continue"), "10 epochs", updates_per_epoch=10)
    run.change(updates_per_epoch=20)
    assert max(ahead(run)) == 1


@pytest.mark.parametrize(
    "schedule",
    [
        {"repeat": {"phases": {"cosine": 1000}}},
        {"repeat": {"phases": {"cosine": 1000}, "stretch": 2}},
        {"piecewise": {"boundaries": [10**7], "values": [0.01, 1]}},
        {
            "product": {
                "of": [[{"hold": {"length": 1000, "start": 0.01}}, {"linear": {"to": 4}}], "linear"]
            }
        },
    ],
)
def test_set_lr_in_a_trough_is_refused_however_far_off_the_peak_is(schedule):
    run = at(990, Plan(lr=1, schedule=schedule), 10**8)
    with refused("would later reach", "scale"):
        run.set_lr(0.5)
    run.set_lr(run.lr("head") / 2)


def test_continue_is_refused_where_it_would_blow_up_a_peak():
    run = at(20, Plan(lr=1, schedule=WARM, on_change="continue"))
    with refused("above its peak", "follow"):
        run.change(total=1000)


def test_continue_keeps_a_thaw_that_has_happened_and_the_ratio_of_one_to_come():
    for until, rates in (("20%", [0.5, 0.5]), (60, [0, 0.5])):
        rules = {"match": "body", "frozen_until": until}
        plan = Plan(lr=1, schedule="linear", on_change="continue", rules=rules)
        run = at(50, plan)
        run.change(total=1000)
        run = resumed(run, plan)
        assert ahead(run, 1) == close(rates)
        assert run.lr("body", 525) == run.lr("head", 525) == close(0.25)


def test_continue_does_not_stop_a_blend_of_ratios_half_way():
    run = at(10, Plan(lr=1, schedule="linear"))
    run.change(run.plan.replace(rules={"match": "body", "lr_mult": 0.1}, blend=10))
    run.advance(5)
    with refused("ratio", "until update 20"):
        run.change(run.plan.replace(on_change="continue"), 200)


def test_continue_says_so_if_layers_that_join_one_schedule_keep_their_rates():
    run = at(50, Plan(lr=1, schedule="linear", rules={"match": "body", "schedule": "hold"}))
    with one_warning("not in the ratio", category=UserWarning):
        run.change(run.plan.replace(rules=None, on_change="continue"))
    assert ahead(run, 1) == close([1, 0.5])


@pytest.mark.parametrize("length", [10, 20])
def test_lengths_are_no_change_of_an_absolute_peak(length):
    def plan(warmup, to=0):
        return {"lr": {"product": {"of": [{"warmup": warmup}, {"cosine": {"start": 2, "to": to}}]}}}

    run = at(50, plan(10))
    run.scale(0.1)
    for new, total in ((plan(length), 200), (plan(length, 0.5), 300)):
        run.change(new, total)
        assert run.lr("head") == close(0.1 * at(50, new, total).lr("head"))


def test_each_live_change_outlasts_a_resume_that_gives_something_else():
    plan = Plan(lr=1, schedule="linear", total=100)
    run = at(50, plan, None, samples_per_update=8)
    run.change(plan.replace(lr=3, total=200), samples_per_update=16)
    assert resumed(run, plan, None, samples_per_update=4).lr("head") == close(2.25)
    assert resumed(run, plan.replace(total=500), None, samples_per_update=8).lr("head") == close(
        2.7
    )
    edited = resumed(run, plan.replace(lr=2), None, samples_per_update=8)
    assert edited.history[-1]["changes"] == ["lr: 3 -> 2"]
    edited.change(edited.plan.replace(lr=4))
    assert edited.total == 200


def test_a_call_restarts_the_same_plan_but_not_each_time_that_its_script_starts():
    plan = Plan(lr=1, schedule={"warmup": 10}, on_change="restart")
    run = at(20, plan)
    for _ in range(2):
        run.change(plan)
        assert run.lr("head") == 0.1
        run.advance(20)
    run = resumed(run, plan)
    with one_warning("repeat the call", category=UserWarning):
        run.change(plan)
    assert run.lr("head") == 1
    run.change(plan)
    assert run.lr("head") == 0.1


def test_the_floor_of_a_plateau_holds_for_each_layer():
    plan = Plan(lr=1, plateau={"factor": 0.5, "patience": 0, "min_scale": 0.25})
    run = at(0, plan)
    for own, lr in ((1, 1), (4, 1), (4, 2)):
        run.change(plan.replace(lr=lr, rules={"match": "head", "lr": own}))
        for _ in range(4):
            run.observe(1)
            run = resumed(run, plan)
        assert ahead(run, 1) == [lr / 4, own / 4]


@pytest.mark.parametrize(("against", "rate"), [("best", 0.125), ("last", 0.5)])
def test_what_a_plateau_compares_with(against, rate):
    run = at(0, Plan(lr=1, plateau={"factor": 0.5, "patience": 0, "against": against}))
    for metric in (1, 5, 4, 3):
        run.observe(metric)
    assert run.lr("head") == rate


@pytest.mark.parametrize("stretch", [1.005, 1.0001, 0.999])
def test_a_gentle_stretch_needs_only_the_cycles_within_total(stretch):
    schedule = {"repeat": {"phases": {"linear": 1000}, "stretch": stretch}}
    run = at(0, Plan(lr=1, schedule=schedule), 10_000)
    assert run.lr("head", 1000 + round(1000 * stretch)) == 1


def test_a_ramp_of_batch_sizes_takes_room_in_proportion():
    run, sizes = at(0, Plan(lr=1, schedule=WARM), "1e9 tokens", tokens_per_update=100), []
    for count in range(1, 101):
        run.advance(10)
        run.change(tokens_per_update=100 + count)
        if count in (10, 100):
            sizes.append(len(json.dumps(saved(run))))
    assert sizes[1] < 10 * sizes[0]


COUNT = 150
JUNK = [
    None,
    True,
    -1,
    0,
    1,
    7,
    10**30,
    1e308,
    1e-320,
    float("nan"),
    "",
    "x",
    [],
    [[]],
    {},
    {"a": 1},
]


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def fuzz(state, run, count, seed=0):
    """How many damaged copies were refused. One that loads must give a run that works."""
    draw, before, refusals = random.Random(seed), saved(run), 0
    for _ in range(count):
        damaged = copy.deepcopy(state)
        holder, key = draw.choice([each for each in places(damaged) if each[1] != "changes"])
        if draw.random() < 0.2:
            del holder[key]
        else:
            holder[key] = draw.choice(JUNK)
        try:
            run.load_state_dict(damaged)
        except PlanError:
            refusals += 1
            assert saved(run) == before
        else:
            with contextlib.suppress(PlanError):
                assert all(0 <= rate < float("inf") for rate in run.rates().values())
                run.rates(min(run.step, 3))
            before = saved(run)
    return refusals


@pytest.mark.parametrize("version", [1, 2])
def test_a_damaged_state_is_refused_and_changes_nothing(version):
    fixture = json.loads((ROOT / "tests/fixtures/run-v1.json").read_text())
    run = Run(ROOT / "tests/fixtures/plan-v1.yaml", fixture["shapes"], samples_per_update=8)
    state = fixture["state"]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if version == 2:
            plan = run.plan.replace(on_load={"rename": {"1": "1"}, "reset": "bias"})
            run = Run(plan, fixture["shapes"], samples_per_update=8)
            run.load_state_dict(state)
            state = saved(run)
        assert fuzz(state, run, COUNT) > COUNT * 0.6
