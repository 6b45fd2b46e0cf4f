"""What `monitor=` adds to a step in PyTorch."""

import torch
from timing import in_turns, report
from torch_steps import DEVICE, with_gradients

import lrplan.torch


def monitoring():
    def planned(monitor):
        model = with_gradients("vit_small_patch16_224")
        return lrplan.torch.optimizer(model, {"lr": 1e-3}, monitor=monitor)

    def waited(optimizer):
        return lambda: (optimizer.step(), DEVICE == "cuda" and torch.cuda.synchronize())

    stock = torch.optim.AdamW(with_gradients("vit_small_patch16_224").parameters(), fused=True)
    for title, ours in {"that is measured": planned(1), "between two": planned(10**6)}.items():
        contenders = {"lrplan": ours, "without monitor": planned(None), "fused AdamW": stock}
        seconds = in_turns({name: waited(each) for name, each in contenders.items()}, 25)
        report(f"Monitoring ViT-S: a whole update {title}", seconds)
