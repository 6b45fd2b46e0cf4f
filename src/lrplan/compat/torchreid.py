"""torchreid's `init_optimizer`, built on a plan."""

from collections.abc import Sequence
from typing import Any

import lrplan.torch
from lrplan._errors import PlanError, nearest, quote
from lrplan._plan.plan import Plan
from lrplan._run import controller_of
from lrplan.torch._optimizer import PlannedOptimizer
from lrplan.torch._params.names import unwrapped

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
) -> PlannedOptimizer:
    """With `staged_lr`, `new_layers` get `lr`, and all else `lr * base_lr_mult`.

    For a schedule, call `optimizer.run.change(optimizer.run.plan.replace(schedule=...))`.

    Args:
        model: The module to train.
        optim: "adam", "amsgrad", "sgd" or "rmsprop".
        lr: The learning rate.
        weight_decay: It is added to the gradient.
        momentum: For sgd and rmsprop.
        sgd_dampening: The dampening of sgd's momentum.
        sgd_nesterov: Whether sgd uses Nesterov's momentum.
        rmsprop_alpha: The smoothing constant of rmsprop.
        adam_beta1: The decay of Adam's first moment.
        adam_beta2: The decay of its second moment.
        staged_lr: Whether new layers and base layers get different rates.
        new_layers: The name of a child of the model, or a list of them.
        base_lr_mult: The base layers' share of `lr`.

    Raises:
        PlanError: If `optim` is unknown, or `staged_lr` has no valid `new_layers`.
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
        tops = dict.fromkeys(
            name.split(".")[0] for name in controller_of(optimizer.run).era.model.by_name
        )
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
