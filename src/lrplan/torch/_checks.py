"""What a torch optimizer cannot honour."""

import traceback
from collections.abc import Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from lrplan._errors import PlanError
from lrplan._run import Era
from lrplan.torch._params.groups import ParamGroups
from lrplan.torch._trial import Conduct, conduct_of

_IGNORES_RATES = {
    torch.optim.Rprop: "Rprop reads its rate only at the first update",
    torch.optim.ASGD: "ASGD applies each rate one update late, and decays it by itself",
}


def check_attachable(optimizer: Optimizer) -> Conduct:
    """Gives what a trial found of its class."""
    kind = type(optimizer).__name__
    if "_lrplan" in vars(optimizer):
        raise PlanError("this optimizer obeys a plan already", "Use optimizer.run.change(plan).")
    if "step" in vars(optimizer):
        raise PlanError(
            "a scheduler or a wrapper has taken hold of this optimizer's `step`, and "
            "would bypass the plan",
            "The plan replaces the scheduler: build none. To take over its run, load the saved "
            "state into a new optimizer and attach that.",
        )
    reason = next(
        (why for base, why in _IGNORES_RATES.items() if isinstance(optimizer, base)), None
    )
    if any(g.get("lr") is None or g.get("relative_step") for g in optimizer.param_groups):
        reason = f"this {kind} computes its own rates"
    if reason:
        fix = "Use another optimizer; for transformers' Adafactor, pass relative_step=False."
        raise PlanError(f"{reason}, so it cannot obey a plan", fix)
    conduct = conduct_of(optimizer)
    if not (conduct.has_step and conduct.keeps_rates):
        fault = "writes rates of its own into its groups" if conduct.has_step else "has no `step`"
        raise PlanError(f"{kind} {fault}, so it cannot obey a plan", "Use another optimizer.")
    return conduct


def check_plan_suits(stock: type, groups: ParamGroups, era: Era) -> None:
    plan, is_lbfgs = era.request.plan, issubclass(stock, torch.optim.LBFGS)
    live = groups.optimizer.param_groups
    pairs = [(era.groups[i], live[at]) for i, some in groups.shares(era).items() for at, _ in some]
    with plan._located():
        if any(planned.trust and (is_lbfgs or group.get("maximize")) for planned, group in pairs):
            raise PlanError("does not go with maximize, or with LBFGS", "Remove it.", ("trust",))
        if is_lbfgs and len(pairs) > 1:
            raise PlanError("LBFGS takes one group only", "Give all parameters the same settings.")


class Engine:
    """A DeepSpeed engine that has taken the optimizer. This one steps it as any loop would."""

    holds_weights = False  # in buffers of its own, which it updates with a twin of the optimizer

    def __init__(self, lacks_stages: bool) -> None:
        """`lacks_stages` if it runs a pipeline, and the plan sees only this rank's stage."""
        self._lacks_stages = lacks_stages

    def check(self, era: Era) -> None:
        """Raise if the engine rules this era out."""
        found = era.resolutions.values() if self._lacks_stages else ()
        if any(each.depth is not None or each.role is not None for each in found):
            raise PlanError(
                "the plan needs each layer's depth or role in the whole model, but this is one "
                "stage of a DeepSpeed pipeline",
                "Pass whole=, an nn.Sequential of all the layers on the meta device.",
            )

    def write(self) -> None:
        """The optimizer's groups have been written."""


def check_deepspeed_config(config: Mapping[str, Any]) -> None:
    if sections := [f'"{key}"' for key in ("optimizer", "scheduler") if key in config]:
        raise PlanError(
            f"DeepSpeed's config has its own {' and '.join(sections)}, which the plan decides",
            "Remove that from the config, and write its settings in the plan.",
        )


def is_called_by(*packages: str) -> bool:
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return any(module.partition(".")[0] in packages for module in modules)


def check_not_under_deepspeed() -> None:
    """Without ZeRO it leaves no mark on the model or the optimizer, so only the caller tells."""
    if is_called_by("deepspeed"):
        raise PlanError(
            "DeepSpeed steps this optimizer, but its engine was not set up with the plan",
            "Bind the plan first, and pass the optimizer itself to deepspeed.initialize.",
        )
