import json

import pytest
from helpers import ROOT, blocks, close, one_warning, refused, saved, shapes

from lrplan import Param, Plan, Run

PARAMS = shapes("body.w", "head.w")
LINEAR = Plan(lr=1e-3, schedule="linear")


def state_at(step, plan=LINEAR, total=100, params=PARAMS, **units):
    run = Run(plan, params, total, **units)
    run.advance(step)
    return saved(run)


def resumed(state, plan=LINEAR, total=100, params=PARAMS, **units):
    run = Run(plan, params, total, **units)
    run.load_state_dict(state)
    return run


def test_an_equal_plan_changes_nothing_however_it_is_spelled():
    state = state_at(40)
    run = resumed(state, {"lr": "0.001", "schedule": [{"linear": {"to": 0}}], "total": 100}, None)
    assert (run.step, run.history, saved(run)["eras"]) == (40, [], state["eras"])


def test_a_new_rate_is_obeyed_and_reported():
    with one_warning("lr: 0.001 -> 0.0001", "0.0006 -> 6e-05"):
        run = resumed(state_at(40), LINEAR.replace(lr=1e-4))
    assert (run.lr("head"), run.lr("head", 39)) == close((6e-5, 6.1e-4))


def test_a_finished_run_is_made_longer():
    with one_warning("total: 90 -> 150", "0 -> 0.0004"):
        assert resumed(state_at(90, total=90), total=150).lr("head") == close(4e-4)


def test_a_new_batch_size_keeps_the_tokens_that_were_consumed():
    state = state_at(500, total="1e6 tokens", tokens_per_update=1000)
    with one_warning("tokens_per_update: 1000 -> 2000"):
        run = resumed(state, total="1e6 tokens", tokens_per_update=2000)
    assert (run.step, run.lr("head"), run.lr("head", 625)) == close((500, 5e-4, 2.5e-4))


def test_drops_that_have_happened_are_not_forgotten():
    plan = Plan(lr=1, schedule={"piecewise": {"boundaries": [5], "values": [1, 0.1]}})
    assert resumed(state_at(10, plan), plan).lr("head") == 0.1


def test_a_live_change_outlives_every_restart_of_the_same_script():
    run = resumed(state_at(10))
    run.change(LINEAR.replace(lr=1, on_change="restart"), total=110)
    for _ in range(3):
        run.advance(10)
        run = resumed(saved(run))
    assert run.lr("head") == close(0.7)
    assert len(run.history) == 1


def test_a_plan_with_restart_restarts_once_however_often_it_is_preempted():
    plan = LINEAR.replace(lr=1, on_change="restart")
    with one_warning("restart"):
        run = resumed(state_at(50), plan)
    run.advance(10)
    assert resumed(saved(run), plan).lr("head") == close(0.8)
    with one_warning("1 -> 0.001"):
        resumed(saved(run))


@pytest.mark.parametrize("edit", [{"on_change": "restart"}, {"blend": 10}])
def test_an_edit_to_the_handover_alone_has_no_effect_and_says_so(edit):
    with one_warning("no effect"):
        run = resumed(state_at(40), LINEAR.replace(**edit))
    assert run.lr("head") == close(6e-4)


def test_an_equal_plan_that_resolves_otherwise_warns():
    plan = Plan(lr=1, rules=[{"kind": "norm", "lr": 2, "optional": True}])
    state = state_at(5, plan, params=[Param("g", (4,))])
    with one_warning("another kind", "1 -> 2"):
        resumed(state, plan, params=[Param("g", (4,), "norm")])
    plan = Plan(lr=1, layer_decay=0.5)
    with one_warning("new parameters", "blocks.2", "0.5 -> 0.25"):
        resumed(state_at(5, plan, params=shapes(*blocks(2))), plan, params=shapes(*blocks(3)))


def test_a_new_parameter_goes_along_with_the_old_ones():
    run = resumed(state_at(50))
    run.change(LINEAR.replace(on_change="continue"), total=200)
    run.scale(0.5)
    with one_warning("new.w", "dropped", "body.w"):
        run = resumed(saved(run), params=shapes("head.w", "new.w"))
    assert (run.lr("new.w"), run.lr("head.w")) == close((2.5e-4, 2.5e-4))
    assert run.lr("body.w", 0) == 1e-3


def damaged_states():
    yield None, "not the state"
    yield {"state": {}}, "not the state"
    yield {**state_at(5), "version": 3}, "Upgrade"
    yield {**state_at(5), "step": -1}, "damaged"
    yield {**state_at(5), "step": "5"}, "damaged"
    yield {**state_at(5), "eras": []}, "damaged"
    yield {**state_at(5), "models": []}, "damaged"
    for key in state_at(5).keys() - {"format"}:
        yield {k: v for k, v in state_at(5).items() if k != key}, "damaged"
    for key, value in {
        "members": [0, 9],
        "adjustments": [[9, "scale", 2, None, None]],
        "overall": -1,
        "groups": [{**state_at(5)["eras"][0]["groups"][0], "fit": 1e308, "base": 1e9}],
    }.items():
        yield {**state_at(5), "eras": [{**state_at(5)["eras"][0], key: value}]}, "damaged"
    yield state_at(5, LINEAR.replace(optimizer="sgd")), "sgd"


def test_a_state_that_does_not_fit_leaves_the_run_as_it_was():
    run = resumed(state_at(7))
    before = saved(run)
    for state, part in damaged_states():
        with refused(part):
            run.load_state_dict(state)
        assert saved(run) == before


def test_a_state_of_format_version_1_opens():
    fixture = json.loads((ROOT / "tests/fixtures/run-v1.json").read_text())
    run = Run(ROOT / "tests/fixtures/plan-v1.yaml", fixture["shapes"], samples_per_update=8)
    run.load_state_dict(fixture["state"])
    assert run.history == fixture["history"]
    for name, rates in fixture["rates"].items():
        assert [run.lr(name, step) for step in range(len(rates))] == close(rates, rel=1e-12)
