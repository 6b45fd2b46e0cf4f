import copy
import json

import pytest
import torch
from helpers import ROOT, close, one_warning, refused
from torch import nn
from torch_helpers import Net, assert_same_weights, moves, on_disk, ones, train

import lrplan.torch
from lrplan import Plan

LINEAR = Plan(lr=1e-3, schedule="linear")


def trained(plan, steps, total=100, wrap=lambda model: model):
    model = Net()
    optimizer = lrplan.torch.optimizer(wrap(model), plan, total)
    train(model, optimizer, range(steps))
    return model, optimizer


def assert_same_moments(one, other):
    (model, optimizer), (twin, twins) = one, other
    for param, its in zip(model.parameters(), twin.parameters(), strict=True):
        torch.testing.assert_close(
            optimizer.state.get(param, {}), twins.state.get(its, {}), rtol=0, atol=0
        )


@pytest.mark.parametrize(
    "name", [{"sgd": {"momentum": 0.9}}, "adam", "amsgrad", "adamw", "rmsprop", "lamb"]
)
@pytest.mark.parametrize("model_first", [True, False])
def test_an_unchanged_plan_resumes_bit_for_bit_in_any_order(name, model_first):
    plan = Plan(optimizer=name, lr=3e-4, schedule=[{"warmup": 20}, {"cosine": {"to": 0.1}}])
    model, optimizer = trained(plan, 60)
    weights, state = on_disk((model.state_dict(), optimizer.state_dict()))
    twin = Net()
    if model_first:
        twin.load_state_dict(weights)
    twins = lrplan.torch.optimizer(twin, plan, 100)
    twins.load_state_dict(state)
    twin.load_state_dict(weights)
    assert twins.param_groups[0]["lr"] == close(1.65e-4)
    train(model, optimizer, range(60, 70))
    train(twin, twins, range(60, 70))
    assert_same_weights(model, twin)


def test_a_new_rate_is_applied_and_the_moments_are_bit_identical():
    old, new = trained(LINEAR, 40), trained(LINEAR.replace(lr=1e-4, layer_decay=1), 0)
    with one_warning("0.0006 -> 6e-05"):
        new[1].load_state_dict(on_disk(old[1].state_dict()))
    assert new[1].param_groups[0]["lr"] == close(6e-5)
    assert_same_moments(old, new)


@pytest.mark.parametrize(("step", "rate"), [(5, 0), (15, 1e-4)])
def test_checkpoints_from_before_and_after_a_thaw_both_load(step, rate):
    plan = Plan(lr=1e-3, rules=[{"match": "blocks", "lr_mult": 0.1, "frozen_until": 10}])
    old = trained(plan, step)
    for new in (trained(plan, 0), trained(plan, 20)):
        new[1].load_state_dict(on_disk(old[1].state_dict()))
        assert (new[1].run.lr("blocks"), new[0].blocks[0].fc.bias.requires_grad) == (rate, rate > 0)
        assert_same_moments(old, new)


def test_moments_outlast_a_spell_of_being_frozen():
    old, new = (
        trained(LINEAR, 3),
        trained(LINEAR.replace(rules=[{"match": "stem", "frozen": True}]), 0),
    )
    with one_warning("frozen"):
        new[1].load_state_dict(on_disk(old[1].state_dict()))
    train(*new, range(2))
    new[1].run.change(LINEAR)
    train(*new, range(1))
    assert new[1].state[new[0].stem.bias]["step"] == 4


@pytest.mark.parametrize("wrap", [nn.DataParallel, torch.compile])
def test_a_state_saved_under_a_wrapper_loads_without_it(wrap):
    old, new = trained(LINEAR, 2, wrap=wrap), trained(LINEAR, 0)
    new[1].load_state_dict(on_disk(old[1].state_dict()))
    assert_same_moments(old, new)


@pytest.mark.parametrize("name", ["sgd", "rmsprop"])
def test_momentum_can_be_turned_on(name):
    model, optimizer = trained(Plan(optimizer=name, lr=1e-3), 2)
    optimizer.run.change(Plan(optimizer={name: {"momentum": 0.9}}, lr=1e-3))
    train(model, optimizer, range(2))
    assert optimizer.state[model.head.bias]["momentum_buffer"].any()


