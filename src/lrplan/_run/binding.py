"""What a run asks of the framework that carries it out."""

from collections.abc import Mapping

from lrplan._rates.era import Era


class Binding:
    """The base class stands for no framework."""

    def check(self, era: Era) -> None:
        """Raise if the framework cannot obey this era."""

    def check_adjustment(self, era: Era, factors: Mapping[int, float]) -> None:
        """Raise if it cannot obey the era once these groups' rates are multiplied so."""

    def read_step(self) -> int | None:
        """The count of updates, if the framework keeps it."""

    def read_measurement(self) -> None:
        """Give the controller the last measurement, if the framework keeps it."""

    def apply(self) -> None:
        """Write the run, as it now is, into the framework."""

    def mean_over_ranks(self, value: float) -> float:
        """The one value that all processes act on."""
        return value

    def mean_of_other_ranks(self) -> float | None:
        """The same, for a process that has no value of its own. None if no other has one."""

    def trust_ratios(self) -> dict[str, float]:
        """The last ratio of each parameter that has had one."""
        return {}
