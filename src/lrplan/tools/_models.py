"""A model's parameters from a file, a hub name or a factory, without its weights."""

import contextlib
import importlib
import importlib.util
import json
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lrplan._errors import PlanError, require, warn
from lrplan._parameters.param import Model
from lrplan.tools import _hub, _weights
from lrplan.tools._files import is_one_store, reading
from lrplan.tools._keys import Keys

_FACTORY = re.compile(r"[\w.]+:[\w.]+")
_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")


def built(source: Any, keys: Keys) -> Any:
    """The framework's own model; or for a file of weights, the `Model` that can be read from it."""
    if not isinstance(source, str | os.PathLike):
        return source
    text, path = os.fspath(source), Path(source).expanduser()
    if path.is_dir() and not is_one_store(path):
        return _of_folder(path, keys)
    if path.name == "config.json" and path.exists():
        return _of_folder(path.parent, keys)
    if path.suffix in (".keras", ".h5"):
        return _of_keras(path)
    if not path.exists() and _FACTORY.fullmatch(text):
        return _of_factory(text)
    if (
        path.exists()
        or path.suffix in (*_weights.ENDINGS, ".json")
        or not _HUB_NAME.fullmatch(text)
    ):
        return _weights.described(_weights.state_in(path, keys))
    return _hub.from_config(text, {})


def model_of(source: Any, keys: Keys | None = None) -> Model:
    model = built(source, keys or Keys())
    packages = {base.__module__.split(".")[0] for base in type(model).__mro__}
    if "keras" in packages:
        from lrplan.keras._segments import describe_as_saved as describe_keras

        return describe_keras(model, {})[0]
    if "paddle" in packages:
        from lrplan.paddle._names import describe as describe_paddle

        return describe_paddle(model)[0]
    if "torch" in packages:
        from lrplan.torch._params.names import describe, entries_of, parts_of

        return describe(entries_of(parts_of(model)))
    is_tree = isinstance(model, Mapping) and any(isinstance(v, Mapping) for v in model.values())
    if is_tree or packages & {"flax", "equinox"}:
        from lrplan.optax._names import describe as describe_tree

        return describe_tree(model, ())[0]
    return Model.of(model)


def _of_factory(text: str) -> Any:
    module, _, attributes = text.partition(":")
    sys.path.insert(0, folder := os.getcwd())
    try:
        with contextlib.redirect_stdout(sys.stderr):  # what it prints is no part of the answer
            found: Any = importlib.import_module(module)
            for attribute in attributes.split("."):
                found = getattr(found, attribute)
            return found()
    except (Exception, SystemExit) as error:  # a script may parse its arguments as it is imported
        fix = "Name a module, without .py, and a function that takes no arguments."
        raise PlanError(f"{text} failed: {type(error).__name__}: {error}", fix) from error
    finally:
        sys.path.remove(folder)


def _of_folder(folder: Path, keys: Keys) -> Any:
    config, names_a_type = folder / "config.json", False
    if config.exists():
        with reading(config, "JSON"):
            names_a_type = "model_type" in json.loads(config.read_bytes())
    can_build = names_a_type and importlib.util.find_spec("transformers")
    try:
        state = _weights.state_in_folder(folder, keys)
    except PlanError:
        if not can_build:
            raise
        state = {}  # as in a clone without its large files, where the config is enough
    if not state and not config.exists():
        raise PlanError(f"{folder}: holds no config.json and no weights", "Name the model's file.")
    if not can_build and (folder / "adapter_config.json").exists():
        warn(f"{folder}: holds only a PEFT adapter, whose weights are saved without its name")
    model = _hub.from_config(str(folder), state) if can_build or not state else None
    return _weights.described(state) if model is None else model


def _of_keras(path: Path) -> Any:
    """In safe mode, which refuses a file that holds code. The older format has no such mode."""
    if path.suffix != ".keras":
        fix = "Name a .keras file, or use package.module:factory."
        raise PlanError(f"{path}: Keras cannot safely build a model from an .h5 file", fix)
    require("keras", extra="keras")
    import keras

    with reading(path, "a Keras model"):
        return keras.saving.load_model(path, compile=False, safe_mode=True)
