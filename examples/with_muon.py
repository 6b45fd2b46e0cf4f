"""AdamW against Muon on a small language model, each at its best of three rates.

`python with_muon.py [UPDATES]`. The two plans differ in one word.
"""

import sys

import torch
from language_model import GPT, batches, held_out_loss

import lrplan.torch

RATES = {"adamw": (1e-3, 3e-3, 1e-2), "muon": (3e-3, 1e-2, 3e-2)}
PLAN = lrplan.Plan(
    lr=1e-2,
    weight_decay=0.1,
    schedule=[{"warmup": "10%"}, "linear"],
    rules=[{"kind": ["norm", "bias"], "wd_mult": 0}],
)


def trained(plan, updates):
    model = GPT()
    optimizer = lrplan.torch.optimizer(model, plan, total=updates)
    for batch in batches(updates):
        model(batch).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return held_out_loss(model)


def main(updates=500):
    best = {}
    for name, rates in RATES.items():
        losses = {lr: trained(PLAN.replace(optimizer=name, lr=lr), updates) for lr in rates}
        print(f"{name:<6}", *(f"lr {lr:g}: {loss:.3f}" for lr, loss in losses.items()), sep="  ")
        best[name] = min(losses.values())
    print(f"Held-out loss: AdamW {best['adamw']:.3f}, Muon {best['muon']:.3f} nats per byte")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
