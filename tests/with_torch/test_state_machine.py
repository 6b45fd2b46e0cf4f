"""Updates, changes and restarts in random order.

The run must know every rate that was applied, keep the momentum, and refuse just what the manual
says that it refuses.
"""

import contextlib
import copy
import warnings

import torch
from helpers import close, refused
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule
from torch_helpers import on_disk, ones

import lrplan.torch

NAMES = ("body.a", "body.b", "head.a")
SGD = {"sgd": {"momentum": 0.5}}
SELECTED = {
    None: NAMES,
    "body": NAMES[:2],
    "head": NAMES[2:],
    "*.a": NAMES[::2],
    ("body.b", "head"): NAMES[1:],
}
plans = st.fixed_dictionaries(
    {
        "optimizer": st.just(SGD),
        "lr": st.sampled_from([0.1, 0.3]),
        "plateau": st.just({"patience": 0}),
        "schedule": st.sampled_from(
            [
                None,
                [{"warmup": "10%"}, "cosine"],
                {"exponential": {"factor": 0.5, "every": "40 samples"}},
                {"repeat": {"phases": {"linear": "32 samples"}, "stretch": 2}},
            ]
        ),
        "rules": st.sampled_from(
            [
                [],
                [{"match": "body", "lr_mult": 0.5}],
                [{"match": "body.a", "frozen": True}],
                [{"match": "*.a", "frozen_until": 6, "schedule": {"warmup": 3}}],
            ]
        ),
        "on_change": st.sampled_from(["follow", "continue", "restart"]),
        "blend": st.sampled_from([0, 3]),
    }
)


def refused_if(condition):
    return refused() if condition else contextlib.nullcontext()


def peak(plan, name):
    halved = name.startswith("body") and any(rule.lr_mult for rule in plan.rules)
    return plan.lr * (0.5 if halved else 1)


def is_frozen(plan, name, step):
    for each in plan.rules:
        if each.frozen:
            return name == "body.a"
        if each.frozen_until:
            return name.endswith(".a") and step < 6
    return False


def cannot_continue(run, plan, total, batch):
    """A training parameter's peak would change, or one of its two rates is 0."""
    if plan.on_change != "continue":
        return False
    followed = copy.deepcopy(run)
    followed.change(plan.replace(on_change="follow", blend=0), total, samples_per_update=batch)
    return any(
        peak(plan, name) != peak(run.plan, name) or 0 in (run.lr(name), followed.lr(name))
        for name in NAMES
        if not any(is_frozen(each, name, run.step) for each in (plan, run.plan))
    )


def asked(plan, total, batch):
    return lrplan.load(plan).replace(on_change=None, blend=None), total, batch


class Training(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.applied, self.momenta, self.lengths = [], dict.fromkeys(NAMES, 0.0), (400, 4)
        self.given = ({"optimizer": SGD, "lr": 0.1, "schedule": "linear"}, 4)
        self.params, self.optimizer = self.build(*self.given)

    def build(self, plan, batch):
        params = ones(*NAMES)
        return params, lrplan.torch.optimizer(params, plan, 400, samples_per_update=batch)

    @rule(count=st.integers(1, 4))
    def update(self, count):
        for _ in range(count):
            for param in self.params.values():
                param.data.zero_()
                param.grad = torch.ones_like(param)
            run = self.optimizer.run
            for name in (name for name in NAMES if not is_frozen(run.plan, name, run.step)):
                self.momenta[name] = 0.5 * self.momenta[name] + 1
            rates = {name: run.lr(name) for name in NAMES}
            self.optimizer.step()
            moved = {name: -param.item() for name, param in self.params.items()}
            assert moved == {name: rates[name] * self.momenta[name] for name in NAMES}
            self.applied.append(rates)

    @rule(factor=st.sampled_from([0.01, 0.7, 2]), match=st.sampled_from(list(SELECTED)))
    def scale(self, factor, match):
        run = self.optimizer.run
        wanted = [run.lr(name) * (factor if name in SELECTED[match] else 1) for name in NAMES]
        run.scale(factor, match)
        assert list(map(run.lr, NAMES)) == close(wanted)

    @rule(value=st.sampled_from([0.01, 0.7]), match=st.sampled_from(list(SELECTED)))
    def set_lr(self, value, match):
        run, names = self.optimizer.run, SELECTED[match]
        rises = any(0 < run.lr(n) * (1 + 1e-12) < run.lr(n, run.step + 1) for n in names)
        with refused_if(rises or not any(map(run.lr, names))):
            run.set_lr(value, match)
            assert max(map(run.lr, names)) == close(value)

    @rule(metric=st.integers(0, 3))
    def observe(self, metric):
        with refused_if(not self.optimizer.run.plan.plateau):
            self.optimizer.run.observe(metric)

    @rule(
        plan=st.none() | plans, total=st.sampled_from([None, 500]), batch=st.sampled_from([None, 8])
    )
    def change(self, plan, total, batch):
        run, lengths = self.optimizer.run, (total or self.lengths[0], batch or self.lengths[1])
        new = lrplan.load(plan or run.plan)
        differs = (new, lengths) != (run.plan, self.lengths)
        with refused_if(differs and cannot_continue(run, new, *lengths)):
            run.change(plan, total, samples_per_update=batch)
            self.lengths = lengths
            assert (run.plan, run.total) == (new, lengths[0])

    @rule()
    def preempt(self):
        state = self.optimizer.state_dict()
        self.params, self.optimizer = self.build(*self.given)
        self.optimizer.load_state_dict(on_disk(state))
        assert self.optimizer.state_dict()["param_groups"] == state["param_groups"]

    @rule(plan=plans, batch=st.sampled_from([4, 16]))
    def resume_under(self, plan, batch):
        params, optimizer = self.build(plan, batch)
        run, (given, given_batch) = self.optimizer.run, self.given
        known = (asked(run.plan, *self.lengths), asked(given, 400, given_batch))
        differs = asked(plan, 400, batch) not in known
        refusal = refused_if(differs and cannot_continue(run, lrplan.load(plan), 400, batch))
        with refusal, warnings.catch_warnings():
            warnings.simplefilter("ignore", lrplan.PlanChanged)
            optimizer.load_state_dict(on_disk(self.optimizer.state_dict()))
            self.params, self.optimizer, self.given = params, optimizer, (plan, batch)
            self.lengths = (400, batch) if differs else self.lengths

    @invariant()
    def every_past_rate_is_known_exactly(self):
        run = self.optimizer.run
        assert [{name: run.lr(name, s) for name in NAMES} for s in range(run.step)] == self.applied


TestTraining = Training.TestCase
TestTraining.settings = settings(max_examples=60, stateful_step_count=25)
