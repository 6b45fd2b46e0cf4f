"""The names of a model that was loaded from a file.

Keras's automatic names are told from the user's by its count of the layers that it has named.
Loading counts none, so a loaded `dense_1` would pass as the user's, unlike the one that was saved.
"""

from collections import defaultdict
from typing import Any

from keras.src.backend.common import global_state

from lrplan._errors import PlanError, quote, warn
from lrplan._parameters.param import Model
from lrplan._run import Controller, Request
from lrplan.keras._names import NAME_COUNTS, automatic_name, describe


def describe_as_saved(model: Any, known: dict[int, str]) -> tuple[Model, dict[str, Any]]:
    """As `describe`, in a process that had made the loaded layers itself."""
    layers = list(getattr(model, "_flatten_layers", tuple)())
    if not any(map(_came_from_a_config, layers)):
        return describe(model, known)
    own = global_state.get_global_attribute(NAME_COUNTS)
    counts = defaultdict(int, own or {})
    for stem, number in map(automatic_name, layers):
        if number is not None:
            counts[stem] = max(counts[stem], number + 1)
    global_state.set_global_attribute(NAME_COUNTS, counts)
    try:
        return describe(model, known)
    finally:
        global_state.set_global_attribute(NAME_COUNTS, own)


def _came_from_a_config(layer: Any) -> bool:
    """A config spells out both of these arguments."""
    arguments = getattr(getattr(layer, "_auto_config", None), "config", {})
    return "trainable" in arguments and arguments.get("dtype") is not None


def namings(
    model: Any, known: dict[int, str], request: Request
) -> list[tuple[Controller, list[str]]]:
    """A run and the trainable variables' names, for each naming that the plan fits.

    First come the names that the model had as it was saved. Plans and checkpoints may also go by
    those that it shows now.
    """
    found, refusals, seen = [], [], []
    for described, variables in (describe_as_saved(model, known), describe(model, known)):
        name_of = {id(variable): name for name, variable in variables.items()}
        names = [name_of[id(variable)] for variable in model.trainable_variables]
        if name_of not in seen:
            seen.append(name_of)
            try:
                found.append((Controller.start(request, described), names))
            except PlanError as refusal:
                refusals.append(refusal)
    if not found:
        raise refusals[0]
    if len(found) > 1:
        _warn_if_they_differ(*found[0], *found[1])
    return found


def _warn_if_they_differ(
    ours: Controller, names: list[str], theirs: Controller, others: list[str]
) -> None:
    for name, other in zip(names, others, strict=True):
        groups = ours.era.group_of(name), theirs.era.group_of(other)
        if (
            len({(group.peak, group.has_decay, group.ever_trains, group.turns) for group in groups})
            > 1
        ):
            warn(
                f"the plan takes the loaded {quote(other)} for {quote(name)}, as it was called "
                "before it was saved, and that decides its rate. Check print(optimizer.run)."
            )
            return
