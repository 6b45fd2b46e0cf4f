"""What tests of every binding share. It imports no framework."""

import json
import warnings
from contextlib import contextmanager
from pathlib import Path

import pytest

import lrplan

ROOT = Path(__file__).parent.parent


def close(expected, rel=1e-9):
    """With no absolute tolerance, which would let any two small rates pass as equal."""
    return pytest.approx(expected, rel=rel, abs=1e-300)


def shapes(*names):
    return {name: (4,) if name.endswith("bias") or "norm" in name else (4, 4) for name in names}


def blocks(count, prefix="blocks"):
    return [f"{prefix}.{i}.{part}" for i in range(count) for part in ("fc.weight", "fc.bias")]


def saved(run):
    return json.loads(json.dumps(run.state_dict(), allow_nan=False))


@contextmanager
def refused(*parts):
    with pytest.raises(lrplan.PlanError) as caught:
        yield
    for part in parts:
        assert part in str(caught.value)


@contextmanager
def one_warning(*parts, category=lrplan.PlanChanged):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", category)
        yield
    assert len(caught) == 1, [str(each.message) for each in caught]
    for part in parts:
        assert part in str(caught[0].message)


def reference(path):
    cases = json.loads((ROOT / "tests" / path).read_text())
    return pytest.mark.parametrize("case", cases, ids=[case["id"] for case in cases])
