"""A checkpoint as `lrplan inspect` prints it."""

from collections.abc import Iterator
from typing import Any

from lrplan._errors import printable
from lrplan._plan.files import as_yaml
from lrplan._record import flow
from lrplan.tools import Checkpoint

_MOST_ENTRIES = 20


def as_data(saved: Checkpoint) -> dict[str, Any]:
    run = saved.run
    return {
        "key": saved.key,
        "step": saved.step,
        "total": run and run.total,
        "plan": run and run.plan.to_dict(),
        "rates": saved.rates,
        "history": run.history if run else [],
    }


def as_text(saved: Checkpoint, keyed: bool) -> str:
    run = saved.run
    step = "not recorded" if saved.step is None else f"{saved.step:,}"
    of_total = f" of {run.total:,}" if run and run.total else ""
    lines = [f"{saved.key}:"] if keyed else []
    lines.append(f"step: {step}{of_total}")
    if run:
        lines += ["plan:", *(f"  {line}" for line in as_yaml(run.plan.to_dict()).splitlines())]
    else:
        lines.append("plan: none, as this is a stock optimizer")
    lines.append("rates:" if saved.rates else "rates: not recorded")
    lines += [f"  {rate:<11.4g} {label}" for label, rate in saved.rates.items()]
    if run and run.history:
        lines += ["history:", *_latest(run.history)]
    return "\n".join(map(printable, lines))


def _latest(history: list[dict[str, Any]]) -> Iterator[str]:
    if len(history) > _MOST_ENTRIES:
        yield f"  ... {len(history) - _MOST_ENTRIES:,} earlier; --json has all"
    for entry in history[-_MOST_ENTRIES:]:
        step, kind, changes = entry.pop("step"), entry.pop("kind"), entry.pop("changes", ())
        details = {key: value for key, value in entry.items() if value is not None}
        yield f"  {step:,}: {kind} {flow(details)}"
        yield from (f"    {change}" for change in changes)
