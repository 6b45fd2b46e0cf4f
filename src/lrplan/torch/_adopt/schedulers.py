"""What is known of other libraries' schedulers, but for their shapes."""

import functools
from collections.abc import Iterator
from typing import Any

from torch.optim import lr_scheduler as stock

_LENGTHS = ("step_size", "milestones", "_milestones", "total_iters", "T_0", "T_max", "total_size")
_TIMMS_LENGTHS = ("decay_t", "warmup_t")
_LIBRARIES = ("torch", "timm", "transformers")


def is_timms(scheduler: Any) -> bool:
    return hasattr(scheduler, "step_update") and hasattr(scheduler, "base_values")


def members(scheduler: Any) -> list[Any]:
    """Those of a sequence or a chain."""
    return list(getattr(scheduler, "_schedulers", ()))


def with_members(*schedulers: Any) -> Iterator[Any]:
    for scheduler in schedulers:
        yield scheduler
        yield from with_members(*members(scheduler))


def functions(scheduler: Any) -> list[Any]:
    """Those that it was given."""
    given = (getattr(scheduler, key, None) for key in ("_scale_fn_custom", "decay_fn"))
    return [*getattr(scheduler, "lr_lambdas", ()), *filter(callable, given)]


def is_stock(scheduler: Any) -> bool:
    """Whether none of its code is the user's."""
    parts = [part for each in with_members(scheduler) for part in (type(each), *functions(each))]
    modules = (getattr(getattr(part, "func", part), "__module__", None) for part in parts)
    return all(str(module).split(".")[0] in _LIBRARIES for module in modules)


def plateau_in(scheduler: Any) -> stock.ReduceLROnPlateau | None:
    inner = getattr(scheduler, "lr_scheduler", None) if is_timms(scheduler) else scheduler
    steps_alike = getattr(type(inner), "step", None) is stock.ReduceLROnPlateau.step
    return inner if steps_alike else None


def _keywords(scheduler: Any) -> dict[str, Any]:
    """The arguments of one of transformers' schedules."""
    function = next(iter(functions(scheduler)), None)
    return function.keywords if isinstance(function, functools.partial) else {}


def own_length(scheduler: Any) -> int | None:
    """The number of its steps that it was built to last."""
    if isinstance(scheduler, stock.SequentialLR):
        last = own_length(members(scheduler)[-1])
        return last and last + max(scheduler._milestones, default=0)  # noqa: SLF001
    if members(scheduler):
        return max(filter(None, map(own_length, members(scheduler))), default=None)
    if hasattr(scheduler, "get_cycle_length"):
        return int(scheduler.get_cycle_length())
    given = vars(scheduler) | _keywords(scheduler) if is_stock(scheduler) else {}
    if "num_stable_steps" in given:
        return sum(int(given[f"num_{part}_steps"]) for part in ("warmup", "stable", "decay"))
    keys = ["total_steps", "T_max", "num_training_steps"]
    keys += ["total_iters"] * isinstance(scheduler, stock.PolynomialLR)
    return next((int(given[key]) for key in keys if key in given), None)


def horizon(scheduler: Any) -> int:
    """For a stock scheduler with no end: steps enough to show all that it will ever do."""
    lengths: list[Any] = []
    for each in with_members(scheduler):
        lengths += [getattr(each, key, 0) for key in (*_LENGTHS, *_TIMMS_LENGTHS)]
        lengths += [_keywords(each).get(key) or 0 for key in ("num_warmup_steps", "timescale")]
    return 100 + 4 * int(sum(max(n, default=0) if hasattr(n, "__len__") else n for n in lengths))


def noise_from(scheduler: Any) -> float | None:
    """The step from which timm adds noise."""
    span = getattr(scheduler, "noise_range_t", None)
    return span[0] if isinstance(span, list | tuple) else span
