import copy
import math
import pickle
import weakref

import pytest
import torch
from helpers import close, one_warning, refused
from omegaconf import OmegaConf
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    CheckpointImpl,
    checkpoint_wrapper,
)
from torch_helpers import Net, assert_same_weights, loss, moves, ones, train

import lrplan.torch
from lrplan import Plan

PLAN = Plan(
    lr=0.01,
    weight_decay=0.1,
    schedule=[{"warmup": 4}, "cosine"],
    layer_decay=0.5,
    rules=[{"kind": ["bias", "norm"], "wd_mult": 0}],
)
SGD = Plan(optimizer="sgd", lr=0.1)
THAWING = Plan(lr=0.01, rules=[{"match": "stem", "frozen_until": 2}])


@pytest.mark.parametrize(
    ("name", "stock", "options"),
    [
        ({"sgd": {"momentum": 0.9}}, torch.optim.SGD, {"momentum": 0.9, "fused": True}),
        ("adam", torch.optim.Adam, {"fused": True}),
        ("amsgrad", torch.optim.Adam, {"amsgrad": True, "fused": True}),
        ("adamw", torch.optim.AdamW, {"fused": True}),
        ("rmsprop", torch.optim.RMSprop, {}),
    ],
)
def test_weights_equal_those_from_hand_built_groups(name, stock, options):
    ours, theirs = Net(), Net()
    optimizer = lrplan.torch.optimizer(ours, PLAN.replace(optimizer=name), total=20)
    scales = {"stem": 0.125, "blocks.0": 0.25, "blocks.1": 0.5, "head": 1}
    groups = [
        {"params": [param], "lr": 0.01 * scale, "weight_decay": 0.1 * (param.ndim > 1)}
        for prefix, scale in scales.items()
        for param in theirs.get_submodule(prefix).parameters()
    ]
    by_hand = stock(groups, **options)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        by_hand, lambda s: (s + 1) / 4 if s < 4 else (1 + math.cos(math.pi * (s - 4) / 16)) / 2
    )
    train(ours, optimizer, range(20))
    train(theirs, by_hand, range(20), scheduler.step)
    assert isinstance(optimizer, stock)
    assert_same_weights(ours, theirs)


def test_a_hydra_config_is_a_plan():
    config = OmegaConf.create({"lr": 0.1, "rules": [{"match": ["a"], "lr": "${lr}", "name": "x"}]})
    assert lrplan.torch.optimizer(ones("a"), config).run.rates() == {"x": 0.1}


def test_parameters_need_names():
    with refused("no names"):
        lrplan.torch.optimizer(Net().parameters(), SGD)
    assert lrplan.torch.optimizer(Net().named_parameters(), SGD).run.lr("head.bias") == 0.1
    assert lrplan.torch.optimizer({"net": Net(), **ones("t")}, SGD).run.lr("net.head.bias") == 0.1


def test_kinds_come_from_the_layers_type():
    model = nn.ModuleDict(
        {"a": nn.GroupNorm(1, 2), "b": nn.Embedding(2, 2), "norm": nn.Linear(2, 2)}
    )
    rules = [
        {"kind": kind, "lr": lr}
        for lr, kind in enumerate(["norm", "embedding", "matrix", "bias"], 1)
    ]
    run = lrplan.torch.optimizer(model, {"lr": 9, "rules": rules}).run
    assert [run.lr(name) for name, _ in model.named_parameters()] == [1, 1, 2, 3, 4]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda m: checkpoint_wrapper(torch.compile(m)),
        lambda m: torch.compile(checkpoint_wrapper(m)),
    ],
)
def test_wrappers_leave_no_trace_in_names(wrap):
    model = nn.ModuleDict(
        {"layers": nn.ModuleList([wrap(nn.Linear(1, 1))]), "module": nn.Linear(1, 1)}
    )
    rules = [{"match": "^layers.0.weight", "lr": 2}, {"match": "^module.bias", "lr": 3}]
    run = lrplan.torch.optimizer(nn.DataParallel(model), {"lr": 1, "rules": rules}).run
    assert sorted(run.rates().values()) == [1, 2, 3]


def test_a_tied_weight_is_updated_once():
    model = nn.ModuleDict(
        {"embed": nn.Embedding(1, 1), "lm_head": nn.Linear(1, 1, bias=False)}
    ).double()
    model.lm_head.weight = model.embed.weight
    optimizer = lrplan.torch.optimizer(
        model, SGD.replace(rules=[{"match": "lm_head", "lr_mult": 0.1}])
    )
    assert moves({"w": model.embed.weight}, optimizer) == close({"w": 0.01})


