"""Training on the device, against the same plan on the CPU in float32."""

import contextlib

import pytest
import torch
from helpers import one_warning, refused
from torch_helpers import Net, batch, on_disk, train

import lrplan.torch
from lrplan import Plan

PLAN = Plan(
    lr=0.01,
    weight_decay=0.1,
    total=8,
    schedule=[{"warmup": 2}, "linear"],
    layer_decay=0.5,
    rules=[{"kind": ["bias", "norm"], "wd_mult": 0}],
)
TRUST = {"trust": {"coefficient": 1}}
each_plan = pytest.mark.parametrize(
    "plan",
    [
        PLAN,
        PLAN.replace(**TRUST),
        PLAN.replace(optimizer={"sgd": {"momentum": 0.9}}),
        PLAN.replace(optimizer="lars", **TRUST),
        PLAN.replace(optimizer="lamb"),
        PLAN.replace(optimizer="rmsprop", lr=0.001, **TRUST),
    ],
    ids=["adamw", "adamw with trust", "sgd", "lars", "lamb", "rmsprop with trust"],
)


def loss_of(model, inputs):
    return (model(inputs).float() - 1).square().mean()


def train_on(device, model, optimizer, steps, around_step=contextlib.nullcontext):
    for step in steps:
        loss_of(model, batch(step).to(device, model.head.weight.dtype)).backward()
        with around_step():
            optimizer.step()
        optimizer.zero_grad()


def assert_moved_as_on_the_cpu(model, plan, share=1e-3):
    """Each layer's whole way, to within a share of its length."""
    train(expected := Net(), lrplan.torch.optimizer(expected, plan), range(8))
    for name, start in Net().named_parameters():
        wanted, found = expected.get_parameter(name), model.get_parameter(name).cpu()
        assert (found - wanted).norm() <= share * (wanted - start).norm(), name


@each_plan
def test_a_model_moves_after_binding_and_after_a_load(plan, device):
    optimizer = lrplan.torch.optimizer(model := Net(), plan)
    train_on(device, model.to(device), optimizer, range(3))
    train_on("cpu", model.cpu(), optimizer, range(3, 5))
    saved, optimizer = on_disk(optimizer.state_dict()), lrplan.torch.optimizer(model, plan)
    optimizer.load_state_dict(saved)
    train_on(device, model.to(device), optimizer, range(5, 8))
    assert_moved_as_on_the_cpu(model, plan)


@each_plan
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_no_step_waits_for_the_device(plan, device, cuda):
    @contextlib.contextmanager
    def without_waiting():
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")

    optimizer = lrplan.torch.optimizer(model := Net().to(device), plan)
    train_on(device, model, optimizer, [0])
    train_on(device, model, optimizer, range(1, 8), without_waiting)
    assert_moved_as_on_the_cpu(model, plan)


@each_plan
def test_under_a_scaler_an_overflow_is_not_counted(plan, device):
    optimizer = lrplan.torch.optimizer(model := Net().to(device), plan)
    scaler = torch.amp.GradScaler(device.type, init_scale=256)
    for step, factor in [(0, 1), (1, 1), (2, torch.inf), *((step, 1) for step in range(2, 8))]:
        with torch.autocast(device.type, torch.float16):
            loss = loss_of(model, batch(step).to(device))
        scaler.scale(loss * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert optimizer.run.step == 8
    assert_moved_as_on_the_cpu(model, plan, 0.05)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["sgd", "adamw", "lars", "lamb"])
def test_weights_in_half_precision_beside_full_ones_take_the_whole_step(name, dtype, device):
    """Each algorithm's first step is a half here, and the squares would overflow float16."""
    weights = {
        str(kind): torch.nn.Parameter(torch.full((100_000,), 1, dtype=kind, device=device))
        for kind in (dtype, torch.float32)
    }
    keys = TRUST if name == "lars" else {}
    optimizer = lrplan.torch.optimizer(weights, {"optimizer": name, "lr": 0.5, **keys})
    for weight in weights.values():
        weight.grad = torch.ones_like(weight)
    optimizer.step()
    for weight in weights.values():
        rounding = max(torch.finfo(weight.dtype).eps, 1e-3)
        torch.testing.assert_close(weight, torch.full_like(weight, 0.5), rtol=0, atol=rounding)


def captured(model, inputs):
    """A call that puts the gradients for `inputs` where the last call left them."""

    def passes():
        loss_of(model, inputs).backward()

    if not inputs.is_cuda:
        return lambda: (model.zero_grad(set_to_none=False), passes())
    (side := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            passes()
    torch.cuda.current_stream().wait_stream(side)
    model.zero_grad()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        passes()
    return graph.replay


@each_plan
def test_steps_between_the_replays_of_a_graph_follow_the_schedule(plan, device):
    optimizer = lrplan.torch.optimizer(model := Net().to(device), plan)
    replay = captured(model, inputs := batch(0).to(device))
    for step in range(8):
        inputs.copy_(batch(step))
        replay()
        optimizer.step()
    assert_moved_as_on_the_cpu(model, plan)


def test_a_graph_that_misses_a_thaw_warns(device, cuda):
    plan = {"lr": 0.1, "rules": [{"match": "stem", "frozen_until": 1}]}
    optimizer = lrplan.torch.optimizer(model := Net().to(device), plan)
    (replay := captured(model, batch(0).to(device)))()
    optimizer.step()
    replay()
    with one_warning("stem.weight", "Capture it again", category=UserWarning):
        optimizer.step()


def test_capturing_the_step_itself_is_refused(device, cuda):
    optimizer = lrplan.torch.optimizer(model := Net().to(device), PLAN)
    train_on(device, model, optimizer, [0])
    loss_of(model, inputs := batch(1).to(device)).backward()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        inputs.mul_(1)  # torch warns of an empty graph
        with refused("graph.replay()"):
            optimizer.step()
    assert optimizer.run.step == 1
