"""Pipeline stages, and tensors on several meshes, against one process."""

import gc
import time
import warnings

import torch
import torch.distributed as dist
from helpers import close, refused
from pipelines import PLANS, Tower
from ranks.jobs import assert_ranks_agree, load, save
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import parallel
from torch_helpers import Block, Net, train

import lrplan.torch


def text(step):
    return torch.randint(6, (2, 4), generator=torch.Generator().manual_seed(step))


def own_stage():
    return Tower([[0, 1], [2, 3]][dist.get_rank()])


def pipeline(module):
    stage = PipelineStage(module, dist.get_rank(), 2, torch.device("cpu"))
    return Schedule1F1B(stage, 2, nn.functional.cross_entropy)


def train_stage(schedule, optimizer, steps):
    for given, wanted in map(text, steps):
        schedule.step(target=wanted) if dist.get_rank() else schedule.step(given)
        optimizer.step()
        optimizer.zero_grad()


def train_alone(model, optimizer, steps):
    for given, wanted in map(text, steps):
        nn.functional.cross_entropy(model(given), wanted).backward()
        optimizer.step()
        optimizer.zero_grad()


def assert_is_part_of(part, model, tolerance=1e-5):
    for name, weight in part.named_parameters():
        found = weight.full_tensor() if hasattr(weight, "full_tensor") else weight
        expected = model.get_parameter(name)
        torch.testing.assert_close(found, expected, rtol=0, atol=tolerance, msg=name)


def a_pipeline_equals_one_process_and_resumes(folder):
    for name, plan in PLANS.items():
        model, module = Tower(), own_stage()
        alone = lrplan.torch.optimizer(model, plan)
        optimizer = lrplan.torch.optimizer(module, plan, whole=Tower().to("meta"))
        train_alone(model, alone, range(4))
        train_stage(pipeline(module), optimizer, range(4))
        for each in (alone, optimizer):
            each.run.set_lr(0.005)
        save(module, optimizer, folder / name)
        optimizer = lrplan.torch.optimizer(module := own_stage(), plan, whole=Tower().to("meta"))
        load(module, optimizer, folder / name)
        train_alone(model, alone, range(4, 8))
        train_stage(pipeline(module), optimizer, range(4, 8))
        # Muon works in bfloat16, which magnifies the rounding of the micro-batches' sums.
        assert_is_part_of(module, model, 2e-4 if "muon" in name else 1e-5)
        assert optimizer.run.history == alone.run.history


def stages_take_edits_and_metrics_together_and_are_told_only_if_they_differ(folder):
    def told(steps):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            train_stage(schedule, optimizer, range(steps))
        return sum("different plans or histories" in str(each.message) for each in caught)

    rest = "\nlayer_decay: 0.5\nplateau: {patience: 0}\nrules: [{match: head, lr_mult: 2}]\n"
    (path := folder / f"stages-{dist.get_rank()}.yaml").write_text(f"lr: 0.01{rest}")
    schedule = pipeline(module := own_stage())
    shapes = {name: weight.shape for name, weight in Tower().named_parameters()}
    optimizer = lrplan.torch.optimizer(module, path, watch=True, whole=shapes)
    if dist.get_rank() == 0:
        path.write_text(f"lr: 0.02{rest}")
        time.sleep(1)
    assert told(25) == 0
    for loss in (2, 3):
        optimizer.run.observe(loss if dist.get_rank() else None)
    with refused("None is not a metric"):
        optimizer.run.observe(None)
    assert told(25) == 0
    assert optimizer.param_groups[0]["lr"] == close(0.002 * [0.5**5, 0.5**2][dist.get_rank()])
    assert_ranks_agree(optimizer.run.history)
    if dist.get_rank():
        optimizer.run.scale(0.5)
    assert told(25) == 1


def a_stage_without_the_whole_is_refused(folder):
    def renumbered():
        module = nn.Sequential(*list(whole())[3 * dist.get_rank() :][:3])
        return module, pipeline(module)

    def whole():
        return nn.Sequential(*(Block() for _ in range(6)))

    plan = {"lr": 0.1, "layer_decay": 0.5}
    module, schedule = renumbered()
    with refused(f"stage {dist.get_rank()} of a pipeline of 2", "whole="):
        lrplan.torch.optimizer(module, plan)
    lrplan.torch.optimizer(module, {"lr": 0.1})
    lrplan.torch.optimizer(nn.Sequential(*module, Block()), plan)
    if dist.get_rank():
        with refused("last stage", "renumbers"):
            lrplan.torch.optimizer(module, plan, whole=whole())
    del schedule
    gc.collect()
    optimizer = lrplan.torch.optimizer(module, plan)
    schedule = pipeline(module)
    module(torch.ones(4)).sum().backward()
    with refused("whole="):
        optimizer.step()
    assert (optimizer.run.step, schedule._stage.num_stages) == (0, 2)


def on_three_meshes():
    """Every rank takes the whole batch, so the plain tensors need no averaging."""
    model = Net()
    style = parallel.ColwiseParallel(output_layouts=dist.tensor.Replicate())
    parallel.parallelize_module(model.blocks[0].fc, init_device_mesh("cpu", (2,)), style)
    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("copies", "shards"))
    fully_shard(model.blocks[1], mesh=mesh)
    return model


def tensors_on_different_meshes_and_plain_ones_train_together(folder):
    def with_foreach(model, plan):
        stock = torch.optim.NAdam(model.parameters(), foreach=True)
        return lrplan.torch.attach(stock, model, plan)

    def unfused(model, plan):
        return lrplan.torch.attach(torch.optim.AdamW(model.parameters()), model, plan)

    built, trust = lrplan.torch.optimizer, {"trust": {"coefficient": 1}}
    cases = [(built, {"optimizer": name}) for name in ("adamw", "rmsprop", "lars", "lamb")]
    cases += [(built, {"optimizer": {"sgd": {"momentum": 0.9}}}), (built, trust)]
    for bind, keys in [*cases, (with_foreach, {}), (unfused, trust)]:
        plan = {"lr": 0.01, "weight_decay": 0.1, "total": 4, "schedule": "linear", **keys}
        models = on_three_meshes(), Net()
        ours, alone = (bind(model, plan) for model in models)
        train(models[0], ours, range(4))
        train(models[1], alone, range(4))
        assert len(ours.param_groups) == 1
        assert_is_part_of(*models)
        assert ours.run.trust_ratios() == close(alone.run.trust_ratios(), rel=1e-4)
