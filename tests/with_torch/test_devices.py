"""Accelerators, as far as a CPU can stand in. A step that would wait for `meta` raises."""

import pytest
import torch
import torch.distributed as dist
from helpers import one_warning, refused
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch_helpers import Net, assert_same_weights, loss, on_disk, train

import lrplan.torch
from lrplan import Plan
from lrplan.torch import _ranks
from lrplan.torch._step import stepper

PLAN = Plan(lr=0.1, weight_decay=0.1, total=10, schedule="linear", layer_decay=0.5)
TRUSTING = ["sgd", "lars", "lamb", "adam", "adamw", "amsgrad", "rmsprop"]


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.append(function.__name__.partition(".")[0])
        return function(*args, **kwargs or {})


def step_with_zeros(model, optimizer):
    for weight in model.parameters():
        weight.grad = torch.zeros_like(weight)
    with Operations() as operations:
        optimizer.step()
    return operations.names


def like_vit(device="meta"):
    """The 152 tensors of a ViT with 12 blocks."""
    with torch.device(device):
        model = nn.Module()
        model.cls_token, model.pos_embed = (nn.Parameter(torch.ones(1, n, 4)) for n in (1, 5))
        model.patch_embed = nn.Linear(4, 4)
        model.blocks = nn.ModuleList(nn.TransformerEncoderLayer(4, 1, 4) for _ in range(12))
        model.norm, model.head = nn.LayerNorm(4), nn.Linear(4, 2)
    return model


@pytest.mark.parametrize("exempt", [{}, {"trust": False}], ids=["all", "exempt"])
@pytest.mark.parametrize("name", ["lars", "lamb"])
def test_trust_ratios_are_batched_across_groups(name, exempt):
    rules = [{"kind": ["bias", "norm"], "wd_mult": 0, **exempt}]
    optimizer = lrplan.torch.optimizer(
        model := like_vit(), PLAN.replace(optimizer=name, rules=rules)
    )
    assert (len(list(model.parameters())), len(optimizer.param_groups)) == (152, 28)
    step_with_zeros(model, optimizer)
    assert len(step_with_zeros(model, optimizer)) <= 100


@pytest.mark.parametrize("name", TRUSTING)
@pytest.mark.parametrize("bound_on", ["meta", "cpu"])
def test_no_step_waits_for_a_device(name, bound_on):
    model = Net().to(bound_on)
    optimizer = lrplan.torch.optimizer(model, PLAN.replace(optimizer=name, trust=True))
    step_with_zeros(model, optimizer)
    step_with_zeros(model.to("meta"), optimizer)
    optimizer.load_state_dict(optimizer.state_dict())
    step_with_zeros(model, optimizer)
    optimizer.run.change(PLAN.replace(optimizer=name, trust=False))
    step_with_zeros(model, optimizer)
    assert optimizer.run.step == 4


def unlike_groups(model):
    own = [{"weight_decay": 0.3, "eps": 0.1}, {"lr": torch.tensor(0.02)}, {}]
    return [
        {"params": layer.parameters(), **options}
        for layer, options in zip(model.children(), own, strict=True)
    ]


@pytest.mark.parametrize("trust", [{"coefficient": 1}, {"decay_in_gradient": True}], ids=str)
@pytest.mark.parametrize(
    ("stock", "options"),
    [
        (torch.optim.Adam, {"betas": [0.5, 0.8]}),
        (torch.optim.Adam, {"amsgrad": True, "betas": (0.5, 0.1)}),
        (torch.optim.AdamW, {"amsgrad": True}),
        (torch.optim.RMSprop, {"centered": True, "momentum": 0.5}),
        (torch.optim.SGD, {"momentum": 0.5, "nesterov": True}),
    ],
)
def test_the_batched_steps_equal_torchs_own(stock, options, trust, monkeypatch):
    def trained():
        optimizer = stock(unlike_groups(model := Net()), 0.01, weight_decay=0.1, **options)
        plan = {"trust": trust, "rules": [{"kind": "bias", "trust": False}]}
        train(model, lrplan.torch.attach(optimizer, model, plan), range(5))
        return model, optimizer.state_dict()["state"]

    theirs, their_state = trained()
    monkeypatch.setattr(stepper, "works_tensor_by_tensor", lambda weight: False)
    ours, our_state = trained()
    assert_same_weights(ours, theirs, 1e-6)
    torch.testing.assert_close(our_state, their_state)