def test_what_the_user_froze_makes_no_group():
    params = ones("base", "lora")
    params["base"].requires_grad_(False)
    rules = [{"match": "base", "lr": 1e-5}, {"match": "lora", "lr": 5e-4, "name": "adapter"}]
    with one_warning("lr in vain", category=UserWarning):
        optimizer = lrplan.torch.optimizer(params, SGD.replace(rules=rules))
    assert [(g["name"], g["lr"]) for g in optimizer.param_groups] == [("adapter", 5e-4)]
    assert moves(params, optimizer) == close({"base": 0, "lora": 5e-4})
    params["base"].requires_grad_(True)
    with one_warning('"base"', "not trained", category=UserWarning):
        moves(params, optimizer)
        moves(params, optimizer)


def test_a_frozen_layer_costs_no_backward_pass_until_it_thaws():
    model = Net()
    optimizer = lrplan.torch.optimizer(model, THAWING)
    for step in range(3):
        loss(model, step).backward()
        assert (model.stem.weight.grad is None, model.stem.weight in optimizer.state) == (
            step < 2,
            False,
        )
        assert model.stem.weight.requires_grad == (step == 2)
        optimizer.step()
        optimizer.zero_grad()
    assert optimizer.state[model.stem.weight]["step"] == 1


def test_a_frozen_layer_has_no_share_in_the_clipped_norm_even_if_it_gets_gradients():
    model = Net()
    optimizer = lrplan.torch.optimizer(model, THAWING)
    model.requires_grad_(True)  # as a GAN's loop does
    loss(model, 0).backward()
    trained = [p.grad for name, p in model.named_parameters() if not name.startswith("stem")]
    assert nn.utils.clip_grad_norm_(model.parameters(), 1e9) == nn.utils.get_total_norm(trained)
    optimizer.step()
    assert_same_weights(model.stem, Net().stem)


def test_reentrant_checkpointing_still_trains_what_follows_a_frozen_layer():
    model = Net()
    model.blocks = checkpoint_wrapper(model.blocks, CheckpointImpl.REENTRANT)
    train(model, lrplan.torch.optimizer(model, THAWING), [0])
    assert not torch.equal(model.blocks[0].fc.weight, Net().blocks[0].fc.weight)


def test_a_run_that_begins_with_everything_frozen_reaches_its_thaw():
    model = Net()
    train(
        model, lrplan.torch.optimizer(model, {"lr": 0.1, "rules": [{"frozen_until": 2}]}), range(3)
    )
    assert not torch.equal(model.head.bias, Net().head.bias)


@pytest.mark.parametrize("copied", [lambda model: model, copy.deepcopy])
def test_a_later_plan_thaws_what_a_plan_froze_but_not_what_the_user_did(copied):
    model = Net()
    model.head.bias.requires_grad_(False)
    lrplan.torch.optimizer(model, SGD.replace(rules=[{"match": "stem", "frozen": True}]))
    model = copied(model)
    train(model, lrplan.torch.optimizer(model, SGD), [0])
    assert not torch.equal(model.stem.weight, Net().stem.weight)
    assert not model.head.bias.requires_grad


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda pair: pickle.loads(pickle.dumps(pair))])
@pytest.mark.parametrize("name", ["adamw", "lamb"])
def test_a_copy_trains_on_as_the_original_does(clone, name):
    model = Net()
    optimizer = lrplan.torch.optimizer(
        model, PLAN.replace(optimizer=name, rules=THAWING.rules), total=9
    )
    train(model, optimizer, [0])
    twin, twins = clone((model, optimizer))
    for each, its in ((model, optimizer), (twin, twins)):
        its.run.scale(0.5, "fc")
        train(each, its, range(1, 6))
    assert_same_weights(model, twin)
    assert twins.run.step == optimizer.run.step == 6


@pytest.mark.parametrize("key", ["lr", "weight_decay"])
def test_a_write_behind_the_plans_back_is_refused(key):
    optimizer = lrplan.torch.optimizer(params := ones("w"), SGD)
    optimizer.param_groups[0][key] = 0.5
    with refused(f'group["{key}"]', "run.change"):
        moves(params, optimizer)
    assert (params["w"].item(), optimizer.run.step) == (1, 0)


def test_such_a_write_is_reported_even_if_the_run_has_overwritten_it():
    optimizer = lrplan.torch.optimizer(params := ones("w"), SGD)
    optimizer.param_groups[0]["lr"] = 0.5
    optimizer.run.scale(2)
    with refused("behind"):
        moves(params, optimizer)
    assert moves(params, optimizer) == close({"w": 0.2})


