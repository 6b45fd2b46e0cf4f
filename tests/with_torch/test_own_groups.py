"""What the user built stays: groups, rates, names, options, and the state that groups hold."""

import copy

import pytest
import torch
from helpers import close, one_warning, refused
from ranks.jobs import load, save
from torch import nn
from torch_helpers import Net, assert_same_weights, moves, on_disk, ones, train

import lrplan.torch


class Averaging(torch.optim.Optimizer):
    """It counts in each group, and keeps in the first a gain that all of them share."""

    def __init__(self, params, lr=1.0):
        super().__init__(params, {"lr": lr, "k": 0, "gain": 0.125, "mode": "eval"})

    @torch.no_grad()
    def step(self, closure=None):
        gain = min(2 * self.param_groups[0]["gain"], 1)
        for group in self.param_groups:
            group.update(k=group["k"] + 1, gain=gain)
            for param in (param for param in group["params"] if param.grad is not None):
                self.state[param]["last"] = param.grad.clone()
                param.sub_(param.grad, alpha=group["lr"] * gain / group["k"])


def sgd(params, **groups):
    listed = [{"params": [params[n] for n in names], **keys} for names, keys in groups.items()]
    return torch.optim.SGD(listed, lr=1)


def layout(optimizer, params):
    name_of = {id(param): name for name, param in params.items()}
    return [
        (g["name"], "".join(name_of[id(p)] for p in g["params"])) for g in optimizer.param_groups
    ]


def test_groups_keep_their_places_and_names_and_are_split_only_while_the_plan_needs_it():
    params = ones(*"abcde")
    optimizer = sgd(params, e={}, cba={"name": "mine", "momentum": 0.5}, d={})
    dicts = list(map(id, optimizer.param_groups))
    run = lrplan.torch.attach(optimizer, params, {"lr": 1}, 0).run
    assert [members for _, members in layout(optimizer, params)] == ["e", "cba", "d"]
    as_built = layout(optimizer, params)
    assert len({name for name, _ in as_built}) == 3
    run.change({"lr": 1, "rules": [{"match": "b", "lr_mult": 2}]})
    assert layout(optimizer, params)[1::2] == [("mine", "ca"), ("mine", "b")]
    assert [group["momentum"] for group in optimizer.param_groups] == [0, 0.5, 0, 0.5]
    assert moves(params, optimizer) == {"a": 1, "b": 2, "c": 1, "d": 1, "e": 1}
    run.change({"lr": 1})
    assert (layout(optimizer, params), list(map(id, optimizer.param_groups))) == (as_built, dicts)


def test_a_list_of_names_is_split_with_its_group():
    params = ones(*"abc")
    optimizer = sgd(params, abc={"roles": ["x", "y", "z"]})
    lrplan.torch.attach(optimizer, params, {"rules": [{"match": "b", "lr_mult": 2}]}, 0)
    assert [group["roles"] for group in optimizer.param_groups] == [["x", "z"], ["y"]]


def test_within_lightning_the_names_of_a_split_group_differ():
    params = ones(*"ab")
    plan = {"rules": [{"match": "b", "lr_mult": 2}]}
    scope = {"__name__": "lightning.pytorch.core", "optimizer": sgd(params, ab={"name": "mine"})}
    exec(
        "attach(optimizer, *more)",
        scope | {"attach": lrplan.torch.attach, "more": (params, plan, 0)},
    )
    assert layout(scope["optimizer"], params) == [("mine", "a"), ("mine/2", "b")]


@pytest.mark.parametrize("key", ["lr", "lr_scale", "lr_mult"])
def test_a_plan_without_lr_keeps_each_groups_rate_and_one_with_it_warns(key):
    def attached(plan):
        optimizer = sgd(params := ones(*"abc"), a={key: 0.25}, bc={})
        return params, lrplan.torch.attach(optimizer, params, plan, 0)

    params, optimizer = attached({"schedule": {"warmup": 2}})
    optimizer.run.scale(3, "c")
    assert moves(params, optimizer) == {"a": 0.125, "b": 0.5, "c": 1.5}
    params, resumed = attached({"schedule": {"warmup": 2}})
    resumed.load_state_dict(on_disk(optimizer.state_dict()))
    assert moves(params, resumed) == {"a": 0.25, "b": 1, "c": 3}
    with one_warning("0.25 and 1", "Leave `lr` out", category=UserWarning):
        attached({"lr": 1})
    assert attached({"lr": 2, "rules": [{"match": "a", "lr_mult": 0.25}]})[1].run.lr("a") == 0.5


