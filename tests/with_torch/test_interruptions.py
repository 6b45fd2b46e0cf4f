"""Hooks, signal handlers and Ctrl-C, at any moment of a step."""

import contextlib
import itertools
import random
import sys

import pytest
import torch
from helpers import close
from torch_helpers import moves, ones

import lrplan.torch

PLAN = {"lr": 1, "schedule": {"linear": 20}, "rules": [{"match": "a", "frozen_until": 2}]}


class Foreign(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 1.0})

    def step(self, closure=None):
        pairs = [(p, group["lr"]) for group in self.param_groups for p in group["params"]]
        torch._foreach_sub_([p.data for p, _ in pairs], [rate for _, rate in pairs])


def bound(kind):
    params = {name: torch.nn.Parameter(torch.ones(1)) for name in "ab"}
    if kind == "foreign":
        return params, lrplan.torch.attach(Foreign(params.values()), params, PLAN)
    if kind == "unfused":
        stock = torch.optim.SGD(params.values())
        return params, lrplan.torch.attach(stock, params, PLAN, 0)
    return params, lrplan.torch.optimizer(params, {**PLAN, "optimizer": "sgd"})


@contextlib.contextmanager
def at_event(number, action):
    """Act at the given call or return, which is where Python runs signal handlers."""
    events = itertools.count()

    def profile(frame, event, _):
        if event != "c_call" and next(events) == number:
            action()

    sys.setprofile(profile)
    try:
        yield events
    finally:
        sys.setprofile(None)


def strikes(kind, before):
    """A seeded sample of the moments of a step, each with an optimizer that is about to take it."""

    def ready():
        params, optimizer = bound(kind)
        for _ in range(before):
            moves(params, optimizer)
        for param in params.values():
            param.grad = torch.ones(1)
        return params, optimizer

    optimizer = ready()[1]
    with at_event(-1, None) as events:
        optimizer.step()
    count = next(events) - 3  # the last are those of leaving the block
    for number in random.Random(before).sample(range(count), min(count, 40)):
        yield number, *ready()


def interrupt(*_):
    raise KeyboardInterrupt


def assert_every_update_had_the_rate_on_record(params, run):
    fell = sum(run.lr("b", step) for step in range(run.step))
    assert 1 - params["b"].item() == close(fell, 1e-5)


kinds = pytest.mark.parametrize("kind", ["fused", "unfused", "foreign"])


@kinds
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("before", [1, 3], ids=["at the thaw", "later"])
def test_an_interrupted_update_is_counted_just_if_it_was_applied(kind, before):
    counts = set()
    for number, params, optimizer in strikes(kind, before):
        # The interrupt may strike as torch restores its gradient mode.
        stop = at_event(number, interrupt)
        with torch.enable_grad(), contextlib.suppress(KeyboardInterrupt), stop:
            optimizer.step()
        counts.add(optimizer.run.step)
        assert_every_update_had_the_rate_on_record(params, optimizer.run)
        moves(params, optimizer)
        rates = {name: optimizer.run.lr(name) for name in params}
        assert moves(params, optimizer) == close(rates, 1e-5)
    assert counts == {before, before + 1}


@kinds
@pytest.mark.parametrize("match", [None, "b"])
def test_a_signal_handler_may_scale_at_any_moment(kind, match):
    for number, params, optimizer in strikes(kind, 1):
        with at_event(number, lambda run=optimizer.run: run.scale(0.5, match)):
            optimizer.step()
        assert moves(params, optimizer)["b"] == close(0.45, 1e-5)
        assert_every_update_had_the_rate_on_record(params, optimizer.run)


@kinds
@pytest.mark.parametrize(("when", "count"), [("pre", 0), ("post", 1)])
def test_a_hook_may_raise_or_scale(kind, when, count):
    params, optimizer = bound(kind)
    register = getattr(optimizer, f"register_step_{when}_hook")
    with register(interrupt), pytest.raises(KeyboardInterrupt):
        moves(params, optimizer)
    assert optimizer.run.step == count
    register(lambda *_: optimizer.run.scale(0.5, "b"))
    for _ in range(3):
        moves(params, optimizer)
    assert_every_update_had_the_rate_on_record(params, optimizer.run)


@pytest.mark.parametrize("name", ["adamw", "lars"])
def test_a_hook_that_splits_a_group_under_trust_reaches_the_next_update(name):
    def second_move(adjust):
        params = ones("a", "b")
        optimizer = lrplan.torch.optimizer(params, {"lr": 0.1, "trust": True, "optimizer": name})
        with optimizer.register_step_post_hook(lambda *_: adjust and optimizer.run.scale(2, "b")):
            moves(params, optimizer)
        if not adjust:
            optimizer.run.scale(2, "b")
        return moves(params, optimizer)

    assert second_move(True) == second_move(False)
