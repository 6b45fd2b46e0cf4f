"""A model's parameters from a file, a hub name or a factory, without its weights."""

import importlib
import importlib.util
import json
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lrplan._errors import PlanError, quote, require, warn
from lrplan._parameters.param import Model, Param, natural_order, without_wrappers
from lrplan.tools._files import nested, reading, safetensors_header, torch_file

_BUFFER = re.compile(r"(^|\.)(running_(mean|var)|num_batches_tracked|inv_freq|masked_bias)$")
_FACTORY = re.compile(r"[\w.]+:[\w.]+")
_WEIGHT_FILES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".json")


def model_of(source: Any) -> Model:
    return _of_object(built(source))


def built(source: Any) -> Any:
    """The framework's own model; or for a file of weights, the `Model` that can be read from it."""
    if not isinstance(source, str | os.PathLike):
        return source
    text, path = os.fspath(source), Path(source).expanduser()
    if path.is_dir():
        return _of_folder(path)
    if path.name.endswith(".safetensors.index.json"):
        return _of_safetensors(_shards(path))
    if path.suffix == ".safetensors":
        return _of_safetensors([path])
    if not path.exists() and _FACTORY.fullmatch(text):
        return _of_factory(text)
    if (
        path.exists()
        or path.suffix in _WEIGHT_FILES
        or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", text)
    ):
        return _of_torch_file(path)
    return _of_hugging_face(text)


def _of_object(model: Any) -> Model:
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
    sys.path.insert(0, os.getcwd())
    try:
        found: Any = importlib.import_module(module)
        for attribute in attributes.split("."):
            found = getattr(found, attribute)
        model = found()
    except Exception as error:
        fix = "Name a function that takes no arguments and returns the model."
        raise PlanError(f"{text} failed: {type(error).__name__}: {error}", fix) from error
    finally:
        sys.path.remove(os.getcwd())
    return model


def _of_folder(folder: Path) -> Any:
    indices = sorted(folder.glob("*.safetensors.index.json"))
    shards = _shards(indices[0]) if indices else sorted(folder.glob("*.safetensors"))
    if (config := folder / "config.json").exists():
        with reading(config, "JSON"):
            names_a_type = "model_type" in json.loads(config.read_bytes())
        if not shards or (names_a_type and importlib.util.find_spec("transformers")):
            return _of_hugging_face(str(folder))
    if not shards:
        raise PlanError(
            f"{folder}: holds no config.json and no safetensors", "Name the model's file."
        )
    return _of_safetensors(shards)


def _shards(index: Path) -> list[Path]:
    with reading(index, "an index of shards"):
        names = json.loads(index.read_bytes())["weight_map"].values()
        return [index.with_name(name) for name in sorted(set(names))]


def _of_safetensors(files: list[Path]) -> Model:
    tensors = {name: about for file in files for name, about in safetensors_header(file).items()}
    params = [
        Param(without_wrappers(name), shape)
        for name, (dtype, shape) in sorted(tensors.items(), key=lambda item: natural_order(item[0]))
        if dtype.startswith(("F", "BF")) and not _is_buffer(name, shape)
    ]
    _say_what_is_guessed("kinds and depths", len(tensors) - len(params), "what is frozen or tied")
    return Model(tuple(params), ordered=False)


def _of_torch_file(path: Path) -> Model:
    def size(state: Mapping[Any, Any]) -> int:
        named = all(isinstance(key, str) for key in state) and "exp_avg" not in state
        return sum(hasattr(value, "is_floating_point") for value in state.values()) * named

    state: Mapping[Any, Any] = max(
        (each for _, each in nested(torch_file(path))), key=size, default={}
    )
    if not size(state):
        raise PlanError(
            f"{path}: holds no model's state_dict", "Name a file with the model's weights."
        )
    tensors = {name: value for name, value in state.items() if hasattr(value, "is_floating_point")}
    prefix = "module." if all(name.startswith("module.") for name in tensors) else ""
    tied: dict[object, list[str]] = {}
    for name, tensor in tensors.items():
        if tensor.is_floating_point() and not _is_buffer(name, tensor.shape):
            tied.setdefault((tensor.data_ptr() or name, tensor.shape), []).append(name)
    params = []
    for names in tied.values():
        first, *aliases = (without_wrappers(name.removeprefix(prefix)) for name in names)
        params.append(Param(first, tensors[names[0]].shape, aliases=aliases))
    _say_what_is_guessed("kinds", len(tensors) - sum(map(len, tied.values())), "what is frozen")
    return Model(tuple(params))


def _is_buffer(name: str, shape: Any) -> bool:
    is_attention_mask = name.endswith(".bias") and len(shape) == 4
    return is_attention_mask or bool(_BUFFER.search(name))


def _say_what_is_guessed(guessed: str, buffers: int, unknown: str) -> None:
    warn(
        f"a weights file holds only names and shapes, so {guessed} are a guess, and so is which "
        f"tensors are buffers ({buffers:,} left out); {unknown} is not known"
    )


def _of_timm(name: str, **options: Any) -> Any:
    """As timm builds it: Transformers would wrap it, which changes its names and drops its head."""
    import torch

    timm = importlib.import_module("timm")
    with torch.device("meta"):
        return timm.create_model(name, **options)


def _is_in_timm(name: str) -> bool:
    owner, _, model = name.partition("/")
    has_timm = owner == "timm" and importlib.util.find_spec("timm")
    return bool(has_timm and model in importlib.import_module("timm").list_pretrained())


def _of_hugging_face(name: str) -> Any:
    if _is_in_timm(name):
        return _of_timm(name.removeprefix("timm/"))
    require("torch", extra="transformers")
    require("transformers", extra="transformers")
    import torch
    import transformers

    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        architecture = getattr(transformers, (config.architectures or [""])[0], None)
        if architecture is None and config.model_type == "timm_wrapper":
            options = {"num_classes": config.num_labels, **(config.model_args or {})}
            return _of_timm(config.architecture, **options)
        with torch.device("meta"):
            if architecture is None:
                return transformers.AutoModel.from_config(config, trust_remote_code=False)
            return architecture(config)
    except Exception as error:
        raise PlanError(
            f"{quote(name)} is no file, and no Hugging Face model that can be built here: "
            f"{str(error).strip().partition(chr(10))[0][:200]}",
            "Check the name. For a model with code of its own, use package.module:factory.",
        ) from error
