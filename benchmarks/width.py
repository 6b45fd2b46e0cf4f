"""Does `tuned_at` keep the best rate in place as a model widens? The picture goes to the docs.

It trains the examples' GPT at three widths over a grid of rates, and fails if the best rate moves
by more than a factor of 2.
"""

import math
import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import lrplan.torch

sys.path.append(str(Path(__file__).parent.parent / "examples"))
from language_model import GPT, batches, held_out_loss

ROOT = Path(__file__).parent.parent
WIDTHS = (32, 64, 128)
POWERS = range(-9, -2)  # the rates are these powers of 2
UPDATES = 280
PLAN = lrplan.Plan(lr=1, schedule=[{"warmup": "10%"}, "linear"], total=UPDATES)


def final_loss(width, plan):
    model = GPT(width)
    optimizer = lrplan.torch.optimizer(model, plan)
    for batch in batches(UPDATES):
        model(batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    return held_out_loss(model)


def sweep(width, plan):
    return [final_loss(width, plan.replace(lr=2.0**power)) for power in POWERS]


def best_power(losses):
    """The low point of a parabola through the best rate and its neighbours. NaN at an edge."""
    at = int(np.nanargmin(losses))
    if at in (0, len(losses) - 1):
        return math.nan
    below, best, above = losses[at - 1 : at + 2]
    return POWERS[at] + (below - above) / (2 * (below - 2 * best + above))


def draw(results, path):
    figure = Figure((9, 3.6), dpi=90, layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for axes, (title, curves) in zip(panels, results.items(), strict=True):
        for width, losses in curves.items():
            [line] = axes.plot(np.exp2(POWERS), losses, marker="o", label=f"width {width}")
            axes.axvline(2 ** best_power(losses), color=line.get_color(), linestyle=":")
        axes.set_xscale("log", base=2)
        axes.set(title=title, xlabel="the plan's lr (dotted: the best)")
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("held-out loss, nats a byte")
    panels[1].legend()
    figure.savefig(path)


def widths():
    plain = {width: sweep(width, PLAN) for width in WIDTHS}
    carried = PLAN.replace(tuned_at={"width": WIDTHS[0]})
    # At the width where it was tuned, every factor is 1.
    tuned = {WIDTHS[0]: plain[WIDTHS[0]]} | {width: sweep(width, carried) for width in WIDTHS[1:]}
    results = {"without tuned_at": plain, f"tuned_at: {{width: {WIDTHS[0]}}}": tuned}
    for title, curves in results.items():
        print(f"\n{title:<22}" + "".join(f"{f'2^{power}':>7}" for power in POWERS) + "  best rate")
        for width, losses in curves.items():
            row = "".join(f"{loss:7.3f}" for loss in losses)
            print(f"  width {width:<14}{row}  2^{best_power(losses):.1f}")
        moves = 2 ** np.ptp([best_power(losses) for losses in curves.values()])
        print(f"  the best rate moves by a factor of {moves:.2f}")
    draw(results, ROOT / "docs/pictures/width.png")
    if not moves <= 2:
        sys.exit("with tuned_at, the best rate must lie within the grid and move by at most 2x")
