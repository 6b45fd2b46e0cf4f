"""Each recipe, at every update, against the formula of the source that it names."""

import math

import numpy as np
import peft.optimizers
import pytest
import torch
import transformers
from helpers import ROOT, blocks, close, shapes
from torch import nn

import lrplan.torch
from lrplan import Run, load

RECIPES = ROOT / "examples/recipes"
VIT = {
    "cls_token": (1, 1, 4),
    "pos_embed": (1, 5, 4),
    "patch_embed.proj.weight": (4, 3, 2, 2),
    **shapes("patch_embed.proj.bias", *blocks(12), "fc_norm.weight", "head.weight", "head.bias"),
}
LAYERS = shapes("embed.weight", "fc.weight", "fc.bias", "norm.weight")


def bound(name, model, total=None, **units):
    return Run(RECIPES / f"{name}.yaml", model, total, **units)


def check(run, formula, names, steps=None, rel=1e-9):
    """`formula(name, step)` gives the rate and the decay."""
    for name in names:
        for step in steps or range(run.total):
            found = (run.lr(name, step), run.weight_decay(name, step))
            assert found == close(formula(name, step), rel), (name, step)


def half_cosine(start, end, done):
    return end + (start - end) * (1 + math.cos(math.pi * done)) / 2


@pytest.mark.parametrize("path", sorted(RECIPES.glob("*.yaml")), ids=lambda path: path.stem)
def test_each_recipe_names_its_source_and_has_a_test(path):
    assert "# Source: " in path.read_text(encoding="utf-8")
    assert f"test_{path.stem}" in globals()


def test_bert_lamb():
    def formula(name, step):
        rate = 5e-3 * (step / 100 if step < 100 else 1 - step / 500)
        return rate, 0 if "norm" in name or "bias" in name else 0.01

    check(run := bound("bert_lamb", LAYERS, 500), formula, LAYERS)
    assert ["\n  trust" in run.explain(name) for name in LAYERS] == [True, True, False, False]


def test_detr():
    def stage():
        return nn.Sequential(nn.ModuleDict({"conv1": nn.Conv2d(1, 1, 1), "bn1": nn.BatchNorm2d(1)}))

    body = nn.ModuleDict({**stage()[0], **{f"layer{number}": stage() for number in (1, 2, 3, 4)}})
    position = nn.ModuleDict({"row_embed": nn.Embedding(2, 2)})
    backbone = nn.Sequential(nn.ModuleDict({"body": body}), position)
    model = nn.ModuleDict({"backbone": backbone, "norm": nn.LayerNorm(2), "head": nn.Linear(2, 2)})

    def formula(name, step):
        is_early = "body" in name and not any(f"layer{number}" in name for number in (2, 3, 4))
        if is_early or "bn" in name:
            return 0, 0
        return (1e-5 if "backbone" in name else 1e-4) * 0.1 ** (step // 200), 1e-4

    optimizer = lrplan.torch.optimizer(model, RECIPES / "detr.yaml", updates_per_epoch=1)
    check(optimizer.run, formula, dict(model.named_parameters()))
    model.train()
    body.layer3[0].bn1(torch.randn(2, 1, 2, 2))
    assert body.layer3[0].bn1.running_mean == 0


def test_dino():
    model = shapes("fc.weight", "fc.bias", "norm.weight", "head.last_layer.weight_v")
    model |= {"cls_token": (1, 1, 4), "gamma": (4,)}
    warmup = np.linspace(0, 5e-4 * 1024 / 256, 100)

    def formula(name, step):
        if "last_layer" in name and step < 10:
            return 0, 0
        rate = warmup[step] if step < 100 else half_cosine(warmup[-1], 1e-6, (step - 100) / 900)
        return rate, 0 if len(model[name]) == 1 else half_cosine(0.04, 0.4, step / 1000)

    run = bound("dino", model, updates_per_epoch=10)
    check(run, formula, model, range(100, 1000))
    warmup *= 99 / 100  # as the recipe says, its warmup takes one update more
    check(run, formula, model, range(100))


@pytest.mark.parametrize("use_dora", [False, True])
def test_lora_plus(use_dora):
    """PEFT carries the authors' function."""
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 8}
    base = transformers.LlamaModel(transformers.LlamaConfig(num_hidden_layers=1, **sizes))
    config = peft.LoraConfig(target_modules=["q_proj"], use_dora=use_dora, modules_to_save=["norm"])
    model = peft.get_peft_model(base, config)
    theirs = peft.optimizers.create_loraplus_optimizer(
        model, torch.optim.AdamW, lr=5e-5, loraplus_lr_ratio=16
    )
    rates = {id(p): group["lr"] for group in theirs.param_groups for p in group["params"]}
    run = lrplan.torch.optimizer(model, RECIPES / "lora_plus.yaml", 100).run
    expected = {name: rates.get(id(p), 0) for name, p in model.named_parameters()}
    assert {name: run.lr(name, 2) for name in expected} == close(expected)
    assert any("magnitude" in name for name in expected) == use_dora
    names = shapes("embed.lora_embedding_A.default", "embed.lora_embedding_B.default", "lora_B.w")
    assert bound("lora_plus", names, 100).lr("embed", 2) == close(1e-6)


