"""Loading a saved state: moments by name, and the run under the resume rule."""

import functools
import itertools
import json
from collections.abc import Callable, Mapping
from typing import Any

import torch

from lrplan._checkpoints.state import check_version, damaged, restore
from lrplan._errors import PlanError, quote, some
from lrplan._parameters.param import without_wrappers
from lrplan._run import Change, Era, Run, announce, controller_of
from lrplan.torch._checkpoints import placeholders, stock
from lrplan.torch._checkpoints.checkpointer import Checkpointer
from lrplan.torch._checkpoints.placeholders import COUNT_KEY, PLACEHOLDER, is_real
from lrplan.torch._checkpoints.saving import NAMES_KEY, record_of
from lrplan.torch._options import SHAPED_LIKE_THE_WEIGHT, STATE_KEYS
from lrplan.torch._params.groups import RUN_KEY
from lrplan.torch._step.layout import conform_state

_LOAD_OPTIONS = (
    "For a distributed checkpoint, save and load with flatten_optimizer_state_dict=True, into an "
    "optimizer that has no gradients and no state yet."
)


def load(loader: Checkpointer, run: Run, saved: Any) -> None:
    controller = controller_of(run)
    groups = _groups_of(saved)
    if loader.with_names and NAMES_KEY not in saved:
        saved = loader.with_names(saved)
        groups = _groups_of(saved)
    names = _names_of(loader, controller.era, saved, groups)
    states = _states_by_name(saved, names)
    own = functools.partial(record_of, loader, run)
    record = _find_record(own, saved, groups)
    if record and NAMES_KEY not in saved and _is_stock_in_disguise(loader, own(), groups, states):
        # Which of the groups' rates are the checkpoint's cannot be told.
        record, groups = None, [{**group, "lr": None} for group in groups]
        states = {n: {**s, COUNT_KEY: 0} for n, s in states.items() if placeholders.was_filled(s)}
    counts = [state.get(COUNT_KEY, PLACEHOLDER) for state in states.values()]
    if not all(type(count) is int for count in counts):
        raise damaged("a parameter's count of updates is no number")
    count = max(counts, default=PLACEHOLDER)
    moments = {
        name: {key: value for key, value in state.items() if key != COUNT_KEY}
        for name, state in states.items()
        if is_real(state)
    }
    running: list[str] = []
    lost = ""
    if record is None:
        change = stock.take_over(
            controller, loader.optimizer, loader.stepper, groups, names, moments
        )
    else:
        past, running = restore(record["run"]), record["running"]
        if count in (PLACEHOLDER, past.step) or (count < past.step and NAMES_KEY not in saved):
            # After a partial load, what had no moments still holds those of the step of zeros.
            for name in record["stateless"]:
                moments.pop(name, None)
            change = controller.resumed(past)
            lost = _lost(past.era, change.timeline.era, record, moments)
        elif NAMES_KEY in saved:
            raise damaged(f"its moments are of update {count:,}, its plan of {past.step:,}")
        else:
            warning = (
                f"the checkpoint gave its count, {count:,} updates, but not its plan and history: "
                f"earlier adjustments and restarts are lost. {_LOAD_OPTIONS}"
            )
            change = Change(controller.started_at(count, {}).timeline, warning)
    by_name = change.timeline.era.model.by_name
    moments = {by_name[name].name: state for name, state in moments.items() if name in by_name}
    _check_fit(loader, change.timeline.era, moments)
    controller.commit(change, lambda: _install(loader, saved, moments))
    _restore_running_keys(loader, groups, names, running)
    announce(change.warning, lost)


def _groups_of(saved: Any) -> list[Mapping[str, Any]]:
    if not isinstance(saved, Mapping) or not {"state", "param_groups"} <= saved.keys():
        keys = f", but {some(list(saved))}" if isinstance(saved, Mapping) and saved else ""
        raise PlanError(
            f"this is no optimizer's state: it has no `state` and `param_groups`{keys}",
            "Pass what `optimizer.state_dict()` gave.",
        )
    groups = saved["param_groups"]
    if not (
        isinstance(saved["state"], Mapping)
        and isinstance(groups, list | tuple)
        and groups
        and all(
            isinstance(g, Mapping) and isinstance(g.get("params"), list | tuple) for g in groups
        )
        and all(isinstance(key, int | str) for group in groups for key in group["params"])
    ):
        raise damaged("its `state` or its `param_groups` have the wrong form")
    return list(groups)


def _names_of(
    loader: Checkpointer, era: Era, saved: Any, groups: list[Mapping[str, Any]]
) -> dict[Any, str]:
    """The name for each key of the saved state."""
    keys = [key for group in groups for key in group["params"]]
    known = era.model.by_name
    if all(isinstance(key, str) for key in keys):
        names = keys  # as a distributed checkpoint has them
        sizes = [len(group["params"]) for group in groups]
        if not known.keys() >= set(keys) and sizes == list(map(len, loader.groups.names)):
            # It names them from another root than the plan does, in the order of the live groups.
            return dict(zip(keys, itertools.chain(*loader.groups.names), strict=True))
    elif NAMES_KEY in saved:
        names = saved[NAMES_KEY]
    elif all("param_names" in group for group in groups):
        names = [name for group in groups for name in group["param_names"]]
    else:
        raise stock.no_names()
    listed = isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)
    if not listed or not len(keys) == len(names) == len(set(names)):
        raise damaged("its names do not go with its parameters")
    names = list(map(without_wrappers, names))
    if NAMES_KEY not in saved and not known.keys() & set(names):
        names = [name.removeprefix("module.") for name in names]
    return dict(zip(keys, names, strict=True))


