"""The run notices, within 100 updates, when the model moves on."""

import pytest
import torch
from helpers import one_warning, refused
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_helpers import Block, Net, assert_same_weights, loss, train

import lrplan.torch

PLAN = {"optimizer": "sgd", "lr": 0.01, "schedule": {"linear": 1000}}


def under_way(model, plan=PLAN):
    train(model, optimizer := lrplan.torch.optimizer(model, plan), range(2))
    return optimizer


def replace(model):
    model.head = nn.Linear(4, 2)


@pytest.mark.parametrize(
    "edit", [replace, lambda model: nn.utils.parametrizations.weight_norm(model.head)]
)
@pytest.mark.filterwarnings("ignore:.*joined the model")
@pytest.mark.parametrize("clear", ["optimizer", "model", "to zero"])
def test_a_layer_that_is_replaced_is_refused(edit, clear):
    optimizer = under_way(model := Net())
    loss(model, 0).backward()
    edit(model)

    def go_on():
        for step in range(100):
            (model if clear == "model" else optimizer).zero_grad(set_to_none=clear != "to zero")
            loss(model, step).backward()
            optimizer.step()

    with refused("head.weight", "never train"):
        go_on()


def test_a_layer_that_is_added_is_reported_once_unless_it_joins():
    optimizer = under_way(model := Net())
    model.blocks.append(Block())
    with one_warning("blocks.2.norm.weight", "add_param_group", category=UserWarning):
        train(model, optimizer, range(100))
    model.blocks.append(Block())
    optimizer.add_param_group({"params": model.blocks[3].named_parameters(prefix="blocks.3")})
    train(model, optimizer, range(100))


def test_what_trains_all_the_same_or_is_not_used_is_not_reported():
    model = Net()
    model.unused = nn.Linear(2, 2)
    optimizer = under_way(model, {**PLAN, "rules": [{"match": "stem", "frozen": True}]})
    model.teacher = Net()
    nn.utils.parametrize.register_parametrization(model.head, "weight", nn.Identity())
    del model.blocks[1]
    before = model.head.weight.clone()
    train(model, optimizer, range(100))
    assert not torch.equal(model.head.weight, before)
    assert not model.stem.weight.requires_grad
    assert not model.unused._forward_pre_hooks


def test_master_copies_are_not_taken_for_replaced_layers():
    optimizer = lrplan.torch.optimizer(model := Net(), PLAN)
    masters, half = list(model.parameters()), Net()
    model.stem, model.blocks, model.head = half.stem, half.blocks, half.head
    for step in range(100):
        model.zero_grad()
        loss(model, step).backward()
        for master, param in zip(masters, model.parameters(), strict=True):
            master.grad = torch.zeros_like(master) if master.grad is None else master.grad
            master.grad.data.copy_(param.grad)
        optimizer.step()
    assert optimizer.run.step == 100


class Checkpointed(Net):
    def forward(self, x):
        return self.head(checkpoint(self.blocks, self.stem(x), use_reentrant=True))


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_blocks_that_the_plans_freezing_cut_off_go_on_training():
    model = Checkpointed()
    optimizer = lrplan.torch.optimizer(
        model, {**PLAN, "rules": [{"match": "stem", "frozen": True}]}
    )
    with pytest.warns(UserWarning, match="blocks.0.norm.weight.*use_reentrant=False"):
        train(model, optimizer, range(3))
    assert not torch.equal(model.blocks[0].fc.weight, Net().blocks[0].fc.weight)
    train(model, optimizer, range(60))
    assert_same_weights(model.stem, Net().stem)


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_blocks_that_the_users_freezing_cut_off_are_reported():
    optimizer = under_way(model := Checkpointed())
    model.stem.requires_grad_(False)
    with pytest.warns(UserWarning, match="does not train") as caught:
        train(model, optimizer, range(100))
    assert sum("does not train" in str(each.message) for each in caught) == 1


def in_the_backward_pass(model, optimizer):
    def move(param):
        param.data -= optimizer.param_groups[0]["lr"] * param.grad
        param.grad = None

    for param in model.parameters():
        param.register_post_accumulate_grad_hook(move)


def test_weights_that_move_while_the_count_stands_still_are_refused():
    in_the_backward_pass(model := Net(), optimizer := lrplan.torch.optimizer(model, PLAN))
    with refused("stays at update 0", "advance"):
        train(model, optimizer, range(100))
    optimizer.run.advance()
    train(model, optimizer, range(100), after=optimizer.run.advance)
    assert optimizer.run.step == 101


def test_they_are_reported_also_if_step_is_never_called():
    in_the_backward_pass(model := Net(), optimizer := lrplan.torch.optimizer(model, PLAN))
    with one_warning("is not called", category=UserWarning):
        for step in range(100):
            loss(model, step).backward()
    assert optimizer.run.step == 0


def test_long_accumulation_and_empty_steps_are_not():
    optimizer = lrplan.torch.optimizer(model := Net(), PLAN)
    for step in range(100):
        loss(model, step).backward()
    train(model, optimizer, [0])
    for _ in range(100):
        optimizer.step()
    assert optimizer.run.step == 1
