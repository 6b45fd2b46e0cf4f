"""The whole step of Muon beside AdamW on GPT-shaped models, beside the libraries' and a plain loop.

To see a CPU without bfloat16 units on one that has them, set ONEDNN_MAX_CPU_ISA=AVX2.
"""

import sys
from pathlib import Path

import pytorch_optimizer
import timm.optim
import torch
from timing import in_turns, report
from torch_steps import DEVICE, extra_megabytes

import lrplan.torch
from lrplan.torch._muon.iteration import has_bfloat16_units

sys.path.append(str(Path(__file__).parent.parent / "examples"))
from language_model import GPT

RATE, DECAY = 1e-3, 0.1
PLAIN = "plain float32 loop"


class PlainMuon(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            if not (state := self.state[weight]):
                state["average"] = torch.zeros_like(weight)
            x = weight.grad.lerp(state["average"].lerp_(weight.grad, 0.05), 0.95)
            is_tall = x.shape[0] > x.shape[1]
            x = x.T if is_tall else x
            x = x / x.norm().clamp(min=1e-7)
            for _ in range(5):
                gram = x @ x.T
                x = x.addmm(gram.addmm(gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
            weight.mul_(1 - RATE * DECAY)
            weight.add_(x.T if is_tall else x, alpha=-RATE * 0.2 * max(x.shape) ** 0.5)


class BesideAdamW:
    """Every peer gets torch's fused AdamW for the rest, as lrplan does."""

    def __init__(self, model, muon):
        hidden = [param for param in model.blocks.parameters() if param.ndim == 2]
        rest = [param for param in model.parameters() if all(param is not p for p in hidden)]
        self.both = muon(hidden), torch.optim.AdamW(rest, RATE, weight_decay=DECAY, fused=True)

    @property
    def state(self):
        return {**self.both[0].state, **self.both[1].state}

    def step(self):
        for optimizer in self.both:
            optimizer.step()


def pytorch_optimizers(**options):
    return lambda hidden: pytorch_optimizer.Muon(
        [{"params": hidden, "use_muon": True}], RATE, weight_decay=DECAY, **options
    )


LIBRARIES = {
    "torch.optim.Muon": lambda hidden: torch.optim.Muon(hidden, RATE, DECAY),
    "timm": lambda hidden: timm.optim.Muon(hidden, RATE, DECAY, nesterov=True),
    "pytorch-optimizer": pytorch_optimizers(),
}
if DEVICE == "cuda":  # it iterates in float16, which few CPUs have units for
    LIBRARIES["pytorch-optimizer, Gram method"] = pytorch_optimizers(ns_method="gram_newton_schulz")


def compare(width, depth, rounds, peers):
    model = GPT(width, depth, head_size=64).to(DEVICE)
    params = list(model.parameters())
    grads = [torch.randn_like(param) * 1e-3 for param in params]
    plan = {"optimizer": "muon", "lr": RATE, "weight_decay": DECAY}
    optimizers = {"lrplan": lrplan.torch.optimizer(model, plan)}
    optimizers |= {name: BesideAdamW(model, muon) for name, muon in peers.items()}

    def with_gradients():
        """Some peers write to them."""
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad.clone()

    def timed(optimizer):
        def step():
            optimizer.step()
            if DEVICE == "cuda":
                torch.cuda.synchronize()

        return step

    with_gradients()
    notes = {"lrplan": f"{extra_megabytes(optimizers['lrplan']):5.1f} MB extra"}
    steps = {name: timed(optimizer) for name, optimizer in optimizers.items()}
    seconds = in_turns(steps, rounds, between=[with_gradients])
    size = sum(param.nbytes for param in params) / 1e6
    report(f"Muon, GPT of width {width} with {depth} blocks ({size:.0f} MB)", seconds, notes)


def muon():
    has_units = has_bfloat16_units(torch.empty(0, device=DEVICE).device)
    print(f"\nThe device {'has' if has_units else 'lacks'} bfloat16 units.")
    peers = {PLAIN: PlainMuon, **LIBRARIES}
    if has_units:
        compare(256, 4, 15, peers)
        compare(768, 2, 5, peers)
        return
    compare(256, 4, 15, {PLAIN: PlainMuon})
    compare(768, 2, 5, {PLAIN: PlainMuon})
    compare(256, 1, 1, peers)  # the libraries take seconds for each block
