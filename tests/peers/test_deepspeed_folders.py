"""The command on the checkpoints of a real DeepSpeed engine."""

import os
import subprocess
import sys

import pytest
from helpers import ROOT

from lrplan import tools

PLAN = {"lr": 0.5, "schedule": {"linear": 4}}
JOB = f"""
import deepspeed, torch, torch.distributed as dist, lrplan.torch
from torch_helpers import Net, loss

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
dist.init_process_group("gloo", store=dist.FileStore("store", 1), rank=0, world_size=1)
for name, stage in (("0", 0), ("2", 2), ("3", 3), ("stock", 2)):
    model = Net()
    stock = torch.optim.AdamW(model.parameters(), 0.25)
    optimizer = stock if name == "stock" else lrplan.torch.optimizer(model, {PLAN})
    config = dict(train_batch_size=8, zero_optimization=dict(stage=stage))
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    for step in range(2):
        engine.backward(loss(engine, step))
        engine.step()
    engine.save_checkpoint(name)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("engines")
    path = os.pathsep.join([str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")])
    rank = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "GLOO_SOCKET_IFNAME": "lo"}
    environment = {**os.environ, **rank, "PYTHONPATH": path}
    subprocess.run([sys.executable, "-c", JOB], cwd=folder, env=environment, check=True)
    return folder


@pytest.mark.parametrize("name", ["0", "2", "3", "stock"])
def test_an_engines_folder_holds_one_optimizer(folder, name):
    [found] = tools.inspect(folder / name)
    assert (found.step, [*found.rates.values()]) == (2, [0.25])
    if name != "stock":
        assert tools.diff(folder / name, {**PLAN, "lr": 1}).rates["head.bias"] == (0.25, 0.5)
