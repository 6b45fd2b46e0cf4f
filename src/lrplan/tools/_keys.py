"""`--key`: which of a file's plans, optimizers or models is meant."""

from collections.abc import Collection, Sequence

from lrplan._errors import PlanError, quote, some

KeyLike = str | Sequence[str] | None
MOST_LISTED = 8


class Keys:
    """The keys that were given. Each serves the files that have it, and one must have it."""

    def __init__(self, key: KeyLike = None) -> None:
        self._given = [key] if isinstance(key, str) else list(key or ())
        self._used: set[str] = set()
        self._offers: list[str] = []

    def all_among(self, candidates: Collection[str], source: object) -> list[str]:
        found = self._among(candidates, source)
        self._used.update(found)
        return found

    def one_among(self, candidates: Collection[str], source: object) -> str | None:
        """Of several that fit, the first that no file has taken yet."""
        found = min(self._among(candidates, source), key=self._used.__contains__, default=None)
        if found is not None:
            self._used.add(found)
        return found

    def _among(self, candidates: Collection[str], source: object) -> list[str]:
        if any(candidates):
            self._offers.append(f"{source} has {some(candidates, MOST_LISTED)}.")
        return [key for key in self._given if key in candidates]

    def check_all_were_used(self) -> None:
        for key in self._given:
            if key not in self._used:
                raise PlanError(
                    f"the key {quote(key)} picks nothing",
                    " ".join(self._offers) or "Leave it out: there is nothing to choose from.",
                )
