"""`stair`, `over`, `shape` and `arc`."""

import json
import math

import pytest
from helpers import close, refused

import lrplan
from lrplan import cosine, hold, linear, repeat, schedule, warmup


def values(spec, steps, **lengths):
    return list(map(schedule(spec, **lengths), steps))


def wave(x):
    return (1 + math.cos(math.pi * x)) / 2


@pytest.mark.parametrize(
    ("spec", "formula"),
    [
        (warmup(20, stair=5), lambda u: (u // 5 + 1) / 4),
        (warmup(20, stair=8), lambda u: min(u // 8 * 8 + 8, 20) / 20),
        (warmup(20, 2, shape="log"), lambda u: 2 * math.log(u + 1) / math.log(20)),
        (warmup(20, shape="LOG", stair=10), lambda u: math.log(u // 10 * 10 + 10) / math.log(20)),
        (linear(20, stair=6), lambda u: 1 - u // 6 * 6 / 20),
        (linear(20, 0, 1, stair=5), lambda u: u // 5 / 4),
        (linear(20, stair=50), lambda u: 1),
        (cosine(20, over=24), lambda u: wave(u / 24)),
        (cosine(20, over=10, to=0.1), lambda u: 0.1 + 0.9 * wave(min(u / 10, 1))),
        (cosine(20, over=25, stair=5), lambda u: wave(u // 5 / 5)),
        (lrplan.polynomial(20, power=2, over=40, stair=4), lambda u: (1 - u // 4 / 10) ** 2),
        (lrplan.cooldown(20, over=40, stair=4), lambda u: 1 - math.sqrt(u // 4 / 10)),
        ({"arc": {"length": 20, "begin": 0.25}}, lambda u: wave(0.25 + 0.75 * u / 20)),
        ({"arc": {"length": 20, "end": 2, "bend": 2}}, lambda u: wave(min(u / 10, 1) ** 2)),
        (
            {"arc": {"length": 20, "shape": "polynomial", "begin": 1, "end": 0, "power": 2}},
            lambda u: (u / 20) ** 2,
        ),
        (
            {"arc": {"length": 20, "shape": "tanh", "begin": -7, "end": 3, "stair": 2}},
            lambda u: (1 - math.tanh(u // 2 - 7)) / 2,
        ),
        (
            {"arc": {"length": 20, "shape": "exponential", "power": math.log(10)}},
            lambda u: (0.1 ** (u / 20) - 0.1) / 0.9,
        ),
    ],
    ids=lambda value: "" if callable(value) else repr(value),
)
def test_each_follows_its_formula(spec, formula):
    assert values(spec, range(20)) == close([formula(u) for u in range(20)])


@pytest.mark.parametrize("shape", ["cosine", "polynomial", "exponential", "tanh"])
def test_an_arc_that_rises_mirrors_one_that_falls(shape):
    keys = {"length": 20, "shape": shape, "begin": 0.3, "end": 1.2}
    keys |= {"power": 2} if shape in ("polynomial", "exponential") else {}
    rising = values({"arc": {**keys, "start": 0, "to": 1}}, range(21))
    assert [1 - each for each in values({"arc": keys}, range(21))] == close(rising)


def test_stairs_count_from_the_beginning_of_their_phase():
    assert values([hold(3), linear(4, stair=2)], range(8)) == [1, 1, 1, 1, 1, 0.5, 0.5, 0]


def test_the_next_phase_begins_where_the_curve_under_the_stairs_ended():
    assert values([linear(5, to=0.5, stair=2), hold()], [4, 5]) == close([0.6, 0.5])
    assert values([linear(5, over=10), linear(5)], [4, 5, 6]) == close([0.6, 0.5, 0.4])
    assert values(linear(over="200%"), [9, 10, 99], total=10) == close([0.55, 0.5, 0.5])


def test_a_logarithm_rises_from_where_the_phase_before_ended():
    assert values([hold(1, 0.5), warmup(4, shape="log")], [1, 2, 4]) == close([0.5, 0.75, 1])
    assert values(warmup(1, shape="log"), [0, 1]) == [1, 1]


def test_a_longer_cycle_has_more_stairs_and_not_wider_ones():
    spec = repeat(phases=linear(4, stair=2, over=8), stretch=2)
    assert values(spec, range(0, 13, 2)) == [1, 0.75, 1, 0.875, 0.75, 0.625, 1]


@pytest.mark.parametrize(
    ("spec", "parts"),
    [
        ({"cosine": {"stair": 0}}, ["cosine.stair", "at least one"]),
        ({"cosine": {"stair": "0.1%"}}, ["cosine.stair", "less than one update"]),
        ({"cosine": {"over": "0.1%"}}, ["cosine.over", "less than one update"]),
        ({"cosine": {"stair": "1 epoch"}}, ["cosine.stair", "updates_per_epoch"]),
        ({"cosine": {"stair": True}}, ["cosine.stair", "not a length"]),
        ({"arc": {"power": 2}}, ["arc.power", "no effect"]),
        ({"warmup": {"over": 5}}, ["warmup.over", "unknown key"]),
        ({"warmup": {"shape": "cubic"}}, ["warmup.shape", "log"]),
    ],
)
def test_mistakes(spec, parts):
    with refused(*parts):
        schedule(spec, 100)


def run_of(spec, total, epoch):
    plan = {"lr": 1, "schedule": spec}
    return lrplan.Run(plan, {"w": (2, 2)}, total, updates_per_epoch=epoch)


def test_a_resume_with_another_batch_size_goes_on_in_the_same_stair():
    spec = {"cosine": {"stair": "1 epoch", "over": "12 epochs"}}
    run, resumed = run_of(spec, "10 epochs", 10), run_of(spec, "10 epochs", 20)
    run.advance(35)
    with pytest.warns(lrplan.PlanChanged):
        resumed.load_state_dict(json.loads(json.dumps(run.state_dict())))
    found = [resumed.lr("w", step) for step in (30, 35, 44, 45, 64, 65)]
    assert found == close([wave(epoch / 12) for epoch in (3, 3, 3, 4, 4, 5)])


def test_stairs_keep_to_the_epochs_while_the_curve_keeps_to_the_updates():
    run = run_of({"linear": {"stair": "1 epoch"}}, 1000, 10)
    run.advance(105)
    run.change(updates_per_epoch=20)
    assert run.lr("w") == close(0.9)
    found = [run.lr("w", step) for step in (314, 315, 334, 335)]
    assert found == close([0.705, 0.685, 0.685, 0.665])


def test_a_phase_that_is_over_keeps_the_level_that_it_handed_on():
    run = run_of([linear("2 epochs", over="8 epochs"), hold()], "10 epochs", 10)
    run.advance(30)
    run.change(updates_per_epoch=40)
    assert [run.lr("w", step) for step in (30, 200)] == [0.75, 0.75]


def test_a_rate_is_not_set_so_that_a_later_stair_blows_it_up():
    run = run_of([warmup(40, stair=10), cosine()], 100, 10)
    with refused():
        run.set_lr(0.9)
