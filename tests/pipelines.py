"""A model that can be cut into stages, and plans that need to know all of it."""

import torch
from torch import nn
from torch_helpers import Block

import lrplan.torch
from lrplan import Plan

BASE = Plan(lr=0.01, weight_decay=0.1, total=40, schedule="linear")
PLANS = {
    "layer decay": BASE.replace(
        layer_decay=0.5, rules=[{"match": "head", "lr_mult": 3}, {"kind": "norm", "wd_mult": 0}]
    ),
    "thaw": BASE.replace(optimizer="lamb", thaw={"every": 1}),
    "a frozen stage": BASE.replace(rules=[{"depth": "3..", "frozen": True}]),
    "muon and width": BASE.replace(optimizer="muon", tuned_at={"width": 2}),
}


class Tower(nn.Module):
    """With only these blocks. The first brings the embedding, and the last the head."""

    def __init__(self, blocks=None, count=4):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(6, 4)
        self.blocks = nn.ModuleDict({str(at): Block() for at in range(count)})
        self.head = nn.Linear(4, 6)
        for at in set(range(count)) - set(blocks or range(count)):
            del self.blocks[str(at)]
        self.embed = self.embed if "0" in self.blocks else None
        self.head = self.head if str(count - 1) in self.blocks else None

    def forward(self, x):
        for layer in (self.embed, *self.blocks.values(), self.head):
            x = x if layer is None else layer(x)
        return x


def bind_all(parts, plan, whole=None):
    return [lrplan.torch.optimizer(part, plan, whole=whole) for part in parts]
