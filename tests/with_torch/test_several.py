"""One optimizer for several algorithms: from a plan's rules, or from a list that is attached."""

import copy
import gc
import pickle

import pytest
import torch
from helpers import close, one_warning, refused
from ranks.jobs import load, save
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch_helpers import Net, assert_same_weights, loss, on_disk, train

import lrplan.torch
from lrplan import Plan

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
needs_muon = pytest.mark.skipif(torch.__version__ < "2.9", reason="Muon came with torch 2.9")
BASE = {"lr": 0.01, "weight_decay": 0.1, "total": 8, "schedule": "linear"}
THAW = [{"match": "blocks.0", "frozen_until": 3}]
MUON = Plan(**BASE, optimizer="muon", rules=THAW)
WITHOUT_LR = {"weight_decay": 0.1, "total": 8, "schedule": "linear", "rules": THAW}
RISING = {"linear": {"start": 0.5, "to": 0.9}}
OPTIMIZERS = [
    "sgd",
    {"sgd": {"momentum": 0.9, "nesterov": True}},
    {"lars": {"momentum": RISING}},
    {"adamw": {"beta1": RISING, "eps": 0.01}},
    "adam",
    "amsgrad",
    {"rmsprop": {"momentum": 0.5}},
    "lamb",
]


def hidden(model):
    return [block.fc.weight for block in model.blocks]


def rest(model):
    return [param for name, param in model.named_parameters() if "fc.weight" not in name]


class Together:
    def __init__(self, *optimizers):
        self.optimizers = optimizers

    def step(self):
        for optimizer in self.optimizers:
            optimizer.step()

    def zero_grad(self):
        for optimizer in self.optimizers:
            optimizer.zero_grad()


def from_plan(model, plan=MUON):
    return lrplan.torch.optimizer(model, plan)


def own_pair(model):
    return torch.optim.SGD(hidden(model), 0.1, momentum=0.9), torch.optim.NAdam(rest(model), 0.01)


def from_list(model, plan=WITHOUT_LR):
    return lrplan.torch.attach(list(own_pair(model)), model, plan)


BOTH = pytest.mark.parametrize("bind", [from_plan, from_list])


@pytest.mark.parametrize("trust", [None, True])
@pytest.mark.parametrize("inner", [*OPTIMIZERS, {"muon": {"momentum": RISING}}], ids=str)
def test_each_part_moves_as_under_a_plan_of_its_own(inner, trust):
    outer = OPTIMIZERS[(len(str(inner)) + bool(trust)) % len(OPTIMIZERS)]
    outer = "amsgrad" if "sgd" in inner or "adamw" in inner else outer
    model, twin = Net(), Net()
    rule = {"match": "fc.weight", "optimizer": inner, "trust": trust}
    optimizer = from_plan(model, {**BASE, "optimizer": outer, "rules": [rule]})
    named = dict(twin.named_parameters())
    matrices = {name: named.pop(name) for name in list(named) if "fc.weight" in name}
    alone = Together(
        from_plan(matrices, {**BASE, "rules": [rule]}),
        from_plan(named, {**BASE, "optimizer": outer}),
    )
    train(model, optimizer, range(4))
    train(twin, alone, range(4))
    assert_same_weights(model, twin)
    assert optimizer.run.step == 4


def test_trust_multiplies_muons_rate():
    moved = []
    for trust in (None, True):
        model = Net().double()
        before = model.blocks[0].fc.weight.detach().clone()
        optimizer = from_plan(
            model, {"lr": 0.1, "weight_decay": 0.1, "optimizer": "muon", "trust": trust}
        )
        model(torch.ones(3).double()).sum().backward()
        optimizer.step()
        moved.append(model.blocks[0].fc.weight.detach() - before)
    ratio = optimizer.run.trust_ratios()["blocks.0.fc.weight"]
    assert ratio != close(1, 0.01)
    torch.testing.assert_close(moved[1], ratio * moved[0])


