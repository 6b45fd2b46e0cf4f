"""`tune`, judged by training with what it gives."""

import copy
import math
import random

import pytest
import torch
from helpers import close, refused
from torch import nn
from torch_helpers import Net, assert_same_weights, batch

import lrplan.torch
from lrplan import Plan

TOTAL = 40
PLAN = {"schedule": [{"warmup": "10%"}, "cosine"], "weight_decay": 0.01}


def loss_of(model):
    def loss(step):
        x = batch(step)
        return (model(x) - (2 * x[:, :2] * x[:, 2:]).sin()).square().mean()

    return loss


@torch.no_grad()
def held_out(model):
    return sum(map(loss_of(model.eval()), range(-8, 0))) / 8


def tune(model, plan=PLAN, loss=None, batches=range(TOTAL), **keys):
    keys = {"total": TOTAL, "progress": False, "validate": lambda: held_out(model), **keys}
    return lrplan.torch.tune(model, plan, loss or loss_of(model), batches, **keys)


def rates(model, plan):
    run = lrplan.torch.optimizer(copy.deepcopy(model), plan, TOTAL).run
    return {name: run.lr(name, step=10) for name, _ in model.named_parameters()}


def counting(model, calls, at=None, then=None):
    def loss(step):
        calls.append(step)
        return then() if len(calls) == at else loss_of(model)(step)

    return loss


@pytest.mark.parametrize("optimizer", ["adamw", "muon", "rmsprop", "lamb", "lars", "sgd"])
def test_it_comes_near_the_best_of_a_wide_grid(optimizer):
    points = torch.randn(TOTAL + 8, 64, 8, generator=torch.Generator().manual_seed(0))
    labels = (points[..., :4] * points[..., 4:]).argmax(-1)

    def task():
        torch.manual_seed(0)
        hidden = nn.Linear(8, 48), nn.ReLU(), nn.Linear(48, 48), nn.ReLU()
        model = nn.Sequential(*hidden, nn.Linear(48, 4))
        return model, lambda at: nn.functional.cross_entropy(model(points[at]), labels[at])

    def held_out(loss):
        return sum(loss(at).item() for at in range(TOTAL, TOTAL + 8)) / 8

    def gain(plan):
        model, loss = task()
        start, stepper = held_out(loss), lrplan.torch.optimizer(model, plan, TOTAL)
        for at in range(TOTAL):
            loss(at).backward()
            stepper.step()
            stepper.zero_grad()
        return start - held_out(loss)

    plan, (model, loss) = PLAN | {"optimizer": optimizer}, task()
    grid = [gain(plan | {"lr": 10 ** (power / 2)}) for power in range(-7, 5)]
    found = tune(model, plan, loss, validate=lambda: held_out(loss))
    assert gain(found.plan) > 0.85 * max(filter(math.isfinite, grid)) > 0.1


@pytest.mark.parametrize("budget", [1, 1.5, 2, 3, 8])
def test_it_keeps_to_its_budget(budget):
    model, calls = Net(), []
    found = tune(model, loss=counting(model, calls), budget=budget)
    assert found.cost == len(calls) / TOTAL <= budget
    assert len(found.trials) >= math.floor(budget)


def test_a_larger_budget_only_adds_trials():
    assert tune(Net(), budget=6).trials[:3] == tune(Net(), budget=3).trials


@pytest.mark.parametrize("interrupted_at", [None, 1, 20, 70])
def test_everything_is_restored(interrupted_at):
    def interrupt():
        raise KeyboardInterrupt

    model = nn.Sequential(Net(), nn.BatchNorm1d(2), nn.Dropout(0.1))
    model[0].head.bias.requires_grad_(False)
    loss_of(model)(0).backward()
    twin, grads = copy.deepcopy(model), [weight.grad for weight in model.parameters()]
    states = torch.get_rng_state(), random.getstate()
    plan = PLAN | {"rules": [{"match": ["stem", "^1"], "frozen_until": 30}], "freeze_stats": True}
    loss = counting(model, [], interrupted_at, interrupt)
    if interrupted_at == 1:  # there is nothing to give yet
        with pytest.raises(KeyboardInterrupt):
            tune(model, plan, loss)
    else:
        found = tune(model, plan, loss)
        assert len(found.trials) == {None: 3, 20: 0, 70: 1}[interrupted_at]
        assert ("Interrupted" in str(found)) == bool(interrupted_at)
    assert_same_weights(model, twin)
    assert all(weight.grad is grad for weight, grad in zip(model.parameters(), grads, strict=True))
    assert all(layer.training for layer in model.modules())
    assert [w.requires_grad for w in model.parameters()] == [
        w.requires_grad for w in twin.parameters()
    ]
    assert torch.equal(torch.get_rng_state(), states[0])
    assert random.getstate() == states[1]


