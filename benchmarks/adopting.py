"""`compare` and `plan_of` on a long run of a large model, beside the scheduler's own stepping."""

import time
import warnings

import torch
from timing import report

import lrplan.torch

UPDATES = 100_000


def script(each_tensor_alone):
    """1,000 tensors in 50 blocks, with layer decay, a warmup and a cosine."""
    blocks = (torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(10))) for _ in range(50))
    model, groups = torch.nn.ModuleDict({"blocks": torch.nn.Sequential(*blocks)}), {}
    for name, p in model.named_parameters():
        own = {
            "lr": 1e-3 * 0.95 ** (50 - int(name.split(".")[1])),
            "weight_decay": 0.1 * (p.ndim - 1),
        }
        key = name if each_tensor_alone else str(own)
        groups.setdefault(key, {"params": [], **own})["params"].append(p)
    optimizer = torch.optim.AdamW(groups.values())
    return optimizer, model, torch.optim.lr_scheduler.LambdaLR(optimizer, CURVE.__getitem__)


CURVE = [*map(lrplan.schedule([{"warmup": 1000}, "cosine"], UPDATES), range(UPDATES + 1))]


def timed(call):
    start = time.perf_counter()
    return call(), time.perf_counter() - start


def comparing():
    for each_tensor_alone in (False, True):
        measure(*script(each_tensor_alone))


def measure(optimizer, model, scheduler):
    plan, finding = timed(lambda: lrplan.torch.plan_of(optimizer, model, scheduler, total=UPDATES))
    difference, seconds = timed(lambda: lrplan.torch.compare(optimizer, model, plan, scheduler))
    assert difference is None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that no update comes between the steps
        _, stepping = timed(lambda: [scheduler.step() for _ in range(UPDATES)])
    report(
        f"compare: {UPDATES:,} updates, 1,000 tensors in {len(optimizer.param_groups):,} groups",
        {"lrplan": seconds, "the scheduler's own steps": stepping, "plan_of": finding},
    )
