"""torchreid's `init_optimizer`, built on a plan."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import lrplan.torch
from lrplan._errors import PlanError, nearest, quote
from lrplan._plan.plan import Plan
from lrplan.torch._governed import Governed
from lrplan.torch._names import unwrapped

__all__ = ["init_optimizer"]


def init_optimizer(
    model: Any,
    optim: str = "adam",
    lr: float = 0.003,
    weight_decay: float = 5e-4,
    momentum: float = 0.9,
    sgd_dampening: float = 0,
    sgd_nesterov: bool = False,
    rmsprop_alpha: float = 0.99,
    adam_beta1: float = 0.9,
    adam_beta2: float = 0.999,
    staged_lr: bool = False,
    new_layers: str | Sequence[str] | None = None,
    base_lr_mult: float = 0.1,
) -> Governed:
    """With `staged_lr`, `new_layers` get `lr`, and all else `lr * base_lr_mult`.

    For a schedule, call `optimizer.run.change(optimizer.run.plan.replace(schedule=...))`.
    """
    betas = {"beta1": adam_beta1, "beta2": adam_beta2}
    options = {
        "adam": betas,
        "amsgrad": betas,
        "sgd": {"momentum": momentum, "dampening": sgd_dampening, "nesterov": sgd_nesterov},
        "rmsprop": {"momentum": momentum, "alpha": rmsprop_alpha},
    }
    if optim not in options:
        fix = f"{nearest(str(optim), options)}It is one of: {', '.join(options)}."
        raise PlanError(f"{quote(optim)} is not allowed", fix, ("optim",))
    new = _new_layers(model, new_layers) if staged_lr else []
    patterns = [f"^{name}" for name in new]
    rules = [
        {"name": "new_layers", "match": patterns, "optional": True},
        {"name": "base_layers", "exclude": patterns, "lr_mult": base_lr_mult, "optional": True},
    ]
    plan = Plan(
        optimizer={optim: options[optim]},
        lr=lr,
        weight_decay=weight_decay,
        rules=rules if new else (),
    )
    optimizer = lrplan.torch.optimizer(model, plan)
    if new:
        tops = dict.fromkeys(name.split(".")[0] for name in optimizer.run._model.by_name)
        print(
            f"Base layers (lr = {lr * base_lr_mult:g}): {[top for top in tops if top not in new]}"
        )
        print(f"New layers (lr = {lr:g}): {new}")
    return optimizer


def _new_layers(model: Any, given: str | Sequence[str] | None) -> list[str]:
    children = [name for name, _ in unwrapped(model).named_children()]
    names = [given] if isinstance(given, str) else list(given or ())
    listed = f"The model's children are: {', '.join(children)}."
    if not names:
        raise PlanError("is empty, though staged_lr is set", listed, ("new_layers",))
    for name in names:
        if name not in children:
            fix = nearest(str(name), children) + listed
            raise PlanError(f"{quote(name)} is no child of the model", fix, ("new_layers",))
    return names
