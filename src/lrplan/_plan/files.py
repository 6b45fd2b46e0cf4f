"""Plan files: text to data, data to text, and the line on which a key stands."""

from __future__ import annotations

import io
import json
import os
import re
import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lrplan._errors import KeyPath, PlanError, quote
from lrplan._plan import overrides
from lrplan._plan.foreign import USE_PLAN_OF
from lrplan._record import MAX_DEPTH, check_size, plain

MAX_BYTES = 1_000_000
FORMATS = {".yaml": "yaml", ".yml": "yaml", ".json": "json", ".toml": "toml"}
_LINE_WITH_A_VALUE = re.compile(r"^[ \t]*[^\s#/\]}]", re.MULTILINE)
_STRING_OR_COMMENT = re.compile(r'("(?:[^"\\\n]|\\.)*"?)|//[^\n]*|/\*.*?(?:\*/|\Z)', re.DOTALL)


def _format_of(path: Path) -> str:
    if path.suffix.lower() not in FORMATS:
        fix = f"A plan file's name ends in {', '.join(FORMATS)}."
        if path.suffix == ".py":
            fix += f" Is it an mmengine config, or another system's? {USE_PLAN_OF}"
        elif path.name == "training_args.bin":
            fix += f" That is a transformers Trainer config. {USE_PLAN_OF}"
        raise PlanError(f"{quote(str(path))} is not named like a plan file", fix)
    return FORMATS[path.suffix.lower()]


def read_overrides(given: overrides.Overrides) -> list[overrides.Override]:
    return overrides.parse(given, lambda text: PlanFile(Path(), text).yaml_value())