def test_one_algorithm_with_several_options_is_the_stock_class():
    model, twin = Net(), Net()
    rules = [{"match": "fc.weight", "optimizer": {"adamw": {"eps": 0.1}}}]
    plan = Plan(lr=0.01, optimizer={"adamw": {"beta2": 0.9}}, rules=rules)
    optimizer = from_plan(model, plan)
    groups = [{"params": hidden(twin), "eps": 0.1}, {"params": rest(twin)}]
    stock = torch.optim.AdamW(groups, 0.01, (0.9, 0.9), weight_decay=0, fused=True)
    assert isinstance(optimizer, torch.optim.AdamW)
    for steps in (range(2), range(2, 4)):
        train(model, optimizer, steps)
        train(twin, stock, steps)
        optimizer.run.change(plan.replace(rules=None))
        stock.param_groups[0]["eps"] = 1e-8
    assert_same_weights(model, twin)
    everywhere = {"lr": 1, "rules": [{"match": "*", "optimizer": "sgd"}]}
    assert isinstance(from_plan(Net(), everywhere), torch.optim.SGD)


def test_an_option_is_the_users_to_write_only_where_the_plan_leaves_it():
    rules = [{"role": "hidden", "optimizer": {"muon": {"eps": 1e-5}}}]
    optimizer = from_plan(model := Net(), {"lr": 0.01, "rules": rules})
    adamw, muon = optimizer.param_groups
    adamw["eps"], muon["ns_steps"] = 0.5, 2
    train(model, optimizer, [0])
    (other := from_plan(Net(), optimizer.run.plan)).load_state_dict(optimizer.state_dict())
    assert [(g["eps"], g.get("ns_steps")) for g in other.param_groups] == [(0.5, None), (1e-5, 2)]
    muon["eps"] = 0.5
    with refused('group["eps"]', "behind the plan's back"):
        train(model, optimizer, [1])


def by_state_dict(model, optimizer, bind, folder):
    (twin := Net()).load_state_dict(model.state_dict())
    (its := bind(twin)).load_state_dict(on_disk(optimizer.state_dict()))
    return twin, its


def by_flat_checkpoint(model, optimizer, bind, folder):
    save(model, optimizer, folder)
    load(twin := Net(), its := bind(twin), folder)
    return twin, its


def by_nested_checkpoint(model, optimizer, bind, folder):
    weights, state = copy.deepcopy(get_state_dict(model, optimizer))
    its = bind(twin := Net())
    set_state_dict(twin, its, model_state_dict=weights, optim_state_dict=state)
    return twin, its


def by_deepcopy(model, optimizer, bind, folder):
    return copy.deepcopy((model, optimizer))


def by_pickle(model, optimizer, bind, folder):
    return pickle.loads(pickle.dumps((model, optimizer)))


@BOTH
@pytest.mark.parametrize("step", [0, 2, 5])
@pytest.mark.parametrize(
    "carry", [by_state_dict, by_flat_checkpoint, by_nested_checkpoint, by_deepcopy, by_pickle]
)
def test_it_resumes_exactly(bind, step, carry, tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "1")
    models = [Net(), Net()]
    whole, stopped = map(bind, models)
    for model, optimizer in zip(models, (whole, stopped), strict=True):
        train(model, optimizer, range(step))
        optimizer.run.scale(0.5, "blocks.1")
    model, optimizer = carry(models[1], stopped, bind, tmp_path)
    train(model, optimizer, range(step, 8))
    train(models[0], whole, range(step, 8))
    assert_same_weights(model, models[0])
    assert optimizer.run.history == whole.run.history


@BOTH
def test_a_frozen_layer_keeps_its_weights_and_gets_no_moments(bind):
    optimizer = bind(model := Net())
    train(model, optimizer, range(3))
    assert_same_weights(model.blocks[0], Net().blocks[0])
    assert [weight in optimizer.state for weight in hidden(model)] == [False, True]
    train(model, optimizer, [3])
    assert not torch.equal(hidden(model)[0], hidden(Net())[0])