def test_every_trial_sees_the_same_batches():
    model, calls = Net(), []
    loader = torch.utils.data.DataLoader(range(15), batch_size=None, shuffle=True)
    found = tune(model, loss=counting(model, calls), batches=loader)
    length = found.trials[0].updates
    assert calls[-length:] == calls[-2 * length : -length] != sorted(calls[-length:])


@pytest.mark.parametrize("keys", [{"lr_mult": 0.03}, {"lr": 3e-5}])
def test_a_rule_keeps_its_ratio_and_the_plan_all_else(keys):
    rules = [{"match": "blocks.0", **keys}, {"match": "stem", "frozen": True}]
    plan = Plan(**PLAN, lr=1e-3, rules=rules, layer_decay=0.5, optimizer={"adamw": {"beta2": 0.9}})
    found = tune(Net(), plan).plan
    before, after = rates(Net(), plan), rates(Net(), found)
    assert found.lr != plan.lr
    for name in ("blocks.0.fc.weight", "blocks.0.norm.bias"):
        assert after[name] / found.lr == close(before[name] / plan.lr)
    assert after["stem.weight"] == 0
    assert found.replace(lr=plan.lr, rules=rules) == plan


def test_the_plan_is_short_and_the_same_from_a_file(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), *(nn.Linear(4, 4) for _ in range(60)), nn.Linear(4, 2))
    for layer in model[1:-1]:
        layer.register_forward_hook(lambda _, given, made: given[0] + made.tanh() / 60)
        layer.weight.data *= 10 ** (8 * torch.rand(()) - 6)
    found = tune(model, budget=1)
    found.plan.save(tmp_path / "tuned.yaml")
    assert len(found.plan.rules) <= 20
    assert rates(model, tmp_path / "tuned.yaml") == rates(model, found.plan)


def test_a_trial_that_diverges_is_a_result(tmp_path):
    model = Net()
    found = tune(model, loss=counting(model, [], 10, lambda: loss_of(model)(0) * math.nan))
    assert math.isinf(found.trials[0].loss)
    assert found.plan.lr < found.trials[0].lr
    assert "diverged" in str(found)
    found.plot(tmp_path / "trials.svg")
    assert "diverged" in (tmp_path / "trials.svg").read_text()


def test_validation_decides_and_an_edge_is_told():
    model = Net()
    found = tune(model, validate=lambda: 1 + (model.head.weight - Net().head.weight).norm())
    assert "if it is an accuracy" in str(found)
    assert found.plan.lr < found.trials[0].lr / 2
    assert "the lowest lr" in str(found)
    assert "cannot see overfitting" in str(tune(model, validate=None))


def test_it_shows_progress(capsys):
    tune(Net(), progress=True, budget=1)
    assert "Tuned" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"batches": iter(range(200))}, "one-shot"),
        ({"batches": []}, "too few batches"),
        ({"batches": range(3), "updates_per_epoch": 10}, "too few batches"),
        ({"total": None, "plan": {}}, "total"),
        ({"total": 3}, "too few"),
        ({"budget": 0.5}, "budget"),
        ({"validate": lambda: math.nan}, "not finite"),
        ({"validate": lambda: {"loss": 1}}, "one number"),
        ({"plan": {"rules": [{"match": "haed", "lr_mult": 2}]}}, "head"),
        ({"plan": {"lr": {"linear": {"start": 0.1}}}}, "absolute rates"),
    ],
)
def test_bad_input_is_refused_before_any_trial(keys, said):
    model, calls = Net(), []
    with refused(said):
        tune(model, loss=counting(model, calls), **keys)
    assert len(calls) <= 2
    assert_same_weights(model, Net())


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda value: value * math.inf, "not finite"),
        (torch.Tensor.item, "no gradient"),
        (lambda value: value.expand(3), "3 numbers"),
    ],
)
def test_a_loss_that_cannot_be_trained_on_is_refused(spoil, said):
    model = Net()
    with refused(said):
        tune(model, loss=lambda step: spoil(loss_of(model)(step)))
    assert_same_weights(model, Net())


