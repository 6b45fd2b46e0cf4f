"""What a checkpoint was doing."""

import contextlib
import json
import os
import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

from lrplan._errors import PlanError, some, warn
from lrplan._parameters.param import natural_order
from lrplan._plan.files import FORMATS
from lrplan._run import Run
from lrplan.tools._files import check_exists, contents, is_one_store, reading
from lrplan.tools._keys import KeyLike, Keys
from lrplan.tools._states import Checkpoint, states_in

_ENDINGS = (".pt", ".pth", ".bin", ".ckpt", ".tar", ".keras", ".h5", ".pdopt")
_MOST_LEVELS = 3  # of folders, as in out/checkpoint-7/optimizer_0


def inspect(checkpoint: str | os.PathLike[str], *, key: KeyLike = None) -> list[Checkpoint]:
    """Each optimizer in a torch, Keras or Paddle file, or in a folder of checkpoints.

    No code in the checkpoint is run. What had to be picked or assumed is told in a warning.

    Args:
        checkpoint: The file or the folder.
        key: The `key` of the optimizer that is wanted, or several. By default all.

    Raises:
        PlanError: If it cannot be read, or holds no optimizer's state.
    """
    found, keys = {each.key: each for each in all_in(checkpoint)}, Keys(key)
    chosen = keys.all_among(found, checkpoint)
    keys.check_all_were_used()
    return [found[each] for each in chosen or found]


def is_checkpoint(source: Any) -> bool:
    """As opposed to a plan."""
    if not isinstance(source, str | os.PathLike):
        return False
    path = Path(source).expanduser()
    if path.suffix.lower() == ".json" and path.is_file():
        with path.open("rb") as stream:
            return b'"format":"lrplan"' in b"".join(stream.read(100_000).split())
    return path.suffix.lower() not in FORMATS


def runs_in(source: Any) -> dict[str, Run]:
    found = {each.key: each.run for each in all_in(source) if each.run}
    if not found:
        fix = "`lrplan inspect` shows its step and rates."
        raise PlanError(f"{source}: is a stock checkpoint, which records no plan", fix)
    return found


class _NoState(PlanError):
    def __init__(self, path: Path, gaps: str = "") -> None:
        fix = f"Name a checkpoint that was saved with the optimizer's state. {gaps}"
        super().__init__(f"{path}: holds no optimizer's state and no run", fix.strip())


def all_in(source: str | os.PathLike[str], levels: int = _MOST_LEVELS) -> list[Checkpoint]:
    check_exists(path := Path(source).expanduser())
    if path.is_dir() and not is_one_store(path):
        return _in_folder(path, levels)
    tree, gaps = contents(path)
    with reading(path, "a checkpoint"):
        trainer = path.with_name("trainer_state.json") if path.name == "optimizer.pt" else None
        about = json.loads(trainer.read_bytes()) if trainer and trainer.exists() else {}
        if found := list(states_in(tree, path, about.get("global_step"))):
            return found
    raise _NoState(path, gaps)


def _in_folder(folder: Path, levels: int) -> list[Checkpoint]:
    """All in the entries that are named for optimizers; or else the latest of each series."""
    entries = [
        entry
        for entry in sorted(folder.iterdir(), key=lambda entry: natural_order(entry.name))
        if (levels if entry.is_dir() else entry.suffix in _ENDINGS)
        and not re.search(r"^\.|\btmp\b", entry.name)  # hidden, or still being written
    ]
    if ranks := [entry for entry in entries if entry.name.endswith("_model_states.pt")]:
        # Each of DeepSpeed's ranks saves the run there, and a part of the optimizer beside it.
        with contextlib.suppress(_NoState):
            return all_in(ranks[0])
        entries = [entry for entry in entries if entry.name.endswith("_optim_states.pt")][:1]
    named = [entry for entry in entries if entry.name.startswith("optimizer")]
    series = defaultdict(list)
    for entry in named or entries:
        series[entry.name if named else re.sub(r"\d+", "#", entry.name)].append(entry)
    found: dict[str, list[Checkpoint]] = {}
    failures: list[PlanError] = []
    for members in series.values():
        found |= _latest(members, levels - 1, failures)
    if not found:
        raise failures[0] if failures else _NoState(folder)
    for failure in failures:
        warn(f"passed over {str(failure).splitlines()[0]}")
    return [
        replace(each, key=f"{name}/{each.key}".rstrip("/")) if len(found) > 1 else each
        for name, states in found.items()
        for each in states
    ]


def _latest(
    members: list[Path], levels: int, failures: list[PlanError]
) -> dict[str, list[Checkpoint]]:
    """Of entries whose names differ only in numbers, the last that holds a state."""
    for at, entry in reversed(list(enumerate(members))):
        try:
            states = all_in(entry, levels)
        except _NoState:
            continue
        except PlanError as failure:
            failures.append(failure)
            continue
        if len(members) > 1:
            later = [each.name for each in members[at + 1 :]]
            but = f", as {some(later)} gave no optimizer's state" if later else ""
            which = f"{entry.name}{but}" if later else f"the latest, {entry.name}"
            warn(f"{entry.parent} holds {len(members):,} numbered checkpoints; this is {which}")
        return {entry.name: states}
    return {}