def on_the_cpu(model):
    model.to_empty(device="cpu").load_state_dict(Net().state_dict())
    return model


@pytest.fixture(params=[False, True], ids=["replaced", "in place"])
def conversion(request):
    """Torch moves a tensor to a GPU in place, but replaces it on a move to or from `meta`."""
    torch.__future__.set_swap_module_params_on_conversion(request.param)
    yield
    torch.__future__.set_swap_module_params_on_conversion(False)


@pytest.mark.parametrize("name", ["adamw", "sgd", "lamb"])
def test_a_model_that_moves_after_binding_trains_as_one_that_was_there(name, conversion):
    plan = PLAN.replace(optimizer=name, rules=[{"match": "stem", "frozen_until": 2}])
    train(stayed := Net(), its := lrplan.torch.optimizer(stayed, plan), range(4))
    optimizer = lrplan.torch.optimizer(moved := Net().to("meta"), plan)
    train(on_the_cpu(moved), optimizer, range(4))
    assert_same_weights(moved, stayed)
    assert optimizer.param_groups[0].get("fused") == its.param_groups[0].get("fused")


def test_it_resumes_after_the_move():
    train(stayed := Net(), its := lrplan.torch.optimizer(stayed, PLAN), range(2))
    optimizer = lrplan.torch.optimizer(moved := Net().to("meta"), PLAN)
    on_the_cpu(moved).load_state_dict(stayed.state_dict())
    optimizer.load_state_dict(on_disk(its.state_dict()))
    train(moved, optimizer, range(2, 4))
    train(stayed, its, range(2, 4))
    assert_same_weights(moved, stayed)


def test_the_moments_follow_a_layer_that_moves_and_only_its_group_stops_fusing():
    train(model := Net(), optimizer := lrplan.torch.optimizer(model, PLAN), range(2))
    model.head.to("meta")
    optimizer.zero_grad()
    step_with_zeros(model.head, optimizer)
    state = optimizer.state[model.head.weight]
    assert (state["exp_avg"].is_meta, state["step"].item()) == (True, 3)
    assert [g["fused"] for g in optimizer.param_groups] == [True, True, True, None]


def test_a_move_that_unties_weights_is_refused():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)).to("meta")
    model[1].weight = model[0].weight
    optimizer = lrplan.torch.optimizer(model, {"lr": 0.1})
    with refused("0.weight", "1.weight", "Tie them again"):
        step_with_zeros(model.to_empty(device="cpu"), optimizer)


def test_a_step_is_not_captured_in_a_graph(monkeypatch):
    train(model := Net(), optimizer := lrplan.torch.optimizer(model, PLAN), range(2))
    loss(model, 2).backward()
    with monkeypatch.context() as patch, Operations() as captured:
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        with refused("graph.replay()"):
            optimizer.step()
    assert (captured.names, optimizer.run.step) == ([], 2)
    optimizer.step()
    assert optimizer.run.step == 3


@pytest.mark.parametrize("captured_again", [False, True])
def test_a_thaw_that_a_captured_backward_pass_misses_warns(captured_again, monkeypatch):
    def capture():
        with monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
            model(torch.ones(3, device="meta")).sum().backward()

    plan = {"lr": 0.1, "rules": [{"match": "stem", "frozen_until": 2}]}
    optimizer = lrplan.torch.optimizer(model := Net().to("meta"), plan)
    capture()
    optimizer.step()
    optimizer.step()
    if captured_again:
        capture()
    else:
        with one_warning("stem.weight", "Capture it again", category=UserWarning):
            optimizer.step()
    optimizer.step()


@pytest.mark.parametrize(
    ("backend", "wanted", "chosen"),
    [
        ("gloo", ["cpu", "cuda:1"], "cpu"),
        ("gloo", ["mps"], "cpu"),
        ("cuda:gloo", ["cpu", "cuda:1"], "cuda:1"),
        ("cuda:gloo", ["cpu"], "cuda"),
    ],
)
def test_a_collective_goes_to_a_device_that_the_group_serves(backend, wanted, chosen, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert _ranks.served_by(None, *map(torch.device, wanted)) == torch.device(chosen)
    finally:
        dist.destroy_process_group()
