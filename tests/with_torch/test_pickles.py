"""Pickles and copies of plans, runs and whole optimizers."""

import io
import pickle
import subprocess
import sys

import pytest
import torch
from helpers import ROOT, refused
from scripted import Sawtooth
from torch_helpers import Net, on_disk, train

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
