"""What a checkpoint was doing."""

import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lrplan._checkpoints import packed
from lrplan._checkpoints.state import restore
from lrplan._errors import PlanError, warn
from lrplan._plan.files import FORMATS
from lrplan._run import Controller, Run, Timeline, run_for
from lrplan.tools._files import distributed_values, nested, orbax_values, reading, torch_file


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


def inspect(checkpoint: str | os.PathLike[str]) -> list[Checkpoint]:
    """Each optimizer in a torch file, or in a Trainer, distributed or Orbax folder.

    No code in the checkpoint is run, and its tensors stay on disk.

    Args:
        checkpoint: The file or the folder.

    Raises:
        PlanError: If it cannot be read, or holds no optimizer's state.
    """
    path = Path(checkpoint).expanduser()
    with reading(path, "a checkpoint"):
        found = list(_in_folder(path) if path.is_dir() else _in_file(path))
    if not found:
        fix = "Name a checkpoint that was saved with the optimizer's state."
        raise PlanError(f"{path}: holds no optimizer's state and no run", fix)
    return found


def is_checkpoint(source: Any) -> bool:
    """As opposed to a plan."""
    if not isinstance(source, str | os.PathLike):
        return False
    path = Path(source).expanduser()
    if path.suffix.lower() == ".json" and path.is_file():
        with path.open("rb") as stream:
            return b'"format":"lrplan"' in b"".join(stream.read(100_000).split())
    return path.suffix.lower() not in FORMATS


def runs_in(source: Any) -> list[tuple[str, Run]]:
    found = [(each.key, each.run) for each in inspect(source) if each.run]
    if not found:
        fix = "`lrplan inspect` shows its step and rates."
        raise PlanError(f"{source}: is a stock checkpoint, which records no plan", fix)
    return found


def _of_run(key: str, timeline: Timeline) -> Checkpoint:
    run = run_for(Controller(timeline))
    return Checkpoint(key, run.step, run.rates(), run)


def _of_record(key: str, text: str) -> Checkpoint:
    return _of_run(key, restore(json.loads(text)["run"]))


def _in_file(path: Path, trainer_step: int | None = None) -> Iterator[Checkpoint]:
    saved = json.loads(path.read_bytes()) if path.suffix.lower() == ".json" else torch_file(path)
    if isinstance(saved, Mapping):
        trainer_step = saved.get("global_step", trainer_step)
    for key, node in nested(saved):
        groups = node.get("param_groups")
        if node.get("format") == "lrplan":
            yield _of_run(key, restore(node))
        elif isinstance(groups, list | tuple) and groups:
            by_name = all(isinstance(name, str) for group in groups for name in group["params"])
            if "lrplan" in groups[0] and ("lrplan_names" in node or by_name):
                yield _of_record(key, groups[0]["lrplan"])
            else:
                yield _stock(key, groups, list(node.get("state", {}).values()), trainer_step)


def _stock(key: str, groups: Any, states: list[Any], trainer_step: int | None) -> Checkpoint:
    counts = [int(each["step"]) for each in (*states, *groups) if "step" in each]
    rates: dict[str, float] = {}
    for index, group in enumerate(groups):
        label = str(group.get("name", f"group {index}"))
        if group.get("lr") is not None:
            rates[f"{label} {index}" if label in rates else label] = float(group["lr"])
    return Checkpoint(key, max(counts, default=trainer_step), rates)


def _in_folder(folder: Path) -> Iterator[Checkpoint]:
    files = sorted(p for p in folder.glob("optimizer*") if p.suffix in (".pt", ".bin"))
    if (folder / ".metadata").exists():
        yield from _in_distributed(folder)
    elif (folder / "_METADATA").exists():
        yield from _in_orbax(folder)
    elif files:
        trainer = folder / "trainer_state.json"
        step = json.loads(trainer.read_bytes()).get("global_step") if trainer.exists() else None
        for file in files:
            yield from _in_file(file, step)
    else:
        children = [child for child in sorted(folder.iterdir()) if child.is_dir()]
        numbered = {
            int(n): c for c in children if (n := c.name.removeprefix("checkpoint-")).isdecimal()
        }
        if numbered:
            warn(
                f"{folder} holds several steps; this is the latest, {numbered[max(numbered)].name}"
            )
            yield from _in_folder(numbered[max(numbered)])
        for child in () if numbered else children:
            if (child / "_METADATA").exists() or (child / ".metadata").exists():
                yield from _in_folder(child)


def _in_distributed(folder: Path) -> Iterator[Checkpoint]:
    records = distributed_values(folder, (".lrplan",))
    for text, key in {text: key for key, text in records.items() if text[0] == "{"}.items():
        yield _of_record(key.partition("param_groups")[0].rstrip("."), text)
    if not records:
        values = distributed_values(folder, (".lr", ".step"))
        groups = [
            {"name": key.partition("param_groups.")[2].removesuffix(".lr"), "lr": value}
            for key, value in values.items()
            if "param_groups." in key and key.endswith(".lr")
        ]
        if groups:
            states = [{"step": value} for key, value in values.items() if key.endswith(".step")]
            yield _stock("", groups, states, None)


def _in_orbax(folder: Path) -> Iterator[Checkpoint]:
    tree = orbax_values(folder, ("record", "marks", "step"))
    for key, node in nested(tree):
        if {"record", "marks", "step"} <= node.keys():
            record, marks, step = (
                node[name]["value"] if isinstance(node[name], dict) else node[name]
                for name in ("record", "marks", "step")
            )
            if marks[0] != marks[2]:
                raise PlanError(
                    f"{folder}: since update {marks[3]:,} it was trained by a plan that "
                    "it does not record",
                    "Call lrplan.optax.resume after every restore.",
                )
            yield _of_run(key, packed.unpack(record.tobytes(), int(step)))
