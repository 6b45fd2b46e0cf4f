"""Muon's update, against its formula and against torch's class."""

import copy

import pytest
import torch
from helpers import refused
from torch import nn
from torch_helpers import Products

import lrplan.torch
from lrplan.torch._muon import iteration, update

needs_muon = pytest.mark.skipif(torch.__version__ < "2.9", reason="Muon came with torch 2.9")
RATE, DECAY = 0.02, 0.1


def by_the_formula(
    weight, grads, momentum=0.95, nesterov=True, ns_steps=5, eps=1e-7, scale="adamw"
):
    """Of one (outputs, inputs) matrix."""
    (rows, columns), average = weight.shape, 0
    factor = 0.2 * max(rows, columns) ** 0.5 if scale == "adamw" else max(1, rows / columns) ** 0.5
    for grad in grads:
        average = momentum * average + (1 - momentum) * grad
        x = (1 - momentum) * grad + momentum * average if nesterov else average
        x = x / max(x.norm(), eps)
        for _ in range(ns_steps):
            gram = x @ x.T
            x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
        weight = weight * (1 - RATE * DECAY) - RATE * factor * x
    return weight


def planned(model, **options):
    rule = {"kind": ["matrix", "embedding"], "optimizer": {"muon": options}}
    return lrplan.torch.optimizer(model, {"lr": RATE, "weight_decay": DECAY, "rules": [rule]})


def stepped(optimizer, weights, steps=3, size=1.0):
    """For each weight, what it was and the random gradients that it was given."""
    stream = torch.Generator().manual_seed(0)
    past = [(weight.detach().clone(), []) for weight in weights]
    for _ in range(steps):
        for weight, (_, grads) in zip(weights, past, strict=True):
            grads.append(size * torch.randn(weight.shape, generator=stream).to(weight.dtype))
            weight.grad = grads[-1].clone()
        optimizer.step()
    return past


def matrices(*shapes, dtype=torch.float64):
    torch.manual_seed(0)
    return {f"w{i}": nn.Parameter(torch.randn(shape).to(dtype)) for i, shape in enumerate(shapes)}


def error(moved, expected, start):
    return float((moved.detach().double() - expected).norm() / (expected - start).norm())


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"nesterov": False, "momentum": 0.8},
        {"momentum": 0},
        {"ns_steps": 1},
        {"ns_steps": 8, "scale": "original"},
        {"eps": 10},
    ],
    ids=str,
)
def test_in_float64_it_is_the_formula(options):
    weights = matrices((6, 6), (20, 5), (5, 20), (5, 20), (7, 6), (1, 9), (9, 1), (1, 1))
    past = stepped(planned(weights, **options), weights.values())
    for weight, (start, grads) in zip(weights.values(), past, strict=True):
        assert error(weight, by_the_formula(start, grads, **options), start) < 1e-11


@pytest.mark.parametrize("spectrum", [0, 1, 2, 30], ids="power {}".format)
@pytest.mark.parametrize(
    ("dtype", "run", "most"),
    [(torch.float64, 5, 1e-10), (torch.float32, 5, 3e-3), (torch.bfloat16, 2, 0)],
)
def test_runs_of_steps_keep_the_precision_for_steep_spectra(
    monkeypatch, spectrum, dtype, run, most
):
    """In bfloat16, the measure is what single steps lose."""
    monkeypatch.setattr(iteration, "_STRIP", 20)
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(65, 200).double(), full_matrices=False)
    grad = left / torch.arange(1.0, 66).double() ** spectrum @ right
    for matrix in (grad, grad.T):
        start = torch.zeros_like(matrix)
        exact = by_the_formula(start, [matrix], momentum=0) / (-RATE * 0.2 * 200**0.5)
        single = by_the_formula(start.to(dtype), [matrix.to(dtype)], momentum=0)
        lost = error(single / (-RATE * 0.2 * 200**0.5), exact, start)
        found = iteration.orthogonalised(matrix.to(dtype, copy=True)[None], 5, 1e-7, run)[0]
        assert error(found, exact, start) < (most or 1.5 * lost)


