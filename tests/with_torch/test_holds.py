"""A plan's hold on a model: how it ends, what copies get, two plans at once, and statistics."""

import copy
import gc
import io
import pickle

import pytest
import torch
from helpers import one_warning, refused
from torch import nn
from torch_helpers import Net, assert_same_weights, loss, train

import lrplan.torch


def freezing(*parts, **keys):
    rules = [{"match": list(parts), "frozen": True}] if parts else []
    return {"optimizer": "sgd", "lr": 0.1, "rules": rules, **keys}


def stock_sgd(model, *frozen):
    named = model.named_parameters()
    return torch.optim.SGD([p for name, p in named if not name.startswith(frozen)], 0.1)


def traces(model):
    things = [*model.modules(), *model.parameters()]
    hooks = [h for p in model.parameters() for h in p._post_accumulate_grad_hooks or ()]
    return [key for thing in things for key in vars(thing) if "lrplan" in key] + hooks


@pytest.mark.parametrize("distributed", [False, True])
def test_the_hold_ends_with_the_optimizer(distributed, monkeypatch):
    if distributed:
        monkeypatch.setenv("WORLD_SIZE", "1")
    model, plain = Net(), Net()
    stock_sgd(model)  # torch's first optimizer imports modules, and is caught in their frames
    optimizer = lrplan.torch.optimizer(model, freezing("stem"))
    train(model, optimizer, [0])
    run = optimizer.run
    del optimizer
    run.scale(0.5)
    assert traces(model) == []
    train(model, stock_sgd(model), [1])
    train(plain, stock_sgd(plain, "stem"), [0])
    plain.zero_grad()
    train(plain, stock_sgd(plain), [1])
    assert_same_weights(model, plain, 1e-7)


def test_what_the_user_freezes_meanwhile_stays_frozen():
    optimizer = lrplan.torch.optimizer(model := Net(), freezing("stem"))
    model.stem.bias.requires_grad_(False)
    assert lrplan.torch.optimizer(model, freezing()).run.lr("stem.bias") == 0
    optimizer.itself = optimizer  # as a trainer may hold it in a cycle
    del optimizer
    gc.collect()
    assert [param.requires_grad for param in model.stem.parameters()] == [True, False]


def saved_and_loaded(model):
    torch.save(model, stream := io.BytesIO())
    assert b"lrplan." not in stream.getvalue()
    return torch.load(io.BytesIO(stream.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "copied", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), saved_and_loaded]
)
def test_a_copy_does_not_inherit_the_hold(copied):
    model = nn.Sequential(nn.BatchNorm1d(3), Net())
    model[1].stem.weight.note = "the user's own"
    model[1].head.bias.requires_grad_(False)
    optimizer = lrplan.torch.optimizer(model, freezing("^0", "stem", freeze_stats=True))
    twin = copied(model)
    assert [n for n, p in twin.named_parameters() if not p.requires_grad] == ["1.head.bias"]
    assert type(twin[0]) is nn.BatchNorm1d
    train(twin, stock_sgd(twin), [0])
    train(model, optimizer, [0])
    assert (twin[0].num_batches_tracked, model[0].num_batches_tracked) == (1, 0)
    assert not torch.equal(twin[1].stem.weight, model[1].stem.weight)
    assert not model[1].stem.weight.requires_grad
    teacher = copied(model).requires_grad_(False)
    both = lrplan.torch.optimizer({"teacher": teacher, "student": Net()}, freezing())
    assert both.run.lr("teacher") == 0


@pytest.mark.parametrize("zeroes_at_once", [False, True])
def test_two_plans_that_freeze_each_others_part_both_train(zeroes_at_once):
    model, plain = Net(), Net()
    ours = [
        lrplan.torch.optimizer(model, freezing(*parts)) for parts in (["stem"], ["blocks", "head"])
    ]
    for step in range(3):
        loss(model, step).backward()
        for optimizer in ours:
            optimizer.step()
            if zeroes_at_once:
                optimizer.zero_grad()
        model.zero_grad()
    train(plain, stock_sgd(plain), range(3))
    assert_same_weights(model, plain, 1e-7)


def test_stages_may_be_bound_at_the_start():
    model, plain = Net(), Net()
    first, second = (lrplan.torch.optimizer(model, freezing(*p)) for p in (["stem"], ["head"]))
    train(model, first, range(3))
    train(model, second, range(3, 6))
    train(plain, stock_sgd(plain, "stem"), range(3))
    plain.zero_grad()
    train(plain, stock_sgd(plain, "head"), range(3, 6))
    assert_same_weights(model, plain, 1e-7)


