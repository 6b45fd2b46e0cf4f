"""`add_param_group`: parameters that join a run which is under way."""

from dataclasses import replace
from typing import Any

import torch

from lrplan._errors import PlanError, quote, some
from lrplan.torch._binding import TorchBinding
from lrplan.torch._combined import Combined
from lrplan.torch._muon.layouts import layouts_of
from lrplan.torch._params.names import entries_of, parts_of


def join(binding: TorchBinding, group: dict[str, Any]) -> None:
    if binding.groups.attached and isinstance(binding.groups.optimizer, Combined):
        raise PlanError(
            "add_param_group cannot know which of the attached optimizers is to train them",
            "Build the optimizers anew with these parameters, attach them, and load this state.",
        )
    if settings := sorted(group.keys() - {"params", "param_names"}):
        raise PlanError(
            f"add_param_group was given {some(settings)}, but the plan decides the settings",
            "Pass only the named parameters, and write a rule for them with `optional: true`.",
        )
    given = group.get("params", ())
    if "param_names" in group:
        given = list(
            zip(group["param_names"], [given] if torch.is_tensor(given) else given, strict=True)
        )
    try:
        entries = entries_of(parts_of(given))
    except PlanError as mistake:
        mistake._fix = 'Pass {"params": layer.named_parameters(prefix="its.name")}.'
        raise
    held = binding.freezer.modules.entries()
    model = binding.controller.era.model
    params = {param.name: param for param in model.params}
    taken = {id(tensor) for _, tensor in binding.groups.named_tensors()}
    for name, entry in entries.items():
        if id(entry.tensor) in taken or (name in model.by_name and not model.by_name[name].frozen):
            raise PlanError(f"{quote(name)} is in the run already", "Add only new parameters.")
        if name in held and held[name].tensor is entry.tensor:
            entries[name] = held[name]
        params[name] = entries[name].param()
    binding.groups.layouts.update(layouts_of(entries))
    # In the model's order, so that layer decay places them as it will on resume.
    ordered = (
        [*(name for name in held if name in params), *params]
        if held.keys() >= params.keys()
        else params
    )
    model = replace(model, params=tuple(params[name] for name in dict.fromkeys(ordered)))
    binding.groups.joining = {name: entry.tensor for name, entry in entries.items()}
    try:
        binding.controller.commit(binding.controller.with_model(model))
    finally:
        binding.groups.joining = {}