def test_rates_that_a_scheduler_has_moved_are_no_peaks():
    optimizer = sgd(params := ones("a"), a={"lr": 0.5, "initial_lr": 1})
    with refused("lr"):
        lrplan.torch.attach(optimizer, params, {}, 0)


@pytest.mark.parametrize("attach", [False, True])
def test_an_option_that_the_user_writes_outlasts_changes_and_a_resume(attach):
    plan = {"lr": 0.1, "optimizer": {"adamw": {"beta2": 0.95}}}

    def bound(model):
        if attach:
            return lrplan.torch.attach(torch.optim.AdamW(model.parameters()), model, plan)
        return lrplan.torch.optimizer(model, plan)

    optimizer = bound(model := Net())
    optimizer.param_groups[0].update(betas=(0.5, 0.95), eps=0.1)
    train(model, optimizer, [0])
    optimizer.run.scale(2, "head")
    resumed = bound(twin := copy.deepcopy(model))
    resumed.load_state_dict(on_disk(optimizer.state_dict()))
    for pair in ((model, optimizer), (twin, resumed)):
        pair[1].run.change({**plan, "lr": 0.2})
        train(*pair, [1])
        assert {(g["betas"], g["eps"]) for g in pair[1].param_groups} == {((0.5, 0.95), 0.1)}
    assert_same_weights(model, twin)


@pytest.mark.parametrize("momentum", [0.5, {"linear": {"start": 0.5, "to": 0.9}}], ids=str)
def test_an_option_that_the_plan_sets_is_not_the_users_to_write(momentum):
    plan = {"lr": 1, "optimizer": {"sgd": {"momentum": momentum}}}
    optimizer = lrplan.torch.optimizer(params := ones("w"), plan, 10)
    optimizer.param_groups[0]["momentum"] = 0.1
    with refused('group["momentum"]', "0.1", "0.5"):
        moves(params, optimizer)
    assert (moves(params, optimizer), optimizer.run.step) == ({"w": 1}, 1)


THAWING = {"lr": 1, "rules": [{"match": "a", "frozen_until": 4}]}


@pytest.mark.parametrize("save_at", [None, 2, 4, 5])
def test_a_frozen_group_counts_nothing_and_thaws_as_if_it_were_added(save_at):
    def bound():
        return params, lrplan.torch.attach(Averaging(params.values()), params, THAWING, 0)

    params, found = ones("a", "b"), []
    _, optimizer = bound()
    for step in range(6):
        if step == save_at:
            state, params = on_disk(optimizer.state_dict()), ones("a", "b")
            (optimizer := bound()[1]).load_state_dict(state)
        found.append(moves(params, optimizer))
    assert [each["a"] for each in found] == close([0, 0, 0, 0, 1, 1 / 2])
    assert [each["b"] for each in found] == close([1 / 4, 1 / 4, 1 / 3, 1 / 4, 1 / 5, 1 / 6])


def test_groups_with_other_counts_stay_apart_under_a_plan_that_treats_them_alike():
    params = ones("a", "b")
    optimizer = lrplan.torch.attach(Averaging(params.values()), params, THAWING)
    for _ in range(5):
        moves(params, optimizer)
    resumed = lrplan.torch.attach(Averaging(params.values()), params, {"lr": 2})
    with one_warning():
        resumed.load_state_dict(on_disk(optimizer.state_dict()))
    assert moves(params, resumed) == close({"a": 2 / 2, "b": 2 / 6})


