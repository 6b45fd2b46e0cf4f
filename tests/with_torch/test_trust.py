import pytest
import torch
from helpers import close, refused
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch_helpers import Net, assert_same_weights, loss, train

import lrplan.torch
from lrplan import Plan
from lrplan.torch._step import stepper

BASE = Plan(lr=0.1, weight_decay=0.1, schedule={"linear": {"length": 3, "start": 0, "to": 1}})
EXEMPT = [{"kind": "bias", "trust": False}, {"kind": "norm", "trust": {"max": 0.01}}]
PLANS = [
    BASE.replace(optimizer="lars", rules=EXEMPT),
    BASE.replace(optimizer={"lars": {"nesterov": True}}, trust={"decay_in_gradient": True}),
    BASE.replace(optimizer={"lars": {"momentum": 0}}),
    BASE.replace(optimizer={"sgd": {"momentum": 0.9, "dampening": 0.5}}, trust={"coefficient": 1}),
    BASE.replace(optimizer={"sgd": {"momentum": 0.9, "nesterov": True}}, trust={"offset": 1}),
    BASE.replace(optimizer="lamb", rules=EXEMPT),
    BASE.replace(optimizer="adamw", trust={"coefficient": 0.1}),
    BASE.replace(optimizer="amsgrad", trust=True),
    BASE.replace(optimizer="rmsprop", trust=True),
    BASE.replace(optimizer={"rmsprop": {"momentum": 0.5}}, lr=0.01, trust=True, rules=EXEMPT),
]
each_plan = pytest.mark.parametrize("plan", PLANS, ids=lambda plan: str(plan.optimizer))


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    return lambda: monkeypatch.setattr(stepper, "works_tensor_by_tensor", lambda weight: False)


@each_plan
def test_the_fused_kernels_equal_the_plain_path(plan, as_on_a_gpu):
    train(fused := Net(), fast := lrplan.torch.optimizer(fused, plan), range(6))
    as_on_a_gpu()
    train(plain := Net(), slow := lrplan.torch.optimizer(plain, plan), range(6))
    assert_same_weights(fused, plain, 1e-6)
    assert fast.run.trust_ratios() == close(slow.run.trust_ratios(), rel=1e-5)


@each_plan
def test_the_plain_path_never_waits_for_a_value(plan, as_on_a_gpu):
    class Reads(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function is torch.ops.aten._local_scalar_dense.default:
                read.append(args[0])
            return function(*args, **kwargs or {})

    as_on_a_gpu()
    model, read = Net(), []
    optimizer = lrplan.torch.optimizer(model, plan)
    loss(model, 0).backward()
    with Reads():
        optimizer.step()
    counts = [state.get("step") for state in optimizer.state.values()]  # these live on the host
    assert [value for value in read if not any(value is count for count in counts)] == []


def weight_after(plan, weight, grad, steps=2):
    param = nn.Parameter(weight)
    optimizer = lrplan.torch.optimizer({"w": param}, plan.replace(schedule=None, rules=None))
    for _ in range(steps):
        param.grad = grad
        optimizer.step()
    return param.detach()


@pytest.mark.parametrize(
    "plan", [*PLANS, BASE, BASE.replace(optimizer="sgd")], ids=lambda plan: str(plan.optimizer)
)
def test_the_layout_in_memory_does_not_matter(plan):
    def last(tensor):
        return tensor.contiguous(memory_format=torch.channels_last)

    def gapped(tensor):
        return tensor.repeat_interleave(2, -1)[..., ::2]

    weight, grad = torch.randn(2, 2, 3, 4, 5, generator=torch.Generator().manual_seed(0))
    expected = weight_after(plan, weight.clone(), grad)
    for of_weight, of_grad in [
        (last, last),
        (last, torch.clone),
        (torch.clone, last),
        (gapped, gapped),
    ]:
        torch.testing.assert_close(weight_after(plan, of_weight(weight), of_grad(grad)), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "keys", [{"optimizer": "lars", "trust": {"coefficient": 1}}, {"optimizer": "lamb"}], ids=str
)
def test_half_precision_norms_do_not_overflow(dtype, keys):
    weight, grad = (torch.full((100_000,), value, dtype=dtype) for value in (512, 8))
    assert weight_after(Plan(lr=0.5, **keys), weight, grad, 1).unique().tolist() == [256]


def test_the_ratio_is_the_formula_of_the_docs_under_any_optimizer():
    params = {"w": nn.Parameter(torch.tensor([3.0, 4.0]))}
    plan = {"lr": 0.1, "weight_decay": 0.2, "trust": {"coefficient": 0.5, "offset": 0.4}}
    optimizer = lrplan.torch.attach(torch.optim.Adamax(params.values()), params, plan)
    params["w"].grad = torch.tensor([0.0, 2.0])
    optimizer.step()
    assert optimizer.run.trust_ratios() == close({"w": 0.5 * 5 / (2 + 0.6 * 5)})
    assert params["w"].tolist() == close([2.95, 3.95], rel=1e-6)


def test_sparse_gradients_are_refused_before_anything_moves():
    model = nn.Sequential(nn.Embedding(2, 2, sparse=True), nn.Linear(2, 2))
    model(torch.tensor([1])).sum().backward()
    optimizer = lrplan.torch.optimizer(model, {"optimizer": "lars", "lr": 1})
    with refused("0.weight", "sparse=False"):
        optimizer.step()
    assert (optimizer.run.step, len(optimizer.state)) == (0, 0)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_under_lamb_no_tensor_affects_another(bad):
    sizes = {"bad": 40, "empty": 0, "wide": 9, "narrow": 20}

    def trained(names):
        dtypes = {name: torch.float64 if name == "wide" else torch.float32 for name in names}
        params = {n: torch.nn.Parameter(torch.ones(sizes[n], dtype=dtypes[n])) for n in names}
        optimizer = lrplan.torch.optimizer(params, {"optimizer": "lamb", "lr": 0.1})
        for name, param in params.items():
            param.grad = torch.full_like(param, bad if name == "bad" else 2)
        optimizer.step()
        optimizer.step()
        return params

    together = trained(sizes)
    for name in ("empty", "wide", "narrow"):
        assert torch.equal(together[name], trained([name])[name])
