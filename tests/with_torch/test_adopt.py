"""`plan_of`, `compare` and `scheduler`. The sweep over other libraries is in tests/peers."""

import copy
import math
import pickle
import random
import threading

import pytest
import torch
from helpers import close, one_warning, refused
from torch import nn
from torch.optim import SGD, AdamW
from torch.optim import lr_scheduler as L
from torch_helpers import Net, assert_same_weights, batch, on_disk

import lrplan.torch
from lrplan.torch import compare, plan_of


def train(model, optimizers, steps, after=lambda step: None):
    for step in range(steps):
        (model(batch(step).double()) - 1).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
        model.zero_grad()
        after(step)


def adopted(model, optimizer, scheduler=None, steps=20, epoch=1, **arguments):
    """The keys of the plan, once it has trained a copy of the model to the same weights."""
    twin, units = copy.deepcopy(model), {"updates_per_epoch": epoch}
    interval = "epoch" if epoch > 1 else None
    plan = plan_of(optimizer, model, scheduler, interval=interval, **units, **arguments)
    assert compare(optimizer, model, plan, scheduler, interval=interval, **units) is None
    optimizers, schedulers = (e if isinstance(e, list) else [e] for e in (optimizer, scheduler))

    def after(step):
        for each in schedulers if scheduler and step % epoch == epoch - 1 else ():
            each.step()

    train(model, optimizers, steps, after)
    train(twin, [lrplan.torch.optimizer(twin, plan, **units)], steps)
    assert_same_weights(model, twin, 1e-7)
    return plan.to_dict()


def grouped(model, options_for):
    return [{"params": [p], **options_for(name, p)} for name, p in model.named_parameters()]


@pytest.fixture
def model():
    return Net().double()


def wave(x):
    return (1 + math.cos(math.pi * x)) / 2


