"""`plan_of` on other people's schedulers, groups and trainers."""

import copy
import warnings

import pytest
import timm
import torch
import transformers
from helpers import refused
from peers import schedulers
from timm.optim import create_optimizer_v2
from timm.scheduler import create_scheduler_v2
from torch.optim import lr_scheduler

import lrplan.torch
import lrplan.transformers
from lrplan.torch import compare, plan_of


@pytest.mark.parametrize("name", schedulers.BUILDERS)
def test_every_scheduler_is_exact(name):
    results = {seed: schedulers.check(name, seed) for seed in range(25)}
    assert {seed: str(r) for seed, r in results.items() if not isinstance(r, lrplan.Plan)} == {}
    assert max(len(plan.schedule or ()) for plan in results.values()) <= 8


def test_no_scheduler_is_left_out():
    assert set(lr_scheduler.__all__) - {"LRScheduler"} <= schedulers.BY_A_METRIC | {
        *schedulers.TORCH
    }


def vit(**options):
    torch.manual_seed(0)
    sizes = {"img_size": 8, "patch_size": 4, "embed_dim": 8, "num_heads": 2, "num_classes": 3}
    return timm.models.VisionTransformer(**sizes | options).double()


def update(model, optimizer, step):
    images = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(step)).double()
    (model(images) - 1).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


@pytest.mark.parametrize("step_on_epochs", [True, False])
@pytest.mark.parametrize(
    ("opt", "sched"), [("adamw", "cosine"), ("sgd", "step"), ("adam", "tanh"), ("lamb", "poly")]
)
def test_timms_pair_becomes_a_short_plan_that_trains_alike(opt, sched, step_on_epochs, tmp_path):
    def build(model):
        return create_optimizer_v2(model, opt, lr=1e-2, weight_decay=0.05, layer_decay=0.75)

    model, twin, start = vit(depth=4), vit(depth=4), vit(depth=4)
    optimizer, units = build(model), {"updates_per_epoch": 3}
    options = {"warmup_epochs": 2, "min_lr": 1e-4, "cooldown_epochs": 1, "decay_epochs": 2}
    scheduler, epochs = create_scheduler_v2(
        optimizer, sched, 9, step_on_epochs=step_on_epochs, **options, **units
    )
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        plan = plan_of(optimizer, model, scheduler, total=f"{epochs} epochs", **units)
    assert ["attach" in str(each.message) for each in told] == [True] * (opt == "lamb")
    plan.save(path := tmp_path / "plan.yaml")
    assert len(path.read_text().splitlines()) < 20
    assert (plan.layer_decay.factor, len(plan.rules)) == (0.75, 2)
    if opt == "lamb":
        planned = lrplan.torch.attach(build(twin), twin, path, **units)
    else:
        planned = lrplan.torch.optimizer(twin, path, **units)
    for step in range(3 * epochs):
        update(model, optimizer, step)
        update(twin, planned, step)
        scheduler.step_update(step + 1)
        if step % 3 == 2:
            scheduler.step(step // 3 + 1)
    # Adam makes much of the rounding in a gradient that is truly 0, as that of the keys' bias.
    torch.testing.assert_close(twin.state_dict(), model.state_dict(), rtol=0, atol=1e-8)
    assert (model.cls_token - start.cls_token).abs().max() > 1e-7


@pytest.mark.parametrize(
    "name",
    [
        "vit_base_patch16_224",
        "deit3_small_patch16_224",
        "beit_base_patch16_224",
        "eva02_tiny_patch14_224",
        "swin_tiny_patch4_window7_224",
        "convnext_tiny",
        "resnet50",
        "efficientnet_b0",
        "mixer_b16_224",
        "maxvit_tiny_tf_224",
    ],
)
def test_timms_layer_decay_becomes_a_few_rules(name):
    with torch.device("meta"):
        model = timm.create_model(name)
    optimizer = create_optimizer_v2(model, "adamw", lr=1e-3, weight_decay=0.05, layer_decay=0.75)
    scheduler, _ = create_scheduler_v2(optimizer, num_epochs=20, warmup_epochs=2)
    plan = plan_of(optimizer, model, scheduler, updates_per_epoch=2)
    run = lrplan.torch.optimizer(model, plan, updates_per_epoch=2).run
    scheduler.step(7)
    groups = {id(p): group for group in optimizer.param_groups for p in group["params"]}
    for key, p in model.named_parameters():
        assert run.lr(key, 14) == pytest.approx(groups[id(p)]["lr"], rel=1e-6)
    assert plan.layer_decay.factor == 0.75
    assert len(plan.rules) <= 3


def test_timms_noise_is_refused():
    optimizer = create_optimizer_v2(model := vit(depth=1), "adamw", lr=1e-3)
    scheduler, _ = create_scheduler_v2(optimizer, num_epochs=4, noise=[0.5, 0.9])
    with refused("noise", "step 2"):
        plan_of(optimizer, model, scheduler, updates_per_epoch=2)
    plan = {"lr": 1e-3, "schedule": {"cosine": {"stair": 2}}}
    assert "update 4," in compare(optimizer, model, plan, scheduler, updates_per_epoch=2)


def test_timms_scheduler_is_not_taken_to_count_updates_unasked():
    optimizer = create_optimizer_v2(model := vit(depth=1), "adamw", lr=1e-3)
    scheduler, _ = create_scheduler_v2(optimizer, num_epochs=40)
    with refused("counts epochs", "updates_per_epoch"):
        plan_of(optimizer, model, scheduler, total=4000)
    scheduler.step(7)
    plan = plan_of(optimizer, model, scheduler, interval="update")
    assert (plan.total.amount, plan.to_dict()["schedule"]) == (40, "cosine")


def test_an_lr_scale_that_no_scheduler_applies_is_pointed_out():
    optimizer = create_optimizer_v2(model := vit(depth=3), "adamw", lr=1e-3, layer_decay=0.5)
    with pytest.warns(UserWarning, match="lr_scale"):
        plan = plan_of(optimizer, model, lr_scheduler.CosineAnnealingLR(optimizer, 10))
    assert plan.layer_decay is None


@pytest.mark.filterwarnings("ignore:PlateauLRScheduler is deprecated")
def test_timms_plateau():
    optimizer = create_optimizer_v2(model := vit(depth=1), "sgd", lr=0.1)
    options = {"warmup_epochs": 2, "patience_epochs": 1, "decay_rate": 0.5, "min_lr": 0.01}
    scheduler, _ = create_scheduler_v2(optimizer, "plateau", **options)
    with pytest.warns(UserWarning, match="first 2 epochs"):
        plan = plan_of(optimizer, model, scheduler, updates_per_epoch=1)
    run = lrplan.torch.optimizer(model, plan, updates_per_epoch=1).run
    for epoch in range(1, 16):
        run.advance()
        scheduler.step(epoch, 0.5)
        if epoch > 2:
            run.observe(0.5)
        assert run.lr("cls_token") == pytest.approx(optimizer.param_groups[0]["lr"])
    assert run.lr("cls_token") == pytest.approx(0.01)


def test_a_scheduler_that_follows_a_metric_in_its_own_way_is_refused():
    optimizer = torch.optim.SGD((model := vit(depth=1)).parameters(), 0.1)
    with refused("GreedyLR", "metrics"):
        plan_of(optimizer, model, transformers.get_scheduler("greedy", optimizer), total=10)


SIZES = {"vocab_size": 16, "hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
MODELS = {
    "bert": lambda: transformers.BertForMaskedLM(
        transformers.BertConfig(**SIZES, intermediate_size=8)
    ),
    "llama": lambda: transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**SIZES, intermediate_size=8)
    ),
    "gpt2": lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config(**SIZES)),
}


