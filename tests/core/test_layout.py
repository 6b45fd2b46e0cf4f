"""What the linters cannot see of the door between the core and all else."""

import ast

from helpers import ROOT

SOURCE = ROOT / "src/lrplan"
OUTSIDE = (
    "_cli",
    "_plot",
    "keras",
    "lightning",
    "optax",
    "paddle",
    "tools",
    "torch",
    "transformers",
)


def trespasses(code):
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Attribute):
            owner = ast.unparse(node.value).split(".")[-1].split("(")[0]
            writes = isinstance(node.ctx, ast.Store) and owner in ("era", "timeline", "past")
            if writes or node.attr in ("settings", "schedule"):
                yield ast.unparse(node)


def test_nothing_outside_the_core_writes_to_a_run_or_reads_its_settings():
    assert len(list(trespasses("it.timeline().step += 1; group.settings.thaw; era.step"))) == 2
    files = [p for p in SOURCE.rglob("*.py") if p.relative_to(SOURCE).parts[0] in OUTSIDE]
    assert [(path.name, found) for path in files for found in trespasses(path.read_text())] == []
