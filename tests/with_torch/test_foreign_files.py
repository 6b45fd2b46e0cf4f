"""The command reads torch's files only with a torch whose `weights_only` can be trusted."""

import json
import subprocess
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp
from helpers import refused
from safetensors.torch import save_file
from torch_helpers import Net, train

import lrplan.torch
from lrplan import Plan, tools

PLAN = Plan(lr=0.5)
READERS = {
    "a checkpoint": lambda: tools.inspect("a.pt")[0].rates,
    "a trainer's folder": lambda: tools.inspect("trainer")[0].rates,
    "a distributed checkpoint": lambda: tools.inspect("distributed")[0].rates,
    "a model": lambda: tools.show(PLAN, "a.pt").rates(),
}
IS_SAFE = tuple(map(int, torch.__version__.split(".")[:2])) >= (2, 10)

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*guess", "ignore:torch.distributed is", "ignore:TypedStorage is deprecated"
)


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = Net()
    train(model, optimizer := lrplan.torch.optimizer(model, PLAN), range(1))
    (tmp_path / "trainer").mkdir()
    torch.save(optimizer.state_dict(), "trainer/optimizer.pt")
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "a.pt")
    dcp.save({"optimizer": optimizer.state_dict()}, checkpoint_id="distributed")
    save_file(model.state_dict(), "a.safetensors")
    PLAN.save("plan.yaml")


@pytest.mark.parametrize("source", READERS)
def test_a_torch_file_is_read_from_torch_2_10_on_and_refused_before(source):
    if IS_SAFE:
        assert READERS[source]() == {"default": 0.5}
    else:
        with refused(f"torch {torch.__version__}", "torch>=2.10", "safetensors"):
            READERS[source]()


def test_the_command_reads_safetensors_with_any_torch():
    arguments = ["-m", "lrplan", "show", "plan.yaml", "--model=a.safetensors", "--json"]
    printed = subprocess.run([sys.executable, *arguments], capture_output=True, check=True)
    assert json.loads(printed.stdout)["parameters"]["head.bias"]["lr"] == 0.5
