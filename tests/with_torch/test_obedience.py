"""Classes that do not do all that a plan may ask, and wrappers."""

import abc
import copy
import pickle
import random

import pytest
import torch
from helpers import close, one_warning, refused
from torch_helpers import Net, assert_same_weights, loss, moves, on_disk, ones, train

import lrplan.torch


class Plain(abc.ABC, torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 1.0})
        self.first_rates = [group["lr"] for group in self.param_groups]

    def rates(self):
        return [group["lr"] for group in self.param_groups]

    @torch.no_grad()
    def step(self, closure=None):
        for group, rate in zip(self.param_groups, self.rates(), strict=False):
            for param in (param for param in group["params"] if param.grad is not None):
                param.sub_(param.grad, alpha=rate)


class Highest(Plain):
    def rates(self):
        return [max(super().rates())] * len(self.param_groups)


class AsBuilt(Plain):
    def rates(self):
        return self.first_rates


class NoMoreGroups(Plain):
    def rates(self):
        return super().rates()[: len(self.first_rates)]


class ByPlace(Plain):
    def rates(self):
        return [rate / (1 + bool(at)) for at, rate in enumerate(super().rates())]


class Late(Plain):
    def rates(self):
        rates, self.last = getattr(self, "last", super().rates()), super().rates()
        return rates


PLANS = {
    "same": ({"lr": 1}, {"a": 1, "b": 1}),
    "schedule": ({"schedule": {"warmup": 2}}, {"a": 0.5, "b": 0.5}),
    "late decay": ({"schedule": [{"hold": 90}, "linear"], "total": 100}, {"a": 1, "b": 1}),
    "two rates": ({"rules": [{"match": "b", "lr_mult": 2}]}, {"a": 1, "b": 2}),
    "thaw": ({"rules": [{"match": "a", "frozen_until": 2}]}, {"a": 0, "b": 1}),
}
CANNOT = {
    Plain: [],
    Highest: ["two rates"],
    AsBuilt: ["schedule", "late decay", "two rates", "thaw"],
    NoMoreGroups: ["two rates", "thaw"],
    ByPlace: ["two rates", "thaw"],
    Late: ["schedule", "late decay", "two rates"],
}


@pytest.mark.parametrize("need", PLANS)
@pytest.mark.parametrize("kind", CANNOT)
def test_a_class_is_refused_for_just_those_plans_that_it_would_disobey(kind, need):
    (plan, expected), params = PLANS[need], ones("a", "b")
    optimizer = kind(params.values())
    if need not in CANNOT[kind]:
        assert moves(params, lrplan.torch.attach(optimizer, params, plan)) == expected
        return
    with refused(kind.__name__):
        lrplan.torch.attach(optimizer, params, plan)
    assert (type(optimizer), optimizer.param_groups[0].keys()) == (kind, {"params", "lr"})
    run = lrplan.torch.attach(optimizer, params, {}).run
    with refused(kind.__name__):
        run.change(plan)
    assert moves(params, optimizer) == {"a": 1, "b": 1}


@pytest.mark.parametrize(("kind", "match"), [(Highest, "b"), (Late, None), (NoMoreGroups, "b")])
def test_an_adjustment_that_it_would_disobey_is_refused(kind, match):
    optimizer = lrplan.torch.attach(kind((params := ones("a", "b")).values()), params, {})
    with refused(kind.__name__):
        optimizer.run.scale(2, match)
    assert (optimizer.run.history, moves(params, optimizer)) == ([], {"a": 1, "b": 1})


def test_groups_that_the_user_built_serve_a_class_that_takes_no_others():
    params = ones("a", "b")
    optimizer = NoMoreGroups([{"params": [params["b"]]}, {"params": [params["a"]]}])
    lrplan.torch.attach(optimizer, params, PLANS["two rates"][0])
    assert moves(params, optimizer) == {"a": 1, "b": 2}


