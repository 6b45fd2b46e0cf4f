"""Updates, changes and restarts in random order: the run must know every rate that was applied."""

import contextlib
import warnings

import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule
from torch_helpers import on_disk, ones

import lrplan.torch

NAMES = ("body.a", "body.b", "head.a")
matches = st.sampled_from([None, "body", "head", "*.a", ["body.b", "head"]])
plans = st.fixed_dictionaries(
    {
        "optimizer": st.just("sgd"),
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
refusable = contextlib.suppress(lrplan.PlanError)


class Training(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.applied = []
        self.given = ({"optimizer": "sgd", "lr": 0.1, "schedule": "linear"}, 4)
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
            self.optimizer.step()
            self.applied.append({name: -param.item() for name, param in self.params.items()})

    @rule(
        how=st.sampled_from(["scale", "set_lr"]),
        value=st.sampled_from([0.01, 0.7, 2]),
        match=matches,
    )
    def adjust(self, how, value, match):
        with refusable:
            getattr(self.optimizer.run, how)(value, match)

    @rule(metric=st.integers(0, 3))
    def observe(self, metric):
        with refusable:
            self.optimizer.run.observe(metric)

    @rule(
        plan=st.none() | plans, total=st.sampled_from([None, 500]), batch=st.sampled_from([None, 8])
    )
    def change(self, plan, total, batch):
        with refusable:
            self.optimizer.run.change(plan, total, samples_per_update=batch)

    @rule()
    def preempt(self):
        state = self.optimizer.state_dict()
        self.params, self.optimizer = self.build(*self.given)
        self.optimizer.load_state_dict(on_disk(state))
        assert self.optimizer.state_dict()["param_groups"] == state["param_groups"]

    @rule(plan=plans, batch=st.sampled_from([4, 16]))
    def resume_under(self, plan, batch):
        params, optimizer = self.build(plan, batch)
        with refusable, warnings.catch_warnings():
            warnings.simplefilter("ignore", lrplan.PlanChanged)
            optimizer.load_state_dict(on_disk(self.optimizer.state_dict()))
            self.params, self.optimizer, self.given = params, optimizer, (plan, batch)

    @invariant()
    def every_past_rate_is_known_exactly(self):
        run = self.optimizer.run
        assert [{name: run.lr(name, s) for name in NAMES} for s in range(run.step)] == self.applied


TestTraining = Training.TestCase
TestTraining.settings = settings(max_examples=60, stateful_step_count=25)
