"""Pickles and copies of plans, runs and whole optimizers."""

import copy
import io
import pickle
import subprocess
import sys

import pytest
import torch
from helpers import ROOT, refused
from scripted import Sawtooth
from torch.distributed.algorithms._checkpoint import checkpoint_wrapper as wrapping
from torch_helpers import Net, assert_same_weights, on_disk, train

import lrplan.torch

PLAN = lrplan.Plan(
    lr=0.1,
    schedule=[lrplan.warmup(2), Sawtooth(period="10%")],
    trust={"max": float("inf")},
    rules=[{"match": "stem", "frozen_until": 4}],
)


def classes_in(thing):
    found = set()

    class Listing(pickle.Unpickler):
        def find_class(self, module, name):
            found.add(f"{module}.{name}")
            return super().find_class(module, name)

    Listing(io.BytesIO(pickle.dumps(thing))).load()
    return {name.rpartition(".")[2] for name in found if name.startswith(("lrplan", "scripted"))}


def test_pickles_name_no_class_of_the_core(tmp_path):
    PLAN.save(tmp_path / "plan.yaml")
    optimizer = lrplan.torch.optimizer(model := Net(), tmp_path / "plan.yaml", 50, watch=True)
    train(model, optimizer, range(2))
    optimizer.run.scale(0.5, "head")
    assert classes_in(PLAN) == {"Plan", "Sawtooth"}
    assert classes_in(optimizer.run) == {"Run", "Plan", "Sawtooth"}
    assert classes_in(optimizer) == {"_blank", "Run", "Plan", "Sawtooth"}


def test_plans_and_rules_load_with_weights_only(tmp_path):
    PLAN.save(tmp_path / "plan.yaml")
    saved = {"plan": lrplan.load(tmp_path / "plan.yaml"), "rules": list(PLAN.rules)}
    loaded = on_disk(saved)
    assert loaded == saved
    with refused("plan.yaml:", "matches no parameter"):
        lrplan.Run(loaded["plan"], {"w": ()}, 50)


@pytest.mark.parametrize("imports", ["torch, scripted", "scripted, lrplan.torch, torch"])
def test_they_load_so_in_a_new_process(tmp_path, imports):
    torch.save(PLAN, path := tmp_path / "plan.pt")
    code = f"import {imports}; assert torch.load({str(path)!r}, weights_only=True).lr == 0.1"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT / "tests", check=True)


def test_a_pickle_imports_the_module_of_its_curves(tmp_path):
    (path := tmp_path / "run.pkl").write_bytes(
        pickle.dumps(lrplan.Run(PLAN, {"stem": (), "w": ()}, 50))
    )
    code = f"import pickle; assert pickle.load(open({str(path)!r}, 'rb')).total == 50"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT / "tests", check=True)


copies = pytest.mark.parametrize(
    "copied",
    [
        copy.deepcopy,
        lambda pair: copy.deepcopy(pair[::-1])[::-1],
        lambda pair: pickle.loads(pickle.dumps(pair)),
    ],
    ids=["deepcopy", "optimizer first", "pickle"],
)
THAWING = {"lr": 0.1, "rules": [{"match": "stem", "frozen_until": 4}]}


@copies
@pytest.mark.parametrize("bound", [lambda model: model, lambda model: {"net.inner": model}])
def test_a_copy_leaves_no_mark_on_what_it_thawed(copied, bound):
    optimizer = lrplan.torch.optimizer(bound(model := Net()), THAWING)
    model, optimizer = copied((model, optimizer))
    train(model, optimizer, range(6))
    model.stem.requires_grad_(False)
    assert lrplan.torch.optimizer(model, {"lr": 0.1}).run.lr("stem") == 0


@copies
def test_a_copy_trains_blocks_under_reentrant_checkpointing(copied):
    model = Net()
    reentrant = wrapping.CheckpointImpl.REENTRANT
    model.blocks = wrapping.checkpoint_wrapper(model.blocks, checkpoint_impl=reentrant)
    train(model, optimizer := lrplan.torch.optimizer(model, THAWING), [0])
    twin = copied((model, optimizer))
    for pair in ((model, optimizer), twin):
        train(*pair, range(1, 3))
        pair[1].run.scale(0.5, "head")
        train(*pair, range(3, 6))
    assert_same_weights(model, twin[0])
