"""Patterns over dotted names.

All the patterns of a plan run as one automaton over segments, built as names need it. So a name
costs one look-up a segment however many rules there are, and nothing backtracks.
"""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections.abc import Collection, Iterable, Sequence, Set
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator

from lrplan._errors import PlanError, nearest, quote
from lrplan._record import ONE_OR_MORE, ParsedBy

MAX_PATTERN_LENGTH = 1_000
_MAX_DOTTED_CHOICES = 256
_ANY_SEGMENTS = "**"
_BRACES = re.compile(r"(\{[^{}]*\})")
_RANGE = re.compile(r"\{\s*(\d{1,18})\s*\.\.\s*(\d{1,18})\s*\}", re.ASCII)


def parse_pattern(value: Any) -> str:
    if type(value) is int and value >= 0:
        return str(value)
    if not isinstance(value, str):
        raise PlanError(
            f"{quote(value)} is not text",
            'Quote the pattern, as in "1.10" or "{q,k}_proj": unquoted, YAML reads it otherwise.',
        )
    _alternatives(value.strip())
    return value.strip()


def _some_patterns(patterns: tuple[str, ...]) -> tuple[str, ...]:
    if not patterns:
        raise PlanError("the list of patterns is empty", "Add a pattern, or leave the key out.")
    return patterns


def _in_order(value: Any) -> Any:
    """A set of names, as timm's `no_weight_decay()` gives, makes the same plan every time."""
    return sorted(value, key=str) if isinstance(value, Set) else value


Pattern = Annotated[str, ParsedBy(parse_pattern, {"type": ["string", "integer"]})]
Patterns = Annotated[
    tuple[Pattern, ...], AfterValidator(_some_patterns), ONE_OR_MORE, BeforeValidator(_in_order)
]


@functools.lru_cache(maxsize=4096)
def _alternatives(pattern: str) -> tuple[tuple[str, ...], ...]:
    """The pattern as runs of segments: one run, unless a choice in braces holds a dot."""

    def mistake(reason: str, fix: str) -> PlanError:
        return PlanError(f"the pattern {quote(pattern)} {reason}", fix)

    if len(pattern) > MAX_PATTERN_LENGTH:
        raise mistake(f"is over the limit of {MAX_PATTERN_LENGTH:,} characters", "Use a list.")
    options = []
    for part in _BRACES.split(pattern.removeprefix("^")):
        if counted := _RANGE.fullmatch(part):
            if int(counted[1]) > int(counted[2]):
                raise mistake("counts backwards", f"Write {{{counted[2]}..{counted[1]}}}.")
            options.append([f"{{{counted[1]}\0{counted[2]}}}"])  # no dots, which part segments
        elif not _BRACES.fullmatch(part):
            if "{" in part or "}" in part:
                raise mistake("has unmatched or nested braces", "Write {q,k,v} or {0..5}.")
            options.append([part])
        elif ".." in part or "\0" in part or not part[1:-1].strip():
            raise mistake(f"has {part}, which is no list and no range", "Write {q,k,v} or {0..5}.")
        else:
            options.append([c.strip() for c in part[1:-1].split(",")] if "." in part else [part])
    if math.prod(map(len, options)) > _MAX_DOTTED_CHOICES:
        raise mistake(f"lists more than {_MAX_DOTTED_CHOICES} dotted choices", "Use a list.")
    runs = tuple(tuple("".join(parts).split(".")) for parts in itertools.product(*options))
    for segment in itertools.chain(*runs):
        if not segment:
            raise mistake(
                "has an empty segment", "Put a name between every two dots, none outside."
            )
        if _ANY_SEGMENTS in segment and segment != _ANY_SEGMENTS:
            raise mistake("has ** inside a segment", "Write * there, or ** between dots.")
    return runs


def _segment_matches(pattern: str, segment: str) -> bool:
    if "*" not in pattern and "{" not in pattern:
        return pattern == segment
    return len(segment) in _ends(pattern, segment, {0})


def _ends(pattern: str, text: str, positions: set[int]) -> set[int]:
    """Where in `text` the pattern can end, if it begins at one of `positions`."""
    for token in filter(None, re.split(r"(\*|\{[^{}]*\})", pattern)):
        if not positions:
            break
        if token == "*":
            positions = set(range(min(positions), len(text) + 1))
        elif not token.startswith("{"):
            positions = {at + len(token) for at in positions if text.startswith(token, at)}
        elif "\0" in token:
            low, high = token[1:-1].split("\0")
            positions = {
                end
                for at in positions
                for end in range(at + 1, min(at + max(len(low), len(high)), len(text)) + 1)
                if _counts(text[at:end], low, high)
            }
        else:
            choices = token[1:-1].split(",")
            positions = set().union(*(_ends(c.strip(), text, positions) for c in choices))
    return positions


def _counts(digits: str, low: str, high: str) -> bool:
    if not (digits.isascii() and digits.isdigit()):
        return False
    width = len(low) if low.startswith("0") else 1
    return digits == str(int(digits)).zfill(width) and int(low) <= int(digits) <= int(high)


