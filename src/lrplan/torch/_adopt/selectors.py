"""Few selectors for a set of parameters: kinds and patterns, rather than lists of names."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence, Set
from typing import Any

from lrplan._parameters.param import KINDS, Param

_PLAIN = re.compile(r"[^*{},^\s]([^*{},]*[^*{},\s])?")  # a segment that a pattern can spell
_LEAVES = ("weight", "bias")
_Run = tuple[str, ...]
_Option = tuple[str, tuple[str, ...]]  # a pattern, which may be empty, and kinds


def _runs(name: str) -> Iterator[tuple[_Run, bool]]:
    """Patterns that match the name, each with whether it does so at the beginning."""
    exact = tuple(name.split("."))
    for segments in {exact, tuple("*" if part.isdecimal() else part for part in exact)}:
        for begin in range(len(exact)):
            for end in range(begin + 1, (min(begin + 4, len(exact)) if begin else len(exact)) + 1):
                run = segments[begin:end]
                if all(map(_PLAIN.fullmatch, exact[begin:end])) and "*" not in (run[0], run[-1]):
                    yield run, not begin


class Selectors:
    def __init__(self, params: Sequence[Param]) -> None:
        self._of_kind = {kind: {p.name for p in params if p.kind == kind} for kind in KINDS}
        first: dict[_Run, set[str]] = defaultdict(set)
        inside: dict[_Run, set[str]] = defaultdict(set)
        runs = {p.name: {run for name in p._names for run in _runs(name)} for p in params}
        for name, own in runs.items():
            for run, begins in own:
                (first if begins else inside)[run].add(name)
        self._matches: dict[str, set[str]] = {"": set(runs)}
        spellings: dict[_Run, list[str]] = {}
        for run in first.keys() | inside.keys():
            text, begun, within = ".".join(run), first.get(run, set()), inside.get(run, set())
            found = {text: begun | within}
            if begun and (within or len(run) > 4):  # a pattern may not do both unasked
                found = {f"^{text}": begun} | ({f"**.{text}": begun | within} if within else {})
            self._matches |= found
            spellings[run] = list(found)
        self._patterns = {
            n: {p for run, _ in own for p in spellings[run]} for n, own in runs.items()
        }

    def _options(self, wanted: Set[str], allowed: Set[str]) -> dict[_Option, Set[str]]:
        """Each that takes only what is allowed, with those of the wanted that it takes."""
        options: dict[_Option, Set[str]] = {}
        for pattern in sorted({"", *(each for name in wanted for each in self._patterns[name])}):
            matched = self._matches[pattern]
            if pattern and matched <= allowed:
                options[pattern, ()] = matched & wanted
                continue
            parts = {kind: matched & names for kind, names in self._of_kind.items()}
            kinds = tuple(k for k, part in parts.items() if part <= allowed and part & wanted)
            options[pattern, kinds] = {name for k in kinds for name in parts[k] & wanted}
        return options

    def _merit(self, option: _Option, taken: Set[str]) -> tuple[Any, ...]:
        """What takes most, and then what a person would write."""
        (pattern, kinds), bare = option, option[0].lstrip("^*.")
        # Kinds say best what small tensors share, and a layer's name what matrices do.
        is_natural = bool(pattern) == (set(kinds) <= {"matrix"} and bare not in _LEAVES)
        return (
            len(taken),
            not (pattern and kinds),
            is_natural and not bare[:1].isdecimal(),
            not pattern,
            -len(self._matches[pattern]),
            -pattern.count("."),
            -min(name.find(bare) for name in taken),
        )

    def cover(self, wanted: Set[str], allowed: Set[str]) -> list[dict[str, Any]]:
        """Selectors that together take all that are `wanted`, and none that is not `allowed`."""
        options, left, chosen = self._options(wanted, allowed), set(wanted), defaultdict(list)
        while options := {key: taken for key, own in options.items() if (taken := own & left)}:
            pattern, kinds = best = max(options, key=lambda key: self._merit(key, options[key]))
            chosen[bool(pattern), kinds].append(pattern)
            left -= options[best]
        selectors: list[dict[str, Any]] = [
            ({"match": _merged(patterns)} if matches else {})
            | ({"kind": list(kinds)} if kinds else {})
            for (matches, kinds), patterns in chosen.items()
        ]
        if left:  # their names hold what a pattern takes for syntax
            selectors.append({"regex": f"^({'|'.join(map(re.escape, sorted(left)))})$"})
        return selectors


def _merged(patterns: list[str]) -> list[str]:
    """Patterns that differ in one segment as one, with braces."""
    rows = [re.findall(r"\^|[^.^][^.]*", pattern) for pattern in patterns]
    for place in reversed(range(max(map(len, rows)))):
        alike = defaultdict(list)
        for row in rows:
            joins = len(row) > max(place, 1) and row[place] not in ("^", "*", "**")
            key = (*row[:place], None, *row[place + 1 :]) if joins else tuple(row)
            alike[key].append(row[place] if joins else "")
        rows = [[part or _braces(parts) for part in key] for key, parts in alike.items()]
    return [".".join(row).replace("^.", "^") for row in rows]


def _braces(segments: list[str]) -> str:
    if len(segments) == 1:
        return segments[0]
    if all(segment.isdecimal() and segment == str(int(segment)) for segment in segments):
        numbers = sorted(map(int, segments))
        if numbers[-1] - numbers[0] == len(numbers) - 1 > 1:
            return f"{{{numbers[0]}..{numbers[-1]}}}"
        segments = list(map(str, numbers))
    return f"{{{','.join(segments)}}}"