def test_the_trial_leaves_no_trace(capsys):
    class Noisy(Plain):
        def step(self, closure=None):
            print("a step")
            self.log.append(random.random() + torch.rand(()).item())
            super().step()

        def __del__(self):
            freed.append(1)

    optimizer, freed = Noisy((model := Net()).parameters()), []
    optimizer.log, optimizer.model = [], model
    optimizer.register_step_pre_hook(lambda *_: freed.append(2))
    streams = random.getstate(), torch.get_rng_state().tolist()
    lrplan.torch.attach(optimizer, model, {"lr": 0.1, "layer_decay": 0.5})
    assert streams == (random.getstate(), torch.get_rng_state().tolist())
    assert (optimizer.log, freed, capsys.readouterr().out) == ([], [], "")
    assert_same_weights(model, Net())


def test_a_class_that_cannot_be_tried_is_taken_with_a_warning():
    class Picky(Plain):
        def rates(self):
            assert self.param_groups[0]["params"][0].item() == 1
            return super().rates()

    params = ones("a")
    with one_warning("could not be tried", category=UserWarning):
        optimizer = lrplan.torch.attach(Picky(params.values()), params, {"lr": 0.5})
    assert moves(params, optimizer) == {"a": 0.5}


class LooksAhead(Plain):
    def step(self, closure):
        params = [param for group in self.param_groups for param in group["params"]]
        torch._foreach_add_([param.data for param in params], 0.5)
        closure()
        torch._foreach_sub_([param.data for param in params], 0.5)
        super().step()


def test_a_class_that_moves_the_weights_before_its_closure_gets_the_gradient_there():
    ours, theirs = Net(), Net()
    plan = {"lr": 1, "rules": [{"match": "stem", "frozen": True}]}
    theirs.stem.requires_grad_(False)
    for model, optimizer in [
        (ours, lrplan.torch.attach(LooksAhead(ours.parameters()), ours, plan)),
        (theirs, LooksAhead([p for p in theirs.parameters() if p.requires_grad])),
    ]:
        optimizer.step(lambda model=model: loss(model, 0).backward())
    assert_same_weights(ours, theirs)


def test_a_class_with_another_first_base_survives_a_copy():
    optimizer = lrplan.torch.attach(Plain((model := Net()).parameters()), model, {"lr": 0.1})
    twin = pickle.loads(pickle.dumps((model, optimizer)))
    train(*twin, [0])
    assert (isinstance(twin[1], Plain), twin[1].run.step, optimizer.run.step) == (True, 1, 0)


class Shrinking(torch.optim.Optimizer):
    """A wrapper that reads the rates after the step of the optimizer inside it."""

    def __init__(self, inner):
        self.inner, self.param_groups = inner, inner.param_groups

    def step(self):
        self.inner.step()
        for group in self.param_groups:
            for param in group["params"]:
                param.data -= group["lr"] / 8

    def state_dict(self):
        return {"inner": self.inner.state_dict()}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state["inner"])


def test_a_wrapper_sees_the_rates_of_its_own_update_and_resumes():
    def bound():
        wrapper = Shrinking(torch.optim.SGD(params.values()))
        return lrplan.torch.attach(wrapper, params, {"lr": 8, "schedule": {"warmup": 4}}, 0)

    params = ones("w")
    wrapper = bound()
    assert moves(params, wrapper) == {"w": 2.25}
    (resumed := bound()).load_state_dict(copy.deepcopy(wrapper.state_dict()))
    assert [moves(params, resumed)["w"] for _ in range(2)] == close([4.5, 6.75])
    assert lrplan.torch.run_of(resumed).step == resumed.run.step == 3


def test_a_wrapper_that_would_not_save_the_run_is_refused_with_the_way_that_works():
    class Forgetful(Shrinking):
        def step(self):
            self.inner.step()

        def state_dict(self):
            return {}

    wrapper = Forgetful(torch.optim.SGD((params := ones("w")).values()))
    with refused("attach(optimizer.inner, ...)"):
        lrplan.torch.attach(wrapper, params, {"lr": 2}, 0)
    lrplan.torch.attach(wrapper.inner, params, {"lr": 2}, 0)
    assert moves(params, wrapper) == {"w": 2}
    assert on_disk(wrapper.inner.state_dict())["lrplan_names"] == ["w"]
