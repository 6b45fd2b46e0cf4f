import copy
import itertools
import random

import pytest
import torch
from helpers import close, refused
from torch import nn
from torch_helpers import Net, assert_same_weights, loss, ones, train

import lrplan.torch

PLAN = {
    "lr": 0.01,
    "schedule": [{"warmup": 5}, "cosine"],
    "rules": [{"match": "0.stem", "lr_mult": 0.1}],
}


def test_the_sweep_keeps_the_plans_ratios():
    model, seen = nn.ParameterDict(ones("a", "b")), []
    plan = {
        "optimizer": "sgd",
        "lr": 3,
        "schedule": {"warmup": 9},
        "rules": [{"match": "b", "lr_mult": 0.1}],
    }

    def measured(batch):
        seen.append(torch.cat([model.a, model.b]).detach())
        return (model.a + model.b).sum()

    optimizer = lrplan.torch.optimizer(model, plan)
    found = lrplan.torch.find(
        model, optimizer, measured, [0], low=1e-5, high=1e-1, steps=5, progress=False
    )
    assert found.peaks == close([1e-5, 1e-4, 1e-3, 1e-2, 1e-1])
    moved = -torch.stack(seen).diff(dim=0)
    assert moved.tolist() == [close([peak, peak / 10], rel=1e-6) for peak in found.peaks[:-1]]


@pytest.mark.parametrize("fails_at", [None, 7])
def test_everything_is_restored_exactly(fails_at):
    def noisy(step):
        if step == fails_at:
            raise KeyboardInterrupt
        return loss(model, step)

    model = nn.Sequential(Net(), nn.BatchNorm1d(2), nn.Dropout())
    optimizer = lrplan.torch.optimizer(model, PLAN, 20)
    train(model, optimizer, range(3))
    loss(model, 9).backward()
    (twin, twins), random = copy.deepcopy((model, optimizer)), torch.get_rng_state()
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        theirs.grad = ours.grad.clone()
    with pytest.raises(KeyboardInterrupt) if fails_at else torch.no_grad():
        lrplan.torch.find(model, optimizer, noisy, range(10), steps=30, progress=False)
    assert optimizer.run.state_dict() == twins.run.state_dict()
    train(model, optimizer, range(3))
    torch.set_rng_state(random)
    train(twin, twins, range(3))
    assert_same_weights(model, twin)


def test_it_stops_on_divergence_and_suggests_a_peak_that_trains(tmp_path):
    model = Net()
    optimizer = lrplan.torch.optimizer(model, {"optimizer": "sgd", "lr": 1})
    found = lrplan.torch.find(model, optimizer, lambda step: loss(model, step), range(9), high=1e3)
    assert found.suggestion < found.peaks[-1] < 10
    optimizer.run.set_lr(found.suggestion)
    train(model, optimizer, range(100))
    assert loss(model, 0) < 0.1 * loss(Net(), 0)
    found.plot(tmp_path / "range.svg")
    assert "suggested" in (tmp_path / "range.svg").read_text()
    with refused("no batches"):
        lrplan.torch.find(model, optimizer, loss, [], progress=False)


def swept(curve, model=None, **keys):
    """With a loss that depends only on the peak that is being tried."""
    torch.manual_seed(0)
    model, count = model or nn.Linear(32, 32), itertools.count()

    def given(_):
        return 0 * model.weight.sum() + curve(1e-7 * 10 ** (next(count) * 7 / 99))

    optimizer = lrplan.torch.optimizer(model, {"lr": 1})
    return lrplan.torch.find(model, optimizer, given, [0], **keys)


@pytest.mark.parametrize("seed", range(5))
def test_noise_on_a_wide_floor_does_not_move_the_suggestion(seed):
    noise = random.Random(seed)
    found = swept(lambda peak: (0.1 if 1e-3 < peak < 0.4 else 2) * noise.uniform(0.5, 1.5))
    assert found.suggestion == close(0.02 / 2, rel=0.4)


