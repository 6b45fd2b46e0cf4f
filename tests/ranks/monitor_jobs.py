"""Monitoring on two real gloo ranks."""

import torch.distributed as dist
from helpers import close
from ranks.jobs import PLAN, sharded, train_half
from torch_helpers import Net, train

import lrplan.torch


def figures_are_of_whole_tensors(folder):
    copies = dist.device_mesh.init_device_mesh("cpu", (2, 1), mesh_dim_names=("copies", "shards"))
    for options in ({}, {"mesh": copies}):
        whole, model = Net(), sharded(Net(), **options)
        alone, optimizer = (lrplan.torch.optimizer(m, PLAN, monitor=2) for m in (whole, model))
        for steps in (range(3), range(3, 5)):
            train(whole, alone, steps)
            train_half(model, optimizer, steps)
            for by in ("group", "parameter"):
                expected = alone.run.stats(by)
                assert len(expected) > 3
                assert optimizer.run.stats(by) == {k: close(v, 1e-4) for k, v in expected.items()}
