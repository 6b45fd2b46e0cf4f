"""Monitoring, against weights that are copied by hand around an update."""

import copy
import gc
import warnings

import pytest
import torch
from helpers import close, one_warning, refused
from torch import nn
from torch_helpers import Net, assert_same_weights, loss, on_disk, train

import lrplan.torch

PLAN = {
    "lr": 0.01,
    "weight_decay": 0.1,
    "schedule": {"warmup": 4},
    "rules": [{"match": "stem", "frozen_until": 4}, {"match": "head", "lr_mult": 3}],
}


def by_hand(model, step):
    """A function of some names, that gives their figures for the update that `step` makes."""
    params = dict(model.named_parameters())

    def now(tensors):
        dense = {n: t.detach().to_dense().clone() for n, t in tensors.items()}
        real = {n: torch.view_as_real(t) if t.is_complex() else t for n, t in dense.items()}
        return {n: t.double().flatten() for n, t in real.items()}

    before = now(params)
    grads = now({n: torch.zeros_like(p) if p.grad is None else p.grad for n, p in params.items()})
    step()
    after = now(params)

    def figures(*names):
        old, new, grad = (torch.cat([each[n] for n in names]) for each in (before, after, grads))
        size = sum(params[name].numel() for name in names)
        weight, update, gradient = (t.norm().item() / size**0.5 for t in (old, new - old, grad))
        return {
            "weight_rms": weight,
            "grad_rms": gradient,
            "update_rms": update,
            **({"update_ratio": update / weight} if weight else {}),
            "stalled": (old == new)[grad != 0].double().mean().nan_to_num().item(),
        }

    return figures


def assert_measured(model, optimizer, step=None):
    run = optimizer.run
    at, rates = run.step, {name: run.lr(name) for name, _ in model.named_parameters()}
    figures = by_hand(model, step or optimizer.step)
    assert run.stats(by="parameter") == {
        name: close({"step": at, "lr": rate, **figures(name)}, 1e-5) for name, rate in rates.items()
    }
    return figures


class Lookahead(torch.optim.Optimizer):
    """Moves the weights half way back, after the optimizer inside it has counted the update."""

    def __init__(self, optimizer):
        self.optimizer, self.param_groups = optimizer, optimizer.param_groups

    def state_dict(self):
        return self.optimizer.state_dict()

    @torch.no_grad()
    def step(self):
        slow = {p: p.clone() for group in self.param_groups for p in group["params"]}
        self.optimizer.step()
        for weight, old in slow.items():
            weight.lerp_(old, 0.5)

    def zero_grad(self):
        self.optimizer.zero_grad()


@pytest.mark.parametrize(
    "own",
    [
        "adamw",
        "lars",
        "lamb",
        torch.optim.NAdam,
        # It adds its momentum to the gradient in place.
        lambda params: torch.optim.SGD(params, momentum=0.9, nesterov=True, foreach=True),
        lambda params: Lookahead(torch.optim.Adam(params)),
    ],
)
def test_every_figure_under_any_optimizer(own):
    def bound(model, **keywords):
        if isinstance(own, str):
            return lrplan.torch.optimizer(model, {**PLAN, "optimizer": own}, **keywords)
        return lrplan.torch.attach(own(model.parameters()), model, PLAN, **keywords)

    optimizer = bound(model := Net(), monitor=3)
    run = optimizer.run
    assert run.stats() == {}
    for step in range(8):
        loss(model, step).backward()
        if step % 3:
            optimizer.step()
        else:
            figures = assert_measured(model, optimizer)
            head = figures("head.weight", "head.bias")
            assert run.stats()["head"] == close(
                {"step": step, "lr": run.lr("head", step), **head}, 1e-5
            )
        assert run.stats().keys() == run.rates().keys()
        assert run.stats()["head"]["step"] == step - step % 3
        assert run.logs()["update_ratio/head"] == close(head["update_ratio"], 1e-5)
        assert run.logs()["learning_rate/head"] == run.lr("head", step)
        optimizer.zero_grad()
    train(plain := Net(), bound(plain), range(8))
    assert_same_weights(model, plain)


def test_an_optimizer_that_calls_the_closure_itself():
    model = Net()
    optimizer = lrplan.torch.attach(torch.optim.LBFGS(model.parameters()), model, {}, monitor=1)

    def closure():
        optimizer.zero_grad()
        (value := loss(model, 0)).backward()
        return value

    figures = by_hand(model, lambda: optimizer.step(closure))("head.weight")
    measured = optimizer.run.stats(by="parameter")["head.weight"]
    assert measured["update_rms"] == close(figures["update_rms"], 1e-5)
    assert measured["grad_rms"] == close(model.head.weight.grad.square().mean().sqrt().item(), 1e-5)


