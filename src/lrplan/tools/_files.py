"""Other programs' files as trees of mappings. No code in them is run, and few tensors are read."""

import io
import json
import math
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

from pydantic import NonNegativeInt, TypeAdapter

from lrplan._errors import PlanError, quote, require
from lrplan.tools._pickles import OLD_TORCH, needs_code, plain_pickle, torch_pickle

_MAX_HEADER = 100_000_000  # the format's own limit
_KERAS_WEIGHTS = "model.weights.h5"
# The leaves that tell of an optimizer. Of large stores, only these are read.
_TELLING = {"lrplan", "record", "marks", "step", "lr", "name", "params", "global_step"}


@dataclass(frozen=True)
class Stored:
    """A tensor that stays on disk."""

    shape: tuple[int, ...]
    is_real: bool  # or complex: of a type that can be trained


class Contents(NamedTuple):
    tree: Any
    gaps: str = ""  # what could not be read, for when what is sought is not found


@contextmanager
def reading(path: Path, what: str) -> Iterator[None]:
    """Readers fail in many ways on a truncated or foreign file; the user needs one message."""
    check_exists(path)
    try:
        yield
    except (PlanError, ModuleNotFoundError):
        raise
    except Exception as error:
        detail = (str(error).strip() or type(error).__name__).splitlines()[0][:160]
        fix = "Is it truncated, or another kind of file?"
        raise PlanError(f"{path}: cannot be read as {what}: {detail}", fix) from error


def check_exists(path: Path) -> None:
    if not path.exists():
        raise PlanError(f"{path}: there is no such file or folder", "Check the path.")


def nested(
    tree: Any, is_whole: Callable[[Any], bool] = lambda node: False, path: tuple[str, ...] = ()
) -> Iterator[tuple[str, Mapping[Any, Any]]]:
    """Every mapping in a tree, with the keys that lead to it, but none inside one that is whole."""
    if isinstance(tree, Mapping):
        yield ".".join(path), tree
        if is_whole(tree):
            return
    if isinstance(tree, Mapping | list | tuple) and len(path) < 12:
        for key, value in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from nested(value, is_whole, (*path, str(key)))


def is_one_store(folder: Path) -> bool:
    """Whether it is one checkpoint in many files, rather than a folder of checkpoints."""
    return (folder / "_METADATA").exists() or bool(_indices(folder))


def contents(path: Path) -> Contents:
    """The format is told by how the file begins, as people end their names in all sorts of ways."""
    if path.is_dir():
        return Contents(_distributed(path) if _indices(path) else _orbax(path))
    with reading(path, "a checkpoint"):
        with path.open("rb") as stream:
            start = stream.read(40)
        if path.suffix == ".safetensors":
            return Contents(_safetensors(path))
        if path.suffix.lower() == ".json":
            return Contents(json.loads(path.read_bytes()))
        if start.startswith(b"\x89HDF"):
            return Contents(_hdf5(path))
        if start.startswith(b"PK"):
            with zipfile.ZipFile(path) as archive:
                if _KERAS_WEIGHTS in archive.namelist():
                    with archive.open(_KERAS_WEIGHTS) as weights:
                        return Contents(_hdf5(weights))
        if start.startswith((b"PK", b"\x80")):
            is_torch = start.startswith((b"PK", OLD_TORCH))
            tree, foreign = torch_pickle(path, path) if is_torch else plain_pickle(path)
            return Contents(tree, f"It {needs_code(foreign)}." if foreign else "")
    raise PlanError(
        f"{path}: is no torch file, and no Keras or Paddle file: it "
        + (f"begins {quote(start.decode(errors='replace'))}" if start else "is empty"),
        "Is it truncated, or another kind of file?",
    )


def _put(tree: dict[Any, Any], path: Any, value: Any) -> None:
    for key in path[:-1]:
        tree = tree.setdefault(key, {})
    tree[path[-1]] = value


@dataclass
class _HeaderEntry:
    dtype: str
    shape: tuple[NonNegativeInt, ...]
    data_offsets: tuple[NonNegativeInt, NonNegativeInt]


