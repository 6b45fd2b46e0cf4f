"""What two real gloo ranks do in a loop of their own."""

import os
import signal
import time
import warnings

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from helpers import close, refused
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP
from torch_helpers import Net, assert_same_weights, batch, train

import lrplan.torch
from lrplan import Plan
from lrplan.torch import _ranks

PLAN = Plan(
    lr=0.01,
    weight_decay=0.1,
    total=10,
    schedule="linear",
    layer_decay=0.5,
    rules=[{"match": "stem", "frozen_until": 4}, {"match": "blocks.0.norm", "frozen": True}],
)
OPTIONS = StateDictOptions(flatten_optimizer_state_dict=True)


def save(model, optimizer, folder):
    weights, state = get_state_dict(model, optimizer, options=OPTIONS)
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=folder)


def load(model, optimizer, folder):
    weights, state = get_state_dict(model, optimizer, options=OPTIONS)
    planner = dcp.DefaultLoadPlanner(allow_partial_load=True)
    dcp.load({"model": weights, "optimizer": state}, checkpoint_id=folder, planner=planner)
    set_state_dict(
        model, optimizer, model_state_dict=weights, optim_state_dict=state, options=OPTIONS
    )


def sharded(model, **options):
    for block in model.blocks:
        fully_shard(block, **options)
    return fully_shard(model, **options)


def train_half(model, optimizer, steps):
    """On this rank's half of each batch."""
    for step in steps:
        (model(batch(step).chunk(2)[dist.get_rank()]) - 1).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def gathered(model):
    state = getattr(model, "module", model).state_dict()
    whole = Net()
    whole.load_state_dict(
        {k: v.full_tensor() if hasattr(v, "full_tensor") else v for k, v in state.items()}
    )
    return whole


def alone(plan, steps):
    train(model := Net(), optimizer := lrplan.torch.optimizer(model, plan), range(steps))
    return model, optimizer


def assert_ranks_agree(value):
    dist.all_gather_object(values := [None, None], value)
    assert values[0] == values[1]


def ddp_thaws_whether_bound_before_or_after_wrapping(folder):
    for bound_first in (True, False):
        model = Net()
        wrapped = None if bound_first else DDP(model)
        optimizer = lrplan.torch.optimizer(model, PLAN)
        train_half(wrapped := wrapped or DDP(model), optimizer, range(6))
        assert_same_weights(model, alone(PLAN, 6)[0], 1e-5)
        optimizer.run.change(PLAN.replace(rules=None))
        train_half(wrapped, optimizer, range(2))
        assert_ranks_agree([param.tolist() for param in model.parameters()])


def the_first_thawed_update_is_averaged(folder):
    model = torch.nn.Linear(1, 1)
    torch.nn.init.ones_(model.weight)
    plan = {"optimizer": "sgd", "lr": 0.1, "rules": [{"match": "weight", "frozen_until": 1}]}
    optimizer, wrapped = lrplan.torch.optimizer(model, plan), DDP(model)
    for _ in range(2):
        wrapped(torch.tensor([1.0 + 2 * dist.get_rank()])).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert model.weight.item() == close(0.8, rel=1e-6)


def a_thaw_that_ddp_would_not_average_is_refused(folder):
    timed, for_good = BOUND_EARLY
    with refused("stem.weight", "init_process_group"):
        train_half(DDP(timed[0]), timed[1], [0])
    train_half(DDP(for_good[0]), for_good[1], range(2))
    with refused("drift apart"):
        for_good[1].run.change({"lr": 1})


def fsdp2_equals_one_process_with_one_collective_for_the_norms(folder):
    trusted = [{"trust": {"coefficient": 1}}, {"optimizer": "rmsprop", "trust": True}]
    for keys in ({}, {"optimizer": "lars"}, {"optimizer": "lamb"}, *trusted):
        plan, model = PLAN.replace(**keys), sharded(Net())
        optimizer = lrplan.torch.optimizer(model, plan)
        train_half(model, optimizer, range(6))
        single, singles = alone(plan, 6)
        assert_same_weights(gathered(model), single, 1e-5)
        assert optimizer.run.trust_ratios() == close(singles.run.trust_ratios(), rel=1e-4)
        model(batch(0)).sum().backward()
        before = dist.group.WORLD._get_sequence_number_for_group()
        optimizer.step()
        assert dist.group.WORLD._get_sequence_number_for_group() - before == bool(keys)


def replicated_shards_are_not_counted_twice(folder):
    mesh = dist.device_mesh.init_device_mesh("cpu", (2, 1), mesh_dim_names=("copies", "shards"))
    plan, model = (
        PLAN.replace(optimizer="lars", trust={"offset": 1, "max": 9}),
        sharded(Net(), mesh=mesh),
    )
    train_half(model, lrplan.torch.optimizer(model, plan), range(6))
    assert_same_weights(gathered(model), alone(plan, 6)[0], 1e-6)