@pytest.mark.parametrize(
    ("name", "kind"), [("bert", "linear"), ("llama", "cosine"), ("gpt2", "polynomial")]
)
def test_a_stock_trainers_pair_becomes_a_plan_that_trains_alike(name, kind, tmp_path):
    def trainer_of(model):
        arguments = transformers.TrainingArguments(
            tmp_path,
            max_steps=12,
            warmup_steps=3,
            learning_rate=1e-2,
            weight_decay=0.1,
            adam_beta2=0.95,
            lr_scheduler_type=kind,
            per_device_train_batch_size=2,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
            use_cpu=True,
        )
        rows = torch.randint(16, (8, 4), generator=torch.Generator().manual_seed(0))
        data = [{"input_ids": row, "labels": row} for row in rows]
        return transformers.Trainer(model, arguments, train_dataset=data)

    torch.manual_seed(0)
    model = MODELS[name]().double()
    twin, stock = copy.deepcopy(model), trainer_of(model)
    stock.create_optimizer_and_scheduler(12)
    plan = plan_of(stock.optimizer, model, stock.lr_scheduler)
    [rule] = plan.to_dict()["rules"]
    assert rule == {"kind": "norm" if name == "llama" else ["norm", "bias"], "wd_mult": 0}
    stock.train()
    assert plan_of(stock.optimizer, model, stock.lr_scheduler) == plan
    with pytest.warns(UserWarning, match="overrides these training arguments"):
        lrplan.transformers.attach(planned := trainer_of(twin), plan)
    planned.train()
    torch.testing.assert_close(twin.state_dict(), model.state_dict(), rtol=0, atol=1e-7)
