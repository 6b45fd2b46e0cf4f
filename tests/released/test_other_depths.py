"""Runs that the first release saved, of models whose depths are now refused or different.

The fixture holds each state, with the table and the explanations that the release gave of it.
"""

import json

import pytest
from helpers import ROOT, refused

import lrplan
from lrplan import tools

SAVED = json.loads((ROOT / "tests/fixtures/v1/other-depths.json").read_text())


@pytest.fixture(params=SAVED)
def saved(request):
    return SAVED[request.param]


@pytest.fixture
def path(saved, tmp_path):
    (tmp_path / "run.json").write_text(json.dumps(saved["state"]))
    return tmp_path / "run.json"


def today(key):
    shapes = dict.fromkeys(SAVED[key]["explain"], (4, 4))
    return lrplan.Run({"lr": 1, "layer_decay": 0.5}, shapes)


def test_today_reads_these_models_otherwise():
    with refused("cannot tell"):
        today("refused")
    assert "at depth 4" in today("different").explain("stem.1.conv.weight")
    assert "at depth 1" in SAVED["different"]["explain"]["stem.1.conv.weight"]


def test_the_table_is_that_of_the_release(saved, path):
    # A rate of 0 keeps no trace of its depth.
    expected = saved["table"].replace("lr by rule 2; layer decay", "lr by rule 2")
    assert str(tools.inspect(path)[0].run) == expected


def test_explanations_give_the_depths_that_were_applied(saved, path):
    run = tools.inspect(path)[0].run
    for name, text in saved["explain"].items():
        lines = [line for line in text.splitlines() if run.lr(name) or "layer decay" not in line]
        assert run.explain(name).splitlines() == lines


@pytest.mark.parametrize("ordered", [True, False])
def test_the_picture_has_the_rates_that_were_applied(saved, path, ordered):
    pytest.importorskip("matplotlib")
    state = json.loads(path.read_text())
    state["models"][0]["ordered"] = ordered
    path.write_text(json.dumps(state))
    drawn = [curve.get_ydata()[0] for curve in tools.plot(path).axes[0].lines]
    assert sorted(drawn) == sorted(group["peak"] for group in state["eras"][0]["groups"])