def test_a_part_that_was_held_back_is_sped_up_beside_the_rest():
    """The table counts for little in the output, so it has far to go. No first guess sees that."""
    torch.manual_seed(0)
    model = nn.ModuleDict({"net": Net(), "table": nn.Embedding(8, 2)})
    offsets = torch.randn(8, 2)

    def loss(step):
        return loss_of(model["net"])(step) + (model["table"].weight / 50 - offsets).square().mean()

    def table_over_net(plan):
        found = rates(model, plan)
        return found["table.weight"] / found["net.blocks.0.fc.weight"]

    found = tune(model, loss=loss, validate=lambda: sum(map(loss, range(-8, 0))) / 8)
    assert table_over_net(found.plan) > 3 * table_over_net(found.trials[0].plan)


def test_layers_before_a_batch_norm_start_faster():
    def first_lr(mode):
        torch.manual_seed(0)
        hidden = nn.Linear(3, 32, bias=False), nn.BatchNorm1d(32), nn.ReLU()
        model = nn.Sequential(*hidden, nn.Linear(32, 2)).train(mode)
        return tune(model, budget=1).trials[0].lr

    assert first_lr(True) > 1.5 * first_lr(False)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.complex64])
def test_other_types_of_weights(dtype):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 8, dtype=dtype), nn.Linear(8, 2, dtype=dtype))

    def loss(step):
        x = batch(step).to(dtype)
        return (model(x) - x[:, :2]).abs().square().mean()

    found = tune(model, loss=loss, validate=lambda: loss(-1))
    assert min(trial.loss for trial in found.trials) < loss(-1).item() / 10


def test_sparse_gradients():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(20, 8, sparse=True), nn.Linear(8, 1))

    def loss(step):
        rows = torch.arange(step, step + 8) % 20
        return (model(rows)[:, 0] - rows % 2).square().mean()

    plan = {"schedule": "cosine", "optimizer": {"sgd": {"momentum": 0.9}}}
    found = tune(model, plan, loss, validate=lambda: loss(0))
    assert min(trial.loss for trial in found.trials) < loss(0).item() / 10


@pytest.mark.parametrize("optimizer", ["adamw", "sgd", {"sgd": {"momentum": 0.9}}])
def test_a_linear_probe_on_faint_features(optimizer):
    """Its weights must grow far beyond their first size."""
    points = torch.randn(TOTAL + 1, 64, 8, generator=torch.Generator().manual_seed(0))
    labels = (points[..., :4] + points[..., 4:]).argmax(-1)
    torch.manual_seed(0)
    model = nn.Linear(8, 4, bias=False)

    def loss(at):
        return nn.functional.cross_entropy(model(points[at] / 10), labels[at])

    start, plan = loss(TOTAL).item(), PLAN | {"optimizer": optimizer, "weight_decay": 0}
    found = tune(model, plan, loss, validate=lambda: loss(TOTAL))
    assert min(trial.loss for trial in found.trials) < start / 4


def test_the_report_shows_how_the_trials_differ():
    found = tune(Net())
    lines = [line.split() for line in str(found).splitlines()]
    header = next(line for line in lines if line[:1] == ["trial"])
    for row, trial in zip(lines[lines.index(header) + 1 :], found.trials, strict=False):
        factor = next((rule.lr_mult for rule in trial.plan.rules if rule.name == "head"), 1)
        assert row[header.index("head")] == f"x{factor:g}"
    assert "head: head." in str(found)