def _states_by_name(saved: Any, names: dict[Any, str]) -> dict[str, Mapping[str, Any]]:
    states = {names[key]: state for key, state in saved["state"].items() if key in names}
    if not all(isinstance(state, Mapping) for state in states.values()):
        raise damaged("a parameter's state is not a mapping")
    return states


def _find_record(own: Callable[[], str], saved: Any, groups: list[Mapping[str, Any]]) -> Any:
    texts = [group[RUN_KEY] for group in groups if group.get(RUN_KEY)]
    by_name = all(isinstance(key, str) for group in groups for key in group["params"])
    if NAMES_KEY in saved:
        if len(texts) < len(groups) or any(text != texts[0] for text in texts):
            raise damaged("its groups do not all hold the same plan")
    elif not texts or not by_name:
        return None  # a stock optimizer's; one that once loaded ours carries a stale record along
    else:
        # After a partial load, groups that the checkpoint lacked still hold this run's own record.
        texts.sort(key=own().__eq__)
    try:
        record = json.loads(texts[0])
        check_version(record["run"])
        if not all(isinstance(k, str) for k in record["stateless"] + record["running"]):
            raise TypeError("a list of names holds something else")
    except PlanError:
        raise
    except (ValueError, TypeError, KeyError) as error:
        raise damaged(f"its plan cannot be read ({error})") from None
    return record


def _is_stock_in_disguise(
    loader: Checkpointer,
    own: str,
    groups: list[Mapping[str, Any]],
    states: dict[str, Mapping[str, Any]],
) -> bool:
    """A partial load of a stock checkpoint leaves this run's own record beside what it brought."""
    if any(group.get(RUN_KEY, own) != own for group in groups):
        return False
    rates = {float(group["lr"]) for group in loader.optimizer.param_groups}
    other_rates = any(float(group["lr"]) not in rates for group in groups if "lr" in group)
    return other_rates or any(map(placeholders.was_filled, states.values()))


def _lost(past: Era, era: Era, record: Any, moments: Any) -> str:
    """Refuse a load that lacks moments which the run had and needs. Report those it can spare."""
    stateless, now = set(record["stateless"]), era.model.by_name
    missing = [
        param.name
        for param in past.model.params
        if not param.frozen and param.name in now and not now[param.name].frozen
        if param.name not in stateless and not any(n in moments for n in now[param.name]._names)
    ]
    if needed := [n for n in missing if era.group_of(now[n].name).ever_trains]:
        raise PlanError(f"the saved moments of {some(needed)} did not arrive", _LOAD_OPTIONS)
    return f"the moments of {some(missing)}, which is frozen, were not loaded" if missing else ""


def _check_fit(loader: Checkpointer, era: Era, moments: dict[str, dict[str, Any]]) -> None:
    algorithm = era.algorithm
    required = STATE_KEYS.get(algorithm, set())
    for name, state in moments.items():
        shape = era.model.by_name[name].shape
        if required - state.keys():
            raise PlanError(
                f"the saved state of {quote(name)} holds {some(list(state))}, which does not fit "
                f"{algorithm}",
                "Resume with the optimizer that wrote it.",
            )
        for key in () if loader.stepper.is_third_party else state.keys() & SHAPED_LIKE_THE_WEIGHT:
            found = getattr(state[key], "shape", None)
            if found != shape and not (key == "momentum_buffer" and state[key] is None):
                raise PlanError(
                    f"the saved {key} of {quote(name)} has the shape {found and tuple(found)}, "
                    f"but the parameter has {shape}",
                    "Is this the checkpoint of another model? A replaced layer needs a new name.",
                )


def _install(loader: Checkpointer, saved: Any, moments: dict[str, dict[str, Any]]) -> None:
    """Hand the moments to the stock loader, in the live grouping, for it to cast and place."""
    optimizer = loader.optimizer
    groups, state = optimizer.param_groups, optimizer.state
    keys = itertools.count()
    names = itertools.chain(*loader.groups.names)
    arranged = {key: value for key, value in saved.items() if key != NAMES_KEY}
    known = {key for group in saved["param_groups"] for key in group["params"]}
    arranged["state"] = {
        k: v
        for k, v in saved["state"].items()
        if isinstance(k, str) and k not in known and not isinstance(v, Mapping)
    }
    arranged["state"].update({i: moments[name] for i, name in enumerate(names) if name in moments})
    arranged["param_groups"] = [{**g, "params": [next(keys) for _ in g["params"]]} for g in groups]
    try:
        loader.stepper.stock.load_state_dict(optimizer, arranged)
    except Exception as error:
        optimizer.state = state
        raise damaged(f"{type(error).__name__}: {error}") from error
    finally:
        optimizer.param_groups = groups
    with torch.no_grad():
        for _, weight in loader.groups.named_tensors():
            conform_state(weight, optimizer.state.get(weight, {}))
    loader.primed = False
    loader.loads += 1
    loader.groups.forget()


def _restore_running_keys(
    loader: Checkpointer, groups: Any, names: dict[Any, str], keys: list[str]
) -> None:
    home = {names[key]: group for group in groups for key in group["params"]}
    for members, group in zip(loader.groups.names, loader.optimizer.param_groups, strict=True):
        source = next((home[name] for name in members if name in home), groups[0])
        group.update({key: source[key] for key in keys if key in source})