@BOTH
def test_a_scaler_skips_all_or_nothing_and_hooks_run_once(bind):
    model, twin, scaler = Net(), Net(), torch.amp.GradScaler("cpu", init_scale=4)
    optimizer, calls = bind(model), []
    with register_optimizer_step_post_hook(lambda *_: calls.append(1)):
        for step, factor in [(0, 1), (1, torch.inf), (1, 1)]:
            scaler.scale(loss(model, step)).backward()
            model.head.bias.grad *= factor
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    train(twin, bind(twin), range(2))
    assert_same_weights(model, twin)
    assert (optimizer.run.step, len(calls)) == (2, 2)


@BOTH
def test_a_closure_is_called_once_and_the_range_test_leaves_no_trace(bind):
    model, twin, calls = Net(), Net(), []
    optimizer = bind(model)
    for step in range(3):
        optimizer.zero_grad()
        assert optimizer.step(lambda s=step: calls.append(loss(model, s).backward()) or 7) == 7
        lrplan.torch.find(model, optimizer, lambda s: loss(model, s), [0], steps=3, progress=False)
    train(twin, bind(twin), range(3))
    assert_same_weights(model, twin)
    assert len(calls) == 3


@BOTH
def test_its_hold_ends_with_it(bind):
    gc.disable()
    try:
        train(model := Net(), bind(model), [0])
        assert all(param.requires_grad for param in model.parameters())
    finally:
        gc.enable()


def test_a_live_change_may_alter_options_but_no_algorithm():
    optimizer = from_plan(model := Net())
    train(model, optimizer, [0])
    optimizer.run.change(MUON.replace(optimizer={"muon": {"ns_steps": 3, "scale": "original"}}))
    with refused("does not fit adamw"):
        optimizer.run.change(MUON.replace(optimizer="adamw"))
    train(model, optimizer, [1])
    found = {(g.get("ns_steps"), g.get("adjust_lr_fn")) for g in optimizer.param_groups}
    assert found == {(None, None), (3, "original")}


@pytest.mark.parametrize("carry", [by_state_dict, by_flat_checkpoint])
@pytest.mark.parametrize(("before", "after"), [("adamw", "muon"), ("muon", "adamw")])
def test_another_algorithm_on_resume_needs_a_reset(carry, before, after, tmp_path):
    train(model := Net(), optimizer := from_plan(model, {**BASE, "optimizer": before}), range(2))
    plan = Plan(**BASE, optimizer=after)
    with refused("blocks.0.fc.weight", "reset"):
        carry(model, optimizer, lambda twin: from_plan(twin, plan), tmp_path / "refused")
    plan = plan.replace(on_load={"reset": "fc.weight"})
    with one_warning("optimizer"):
        twin, its = carry(model, optimizer, lambda twin: from_plan(twin, plan), tmp_path / "reset")
    assert not any(its.state.get(weight) for weight in hidden(twin))
    train(twin, its, [2])
    assert (its.run.step, its.state[twin.head.bias]["step"]) == (3, 3)
    assert ("exp_avg" in its.state[hidden(twin)[0]]) == (after == "adamw")


def test_a_stock_adamw_checkpoint_goes_on_under_muon_with_a_reset():
    train(model := Net(), stock := torch.optim.AdamW(model.named_parameters(), 0.01), range(2))
    plan = Plan(lr=0.01, optimizer="muon")
    with refused("not of muon", "blocks.0.fc.weight", "reset"):
        from_plan(model, plan).load_state_dict(stock.state_dict())
    optimizer = from_plan(model, plan.replace(on_load={"reset": "fc.weight"}))
    with one_warning("fc.weight"):
        optimizer.load_state_dict(stock.state_dict())
    train(model, optimizer, [2])
    assert (optimizer.run.step, optimizer.state[model.head.bias]["step"]) == (3, 3)


