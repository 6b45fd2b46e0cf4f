import pytest
import torch
import transformers
from helpers import close, one_warning, refused
from torch_helpers import Net, assert_same_weights, loss, moves, on_disk, ones, train

import lrplan.torch
from lrplan import Plan
from lrplan.compat.torchreid import init_optimizer

PLAN = Plan(lr=0.01, schedule="linear", rules=[{"match": "head", "lr_mult": 3}])
needs_muon = pytest.mark.skipif(torch.__version__ < "2.9", reason="Muon came with torch 2.9")


class CountsInItsGroups(torch.optim.SGD):
    def step(self, closure=None):
        for group in self.param_groups:
            group["calls"] = group.get("calls", 0) + 1
            group["dampening"] = 1 / (1 + group["calls"])
        return super().step(closure)


def matrices(model):
    return [param for param in model.parameters() if param.ndim == 2]


@pytest.mark.parametrize(
    "build",
    [
        torch.optim.Adafactor,
        pytest.param(lambda params: torch.optim.Muon(params), marks=needs_muon, id="Muon"),
        torch.optim.NAdam,
        torch.optim.RAdam,
        lambda params: torch.optim.Adagrad(params),
        lambda params: transformers.Adafactor(params, lr=0.01, relative_step=False),
        lambda params: CountsInItsGroups(params, momentum=0.9),
    ],
)
def test_any_class_obeys_the_plan_and_resumes(build):
    ours, theirs = Net(), Net()
    optimizer = lrplan.torch.attach(build(matrices(ours)), ours, PLAN, 0, total=10)
    train(ours, optimizer, range(3))
    state = on_disk(optimizer.state_dict())
    optimizer = lrplan.torch.attach(build(matrices(ours)), ours, PLAN, 0, total=10)
    optimizer.load_state_dict(state)
    train(ours, optimizer, range(3, 6))

    by_hand = build(
        [
            {"params": matrices(theirs)[:-1], "lr": 0.01},
            {"params": [theirs.head.weight], "lr": 0.03},
        ]
    )
    train(
        theirs,
        by_hand,
        range(6),
        torch.optim.lr_scheduler.LambdaLR(by_hand, lambda s: 1 - s / 10).step,
    )
    assert_same_weights(ours, theirs, 1e-7)
    assert optimizer.run.step == 6


def test_a_run_begun_without_lrplan_keeps_its_moments_count_and_options():
    def stock(model):
        others = [param for param in model.parameters() if param.ndim < 2]
        groups = [{"params": matrices(model)}, {"params": others, "weight_decay": 0, "eps": 0.1}]
        return torch.optim.AdamW(groups, 0.01, (0.5, 0.9), weight_decay=0.3)

    ours, theirs = Net(), Net()
    train(ours, optimizer := stock(ours), range(4))
    assert lrplan.torch.attach(optimizer, ours, {}) is optimizer
    optimizer.run.scale(1, "head")
    assert (optimizer.run.step, optimizer.run.weight_decay("head.weight")) == (4, 0.3)
    train(ours, optimizer, range(4, 8))
    train(theirs, stock(theirs), range(8))
    assert_same_weights(ours, theirs)


def test_what_the_plan_writes_overrides_the_optimizer_until_it_is_left_out_again():
    params = ones("w")
    optimizer = lrplan.torch.attach(
        torch.optim.Adam(params.values(), betas=(0.5, 0.6), weight_decay=0.3), params, {"lr": 1}
    )
    group = optimizer.param_groups[0]
    optimizer.run.change({"lr": 1, "weight_decay": 0, "optimizer": {"adam": {"beta2": 0.999}}})
    assert (group["betas"], group["weight_decay"]) == ((0.5, 0.999), 0)
    optimizer.run.change({"lr": 1})
    assert (group["betas"], group["weight_decay"]) == ((0.5, 0.6), 0.3)


def test_layer_decay_counts_the_blocks_that_the_optimizer_does_not_hold():
    model = Net()
    model.stem.requires_grad_(False)
    optimizer = torch.optim.Adam(model.blocks[0].parameters())
    plan = {"lr": 1, "layer_decay": 0.5, "rules": [{"match": "stem", "lr": 2}]}
    with one_warning("in vain", category=UserWarning):
        lrplan.torch.attach(optimizer, model, plan)
    optimizer.load_state_dict(on_disk(optimizer.state_dict()))
    assert (optimizer.run.lr("blocks"), optimizer.run.lr("stem")) == (0.25, 0)
    assert "0.5^2" in optimizer.run.explain("blocks.0.fc.bias")
    with refused("matches no parameter"):
        optimizer.run.lr("head")


def test_plain_sgd_is_asked_for_its_step():
    params = ones("w")
    optimizer = torch.optim.SGD(params.values(), 1)
    with refused("step="):
        lrplan.torch.attach(optimizer, params, Plan(lr=1, schedule={"linear": 4}))
    lrplan.torch.attach(optimizer, params, Plan(lr=1, schedule={"linear": 4}), 3)
    assert moves(params, optimizer) == {"w": 0.25}