def _safetensors(path: Path) -> dict[str, Stored]:
    """From the header alone. The library for this would import a framework."""
    with reading(path, "safetensors"), path.open("rb") as stream:
        length, size = int.from_bytes(stream.read(8), "little"), path.stat().st_size
        if not 0 < length <= min(size - 8, _MAX_HEADER):
            raise ValueError("it has no whole header")
        header = json.loads(stream.read(length))
        header.pop("__metadata__", None)
        entries = TypeAdapter(dict[str, _HeaderEntry]).validate_python(header)
        if 8 + length + max((each.data_offsets[1] for each in entries.values()), default=0) > size:
            raise ValueError("it is shorter than its header says")
    return {n: Stored(e.shape, e.dtype.startswith(("F", "BF", "C"))) for n, e in entries.items()}


def _hdf5(source: Path | IO[bytes]) -> dict[str, Any]:
    require("h5py", extra="keras")
    import h5py

    def add(name: str, item: Any) -> None:
        if isinstance(item, h5py.Dataset):
            path = name.split("/")
            _put(tree, path, item[()] if path[-1] in _TELLING or not item.shape else None)

    tree: dict[str, Any] = {}
    with h5py.File(source, "r") as file:
        file.visititems(add)
    return tree


def _indices(folder: Path) -> list[Path]:
    """Those of a torch.distributed.checkpoint. Without collectives, each rank writes its own."""
    return sorted(
        p for p in folder.glob("*.metadata") if re.fullmatch(r"(__\d+)?\.metadata", p.name)
    )


def _distributed(folder: Path) -> dict[Any, Any]:
    """The state dict as it was given to `save`, but that lists of mappings are mappings."""
    tree: dict[Any, Any] = {}
    with reading(folder, "a distributed checkpoint"):
        index = plain_pickle(_indices(folder)[0])[0].state
        places = {entry.state["fqn"]: at.state for entry, at in index["storage_data"].items()}
        for name, about in index["state_dict_metadata"].items():
            value = None
            if about.state:
                kind = about.state["properties"].state[0].__name__
                is_real = "float" in kind or "complex" in kind
                value = Stored(tuple(about.state["size"].arguments[0]), is_real)
            is_small = not value or math.prod(value.shape) == 1
            if name.rpartition(".")[2] in _TELLING and is_small:
                with (folder / Path(places[name]["relative_path"]).name).open("rb") as stream:
                    stream.seek(places[name]["offset"])
                    data = io.BytesIO(stream.read(places[name]["length"]))
                value = torch_pickle(data, folder)[0]
            _put(tree, (index["planner_data"] or {}).get(name, (name,)), value)
    for _, node in list(nested(tree)):
        _restore_optimizer(node)
    return tree


def _restore_optimizer(node: Any) -> None:
    """Undo `flatten_optimizer_state_dict`, and the loss of lists and of an empty state."""
    for key in [k for k in node if str(k).startswith(("state.", "param_groups."))]:
        part, _, rest = key.partition(".")
        name, _, leaf = rest.rpartition(".")
        _put(node, (part, name, leaf), node.pop(key))
        if part == "param_groups":
            node[part][name].setdefault("name", name)
            node[part][name]["params"] = [name]
    if isinstance(node.get("param_groups"), dict):
        node["param_groups"] = list(node["param_groups"].values())
        node.setdefault("state", {})


def _orbax(folder: Path) -> Any:
    require("orbax.checkpoint", extra="orbax")
    import jax
    import numpy as np
    import orbax.checkpoint as ocp

    def is_wanted(path: tuple[Any, ...]) -> bool:
        keys = [
            key for key in (jax.tree_util.keystr((k,), simple=True) for k in path) if key != "value"
        ]
        return bool(keys) and keys[-1] in _TELLING

    with reading(folder, "an Orbax checkpoint"), ocp.PyTreeCheckpointer() as reader:
        tree = reader.metadata(folder.absolute()).item_metadata.tree
        item = jax.tree.map_with_path(lambda p, _: 0 if is_wanted(p) else ocp.PLACEHOLDER, tree)
        how = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), tree)
        return reader.restore(folder.absolute(), ocp.args.PyTreeRestore(item, restore_args=how))
