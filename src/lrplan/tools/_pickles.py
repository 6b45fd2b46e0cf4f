"""Reading pickles without running their code."""

import io
import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import IO, Any

from lrplan._errors import PlanError, some

# What `torch.save` wrote first before it wrote zip archives.
OLD_TORCH = pickle.dumps(0x1950A86A20F9469CFC6C, protocol=2)


class Inert(dict[Any, Any]):
    """Stands for any class or function. It keeps what it is given, and does nothing."""

    arguments: tuple[Any, ...] = ()
    state: Any = None
    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __call__(self, *arguments: Any) -> "Inert":
        return Inert(*arguments)

    def extend(self, items: Any) -> None:
        pass


def plain_pickle(path: Path) -> tuple[Any, list[str]]:
    """For Paddle's files and torch's distributed index, whose own readers run what they find."""
    classes: set[str] = set()

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> type:
            classes.add(f"{module}.{name}")
            return type(name, (Inert,), {})

    with path.open("rb") as stream:
        return Unpickler(stream).load(), sorted(classes)


class _LeftOut(Inert):
    """The same for torch, which sets the items only of dicts whose exact type it knows."""

    def __new__(cls, *arguments: Any) -> Any:
        may_be_a_dict = all(isinstance(argument, type) for argument in arguments)
        return OrderedDict() if may_be_a_dict else super().__new__(cls)


def torch_pickle(source: Path | io.BytesIO, place: Path) -> tuple[Any, list[str]]:
    """What `torch.save` wrote, and the names of the classes whose objects were left out."""
    torch = _safe_torch(place)
    is_zip = zipfile.is_zipfile(source)
    foreign: list[str] = []
    options = {"map_location": "cpu", "mmap": is_zip and isinstance(source, Path)}
    try:
        if is_zip:
            foreign = sorted(torch.serialization.get_unsafe_globals_in_checkpoint(_start(source)))
        with torch.serialization.safe_globals([(_LeftOut, name) for name in foreign]):
            return torch.load(_start(source), weights_only=True, **options), foreign
    except Exception as error:
        if not foreign and not isinstance(error, pickle.UnpicklingError):
            raise
        raise PlanError(
            f"{place}: {needs_code(foreign)}",
            "Save state dicts and plain values, not whole objects, in the default pickle protocol.",
        ) from error


def needs_code(classes: list[str]) -> str:
    named = f": {some(classes)}" if classes else ""
    return f"holds objects that only running its code could load{named}"


def _start(source: Path | io.BytesIO) -> Path | IO[bytes]:
    return source if isinstance(source, Path) else io.BytesIO(source.getvalue())


def _safe_torch(path: Path) -> Any:
    """torch, if its `weights_only` holds against a crafted file."""
    import lrplan.torch  # noqa: F401, I001 - it lets plans load, or says how to install torch
    import torch

    if torch.__version__ < "2.10":  # torch compares it as a version, not as text
        fix = 'Run: pip install "torch>=2.10". For --model, a safetensors file needs no torch.'
        raise PlanError(f"{path}: torch {torch.__version__} could run code hidden in it", fix)
    return torch
