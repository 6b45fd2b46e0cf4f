"""MkDocs hooks: the API page lists every public name, and linked source files join the site."""

import importlib
import inspect
import re
import typing
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parent.parent
LINK = re.compile(r"\[([^]]*)\]\(\.\./([^)#]*)\)")
SECTION = re.compile(r"^## (lrplan\S*)\n.*?(?=^## |\Z)", re.MULTILINE | re.DOTALL)


def on_files(files, config):
    pages = files.documentation_pages()
    for path in {path for page in pages for _, path in LINK.findall(page.content_string)}:
        if not (ROOT / path).is_dir():
            # As .txt, which a browser shows rather than saves.
            files.append(File.generated(config, f"source/{path}.txt", abs_src_path=ROOT / path))


def on_page_markdown(markdown, page, **_):
    if page.file.src_uri == "api.md":
        markdown = SECTION.sub(lambda found: found[0] + "".join(directives(found[1])), markdown)
    return LINK.sub(relinked, markdown)


def relinked(link):
    text, path = link.groups()
    return f"`{path}`" if (ROOT / path).is_dir() else f"[{text}](source/{path}.txt)"


def directives(name):
    """mkdocstrings ignores `__all__` in a module that it imports rather than parses."""
    module = importlib.import_module(name)
    for member in module.__all__:
        if inspect.ismodule(value := getattr(module, member)):
            yield from directives(f"{name}.{member}")
        elif typing.get_origin(value):  # it would be looked up in `typing`
            yield f"\n### `{name}.{member}`\n\n{value.__doc__}\n\n"
        else:
            yield f"\n::: {name}.{member}\n\n"
