"""Selectors that pick exactly some of a model's parameters, and that a person can read."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from lrplan._parameters.param import Model
from lrplan._parameters.patterns import select

_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")
_PLAIN = re.compile(r"[\w:/@+=-]+(\.[\w:/@+=-]+)*")
_MOST_CHOICES = 100  # in one pattern, whose length has a limit


def template(name: str) -> str:
    return _NUMBER.sub("*", name)


def selector(names: Sequence[str], model: Model) -> dict[str, Any]:
    """The keys of a rule. A tied parameter goes by its first name."""
    chosen = {model.by_name[name] for name in names}
    kind = model.by_name[names[0]].kind
    if chosen == {param for param in model.params if param.kind == kind and not param.frozen}:
        return {"kind": kind}
    if not all(map(_PLAIN.fullmatch, names)):
        return {"regex": f"^({'|'.join(map(re.escape, names))})$"}
    alike, patterns = defaultdict(list), []
    for name in names:
        alike[template(name)].append(name)
    for wide, those in alike.items():
        if len(those) > 1 and all(
            model.by_name[n] in chosen for n in select([f"^{wide}"], model.by_name)
        ):
            patterns.append(f"^{wide}")
        else:
            patterns += _listed(those)
    return {"match": patterns}


def _listed(names: list[str]) -> list[str]:
    """With the first number of each name as a choice: `^layers.{0,3}.weight`."""
    numbers = defaultdict(list)
    for name in names:
        found = _NUMBER.search(name)
        around = (name[: found.start()], name[found.end() :]) if found else (name, "")
        numbers[around].append(found[0] if found else "")
    return [
        f"^{before}{some[0] if len(some) == 1 else '{' + ','.join(some) + '}'}{after}"
        for (before, after), each in numbers.items()
        for some in (each[i : i + _MOST_CHOICES] for i in range(0, len(each), _MOST_CHOICES))
    ]
