"""What the binding knows of a DeepSpeed engine."""

from collections.abc import Mapping
from typing import Any

from lrplan._errors import PlanError
from lrplan._run import Era
from lrplan.torch._checks import is_called_by


class Engine:
    """A DeepSpeed engine that has taken the optimizer. This one steps it as any loop would."""

    holds_weights = False  # in buffers of its own, which it updates with a twin of the optimizer

    def __init__(self, lacks_stages: bool) -> None:
        """`lacks_stages` if it runs a pipeline, and the plan sees only this rank's stage."""
        self._lacks_stages = lacks_stages

    def check(self, era: Era) -> None:
        """Raise if the engine rules this era out."""
        found = era.resolutions.values() if self._lacks_stages else ()
        if any(each.depth is not None or each.role is not None for each in found):
            raise PlanError(
                "the plan needs each layer's depth or role in the whole model, but this is one "
                "stage of a DeepSpeed pipeline",
                "Pass whole=, an nn.Sequential of all the layers on the meta device.",
            )

    def write(self) -> None:
        """The optimizer's groups have been written."""


def check_deepspeed_config(config: Mapping[str, Any]) -> None:
    if sections := [f'"{key}"' for key in ("optimizer", "scheduler") if key in config]:
        raise PlanError(
            f"DeepSpeed's config has its own {' and '.join(sections)}, which the plan decides",
            "Remove that from the config, and write its settings in the plan.",
        )


def check_not_under_deepspeed() -> None:
    """Without ZeRO it leaves no mark on the model or the optimizer, so only the caller tells."""
    if is_called_by("deepspeed"):
        raise PlanError(
            "DeepSpeed steps this optimizer, but its engine was not set up with the plan",
            "Bind the plan first, and pass the optimizer itself to deepspeed.initialize.",
        )