def test_named_parameters_join_the_plan():
    plan = Plan(optimizer={"sgd": {"momentum": 1e-30}}, lr=1e-3, schedule="cosine")
    optimizer = lrplan.torch.optimizer(params := ones("old"), plan, 10)
    for _ in range(5):
        moves(params, optimizer)
    params |= ones("new")
    for group, part in [
        ({"params": [params["new"]]}, "named_parameters"),
        ({"params": [("new", params["new"])], "lr": 1}, "rule"),
        ({"params": [("again", params["old"])]}, "already"),
    ]:
        with refused(part):
            optimizer.add_param_group(group)
    optimizer.add_param_group({"params": [("new", params["new"])]})
    assert moves(params, optimizer) == close({"old": 5e-4, "new": 5e-4})
    lrplan.torch.optimizer(ones("new", "old"), plan, 10).load_state_dict(
        on_disk(optimizer.state_dict())
    )


def test_a_layer_that_the_user_unfreezes_joins_by_add_param_group():
    model = Net()
    model.stem.requires_grad_(False)
    optimizer = lrplan.torch.optimizer(model, {"lr": 1, "layer_decay": 0.5})
    optimizer.add_param_group(
        {"params": model.stem.requires_grad_().named_parameters(prefix="stem")}
    )
    train(model, optimizer, [0])
    assert (model.stem.bias - Net().stem.bias).abs().tolist() == close([0.125] * 4, rel=1e-4)


def test_a_stock_checkpoint_loads_if_it_has_names():
    model = Net()
    stock = torch.optim.AdamW(reversed(list(nn.DataParallel(model).named_parameters())), 0.01)
    train(model, stock, range(40))
    new = trained(LINEAR, 0)
    with one_warning("update 40", "0.01 -> 0.0006"):
        new[1].load_state_dict(on_disk(stock.state_dict()))
    assert_same_moments((model, stock), new)


def foreign_states():
    def stock(kind, params, **options):
        model = Net()
        train(model, optimizer := kind(params(model), **options), [0])
        return optimizer.state_dict()

    def edited(edit):
        edit(state := on_disk(trained(LINEAR, 1)[1].state_dict()))
        return state

    def newer(state):
        record = json.loads(state["param_groups"][0]["lrplan"])
        record["run"]["version"] = 99
        state["param_groups"][0]["lrplan"] = json.dumps(record)

    yield stock(torch.optim.AdamW, Net.parameters), "attach"
    yield stock(torch.optim.Adam, Net.named_parameters), "not of adamw"
    yield stock(torch.optim.SGD, Net.named_parameters, momentum=0.9), "not of adamw"
    yield stock(torch.optim.AdamW, lambda model: model.named_parameters(prefix="other")), "none of"
    yield Net().state_dict(), "no optimizer's state"
    yield {"state": {}, "param_groups": [3]}, "damaged"
    yield edited(newer), "Upgrade"
    yield edited(lambda state: state["param_groups"][0].update(lrplan="{")), "damaged"
    yield edited(lambda state: state["param_groups"][0].pop("lrplan")), "damaged"
    yield edited(lambda state: state["lrplan_names"].pop()), "damaged"
    yield edited(lambda state: state["state"].pop(3)), "did not arrive"
    yield edited(lambda state: state["state"][3].pop("exp_avg")), "does not fit"
    yield edited(lambda state: state["state"][3].update(exp_avg=torch.ones(9))), "shape"
    yield edited(lambda state: state["state"][3].update(step="x")), "damaged"
    yield edited(lambda state: state["state"][3].update(lrplan_step=8)), "damaged"


def test_a_corrupt_or_foreign_state_leaves_the_optimizer_as_it_was():
    plan = LINEAR.replace(layer_decay=0.5)
    (model, optimizer), (twin, twins) = trained(plan, 3), trained(plan, 3)
    for state, part in foreign_states():
        with refused(part):
            optimizer.load_state_dict(state)
    train(model, optimizer, [3])
    train(twin, twins, [3])
    assert_same_weights(model, twin)
    assert optimizer.run.state_dict() == twins.run.state_dict()


def test_loading_leaves_the_given_state_alone():
    state = on_disk(trained(LINEAR, 2)[1].state_dict())
    before = copy.deepcopy(state)
    trained(LINEAR, 0)[1].load_state_dict(state)
    assert str(state) == str(before)


def test_a_checkpoint_of_format_version_1_opens_and_trains_on():
    saved = torch.load(ROOT / "tests/fixtures/torch-v1.pt", weights_only=True)
    model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2))
    optimizer = lrplan.torch.optimizer(
        model, ROOT / "tests/fixtures/plan-v1.yaml", samples_per_update=8
    )
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    model(torch.ones(3)).square().sum().backward()
    optimizer.step()
    torch.testing.assert_close(model.state_dict(), saved["next"], rtol=1e-6, atol=1e-7)
