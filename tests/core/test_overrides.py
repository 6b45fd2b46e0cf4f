"""`load(source, overrides)`, and files that are another system's."""

import copy
import json
import pickle
from fractions import Fraction

import numpy as np
import pytest
from helpers import refused, shapes

import lrplan
from lrplan import Plan, Rule, load

KEYS = {
    "optimizer": {"sgd": {"momentum": 0.9}},
    "lr": 0.1,
    "weight_decay": {"linear": {"start": 0.1}},
    "layer_decay": {"factor": 0.5, "layers": "blocks.*"},
    "schedule": [{"warmup": 500}, {"cosine": {"to": 0.1}}],
    "rules": [
        {"name": "backbone", "match": "body", "lr_mult": 0.1},
        {"kind": "bias", "wd_mult": 0},
        {"match": "layer.1", "schedule": "linear"},
    ],
}
WARMUP, COSINE = KEYS["schedule"]
BACKBONE, BIAS, LAYER = KEYS["rules"]


@pytest.fixture(params=["mapping", "plan", "objects", "yaml", "json", "toml"])
def source(request, tmp_path):
    plan = Plan(**KEYS)
    given = {"mapping": copy.deepcopy(KEYS), "plan": plan, "objects": plan._written()}
    if request.param in given:
        return given[request.param]
    plan.save(path := tmp_path / f"plan.{request.param}")
    return path


CASES = {
    "lr=3e-4": {"lr": 3e-4},
    " total = 3 epochs ": {"total": "3 epochs"},
    "rules.backbone.lr_mult=0.3": {"rules": [{**BACKBONE, "lr_mult": 0.3}, BIAS, LAYER]},
    "rules.0.frozen=true": {"rules": [{**BACKBONE, "frozen": True}, BIAS, LAYER]},
    "rules.0.frozen=false": {"rules": [{**BACKBONE, "frozen": False}, BIAS, LAYER]},
    "rules.bias.wd_mult=0.5": {"rules": [BACKBONE, {**BIAS, "wd_mult": 0.5}, LAYER]},
    "rules.1.kind=[bias, norm]": {"rules": [BACKBONE, {**BIAS, "kind": ["bias", "norm"]}, LAYER]},
    "rules.2.match=1.10": {"rules": [BACKBONE, BIAS, {**LAYER, "match": "1.10"}]},
    "rules.2.match=*.bias": {"rules": [BACKBONE, BIAS, {**LAYER, "match": "*.bias"}]},
    "rules.2.match='{q,k}_x'": {"rules": [BACKBONE, BIAS, {**LAYER, "match": "{q,k}_x"}]},
    "rules.layer.1.schedule.linear.to=0.5": {
        "rules": [BACKBONE, BIAS, {**LAYER, "schedule": {"linear": {"to": 0.5}}}]
    },
    "rules.backbone=null": {"rules": [BIAS, LAYER]},
    "schedule.warmup.length=2%": {"schedule": [{"warmup": "2%"}, COSINE]},
    "schedule.warmup=2%": {"schedule": [{"warmup": "2%"}, COSINE]},
    "schedule.0.length=2%": {"schedule": [{"warmup": "2%"}, COSINE]},
    "schedule.0.warmup.to=2": {"schedule": [{"warmup": {"length": 500, "to": 2}}, COSINE]},
    "schedule.Cosine=70": {"schedule": [WARMUP, {"cosine": {"length": 70, "to": 0.1}}]},
    "schedule.cosine={over: 9}": {"schedule": [WARMUP, {"cosine": {"over": 9}}]},
    "schedule.cosine.to=None": {"schedule": [WARMUP, "cosine"]},
    "schedule.1=linear": {"schedule": [WARMUP, "linear"]},
    "schedule.warmup=null": {"schedule": COSINE},
    "schedule=[{warmup: 5%}, linear]": {"schedule": [{"warmup": "5%"}, "linear"]},
    "weight_decay.linear.to=0.4": {"weight_decay": {"linear": {"start": 0.1, "to": 0.4}}},
    "weight_decay.0.start=0.4": {"weight_decay": {"linear": {"start": 0.4}}},
    "optimizer=adam": {"optimizer": "adam"},
    "optimizer.sgd.nesterov=true": {"optimizer": {"sgd": {"momentum": 0.9, "nesterov": True}}},
    "optimizer.momentum=0.5": {"optimizer": {"sgd": {"momentum": 0.5}}},
    "layer_decay=0.8": {"layer_decay": {"factor": 0.8, "layers": "blocks.*"}},
    "layer_decay=null": {"layer_decay": None},
    "plateau.patience=3": {"plateau": {"patience": 3}},
    "thaw.every=1 epoch": {"thaw": "1 epoch"},
    "on_load.rename.a.b=c.d": {"on_load": {"rename": {"a.b": "c.d"}}},
}


