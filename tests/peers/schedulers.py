"""Every scheduler of torch, transformers and timm, with seeded arguments.

`python tests/peers/schedulers.py 100` tries that many of each, and prints what was refused.
"""

import math
import random
import sys
import warnings

import timm.scheduler
import torch
import transformers
from torch.optim import lr_scheduler as L

import lrplan.torch


class Draw(random.Random):
    def one(self, *choices):
        return self.choice(choices)

    def part(self, ticks, share=0.5):
        return self.randint(1, max(int(ticks * share), 1))

    def floor(self):
        return self.one(0, 0, 1e-6, 3e-5)


def simple(d, o, n):
    return TORCH[
        d.one("StepLR", "MultiStepLR", "ExponentialLR", "LinearLR", "PolynomialLR", "ConstantLR")
    ](d, o, n)


def sequential(d, o, n):
    first = d.part(n, 0.3)
    rise = d.one(
        lambda: L.LinearLR(o, d.one(0.01, 1e-8, 1 / 3), 1.0, d.one(first, first + 1)),
        lambda: L.ConstantLR(o, 0.1, first),
    )()
    names = [
        "CosineAnnealingLR",
        "CosineAnnealingWarmRestarts",
        "StepLR",
        "MultiStepLR",
        "PolynomialLR",
        "ExponentialLR",
    ]
    main = TORCH[d.choice(names)](d, o, n - first)
    if d.random() < 0.3:
        return L.SequentialLR(o, [rise, main, simple(d, o, n // 3 + 2)], [first, n - n // 4])
    return L.SequentialLR(o, [rise, main], [first])


def chained(d, o, n):
    last = d.one(simple, simple, lambda d, o, n: L.CosineAnnealingLR(o, n))
    links = [simple(d, o, n), last(d, o, n)]
    return L.ChainedScheduler(
        [L.ChainedScheduler(links), simple(d, o, n)] if d.random() < 0.2 else links
    )


def cyclic(d, o, n):
    rates = [group["lr"] for group in o.param_groups]
    return L.CyclicLR(
        o,
        [rate / 10 for rate in rates],
        rates,
        d.part(n, 0.2),
        d.one(None, d.part(n, 0.2)),
        mode=d.one("triangular", "triangular2", "exp_range"),
        gamma=d.one(1.0, 1 - 1 / n, 0.99994),
        cycle_momentum=d.one(True, False),
    )


def one_cycle(d, o, n):
    return L.OneCycleLR(
        o,
        [group["lr"] for group in o.param_groups],
        n,
        pct_start=d.one(0.3, 0.3, 0.25, 0.4),
        anneal_strategy=d.one("cos", "linear"),
        div_factor=d.one(25.0, 7.0),
        three_phase=d.one(True, False),
        cycle_momentum=d.one(True, False),
    )


def by_hand(d, o, n):
    w, floor, power = d.part(n, 0.2), d.one(0, 0.1, 0.01), d.one(0.9, 2, 0.5)
    rise = d.one(
        lambda s: s / w,
        lambda s: (s + 1) / w,
        lambda s: 0.1 + 0.9 * s / w,
        lambda s: ((s + 1) / w) ** 2,
    )
    fall = d.one(
        lambda s: floor + (1 - floor) * (1 + math.cos(math.pi * (s - w) / (n - w))) / 2,
        lambda s: floor + (1 - floor) * (1 + math.cos(math.pi * s / n)) / 2,
        lambda s: max(floor, 1 - s / n),
        lambda s: (1 - s / n) ** power,
        lambda s: (w / s) ** 0.5,
        lambda s: 0.5 ** (s // (n // 8 + 1)),
        lambda s: 1 if s < 0.6 * n else 0.1 if s < 0.8 * n else 0.01,
        lambda s: 1 / (1 + 0.05 * s),
        lambda s: min(1, (n - s) / (0.2 * n)),
    )
    return L.LambdaLR(o, lambda s: rise(s) if s < w else fall(s))


TORCH = {
    "LambdaLR": by_hand,
    "MultiplicativeLR": lambda d, o, n: L.MultiplicativeLR(o, lambda s: 1 - 3 / n),
    "StepLR": lambda d, o, n: L.StepLR(o, d.part(n), d.one(0.1, 0.5, 0.97)),
    "MultiStepLR": lambda d, o, n: L.MultiStepLR(
        o, [d.part(n, 1.1) for _ in range(d.randint(1, 5))], d.one(0.1, 0.3)
    ),
    "ConstantLR": lambda d, o, n: L.ConstantLR(o, d.one(1 / 3, 0.5), d.part(n)),
    "LinearLR": lambda d, o, n: L.LinearLR(
        o, d.one(1 / 3, 0.01, 1.0), d.one(1.0, 0.1), d.part(n, 1.2)
    ),
    "ExponentialLR": lambda d, o, n: L.ExponentialLR(o, d.one(0.9, 1 - 1 / n, 0.9999, 1 + 1 / n)),
    "PolynomialLR": lambda d, o, n: L.PolynomialLR(
        o, d.one(n, n, d.part(n, 1.5)), d.one(1.0, 0.9, 2, 0.5)
    ),
    "CosineAnnealingLR": lambda d, o, n: L.CosineAnnealingLR(
        o, d.one(n, n, d.part(n, 1.5)), d.floor()
    ),
    "CosineAnnealingWarmRestarts": lambda d, o, n: L.CosineAnnealingWarmRestarts(
        o, d.part(n), d.one(1, 2, 3), d.floor()
    ),
    "CyclicLR": cyclic,
    "OneCycleLR": one_cycle,
    "SequentialLR": sequential,
    "ChainedScheduler": chained,
}


def of_transformers(name):
    def build(d, o, n):
        floor = d.one({"min_lr": 1e-6}, {"min_lr_rate": 0.1})
        options = {
            "cosine": {"num_cycles": d.one(0.5, 0.5, 0.4, 1.5)},
            "cosine_with_restarts": {"num_cycles": d.one(1, 2, 3)},
            "cosine_with_min_lr": floor,
            "cosine_warmup_with_min_lr": floor | {"warmup_lr_rate": d.one(None, 0.05)},
            "polynomial": {"power": d.one(1.0, 2, 0.5), "lr_end": d.one(1e-7, 1e-5)},
            "inverse_sqrt": {"timescale": d.one(None, d.part(n))},
            "warmup_stable_decay": {
                "num_decay_steps": d.part(n),
                "warmup_type": d.one("linear", "cosine", "1-sqrt"),
                "decay_type": d.one("linear", "cosine", "1-sqrt"),
                "min_lr_ratio": d.one(0, 0.1),
            },
        }.get(name)
        return transformers.get_scheduler(
            name, o, d.one(0, d.part(n, 0.3), d.part(n, 0.3)), n, options
        )

    return build


def of_timm(name):
    def build(d, o, n):
        warmup = d.one(0, d.part(n, 0.2), d.part(n, 0.2))
        options = {"warmup_t": warmup, "warmup_lr_init": d.one(0, 1e-6), "t_in_epochs": d.by_epoch}
        if name != "WSDLRScheduler":
            options["warmup_prefix"] = d.one(True, False)
        if name == "StepLRScheduler":
            options |= {
                "decay_t": d.one(d.part(n), 2.4 * (n // 20 + 1)),
                "decay_rate": d.one(0.1, 0.97),
            }
        elif name == "MultiStepLRScheduler":
            options |= {"decay_t": sorted(d.part(n, 1) for _ in range(3)), "decay_rate": 0.1}
        elif name == "WSDLRScheduler":
            options |= {"t_initial": n - warmup, "decay_t": d.part(n), "lr_min": d.floor()}
            options |= {
                "stable_fn": d.one("constant", "rsqrt", "power"),
                "stable_timescale": d.part(n),
            }
            options["decay_fn"] = d.one("linear", "1-sqrt", "cosine", "power", "exp")
        else:
            cycles = d.one(1, 1, 3, 100)
            options |= {
                "t_initial": n - d.one(0, 2) if cycles == 1 else n // 5 + 1,
                "lr_min": d.floor(),
            }
            options |= {
                "cycle_limit": cycles,
                "cycle_decay": d.one(1.0, 0.5),
                "cycle_mul": d.one(1.0, 2.0, 1.5),
            }
            if name != "TanhLRScheduler":
                options["k_decay"] = d.one(1.0, 1.0, 1.0, 1.5)
        return getattr(timm.scheduler, name)(o, **options)

    return build


BY_A_METRIC = {"ReduceLROnPlateau", "reduce_lr_on_plateau", "greedy", "PlateauLRScheduler"}
BUILDERS = TORCH | {
    name: builder(name)
    for builder, names in (
        (of_transformers, [each.value for each in transformers.SchedulerType]),
        (of_timm, [name for name in dir(timm.scheduler) if name.endswith("LRScheduler")]),
    )
    for name in names
    if name not in BY_A_METRIC
}


def check(name, seed):
    """The plan, once its run has given what the real scheduler gives. Or the refusal."""
    d = Draw(f"{name} {seed}")
    d.by_epoch = d.random() < 0.4
    ticks = (
        d.one(12, 30, 100, d.randint(20, 300))
        if d.by_epoch
        else d.one(20, 100, d.randint(20, 1500))
    )
    epoch = d.one(2, 5) if d.by_epoch else 1
    model = {part: torch.nn.Parameter(torch.ones(2, 2)) for part in ("body", "head")}
    groups = [{"params": [model["body"]], "lr": d.one(3e-3, 3e-4)}, {"params": [model["head"]]}]
    stock, options = d.one((torch.optim.SGD, {"momentum": 0.9}), (torch.optim.AdamW, {}))
    optimizer = stock(groups, lr=3e-3, **options)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that no update comes between the steps
        scheduler = BUILDERS[name](d, optimizer, ticks)
    units = {"total": ticks * epoch, "updates_per_epoch": epoch}
    try:
        interval = "epoch" if d.by_epoch else None
        plan = lrplan.torch.plan_of(optimizer, model, scheduler, interval=interval, **units)
    except lrplan.PlanError as refusal:
        return refusal

    def numbers(optimizer):
        groups = {id(p): g for g in optimizer.param_groups for p in g["params"]}
        ordered = [groups[id(p)] for p in model.values()]
        return [[g["lr"], g.get("momentum") or g["betas"][0], g["weight_decay"]] for g in ordered]

    planned, ours, theirs = lrplan.torch.optimizer(model, plan, **units), [], []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for update in range(1, ticks * epoch + 1):
            ours.append(numbers(planned))
            theirs.append(numbers(optimizer))
            planned.run.advance()
            if name.endswith("LRScheduler"):  # as timm's training script has it
                scheduler.step_update(update)
                if update % epoch == 0:
                    scheduler.step(update // epoch)
            elif update % epoch == 0:
                scheduler.step()
    ours, theirs = (torch.tensor(each, dtype=torch.float64) for each in (ours, theirs))
    assert ((ours - theirs).abs() <= 1e-6 * theirs.amax(0)).all(), (name, seed, plan)
    return plan


if __name__ == "__main__":
    for name in sys.argv[2:] or BUILDERS:
        results = [check(name, seed) for seed in range(int(sys.argv[1]))]
        refused = {seed: each for seed, each in enumerate(results) if isinstance(each, Exception)}
        print(f"{name}: {len(results) - len(refused)} of {len(results)} exact")
        for seed, refusal in refused.items():
            print(f"  seed {seed}: {refusal}")
