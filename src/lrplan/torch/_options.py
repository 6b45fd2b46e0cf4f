"""How a plan's optimizers and options are spelled in torch."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lrplan._errors import PlanError
from lrplan._plan import optimizers

ParamGroup = dict[str, Any]
MEMBER_KEY = "lrplan_optimizer"  # in each group of a combined optimizer, the member that moves it
SCALES = {"adamw": "match_rms_adamw", "original": "original"}  # Muon's, as `adjust_lr_fn`


class StateHolder(Optimizer):
    """The update is the stepper's, as it needs what only a run knows."""

    def step(self, closure: Callable[[], float] | None = None) -> Any:
        raise PlanError("this optimizer has no plan", "Build it with lrplan.torch.optimizer.")


class Lamb(StateHolder):
    def __init__(self, params: Any, lr: float) -> None:
        super().__init__(params, {"lr": lr, "betas": (0.9, 0.999), "eps": 1e-6, "weight_decay": 0})


class Muon(StateHolder):
    """Its options and its state are spelled as those of `torch.optim.Muon`."""

    def __init__(self, params: Any, lr: float) -> None:
        options = in_torch(optimizers.Muon().__dict__)
        super().__init__(params, {"lr": lr, "weight_decay": 0, **options})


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
    "muon": {"momentum_buffer"},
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


# Those that a plan may set.
OPTION_KEYS = {"momentum", "dampening", "nesterov", "alpha", "eps", "betas"}
OPTION_KEYS |= {"ns_steps", "adjust_lr_fn", "input_axes"}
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
    """The stock optimizer for that algorithm. The binding sets its groups and options."""
    if name in ("lamb", "muon"):
        return (Lamb if name == "lamb" else Muon)(tensors, lr=0.0)
    if name == "rmsprop":
        return torch.optim.RMSprop(tensors)
    if name.startswith("sgd"):
        return torch.optim.SGD(tensors)
    stock = torch.optim.AdamW if name == "adamw" else torch.optim.Adam
    return stock(tensors, amsgrad=name == "amsgrad")


def plan_name(stock: type, group: Mapping[str, Any]) -> str | None:
    """What a plan calls this class with these options, if anything."""
    if issubclass(stock, torch.optim.Adam):
        decoupled = group.get("decoupled_weight_decay", issubclass(stock, torch.optim.AdamW))
        if group.get("amsgrad"):
            return None if decoupled else "amsgrad"
        return "adamw" if decoupled else "adam"
    names = {torch.optim.SGD: "sgd", torch.optim.RMSprop: "rmsprop", Lamb: "lamb"}
    names |= {Muon: "muon", getattr(torch.optim, "Muon", Muon): "muon"}  # since torch 2.9
    return next((name for base, name in names.items() if issubclass(stock, base)), None)


def algorithm_of(optimizer: Optimizer) -> str:
    """What a run calls an optimizer that the user built. Checkpoints hold it."""
    stock = type(optimizer)
    name = plan_name(stock, optimizer.param_groups[0])
    is_torchs = stock.__module__.startswith("torch.")
    return name if name and name != "muon" and is_torchs else stock.__name__


def in_torch(options: Mapping[str, Any]) -> dict[str, Any]:
    """A plan's options as groups hold them, but for `betas`."""
    spelled = {k: v for k, v in options.items() if k not in ("scale", "rate_in_momentum")}
    return spelled | ({"adjust_lr_fn": SCALES[options["scale"]]} if "scale" in options else {})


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
