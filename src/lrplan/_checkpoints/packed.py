"""A timeline in a buffer of fixed size, for checkpoints that hold only arrays of known shapes."""

import copy
import json
import zlib

from lrplan._checkpoints.state import check_version, damaged, dump, restore
from lrplan._errors import PlanError
from lrplan._history.timeline import Timeline


def pack(timeline: Timeline, spare: int = 0) -> bytes:
    """The size depends on the number of parameters alone. Old history makes room if it must.

    At least the last `spare` bytes are zeros, which `unpack` does not read.
    """
    size = 65_536 + 64 * len(timeline.era.model.params)
    if len(data := _compressed(timeline)) > size - spare:
        timeline = copy.deepcopy(timeline)
        while len(data := _compressed(timeline)) > size - spare:
            if not timeline.forget_more():
                raise PlanError(
                    f"the plan does not fit {size:,} bytes, compressed", "Use fewer rules."
                )
    return data.ljust(size, b"\0")


def _compressed(timeline: Timeline) -> bytes:
    return zlib.compress(json.dumps(dump(timeline), separators=(",", ":")).encode())


def unpack(data: bytes, step: int) -> Timeline:
    """The count is kept beside the buffer, which is written only when the run changes."""
    try:
        state = json.loads(zlib.decompressobj().decompress(data))
    except (zlib.error, ValueError) as error:
        raise damaged(f"its record cannot be read ({error})") from None
    check_version(state)
    return restore({**state, "step": step})
