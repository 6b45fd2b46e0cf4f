"""Loading a saved state: moments by name, and the run under the resume rule."""

import functools
import itertools
import json
from collections.abc import Callable, Mapping
from typing import Any

import torch

from lrplan._checkpoints.state import check_version, damaged, misfit, restore
from lrplan._errors import PlanError, quote, some
from lrplan._parameters.param import without_wrappers
from lrplan._run import Change, Era, Run, announce, controller_of
from lrplan.torch._checkpoints import flattened, placeholders, running, stock
from lrplan.torch._checkpoints.checkpointer import Checkpointer
from lrplan.torch._checkpoints.forms import FORMS_KEY, check_count, check_forms
from lrplan.torch._checkpoints.placeholders import COUNT_KEY, PLACEHOLDER, is_real
from lrplan.torch._checkpoints.saving import NAMES_KEY, record_of
from lrplan.torch._options import STATE_KEYS
from lrplan.torch._params.groups import Restored
from lrplan.torch._params.parts import RUN_KEY
from lrplan.torch._params.tensors import unfit_moment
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
    groups = flattened.with_records(groups, own)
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
    held = set(itertools.chain(*loader.groups.names))  # in a pipeline, only this stage's
    lost, shapes = "", {}
    if record is None:
        change = stock.take_over(controller, loader.groups, groups, names, moments)
    else:
        past = restore(record["run"])
        if count in (PLACEHOLDER, past.step) or (count < past.step and NAMES_KEY not in saved):
            # After a partial load, what had no moments still holds those of the step of zeros.
            for name in () if NAMES_KEY in saved else record["stateless"]:
                moments.pop(name, None)
            change = controller.resumed(past)
            lost = _lost(past.era, change, record, moments, held)
            shapes = {change.owner(param.name): param.shape for param in past.era.model.params}
        elif NAMES_KEY in saved:
            raise damaged(f"its moments are of update {count:,}, its plan of {past.step:,}")
        else:
            warning = (
                f"the checkpoint gave its count, {count:,} updates, but not its plan and history: "
                f"earlier adjustments and restarts are lost. {_LOAD_OPTIONS}"
            )
            change = Change(controller.started_at(count, {}).timeline, warning)
    moments = {
        owner: moments[name] for name in moments if (owner := change.owner(name) or "") in held
    }
    _check_fit(loader, change.timeline.era, moments, shapes)
    check_forms(saved, record["running"] if record else ())
    in_groups = running.restored(loader, groups, names, record, change)
    if not controller.step and not loader.primed:
        # What a class makes as it is built, as Adagrad does, serves those that start afresh.
        live = loader.optimizer.state
        moments = {n: live[t] for n, t in loader.groups.named_tensors() if live.get(t)} | moments
    controller.commit(change, lambda: _install(loader, saved, moments, in_groups))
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
    for group in groups:
        check_count(group, "a group")
        if not isinstance(group.get(RUN_KEY, ""), str):
            raise damaged("its plan is no text")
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
    elif all(isinstance(group.get("param_names"), list | tuple) for group in groups):
        names = [name for group in groups for name in group["param_names"]]
    else:
        raise stock.no_names()
    listed = isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)
    if not listed or not len(set(keys)) == len(keys) == len(names) == len(set(names)):
        raise damaged("its names do not go with its parameters")
    names = list(map(without_wrappers, names))
    if NAMES_KEY not in saved and not known.keys() & set(names):
        names = [name.removeprefix("module.") for name in names]
    return dict(zip(keys, names, strict=True))


def _states_by_name(saved: Any, names: dict[Any, str]) -> dict[str, Mapping[str, Any]]:
    states = {names[key]: state for key, state in saved["state"].items() if key in names}
    if not all(isinstance(state, Mapping) for state in states.values()):
        raise damaged("a parameter's state is not a mapping")
    for name, state in states.items():
        check_count(state, quote(name))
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
        if not all(type(count) is int for count in dict(record.get("missed", {})).values()):
            raise TypeError("a count is no number")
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


def _lost(past: Era, change: Change, record: Any, moments: Any, held: set[str]) -> str:
    """Refuse a load that lacks moments which the run had and needs. Report those it can spare."""
    stateless, arrived = set(record["stateless"]), set(map(change.owner, moments))
    had = (p.name for p in past.model.params if not p.frozen and p.name not in stateless)
    unfed = held - arrived
    missing = [name for name in map(change.owner, had) if name and name in unfed]
    if needed := [name for name in missing if change.timeline.era.group_of(name).ever_trains]:
        raise PlanError(f"the saved moments of {some(needed)} did not arrive", _LOAD_OPTIONS)
    return f"the moments of {some(missing)}, which is frozen, were not loaded" if missing else ""


def _check_fit(
    loader: Checkpointer, era: Era, moments: dict[str, dict[str, Any]], shapes: Mapping[Any, Any]
) -> None:
    """`shapes` are those that the saved run was bound to."""
    tensors = dict(loader.groups.named_tensors())
    for name, state in moments.items():
        if STATE_KEYS.get(algorithm := era.algorithm_of(name), set()) - state.keys():
            raise PlanError(
                f"the saved state of {quote(name)} holds {some(list(state))}, which does not fit "
                f"{algorithm}",
                "Resume with the optimizer that wrote it.",
            )
        shape = tensors[name].shape
        before = shapes.get(name, shape)
        if key := unfit_moment(state, shape, before, loader.stepper.has_known_moments):
            raise misfit(name, key, getattr(state[key], "shape", None), shape)


def _install(
    loader: Checkpointer, saved: Any, moments: dict[str, Any], in_groups: Mapping[str, Restored]
) -> None:
    """Hand the moments to the stock loader, in the live grouping, for it to cast and place."""
    optimizer = loader.optimizer
    groups, state, before = optimizer.param_groups, optimizer.state, dict(vars(optimizer))
    keys = itertools.count()
    names = itertools.chain(*loader.groups.names)
    arranged = {key: value for key, value in saved.items() if key not in (NAMES_KEY, FORMS_KEY)}
    known = {key for group in saved["param_groups"] for key in group["params"]}
    by_name = any(isinstance(key, str) for key in known)
    arranged["state"] = {  # what the optimizer keeps for all its parameters
        k: v
        for k, v in saved["state"].items()
        if isinstance(k, str) and k not in known and not (by_name and isinstance(v, Mapping))
    }
    arranged["state"].update({i: moments[name] for i, name in enumerate(names) if name in moments})
    arranged["param_groups"] = [{**g, "params": [next(keys) for _ in g["params"]]} for g in groups]
    try:
        loader.stepper.stock.load_state_dict(optimizer, arranged)
    except Exception as error:
        vars(optimizer).update(before)
        raise damaged(f"{type(error).__name__}: {error}") from error
    finally:
        optimizer.param_groups = groups
    if (loaded := optimizer.state) is not state:  # a wrapper may hold the old one
        state.clear()
        state.update(loaded)
        optimizer.state = state
    with torch.no_grad():
        for _, weight in loader.groups.named_tensors() if loader.stepper.has_known_moments else ():
            conform_state(weight, optimizer.state.get(weight, {}))
    loader.primed = False
    loader.loads += 1
    loader.drop_placeholder_keys()
    loader.groups.restore(in_groups)
