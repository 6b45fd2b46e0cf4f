import functools
import math
import pickle

import numpy as np
import pytest
from helpers import close, refused
from hypothesis import given
from strategies import UNITS, schedules

import lrplan
from lrplan import cosine, hold, linear, repeat, schedule, warmup


def values(spec, steps, **lengths):
    rate = schedule(spec, **lengths)
    return [rate(step) for step in steps]


@pytest.mark.parametrize(
    ("spec", "formula"),
    [
        (warmup(20, 0.5), lambda u: 0.5 * (u + 1) / 20),
        (linear(20, 2, 0.5), lambda u: 0.5 + 1.5 * (1 - u / 20)),
        (linear(20, 0, 1), lambda u: u / 20),
        (cosine(20, to=0.1), lambda u: 0.1 + 0.9 * (1 + math.cos(math.pi * u / 20)) / 2),
        (cosine(20, 0.1, 1), lambda u: 1 - 0.9 * (1 + math.cos(math.pi * u / 20)) / 2),
        (lrplan.polynomial(20, power=2), lambda u: (1 - u / 20) ** 2),
        (lrplan.cooldown(20), lambda u: 1 - math.sqrt(u / 20)),
        (hold(start=0.3), lambda u: 0.3),
        (lrplan.exponential(factor=0.5, every=3), lambda u: 0.5 ** (u / 3)),
        (lrplan.exponential(None, 2, 0.5, 3, True), lambda u: 2 * 0.5 ** (u // 3)),
        (lrplan.inverse_time(factor=2, every=3, power=0.5), lambda u: (1 + 2 * u / 3) ** -0.5),
        (lrplan.inverse_time(factor=2, every=3, staircase=True), lambda u: 1 / (1 + 2 * (u // 3))),
        (lrplan.rsqrt(timescale=4), lambda u: 1 / math.sqrt(1 + u / 4)),
        (lrplan.piecewise(boundaries=[3, 9], values=[1, 2, 3]), lambda u: 1 + (u >= 3) + (u >= 9)),
        (lrplan.product(of=[linear(20), hold(start=3)]), lambda u: 3 * (1 - u / 20)),
        (lrplan.maximum(of=[linear(20), 0.5]), lambda u: max(1 - u / 20, 0.5)),
        (lrplan.minimum(of=[linear(20), warmup(20)]), lambda u: min(1 - u / 20, (u + 1) / 20)),
    ],
    ids=lambda value: repr(value)[:40] if not callable(value) else "",
)
def test_each_phase_follows_its_formula(spec, formula):
    assert values(spec, range(20)) == close([formula(u) for u in range(20)])


def test_a_phase_begins_where_the_last_one_ended_and_the_end_value_holds():
    spec = [linear(2, to=0.5), warmup(2, to=2), hold(1), linear(2, to=1)]
    assert values(spec, range(9)) == [1, 0.75, 1.25, 2, 2, 2, 1.5, 1, 1]


def test_one_phase_takes_what_is_left_of_total():
    spec = [{"warmup": "20%"}, "hold", {"linear": "40 %"}]
    assert values(spec, range(11), total=10) == [0.5, 1, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25, 0]


def test_a_last_phase_from_hold_down_ignores_total():
    assert values([warmup(1), lrplan.exponential(factor=0.5)], [11], total=5) == [0.5**10]


@pytest.mark.parametrize("spec", [[warmup(0), "hold"], warmup(0), [linear(0), hold()], warmup(1)])
def test_a_phase_of_length_zero_is_skipped(spec):
    assert values(spec, [0, 1]) == [1, 1]


@pytest.mark.parametrize(
    "length",
    [40, 40.0, "40", "4e1", "10%", "10 %", "4 epochs", "4epoch", "1.28e3 samples", "4_000 Tokens"],
)
def test_every_unit_and_spelling_of_a_length(length):
    units = {"updates_per_epoch": 10, "samples_per_update": 32, "tokens_per_update": 100}
    assert values({"linear": length}, [10], total=400, **units) == [0.75]


def test_lengths_round_to_the_nearest_update():
    assert values({"linear": "26%"}, [2, 3], total=10) == close([1 / 3, 0])
    assert values([{"hold": "50%"}, {"linear": "50%"}], [6], total=11) == [1]


def test_a_count_of_samples_beyond_int32():
    spec = {
        "exponential": {"start": 0.01, "factor": 0.95, "every": "25e6 samples", "staircase": True}
    }
    rate = schedule(spec, samples_per_update=16_384)
    assert rate(131_072) == close(1.278e-4, rel=1e-3)
    assert rate(np.array([131_072], np.int32)) == close([rate(131_072)])


def test_boundaries_count_from_the_beginning_of_the_list():
    spec = [warmup(5), lrplan.piecewise(boundaries=["30%"], values=[1, 0.1])]
    assert values(spec, [29, 30], total=100) == [1, 0.1]


def test_a_repeat_stretches_each_length_and_ends_after_its_times():
    spec = repeat(phases=[warmup(1), linear(2, to=0.5)], times=2, stretch=2, shrink=0.5)
    assert values(spec, range(11)) == [
        1,
        1,
        0.75,
        0.25,
        0.5,
        0.5,
        0.4375,
        0.375,
        0.3125,
        0.25,
        0.25,
    ]


def test_cycles_without_a_length_share_the_room():
    assert values([warmup(2), repeat(phases="linear", times=2)], range(2, 7), total=6) == [
        1,
        0.5,
        1,
        0.5,
        0,
    ]


def test_a_phase_after_a_repeat_begins_where_its_last_cycle_ended():
    for spec in (repeat(phases=linear(2, to=0.5), times=2), repeat(4, linear(2, to=0.5))):
        assert values([spec, hold()], [4]) == [0.5]


def test_restarts_fall_on_the_right_update_however_far_out():
    rate = schedule(repeat(phases=cosine(4), stretch=3))
    for cycle in range(1, 24):
        begin = 2 * (3**cycle - 1)
        assert rate(begin) == 1
        assert rate(begin - 1) < 0.2


def test_cycles_that_shrink_to_nothing_hold_their_end():
    assert values(repeat(phases=linear(8, to=0.25), stretch=0.5), [10**6]) == [0.25]


@given(schedules)
def test_ints_and_arrays_agree(spec):
    rate, steps = schedule(spec, **UNITS), np.arange(0, 700, 3)
    expected = [rate(int(step)) for step in steps]
    np.testing.assert_allclose(rate(steps), expected, rtol=1e-11, atol=1e-300)
    assert min(expected) >= 0


def test_the_function_keeps_an_arrays_shape_and_pickles():
    rate = pickle.loads(pickle.dumps(schedule("hold")))
    assert rate(np.zeros((2, 3), np.uint8)).shape == (2, 3)
    assert rate(np.int64(3)) == 1.0


@pytest.mark.parametrize(
    ("spec", "total", "parts"),
    [
        ({"warmup": 0.1}, 100, ["0.1", '"10%"']),
        ({"warmup": -1}, 100, ["not a length"]),
        ({"warmup": True}, 100, ["not a length"]),
        ({"warmup": "3 days"}, 100, ["3 days", "epochs"]),
        ({"warmup": "1e99"}, None, ["limit"]),
        ({"warmup": "5%"}, None, ["total"]),
        ({"warmup": "2 epochs"}, None, ["updates_per_epoch"]),
        ("cosine", None, ["no length", "total"]),
        (["warmup", "cosine"], 100, ["neither has warmup"]),
        ([{"warmup": 200}, "cosine"], 100, ["200", "100"]),
        ([{"warmup": 60}, {"cosine": 60}], 100, ["120", "100"]),
        ("cosin", 100, ['"cosine"']),
        ("constant", 100, ["hold"]),
        ("os.system", 100, ["must be imported"]),
        ({"cosine": {"too": 0}}, 100, ["cosine.too", '"to"']),
        ({"cosine": {"to": -1}}, 100, ["cosine.to", "-1"]),
        ({"cosine": {"to": "nan"}}, 100, ["not a number"]),
        ({"warmup": 5, "cosine": None}, 100, ["one name"]),
        ([], 100, ["empty"]),
        (0.5, 100, ["not a schedule"]),
        (lambda step: 1, 100, ["lrplan.Schedule"]),
        ("exponential", 100, ["factor", "missing"]),
        ({"exponential": {"factor": 0.5, "every": "0.1%"}}, 100, ["less than one update"]),
        ({"piecewise": {"boundaries": [1], "values": [1]}}, 100, ["need 2 values"]),
        ({"piecewise": {"boundaries": [9, 3], "values": [1, 2, 3]}}, 100, ["do not rise"]),
        ({"repeat": {"phases": "cosine"}}, 100, ["cycle has no length"]),
        ({"repeat": {"phases": {"cosine": 0}}}, 100, ["less than one update"]),
        ({"repeat": {"phases": {"cosine": 9}, "stretch": 1.0001}}, None, ["limit"]),
        (
            functools.reduce(
                lambda s, _: {"repeat": {"phases": s, "times": 2}}, range(14), {"hold": 1}
            ),
            None,
            ["limit"],
        ),
        ([{"exponential": {"length": 999, "factor": 10}}, "hold"], None, ["beyond any number"]),
        ("hold", 0, ["total"]),
        ("hold", "50%", ["share of itself"]),
    ],
)
def test_mistakes(spec, total, parts):
    with refused(*parts):
        schedule(spec, total)


@pytest.mark.parametrize("step", [-1, 1.5, "3", None, np.array([1, -1])])
def test_a_step_is_a_count(step):
    with refused():
        schedule("hold")(step)


class Wave(lrplan.Schedule):
    period: lrplan.Length = 4

    def value(self, u, xp):
        return self.start * xp.cos(math.pi * u / self.period)


def test_a_curve_of_the_users_works_under_its_dotted_name(tmp_path):
    plan = lrplan.Plan(lr=1, schedule=[linear(2, to=0.5), Wave(period="50%")])
    plan.save(tmp_path / "plan.yaml")
    assert f"{__name__}.Wave" in (tmp_path / "plan.yaml").read_text()
    assert lrplan.load(tmp_path / "plan.yaml") == plan
    assert schedule(plan.schedule, 12)(np.array([2, 4])) == close([0.5, 0.25])


def test_a_users_curve_may_neither_go_negative_nor_take_our_names():
    with refused("update 3", "0 or more"):
        schedule(Wave())(3)
    for name in ("cosine", "caffe.solver"):
        with refused("clash"):
            type("Mine", (lrplan.Schedule,), {"__module__": __name__}, called=name)
