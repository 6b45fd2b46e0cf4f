"""The optimizers in a checkpoint's tree, whichever framework saved them."""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lrplan._checkpoints import packed
from lrplan._checkpoints.by_name import RUN_KEY
from lrplan._checkpoints.state import restore
from lrplan._errors import PlanError, warn
from lrplan._run import Controller, Run, Timeline, run_for
from lrplan.tools._files import nested

Node = Mapping[Any, Any]


@dataclass(frozen=True)
class Checkpoint:
    """One optimizer in a checkpoint, as `inspect` found it.

    Args:
        key: Where in the checkpoint it lies.
        step: The updates that it has applied, or None if it does not say.
        rates: Each group's rate, by label.
        run: Its run, or None for a stock optimizer.
    """

    key: str
    step: int | None
    rates: dict[str, float]
    run: Run | None = None


def states_in(tree: Any, path: Path, trainer_step: Any = None) -> Iterator[Checkpoint]:
    if isinstance(tree, Mapping):
        trainer_step = tree.get("global_step", trainer_step)
    for key, node in nested(tree, _is_whole):
        if isinstance(node.get("format"), str) and node["format"] == "lrplan":
            yield _of_run(key, restore(node))
        elif is_torch_optimizer(node):
            yield _of_torch(key, node, path, trainer_step)
        elif timeline := _recorded(node) or _packed(node, path):
            yield _of_run(key, timeline)
        elif stock := _of_keras(key, node, path) or _of_paddle(key, node, path):
            yield stock


def _is_whole(node: Node) -> bool:
    """Or an engine's checkpoint with the run, in which all else belongs to that run."""
    return is_torch_optimizer(node) or bool(_record(node))


def is_torch_optimizer(node: Node) -> bool:
    groups = node.get("param_groups")
    return (
        isinstance(node.get("state"), Mapping)
        and isinstance(groups, list | tuple)
        and bool(groups)
        and all(isinstance(group, Mapping) and "params" in group for group in groups)
    )


def _of_run(key: str, timeline: Timeline) -> Checkpoint:
    run = run_for(Controller(timeline))
    return Checkpoint(key, run.step, run.rates(), run)


def _record(node: Node) -> str:
    """The text that a torch group, a DeepSpeed engine, or Keras's or Paddle's optimizer saves."""
    text: Any = node.get(RUN_KEY)
    text = text.tobytes().decode() if hasattr(text, "tobytes") else text
    return text if isinstance(text, str) and text.startswith("{") else ""


def _recorded(node: Node) -> Timeline | None:
    return restore(json.loads(text)["run"]) if (text := _record(node)) else None


def _packed(node: Node, path: Path) -> Timeline | None:
    """The run that an Optax state, or a Keras optimizer's variables, hold as an array."""
    if not {"record", "step"} <= node.keys() or node.keys().isdisjoint({"marks", "checksum"}):
        return None
    record, marks, step = (
        leaf["value"] if type(leaf) is dict else leaf  # as NNX wraps them
        for leaf in map(node.get, ("record", "marks", "step"))
    )
    if not hasattr(record, "tobytes"):
        raise PlanError(
            f"{path}: is a pickle, whose arrays only running its code could load",
            "Save the state with Orbax. Or load it yourself, and call lrplan.optax.run_of.",
        )
    if marks is not None and marks[0] != marks[2]:
        raise PlanError(
            f"{path}: since update {marks[3]:,} it was trained by a plan that it does not record",
            "Call lrplan.optax.resume after every restore.",
        )
    return packed.unpack(record.tobytes(), int(step))  # type: ignore[union-attr, arg-type]


def _of_torch(key: str, node: Node, path: Path, trainer_step: Any) -> Checkpoint:
    groups = node["param_groups"]
    holders = [each for each in (*node["state"].values(), *groups) if isinstance(each, Mapping)]
    count = max((int(each["step"]) for each in holders if "step" in each), default=None)
    rates: dict[str, float] = {}
    for index, group in enumerate(groups):
        label = str(group.get("name", f"group {index}"))
        if group.get("lr") is not None:
            rates[f"{label} {index}" if label in rates else label] = float(group["lr"])
    if timeline := next(filter(None, map(_recorded, groups)), None):
        if "lrplan_names" in node or _is_current(timeline, count, rates):
            return _of_run(key, timeline)
        warn(f"{path}: a stock optimizer took over from the plan that update {timeline.step:,} had")
    if count is None and trainer_step is not None:
        warn(f"{path}: the optimizer counts no updates, so its step is the trainer's global_step")
        count = int(trainer_step)
    return Checkpoint(key, count, rates)


def _is_current(timeline: Timeline, count: int | None, rates: dict[str, float]) -> bool:
    """A stock optimizer that loads our state carries the record along, and moves on from it."""
    era, step = timeline.era, timeline.step
    went_on = (count or 0) > step and not era.model.algorithm  # a user's may have trained before
    planned = era.next_rates(step)
    return not went_on and all(
        any(math.isclose(rate, other, rel_tol=1e-5) for other in (*planned, 0.0))
        for rate in rates.values()
    )


def _of_keras(key: str, node: Node, path: Path) -> Checkpoint | None:
    """Its variables go by position, but in the older .h5 format. A wrapper's say nothing."""
    own = node.get("vars")
    if key.endswith("optimizer") and isinstance(own, Mapping) and "inner_optimizer" not in node:
        count, rate = own.get("0"), own.get("1")
    elif key.startswith("optimizer_weights.") and "dynamic_scale" not in node:
        count, rate = node.get("iteration"), node.get("learning_rate")
    else:
        return None
    if count is None:
        return None
    warn(f"{path}: the step is Keras's count, which under gradient accumulation is of batches")
    return Checkpoint(key, int(count), {} if rate is None else {"group 0": float(rate)})


def _of_paddle(key: str, node: Node, path: Path) -> Checkpoint | None:
    """It saves a rate only through a scheduler, whose count may be of epochs."""
    if isinstance(scheduler := node.get("LR_Scheduler"), Mapping):
        return Checkpoint(key, None, {"group 0": float(scheduler["last_lr"])})
    return Checkpoint(key, None, {}) if not key and path.suffix == ".pdopt" else None
