"""Muon beside AdamW on two real gloo ranks."""

import copy

import torch
import torch.distributed as dist
from ranks import jobs, trainer_jobs
from ranks.jobs import alone, assert_ranks_agree, gathered, sharded, train_half
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel as DDP
from torch_helpers import Net, Products, assert_same_weights

import lrplan.torch

# Every matrix of Muon's is still frozen when the first checkpoints are saved.
RULES = [{"match": "blocks", "kind": "matrix", "frozen_until": 4}]
PLAN = jobs.PLAN.replace(optimizer="muon", rules=RULES)
CLOSE = 1e-4


def ddp_and_fsdp2_equal_one_process_and_resume(folder):
    for plan in (PLAN, PLAN.replace(trust=True)):
        single = alone(plan, 7)[0]
        train_half(DDP(model := Net()), lrplan.torch.optimizer(model, plan), range(7))
        assert_same_weights(model, single, CLOSE)
        assert_ranks_agree([param.tolist() for param in model.parameters()])
        for step in (2, 5):
            optimizer = lrplan.torch.optimizer(model := sharded(Net()), plan)
            train_half(model, optimizer, range(step))
            jobs.save(model, optimizer, place := folder / f"muon-{plan.trust}-{step}")
            jobs.load(
                model := sharded(Net()), optimizer := lrplan.torch.optimizer(model, plan), place
            )
            train_half(model, optimizer, range(step, 7))
            assert_same_weights(gathered(model), single, CLOSE)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(3, 6, 4))


def layers():
    """Ten matrices. Some divide unevenly, and one leaves a rank nothing."""
    torch.manual_seed(0)
    linear = [nn.Linear(*sides) for sides in [(5, 7), (16, 4), (4, 16), (6, 6), (3, 1)]]
    convolutions = [nn.Conv2d(3, 5, 2), nn.ConvTranspose1d(6, 4, 2, groups=2)]
    return nn.Sequential(*linear, *convolutions, Experts()).double()


def each_matrix_is_orthogonalised_whole_and_on_one_rank(folder):
    line = dist.device_mesh.init_device_mesh("cpu", (2,))
    plane = dist.device_mesh.init_device_mesh("cpu", (2, 1), mesh_dim_names=("copies", "shards"))

    def by_columns(model):
        for layer in model:
            layer.weight = nn.Parameter(distribute_tensor(layer.weight, line, [Shard(1)]))
        model[0].bias = nn.Parameter(distribute_tensor(model[0].bias, line, [Replicate()]))
        return model

    muon = {"muon": {"ns_steps": 1, "scale": "original"}}
    plan = {"lr": 0.1, "weight_decay": 0.1, "rules": [{"kind": "matrix", "optimizer": muon}]}
    for shard, repeated in [
        (lambda model: fully_shard(model, mesh=line), 0),
        (by_columns, 0),
        (lambda model: fully_shard(model, mesh=plane), 3),  # each replica holds the experts whole
    ]:
        single, model = layers(), shard(layers())
        optimizers = [lrplan.torch.optimizer(each, plan) for each in (single, model)]
        for _ in range(2):
            for whole, part in zip(single.parameters(), model.parameters(), strict=True):
                whole.grad = grad = torch.randn_like(whole)
                if hasattr(part, "placements"):
                    grad = distribute_tensor(grad, part.device_mesh, part.placements)
                part.grad = copy.deepcopy(grad)
            optimizers[0].step()
            with Products() as products:
                optimizers[1].step()
        for whole, part in zip(single.parameters(), model.parameters(), strict=True):
            found = part.full_tensor() if hasattr(part, "placements") else part
            torch.testing.assert_close(found, whole, rtol=0, atol=1e-12)
        dist.all_gather_object(counts := [0, 0], sum(map(len, products.factors)) / 3)  # in a step
        assert sum(counts) == 10 + repeated
        assert min(counts) >= 3


def trainer_resumes_under_ddp_and_fsdp2(folder):
    unsharded, _ = trainer_jobs.trained(folder / "muon-None", PLAN)
    for kind in (None, *trainer_jobs.KINDS):
        place = folder / f"muon-{kind}"
        whole = trainer_jobs.trained(place, PLAN, kind=kind)[0] if kind else unsharded
        assert_same_weights(whole, unsharded, CLOSE)
        for step in (3, 6):
            assert_same_weights(trainer_jobs.trained(place, PLAN, step, kind)[0], whole)


def accelerate_with_fsdp2_resumes_before_muon_has_moved_anything(folder):
    def prepared():
        accelerator, model = trainer_jobs.accelerate.Accelerator(cpu=True), Net()
        return accelerator, *accelerator.prepare(model, lrplan.torch.optimizer(model, PLAN))

    for kind in trainer_jobs.KINDS:
        with trainer_jobs.fsdp(kind):
            accelerator, *job = prepared()
            train_half(*job, range(3))
            accelerator.save_state(folder / "muon-accelerate" / kind)
            accelerator.wait_for_everyone()
            accelerator, *job = prepared()
            accelerator.load_state(folder / "muon-accelerate" / kind)
            train_half(*job, range(3, 6))
        assert_same_weights(gathered(job[0]), alone(PLAN, 6)[0], CLOSE)


def lightning_with_fsdp2_resumes(folder):
    for place in (folder / "muon-lightning/sharded", folder / "muon-lightning/full"):
        whole, _ = trainer_jobs.fitted(place, PLAN)
        assert_same_weights(whole, alone(PLAN, 10)[0], CLOSE)
        for step in (3, 6):
            assert_same_weights(trainer_jobs.fitted(place, PLAN, step)[0], whole)
