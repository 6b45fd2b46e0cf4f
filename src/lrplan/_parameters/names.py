"""Many names in few lines: `layers.{0..11}.attn.{q,k,v}.weight`."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from lrplan._errors import printable

Tree = dict[str, "Tree"]
_END = ""  # marks a name that is also the prefix of others


def compact(names: Sequence[str], most: int) -> list[str]:
    """At most `most` lines. Where the whole names would take more, their ends are cut to "..."."""
    if len(names) == 1:
        return [printable(names[0])]
    tree: Tree = {}
    for name in names:
        node = tree
        for segment in (*name.split("."), _END):
            node = node.setdefault(segment, {})
    for depth in range(max(name.count(".") for name in names) + 1, 0, -1):
        lines = _lines(tree, depth)
        if len(lines) <= most:
            break
    if len(lines) > most:
        lines = [*lines[: most - 1], f"and {len(lines) - most + 1:,} more"]
    return [printable(line) for line in lines]


def summary(names: Sequence[str], width: int = 48) -> str:
    """The names on one short line."""
    prefix = shared_prefix(names)
    for text in (", ".join(compact(names, 2)), *(compact(names, 1) if prefix else ())):
        if len(names) == 1 or (len(text) <= width and " more" not in text and "}..." not in text):
            return text
    if ending := _shared_ending(names, prefix):  # there lora_A differs from lora_B
        start = prefix.split(".")
        while start and len(".".join(start)) + len(ending) + 3 > width:
            start.pop()
        return printable(f"{'.'.join(start)}...{ending}")
    return printable(f"{prefix}..." if prefix else f"{names[-1]} and {len(names) - 1:,} more")


def _shared_ending(names: Sequence[str], prefix: str) -> str:
    backwards = [".".join(reversed(name[len(prefix) :].split("."))) for name in names]
    return ".".join(reversed(shared_prefix(backwards).split("."))).lstrip(".")


def shared_prefix(names: Sequence[str]) -> str:
    columns = zip(*(name.split(".") for name in names), strict=False)
    return ".".join(first for first, *_ in itertools.takewhile(lambda c: len(set(c)) == 1, columns))


def _lines(tree: Tree, depth: int) -> list[str]:
    by_ending: dict[str, list[str]] = {}
    for segment, below in tree.items():
        if segment != _END:
            endings = [""] if _END in below else []
            if below.keys() - {_END}:
                endings += (
                    [f".{line}" for line in _lines(below, depth - 1)] if depth > 1 else ["..."]
                )
            for ending in endings:
                by_ending.setdefault(ending, []).append(segment)
    return [_braces(segments) + ending for ending, segments in by_ending.items()]


def _braces(segments: list[str]) -> str:
    if len(segments) == 1:
        return segments[0]
    stems = {segment.rstrip("0123456789") for segment in segments}
    stem = min(stems)
    digits = [segment[len(stem) :] for segment in segments]
    if len(stems) == 1 and all(text and str(int(text)) == text for text in digits):
        numbers = sorted(map(int, digits))
        runs = itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
        spans = [[number for _, number in run] for _, run in runs]
        segments = [f"{s[0]}..{s[-1]}" if len(s) > 1 else str(s[0]) for s in spans]
    else:
        stem = ""
    shown = segments if len(segments) <= 8 else [*segments[:6], f"+{len(segments) - 6} more"]
    return f"{stem}{{{','.join(shown)}}}"
