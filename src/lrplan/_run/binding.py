"""What a run asks of the framework that carries it out."""

from __future__ import annotations

from lrplan._run.era import Era
from lrplan._run.timeline import Timeline


class Binding:
    """The base class stands for no framework."""

    def approve(self, era: Era) -> None:
        """Raise if the framework cannot go on in this era."""

    def pull(self, line: Timeline) -> None:
        """Bring the count up to date, where the framework keeps it."""

    def push(self) -> None:
        """Make the framework obey the run as it now is."""

    def agree(self, metric: float) -> float:
        """The one value that all processes act on."""
        return metric

    def trust_ratios(self) -> dict[str, float]:
        return {}
