"""The rates that `tune` finds for the kinds of model that a first guess easily gets wrong."""

import copy
import functools

import pytest
import torch
from torch import nn

import lrplan.torch
from lrplan.torch._tune.guess import Part
from lrplan.torch._tune.pulls import Pull
from lrplan.torch._tune.search import Search
from lrplan.torch._tune.survey import Facts, Survey
from lrplan.torch._tune.trials import Outcome

TOTAL = 100
PLAN = {"schedule": [{"warmup": "10%"}, "cosine"]}
POINTS = torch.randn(TOTAL + 8, 64, 8, generator=torch.Generator().manual_seed(0))
LABELS = (POINTS[..., :4] * POINTS[..., 4:]).argmax(-1)


def classifying(model, at):
    return nn.functional.cross_entropy(model(POINTS[at]), LABELS[at])


def held_out(model, loss=classifying):
    return sum(loss(model, at).item() for at in range(TOTAL, TOTAL + 8)) / 8


def trained(model, plan, loss=classifying, batches=range(TOTAL)):
    model = copy.deepcopy(model)
    optimizer = lrplan.torch.optimizer(model, plan, TOTAL)
    for at in batches:
        loss(model, at).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def tuned(model, plan=PLAN, loss=classifying, batches=range(TOTAL)):
    keys = {"total": TOTAL, "validate": lambda: held_out(model, loss), "progress": False}
    return lrplan.torch.tune(model, plan, functools.partial(loss, model), batches, **keys)


def untrained(outputs=4):
    torch.manual_seed(0)
    layers = [nn.Linear(8, 48), nn.ReLU()]
    for _ in range(2):
        layers += nn.Linear(48, 48), nn.ReLU()
    return nn.Sequential(*layers, nn.Linear(48, outputs))


@pytest.fixture(scope="module")
def body():
    return trained(untrained(), PLAN | {"lr": 0.03})[:-1]


def rates(model, plan):
    run = lrplan.torch.optimizer(copy.deepcopy(model), plan, TOTAL).run
    return functools.partial(run.lr, step=10)


def test_the_hidden_layer_of_a_new_head_is_not_taken_for_a_trained_one(body):
    torch.manual_seed(1)
    model = nn.Sequential(body, nn.Linear(48, 48), nn.ReLU(), nn.Linear(48, 4))
    plan = tuned(model).trials[0].plan
    assert [rule.name for rule in plan.rules if "^1.weight" in (rule.match or ())] == ["neck"]
    assert rates(model, plan)("1.weight") > 1.5 * rates(model, plan)("0.4.weight")


def test_no_layer_of_an_untrained_model_is_a_neck():
    assert "neck" not in str(tuned(untrained()))


def test_under_sgd_a_new_head_on_trained_layers_has_its_own_rate(body):
    torch.manual_seed(1)
    model = nn.Sequential(body, nn.Linear(48, 4))
    plan = PLAN | {"optimizer": {"sgd": {"momentum": 0.9}}}
    first = rates(model, tuned(model, plan).trials[0].plan)
    assert first("1.weight") > 3 * first("0.4.weight")


def test_where_few_examples_are_learned_by_heart_the_matrices_slow_down_with_the_head():
    model, batches = untrained(), [0, 1, 2, 3] * (TOTAL // 4)
    found = tuned(model, batches=batches)
    before, after = rates(model, found.trials[0].plan), rates(model, found.plan)
    assert all(after(name) < before(name) / 3 for name in ("4.weight", "6.weight"))
    assert held_out(trained(model, found.plan, batches=batches)) < found.trials[0].loss / 1.5


def with_batch_norms():
    layers = [x for layer in untrained()[:-1:2] for x in (layer, nn.BatchNorm1d(48), nn.ReLU())]
    return nn.Sequential(*layers, nn.Linear(48, 4))


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_with_few_examples_features_that_suit_the_task_are_kept_and_the_head_learns(seed):
    body = trained(with_batch_norms(), PLAN | {"lr": 0.01})[:-1]
    torch.manual_seed(seed)
    model, batches = nn.Sequential(body, nn.Linear(48, 4)), [seed] * TOTAL
    found = tuned(model, batches=batches)
    before, after = rates(model, found.trials[0].plan), rates(model, found.plan)
    kept, head = (after(name) / before(name) for name in ("0.3.weight", "1.weight"))
    assert kept < min(1 / 5, head)
    faster = {"rules": [{"match": "^1", "lr_mult": 10}]}
    grid = [PLAN | keys | {"lr": 1e-4 * 3**k} for k in range(6) for keys in ({}, faster)]
    best = min(held_out(trained(model, plan, batches=batches)) for plan in grid)
    assert held_out(trained(model, found.plan, batches=batches)) < 1.05 * best


def test_of_new_batch_norms_and_a_head_that_are_pulled_outwards_only_the_head_speeds_up():
    def factors(is_scale_free):
        sorts = ("matrices", "norms", "head")
        facts = {sort: Facts(sort, 1, 1, 1, True, is_scale_free) for sort in sorts}
        search = Search(Survey(facts, 2, 2, 2, False), 1, [Part(s, [s], 1) for s in sorts])
        search.proposal()
        pulls = {"matrices": Pull(0, 1), "norms": Pull(2, 1), "head": Pull(2, 1)}
        search.record(Outcome(0.7, 0.7, TOTAL, pulls))
        return search.proposal().factors

    held, free = factors(True), factors(False)
    assert held["norms"] < 1.2 < min(free["norms"], held["head"])


def test_large_targets_get_a_faster_head_and_a_note():
    def head_rate_and_report(size):
        def loss(model, at):
            x = POINTS[at]
            return (model(x) - size * x[:, :1] * x[:, 1:2]).square().mean()

        found = tuned(model := untrained(outputs=1), loss=loss)
        assert held_out(trained(model, found.plan, loss), loss) < 0.1 * size**2
        return rates(model, found.trials[0].plan)("6.weight"), str(found)

    (usual, plain), (faster, noted) = map(head_rate_and_report, (1, 1000))
    assert faster > 5 * usual
    assert "standardise" in noted
    assert "standardise" not in plain


@pytest.mark.parametrize("optimizer", ["sgd", {"sgd": {"momentum": 0.9}}])
def test_the_bias_of_a_linear_model_bounds_its_rate_however_faint_the_features(optimizer):
    def first_lr(size):
        def loss(model, at):
            return nn.functional.cross_entropy(model(size * POINTS[at]), LABELS[at])

        torch.manual_seed(0)
        return tuned(nn.Linear(8, 4), PLAN | {"optimizer": optimizer}, loss).trials[0].lr

    assert first_lr(1e-3) < 2 * first_lr(1e-2)