def test_a_path_sets_its_value_and_nothing_else(source):
    for override, changed in CASES.items():
        assert load(source, [override]) == Plan(**KEYS | changed), override
    assert load(source) == load(source, []) == load(source, {}) == Plan(**KEYS)


def test_a_mapping_may_hold_any_value_that_a_plan_takes(source):
    given = {"lr": np.float32(0.5), "schedule.1": lrplan.linear, "rules.0": Rule(lr=Fraction(1, 4))}
    changed = {"lr": 0.5, "schedule": [WARMUP, "linear"], "rules": [{"lr": 0.25}, BIAS, LAYER]}
    assert load(source, given) == Plan(**KEYS | changed)


@pytest.mark.parametrize(
    ("keys", "overrides", "changed"),
    [
        ({}, "lr=2", {"lr": 2}),
        ({"lr": None}, ["lr=3", "lr=2"], {"lr": 2}),
        ({}, ["optimizer.beta2=0.95"], {"optimizer": {"adamw": {"beta2": 0.95}}}),
        ({}, ["optimizer.sgd.momentum=0.5"], {"optimizer": {"sgd": {"momentum": 0.5}}}),
        (
            {"layer_decay": 0.5},
            ["layer_decay.after=fc"],
            {"layer_decay": {"factor": 0.5, "after": "fc"}},
        ),
        ({"trust": True}, ["trust.max=9"], {"trust": {"max": 9}}),
        (
            {"rules": {"name": "a", "lr": 1}},
            ["rules.a.lr=null", "rules.a.lr_mult=2"],
            {"rules": {"name": "a", "lr_mult": 2}},
        ),
        (
            {"rules": [{"match": "a", "lr": 1}, {"name": "a", "lr": 1}]},
            ["rules.a.lr=2"],
            {"rules": [{"match": "a", "lr": 1}, {"name": "a", "lr": 2}]},
        ),
        (
            {"schedule": {"repeat": {"phases": {"cosine": 5}}}},
            ["schedule.repeat.phases.cosine.length=7"],
            {"schedule": {"repeat": {"phases": {"cosine": 7}}}},
        ),
        (
            {"schedule": {"maximum": {"of": ["linear", 0]}}},
            ["schedule.maximum.of.1=0.2", "schedule.maximum.of.0.linear=9"],
            {"schedule": {"maximum": {"of": [{"linear": 9}, 0.2]}}},
        ),
        (
            {"lr": {"caffe.solver": {"base_lr": 1, "lr_policy": "fixed"}}},
            ["lr.caffe.solver.base_lr=2"],
            {"lr": {"caffe.solver": {"base_lr": 2, "lr_policy": "fixed"}}},
        ),
    ],
)
def test_paths_reach_through_shorthands_and_nested_parts(keys, overrides, changed):
    assert load({"lr": 1, **keys}, overrides) == Plan(**{"lr": 1, **changed})


@pytest.mark.parametrize(
    ("override", "parts"),
    [
        ("lr", ["path=value"]),
        (3, ["path=value"]),
        ("lr=", ["no value", "lr=null"]),
        ("=3", ["not a path"]),
        ("rules..lr=3", ["not a path"]),
        ("lr=fast", ["lr", "fast"]),
        ("lrr=1", ["lrr", '"lr"']),
        ("lr.cosine.to=1", ["0.1 is no schedule"]),
        ("rules.backbon.lr_mult=1", ['"backbone"', "1 (bias)"]),
        ("rules.3.lr_mult=1", ["no rule", "2 (layer.1)"]),
        ("rules.-1.lr_mult=1", ["no rule"]),
        ("rules.backbone.lr=1", ["both"]),
        ("rules.backbone.lr_mult.x=1", ['has no "x"']),
        ("rules.0.schedule.warmup=1", ["no schedule is set"]),
        ("schedule.linear.to=1", ["no phase", "0 (warmup), 1 (cosine)"]),
        ("schedule.cosine.too=1", ["too", '"to"']),
        ("schedule=[cosine", ['override "schedule"']),
        ("optimizer.adam.eps=1", ["is sgd", "optimizer=adam"]),
    ],
)
def test_mistakes(override, parts):
    with refused(*parts):
        load(KEYS, [override])


