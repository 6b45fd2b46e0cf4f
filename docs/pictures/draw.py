"""Draw the docs' pictures of phases and of a run."""

import textwrap
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import lrplan.tools
from lrplan import cosine, hold, linear

HERE = Path(__file__).parent
PHASES = [
    lrplan.warmup(40),
    linear(),
    cosine(to=0.1),
    lrplan.polynomial(power=2),
    lrplan.cooldown(),
    hold(start=0.5),
    lrplan.exponential(factor=0.5, every=25, staircase=True),
    lrplan.inverse_time(factor=0.1),
    lrplan.rsqrt(timescale=10),
    lrplan.piecewise(boundaries=[30, 60], values=[1, 0.5, 0.1]),
    lrplan.repeat(phases=cosine(14), stretch=2, shrink=0.7),
    lrplan.product(of=[linear(), lrplan.repeat(phases=cosine(25))]),
    lrplan.plus(of=[0.2, linear(start=0.5)]),
    lrplan.maximum(of=[linear(), 0.3]),
    lrplan.minimum(of=[lrplan.warmup(40), linear()]),
]

figure, grid = plt.subplots(5, 3, figsize=(11, 9), sharex=True, sharey=True, layout="constrained")
for axes, phase in zip(grid.flat, PHASES, strict=True):
    axes.plot(lrplan.schedule(phase, total=100)(np.arange(101)))
    axes.set_title(textwrap.fill(repr(phase), 52), fontsize=8)
    axes.grid(alpha=0.3)
figure.savefig(HERE / "phases.png", dpi=90)

names = ["embeddings.weight", *(f"layers.{i}.fc.weight" for i in range(4)), "head.weight"]
plan = lrplan.Plan(
    lr=1e-3,
    schedule=[lrplan.warmup("5%"), cosine(to=0.01)],
    layer_decay=0.75,
    rules=[{"match": "embeddings", "frozen_until": 200}],
)
run = lrplan.Run(plan, dict.fromkeys(names, (8, 8)), total=1000)
run.advance(300)
run.scale(0.5, "head")
run.advance(200)
run.change(plan.replace(on_change="restart"), total=1200)
run.advance(300)
lrplan.tools.plot(run, output=HERE / "run.png")