def stale_and_flattened_parameters_are_refused(folder):
    model = Net()
    optimizer = lrplan.torch.optimizer(model, {"lr": 1})
    with refused("fully_shard"):
        train_half(sharded(model), optimizer, [0])
    for keeps_names in (False, True):
        model = FullyShardedDataParallel(
            Net(), device_id=torch.device("cpu"), use_orig_params=keeps_names
        )
        with refused("FSDP2"):
            lrplan.torch.optimizer(model, {"lr": 1})


def an_edit_and_a_metric_reach_all_ranks_at_one_update(folder):
    path = folder / f"plan-{dist.get_rank()}.yaml"  # only rank 0's is ever edited
    path.write_text("lr: 0.01\nplateau: {patience: 0}\n")
    model = DDP(Net())
    optimizer = lrplan.torch.optimizer(model, path, watch=True)
    if dist.get_rank() == 0:
        path.write_text("lr: 0.02\nplateau: {patience: 0}\n")
        time.sleep(1)
    train_half(model, optimizer, range(25))
    optimizer.run.observe(2)
    optimizer.run.observe([1, 5][dist.get_rank()])
    assert optimizer.run.lr("head") == close(0.002)
    assert_ranks_agree((optimizer.run.history, [param.tolist() for param in model.parameters()]))


def ranks_that_disagree_are_all_told_without_a_collective(folder):
    def told(differ, at):
        optimizer = lrplan.torch.optimizer(model := Net(), {"lr": 0.01})
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for step in range(at + 25):
                if step == at and dist.get_rank() == at % 2:
                    differ(optimizer.run)
                dist.barrier()
                before = dist.group.WORLD._get_sequence_number_for_group()
                train(model, optimizer, [step])
                assert dist.group.WORLD._get_sequence_number_for_group() == before
        return sum("different plans or histories" in str(each.message) for each in caught)

    assert told(lambda run: None, 30) == 0
    for at in (0, 11, 19):
        assert told(lambda run: run.scale(0.5, "head.bias"), at) == 1
        assert told(lambda run: run.change({"lr": 0.01, "schedule": {"hold": 99}}), at) == 1
        assert told(lambda run: run.advance(), at) == 1


def an_earlier_attempts_edits_are_not_replayed(folder):
    """A launcher's store outlives the processes, whose counters begin again."""
    path = folder / "elastic.yaml"
    for edited in (True, False):
        _ranks._made.clear()
        if dist.get_rank() == 0:
            path.write_text("lr: 0.01")
        dist.barrier()
        optimizer = lrplan.torch.optimizer(model := DDP(Net()), path, watch=True)
        dist.barrier()
        if edited and dist.get_rank() == 0:
            path.write_text("lr: 0.02")
            time.sleep(1)
        train_half(model, optimizer, range(25))
        assert len(optimizer.run.history) == edited


def checkpointed_job(folder, dies_at=None):
    model = sharded(Net())
    optimizer = lrplan.torch.optimizer(model, PLAN)
    if checkpoints := sorted(folder.glob("step-*")):
        load(model, optimizer, checkpoints[-1])
    for step in range(optimizer.run.step, 10):
        if step == dies_at:
            dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)
        train_half(model, optimizer, [step])
        if step == 1:
            optimizer.run.scale(0.5, "head.weight")
        if step in (2, 5):
            save(model, optimizer, folder / f"step-{step + 1}")
    return gathered(model)


def killed(folder):
    checkpointed_job(folder / "stopped", dies_at=5)


def a_killed_job_ends_as_one_that_never_stopped(folder):
    assert [path.name for path in (folder / "stopped").glob("step-*")] == ["step-3"]
    assert_same_weights(checkpointed_job(folder / "stopped"), checkpointed_job(folder / "whole"))


BOUND_EARLY = []


def bind_before_the_process_group_exists():
    for rule in ({"frozen_until": 1}, {"frozen": True}):
        model, plan = Net(), {"lr": 1, "rules": [{"match": "stem", **rule}]}
        BOUND_EARLY.append((model, lrplan.torch.optimizer(model, plan)))


def tune_finds_one_plan_for_all_ranks(folder):
    """Each rank has other data, and under FSDP2 other weights. Their batches make up the whole."""

    def tuned(model, share):
        def loss(step):
            return (model(share(batch(step))) - 1).square().mean()

        plan, keys = {"schedule": "cosine"}, {"total": 20, "budget": 2, "progress": False}
        return lrplan.torch.tune(model, plan, loss, range(20), **keys)

    single = tuned(Net(), lambda x: x)
    for model in (DDP(Net()), sharded(Net())):
        found = tuned(model, lambda x: x.chunk(2)[dist.get_rank()])
        assert_ranks_agree(found.plan.to_dict())
        assert found.plan.lr == close(single.plan.lr, rel=0.1)
        assert_same_weights(gathered(model), Net())
