"""The rows and numbers that tables are made of."""

from collections.abc import Iterator

from rich.text import Text

COLUMN_WIDTH = 9
_INDENT = "    "


def heading(columns: tuple[str, ...], width: int) -> Iterator[Text]:
    yield row(Text("group"), columns, width)
    yield Text("-" * width, style="dim")


def indented(line: str, width: int, style: str) -> Iterator[Text]:
    return (Text(_INDENT + part, style=style) for part in _broken(line, width - len(_INDENT)))


def row(label: Text, cells: tuple[str, ...], width: int) -> Text:
    numbers = "".join(f" {cell}".rjust(COLUMN_WIDTH) for cell in cells)
    gap = width - len(numbers) - label.cell_len
    return Text.assemble(
        label, " " * gap if gap >= 0 else "\n" + " " * (width - len(numbers)), numbers
    )


def _broken(line: str, width: int) -> Iterator[str]:
    """A long line in parts, each ending after a dot, a comma or a space where it can."""
    while len(line) > width:
        cut = max(line.rfind(mark, width // 2, width) for mark in "., ") + 1 or width
        yield line[:cut].rstrip()
        line = "  " + line[cut:]
    yield line


def number(value: float) -> str:
    if not 0 < value < 0.01:
        return f"{value:.3g}"
    mantissa, depth = f"{value:.2e}".split("e")
    return f"{mantissa.rstrip('0').rstrip('.')}e{int(depth)}"


def size_text(count: int) -> str:
    for unit, size in (("B", 10**9), ("M", 10**6), ("k", 10**3)):
        if count >= size:
            return f"{count / size:.1f}{unit}"
    return str(count)