@pytest.mark.parametrize("name", ["adamw", "lamb", {"sgd": {"momentum": 0.9}}, "lars"], ids=str)
def test_a_model_may_change_its_memory_format_between_updates(name):
    def trained(formats):
        torch.manual_seed(0)
        model, images = nn.Conv2d(3, 4, 3), torch.randn(1, 3, 5, 5)
        optimizer = lrplan.torch.optimizer(model, {"optimizer": name, "lr": 0.01})
        for layout in formats:
            model.to(memory_format=layout)(images).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return model

    plain, last = torch.contiguous_format, torch.channels_last
    assert_same_weights(trained([last, plain, last]), trained([plain] * 3), 1e-6)


def test_a_scheduler_or_a_hook_that_writes_the_rate_is_refused():
    optimizer = lrplan.torch.optimizer(params := ones("w"), SGD)
    torch.optim.lr_scheduler.LinearLR(optimizer)
    with refused("scheduler", "set_lr"):
        moves(params, optimizer)
    optimizer.register_step_pre_hook(lambda o, *_: o.param_groups[0].update(lr=5))
    with refused("set_lr"):
        moves(params, optimizer)


@pytest.mark.parametrize("name", ["adamw", "lars"])
def test_hooks_fire_once_and_see_the_rate_that_is_applied(name):
    optimizer = lrplan.torch.optimizer(
        params := ones("w"), {"optimizer": name, "lr": 1, "schedule": {"warmup": 2}}
    )
    seen = []
    for register in (optimizer.register_step_pre_hook, optimizer.register_step_post_hook):
        register(lambda o, *_: seen.append(o.param_groups[0]["lr"]))
    moves(params, optimizer)
    assert (seen, optimizer.param_groups[0]["lr"]) == ([0.5, 0.5], 1)


def test_a_step_without_gradients_is_no_update():
    model = Net()
    optimizer = lrplan.torch.optimizer(model, SGD)
    optimizer.step(lambda: None)
    assert optimizer.run.step == 0
    assert optimizer.step(lambda: loss(model, 0).backward() or 7) == 7
    assert optimizer.run.step == 1


