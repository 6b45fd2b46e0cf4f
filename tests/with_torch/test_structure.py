"""What a run knows of the layers is saved with it."""

import copy

import pytest
from helpers import refused, saved
from torch import nn

import lrplan.torch


def test_a_run_that_is_read_back_finds_the_depths_of_the_live_model():
    model = nn.Sequential(
        nn.Linear(2, 2), *(nn.TransformerEncoderLayer(2, 1) for _ in range(3)), nn.Linear(2, 1)
    )
    run = lrplan.torch.optimizer(model, {"lr": 1}).run
    twin = copy.deepcopy(run)
    assert twin.state_dict() == run.state_dict() == saved(run)
    assert saved(run)["models"][0]["structure"]
    twin.change({"lr": 1, "layer_decay": 0.5})
    assert [twin.lr(f"^{index}") for index in range(5)] == [0.5**4, 0.5**3, 0.25, 0.5, 1]


@pytest.mark.parametrize("row", [["Loop", [["a", 9]], []], ["Net", [], [["a", [0]]]], ["Net"]])
def test_a_damaged_structure_is_refused(row):
    run = lrplan.torch.optimizer(nn.Linear(2, 2), {"lr": 1}).run
    state = saved(run)
    state["models"][0]["structure"] = [row]
    with refused("damaged"):
        run.load_state_dict(state)