def test_mae():
    def formula(name, step):
        epoch, peak = step / 4, 5e-4 * 1024 / 256
        rate = peak * epoch / 5 if epoch < 5 else half_cosine(peak, 1e-6, (epoch - 5) / 95)
        layer = 0 if name.startswith(("cls", "pos", "patch")) else 13
        layer = int(name.split(".")[1]) + 1 if name.startswith("blocks") else layer
        is_spared = len(VIT[name]) == 1 or name in ("cls_token", "pos_embed")
        return rate * 0.65 ** (13 - layer), 0 if is_spared else 0.05

    check(bound("mae", VIT, updates_per_epoch=4), formula, VIT)


def test_one_cycle():
    stock = torch.optim.SGD(nn.Linear(1, 1).parameters(), momentum=0.9)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(stock, 0.1, 101, pct_start=31 / 101)
    ours = lrplan.torch.optimizer(nn.Linear(1, 1), RECIPES / "one_cycle.yaml", 100)
    for _ in range(100):
        for key in ("lr", "momentum"):
            assert ours.param_groups[0][key] == close(stock.param_groups[0][key])
        ours.run.advance()
        stock.step()
        scheduler.step()


def test_resnet():
    run = bound("resnet", LAYERS, updates_per_epoch=3)
    check(run, lambda name, step: (0.1 * 0.1 ** (step // 3 // 30), 1e-4), LAYERS)
    assert run.total == 270


def test_simclr():
    def formula(name, step):
        peak = 0.3 * 4096 / 256
        rate = peak * step / 30 if step < 30 else half_cosine(peak, 0, (step - 30) / 270)
        return rate, 0 if "norm" in name or "bias" in name else 1e-6

    check(bound("simclr", LAYERS, updates_per_epoch=3), formula, LAYERS)


def test_simclrs_update_is_that_of_its_lars():
    layer = nn.Linear(3, 2).double()
    plan = load(RECIPES / "simclr.yaml").replace(schedule=None, weight_decay=0.1)
    optimizer = lrplan.torch.optimizer(layer, plan, updates_per_epoch=1)
    weights = {name: p.detach().clone() for name, p in layer.named_parameters()}
    velocities = dict.fromkeys(weights, 0)
    for _ in range(3):
        for name, weight in weights.items():
            getattr(layer, name).grad = grad = torch.randn_like(weight)
            ratio = 1
            if name != "bias":
                grad = grad + 0.1 * weight
                ratio = 0.001 * weight.norm() / grad.norm()
            velocities[name] = 0.9 * velocities[name] + 4.8 * ratio * grad
            weight -= velocities[name]
        optimizer.step()
    torch.testing.assert_close(dict(layer.state_dict()), weights)


def test_transformer():
    def formula(name, step):
        noam = 5000 * 512**-0.5 * min((step + 1) * 4000**-1.5, (step + 1) ** -0.5)
        return noam * 0.002 * 0.1, 0

    check(bound("transformer", LAYERS), formula, LAYERS, [*range(0, 100_000, 333), 3999, 4000])


def test_ulmfit():
    layers = ["embed.weight", *(f"rnns.{index}.fc.weight" for index in range(3)), "head.weight"]

    def formula(name, step):
        stage, above = min(step // 24, 2), 4 - layers.index(name)
        if stage < min(above, 2):
            return 0, 0
        done, (length, cut) = step - 24 * stage, (24, 24 // 3) if stage < 2 else (192, 192 // 8)
        height = done / cut if done <= cut else 1 - (done - cut) / (length - cut)
        return 0.01 / 2.6**above * (1 + 7 * height) / 8, 1e-6

    check(bound("ulmfit", shapes(*layers), updates_per_epoch=24), formula, layers)


def test_warmup_stable_decay():
    def formula(name, step):
        if step < 20:
            factor = step / 20 + (1 - step / 20) / 100
        else:
            factor = 1 - math.sqrt(max(step - 1600, 0) / 400)
        return 1e-3 * factor, 0.1 if name == "fc.weight" else 0

    check(bound("warmup_stable_decay", LAYERS, tokens_per_update=1e7), formula, LAYERS)
