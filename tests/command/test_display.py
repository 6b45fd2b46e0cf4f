"""What the table and the pictures show."""

import copy

import pytest
from helpers import blocks, close, one_warning, shapes
from torch_helpers import Net, train

import lrplan.torch
from lrplan import Param, Run, tools

MODEL = shapes("embed.weight", *blocks(2), "head.weight")


def rows(run):
    return [line.split() for line in str(run).splitlines() if line]


def test_the_table_shows_ties():
    params = [Param("wte.weight", (8, 4), aliases=["lm_head.weight"]), Param("fc.weight", (4, 4))]
    assert "    wte.weight is tied to lm_head.weight\n" in str(Run({"lr": 1}, params))
    params = [Param(f"enc.{i}.w", (2, 2), aliases=[f"dec.{i}.w"]) for i in range(9)]
    assert "enc.{0..8}.w are tied to dec.{0..8}.w" in str(Run({"lr": 1}, params))


def test_the_table_shows_when_each_depth_thaws():
    (run := Run({"lr": 1, "thaw": 1000}, MODEL)).advance(1500)
    assert rows(run)[1][-2:] == ["thaws", "at"]
    depths = [(row[-3], row[-1]) for row in rows(run) if row[0].startswith("default/")]
    assert depths == [("frozen", "3,000"), ("frozen", "2,000"), ("1", "1,000"), ("1", "-")]


def test_the_table_shows_each_groups_algorithm_and_options():
    plan = {"lr": 1, "optimizer": {"adamw": {"beta2": 0.95}}, "layer_decay": 0.5}
    assert str(Run(plan, MODEL)).splitlines()[1] == "    adamw {beta2: 0.95}"
    plan["rules"] = [
        {"role": "hidden", "optimizer": {"muon": {"ns_steps": 3}}},
        {"kind": "embedding", "optimizer": {"adamw": {"eps": 1e-10}}},
    ]
    text = str(Run(plan, MODEL))
    assert text.startswith("adamw and muon at update 0")
    assert "embed.weight\n    adamw {beta2: 0.95, eps: 1e-10}\n" in text
    assert "blocks.{0..1}.fc.weight\n    muon {ns_steps: 3}\n" in text


def test_muon_is_shown_without_a_model():
    text = str(tools.show({"lr": 1, "optimizer": {"muon": {"ns_steps": 3}}}))
    assert "hidden matrices\n    muon {ns_steps: 3}\n" in text


class Teeth(lrplan.Schedule, called="display.teeth"):
    """It tells of no corners."""

    def value(self, u, xp):
        return u % 250 / 250


@pytest.mark.parametrize("total", [10**5, 10**6, 10**8, 10**9])
@pytest.mark.parametrize(
    "cycles", [{"repeat": {"phases": [{"warmup": 250}, {"linear": 250}]}}, "display.teeth"], ids=str
)
def test_a_picture_shows_the_height_of_many_cycles_throughout(cycles, total):
    [curve] = tools.plot({"lr": 1, "schedule": cycles}, total=total).axes[0].lines
    steps, rates = curve.get_data()
    assert len(steps) < 10_000
    for part in range(50):
        inside = rates[[step * 50 // total == part for step in steps]]
        assert (inside.min() < 0.1, inside.max() > 0.9) == (True, True)


def test_the_table_shows_what_tuned_at_did():
    plan = {"lr": 1, "layer_decay": 0.9, "tuned_at": {"width": 2, "samples_per_update": 8}}
    text = str(Run(plan, MODEL, samples_per_update=32))
    assert text.splitlines()[1] == "    tuned at {width: 2, samples_per_update: 8}"
    blocks_of_it = text.split("\n\n")
    assert ["x0.5 for the width" in each for each in blocks_of_it] == [False, True]
    assert all("x2 for the batch" in each for each in blocks_of_it)
    assert "fc.bias" not in blocks_of_it[1]
    with one_warning("width is left out", category=UserWarning):
        assert tools.show({**plan, "layer_decay": None}, samples_per_update=32).rates() == {
            "default": 2
        }
    assert "Give a model" in str(tools.diff(plan, {**plan, "lr": 2}, samples_per_update=8))


def monitored(plan):
    model = Net()
    optimizer = lrplan.torch.optimizer(model, plan, 10, monitor=2)
    train(model, optimizer, range(2))
    before = copy.deepcopy(model.state_dict())
    train(model, optimizer, [2])
    moved = {n: (p - before[n]).norm() / before[n].norm() for n, p in model.state_dict().items()}
    return optimizer.run, {name: float(ratio) for name, ratio in moved.items()}


def test_the_table_shows_what_was_measured():
    run, ratios = monitored({"lr": 0.01, "rules": [{"match": "head.weight", "lr_mult": 2}]})
    assert "\nmeasured at update 2\n" in str(run)
    *_, ratio, stalled = rows(run)[-1]
    assert (float(ratio), stalled) == (close(ratios["head.weight"], 5e-3), "0%")
    assert "measured" not in str(Run({"lr": 1}, MODEL))


def test_a_picture_shows_each_layers_update_ratios():
    run, ratios = monitored({"lr": 0.01, "rules": [{"match": "stem", "lr": 0}]})
    axes = tools.plot(run).axes[2]
    layers = [label.get_text() for label in axes.get_yticklabels()]
    drawn = {
        line.get_label(): {layers[int(row)]: ratio for ratio, row in line.get_xydata()}
        for line in axes.lines
    }
    moving = ("blocks.0.fc", "blocks.1.fc", "head")
    assert drawn["matrix"] == close({layer: ratios[f"{layer}.weight"] for layer in moving}, 1e-4)
    assert list(drawn["at a rate of 0"]) == ["stem"]
    assert len(tools.plot({"lr": 1}).axes) == 2