@pytest.mark.parametrize("name", ["adamw", "rmsprop", "lamb"])
def test_an_update_that_the_scaler_skips_does_not_count(name):
    model, scaler = Net(), torch.amp.GradScaler("cpu")
    optimizer = lrplan.torch.optimizer(model, PLAN.replace(optimizer=name), total=9)
    for step, factor in enumerate([1, math.inf, 1, math.inf, 1]):
        scaler.scale(loss(model, step) * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert optimizer.run.step == optimizer.state[model.head.bias]["step"] == 3
    train(plain := Net(), lrplan.torch.optimizer(plain, optimizer.run.plan, total=9), [0, 2, 4])
    assert_same_weights(model, plain, 1e-6)


def test_a_tensor_may_be_replaced_within_its_group():
    optimizer = lrplan.torch.optimizer(ones("a", "b"), SGD)
    optimizer.param_groups[0]["params"][:] = (params := ones("a", "b")).values()
    optimizer.run.scale(2, "b")
    assert moves(params, optimizer) == close({"a": 0.1, "b": 0.2})


def test_a_layer_replaced_after_binding_is_an_error():
    model = Net()
    optimizer = lrplan.torch.optimizer(model, SGD)
    model.head = nn.Linear(4, 2)
    with refused("head.weight", "never train"):
        train(model, optimizer, [0])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sgd_moves_every_entry_of_a_half_precision_tensor(dtype):
    weight = nn.Parameter(torch.ones(100, dtype=dtype))
    weight.grad = torch.ones_like(weight)
    lrplan.torch.optimizer({"w": weight}, SGD.replace(lr=0.5)).step()
    assert weight.unique().tolist() == [0.5]


def test_sgd_takes_sparse_gradients():
    table = nn.Embedding.from_pretrained(torch.ones(2, 1), freeze=False, sparse=True)
    table(torch.tensor([1])).square().sum().backward()
    lrplan.torch.optimizer(table, SGD.replace(lr=0.25)).step()
    assert table.weight.tolist() == [[1], [0.5]]


def test_a_tensor_rate_is_filled_in_place():
    params, rate = ones("a", "b"), torch.tensor(0.1, dtype=torch.float64)
    plan = {
        "lr": 0.1,
        "schedule": [{"warmup": 10}, "cosine"],
        "rules": [{"match": "b", "lr_mult": 2}],
    }
    optimizer = lrplan.torch.attach(
        torch.optim.SGD(params.values(), rate), params, plan, 0, total=20
    )
    logged, saved = optimizer.run.rates(), optimizer.state_dict()
    assert [moves(params, optimizer) for _ in range(11)][-1] == close({"a": 0.1, "b": 0.2})
    assert (
        list(logged.values())
        == [float(g["lr"]) for g in saved["param_groups"]]
        == close([0.01, 0.02])
    )
    optimizer.load_state_dict(saved)
    assert optimizer.param_groups[0]["lr"] is rate
    rate.mul_(2)
    with refused("behind"):
        moves(params, optimizer)


@pytest.mark.parametrize("tensor_rates", [False, True])
def test_a_compiled_step_is_not_compiled_again_as_rates_change(tensor_rates):
    torch._dynamo.reset()
    model, counter, counts = Net(), CompileCounter(), []
    plan = Plan(lr=0.01, schedule="cosine", rules=[{"match": "head", "lr_mult": 2}])
    if tensor_rates:
        stock = torch.optim.AdamW(model.parameters(), torch.tensor(0.01), weight_decay=0)
        optimizer = lrplan.torch.attach(stock, model, plan, total=9)
    else:
        optimizer = lrplan.torch.optimizer(model, plan, total=9)
    step = torch.compile(optimizer.step, backend=counter)
    for index in range(6):
        loss(model, index).backward()
        step()
        optimizer.zero_grad()
        counts.append(counter.frame_count)
    # torch compiles once more when it first sees a float change, and then treats it as a variable.
    assert 0 < counts[0 if tensor_rates else 1] == counts[-1]
    train(eager := Net(), lrplan.torch.optimizer(eager, plan, total=9), range(6))
    assert_same_weights(model, eager, 1e-5)


@pytest.mark.parametrize("named", [lambda model: model, lambda m: dict(m.named_parameters())])
def test_master_copies_may_stand_in_for_the_tensors_of_a_frozen_layer_too(named):
    plan = {"optimizer": "sgd", "lr": 0.1, "rules": [{"match": "stem", "frozen_until": 2}]}
    model, plain = Net(), Net()
    optimizer, masters = lrplan.torch.optimizer(named(model), plan), {}
    for group in optimizer.param_groups:
        group["params"] = [masters.setdefault(p, p.detach().clone()) for p in group["params"]]
    for step in range(4):
        model.zero_grad()
        loss(model, step).backward()
        for param, master in masters.items():
            master.grad = None if param.grad is None else param.grad.clone()
        optimizer.step()
        for param, master in masters.items():
            param.data.copy_(master)
    train(plain, lrplan.torch.optimizer(plain, plan), range(4))
    assert_same_weights(model, plain)


def test_a_layer_that_was_replaced_while_frozen_is_missed_at_its_thaw():
    model = Net()
    plan = {"lr": 0.1, "rules": [{"match": "stem", "frozen_until": 2}]}
    train(model, optimizer := lrplan.torch.optimizer(model, plan), [0])
    model.stem = torch.nn.Linear(3, 4)
    with refused("stem.weight", "never train"):
        train(model, optimizer, [1, 2])


def test_a_step_that_deepspeed_takes_is_refused():
    optimizer = lrplan.torch.optimizer(model := Net(), {"lr": 0.1})
    loss(model, 0).backward()
    with refused("DeepSpeed", "deepspeed.initialize"):
        exec("optimizer.step()", {"__name__": "deepspeed.runtime.engine", "optimizer": optimizer})
    assert_same_weights(model, Net())


def test_a_frozen_tensor_that_the_model_lets_go_is_freed():
    """Sharding replaces a frozen base model's tensors, which may not fit in memory beside them."""
    model = Net()
    model.stem.requires_grad_(False)
    optimizer, old = lrplan.torch.optimizer(model, {"lr": 0.1}), weakref.ref(model.stem.weight)
    model.stem.weight = nn.Parameter(torch.ones(4, 3), requires_grad=False)
    assert old() is None
    train(model, optimizer, [0])


def test_frozen_tensors_can_be_swapped_as_converting_a_sharded_model_does():
    model = Net()
    plan = {"lr": 0.1, "rules": [{"match": "stem", "frozen_until": 1}]}
    optimizer = lrplan.torch.optimizer(model, plan)
    torch.utils.swap_tensors(model.stem.weight, nn.Parameter(torch.ones(4, 3), False))
    train(model, optimizer, range(2))
    assert (model.stem.weight != 1).all()
