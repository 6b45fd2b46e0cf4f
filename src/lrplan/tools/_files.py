"""Reading other programs' files without running their code or loading their tensors."""

import io
import json
import pickle
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lrplan._errors import PlanError, require

_MAX_HEADER = 100_000_000  # the format's own limit


@contextmanager
def reading(path: Path, what: str) -> Iterator[None]:
    """Readers fail in many ways on a truncated or foreign file; the user needs one message."""
    if not path.exists():
        raise PlanError(f"{path}: there is no such file or folder", "Check the path.")
    try:
        yield
    except (PlanError, ModuleNotFoundError):
        raise
    except Exception as error:
        detail = (str(error).strip() or type(error).__name__).splitlines()[0][:160]
        fix = "Is it truncated, or another kind of file?"
        raise PlanError(f"{path}: cannot be read as {what}: {detail}", fix) from error


def safetensors_header(path: Path) -> dict[str, tuple[str, list[int]]]:
    """Each tensor's type and shape. The library for this would import a framework."""
    with reading(path, "safetensors"), path.open("rb") as stream:
        length, size = int.from_bytes(stream.read(8), "little"), path.stat().st_size
        if not 0 < length <= min(size - 8, _MAX_HEADER):
            raise ValueError("it has no whole header")
        header = json.loads(stream.read(length))
        header.pop("__metadata__", None)
        if 8 + length + max((t["data_offsets"][1] for t in header.values()), default=0) > size:
            raise ValueError("it is shorter than its header says")
        return {name: (tensor["dtype"], tensor["shape"]) for name, tensor in header.items()}


def _safe_torch(path: Path) -> Any:
    """torch, if its `weights_only` holds against a crafted file."""
    import lrplan.torch  # noqa: F401, I001 - it lets plans load, or says how to install torch
    import torch

    if torch.__version__ < "2.10":  # torch compares it as a version, not as text
        fix = 'Run: pip install "torch>=2.10". For --model, a safetensors file needs no torch.'
        raise PlanError(f"{path}: torch {torch.__version__} could run code hidden in it", fix)
    return torch


def torch_file(path: Path) -> Any:
    with reading(path, "a torch file"):
        with path.open("rb") as stream:
            if stream.read(2) != b"PK":
                raise ValueError("it is not the zip archive that torch.save writes")
        torch = _safe_torch(path)
        try:
            return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        except pickle.UnpicklingError:
            objects = torch.serialization.get_unsafe_globals_in_checkpoint(path)
            raise PlanError(
                f"{path}: holds objects that only running its code could load: "
                f"{', '.join(objects)}",
                "Save state dicts and plain values, not whole objects.",
            ) from None


def nested(tree: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Mapping[Any, Any]]]:
    """Every mapping in a checkpoint, with the keys that lead to it."""
    if isinstance(tree, Mapping):
        yield ".".join(path), tree
    if isinstance(tree, Mapping | list | tuple) and len(path) < 8:
        for key, value in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from nested(value, (*path, str(key)))


class _Inert:
    """Stands for every class in a distributed checkpoint's index, so that none is run."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            self.__dict__.update(state)


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        return _Inert


def distributed_values(folder: Path, endings: tuple[str, ...]) -> dict[str, Any]:
    """The values of a torch.distributed.checkpoint folder whose keys end in one of `endings`."""
    torch, values = _safe_torch(folder), {}
    with reading(folder, "a distributed checkpoint"), (folder / ".metadata").open("rb") as index:
        for entry, place in _InertUnpickler(index).load().storage_data.items():
            if entry.fqn.endswith(endings):
                with (folder / Path(place.relative_path).name).open("rb") as stream:
                    stream.seek(place.offset)
                    data = io.BytesIO(stream.read(place.length))
                values[entry.fqn] = torch.load(data, map_location="cpu", weights_only=True)
    return values


def orbax_values(folder: Path, names: tuple[str, ...]) -> Any:
    """The tree in an Orbax folder, with only the leaves under one of `names` read."""
    require("orbax.checkpoint", extra="orbax")
    import jax
    import numpy as np
    import orbax.checkpoint as ocp

    def is_wanted(path: tuple[Any, ...]) -> bool:
        keys = [
            key for key in (jax.tree_util.keystr((k,), simple=True) for k in path) if key != "value"
        ]
        return bool(keys) and keys[-1] in names

    with reading(folder, "an Orbax checkpoint"), ocp.PyTreeCheckpointer() as reader:
        tree = reader.metadata(folder.absolute()).item_metadata.tree
        item = jax.tree.map_with_path(lambda p, _: 0 if is_wanted(p) else ocp.PLACEHOLDER, tree)
        how = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), tree)
        return reader.restore(folder.absolute(), ocp.args.PyTreeRestore(item, restore_args=how))
