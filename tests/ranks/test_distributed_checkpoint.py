"""torch.distributed.checkpoint in one process."""

import itertools
import json
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from helpers import close, one_warning, refused
from ranks.jobs import PLAN, load, save
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch_helpers import Net, assert_same_weights, on_disk, train

import lrplan.tools
import lrplan.torch
from lrplan import Plan

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def bound(plan):
    model = Net()
    if plan == "NAdam":
        return model, lrplan.torch.attach(torch.optim.NAdam(model.parameters()), model, PLAN)
    return model, lrplan.torch.optimizer(model, plan)


@pytest.mark.parametrize("step", [0, 2, 6])
@pytest.mark.parametrize(
    "name", ["sgd", {"sgd": {"momentum": 0.9, "dampening": 0.5}}, "adam", "lamb", "NAdam"], ids=str
)
def test_the_dummy_step_changes_nothing(tmp_path, name, step):
    plan = (
        name
        if name == "NAdam"
        else PLAN.replace(optimizer=name, schedule={"linear": {"start": 0, "to": 1}})
    )
    whole, saving, loading = (bound(plan) for _ in range(3))
    train(*whole, range(9))
    train(*saving, range(step))
    save(*saving, tmp_path)
    load(*loading, tmp_path)
    for pair in (saving, loading):
        train(*pair, range(step, 9))
        assert_same_weights(pair[0], whole[0])


def test_default_options_serve_a_plan_that_keeps_its_groups(tmp_path):
    plan = Plan(lr=0.1, schedule={"linear": 10}, rules=[{"match": "stem", "frozen": True}])
    old, new = bound(plan), bound(plan)
    train(*old, range(4))
    dcp.save({"optimizer": get_optimizer_state_dict(*old)}, checkpoint_id=tmp_path)
    dcp.load(state := {"optimizer": get_optimizer_state_dict(*new)}, checkpoint_id=tmp_path)
    set_optimizer_state_dict(*new, state["optimizer"])
    assert new[1].run.lr("head") == close(0.06)
    json.dumps(on_disk(new[1].state_dict())["param_groups"])


GROUPINGS = [
    None,
    [{"kind": "bias", "lr": 1}],
    [{"match": m, "lr": i} for i, m in enumerate(["head", "fc", "norm"], 1)],
]


@pytest.mark.parametrize("name", ["adamw", "sgd"])
@pytest.mark.parametrize(("before", "after"), list(itertools.permutations(GROUPINGS, 2)))
def test_without_flattening_count_and_history_are_never_lost_silently(
    tmp_path, name, before, after
):
    old, new = (bound(Plan(optimizer=name, lr=0.01, rules=rules)) for rules in (before, after))
    old[1].run.scale(0.001)
    train(*old, range(3))
    dcp.save({"optimizer": get_optimizer_state_dict(*old)}, checkpoint_id=tmp_path)
    state = {"optimizer": get_optimizer_state_dict(*new)}
    dcp.load(state, checkpoint_id=tmp_path, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        set_optimizer_state_dict(*new, state["optimizer"], options=StateDictOptions(strict=False))
    assert new[1].run.step == 3
    assert bool(new[1].run.history) != ("lost" in str(caught[0].message))


def test_moments_that_the_checkpoint_api_dropped_are_missed(tmp_path):
    old, new = bound(PLAN), bound(PLAN)
    train(*old, range(6))
    train(*new, range(1))  # now no dummy step gives the frozen layer a place for its moments
    save(*old, tmp_path)
    with refused("stem.weight", "no state yet"):
        load(*new, tmp_path)


def test_a_stock_folder_is_inspected(tmp_path):
    train(model := Net(), stock := torch.optim.Adam(model.parameters(), 0.5), range(2))
    dcp.save({"optimizer": get_optimizer_state_dict(model, stock)}, checkpoint_id=tmp_path)
    [found] = lrplan.tools.inspect(tmp_path)
    assert (found.step, list(found.rates.values())) == (2, [0.5])


@pytest.mark.parametrize("steps", [1, 4])
def test_a_stock_checkpoint_is_taken_over_by_a_partial_load(tmp_path, steps):
    model, new = Net(), bound(Plan(lr=0.01, weight_decay=0.01, layer_decay=1))
    train(model, stock := torch.optim.AdamW(model.parameters(), 0.01), range(steps))
    save(model, stock, tmp_path)
    with one_warning(f"takes over a run at update {steps}"):
        load(*new, tmp_path)
    for pair in ((model, stock), new):
        train(*pair, range(steps, 6))
    assert_same_weights(model, new[0], 1e-6)


@pytest.mark.parametrize(("momentum", "rate"), [(0.9, 0.01), (0, 0.02)])
def test_and_refused_if_it_has_no_count(tmp_path, momentum, rate):
    train(model := Net(), stock := torch.optim.SGD(model.parameters(), rate, momentum), range(2))
    save(model, stock, tmp_path)
    with refused("step="):
        load(*bound(Plan(optimizer={"sgd": {"momentum": momentum}}, lr=0.01)), tmp_path)


def test_ten_times_the_parameters_take_at_most_twelve_times_the_bytes(tmp_path):
    def size(count):
        model = torch.nn.ModuleList(torch.nn.Linear(1, 1) for _ in range(count))
        optimizer = lrplan.torch.optimizer(model, {"optimizer": "sgd", "lr": 1})
        save(model, optimizer, folder := tmp_path / str(count))
        return sum(path.stat().st_size for path in folder.iterdir())

    assert size(50) < 12 * size(5)


def test_a_flattened_checkpoint_keeps_its_history_when_its_first_layers_are_gone(tmp_path):
    plan = Plan(lr=0.01, rules=[{"kind": "bias", "lr_mult": 2}])
    old, model = bound(plan), Net()
    old[1].run.scale(0.5)
    train(*old, range(3))
    save(*old, tmp_path)
    [found] = lrplan.tools.inspect(tmp_path)
    model.stem.requires_grad_(False)
    with one_warning("stem"):
        load(model, optimizer := lrplan.torch.optimizer(model, plan), tmp_path)
    assert (optimizer.run.step, found.step, optimizer.run.lr("head.bias")) == (3, 3, 0.01)
    model.requires_grad_(False).blocks[0].norm.requires_grad_(True)
    with refused("did not arrive", "whole model"):
        load(model, lrplan.torch.optimizer(model, {"lr": 0.01}), tmp_path)
