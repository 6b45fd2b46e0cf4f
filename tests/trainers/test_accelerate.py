import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from helpers import close, one_warning, refused
from torch_helpers import Net, batch

import lrplan.torch
from lrplan import Plan

LINEAR = Plan(optimizer="sgd", lr=1, schedule={"linear": 4})


@pytest.fixture(autouse=True)
def _forget_other_accelerators():
    """Accelerate shares its state across a process, and other tests leave some behind."""
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def prepared(plan):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    model = Net()
    return accelerator, *accelerator.prepare(model, lrplan.torch.optimizer(model, plan))


def moves(accelerator, model, optimizer):
    before = model.head.bias[0].item()
    for _ in range(2):
        with accelerator.accumulate(model):
            accelerator.backward(model(batch(0)).mean(0).sum())
            optimizer.step()
            optimizer.zero_grad()
    return pytest.approx(before - model.head.bias[0].item(), rel=1e-5)


def test_state_is_saved_loaded_and_adjusted_through_the_wrapper(tmp_path):
    first = prepared(LINEAR)
    assert [moves(*first) for _ in range(2)] == [1, 0.75]
    first[0].save_state(tmp_path)
    second = prepared(LINEAR.replace(rules=[{"match": "head", "lr": 4}]))
    with one_warning("0.5 -> 2"):
        second[0].load_state(tmp_path)
    assert moves(*second) == 2
    lrplan.torch.run_of(second[2]).set_lr(0.01, "head.bias")
    assert moves(*second) == 0.01
    assert max(group["lr"] for group in second[2].param_groups) == close(0)


def test_a_wrapped_optimizer_cannot_be_attached():
    model = Net()
    with refused("wrapper"):
        lrplan.torch.attach(
            Accelerator(cpu=True).prepare(torch.optim.Adam(model.parameters())), model, LINEAR
        )
