"""FSDP2 with a distributed checkpoint: `torchrun --nproc-per-node 2 with_fsdp2.py FOLDER`.

Start it again with the same folder, on any number of processes, and it resumes half-way.
"""

import os
import sys
from pathlib import Path

import digits
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch_model import PLAN, Model, held_out_logits

import lrplan.torch

OPTIONS = StateDictOptions(flatten_optimizer_state_dict=True)
folder = Path(sys.argv[1])
device = f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu"
dist.init_process_group("gloo" if device == "cpu" else "nccl")
model = fully_shard(Model())
optimizer = lrplan.torch.optimizer(model, PLAN, total=200)  # after sharding

if (folder / ".metadata").exists():
    weights, state = get_state_dict(model, optimizer, options=OPTIONS)
    partial = dcp.DefaultLoadPlanner(allow_partial_load=True)  # in case the plan has changed
    dcp.load({"model": weights, "optimizer": state}, checkpoint_id=folder, planner=partial)
    set_state_dict(
        model, optimizer, model_state_dict=weights, optim_state_dict=state, options=OPTIONS
    )

for step in range(optimizer.run.step, optimizer.run.total):
    share = slice(dist.get_rank(), None, dist.get_world_size())
    model(*(torch.tensor(each[share], device=device) for each in digits.batch(step)))[
        "loss"
    ].backward()
    optimizer.step()
    optimizer.zero_grad()
    if optimizer.run.step == 100:
        weights, state = get_state_dict(model, optimizer, options=OPTIONS)
        dcp.save({"model": weights, "optimizer": state}, checkpoint_id=folder)

logits = held_out_logits(model)
if dist.get_rank() == 0:
    digits.report(logits)
dist.destroy_process_group()