def test_a_trained_output_layer_gets_a_lower_suggestion_from_the_same_losses():
    torch.manual_seed(0)
    layers = nn.Linear(32, 32), nn.Linear(32, 32)
    layers[1].weight.data += 0.1 * torch.randn(32, 1) * torch.randn(32)  # as an update does
    fresh, trained = (swept(lambda p: 1 if 1e-3 < p < 0.1 else 2, each) for each in layers)
    assert fresh.losses == trained.losses
    assert trained.suggestion < fresh.suggestion / 3


def test_a_new_head_of_two_rows_is_not_taken_for_a_trained_one():
    def suggestion(seed):
        head = nn.Linear(32, 2)
        head.weight.data = torch.randn(2, 32, generator=torch.Generator().manual_seed(seed))
        return swept(lambda p: 1 if 1e-3 < p < 0.1 else 2, model=head, progress=False).suggestion

    assert len(set(map(suggestion, range(30)))) == 1


@pytest.mark.parametrize("seed", range(20))
def test_a_few_easy_batches_at_a_low_rate_are_not_taken_for_the_valley(seed):
    def curve(peak):
        easy, learning = 2e-6 < peak < 1e-5, 3e-3 < peak < 3e-2
        return 2 - 0.3 * (easy or learning) + (peak > 3e-2) + noise.gauss(0, 0.1)

    noise = random.Random(seed)
    assert 1e-3 < swept(curve, progress=False).suggestion < 1e-2


def test_noise_alone_gives_no_suggestion_but_a_reason(capsys):
    noise = random.Random(0)
    found = swept(lambda peak: noise.gauss(2, 0.2))
    assert found.suggestion is None
    assert "noise" in found.reason
    assert "noise" in capsys.readouterr().err


def test_the_sweep_goes_on_past_1_until_the_loss_rises():
    found = swept(lambda peak: 1 if 3 < peak < 48 else 2, progress=False)
    assert found.suggestion == close(12 / 2, rel=0.3)  # the peaks are 18% apart
    assert 48 < found.peaks[-1] < 200
    assert swept(lambda peak: 2, high=1, progress=False).peaks[-1] == close(1)


class Counting(torch.optim.SGD):
    def __init__(self, params, lr):
        super().__init__(params, lr)
        self.calls = 0

    def step(self, closure=None):
        self.calls += 1
        return super().step(closure)


def test_without_an_lr_in_the_plan_the_sweep_is_of_the_fastest_rate():
    model, seen = nn.ParameterDict(ones("a", "b")), []

    def measured(batch):
        seen.append(torch.cat([model.a, model.b]).detach())
        return (model.a + model.b).sum()

    members = [Counting([model.a], 1e-3), torch.optim.SGD([model.b], 1e-4)]
    optimizer = lrplan.torch.attach(members, model, {}, 0)
    lrplan.torch.find(model, optimizer, measured, [0], low=0.01, high=0.1, steps=2, progress=False)
    assert (seen[0] - seen[1]).tolist() == close([0.01, 0.001], rel=1e-5)
    assert members[0].calls == 0


def test_the_sweep_follows_a_model_that_moved_and_refuses_one_that_was_resized():
    def swept():
        return lrplan.torch.find(model, optimizer, lambda step: loss(model, step), range(9), **few)

    few = {"low": 1e-3, "high": 1e-2, "steps": 9, "progress": False}
    with torch.device("meta"):
        model = Net()
    optimizer = lrplan.torch.optimizer(model, {"lr": 0.01})
    model.to_empty(device="cpu").load_state_dict(Net().state_dict())
    losses = swept().losses
    assert losses[-1] < losses[0]
    train(model, optimizer, range(1))
    model.head.weight.data, model.head.bias.data = torch.ones(9, 4), torch.ones(9)
    with refused("head"):
        swept()
