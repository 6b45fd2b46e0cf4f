"""A timeline in a buffer of fixed size, for checkpoints that hold only arrays of known shapes."""

from __future__ import annotations

import copy
import json
import zlib

from lrplan._errors import PlanError
from lrplan._run import stored
from lrplan._run.timeline import Timeline


def pack(line: Timeline) -> bytes:
    """The size depends on the number of parameters alone. Old history makes room if it must."""
    size = 65_536 + 64 * len(line.era.model.params)
    if len(data := _compressed(line)) > size:
        line = copy.deepcopy(line)
        while len(data := _compressed(line)) > size:
            if not line.forget_more():
                raise PlanError(
                    f"the plan does not fit {size:,} bytes, compressed", "Use fewer rules."
                )
    return data.ljust(size, b"\0")


def _compressed(line: Timeline) -> bytes:
    return zlib.compress(json.dumps(stored.dump(line), separators=(",", ":")).encode())


def unpack(data: bytes, step: int) -> Timeline:
    """The count is kept beside the buffer, which is written only when the run changes."""
    try:
        state = json.loads(zlib.decompressobj().decompress(data))
    except (zlib.error, ValueError) as error:
        raise stored.damaged(f"its record cannot be read ({error})") from None
    stored.check_version(state)
    return stored.restore({**state, "step": step})