def test_a_name_that_several_share_is_refused():
    with refused("could be 2 phases", "0 or 1"):
        load({"lr": 1, "schedule": [{"linear": 5}, "linear"]}, ["schedule.linear.to=1"])
    with refused("could be 2 rules"):
        load({"lr": 1, "rules": [{"name": "1"}, {"name": "b"}]}, ["rules.1.lr=1"])
    with refused("cannot hold"):
        load(KEYS, {"schedule": lambda step: 1})


def test_a_mistake_is_laid_to_the_override_or_to_the_line_also_in_a_pickle(tmp_path):
    (path := tmp_path / "plan.yaml").write_text("lr: 1\nrules:\n  - {match: head, lr_mult: 2}\n")
    with refused("plan.yaml with lr=-1: lr"):
        load(path, ["lr=-1"])
    with refused("plan.yaml:3"):
        lrplan.Run(load(path, ["lr=2"]), shapes("w"))
    plan = pickle.loads(pickle.dumps(load(path, ["rules.0.match=neck"])))
    with refused("plan.yaml with rules.0.match=neck: rule 1"):
        lrplan.Run(plan, shapes("head.w"))


@pytest.mark.parametrize(
    ("system", "keys"),
    [
        ("DeepSpeed", {"train_batch_size": 8, "zero_optimization": {"stage": 2}}),
        ("DeepSpeed", {"optimizer": {"type": "AdamW", "params": {"lr": "auto"}}}),
        ("mmengine", {"optim_wrapper": {"optimizer": {"type": "SGD", "lr": 0.1}}}),
        ("Trainer", {"learning_rate": 1e-4, "lr_scheduler_type": "cosine", "weight_decay": 0.1}),
        ("timm", {"lr": 0.1, "opt": "sgd", "sched": "cosine"}),
    ],
)
def test_another_systems_config_is_named_as_such(system, keys, tmp_path):
    (path := tmp_path / "config.json").write_text(json.dumps(keys))
    for source in (keys, path):
        with refused(system, "not a plan", "plan_of"):
            load(source)


def test_another_systems_file_is_named_by_its_ending():
    with refused("mmengine", "plan_of"):
        load("configs/resnet50_8xb32_in1k.py")
    with refused("Trainer", "plan_of"):
        load("checkpoint-500/training_args.bin")


def test_one_stray_key_in_a_plan_is_only_an_unknown_key():
    with refused("warmup_ratio", "unknown key"):
        load({"lr": 1, "warmup_ratio": 0.1})


@pytest.mark.parametrize("keys", [{}, {"trust": False}, {"trust": True}])
def test_removing_an_option_does_not_switch_its_feature_on(keys):
    keys = {"lr": 0.1, "optimizer": "sgd", **keys}
    assert load(keys, ["trust.max=null", "plateau.cooldown=null"]) == load(keys)


@pytest.mark.parametrize(
    ("own", "others"), [("muon", []), ("adamw", [{"role": "hidden", "optimizer": "muon"}])]
)
def test_an_option_for_a_rule_must_name_its_optimizer_among_several(own, others):
    keys = {"lr": 1, "optimizer": own, "rules": [{"kind": "embedding", "lr_mult": 2}, *others]}
    with refused("names no optimizer", "optimizer.adamw.eps"):
        load(keys, ["rules.embedding.optimizer.eps=1e-10"])
    named = load(keys, ["rules.embedding.optimizer.adamw.eps=1e-10"])
    alone = load({"lr": 1, "rules": keys["rules"][:1]}, ["rules.embedding.optimizer.eps=1e-10"])
    assert named.rules[0] == alone.rules[0]