@dataclass(frozen=True)
class PlanFile:
    """A file's text as it was read, so that later messages point at the right lines."""

    path: Path
    text: str
    folder: Path = Path()  # the working directory that it was read from
    overridden: str = "[]"  # what is set over its keys, also after an edit. As JSON, for pickles

    @classmethod
    def read(cls, source: str | os.PathLike[str]) -> PlanFile:
        path = Path(os.path.expanduser(source))
        _format_of(path)
        try:
            with path.open("rb") as stream:
                data = stream.read(MAX_BYTES + 1)
            if len(data) > MAX_BYTES:
                raise PlanError(f"{path}: is over the limit of 1 MB", "Is it the right file?")
            text = data.decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
            return cls(path, text, Path() if path.is_absolute() else Path.cwd())
        except OSError as error:
            raise PlanError(
                f"{path}: cannot be read: {error.strerror}", "Check the path."
            ) from None
        except UnicodeDecodeError:
            raise PlanError(f"{path}: is not UTF-8 text", "Save it as UTF-8.") from None

    def with_overrides(self, more: list[overrides.Override]) -> PlanFile:
        return replace(self, overridden=json.dumps([*json.loads(self.overridden), *more]))

    def parse(self) -> dict[str, Any]:
        # A rough count first, which spares the slow parsers a huge list.
        check_size(0, max(self.text.count(","), len(_LINE_WITH_A_VALUE.findall(self.text))))
        readers = {"yaml": self.yaml_value, "json": self._json, "toml": self._toml}
        try:
            data = plain(readers[_format_of(self.path)]())
        except RecursionError:
            check_size(MAX_DEPTH + 1, 0)
            raise
        if not isinstance(data, dict):
            holds = "is empty" if data is None else f"holds {quote(data)}, not keys and values"
            raise PlanError(
                holds, "A plan needs at least a rate, as in `lr: 1e-3`, with the space."
            )
        return overrides.applied(data, json.loads(self.overridden))

    @contextmanager
    def locating(self) -> Iterator[None]:
        try:
            yield
        except PlanError as error:
            error._place = error._place or self._place_of(error._path)
            raise

    def _place_of(self, path: KeyPath) -> str:
        """The line, or the overrides that may have put something else there."""
        made = json.loads(self.overridden)
        if near := [each for each in made if (each[0].split(".")[0],) == path[:1]]:
            return f"{self.path} with {overrides.shown(near)}"
        return self._place(self._line_of(path))

    def _place(self, line: int | None) -> str:
        return f"{self.path}:{line}" if line else str(self.path)

    def _syntax_error(self, reason: str, fix: str, line: int | None) -> PlanError:
        lines = self.text.split("\n")
        shown = f" in {quote(lines[line - 1].strip())}" if line and line <= len(lines) else ""
        if "\xa0" in "".join(lines[max((line or 0) - 2, 0) : line]):
            fix = "There is a no-break space, as text copied from a web page has: type a plain one."
        error = PlanError(reason + shown.replace(' in ""', ""), fix)
        error._place = self._place(line)
        return error

    def yaml_value(self, text: str | None = None) -> Any:
        from ruamel.yaml.error import YAMLError

        text = self.text if text is None else text
        try:
            _check_yaml_size(text)
            return _yaml().load(text)
        except YAMLError as error:
            mark = getattr(error, "problem_mark", None)
            problem = getattr(error, "problem", None) or str(error).partition("\n")[0]
            line = mark and mark.line + 1
            near = "\n".join(text.split("\n")[max(line - 2, 0) : line]) if line else ""
            raise self._syntax_error(
                problem.split(" with value")[0], _advice(problem, near), line
            ) from None
        except PlanError:
            raise
        except (ValueError, TypeError, AssertionError) as error:
            raise PlanError(
                f"a value cannot be read: {error}", "Quote it, if it is text."
            ) from None

    def _json_as_yaml(self) -> str:
        """Without comments, and on the same lines, for YAML's parser, which knows lines."""
        bare = _STRING_OR_COMMENT.sub(lambda m: m[1] or "\n" * m[0].count("\n"), self.text)
        return bare.replace("\t", " ")

    def _json(self) -> Any:
        text, twice = self._json_as_yaml(), list[str]()

        def mapping(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
            twice.extend(key for key, count in Counter(k for k, _ in pairs).items() if count > 1)
            return dict(pairs)

        try:
            data = json.loads(text, object_pairs_hook=mapping) if text.strip() else None
        except ValueError as error:
            fix = "JSON has double quotes, and commas only between items."
            reason = getattr(error, "msg", str(error))
            raise self._syntax_error(reason, fix, getattr(error, "lineno", None)) from None
        if twice:
            try:
                self.yaml_value(text)  # for the line, which json does not give
            except PlanError as mistake:
                if "duplicate" in str(mistake):
                    raise
            raise PlanError(f"has the duplicate key {quote(twice[0])}", "Keep one of the two.")
        return data

    def _toml(self) -> Any:
        import tomlkit

        try:
            return tomlkit.parse(self.text).unwrap() or None
        except tomlkit.exceptions.TOMLKitError as error:
            fix = 'Each key stands once, and text is quoted, as in warmup = "5%".'
            raise self._syntax_error(str(error), fix, getattr(error, "line", None)) from None

    def _line_of(self, path: KeyPath) -> int | None:
        """The line of the deepest part of the path that the file has."""
        if not path:
            return None
        if _format_of(self.path) == "toml":
            return _toml_line(self.text, path)
        text = self._json_as_yaml() if _format_of(self.path) == "json" else self.text
        from ruamel.yaml.error import YAMLError

        try:
            node, line = _yaml().compose(text), None
        except YAMLError:  # some JSON is no YAML
            return None
        for key in path:
            if node.id == "sequence" and not isinstance(key, int) and len(node.value) == 1:
                node = node.value[0]
            if node.id == "sequence" and isinstance(key, int) and key < len(node.value):
                node = node.value[key]
                line = node.start_mark.line + 1
            elif node.id == "mapping":
                for name, value in node.value:
                    if str(name.value).lower() == str(key).lower():
                        node, line = value, name.start_mark.line + 1
                        break
        return line


def _yaml() -> Any:
    from ruamel.yaml import YAML

    return YAML(typ="safe", pure=True)


def _check_yaml_size(text: str) -> None:
    """Count what aliases would expand to, before anything expands them."""
    from ruamel.yaml import events

    nodes = 0
    sizes: dict[str, int] = {}
    opened: list[tuple[str, int]] = []
    for event in _yaml().parse(text):
        if isinstance(event, events.AliasEvent):
            nodes += sizes.get(event.anchor, 1)
        elif isinstance(event, events.CollectionStartEvent):
            opened.append((event.anchor, nodes))
            nodes += 1
        elif isinstance(event, events.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = nodes - before
        else:
            nodes += 1
        check_size(len(opened), nodes)


def _advice(problem: str, near: str) -> str:
    if "duplicate" in problem:
        return "Keep one of the two."
    if "another document" in problem:
        return "A file holds one plan: remove the second `---`."
    if "tag" in problem:
        return "A plan is data and runs no code: remove the tag, or quote the value."
    if "```" in near:
        return "That is a Markdown fence: remove the lines of backticks."
    if "\t" in near:
        return "YAML allows no tabs here: use spaces."
    if "escape" in problem:
        return "Put a regular expression in single quotes, where a backslash is a backslash."
    if re.search(r"\*|\}[\w.]|[\w.]\{|\]\w", near):
        return 'If that is a pattern, quote it, as in "*.bias" or "{q,k}_proj".'
    return "Check the indentation, the brackets and the space after each colon."


def _toml_line(text: str, path: KeyPath) -> int | None:
    # tomlkit keeps a file's layout but no positions, so the value is marked and found again.
    import tomlkit

    node: Any = (document := tomlkit.parse(text))
    holder: Any = None
    slot: str | int = ""
    for key in path:
        if key in (
            range(len(node)) if isinstance(node, list) else node if isinstance(node, dict) else ()
        ):
            holder, slot, node = node, key, node[key]
    while isinstance(node, dict | list) and node:
        holder, slot = node, next(iter(node)) if isinstance(node, dict) else 0
        node = holder[slot]
    if holder is None or isinstance(holder, tomlkit.items.AoT):  # an empty table has no value
        return None
    holder[slot] = marker = f"marker-{id(document)}"
    return tomlkit.dumps(document).partition(marker)[0].count("\n") + 1


def write(destination: str | os.PathLike[str], data: dict[str, Any]) -> None:
    path = Path(os.path.expanduser(destination))
    text = {"yaml": as_yaml, "json": _as_json, "toml": _as_toml}[_format_of(path)](data)
    # Replaced in one move, so that a run that watches the file never sees half of it.
    path = path.resolve()
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_text(text, encoding="utf-8")
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def as_yaml(data: dict[str, Any]) -> str:
    """As people write plans: a line for each key, and for each rule and phase."""
    from ruamel.yaml import YAML
    from ruamel.yaml.comments import CommentedMap, CommentedSeq
    from ruamel.yaml.representer import RoundTripRepresenter

    class Representer(RoundTripRepresenter):
        def represent_text(self, text: str) -> Any:
            # Within brackets, ruamel writes these bare and then cannot read them.
            style = "'" if text.startswith(("?", ":")) else None
            return self.represent_scalar("tag:yaml.org,2002:str", text, style)

    Representer.add_representer(str, Representer.represent_text)
    yaml, stream = YAML(pure=True), io.StringIO()
    yaml.Representer = Representer
    yaml.default_flow_style, yaml.width = True, MAX_BYTES
    yaml.indent(mapping=2, sequence=4, offset=2)
    lists = {key: CommentedSeq(value) for key, value in data.items() if isinstance(value, list)}
    document = CommentedMap(data | lists)
    for part in (document, *lists.values()):
        part.fa.set_block_style()
    yaml.dump(document, stream)
    return stream.getvalue()


def _as_json(data: dict[str, Any]) -> str:
    return json.dumps(data, indent=2) + "\n"


def _as_toml(data: dict[str, Any]) -> str:
    import tomlkit

    return tomlkit.dumps(data)
