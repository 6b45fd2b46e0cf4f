"""Meeting a plan's optimizer as `deepspeed.initialize` takes it.

An engine tells an optimizer nothing, so the method in which it sets one up is wrapped. Should that
not run, the binding refuses the first step that DeepSpeed takes.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import Optimizer

from lrplan._errors import PlanError, warn
from lrplan.torch._deepspeed.buffers import Buffers
from lrplan.torch._deepspeed.checkpoints import Checkpoints
from lrplan.torch._deepspeed.engine import Engine, check_deepspeed_config
from lrplan.torch._params.claims import is_claimed
from lrplan.torch._params.parts import RUN_KEY

if TYPE_CHECKING:
    from lrplan.torch._binding import TorchBinding

# These update weights, or reduce gradients, past the optimizer's `step` and the tensors' hooks.
_BYPASSES: Mapping[str, Callable[[Any], Any]] = {
    "zenflow": lambda zero: zero.get("zenflow") is not None,
    "reflow": lambda zero: zero.get("reflow") is not None,
    "super_offload": lambda zero: (zero.get("offload_optimizer") or {}).get("super_offload"),
    "an offload ratio below 1": lambda zero: (
        (zero.get("offload_optimizer") or {}).get("ratio", 1) < 1
    ),
}


def expect_engines() -> None:
    """If DeepSpeed is in use. Engines with optimizers that obey no plan are set up as ever."""
    kind = getattr(sys.modules.get("deepspeed"), "DeepSpeedEngine", None)
    if kind is not None:
        _wrap(kind)


@functools.cache
def _wrap(kind: Any) -> None:
    kind._configure_optimizer = functools.partialmethod(_configure, kind._configure_optimizer)


def _configure(engine: Any, configure: Callable[..., None], given: Any, parameters: Any) -> None:
    if callable(given) and not isinstance(given, Optimizer):
        given = given(parameters)
    binding = getattr(given, "_lrplan", None)
    if binding is None or binding.groups.optimizer is not given:
        _check_unplanned(engine, given)
        configure(engine, given, parameters)
        return
    _check_engine(engine, binding)
    engine.client_optimizer = given  # if a function built it, nothing else keeps it alive
    binding.follow_model()
    binding.freezer.stop_skipping(binding.controller.era, binding.controller.step)
    stages = engine.module.num_stages if engine.pipeline_parallelism else 1
    lacks_stages = stages > 1 and not binding.groups.is_stage
    if engine.zero_optimization() or engine.get_data_types()[0] is not torch.float32:
        buffers = Buffers(binding, lacks_stages, stages > 1 and engine.zero_optimization())
        _allow_as_stock(engine, configure, buffers, parameters)
        buffers.follow(engine.optimizer)
        binding.engine = buffers
    else:
        (plain := Engine(lacks_stages)).check(binding.controller.era)
        configure(engine, given, parameters)
        binding.engine, buffers = plain, None
    Checkpoints(engine, binding, buffers)


def _allow_as_stock(
    engine: Any, configure: Callable[..., None], buffers: Buffers, parameters: Any
) -> None:
    """DeepSpeed's list of tested classes is short, and ours were found to work on flat buffers."""
    config = engine._config
    allowed, config.zero_allow_untested_optimizer = config.zero_allow_untested_optimizer, True
    try:
        with buffers.standing_still() as stock:
            configure(engine, stock, parameters)
    finally:
        config.zero_allow_untested_optimizer = allowed


def _check_engine(engine: Any, binding: TorchBinding) -> None:
    if binding.engine and binding.engine.holds_weights:
        raise PlanError(
            "another DeepSpeed engine has taken this optimizer", "Build one for each engine."
        )
    check_deepspeed_config(engine.config)
    if (scheduler := engine.client_lr_scheduler) and not scheduler.__module__.startswith("lrplan."):
        raise PlanError(
            "DeepSpeed was given a scheduler beside a plan's optimizer",
            "Pass none, and write the schedule in the plan.",
        )
    if binding.meter.interval and engine.mp_world_size > 1:
        raise PlanError("monitor cannot measure what tensor parallelism splits", "Remove it.")
    zero = engine._config.zero_config.model_dump()
    bypasses = [name for name, is_set in _BYPASSES.items() if is_set(zero)]
    for name in bypasses + ["deepcompile"] * engine.is_deepcompile_enabled():
        raise PlanError(
            f"with {name}, DeepSpeed would train past the plan", "Remove it from its config."
        )


def _check_unplanned(engine: Any, given: Any) -> None:
    if any(group.get(RUN_KEY) == "" for group in getattr(given, "param_groups", ())):
        raise PlanError(
            f"DeepSpeed was given {type(given).__name__}, which wraps or has replaced the plan's "
            "optimizer, and would not obey the plan",
            "Pass the plan's own. To keep Accelerate and Trainer from replacing it for offloading, "
            'set "zero_force_ds_cpu_optimizer": false in DeepSpeed\'s config.',
        )
    if is_claimed(engine.module.parameters()):
        warn(
            "a plan is bound to this model, but DeepSpeed trains it with an optimizer that obeys "
            "none. Pass the plan's to deepspeed.initialize as `optimizer`, or `del` it."
        )
