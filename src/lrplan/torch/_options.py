"""How a plan's optimizers and options are spelled in torch."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lrplan._errors import PlanError

ParamGroup = dict[str, Any]


class Lamb(Optimizer):
    """Holds LAMB's state. The update is the stepper's, as only a run knows who is exempt."""

    def __init__(self, params: Any, lr: float) -> None:
        super().__init__(params, {"lr": lr, "betas": (0.9, 0.999), "eps": 1e-6, "weight_decay": 0})

    def step(self, closure: Callable[[], float] | None = None) -> Any:
        raise PlanError("this optimizer has no plan", "Build it with lrplan.torch.optimizer.")


_MOMENTS = {"step", "exp_avg", "exp_avg_sq"}
# What each parameter's state must hold.
STATE_KEYS = {
    "sgd": {"momentum_buffer"},
    "sgd with rate_in_momentum": {"momentum_buffer"},
    "adam": _MOMENTS,
    "adamw": _MOMENTS,
    "lamb": _MOMENTS,
    "amsgrad": _MOMENTS | {"max_exp_avg_sq"},
    "rmsprop": {"step", "square_avg"},
}
SHAPED_LIKE_THE_WEIGHT = {
    "exp_avg",
    "exp_avg_sq",
    "max_exp_avg_sq",
    "momentum_buffer",
    "square_avg",
    "grad_avg",
    "exp_inf",
    "acc_delta",
    "sum",
}


OPTION_KEYS = {"momentum", "dampening", "nesterov", "alpha", "eps", "betas"}  # that a plan may set
# Keys of groups that differ between versions of torch, or say nothing of the algorithm.
INCIDENTAL = {"foreach", "fused", "capturable", "differentiable", "decoupled_weight_decay"}
# What schedulers leave behind in groups, and would mislead once a plan sets the rates.
LEFT_BEHIND = {"initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "lr_scale"}
_HOOKING = Optimizer.profile_hook_step(print).__code__


def is_third_party(stock: type) -> bool:
    """Neither torch's class nor ours, so that nothing is known of its ways."""
    return stock.__module__.split(".")[0] not in ("torch", "lrplan")


def without_hooks(step: Any) -> Any:
    """A class's `step`, out of the wrapper in which torch runs the user's hooks."""
    return step.__wrapped__ if getattr(step, "__code__", None) is _HOOKING else step


def build(name: str, tensors: list[Tensor]) -> Optimizer:
    """The stock optimizer of that name. The binding sets its groups and options."""
    if name == "lamb":
        return Lamb(tensors, lr=0.0)
    if name == "rmsprop":
        return torch.optim.RMSprop(tensors)
    fused = all(map(_can_fuse, tensors)) or None
    if name in ("sgd", "lars"):
        return torch.optim.SGD(tensors, fused=fused)
    stock = torch.optim.AdamW if name == "adamw" else torch.optim.Adam
    return stock(tensors, amsgrad=name == "amsgrad", fused=fused)


def _can_fuse(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.device.type in ("cpu", "cuda")


def plan_name(stock: type, group: Mapping[str, Any]) -> str | None:
    """What a plan calls this class with these options, if anything."""
    if issubclass(stock, torch.optim.Adam):
        decoupled = group.get("decoupled_weight_decay", issubclass(stock, torch.optim.AdamW))
        if group.get("amsgrad"):
            return None if decoupled else "amsgrad"
        return "adamw" if decoupled else "adam"
    names = {torch.optim.SGD: "sgd", torch.optim.RMSprop: "rmsprop", Lamb: "lamb"}
    return next((name for base, name in names.items() if issubclass(stock, base)), None)


def key_of(option: str) -> str:
    """The key of a group that holds a plan's option."""
    return "betas" if option in ("beta1", "beta2") else option


def read_options(group: Mapping[str, Any]) -> dict[str, Any]:
    pair = group["betas"] if isinstance(group.get("betas"), list | tuple) else ()
    betas = dict(zip(("beta1", "beta2"), pair, strict=False))
    return {key: group[key] for key in OPTION_KEYS - {"betas"} if key in group} | betas


def write_options(group: ParamGroup, options: Mapping[str, Any]) -> None:
    for key, value in options.items():
        if key in ("beta1", "beta2"):
            betas = list(group["betas"])
            betas[key == "beta2"] = value
            group["betas"] = tuple(betas)
        else:
            group[key] = value


def kept_moving(options: dict[str, float]) -> dict[str, float]:
    """At a momentum of exactly 0 torch stops updating a buffer that a schedule may need."""
    if options.get("momentum") == 0:
        return {**options, "momentum": sys.float_info.min}
    return options
