"""Hugging Face models, built from their configs on the meta device."""

import importlib
import importlib.util
from typing import Any

from lrplan._errors import PlanError, quote, require, some, warn
from lrplan.tools._weights import State, size_of


def from_config(name: str, saved: State) -> Any:
    """The model; or None if the weights that were `saved` with it tell more than its config."""
    if _is_in_timm(name):
        return _of_timm(name.removeprefix("timm/"))
    require("torch", extra="transformers")
    require("transformers", extra="transformers")
    import torch
    import transformers

    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        called = (config.architectures or [""])[0]
        architecture = getattr(transformers, called, None)
        if architecture is None and config.model_type == "timm_wrapper":
            options = {"num_classes": config.num_labels, **(config.model_args or {})}
            return _of_timm(config.architecture, **options)
        if architecture is None and called and saved:
            warn(f"{name}: Transformers has no {called}, so the names are those of the weights")
            return None
        with torch.device("meta"):
            if architecture is None:
                model = transformers.AutoModel.from_config(config, trust_remote_code=False)
            else:
                model = architecture(config)
    except Exception as error:
        reason = str(error).strip().partition("\n")[0][:200]
        if saved:
            warn(f"{name}: Transformers cannot build it, so the names are those of the weights")
            return None
        raise PlanError(
            f"{quote(name)} is no file, and no Hugging Face model that can be built here: {reason}",
            "Check the name. For a model with code of its own, use package.module:factory.",
        ) from error
    built = type(model).__name__
    if lacking := _lacking(model, saved):
        warn(f"{name}: {built} lacks {some(lacking)} of the weights; to see all, name their file")
    elif architecture is None:
        cause = f"Transformers has no {called}" if called else "the config names no class"
        warn(f"{name}: {cause}, so this is a bare {built}, with no head")
    return model


def _lacking(model: Any, saved: State) -> list[str]:
    """Transformers renames and fuses as it loads, so names count only if weights are missing."""
    state = model.state_dict(keep_vars=True)
    if size_of(saved) <= size_of({id(tensor): tensor for tensor in state.values()}):
        return []
    known = {segment for name in state for segment in name.split(".")}
    return sorted({name.partition(".")[0] for name in saved} - known - {model.base_model_prefix})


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
