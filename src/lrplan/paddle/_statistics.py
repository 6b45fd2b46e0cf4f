"""`freeze_stats`: batch norm runs in evaluation mode while its parameters are frozen."""

import weakref
from collections.abc import Mapping
from typing import Any

from lrplan._errors import PlanError
from lrplan._run import Controller, Era
from lrplan.paddle._names import layers_in

# Only the latest plan over a layer is asked, and none over a copy of the layer.
_HELD: "weakref.WeakKeyDictionary[Any, tuple[Any, list[str]]]" = weakref.WeakKeyDictionary()
_RESTORE = "_lrplan_training"


def check_statistics(model: Any, era: Era) -> None:
    if not era.request.plan.freeze_stats:
        return
    layers = list(layers_in(model))
    if not layers or any(
        hasattr(layer.forward, "concrete_program_specify_input_spec") for layer in layers
    ):
        with era.request.plan._located():
            raise PlanError(
                "needs the model's layers, and cannot reach them under to_static",
                "Pass the model, in dynamic mode. Or give those layers use_global_stats=True.",
                ("freeze_stats",),
            )


def hold_statistics(model: Any, tensors: Mapping[str, Any], controller: Controller) -> None:
    name_of = {id(tensor): name for name, tensor in tensors.items()}
    for layer in layers_in(model):
        own = [id(tensor) for tensor in layer.parameters(include_sublayers=False)]
        if "_variance" in layer._parameters:
            _HELD[layer] = weakref.ref(controller), [name_of[i] for i in own if i in name_of]
            hooks = layer._forward_pre_hooks.values()  # noqa: SLF001
            if controller.era.request.plan.freeze_stats and _before not in hooks:
                layer.register_forward_pre_hook(_before)
                layer.register_forward_post_hook(_after)


def _before(layer: Any, inputs: Any) -> None:
    in_charge, names = _HELD.get(layer, (lambda: None, []))
    controller = in_charge()
    if layer.training and controller and controller.era.holds_statistics(names, controller.step):
        layer.training, vars(layer)[_RESTORE] = False, True


def _after(layer: Any, inputs: Any, outputs: Any) -> None:
    if vars(layer).pop(_RESTORE, False):
        layer.training = True