@pytest.mark.parametrize("source", ["stock", "attached late"])
def test_state_in_groups_is_loaded_though_it_has_long_stood_still(source):
    params = ones("a")
    optimizer = Averaging(list(params.items()))
    for _ in range(3):
        moves(params, optimizer)
    optimizer.param_groups[0]["step"] = 3
    if source != "stock":
        lrplan.torch.attach(optimizer, params, {"lr": 1})
    resumed = lrplan.torch.attach(Averaging(params.values()), params, {"lr": 1})
    resumed.param_groups[0]["mode"] = "train"
    with one_warning("takes over") if source == "stock" else torch.enable_grad():
        resumed.load_state_dict(on_disk(optimizer.state_dict()))
    assert (resumed.param_groups[0]["mode"], moves(params, resumed)) == ("eval", {"a": 1 / 4})


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled|TypedStorage is deprecated")
@pytest.mark.parametrize("steps", [0, 3])
def test_the_step_of_zeros_before_a_distributed_checkpoint_counts_in_no_group(tmp_path, steps):
    def bound():
        model = Net()
        return model, lrplan.torch.attach(Averaging(model.parameters()), model, {"lr": 0.1})

    whole, saving, loading = bound(), bound(), bound()
    train(*whole, range(5))
    train(*saving, range(steps))
    save(*saving, tmp_path)
    load(*loading, tmp_path)
    for pair in (saving, loading):
        train(*pair, range(steps, 5))
        assert_same_weights(pair[0], whole[0])


def test_maximize_in_any_group_is_refused_under_trust():
    optimizer = sgd(params := ones("a", "b"), a={}, b={"maximize": True})
    with refused("maximize"):
        lrplan.torch.attach(optimizer, params, {"trust": True}, 0)


def trained_table(name="adamw"):
    table = nn.Embedding(4, 2)
    optimizer = lrplan.torch.optimizer(table, {"lr": 0.5, "optimizer": name})
    table.weight.sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    return table, optimizer


@pytest.mark.parametrize("rows", [2, 6])
@pytest.mark.parametrize("name", ["adamw", "lamb", "lars", "rmsprop"])
def test_a_tensor_resized_without_its_moments_is_refused_and_nothing_moves(name, rows):
    table, optimizer = trained_table(name)
    table.weight.data = torch.ones(rows, 2)
    table.weight.sum().backward()
    for _ in range(2):
        with refused('"weight" had the shape (4, 2)', "not resized"):
            optimizer.step()
    assert (table.weight.unique().tolist(), optimizer.run.step) == ([1], 1)
    del optimizer.state[table.weight]
    optimizer.step()
    assert (table.weight < 1).all()


def test_a_tensor_that_grew_with_its_moments_trains_on_and_resumes():
    table, optimizer = trained_table()
    state, table.weight = optimizer.state.pop(table.weight), nn.Parameter(torch.ones(8, 2))
    optimizer.state[table.weight] = {k: v.repeat(2, 1) if v.ndim else v for k, v in state.items()}
    optimizer.param_groups[0]["params"][0] = table.weight
    optimizer.run.scale(0.5)
    twin = copy.deepcopy(table)
    resumed = lrplan.torch.optimizer(twin, {"lr": 0.5, "optimizer": "adamw"})
    resumed.load_state_dict(on_disk(optimizer.state_dict()))
    for model, each in ((table, optimizer), (twin, resumed)):
        model.weight.sum().backward()
        each.step()
        assert model.weight.flatten().tolist() == close([0.75] * 16, 1e-6)


@pytest.mark.parametrize("refill", ["abc", "ba", "ac", "b"])
def test_a_group_that_was_refilled_is_refused_before_anything_moves(refill):
    model = nn.ParameterDict(ones(*"abc"))
    plan = {"optimizer": "sgd", "lr": 1, "rules": [{"match": "c", "lr_mult": 2}]}
    optimizer = lrplan.torch.optimizer(model, plan)
    moves(model, optimizer)
    optimizer.param_groups[0]["params"] = [model[name] for name in refill]
    with refused("refilled"):
        moves(model, optimizer)
    assert [param.item() for param in model.values()] == [0, 0, -1]


@pytest.mark.parametrize("second", [1, 0.5])
def test_the_same_plan_without_lr_changes_nothing(second):
    params, keys = ones("a", "b"), {"schedule": "linear", "blend": 5}
    optimizer = lrplan.torch.attach(sgd(params, a={}, b={"lr": second}), params, keys, 2, total=10)
    optimizer.run.change(keys)
    assert not optimizer.run.history
    assert optimizer.run.lr("b", 4) == close(0.6 * second)


def test_absolute_rates_are_not_multiplied_by_the_groups_own():
    params, schedule = ones("a", "b"), {"caffe.solver": {"base_lr": 0.1, "lr_policy": "fixed"}}
    with refused("absolute rates", "lr is left out"):
        lrplan.torch.attach(sgd(params, a={}, b={"lr": 0.5}), params, {"schedule": schedule}, 0)
