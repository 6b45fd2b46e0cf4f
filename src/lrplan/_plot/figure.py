"""What all pictures share."""

import io
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lrplan._errors import PlanError, printable, quote, require

FORMATS = (".png", ".svg", ".pdf")
_MOST_LABELS = 30
Destination = str | os.PathLike[str] | None


def check_destination(path: Destination) -> None:
    if path is not None and Path(path).suffix.lower() not in FORMATS:
        raise PlanError(
            f"{quote(str(path))} is no picture's name", f"End it in {', '.join(FORMATS)}."
        )


def new_figure(width: float, height: float) -> Any:
    require("matplotlib", extra="plot")
    from matplotlib.figure import Figure

    class Shown(Figure):
        """A notebook draws it even though pyplot was never loaded."""

        def _repr_png_(self) -> bytes:
            self.savefig(stream := io.BytesIO(), format="png")
            return stream.getvalue()

    return Shown((width, height), dpi=110, layout="constrained")


def save(figure: Any, path: Destination) -> Any:
    import matplotlib

    check_destination(path)
    if path is not None:
        with matplotlib.rc_context({"svg.fonttype": "none", "pdf.fonttype": 42}):
            figure.savefig(Path(path).expanduser())
    return figure


def literal(text: str, most: int = 44) -> str:
    """A name as a label: matplotlib would take what lies between dollar signs for a formula."""
    short = text if len(text) <= most else f"...{text[3 - most :]}"
    return printable(short).replace("$", r"\$")


def label_rows(axes: Any, labels: Sequence[str]) -> None:
    """Row i lies between i and i + 1, from the top. Of many, only some are named."""
    rows = spread(len(labels), _MOST_LABELS)
    axes.set_ylim(len(labels), 0)
    axes.set_yticks([row + 0.5 for row in rows], [literal(labels[r]) for r in rows], fontsize=7)


def spread(count: int, most: int) -> list[int]:
    if count <= most:
        return list(range(count))
    return [round(index * (count - 1) / (most - 1)) for index in range(most)]