def test_lbfgs_counts_one_update_for_each_step():
    model = Net()
    optimizer = lrplan.torch.attach(
        torch.optim.LBFGS(model.parameters(), max_iter=3), model, {"lr": 0.1}
    )

    def closure():
        optimizer.zero_grad()
        (value := loss(model, 0)).backward()
        return value.detach()

    assert optimizer.step(closure) > optimizer.step(closure)
    assert optimizer.run.step == 2
    with refused("one group"):
        optimizer.run.scale(2, "head")


def with_scheduler(params):
    torch.optim.lr_scheduler.StepLR(optimizer := torch.optim.Adam(params), 1)
    return optimizer


@pytest.mark.parametrize(
    ("build", "plan", "part"),
    [
        (torch.optim.Adam, {"optimizer": "adamw"}, "attached is adam"),
        (torch.optim.NAdam, {"optimizer": "adam"}, "NAdam"),
        (torch.optim.Rprop, {}, "first update"),
        (torch.optim.ASGD, {}, "late"),
        (transformers.Adafactor, {}, "relative_step"),
        (torch.optim.SparseAdam, {"weight_decay": 0.1}, "has none"),
        (with_scheduler, {}, "scheduler"),
        (lambda params: torch.optim.Adam(Net().parameters()), {}, "the model does not"),
        (lambda params: lrplan.torch.optimizer(Net(), {"lr": 1}), {}, "already"),
        (lambda params: object(), {}, "DeepSpeed"),
    ],
)
def test_what_cannot_obey_is_refused(build, plan, part):
    model = Net()
    with refused(part):
        lrplan.torch.attach(build(model.parameters()), model, {"lr": 1, **plan})


@needs_muon
def test_one_optimizers_state_does_not_load_into_another():
    model = Net()
    muon, adam = (
        lrplan.torch.attach(kind(matrices(model)), model, {"lr": 0.1})
        for kind in (torch.optim.Muon, torch.optim.AdamW)
    )
    with refused("Muon", "adamw"):
        adam.load_state_dict(muon.state_dict())
    with one_warning("0.1 -> 0.2"):
        lrplan.torch.optimizer(model, {"lr": 0.2}).load_state_dict(adam.state_dict())


@pytest.mark.parametrize(
    ("optim", "stock", "options"),
    [
        ("adam", torch.optim.Adam, {}),
        ("amsgrad", torch.optim.Adam, {"amsgrad": True}),
        ("sgd", torch.optim.SGD, {"momentum": 0.9}),
        ("rmsprop", torch.optim.RMSprop, {"momentum": 0.9}),
    ],
)
def test_torchreid_stages_its_rates(optim, stock, options, capsys):
    ours, theirs = Net(), Net()
    optimizer = init_optimizer(
        torch.nn.DataParallel(ours), optim, staged_lr=True, new_layers="head"
    )
    base = [*theirs.stem.parameters(), *theirs.blocks.parameters()]
    groups = [{"params": base, "lr": 3e-4}, {"params": theirs.head.parameters()}]
    train(ours, optimizer, range(4))
    train(theirs, stock(groups, 3e-3, weight_decay=5e-4, **options), range(4))
    assert_same_weights(ours, theirs, 1e-6)
    assert (
        capsys.readouterr().out
        == "Base layers (lr = 0.0003): ['stem', 'blocks']\nNew layers (lr = 0.003): ['head']\n"
    )


def test_torchreid_keeps_the_models_own_parameters_and_refuses_unknown_names():
    model = Net()
    model.scale = torch.nn.Parameter(torch.ones(1))
    assert init_optimizer(model, staged_lr=True, new_layers=["head", "stem"]).run.lr(
        "scale"
    ) == close(3e-4)
    for options, part in [
        ({"new_layers": "fc"}, "children are"),
        ({}, "empty"),
        ({"optim": "adamw"}, "adam"),
    ]:
        with refused(part):
            init_optimizer(model, staged_lr=True, **options)


def test_loading_a_plans_checkpoint_before_attaching_does_not_apply_the_schedule_twice():
    model, plan = Net(), {"schedule": {"linear": 4}}
    first = lrplan.torch.attach(torch.optim.AdamW(model.parameters(), 0.1), model, plan)
    train(model, first, range(2))
    (stock := torch.optim.AdamW(model.parameters(), 0.1)).load_state_dict(first.state_dict())
    with refused("no peaks", "attach first"):
        lrplan.torch.attach(stock, model, plan)
    with one_warning("history", "attach first", category=UserWarning):
        assert lrplan.torch.attach(stock, model, {**plan, "lr": 0.1}).run.lr("head") == 0.05


def test_a_live_lr_that_flattens_the_groups_warns():
    model = Net()
    groups = [{"params": model.stem.parameters(), "lr": 0.5}, {"params": model.head.parameters()}]
    run = lrplan.torch.attach(torch.optim.AdamW(groups, 0.1), model, {}).run
    with one_warning("replaces the different rates", category=UserWarning):
        run.change({"lr": 0.01})
