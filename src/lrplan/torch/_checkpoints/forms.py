"""The forms of the saved states and groups, by which damage shows whatever the optimizer."""

import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from lrplan._checkpoints.state import damaged
from lrplan._errors import quote
from lrplan.torch._checkpoints.placeholders import COUNT_KEY, is_real
from lrplan.torch._options import key_of

FORMS_KEY = "lrplan_forms"


def forms_in(saved: Mapping[str, Any], running: Iterable[str]) -> list[str]:
    """Each set of keys that occurs, with what they hold. Shapes and precisions may be edited."""
    keys = set(map(key_of, running))
    states = (s for key, s in saved["state"].items() if isinstance(key, int) and is_real(s))
    groups = ({key: g[key] for key in keys if key in g} for g in saved["param_groups"])
    return sorted({_form(each) for each in (*states, *groups)})


def _form(values: Mapping[Any, Any]) -> str:
    return ", ".join(sorted(f"{k}: {_sort(v)}" for k, v in values.items() if k != COUNT_KEY))


def _sort(value: Any) -> str:
    if isinstance(value, numbers.Number) or (isinstance(value, Tensor) and not value.ndim):
        return "number"
    if isinstance(value, list | tuple):
        return f"list of {len(value)}"
    return "tensor" if isinstance(value, Tensor) else "None" if value is None else "other"


def check_forms(saved: Mapping[str, Any], running: Iterable[str]) -> None:
    if FORMS_KEY in saved:
        if not isinstance(known := saved[FORMS_KEY], list | tuple):
            raise damaged("its list of forms is no list")
        for form in forms_in(saved, running):
            if form not in known:
                raise damaged(f"a parameter or a group holds {quote(form)}, as none did when saved")


def check_count(holder: Mapping[str, Any], name: str) -> None:
    count = holder.get("step", 0)
    if isinstance(count, Tensor) and count.numel() == 1:
        count = 0 if count.is_meta else count.item()
    if not isinstance(count, numbers.Real) or not 0 <= float(count) < math.inf:
        raise damaged(f"the count of updates of {name} is {quote(count)}")
