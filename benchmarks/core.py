"""The core alone: binding many names, adjusting at every update, and long histories."""

import gc
import json
import time

from timing import in_turns

import lrplan


def mixture_of_experts(layers):
    """90,000 names at 60 layers."""
    shapes = {"embed.weight": (9, 4)}
    for layer in range(layers):
        shapes[f"layers.{layer}.norm.weight"] = (4,)
        for part in "qk":
            shapes[f"layers.{layer}.attn.{part}_proj.weight"] = (4, 4)
        for expert in range(499):
            for part in ("gate", "up", "down"):
                shapes[f"layers.{layer}.mlp.experts.{expert}.{part}.weight"] = (4, 4)
    return {**shapes, "head.weight": (9, 4)}


def binding():
    rules = [
        {"match": f"experts.{{{10 * i}..{10 * i + 9}}}.{{gate,up}}", "lr_mult": 0.5 + i}
        for i in range(16)
    ]
    rules += [
        {"match": "layers.**.*_proj", "lr_mult": 0.1},
        {"regex": r"experts\.\d*7\.down", "wd_mult": 2},
        {"kind": "norm", "wd_mult": 0},
        {"match": "^embed", "frozen_until": 10},
    ]
    plan = lrplan.Plan(lr=1e-3, weight_decay=0.1, layer_decay=0.95, rules=rules)
    models = {len(shapes): shapes for shapes in map(mixture_of_experts, (6, 60))}
    seconds = in_turns(
        {size: lambda s=shapes: lrplan.Run(plan, s) for size, shapes in models.items()}, 5
    )
    print("\nBinding with 20 rules and layer decay")
    for size, taken in seconds.items():
        print(f"  {size:>7,} names  {taken:5.2f} s  {taken / min(seconds.values()):4.1f}x")


def adjusting():
    run = lrplan.Run({"lr": 1e-3}, {"actor.w": (4, 4), "critic.w": (4, 4)})
    print("\nset_lr at each of a million updates")
    for _ in range(4):
        start = time.perf_counter()
        for step in range(250_000):
            run.set_lr(1e-3 / (1 + step % 7))
            run.advance()
        each, size = (time.perf_counter() - start) / 0.25, len(json.dumps(run.state_dict())) / 1e3
        print(f"  up to update {run.step:>9,}  {each:4.1f} us each  state of {size:.0f} kB")


def _ramp(changes, parameters):
    """A new batch size, an adjustment and at times a new peak, every ten updates."""
    shapes = {f"blocks.{i // 10}.fc{i % 10}.weight": (4, 4) for i in range(parameters)}
    plan = lrplan.Plan(lr=1e-3, schedule=[{"warmup": "1%"}, "cosine"], layer_decay=0.999)

    def fresh():
        return lrplan.Run(plan, shapes, "1e12 tokens", tokens_per_update=1e5)

    def make():
        run = fresh()
        for index in range(changes):
            run.advance(10)
            run.scale(0.999)
            new = None if index % 10 else plan.replace(lr=1e-3 / (2 + index))
            run.change(new, tokens_per_update=1e5 + 1 + index)
        return run

    run = make()
    text = json.dumps(run.state_dict())
    return len(text), {
        "making": make,
        "saving": lambda: json.dumps(run.state_dict()),
        "loading": lambda: fresh().load_state_dict(json.loads(text)),
    }


def growth():
    """Layer decay gives each ten parameters a group, so the groups grow with them."""
    gc.collect()
    gc.freeze()  # or one sweep over the frameworks' modules would land on the larger case alone
    print("\nTen times as many")
    for title, sizes in {
        "100 -> 1,000 changes": ((100, 20), (1000, 20)),
        "500 -> 5,000 parameters": ((3, 500), (3, 5000)),
    }.items():
        (few_bytes, few), (many_bytes, many) = (_ramp(*size) for size in sizes)
        figures = [f"bytes {many_bytes / few_bytes:4.1f}x"]
        for work in few:
            seconds = in_turns({"few": few[work], "many": many[work]}, 3)
            figures.append(f"{work} {seconds['many'] / seconds['few']:4.1f}x")
        print(f"  {title:<24} {'  '.join(figures)}")
