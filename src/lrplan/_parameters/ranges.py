"""Noticing that `layer_decay.layers` counts blocks which the model lacks."""

import re
from collections.abc import Sequence

from lrplan._errors import PlanError, quote
from lrplan._parameters.param import Model
from lrplan._parameters.patterns import Matcher
from lrplan._parameters.structure import SEQUENTIAL

_ENDS_IN_A_RANGE = re.compile(r"\.\.\s*(\d+)\s*\}$")
_NUMBERED = re.compile(r"(.*?)(\d+)")


def check_ranges(model: Model, patterns: Sequence[str]) -> None:
    """Depth counts from the last block, so a model that ends early would get other rates."""
    for pattern in patterns:
        if not (counted := _ENDS_IN_A_RANGE.search(pattern)):
            continue
        stacks: dict[str, set[int]] = {}
        for prefix in set(map(Matcher([pattern]).prefix, model.by_name)):
            if numbered := _NUMBERED.fullmatch(prefix or ""):
                stacks.setdefault(numbered[1], set()).add(int(numbered[2]))
        if not stacks:
            continue
        stem = max(sorted(stacks), key=lambda stem: max(stacks[stem]))
        first, last, named = min(stacks[stem]), max(stacks[stem]), int(counted[1])
        # Where numbers are skipped, some layers have no parameters, and so may the last.
        has_gaps = len(stacks[stem]) <= last - first
        if last < named and not has_gaps and not _goes_on(model, stem, last):
            raise PlanError(
                f"{quote(pattern)} counts to {named}, but the model ends at "
                f"{quote(stem + str(last))}",
                "If this is one stage of a pipeline, bind the whole model (in torch, pass whole=). "
                f"Otherwise end the range at {last}.",
                ("layer_decay", "layers"),
            )


def _goes_on(model: Model, stem: str, last: int) -> bool:
    later = (re.match(r"\d+", n.removeprefix(stem)) for n in model.by_name if n.startswith(stem))
    if any(number and int(number[0]) > last for number in later):
        return True
    *path, following = f"{stem}{last + 1}".split(".")
    row = len(model.structure) - 1
    for segment in path:
        row = dict(model.structure[row][1]).get(segment, -1) if row >= 0 else -1
    if row < 0:
        return False
    kind, children, _ = model.structure[row]
    return kind == SEQUENTIAL and following in dict(children)
