"""An optimizer per rule: who gets which, and what a change may do to that."""

import pickle
import re

import pytest
from helpers import blocks, close, one_warning, refused, saved, shapes

import lrplan
from lrplan import Param, Run
from lrplan._parameters.param import Model
from lrplan._run import controller_of

MODEL = shapes("embed.weight", *blocks(3), "norm.weight", "head.weight")
HIDDEN = [f"blocks.{i}.fc.weight" for i in range(3)]
BY_RULE = {"lr": 1, "rules": [{"role": "hidden", "optimizer": "muon"}]}


def optimizers(run):
    era = controller_of(run).era
    return {name: era.group_of(name).optimizer for name in era.index_of}


@pytest.mark.parametrize("plan", [{"lr": 1, "optimizer": "muon"}, BY_RULE])
def test_muon_takes_the_hidden_matrices_and_adamw_the_rest(plan):
    run = Run(plan, MODEL)
    for copy in (run, pickle.loads(pickle.dumps(run))):
        got = {name: optimizer.name for name, optimizer in optimizers(copy).items()}
        assert got == {name: "muon" if name in HIDDEN else "adamw" for name in MODEL}
    assert re.search("optimizer +muon from", run.explain(HIDDEN[0]))
    assert re.search("optimizer +adamw from the plan", run.explain("head"))


def test_groups_that_differ_in_their_optimizer_are_named_after_it():
    run = Run({"lr": 1, "optimizer": "muon"}, MODEL)
    assert list(run.rates()) == ["default/adamw", "default/muon"]


def test_options_merge_over_the_plans_only_for_the_same_optimizer():
    rules = [
        {"match": "embed", "optimizer": {"adamw": {"eps": 1e-10}}},
        {"match": "head", "optimizer": "adam"},
        {"match": ["embed", "norm"], "optimizer": {"adamw": {"beta2": 0.999}}},
    ]
    got = optimizers(Run({"lr": 1, "optimizer": {"adamw": {"beta2": 0.95}}, "rules": rules}, MODEL))
    assert (got["embed.weight"].beta2, got["embed.weight"].eps) == (0.95, 1e-10)
    assert (got["head.weight"].name, got["head.weight"].beta2) == ("adam", 0.999)
    assert (got["norm.weight"].beta2, got[HIDDEN[0]].beta2) == (0.999, 0.95)


def test_an_option_may_need_one_that_the_plan_gives():
    rule = {"match": "head", "optimizer": {"sgd": {"nesterov": True}}}
    run = Run({"lr": 1, "optimizer": {"sgd": {"momentum": 0.9}}, "rules": [rule]}, MODEL)
    assert optimizers(run)["head.weight"].nesterov
    with refused("rule 1", "needs momentum"):
        lrplan.Plan(lr=1, optimizer="sgd", rules=[rule])


def test_writing_out_a_default_is_a_change():
    plan = {"lr": 1, "optimizer": {"adamw": {"beta2": 0.95}}}
    run = Run({**plan, "rules": [{"match": "head", "optimizer": "adamw"}]}, MODEL)
    run.change({**plan, "rules": [{"match": "head", "optimizer": {"adamw": {"beta2": 0.999}}}]})
    assert optimizers(run)["head.weight"].beta2 == 0.999


def test_each_optimizer_has_its_own_schedule_of_momentum():
    rising = {"muon": {"momentum": {"linear": {"start": 0.85, "to": 0.95}}}}
    run = Run({"lr": 1, "rules": [{"role": "hidden", "optimizer": rising}]}, MODEL, total=10)
    era = controller_of(run).era
    options = era.scheduled_options(5)
    assert options[era.group_of(HIDDEN[0]).optimizer_number] == {"momentum": close(0.9)}
    assert options[era.group_of("head.weight").optimizer_number] == {}


def test_trust_is_on_for_the_layers_under_lars_or_lamb():
    rules = [{"match": "head", "optimizer": "lamb"}]
    era = controller_of(Run({"lr": 1, "rules": rules}, MODEL)).era
    assert [name for name in MODEL if era.group_of(name).trust] == ["head.weight"]
    with refused("rule 2", "no effect under lamb"):
        Run({"lr": 1, "rules": [*rules, {"trust": {"coefficient": 0.1}}]}, MODEL)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_muon_refuses_a_vector(optimizer):
    with refused("rule 1", "blocks.0.fc.bias", "role: hidden"):
        Run(
            {"lr": 1, "optimizer": optimizer, "rules": {"match": "blocks", "optimizer": "muon"}},
            MODEL,
        )


def test_muon_with_nothing_to_take_warns():
    with one_warning("muon has no effect", category=UserWarning):
        Run({"lr": 1, "optimizer": "muon"}, shapes("first.weight", "last.weight"))


def test_a_live_change_of_algorithm_is_refused_but_not_one_of_spelling_or_options():
    run = Run({"lr": 1, "optimizer": "muon"}, MODEL)
    run.change(BY_RULE)
    run.change({"lr": 1, "optimizer": {"muon": {"momentum": 0.9}}})
    with refused("is muon for", "does not fit adamw", "save the run"):
        run.change({"lr": 1, "on_load": {"reset": "blocks"}})
    assert optimizers(run)[HIDDEN[0]].momentum == 0.9


@pytest.mark.parametrize("optimizer", ["muon", "sgd"])
def test_a_resume_under_another_algorithm_needs_the_reset_that_its_error_gives(optimizer):
    state, plan = saved(Run({"lr": 1}, MODEL)), {"lr": 1, "optimizer": optimizer}
    with pytest.raises(lrplan.PlanError) as caught:
        Run(plan, MODEL).load_state_dict(state)
    pattern = {"muon": "^blocks.*.fc.weight", "sgd": "*"}[optimizer]
    assert f'reset: ["{pattern}"]' in str(caught.value)
    with refused(HIDDEN[2]):
        Run({**plan, "on_load": {"reset": ["blocks.{0,1}", "embed"]}}, MODEL).load_state_dict(state)
    run = Run({**plan, "on_load": {"reset": pattern}}, MODEL)
    with one_warning(f"optimizer: adamw -> {optimizer}", "fresh moments"):
        run.load_state_dict(state)
    run.load_state_dict(saved(run))


def part(*ours, names=("body.weight", "body.conv.weight", "head.weight")):
    params = [Param(name, (4, 4)) for name in names]
    others = tuple(each for each in enumerate(params) if each[1].name not in ours)
    return Model(tuple(param for param in params if param.name in ours), others=others)


def test_a_rule_may_be_for_another_optimizers_part_of_the_model():
    plan = {"lr": 1, "rules": [{"match": "head", "lr_mult": 0.1}]}
    assert Run(plan, part("body.weight")).rates() == {"default": 1}
    with refused('"haed" matches no parameter', "head"):
        Run({"lr": 1, "rules": [{"match": "haed", "lr_mult": 0.1}]}, part("body.weight"))


def test_a_pattern_that_is_ambiguous_only_in_the_whole_model_warns():
    model = part("conv.weight", names=("conv.weight", "body.conv.weight"))
    with one_warning("other optimizers", "lies inside", category=UserWarning):
        Run({"lr": 1, "rules": [{"match": "conv", "lr_mult": 0.1}]}, model)


def test_on_load_may_be_for_another_optimizers_part_of_the_model():
    state = saved(Run({"lr": 1}, part("body.weight", names=("body.weight", "fc.weight"))))
    run = Run(
        {"lr": 1, "on_load": {"rename": {"fc": "head"}, "reset": "head"}}, part("body.weight")
    )
    run.load_state_dict(state)
    assert run.history == []