@needs_muon
@pytest.mark.parametrize("has_units", [False, True])
@pytest.mark.parametrize("scale", ["adamw", "original"])
def test_in_float32_it_lies_within_bfloat16s_error_of_torchs(monkeypatch, has_units, scale):
    monkeypatch.setattr(iteration, "has_bfloat16_units", lambda device: has_units)
    ours = matrices((24, 8), (128, 256), (256, 128), dtype=torch.float32)
    theirs = list(copy.deepcopy(ours).values())
    stepped(planned(ours, scale=scale), ours.values(), steps=2)
    adjust = "match_rms_adamw" if scale == "adamw" else scale
    past = stepped(torch.optim.Muon(theirs, RATE, DECAY, adjust_lr_fn=adjust), theirs, steps=2)
    for mine, its, (start, _) in zip(ours.values(), theirs, past, strict=True):
        assert error(mine, its.detach().double(), start) < 0.03


class Conv1D(nn.Module):
    """As in GPT-2."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(3, 8))


class Experts(nn.Module):
    def __init__(self, *shape, is_transposed=False):
        super().__init__()
        self.weight, self.is_transposed = nn.Parameter(torch.randn(shape)), is_transposed


def per_group(weight):
    return torch.cat([part.transpose(0, 1).flatten(1) for part in weight.chunk(2)])[None]


LAYERS = {
    "conv1d": (lambda: nn.Conv1d(2, 12, 3), lambda w: w.flatten(1)[None]),
    "conv2d": (lambda: nn.Conv2d(4, 20, 2, groups=2), lambda w: w.flatten(1)[None]),
    "channels last": (
        lambda: nn.Conv2d(3, 20, 2).to(memory_format=torch.channels_last),
        lambda w: w.flatten(1)[None],
    ),
    "transposed": (
        lambda: nn.ConvTranspose2d(2, 20, 2),
        lambda w: w.transpose(0, 1).flatten(1)[None],
    ),
    "transposed in groups": (lambda: nn.ConvTranspose1d(4, 20, 3, groups=2), per_group),
    "bilinear": (lambda: nn.Bilinear(2, 3, 9), lambda w: w.flatten(1)[None]),
    "gpt-2": (Conv1D, lambda w: w.T[None]),
    "embedding": (lambda: nn.Embedding(3, 8), lambda w: w.T[None]),
    "experts": (lambda: Experts(3, 8, 4), lambda w: w),
    "layers of experts": (lambda: Experts(2, 3, 8, 4), lambda w: w.flatten(0, 1)),
    "experts, inputs first": (lambda: Experts(3, 4, 8, is_transposed=True), lambda w: w.mT),
}


def assert_moves_as(weight, optimizer, as_matrices):
    [(start, grads)] = stepped(optimizer, [weight])
    for at, matrix in enumerate(as_matrices(start)):
        expected = by_the_formula(matrix, [as_matrices(g)[at] for g in grads], scale="original")
        assert error(as_matrices(weight)[at], expected, matrix) < 1e-11


@pytest.mark.parametrize("batch", [2**20, 40])
@pytest.mark.parametrize(("make", "as_matrices"), LAYERS.values(), ids=LAYERS)
def test_the_layer_tells_what_the_matrices_are(monkeypatch, make, as_matrices, batch):
    monkeypatch.setattr(update, "BATCH_ON_CPU", batch)
    layer = make().double()
    layer, optimizer = copy.deepcopy((layer, planned({"a": layer}, scale="original")))
    assert_moves_as(layer.weight, optimizer, as_matrices)


def test_a_parametrized_layer_still_tells():
    layer = nn.utils.parametrizations.weight_norm(nn.ConvTranspose1d(2, 20, 3)).double()
    optimizer = planned(layer, scale="original")
    weight = layer.parametrizations.weight.original1
    assert_moves_as(weight, optimizer, lambda w: w.transpose(0, 1).flatten(1)[None])


def test_without_a_layer_the_name_or_input_axes_must_tell():
    def weight():
        return nn.Parameter(torch.randn(12, 2, 3).double())

    with refused("0.weight", "one kernel or a stack", "input_axes: [1, 2]"):
        planned({"0.weight": weight()})
    with refused("input_axes [3] does not fit"):
        planned({"0.weight": weight()}, input_axes=3)
    for name, axes, as_matrices in [
        ("conv1.weight", None, lambda w: w.flatten(1)[None]),
        ("experts.weight", None, lambda w: w),
        ("0.weight", [1], lambda w: w.mT),
        ("conv1.weight", [0], lambda w: w.flatten(1).T[None]),
    ]:
        optimizer = planned({name: (one := weight())}, scale="original", input_axes=axes)
        assert_moves_as(one, optimizer, as_matrices)


@pytest.mark.parametrize(("dtype", "most"), [(torch.bfloat16, 0.05), (torch.float16, 0.01)])
@pytest.mark.parametrize("nesterov", [False, True])
def test_half_precision_weights(dtype, most, nesterov):
    """The squares of these gradients overflow float16."""
    weight = nn.Parameter(0.01 * torch.randn(8, 24).to(dtype))
    [(start, grads)] = stepped(planned({"w": weight}, nesterov=nesterov), [weight], size=3000)
    expected = by_the_formula(start.double(), [g.double() for g in grads], nesterov=nesterov)
    assert error(weight, expected, start) < most


def test_one_matrix_does_not_disturb_its_batch():
    weights = matrices((4, 9), (4, 9), (4, 9), (4, 9), (0, 9))
    optimizer, before = planned(weights, eps=0), copy.deepcopy(weights)
    grad = torch.randn(4, 9).double()
    for name, factor in {"w0": torch.nan, "w1": 0, "w2": 1e-9}.items():
        weights[name].grad = grad * factor
    weights["w4"].grad = torch.zeros(0, 9).double()
    optimizer.step()
    torch.testing.assert_close(weights["w1"], before["w1"] * (1 - RATE * DECAY))
    torch.testing.assert_close(weights["w2"], by_the_formula(before["w2"], [grad]))
    assert torch.equal(weights["w3"], before["w3"])
    assert torch.equal(weights["w2"].grad, grad * 1e-9)


def test_sparse_gradients_are_refused():
    table = nn.Embedding(5, 4, sparse=True)
    optimizer = planned(table)
    table(torch.tensor([1])).sum().backward()
    with refused("weight", "sparse", "muon"):
        optimizer.step()


@pytest.mark.parametrize(
    ("has_units", "side", "dtype"),
    [(True, 128, torch.bfloat16), (True, 127, torch.float32), (False, 128, torch.float32)],
)
def test_the_precision_goes_by_the_device(monkeypatch, has_units, side, dtype):
    monkeypatch.setattr(iteration, "has_bfloat16_units", lambda device: has_units)
    weights = matrices((side, side), dtype=torch.bfloat16)
    optimizer = planned(weights, ns_steps=1)
    with torch.autocast("cpu", torch.float16), Products() as products:
        stepped(optimizer, weights.values(), steps=1)
    assert {factor.dtype for factor in products.factors} == {dtype}


def test_extra_memory_does_not_grow_with_the_model(monkeypatch):
    monkeypatch.setattr(update, "BATCH_ON_CPU", batch := 2**13)

    def peak(*shapes):
        weights = matrices(*shapes, dtype=torch.float32)
        stepped(optimizer := planned(weights), weights.values(), steps=1)
        with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
            optimizer.step()
        events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
        sizes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
        return int(torch.tensor(sizes).cumsum(0).max())

    for shapes in ([(32, 32)] * 100, [(32, 50)] * 100, [(100, 64, 16)]):
        assert 4 * batch < peak(*shapes) < 8 * 4 * batch
