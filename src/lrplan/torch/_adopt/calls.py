"""`lrplan.torch.plan_of` and `lrplan.torch.compare`."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch.optim import Optimizer

from lrplan._errors import PlanError, warn, within
from lrplan._plan.plan import Plan, PlanSource, load
from lrplan._record import plain
from lrplan._run import TotalLike, Units
from lrplan.torch._adopt import schedulers as known
from lrplan.torch._adopt.differences import difference, era_of, updates_to_compare
from lrplan.torch._adopt.drafting import BY_HAND, Draft
from lrplan.torch._adopt.script import Script
from lrplan.torch._adopt.traces import Trace
from lrplan.torch._params.names import NamedModel


def plan_of(
    optimizer: Optimizer | Sequence[Optimizer],
    model: NamedModel,
    scheduler: Any = None,
    *,
    total: TotalLike = None,
    interval: str | None = None,
    updates_per_epoch: float | None = None,
    samples_per_update: float | None = None,
    tokens_per_update: float | None = None,
) -> Plan:
    """A short plan that does what an optimizer and its scheduler do. It changes neither.

    The plan is returned only once `compare` has found it to give every parameter the same rate,
    weight decay and optimizer options at every update.

    Args:
        optimizer: A torch optimizer that obeys no plan, or a list of them.
        model: A module, or a mapping of names to tensors or modules, that names all it trains.
        scheduler: Its scheduler, or a list of those that the script steps in turn.
        total: The whole run: a number of updates, or a length like "3 epochs". If left out, it is
            the length that the scheduler was built for.
        interval: "epoch" if the script steps its scheduler after every epoch, rather than after
            every "update". timm's schedulers know which.
        updates_per_epoch: For lengths in epochs, and for a scheduler that counts them.
        samples_per_update: For a total in samples.
        tokens_per_update: For a total in tokens.

    Raises:
        PlanError: If no plan matches. The message has the first update and layer that fail.

    Examples:
        >>> import torch
        >>> model = torch.nn.Linear(2, 2)
        >>> opt = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> plan_of(opt, model, torch.optim.lr_scheduler.CosineAnnealingLR(opt, 100))
        Plan(optimizer='sgd', lr=0.1, total=100, schedule='cosine')
    """
    units = Units.of(updates_per_epoch, samples_per_update, tokens_per_update)
    script = Script(optimizer, model, scheduler, interval, units)
    is_assumed = (
        interval is None and script.schedulers and not any(map(known.is_timms, script.schedulers))
    )
    if is_assumed and total is None and (units.updates_per_epoch or 1) > 1:
        warn(
            "updates_per_epoch is unused, as the scheduler is taken to step after every update. "
            'If it steps once an epoch, pass interval="epoch".'
        )
    total = script.own_total() if total is None else plain(total)
    with within("total"):
        updates = script.updates(total) if total is not None else 0
    # Without an end, the plan must also hold far beyond the updates that it was fitted to.
    fitted = updates or script.horizon()
    replayed = updates or 4 * fitted
    ticks = int(script.ticks(replayed)[-1]) + 1
    traces = script.copies().traces(ticks)
    _check_no_noise(script, traces, ticks, ends=bool(updates))
    keys = Draft(script, traces, fitted, ends=bool(updates)).keys()
    plan = Plan(total=total, **keys)
    if found := difference(script, era_of(script, plan, None), traces, replayed):
        raise PlanError(f"the nearest plan differs from the script. {found}", BY_HAND)
    _warn_of_what_is_left(script)
    return plan


def _check_no_noise(script: Script, traces: list[dict[str, Trace]], ticks: int, ends: bool) -> None:
    starts = [start for start in map(known.noise_from, script.schedulers) if start is not None]
    starts = [math.ceil(start) for start in starts if start < ticks or not ends]
    if not all(map(known.is_stock, script.schedulers)):  # the user's code may draw numbers
        again = script.copies().traces(ticks)
        pairs = {
            id(one["lr"]): (one["lr"], two["lr"]) for one, two in zip(traces, again, strict=True)
        }
        gaps = (np.abs(one - two) > 0 for one, two in pairs.values())
        starts += [int(gap.argmax()) for gap in gaps if gap.any()]
    if starts:
        raise PlanError(
            f"the scheduler adds noise to the rates from its step {min(starts):,} on",
            "A plan has no noise: build the scheduler without it.",
        )


def _warn_of_what_is_left(script: Script) -> None:
    if kind := script.needs_attach:
        warn(
            f"a plan cannot name this {kind}, so this one holds only its rates and decays. Use it "
            "with lrplan.torch.attach(optimizer, model, plan); lrplan.torch.optimizer builds AdamW."
        )
    scales = {group.get("lr_scale", 1) for group in script.groups}
    if scales != {1} and all(
        known.is_stock(s) and not known.is_timms(s) for s in script.schedulers
    ):
        warn(
            "the groups have an `lr_scale`, which only timm's schedulers apply, so the plan has no "
            "layer decay. If your script applies it, pass the scheduler that does."
        )
    if script.plateau() and (epochs := getattr(script.schedulers[0], "warmup_t", 0)):
        warn(f"timm ignores the metric for its first {epochs} epochs: call run.observe after those")


def compare(
    optimizer: Optimizer | Sequence[Optimizer],
    model: NamedModel,
    plan: PlanSource,
    scheduler: Any = None,
    *,
    total: TotalLike = None,
    interval: str | None = None,
    updates_per_epoch: float | None = None,
    samples_per_update: float | None = None,
    tokens_per_update: float | None = None,
) -> str | None:
    """Whether a plan does what an optimizer and its scheduler do. It changes neither.

    It compares each parameter's rate, weight decay and optimizer options at every update. Two
    numbers agree within 1e-6 of the highest that the parameter gets.

    Args:
        optimizer: A torch optimizer that obeys no plan, or a list of them.
        model: A module, or a mapping of names to tensors or modules, that names all it trains.
        plan: A `Plan`, a mapping or a file's path.
        scheduler: The optimizer's scheduler, or a list of those that the script steps in turn.
        total: The whole run: a number of updates, or a length like "3 epochs". If left out, it is
            the plan's, or else the length that the scheduler was built for.
        interval: "epoch" if the script steps its scheduler after every epoch, rather than after
            every "update". timm's schedulers know which.
        updates_per_epoch: For lengths in epochs, and for a scheduler that counts them.
        samples_per_update: For lengths in samples.
        tokens_per_update: For lengths in tokens.

    Returns:
        None if they agree. Otherwise a text that says where they first part, and by how much.

    Raises:
        PlanError: If the plan has a mistake, or the scheduler cannot be replayed.

    Examples:
        >>> import torch
        >>> model = torch.nn.Linear(2, 2)
        >>> opt = torch.optim.AdamW(model.parameters(), lr=0.1)
        >>> print(compare(opt, model, {"lr": 0.1, "weight_decay": 0.01}))
        None
    """
    units = Units.of(updates_per_epoch, samples_per_update, tokens_per_update)
    script = Script(optimizer, model, scheduler, interval, units)
    era = era_of(script, load(plan), total)
    updates = updates_to_compare(script, era)
    traces = script.copies().traces(int(script.ticks(updates)[-1]) + 1)
    return difference(script, era, traces, updates)
