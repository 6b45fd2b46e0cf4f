"""Whether each parameter's moments still mean the same after a change."""

import re
from collections.abc import Collection

from lrplan._errors import PlanError, quote, some
from lrplan._history.handover import former_names
from lrplan._parameters.param import Model
from lrplan._rates.era import Era


def check_moments_fit(old: Era, new: Era, reset: frozenset[str] | None) -> None:
    """`reset` is None in a live change, which keeps every moment."""
    if old.algorithm == new.algorithm and "+" not in old.algorithm:
        return
    attached = old.model.algorithm or new.model.algorithm  # its groups hold state too
    if attached and "+" not in old.algorithm + new.algorithm:
        raise PlanError(
            f"the run's optimizer is {old.algorithm}, and its state does not fit {new.algorithm}",
            "Keep the optimizer. Or build the new one, load no state into it, and call "
            "`run.advance(n)` with the number of updates that are done.",
        )
    misfits = {
        name: was
        for name, was in former_names(old, new).items()
        if old.algorithm_of(was) != new.algorithm_of(name)
        and not (old.group_of(was).user_frozen or new.group_of(name).user_frozen)
        and name not in (reset or ())
    }
    for name, was in misfits.items():
        patterns = ", ".join(map(quote, _patterns_for(misfits, new.model)))
        way = "give them" if reset is not None else "save the run, and resume it with"
        raise PlanError(
            f"the run's optimizer is {old.algorithm_of(was)} for {some(misfits)}, and its state "
            f"does not fit {new.algorithm_of(name)}",
            f"Keep the optimizer. Or {way} fresh moments: `on_load: {{reset: [{patterns}]}}`.",
        )


def _patterns_for(names: Collection[str], model: Model) -> list[str]:
    """Few patterns that select just these."""
    if all(param.name in names or param.frozen for param in model.params):
        return ["*"]
    alike: dict[str, list[str]] = {}
    for param in model.params:
        alike.setdefault(re.sub(r"(?<![^.])\d+(?![^.])", "*", param.name), []).append(param.name)
    patterns = []
    for pattern, members in alike.items():
        ours = [name for name in members if name in names]
        patterns += [pattern] if ours == members and len(ours) > 1 else ours
    return [f"^{pattern}" for pattern in patterns]