def test_a_later_stage_takes_over_from_an_optimizer_that_is_still_there():
    model = Net()
    train(model, first := lrplan.torch.optimizer(model, freezing("head")), [0])
    second = lrplan.torch.optimizer(model, freezing("stem"))
    assert (model.stem.weight.requires_grad, model.head.weight.requires_grad) == (False, True)
    train(model, second, [1])
    with one_warning("stem.weight", "misses this update", category=UserWarning):
        train(model, first, [2])
    before = model.stem.weight.clone()
    train(model, first, [3])
    assert not torch.equal(model.stem.weight, before)


def test_the_end_of_one_plan_leaves_the_hold_of_another():
    model = Net()
    one, other = (lrplan.torch.optimizer(model, freezing(*p)) for p in (["stem", "head"], ["stem"]))
    del other
    assert not any(p.requires_grad for p in (model.stem.weight, model.head.weight))
    train(model, one, [0])


def with_norms():
    torch.manual_seed(0)
    norms = [nn.BatchNorm1d(3), nn.BatchNorm1d(3), nn.BatchNorm1d(3, affine=False)]
    return nn.Sequential(*norms, nn.BatchNorm1d(3), Net())


@pytest.mark.parametrize("compiled", [False, True])
def test_statistics_stand_still_exactly_while_a_whole_layer_is_frozen(compiled, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "1")  # so that no change of requires_grad compiles anew
    model, plain = with_norms(), with_norms()
    model[1].requires_grad_(False)
    rules = [
        {"match": "^0", "frozen_until": 2, "frozen_after": 4},
        {"match": "^3.bias", "frozen": True},
    ]
    optimizer = lrplan.torch.optimizer(model, freezing(freeze_stats=True) | {"rules": rules})
    torch._dynamo.reset()
    run = torch.compile(model, backend="eager") if compiled else model
    for step in range(6):
        model.eval().train()
        train(run, optimizer, [step])
        plain.train()[1].eval()
        plain[0].train(2 <= step < 4)
        plain.zero_grad()
        train(plain, stock_sgd(plain, "1", "3.bias", *(() if 2 <= step < 4 else "0")), [step])
    assert [int(layer.num_batches_tracked) for layer in model[:4]] == [2, 0, 6, 6]
    assert_same_weights(model, plain, 1e-6)
    assert all(layer.training for layer in model)


def test_statistics_are_held_after_a_resume_and_let_go_by_a_change():
    model, plan = with_norms(), freezing("^0", freeze_stats=True)
    saved = lrplan.torch.optimizer(with_norms(), plan).state_dict()
    (optimizer := lrplan.torch.optimizer(model, plan)).load_state_dict(saved)
    train(model, optimizer, range(2))
    optimizer.run.change(freezing("^0"))
    train(model, optimizer, [2])
    assert (model[0].num_batches_tracked, type(model[0])) == (1, nn.BatchNorm1d)


def test_statistics_that_are_out_of_reach_are_refused():
    model = nn.ModuleDict({"norm": nn.BatchNorm1d(3), "head": nn.Linear(3, 1)})
    with refused("freeze_stats", "only tensors"):
        lrplan.torch.optimizer(dict(model.named_parameters()), freezing("norm", freeze_stats=True))
    model.norm.forward = model.norm.forward
    with refused("freeze_stats", "was replaced"):
        lrplan.torch.optimizer(model, freezing("norm", freeze_stats=True))


def test_update_bn_leaves_frozen_statistics_alone():
    model = with_norms()
    model(torch.randn(8, 3))
    before = model[0].running_mean.clone()
    optimizer = lrplan.torch.optimizer(model, freezing("^0", freeze_stats=True))
    torch.optim.swa_utils.update_bn([torch.randn(8, 3)] * 3, model)
    train(model, optimizer, [0])
    assert torch.equal(model[0].running_mean, before)
    assert model[1].num_batches_tracked == 4


def test_a_stock_optimizer_that_takes_over_from_one_that_is_still_there_is_told():
    train(model := Net(), optimizer := lrplan.torch.optimizer(model, freezing("stem")), range(2))
    model.requires_grad_(True)
    with one_warning("stem.weight", "`del` this one", category=UserWarning):
        train(model, stock_sgd(model), range(40))
    assert optimizer.run.step == 2
