"""Keeping a flattened distributed checkpoint linear in the number of parameters.

Flattening repeats every key of a group for each of its parameters, and the record grows with them
too. So a few parameters carry the record, and the rest only its checksum. Torch tells an optimizer
nothing of flattening, so its own frames are asked. Where they do not answer, all carry the record.
"""

import traceback
import zlib
from collections.abc import Callable, Mapping
from typing import Any

from lrplan._errors import PlanError
from lrplan.torch._options import ParamGroup
from lrplan.torch._params.parts import RUN_KEY

_MARK = "#"
_CARRIERS = 4  # spread over the model, so that one is left when a part of it goes


def _local(function: str, name: str) -> Any:
    for frame, _ in traceback.walk_stack(None):
        module = frame.f_globals.get("__name__")
        if (module, frame.f_code.co_name) == ("torch.distributed.checkpoint.state_dict", function):
            return frame.f_locals.get(name)
    return None


def _checksum(record: str) -> str:
    return f"{_MARK}{zlib.crc32(record.encode()):08x}"


def thinned(groups: list[ParamGroup], record: str) -> list[ParamGroup]:
    """The saved groups. If they are about to be flattened, the carriers are set apart."""
    if not getattr(_local("_get_optim_state_dict", "info"), "flatten_optimizer_state_dict", False):
        return groups
    keys = [key for group in groups for key in group["params"]]
    carriers = {keys[at * (len(keys) - 1) // (_CARRIERS - 1)] for at in range(_CARRIERS)}
    return [
        {**group, "params": [k for k in group["params"] if (k in carriers) == carry], RUN_KEY: text}
        for carry, text in ((True, record), (False, _checksum(record)))
        for group in groups
    ]


def with_records(
    groups: list[Mapping[str, Any]], own: Callable[[], str]
) -> list[Mapping[str, Any]]:
    """The groups, with the record for each checksum. A partial load leaves some of our `own`."""
    if not any(group.get(RUN_KEY, "").startswith(_MARK) for group in groups):
        return groups
    flat = _local("_load_optim_state_dict", "state_dict") or {}
    texts = {text for key, text in flat.items() if key.endswith(f".{RUN_KEY}")}
    texts |= {own(), *(group.get(RUN_KEY, "") for group in groups)}
    records = {_checksum(text): text for text in texts if isinstance(text, str)}
    found = [records.get(group.get(RUN_KEY, ""), group.get(RUN_KEY, "")) for group in groups]
    if any(text.startswith(_MARK) for text in found):
        raise PlanError(
            "the checkpoint's plan did not arrive: it is saved with a few parameters, from the "
            "first to the last, and this optimizer has none of them",
            "Load it into an optimizer of the whole model, and let the plan do the freezing.",
        )
    return [{**group, RUN_KEY: text} for group, text in zip(groups, found, strict=True)]
