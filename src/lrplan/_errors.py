"""The one exception, the one warning, and the wording that their messages share."""

import difflib
import importlib
import itertools
import reprlib
import sys
import warnings
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager

KeyPath = tuple[str | int, ...]


class PlanError(ValueError):
    """A mistake in a plan, or a request that cannot be honoured. The message gives the fix.

    It is a `ValueError`. For a plan that came from a file, the message begins with the file and the
    line.

    Args:
        reason: What is wrong.
        fix: How to put it right.
        path: The keys and list indices that lead to the mistake, from the top of the plan.

    Examples:
        >>> try:
        ...     Plan(lr=1e-3, total="10%")
        ... except PlanError as error:
        ...     print(error)
        total: "10%" would be a share of itself
          Write a number of updates, or "3 epochs", "1e6 samples" or "2e9 tokens".
    """

    def __init__(self, reason: str, fix: str = "", path: KeyPath = ()) -> None:
        super().__init__(reason)
        self._reason = reason
        self._fix = fix
        self._path = path
        self._place = ""
        self._in_any_run = False  # whether it is a mistake whatever the total and the units

    def __str__(self) -> str:
        head = ": ".join(filter(None, [self._place, _spell_path(self._path), self._reason]))
        text = f"{head}\n  {self._fix}" if self._fix else head
        return "\n".join(map(printable, text.split("\n")))


class PlanChanged(UserWarning):
    """The warning that a run goes on under another plan, or with other parameters, than it had.

    It says what differs, with the rates before and after. To stop a job instead, call
    `warnings.simplefilter("error", lrplan.PlanChanged)`.
    """


def in_any_run(reason: str, fix: str, path: KeyPath = ()) -> PlanError:
    """A mistake that no total and no units could mend."""
    mistake = PlanError(reason, fix, path)
    mistake._in_any_run = True
    return mistake


@contextmanager
def within(*keys: str | int) -> Iterator[None]:
    """Say under which keys of the plan a mistake raised inside lies."""
    try:
        yield
    except PlanError as error:
        error._path = keys + error._path
        raise


def _spell_path(path: KeyPath) -> str:
    text = ""
    for before, key in zip((None, *path), path, strict=False):
        if isinstance(key, str):
            text += (", " if isinstance(before, int) else ".") + key if text else key
        elif before == "rules":
            text = f"{text.removesuffix('s')} {key + 1}"
        else:
            text += f" item {key + 1}"
    return text.strip()


_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 120
_SHORT.maxlevel = 3


def printable(text: str) -> str:
    """Text from a file, with what a terminal would obey spelled out instead."""
    return text if text.isprintable() else ascii(text)[1:-1]


def quote(value: object) -> str:
    """A value as a message shows it: short, however large it is."""
    if isinstance(value, str) and value.isprintable() and len(value) <= _SHORT.maxstring:
        return f'"{value}"'
    if isinstance(value, int) and abs(value) > 10**100:  # Python refuses to spell the largest
        return "a number of over 100 digits"
    return _SHORT.repr(value)


def some(names: Collection[str], most: int = 3) -> str:
    """The first few names, and how many more there are."""
    shown = ", ".join(map(quote, itertools.islice(names, most)))
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def nearest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the choices most like `word`, or nothing."""
    by_lower = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(word[:200].lower(), by_lower, n=3, cutoff=0.6)
    return f"Did you mean {' or '.join(quote(by_lower[c]) for c in close)}? " if close else ""


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn from the first frame outside lrplan, so that the user sees their own line."""
    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").split(".")[0] == "lrplan":
        level, frame = level + 1, frame.f_back
    warnings.warn("\n".join(map(printable, message.split("\n"))), category, stacklevel=level)


def require(module: str, extra: str) -> None:
    """Import an optional dependency, or give the command that installs it."""
    try:
        importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name not in (module, module.split(".")[0]):
            raise
        message = f'This needs {error.name}. Install it with: pip install "lrplan[{extra}]"'
        raise ModuleNotFoundError(message, name=error.name) from None