def test_a_parameter_that_joins_gets_its_algorithm():
    model, twin = Net(), Net()
    for weight in hidden(model):
        weight.requires_grad_(False)
    with one_warning("muon has no effect", category=UserWarning):
        optimizer = from_plan(model, {**BASE, "optimizer": "muon"})
    optimizer.param_groups[0]["betas"] = (0.9, 0.999)
    model.requires_grad_(True)
    optimizer.add_param_group({"params": [p for p in model.named_parameters() if "fc.w" in p[0]]})
    train(model, optimizer, range(3))
    train(twin, from_plan(twin, {**BASE, "optimizer": "muon"}), range(3))
    assert_same_weights(model, twin)


def test_but_not_one_that_the_optimizer_was_built_without():
    model = nn.ModuleDict({"a": nn.Linear(2, 2)})
    plan = {"lr": 1, "rules": [{"match": "a", "optimizer": "sgd"}]}
    optimizer, model["b"] = from_plan(model, plan), nn.Linear(2, 2)
    with refused("b.weight", "would need adamw", "built for sgd"):
        optimizer.add_param_group({"params": model["b"].named_parameters("b")})


class Counting(torch.optim.Optimizer):
    """It keeps one count in its state, and another beside its state dict."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.1})
        self.calls = 0

    @torch.no_grad()
    def step(self, closure=None):
        self.calls += 1
        self.state["k"] = count = self.state.get("k", 0) + 1
        for group in self.param_groups:
            for param in (param for param in group["params"] if param.grad is not None):
                param -= group["lr"] * param.grad / (count + self.calls)

    def state_dict(self):
        return {**super().state_dict(), "calls": self.calls}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.calls = state["calls"]


def with_muon(model):
    return torch.optim.Muon(hidden(model), 0.02), torch.optim.AdamW(rest(model), 0.01)


@pytest.mark.parametrize(
    "make",
    [
        own_pair,
        pytest.param(with_muon, marks=needs_muon),
        lambda model: (Counting(hidden(model)), Counting(rest(model))),
    ],
)
def test_a_list_moves_as_its_optimizers_do_by_hand(make):
    model, twin = Net(), Net()
    mine, theirs = make(model), make(twin)
    train(model, Together(*mine), range(2))
    train(twin, Together(*theirs), range(2))
    plan = {"total": 8, "schedule": "linear", "rules": [{"match": "blocks.1", "lr_mult": 1}]}
    optimizer = lrplan.torch.attach(mine, model, plan, 2 if isinstance(mine[0], Counting) else None)
    train(model, optimizer, range(2, 4))
    saved, optimizer = on_disk(optimizer.state_dict()), None
    optimizer = lrplan.torch.attach(make(model), model, plan)
    optimizer.load_state_dict(saved)
    train(model, optimizer, range(4, 6))
    peaks = [each.param_groups[0]["lr"] for each in theirs]
    for step in range(2, 6):
        for each, peak in zip(theirs, peaks, strict=True):
            each.param_groups[0]["lr"] = peak * (1 - step / 8)
        train(twin, Together(*theirs), [step])
    assert_same_weights(model, twin, 1e-6)


def test_a_member_keeps_its_hooks_and_sees_its_state_but_takes_no_step_alone():
    sgd, nadam = own_pair(model := Net())
    seen = []
    sgd.register_step_post_hook(lambda own, *_: seen.append(len(own.state)))
    train(model, optimizer := lrplan.torch.attach([sgd, nadam], model, {}), range(2))
    assert seen == [2, 2]
    assert nadam.state[model.head.bias] is optimizer.state[model.head.bias]
    with refused("the optimizer that `attach` returned"):
        sgd.step()
    with refused("obeys a plan already"):
        lrplan.torch.attach(optimizer, model, {})
    with refused("which of the attached optimizers"):
        optimizer.add_param_group({"params": nn.Linear(1, 1).named_parameters("new")})


def test_a_list_that_is_refused_is_left_as_it_was():
    sgd, nadam = own_pair(model := Net())
    before = sgd.state_dict(), nadam.state_dict()
    for optimizers, plan, *parts in [
        ([], {}, "no list"),
        ([sgd, "adamw"], {}, "no list"),
        ([sgd, nadam, torch.optim.Adam(model.head.parameters())], {}, "2 and 3 both hold"),
        ([sgd, torch.optim.LBFGS(rest(model))], {}, "LBFGS calls the closure"),
        ([sgd, torch.optim.Rprop(rest(model))], {}, "Rprop"),
        ([sgd, nadam], {"rules": [{"match": "typo", "lr": 1}]}, "matches no parameter"),
        ([sgd, nadam], {"optimizer": "sgd"}, "is sgd", "NAdam", "stem.weight"),
    ]:
        with refused(*parts):
            lrplan.torch.attach(optimizers, model, plan)
    assert (sgd.state_dict(), nadam.state_dict()) == before
    train(model, Together(sgd, nadam), [0])


def test_a_class_is_held_only_to_the_rates_of_its_own_parameters():
    class OneRate(Counting):
        @torch.no_grad()
        def step(self, closure=None):
            for param in (param for group in self.param_groups for param in group["params"]):
                param -= self.param_groups[0]["lr"] * param.grad

    model = Net()
    pair = [OneRate(hidden(model)), torch.optim.Adam(rest(model))]
    optimizer = lrplan.torch.attach(pair, model, {"schedule": "linear"}, total=8)
    optimizer.run.scale(0.5, "head")
    with refused("OneRate does not give each group its own rate"):
        optimizer.run.scale(0.5, "blocks.0")


def test_a_parameter_that_changes_its_optimizer_needs_a_reset():
    train(model := Net(), optimizer := lrplan.torch.attach(own_pair(model), model, {}), range(2))
    moved, kept = hidden(model)
    pair = (
        torch.optim.SGD([kept], 0.1, momentum=0.9),
        torch.optim.NAdam([moved, *rest(model)], 0.01),
    )
    with refused("blocks.0.fc.weight", "reset"):
        lrplan.torch.attach(pair, model, {}).load_state_dict(optimizer.state_dict())


def test_under_attach_a_rule_sets_options_but_no_other_algorithm():
    def attached(optimizer):
        plan = {"rules": [{"match": "head", "optimizer": optimizer}]}
        return lrplan.torch.attach(
            torch.optim.Adam(model.parameters(), betas=(0.5, 0.6)), model, plan
        )

    model = Net()
    optimizer = attached({"adam": {"beta2": 0.9}})
    assert [group["betas"] for group in optimizer.param_groups] == [(0.5, 0.6), (0.5, 0.9)]
    optimizer.run.change({})
    assert [group["betas"] for group in optimizer.param_groups] == [(0.5, 0.6)]
    for other in ("adamw", "sgd"):
        with refused("rule 1", f"is {other}", "attached is adam", "head.weight"):
            attached(other)


@needs_muon
def test_torchs_muon_takes_a_plans_options():
    muon, adamw = with_muon(model := Net())
    with refused("input_axes", "no such option"):
        lrplan.torch.attach([muon, adamw], model, {"optimizer": {"muon": {"input_axes": 0}}})
    with refused("is muon", "attached is adamw"):
        lrplan.torch.attach(torch.optim.AdamW(model.parameters()), model, {"optimizer": "muon"})
    plan = {"optimizer": {"muon": {"momentum": 0.5, "scale": "adamw"}}}
    train(model, lrplan.torch.attach([muon, adamw], model, plan), [0])
    assert [(g["momentum"], g["adjust_lr_fn"]) for g in muon.param_groups] == [
        (0.5, "match_rms_adamw")
    ]
    assert "momentum" not in adamw.param_groups[0]


def test_separate_runs_share_a_plan():
    model, twin = Net(), Net()
    rules = [{"match": "head", "lr_mult": 0.1}, {"role": "hidden", "frozen_until": 1}]
    plan = {"layer_decay": 0.5, "rules": rules}
    apart = Together(*(lrplan.torch.attach(each, model, plan) for each in own_pair(model)))
    train(model, apart, range(3))
    train(twin, from_list(twin, plan), range(3))
    assert_same_weights(model, twin)