# A match under way: which run, how many of its segments are behind it, and whether it began
# the name.
_Thread = tuple[int, int, bool]


@dataclass(eq=False)
class Found:
    """Which patterns a name has matched so far. Names that fare alike share one object."""

    threads: frozenset[_Thread]
    patterns: frozenset[str]
    at_start: frozenset[str]
    following: dict[str, Found] = field(default_factory=dict)


class Matcher:
    def __init__(self, patterns: Iterable[str]) -> None:
        self._runs = [(p, run) for p in dict.fromkeys(patterns) for run in _alternatives(p)]
        self._floating = [i for i, (p, _) in enumerate(self._runs) if not p.startswith("^")]
        self._states: dict[object, Found] = {}
        self._opened_by: dict[str, list[_Thread]] = {}
        self._opening = self._closed((index, 0, False) for index in self._floating)
        first = self._closed((index, 0, True) for index in range(len(self._runs)))
        self._initial = Found(first, frozenset(), frozenset())

    def find(self, name: str) -> Found:
        state = self._initial
        for segment in name.split("."):
            state = state.following.get(segment) or self._advance(state, segment)
        return state

    def prefix(self, name: str) -> str | None:
        """The name up to the end of its earliest match."""
        state, segments = self._initial, name.split(".")
        for count, segment in enumerate(segments, 1):
            state = state.following.get(segment) or self._advance(state, segment)
            if state.patterns:
                return ".".join(segments[:count])
        return None

    def _advance(self, state: Found, segment: str) -> Found:
        if segment not in self._opened_by:
            self._opened_by[segment] = self._moved(self._opening, segment)
        threads = self._closed(self._moved(state.threads, segment) + self._opened_by[segment])
        done = {thread for thread in threads if thread[1] == len(self._runs[thread[0]][1])}
        key = (
            threads - done,
            state.patterns.union(self._runs[index][0] for index, _, _ in done),
            state.at_start.union(self._runs[index][0] for index, _, first in done if first),
        )
        state.following[segment] = self._states.setdefault(key, Found(*key))
        return state.following[segment]

    def _moved(self, threads: Iterable[_Thread], segment: str) -> list[_Thread]:
        moved = []
        for index, behind, first in threads:
            for wanted in self._runs[index][1][behind : behind + 1]:
                if wanted == _ANY_SEGMENTS:
                    moved.append((index, behind, first))
                elif _segment_matches(wanted, segment):
                    moved.append((index, behind + 1, first))
        return moved

    def _closed(self, threads: Iterable[_Thread]) -> frozenset[_Thread]:
        """The threads, and those that have `**` span nothing."""
        closed = set()
        for index, behind, first in threads:
            run = self._runs[index][1]
            closed.add((index, behind, first))
            while run[behind : behind + 1] == (_ANY_SEGMENTS,):
                behind += 1
                closed.add((index, behind, first))
        return frozenset(closed)


def check_pattern(
    pattern: str,
    examples: dict[Found, str],
    names: Collection[str],
    if_missing: str | None = "",
) -> None:
    """Refuse a pattern that is ambiguous or, unless `if_missing` is None, matches nothing.

    `examples` has one name for each way in which the names fared.
    """
    begun = [name for found, name in examples.items() if pattern in found.at_start]
    inside = [
        name for found, name in examples.items() if pattern in found.patterns - found.at_start
    ]
    if not begun and not inside and if_missing is not None:
        fix = _near_misses(pattern, names) + if_missing
        raise PlanError(f"{quote(pattern)} matches no parameter", fix.strip())
    if begun and inside and pattern.split(".")[0] not in ("*", _ANY_SEGMENTS):
        raise PlanError(
            f"{quote(pattern)} begins {quote(begun[0])} but lies inside {quote(inside[0])}",
            f'Write "^{pattern}" for the first sort, or "**.{pattern}" for both.',
        )


def select(patterns: Sequence[str], names: Collection[str]) -> list[str]:
    """The names that any of the patterns matches. Each pattern must match, unambiguously."""
    matcher = Matcher(patterns)
    found = {name: matcher.find(name) for name in names}
    examples = {found[name]: name for name in reversed(found)}
    for pattern in patterns:
        check_pattern(pattern, examples, names)
    return [name for name in names if found[name].patterns]


def _near_misses(pattern: str, names: Collection[str]) -> str:
    width = pattern.count(".") + 1
    runs: dict[str, None] = {}
    for name in names:
        segments = name.split(".")
        for size in range(max(width - 1, 1), width + 2):
            for begin in range(len(segments) - size + 1):
                runs[".".join(segments[begin : begin + size])] = None
        if len(runs) > 20_000:  # enough to suggest from, and still quick
            break
    advice = (
        nearest(pattern.removeprefix("^"), runs) or f"Names look like {quote(next(iter(names)))}. "
    )
    if re.search(r"[$\\|()\[\]+?]", pattern):
        advice += "For a regular expression, use `regex`. "
    elif not any(character in pattern for character in ".*{^") and any(pattern in r for r in runs):
        advice += f'A pattern matches whole segments; "*{pattern}*" matches a part of one. '
    return advice
