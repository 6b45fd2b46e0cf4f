"""`tune` beside a grid of 20 runs, a search for one rate in 3 runs, and `find`.

Each picks its plan on seed 0, by the validation split. That plan then trains on three other
seeds, and is scored on the test split.
"""

import math
import statistics

import numpy as np
import torch
from tuning_tasks import TASKS

import lrplan.torch

VALIDATION, TEST = 1, 2
SEEDS = (1, 2, 3)
BUDGETS = (2, 3, 6)


def score(task, plan, seed, split):
    loss = task.held_out(task.train(plan, seed), split)
    return math.inf if math.isnan(loss) else loss


def at(task, lr):
    return task.plan | {"lr": float(f"{lr:.3g}")}


def grid(task):
    """20 rates over three decades. With a new head 10, each also with the head ten times faster."""
    plans = [at(task, lr) for lr in np.geomspace(*task.grid, 10 if task.head else 20)]
    if task.head:
        faster = {"match": task.head, "lr_mult": 10}
        plans += [plan | {"rules": [*plan["rules"], faster]} for plan in plans]
    losses = [score(task, plan, 0, VALIDATION) for plan in plans]
    single = losses[:10] if task.head else losses
    return plans[np.argmin(losses)], plans[np.argmin(single)]["lr"]


def one_rate(task):
    """The grid's middle, three times that, a step past the better, and a parabola if one fits."""

    def loss_at(power):
        return score(task, at(task, middle * 3**power), 0, VALIDATION)

    middle = statistics.geometric_mean(task.grid)
    losses = {0: loss_at(0), 1: loss_at(1)}
    third = 2 if losses[1] < losses[0] else -1
    losses[third] = loss_at(third)
    best = min(losses, key=losses.get)
    if best != third:
        below, above = losses[best - 1] - losses[best], losses[best + 1] - losses[best]
        best += (below - above) / (below + above) / 2 if math.isfinite(above) else 0
    return at(task, middle * 3**best)


def tuned(task, budget):
    model, loss, batches = task.start(0)
    found = lrplan.torch.tune(
        model,
        task.plan,
        loss,
        batches,
        total=task.total,
        validate=lambda: task.held_out(model, VALIDATION),
        budget=budget,
        progress=False,
    )
    return found.plan.to_dict()


def range_test(task):
    model, loss, batches = task.start(0)
    optimizer = lrplan.torch.optimizer(model, at(task, 1), total=task.total)
    return lrplan.torch.find(model, optimizer, loss, batches, progress=False).suggestion


def shown(name, excess):
    return f"{excess:+.0%}" if name == "find" else f"{excess:+.1%}"


def row(task):
    """Print the task's line of the table, and give each contender's excess over the grid's loss."""
    (winner, best_rate), suggestion = grid(task), range_test(task)
    plans = {f"tune {budget}": tuned(task, budget) for budget in BUDGETS}
    plans |= {"one rate": one_rate(task), "find": suggestion and at(task, suggestion)}
    grids = [score(task, winner, seed, TEST) for seed in SEEDS]
    mean = statistics.fmean(grids)
    excess = {
        name: statistics.fmean(score(task, plan, seed, TEST) for seed in SEEDS) / mean - 1
        for name, plan in plans.items()
        if plan
    }
    cells = [
        task.name + " \\*" * task.set_aside,
        f"{mean:.3g} ± {statistics.stdev(grids) / mean:.1%}",
        *(shown(name, excess[name]) if name in excess else "none" for name in plans),
        f"{suggestion / best_rate:.2g}" if suggestion else "none",
    ]
    print(f"| {' | '.join(cells)} |", flush=True)
    return excess


def tuning():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # so that the figures do not depend on the number of cores
    names = [*(f"tune {budget}" for budget in BUDGETS), "one rate", "find"]
    print("\nTest loss over the grid's winner's, and find's rate over the best single rate")
    print(f"| task | grid | {' | '.join(names)} | find's rate |\n{'|---' * (len(names) + 3)}|")
    rows = [row(task) for task in TASKS]
    means = (statistics.fmean(each[name] for each in rows if name in each) for name in names)
    print(f"| mean | | {' | '.join(map(shown, names, means))} | |")
    torch.set_num_threads(threads)