RISE = {"linear": {"length": 4, "start": 0, "to": 1}}
SCHEDULERS = {
    "cosine": (lambda o: L.CosineAnnealingLR(o, 20, 0.001), {"cosine": {"to": 0.1}}),
    "cut short": (lambda o: L.CosineAnnealingLR(o, 24), {"cosine": {"over": 24}}),
    "steps": (
        lambda o: L.StepLR(o, 3, 0.5),
        {"exponential": {"factor": 0.5, "every": 3, "staircase": True}},
    ),
    "milestones": (
        lambda o: L.MultiStepLR(o, [5, 12]),
        {"piecewise": {"boundaries": [5, 12], "values": [1, 0.1, 0.01]}},
    ),
    "sequence": (
        lambda o: L.SequentialLR(o, [L.LinearLR(o, 0.1, 1, 5), L.PolynomialLR(o, 15, 0.9)], [5]),
        [{"linear": {"length": 5, "start": 0.1, "to": 1}}, {"polynomial": {"power": 0.9}}],
    ),
    "chain": (
        lambda o: L.ChainedScheduler([L.LinearLR(o, 1, 0.5, 20), L.ExponentialLR(o, 0.9)]),
        {
            "product": {
                "of": [{"linear": {"to": 0.5, "over": 20}}, {"exponential": {"factor": 0.9}}]
            }
        },
    ),
    "restarts": (
        lambda o: L.CosineAnnealingWarmRestarts(o, 2, 2),
        {"repeat": {"phases": {"cosine": {"length": 2, "start": 1, "to": 0}}, "stretch": 2}},
    ),
    "warmup": (
        lambda o: L.LambdaLR(o, lambda s: (s + 1) / 4 if s < 4 else wave((s - 4) / 16)),
        [{"warmup": 4}, "cosine"],
    ),
    "midway": (
        lambda o: L.LambdaLR(o, lambda s: s / 4 if s < 4 else wave(s / 20)),
        [RISE, {"arc": {"begin": 0.2}}],
    ),
    "float32": (
        lambda o: L.LambdaLR(o, lambda s: (1 + torch.cos(torch.tensor(math.pi * s / 20))) / 2),
        "cosine",
    ),
    "noam": (
        lambda o: L.LambdaLR(o, lambda s: min(s / 4, (4 / max(s, 1)) ** 0.5)),
        [RISE, {"rsqrt": {"timescale": 4}}],
    ),
    "logarithm": (
        lambda o: L.LambdaLR(o, lambda s: min(math.log(s + 1) / math.log(8), 1)),
        [{"warmup": {"length": 8, "shape": "log"}}, "hold"],
    ),
    "by epochs": (
        lambda o: L.LambdaLR(o, lambda s: wave(s // 2 / 10)),
        {"cosine": {"stair": 2}},
    ),
}


@pytest.mark.filterwarnings("ignore:The epoch parameter")  # an older SequentialLR passes it itself
@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_scheduler_becomes_the_phases_that_a_person_would_write(name, model):
    build, expected = SCHEDULERS[name]
    optimizer = SGD(model.parameters(), 0.01, momentum=0.9)
    keys = adopted(model, optimizer, build(optimizer), total=20)
    assert keys.keys() == {"optimizer", "lr", "total", "schedule"}
    assert keys["schedule"] == expected


def test_a_decay_times_a_long_warmup(model):
    optimizer = SGD(model.parameters(), 0.01)
    scheduler = L.LambdaLR(optimizer, lambda s: min(s / 30, 1) * wave(s / 200))
    factors = adopted(model, optimizer, scheduler, 40, total=200)["schedule"]["product"]["of"]
    assert factors == [{"linear": {"length": 30, "start": 0, "to": 1}}, {"cosine": {"over": 200}}]


@pytest.mark.parametrize("stock", [AdamW, SGD])
@pytest.mark.parametrize(
    "build",
    [
        lambda o: L.OneCycleLR(o, 0.01, 37),
        lambda o: L.CyclicLR(o, 0.001, 0.01, 4, mode="triangular2"),
        lambda o: L.CyclicLR(o, 0.001, 0.01, 4, 3, mode="exp_range", gamma=0.95),
    ],
)
def test_a_momentum_that_cycles_comes_along(stock, build, model):
    optimizer = stock(model.parameters(), 0.1)
    assert adopted(model, optimizer, build(optimizer), 37, total=37)["lr"] == 0.01


@pytest.mark.parametrize("total", [None, 27])
def test_a_scheduler_that_steps_once_an_epoch(total, model):
    optimizer = SGD(model.parameters(), 0.01)
    keys = adopted(model, optimizer, L.CosineAnnealingLR(optimizer, 6), 27, epoch=5, total=total)
    over = {"over": "6 epochs"} if total else {}
    assert keys["schedule"] == {"cosine": {"stair": "1 epochs", **over}}
    assert keys["total"] == (total or "6 epochs")


def test_a_scheduler_without_an_end_gives_a_plan_without_one(model):
    optimizer = SGD(model.parameters(), 0.01)
    keys = adopted(model, optimizer, L.MultiStepLR(optimizer, [10, 5000]))
    assert "total" not in keys
    assert keys["schedule"]["piecewise"]["boundaries"] == [10, 5000]
    with refused("LambdaLR", "total"):
        plan_of(optimizer, model, L.LambdaLR(optimizer, lambda step: 1))


GROUPS = {
    "kinds": (
        lambda name, p: {"weight_decay": 0} if p.ndim == 1 else {},
        [{"kind": ["norm", "bias"], "wd_mult": 0}],
    ),
    "a part": (
        lambda name, p: {"lr": 0.1, "weight_decay": 0} if "head" in name else {},
        [{"match": "head", "lr_mult": 10, "wd_mult": 0}],
    ),
    "a kind in a part": (
        lambda name, p: {"weight_decay": 0.3} if "blocks" in name and p.ndim == 1 else {},
        [{"match": "blocks", "kind": ["norm", "bias"], "weight_decay": 0.3}],
    ),
    "options": (
        lambda name, p: {"betas": (0.9, 0.999)} if "stem" in name else {},
        [{"match": "stem", "optimizer": {"adamw": {"beta2": 0.999}}}],
    ),
    "no rate": (
        lambda name, p: {"lr": 0} if "stem" in name else {},
        [{"match": "stem", "lr_mult": 0}],
    ),
}


@pytest.mark.parametrize("name", GROUPS)
def test_groups_become_few_rules(name, model):
    options_for, rules = GROUPS[name]
    optimizer = AdamW(grouped(model, options_for), 0.01, (0.9, 0.95), weight_decay=0.1)
    assert adopted(model, optimizer, steps=3)["rules"] == rules


def test_rates_that_fall_with_the_depth_become_layer_decay(model):
    depths = {"stem": 3, "blocks.0": 2, "blocks.1": 1, "head": 0}
    groups = [
        {"params": model.get_submodule(name).parameters(), "lr": 0.01 * 0.65**depth}
        for name, depth in depths.items()
    ]
    assert adopted(model, SGD(groups)) == {"optimizer": "sgd", "lr": 0.01, "layer_decay": 0.65}


def test_a_floor_in_absolute_terms_gives_each_peak_its_own_schedule(model):
    optimizer = SGD(grouped(model, lambda name, p: {"lr": 0.1} if "head" in name else {}), 0.01)
    keys = adopted(model, optimizer, L.CosineAnnealingLR(optimizer, 20, 0.001))
    assert keys["rules"] == [{"match": "head", "lr_mult": 10, "schedule": {"cosine": {"to": 0.01}}}]


def test_what_the_optimizer_leaves_out_is_frozen(model):
    model.stem.requires_grad_(False)
    optimizer = AdamW([*model.stem.parameters(), *model.head.parameters()])
    assert adopted(model, optimizer)["rules"] == [{"match": "blocks", "frozen": True}]


def test_several_optimizers_and_schedulers(model):
    body = SGD([*model.stem.parameters(), *model.blocks.parameters()], 0.01, momentum=0.9)
    head = AdamW(model.head.parameters(), 0.01, weight_decay=0)
    schedulers = [L.ExponentialLR(body, 0.9), L.StepLR(body, 5), L.PolynomialLR(head, 20)]
    keys = adopted(model, [body, head], schedulers)
    assert keys["rules"] == [{"match": "head", "schedule": "linear", "optimizer": "adamw"}]


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="Muon came with torch 2.9")
def test_muon_beside_adamw(model):
    hidden = [block.fc.weight for block in model.blocks]
    rest = [p for p in model.parameters() if all(p is not each for each in hidden)]
    optimizers = [torch.optim.Muon(hidden, 1e-3, 0.1, 0.9), AdamW(rest, 1e-3, weight_decay=0.1)]
    [rule] = plan_of(optimizers, model).to_dict()["rules"]
    assert rule["optimizer"] == {"muon": {"momentum": 0.9, "scale": "original"}}


def test_an_epochs_size_that_nothing_uses_warns(model):
    optimizer = SGD(model.parameters(), 0.1)
    with one_warning('interval="epoch"', category=UserWarning):
        plan_of(optimizer, model, L.CosineAnnealingLR(optimizer, 30), updates_per_epoch=20)


class Conv1D(nn.Module):
    """As GPT-2's, it keeps its inputs first."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(inputs, outputs))
        self.bias = nn.Parameter(torch.zeros(outputs))


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="Muon came with torch 2.9")
def test_torchs_muon_alone_over_layers_that_keep_their_inputs_first():
    torch.manual_seed(0)
    blocks = [nn.ModuleDict({"up": Conv1D(4, 16), "down": Conv1D(16, 4)}) for _ in range(2)]
    model = nn.ModuleDict({"blocks": nn.ModuleList(blocks)})
    twin, start = copy.deepcopy(model), copy.deepcopy(model)
    muon = torch.optim.Muon([p for p in model.parameters() if p.ndim == 2], 0.1, 0)
    plan = plan_of(muon, model)
    rules = plan.to_dict()["rules"]
    del rules[-1]["optimizer"]["muon"]["input_axes"]
    assert "input_axes" in compare(muon, model, plan.replace(rules=rules))
    for net, optimizer in ((model, muon), (twin, lrplan.torch.optimizer(twin, plan))):
        for param, was in zip(net.parameters(), start.parameters(), strict=True):
            param.grad = was.detach().clone()
        optimizer.step()
    for theirs, ours, was in zip(*(net.parameters() for net in (model, twin, start)), strict=True):
        assert (ours - was).norm().item() == close((theirs - was).norm().item(), rel=0.05)


def test_a_scheduler_of_the_users_may_write_the_weight_decay(model):
    class Dino:
        def __init__(self, optimizer):
            self.optimizer, self.count = optimizer, 0

        def step(self):
            self.count += 1
            self.optimizer.param_groups[0]["weight_decay"] = 0.4 - 0.36 * wave(self.count / 20)

    optimizer = AdamW(model.parameters(), 0.01, weight_decay=0.04)
    keys = adopted(model, optimizer, Dino(optimizer), total=20)
    assert keys["weight_decay"] == {"cosine": {"start": 0.04, "to": 0.4}}


@pytest.mark.parametrize("seed", range(12))
def test_any_grouping_of_tied_and_oddly_named_parameters(seed):
    draw = random.Random(seed)
    names = [
        f"{part}.{i}.{leaf}" for part in ("a", "b.a") for i in range(4) for leaf in ("w", "bias")
    ]
    params = {
        n: nn.Parameter(torch.ones(2, 2)) for n in (*names, "w", "a", "x{1}.*", "c. d", "b.0")
    }
    groups = [{"params": [p], "lr": draw.choice([1, 1, 2, 3])} for p in params.values()]
    tied = params | {"head.w": params["a.0.w"], "head.bias": params["b.a.1.bias"]}
    run = lrplan.torch.optimizer(tied, plan_of(SGD(groups, 1), tied)).run
    assert [run.lr(name) for name in params] == close([group["lr"] for group in groups], 1e-8)


@pytest.mark.parametrize(
    "build",
    [
        torch.optim.NAdam,
        lambda params: AdamW(params, amsgrad=True),
        lambda params: torch.optim.RMSprop(params, centered=True),
        type("Mine", (SGD,), {"step": lambda self: SGD.step(self)}),
    ],
)
def test_an_optimizer_that_no_plan_can_name_gets_a_plan_for_attach(build, model):
    twin, optimizer = copy.deepcopy(model), build(model.parameters())
    scheduler = L.PolynomialLR(optimizer, 5)
    with pytest.warns(UserWarning, match="attach"):
        plan = plan_of(optimizer, model, scheduler)
    assert "in the plan" in compare(optimizer, model, plan.replace(optimizer="lamb"), scheduler)
    train(model, [optimizer], 5, lambda step: scheduler.step())
    train(twin, [lrplan.torch.attach(build(twin.parameters()), twin, plan, step=0)], 5)
    assert_same_weights(model, twin, 1e-9)


@pytest.mark.parametrize("options", [{}, {"min_lr": 0.01, "mode": "max", "cooldown": 1}])
def test_a_plateau_cuts_at_the_same_observations(options, model):
    optimizer = SGD(model.parameters(), 0.1)
    theirs = L.ReduceLROnPlateau(optimizer, factor=0.3, patience=1, **options)
    plan = plan_of(optimizer, model, theirs)
    assert "Only the script" in compare(optimizer, model, plan.replace(plateau=None), theirs)
    assert "patience is 1" in compare(
        optimizer, model, lrplan.load(plan, ["plateau.patience=2"]), theirs
    )
    assert "end at" in compare(
        optimizer, model, lrplan.load(plan, ["plateau.min_scale=0.5"]), theirs
    )
    run = lrplan.torch.optimizer(model, plan).run
    for metric in torch.rand(60, generator=torch.Generator().manual_seed(0)):
        theirs.step(metric)
        run.observe(metric)
        assert run.lr("head.bias") == pytest.approx(optimizer.param_groups[0]["lr"], abs=1e-7)
    with refused("has been stepped"):
        plan_of(optimizer, model, theirs)


def test_the_arguments_are_left_as_they_were(model):
    optimizer = AdamW(model.parameters(), torch.tensor(0.01))
    scheduler = L.CosineAnnealingLR(optimizer, 20)
    model.stem.weight.grad = torch.ones_like(model.stem.weight)

    def state():
        flags = [(p.requires_grad, p.grad, p.data, vars(p)) for p in model.parameters()]
        return repr((optimizer.state_dict(), list(vars(optimizer)), scheduler.state_dict(), flags))

    before, plan = state(), plan_of(optimizer, model, scheduler)
    assert compare(
        optimizer, model, plan.replace(rules={"match": "stem", "frozen": True}), scheduler
    )
    assert state() == before
    assert (plan.lr, plan.to_dict()["total"], plan.schedule[0]._name) == (0.01, 20, "cosine")


def test_a_rate_that_is_one_tensor_with_its_peak_is_refused(model):
    optimizer = AdamW(model.parameters(), torch.tensor(0.01))
    parts = [L.LinearLR(optimizer), L.CosineAnnealingLR(optimizer, 15)]
    scheduler, [group] = L.SequentialLR(optimizer, parts, [5]), optimizer.param_groups
    if group["lr"] is not group["initial_lr"]:  # an older torch has joined them already
        assert plan_of(optimizer, model, scheduler).lr == 0.01
        group["lr"] = group["initial_lr"]
    with refused("one tensor", "float"):
        plan_of(optimizer, model, scheduler)


def test_a_function_may_be_a_method_of_a_model_that_cannot_be_copied(model):
    class Module(nn.Module):
        def factor(self, step):
            return 1 - step / 10

    module, optimizer = Module(), SGD(model.parameters(), 0.1)
    module.lock = threading.Lock()
    plan = plan_of(optimizer, model, L.LambdaLR(optimizer, module.factor), total=10)
    assert plan.to_dict()["schedule"] == "linear"


@pytest.mark.parametrize("name", ["cosine", "steps", "restarts", "warmup"])
def test_a_scheduler_that_has_trained_gives_the_plan_of_the_whole_run(name, model):
    optimizer = SGD(model.parameters(), 0.01)
    scheduler = SCHEDULERS[name][0](optimizer)
    plan = plan_of(optimizer, model, scheduler, total=20)
    train(model, [optimizer], 7, lambda step: scheduler.step())
    assert plan_of(optimizer, model, scheduler, total=20) == plan
    optimizer.param_groups[0]["lr"] /= 2
    with refused("has been stepped"):
        plan_of(optimizer, model, scheduler, total=20)


@pytest.mark.parametrize(
    ("function", "parts"),
    [
        (
            lambda s: 1 if s < 30 else 0.5 + random.Random(s).random() / 9,
            ["update 30", "head.weight"],
        ),
        (lambda s: 1 - s / 50, ["update 51", "head.weight"]),
        (lambda s: math.nan if s == 70 else 1, ["update 70"]),
        (lambda s: 1 / (60 - s), ["step 60", "ZeroDivisionError"]),
    ],
)
def test_what_cannot_be_matched_is_refused_with_its_update_and_layer(function, parts, model):
    optimizer = SGD([{"params": part.parameters()} for part in (model.stem, model.head)], 0.1)
    with refused(*parts):
        plan_of(optimizer, model, L.LambdaLR(optimizer, [lambda s: 1, function]), total=100)


def test_a_function_that_draws_random_numbers_is_noise_even_if_phases_could_match(model):
    optimizer = SGD(model.parameters(), 0.1)
    scheduler = L.LambdaLR(optimizer, lambda step: random.random() if step == 9 else 1)
    with refused("noise", "step 9"):
        plan_of(optimizer, model, scheduler, total=10)


def test_other_refusals(model):
    optimizer, other = (SGD(model.parameters(), 0.1) for _ in range(2))
    two = SGD(
        [{"params": model.stem.parameters(), "lr": 1}, {"params": model.head.parameters()}], 0.1
    )
    for arguments, keywords, part in [
        ((model, optimizer), {}, "optimizer first"),
        ((optimizer, model.head), {}, "the model does not"),
        (([optimizer, other], model), {}, "held twice"),
        ((lrplan.torch.optimizer(Net(), {"lr": 1}), model), {}, "obeys a plan"),
        ((SGD(model.parameters(), 0), model), {}, "never trains"),
        ((optimizer, model, L.StepLR(other, 1)), {}, "another optimizer"),
        ((optimizer, model, lambda step: 1), {}, "LambdaLR"),
        ((optimizer, model), {"interval": "batch"}, '"update" or "epoch"'),
        ((optimizer, model), {"interval": "epoch"}, "updates_per_epoch"),
        ((optimizer, model), {"total": "2 epochs"}, "updates_per_epoch"),
        ((other, model, L.ReduceLROnPlateau(other, threshold_mode="abs")), {}, "abs"),
        ((two, model, L.ReduceLROnPlateau(two, min_lr=0.01)), {}, "one share"),
        ((optimizer, model, L.OneCycleLR(optimizer, 1, 10)), {"total": 20}, "longer than"),
    ]:
        with refused(part):
            plan_of(*arguments, **keywords)


SAME = {"lr": 0.01, "weight_decay": 0.1, "schedule": "cosine"}
LATE = {"piecewise": {"boundaries": [60], "values": [1, 0.5]}}


@pytest.mark.parametrize(
    ("keys", "parts"),
    [
        (
            {"lr": 0.0100001},
            ["update 0", "stem.weight", "0.01 in the script", "0.0100001 in the plan", "0.001%"],
        ),
        (
            {"rules": {"match": "head", "schedule": {"product": {"of": ["cosine", LATE]}}}},
            ["update 60", "head.weight", "2 of 12"],
        ),
        ({"rules": {"kind": "norm", "wd_mult": 0}}, ["blocks.0.norm.weight", "weight decay 0.1"]),
        ({"weight_decay": [{"hold": {"length": 9, "start": 0.1}}, "linear"]}, ["update 10"]),
        ({"rules": {"match": "stem", "frozen_after": 30}}, ["update 30", "the rate"]),
        ({"optimizer": "adam"}, ["adamw in the script", "adam in the plan"]),
        ({"optimizer": {"adamw": {"eps": 1e-9}}}, ["eps 1e-08"]),
        ({"optimizer": {"adamw": {"beta1": {"linear": {"start": 0.9}}}}}, ["update 1", "beta1"]),
        ({"trust": True}, ["trust"]),
        ({"plateau": True}, ["Only the plan"]),
    ],
)
def test_compare_says_where_they_first_part(keys, parts, model):
    optimizer = AdamW(model.parameters(), 0.01, weight_decay=0.1)
    scheduler = L.CosineAnnealingLR(optimizer, 100)
    assert compare(optimizer, model, SAME | {"lr": 0.010000009}, scheduler) is None
    text = compare(optimizer, model, SAME | keys, scheduler)
    assert [part for part in parts if part not in text] == []


def test_compare_looks_as_far_as_a_plan_without_a_total_reaches(model):
    optimizer = SGD(model.head.parameters(), 0.1)
    plan = {"optimizer": "sgd", "lr": 0.1, "schedule": [{"hold": 3000}, {"linear": 5}]}
    assert "update 3,001" in compare(optimizer, model.head, plan)
    assert '"stem.weight" is not in the optimizer' in compare(optimizer, model, plan)
    assert "nesterov" in compare(
        SGD(model.parameters(), 1, 0.9, nesterov=True),
        model,
        {"lr": 1, "optimizer": {"sgd": {"momentum": 0.9}}},
    )


def test_a_script_that_steps_reads_and_saves_its_scheduler_runs_unchanged(model):
    def script(optimizer, scheduler):
        told = [scheduler.get_last_lr()]
        train(
            model,
            [optimizer],
            4,
            lambda _: (scheduler.step(), told.append(scheduler.get_last_lr())),
        )
        scheduler.load_state_dict(on_disk(scheduler.state_dict()))
        return [rate for [rate] in told], scheduler.last_epoch

    stock = SGD(model.parameters(), 0.1)
    rates, count = script(stock, L.PolynomialLR(stock, 8))
    optimizer = lrplan.torch.optimizer(model, {"lr": 0.1, "schedule": {"linear": 8}})
    scheduler = lrplan.torch.scheduler(optimizer)
    assert script(optimizer, scheduler) == (close(rates), count)
    assert isinstance(scheduler, L.LRScheduler)
    assert scheduler.state_dict() == {}
    optimizer.run.scale(2)
    assert pickle.loads(pickle.dumps(scheduler)).get_last_lr() == close([0.1])
    with refused("obeys no plan"):
        lrplan.torch.scheduler(stock)


def test_a_metric_that_is_given_to_the_stand_in_is_not_lost_in_silence(model):
    scheduler = lrplan.torch.scheduler(lrplan.torch.optimizer(model, {"lr": 1, "plateau": True}))
    with pytest.warns(UserWarning, match="observe"):
        scheduler.step(0.3)
