"""`diff` says what the load of a real optimizer says."""

import contextlib
import warnings

import pytest
import torch
from helpers import close, refused
from torch import nn
from torch_helpers import Net, train

import lrplan.torch
from lrplan import PlanChanged, PlanError, tools

PLAN = {"lr": 0.1, "schedule": "cosine"}

pytestmark = [pytest.mark.usefixtures("command"), pytest.mark.filterwarnings("ignore:.*guess")]


def built(model, plan, total):
    return lrplan.torch.optimizer(model, plan, total)


def attached(model, plan, total):
    groups = [{"params": model.head.parameters(), "betas": (0.5, 0.9), "weight_decay": 0.1}]
    groups.append({"params": model.blocks.parameters()})  # and another optimizer has the stem
    return lrplan.torch.attach(torch.optim.NAdam(groups, 0.1), model, plan, total=total)


def net(outputs=2):
    model = Net()
    model.blocks[0].norm.requires_grad_(False)
    model.head = nn.Linear(4, outputs)
    return model


@pytest.mark.parametrize("bind", [built, attached])
@pytest.mark.parametrize(
    ("keys", "total", "outputs"),
    [
        ({}, 20, 2),
        ({}, 40, 2),
        ({"lr": 0.2}, 20, 2),
        ({"lr": None}, 20, 2),
        ({"lr": 0.2, "on_change": "continue"}, 20, 2),
        ({"layer_decay": 0.5}, 20, 2),
        ({}, 20, 3),
        ({"on_load": {"reset": ["head"]}}, 20, 3),
    ],
)
def test_diff_agrees_with_a_real_resume(bind, keys, total, outputs):
    train(model := net(), old := bind(model, PLAN, 20), range(4))
    old.run.scale(0.5, "head")
    torch.save(old.state_dict(), "last.pt")
    plan, model = {**PLAN, **keys}, net(outputs)
    torch.save(model.state_dict(), "weights.pt")
    if bind is built and plan["lr"] is None:
        with refused("lr"):
            tools.diff("last.pt", plan)
        return
    sources = [model, "weights.pt", *[None] * (outputs == 2)]
    found = [tools.diff("last.pt", plan, source, total=total) for source in sources]
    new, is_loaded = bind(model, plan, total), False
    with warnings.catch_warnings(record=True) as said, contextlib.suppress(PlanError):
        warnings.simplefilter("always", PlanChanged)
        new.load_state_dict(torch.load("last.pt"))
        is_loaded = True
    for difference in found:
        assert ("refused" in difference.remark) != is_loaded
        assert bool(difference) == (bool(said) or not is_loaded)
        if is_loaded:
            assert difference.changes == new.run.history[-1].get("changes", [])
            for name in ("head.weight", "blocks.1.fc.bias"):
                pair = (old.run.lr(name), new.run.lr(name))
                assert difference.rates.get(name, pair[:1] * 2) == close(pair)


def test_two_checkpoints_differ_by_their_totals_and_what_is_assumed_is_said():
    for total in (100, 1000):
        (optimizer := built(Net(), PLAN, total)).run.advance(50)
        torch.save(optimizer.state_dict(), f"{total}.pt")
    found = tools.diff("100.pt", "1000.pt")
    assert found.changes == ["total: 100 -> 1000"]
    assert found.rates["head.bias"] == close((0.05, optimizer.run.lr("head.bias")))
    assert "Taken from the checkpoint: total 100, the parameters." in str(
        tools.diff("100.pt", PLAN)
    )
    assert tools.diff("100.pt", PLAN, total=200, at="75%").step == 150


def test_without_a_model_each_rule_is_resumed_alone():
    a, b = ({"lr": 0, "rules": [{"match": "head", "lr": rate}]} for rate in (1e-3, 2e-3))
    assert tools.diff(a, b).rates == {"1: match: head": (1e-3, 2e-3)}
    assert "refused" in tools.diff(a, {**b, "on_change": "continue"}, at=5).remark


def test_long_names_are_told_apart_by_their_ends():
    shapes = {
        f"base_model.model.model.layers.{layer}.{part}.lora_{side}.default.weight": (2, 2)
        for layer in range(2)
        for part in ("self_attn.q_proj", "mlp.up_proj")
        for side in "AB"
    }
    plan = lrplan.Plan(lr=1, rules=[{"match": "lora_B", "lr_mult": 16}])
    rows = str(tools.diff(plan, plan.replace(lr=2), shapes)).splitlines()[-2:]
    assert ("lora_A" in rows[0], "lora_B" in rows[1]) == (True, True)


def test_a_mistyped_name_is_said_not_to_exist():
    with refused("plan.yam: there is no such file"):
        tools.diff(PLAN, "plan.yam")


def test_a_layer_that_trained_only_for_a_while_has_moments_that_must_fit():
    plan = PLAN | {"rules": [{"match": "head", "frozen_until": 1, "frozen_after": 3}]}
    train(model := net(), old := built(model, plan, 20), range(5))
    assert "refused" in tools.diff(old.run, plan, net(3)).remark
    with refused("head", "shape"):
        built(net(3), plan, 20).load_state_dict(old.state_dict())


def test_it_tells_of_a_live_total_and_of_adjustments_that_end():
    run = built(net(), PLAN, 20).run
    run.advance(4)
    run.change(total=40)
    run.scale(0.1, "head")
    found = tools.diff(run, PLAN | {"lr": 0.05})
    assert "total 40" in found.remark
    assert 'a new peak ends the adjustments of "head.weight", "head.bias"' in found.remark
    assert found.rates["head.bias"][1] == close(5 * found.rates["head.bias"][0])
