import pickle

import pytest
from helpers import close, one_warning, refused, saved, shapes

import lrplan.tools
from lrplan import Param, Plan, Run
from lrplan._checkpoints.state import restore
from lrplan._run import controller_of

OLD, NEW = shapes("body.w", "body.bias", "fc.w"), shapes("trunk.w", "trunk.bias", "fc.w")
PLAN = Plan(lr=1, schedule="linear")
EDITED = PLAN.replace(on_load={"rename": {"body": "trunk"}, "reset": "fc"})


def trained(plan=PLAN, params=OLD):
    run = Run(plan, params, 100)
    run.advance(10)
    run.scale(0.5, next(iter(params)))
    run.advance(10)
    return run


def resumed(run, plan, params=NEW):
    fresh = Run(plan, params, 100)
    fresh.load_state_dict(saved(run))
    return fresh


def owners(run, plan, params=NEW):
    state = restore(saved(run))
    change = controller_of(Run(plan, params, 100)).resumed(state)
    return [change.owner(param.name) for param in state.era.model.params]


def test_a_renamed_parameter_keeps_its_adjustments_and_its_past():
    with one_warning('renames "body" to "trunk"', 'fresh moments to "fc.w"', "stay"):
        run = resumed(trained(), EDITED)
    for each in (run, resumed(run, EDITED), pickle.loads(pickle.dumps(run))):
        assert [each.lr("trunk.w", s) for s in (0, 10, 20, 50)] == close([1, 0.45, 0.4, 0.25])
        assert (each.lr("trunk", 5), each.lr("body", 5), each.lr("fc")) == close((0.95, 0.95, 0.8))
        assert "0.45 at update 10" in each.explain("trunk.w", 10)
        assert len(each.history[-1]["changes"]) == 2
    assert owners(trained(), EDITED) == ["trunk.w", "trunk.bias", None]


def test_a_renamed_parameter_keeps_the_start_of_its_schedule():
    run = trained(Plan(lr=1, rules={"match": "body", "frozen": True}))
    run.change(Plan(lr=1, rules={"match": "body", "schedule": {"warmup": 10}}))
    run.advance(4)
    rules = {"match": "trunk", "schedule": {"warmup": 10}}
    with one_warning("renames"):
        assert resumed(run, Plan(lr=1, rules=rules, on_load=EDITED.on_load)).lr("trunk.bias") == 0.5


def test_an_entry_acts_once_through_saves_live_changes_and_preemptions():
    with one_warning("renames"):
        run = resumed(trained(), EDITED)
    for lr in (2, 3):
        assert owners(run, EDITED) == list(NEW)
        run.change(PLAN.replace(lr=lr))
        run.load_state_dict(saved(run))
        run = resumed(run, EDITED)
    assert owners(run, EDITED) == list(NEW)
    more = PLAN.replace(on_load={"rename": {"body": "trunk"}, "reset": ["fc", "bias"]})
    assert owners(run, more) == ["trunk.w", None, "fc.w"]


def test_an_entry_does_not_act_on_a_run_that_began_under_it():
    assert owners(trained(EDITED, NEW), EDITED) == list(NEW)


def test_an_entry_that_was_taken_out_for_a_run_acts_again():
    reset = PLAN.replace(on_load={"reset": "fc"})
    assert owners(resumed(trained(reset, NEW), PLAN), reset)[-1] is None


def test_an_entry_that_is_added_while_training_waits_for_the_load():
    run, reset = trained(params=NEW), PLAN.replace(on_load={"reset": "fc"})
    run.change(reset)
    assert len(run.history) == 1
    assert owners(run, reset)[-1] is None


def test_it_is_no_part_of_the_comparison_of_plans():
    run = trained(PLAN.replace(on_change="restart"))
    with one_warning("the parameters changed"):
        assert resumed(run, EDITED.replace(on_change="restart")).lr("fc") == close(0.8)


@pytest.mark.parametrize(
    ("rename", "today", "expected"),
    [
        ({"": "net"}, ["net.body.w", "net.fc.w"], ["net.body.w", None, "net.fc.w"]),
        ({"body": ""}, ["w", "bias"], ["w", "bias", None]),
        ({"body": "fc", "fc": "body"}, ["body.w", "fc.w"], ["fc.w", None, "body.w"]),
        ({"body": "a", "body.bias": "b.bias"}, ["a.w", "b.bias"], ["a.w", "b.bias", None]),
        ({"body": "fc", "fc": "gone"}, ["fc.w"], ["fc.w", None, None]),
        ({"fc": 0}, ["0.w", "fc.w"], [None, None, "0.w"]),
    ],
)
def test_renames(rename, today, expected):
    plan = PLAN.replace(on_load={"rename": rename})
    assert owners(trained(), plan, shapes(*today)) == expected
    assert lrplan.load(plan.to_dict()) == plan


def test_a_new_parameter_under_a_freed_name_starts_fresh():
    plan = PLAN.replace(on_load={"rename": {"body": "trunk"}})
    with one_warning('start fresh: "body.w"'):
        run = resumed(trained(), plan, shapes("body.w", *NEW))
    assert (run.lr("body.w"), run.lr("trunk.w")) == close((0.8, 0.4))


def test_the_owner_is_the_first_name_of_a_tied_parameter_and_never_a_frozen_one():
    params = [Param("embed.w", (4, 4), aliases=["fc.w"]), Param("body.w", (4, 4), frozen=True)]
    assert owners(trained(), PLAN, params) == [None, None, "embed.w"]


@pytest.mark.parametrize(
    ("on_load", "parts"),
    [
        ({"rename": {"bod": "trunk"}}, ["begins no saved name", '"body"']),
        ({"rename": {"body": "trnk"}}, ["the model lacks", '"trunk"']),
        ({"rename": {"body": "fc"}}, ["would both be", "fc.w"]),
        ({"reset": "body"}, ["on_load.reset", "matches no parameter"]),
        ({"rename": ["body"]}, ["old_name"]),
        ({"rename": {"body.": "trunk"}}, ["whole segments"]),
        ({"rename": {"body": None}}, ["whole segments"]),
        ({"renames": {}}, ['"rename"']),
    ],
)
def test_mistakes(on_load, parts):
    with refused("on_load", *parts):
        resumed(trained(), PLAN.replace(on_load=on_load))


def test_a_run_alone_has_no_moments_that_could_fail_to_fit():
    assert resumed(trained(), PLAN, {**OLD, "fc.w": (9, 4)}).lr("fc") == close(0.8)


def test_diff_tells_of_it():
    found = lrplan.tools.diff(trained(), EDITED.replace(lr=2), NEW)
    assert "renames" in found.changes[1]
    assert found.rates["trunk.w"] == close((0.4, 1.6))