def test_tensors_of_every_sort():
    torch.manual_seed(0)
    model = nn.ModuleDict(
        {
            "table": nn.Embedding(10, 3, sparse=True),
            "conv": nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last),
            "large": nn.Linear(1100, 1100, bias=False),
            "wave": nn.Linear(2, 2, dtype=torch.complex64),
            "brief": nn.Linear(50, 50, dtype=torch.bfloat16),
            "more": nn.ParameterList([torch.zeros(3), torch.ones(()), torch.ones(2).double()]),
        }
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    lrplan.torch.attach(optimizer, model, {}, step=0, monitor=1)
    for param in list(model.parameters())[1:]:
        param.grad = (torch.randn_like(param) * (torch.rand(param.shape) < 0.7)).contiguous()
    model.table(torch.tensor([1, 1, 4])).sum().backward()
    assert_measured(model, optimizer)
    stats = optimizer.run.stats(by="parameter")
    assert 0.05 < stats["brief.weight"]["stalled"] < 0.5
    assert "update_ratio" not in stats["more.0"]


def test_the_copy_lasts_only_for_the_update():
    model = nn.Linear(41, 43)
    optimizer = lrplan.torch.optimizer(model, {"lr": 1, "optimizer": "sgd"}, monitor=2)
    copies = []

    def count(*_):
        tensors = (each for each in gc.get_objects() if type(each) is torch.Tensor)
        places = {tensor.data_ptr() for tensor in tensors if tensor.numel() == 41 * 43}
        copies.append(len(places - {model.weight.data_ptr(), model.weight.grad.data_ptr()}))

    optimizer.register_step_post_hook(count)
    model(torch.ones(41)).sum().backward()
    for _ in range(2):
        optimizer.step()
        count()
    assert copies == [1, 0, 0, 0]


def test_a_step_that_applies_no_update_is_not_measured():
    optimizer = lrplan.torch.optimizer(model := Net(), PLAN, monitor=1)
    optimizer.step()
    assert optimizer.run.stats() == {}
    loss(model, 0).backward()
    assert_measured(model, optimizer)


def test_figures_outlast_a_change_but_not_a_load_of_an_earlier_state():
    optimizer = lrplan.torch.optimizer(model := Net(), PLAN, monitor=2)
    state = on_disk(optimizer.state_dict())
    train(model, optimizer, range(1))
    stats = optimizer.run.stats()
    optimizer.run.change({"lr": 0.5})
    assert optimizer.run.stats() == stats
    lrplan.torch.optimizer(Net(), {"lr": 0.5}).load_state_dict(on_disk(optimizer.state_dict()))
    optimizer.run.change(PLAN)
    optimizer.load_state_dict(state)
    assert optimizer.run.stats() == {}


def test_a_copy_of_the_optimizer_measures_too():
    model, optimizer = copy.deepcopy((net := Net(), lrplan.torch.optimizer(net, PLAN, monitor=1)))
    loss(model, 0).backward()
    assert_measured(model, optimizer)


@pytest.mark.parametrize("cut", [lambda y: y.detach(), lambda y: 0 * y])
def test_one_warning_names_a_layer_that_gets_no_gradient(cut):
    model = Net()
    model.stem.register_forward_hook(lambda _, __, output: cut(output))
    optimizer = lrplan.torch.optimizer(model, {"lr": 0.01, "weight_decay": 0.1}, monitor=2)
    with one_warning("stem.weight", "stem.bias", "no gradient", category=UserWarning):
        train(model, optimizer, range(9))


def test_layers_that_wait_their_turn_are_not_warned_of():
    model = Net()
    nn.init.zeros_(model.head.weight)  # so that nothing before it has a gradient at first
    model.stem.register_forward_hook(lambda _, __, y: y if optimizer.run.step % 2 else y.detach())
    plan = {"lr": 0.01, "rules": [{"match": "blocks.0", "frozen": True}, {"kind": "norm", "lr": 0}]}
    optimizer = lrplan.torch.optimizer(model, plan, monitor=2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        train(model, optimizer, range(9))
    assert not caught
    assert optimizer.run.stats(by="parameter")["stem.weight"]["grad_rms"] == 0


def test_one_warning_names_a_layer_that_half_precision_stalls_once_it_is_warm():
    model = nn.ModuleDict({"norm": nn.LayerNorm(8, bias=False), "fc": nn.Linear(8, 8)}).bfloat16()
    optimizer = lrplan.torch.optimizer(model, {"lr": 1e-3, "schedule": {"warmup": 20}}, monitor=1)
    for param in model.parameters():
        param.grad = torch.ones_like(param)
    for _ in range(19):
        optimizer.step()
    with one_warning("norm.weight", "half precision", category=UserWarning):
        optimizer.step()
        optimizer.step()
    assert optimizer.run.stats(by="parameter")["norm.weight"]["stalled"] == 1


@pytest.mark.parametrize("monitor", [0, -1, 2.5, True, "val_loss"])
def test_monitor_is_a_number_of_updates(monitor):
    with refused("monitor", "number of updates"):
        lrplan.torch.optimizer(Net(), PLAN, monitor=monitor)
