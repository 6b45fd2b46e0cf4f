"""Every optimizer of six libraries under a plan, against itself with its rates written by hand."""

import collections
import contextlib
import copy
import inspect
import random
import re

import dadaptation
import numpy as np
import prodigyopt
import pytest
import pytorch_optimizer as po
import schedulefree
import timm.optim
import torch
from helpers import ROOT, refused
from torch_helpers import Net, loss

import lrplan.torch

# The peers' own remarks are not ours to fix. Ours point at this file, and stay errors.
pytestmark = pytest.mark.filterwarnings(
    "ignore:::(torch|timm|pytorch_optimizer|schedulefree|dadaptation|prodigyopt)"
)

TOTAL, THAW, SAVES = 16, 4, (2, 9)
PARTS = ("stem", "blocks", "head")
ONE_RATE, NO_SCHEDULE = "its own rate", "a new rate at the next update"
OWN_RATES = "computes its own rates"
REFUSED = {
    **{
        f"{library}:DAdapt{kind}": ONE_RATE
        for library in ("dadaptation", "pytorch_optimizer")
        for kind in ("AdaGrad", "Adam", "Adan", "Lion", "SGD")
    },
    "prodigyopt:Prodigy": ONE_RATE,
    "pytorch_optimizer:Prodigy": ONE_RATE,
    "pytorch_optimizer:A2Grad": OWN_RATES,
    "pytorch_optimizer:AliG": OWN_RATES,
    "pytorch_optimizer:ASGD": "writes rates of its own",
    "pytorch_optimizer:AdaBound": "only the groups that it was built with",
    "pytorch_optimizer:ApolloDQN": NO_SCHEDULE,
    "pytorch_optimizer:BSAM": NO_SCHEDULE,
    "pytorch_optimizer:LOMO": "no `step`",
    "pytorch_optimizer:AdaLOMO": "no `step`",
    "pytorch_optimizer:SafeFP16Optimizer": "wrapper or an engine",
    "torch:ASGD": "one update late",
    "torch:LBFGS": "one group only",
    "torch:Rprop": "only at the first update",
}
# It works, but moves only pairs of tensors, so the trial ends in a warning.
UNTRIED = {"pytorch_optimizer:LoRARite"}
CANNOT_RUN = {
    **{f"timm:{n}": "CUDA|APEX|bitsandbytes" for n in timm.optim.list_optimizers("bnb*")},
    **{f"timm:{n}": "CUDA|APEX" for n in timm.optim.list_optimizers("fused*")},
    "pytorch_optimizer:CPUOffloadOptimizer": "CUDA|accelerator",
    "pytorch_optimizer:DeMo": "einops|process group",
    "pytorch_optimizer:DistributedMuon": "process group",
}
BY_THE_INNER_ONE = {"pytorch_optimizer:SAM"}


def with_own_kind_of_group(kind):
    def build(model, lr):
        params = list(model.parameters())
        groups = [[p for p in params if (p.ndim == 2) == muon] for muon in (True, False)]
        return kind([{"params": g, "use_muon": g[0].ndim == 2, "lr": lr} for g in groups], lr=lr)

    return build


def of_matrices(kind):
    return lambda model, lr: kind([p for p in model.parameters() if p.ndim == 2], lr=lr)


def around_adamw(kind):
    return lambda model, lr: kind(torch.optim.AdamW(model.parameters(), lr))


def over_adamw(kind):
    return lambda model, lr: kind(model.parameters(), torch.optim.AdamW, lr=lr)


def gsam(model, lr):
    inner = torch.optim.AdamW(model.parameters(), lr)
    rho = po.ProportionScheduler(po.LinearScheduler(inner, 100, lr, lr, lr), lr, lr, 0.05, 0.05)
    return po.GSAM(model.parameters(), inner, model, rho)


SPECIAL = {
    torch.optim.Muon: of_matrices(torch.optim.Muon),
    po.SpectralSphere: of_matrices(po.SpectralSphere),
    po.BSAM: lambda model, lr: po.BSAM(model.parameters(), 100, lr),
    po.Ranger21: lambda model, lr: po.Ranger21(model.parameters(), 1000, lr),
    po.AliG: lambda model, lr: po.AliG(model.parameters(), lr),
    po.WSAM: lambda model, lr: po.WSAM(model, model.parameters(), torch.optim.AdamW, lr=lr),
    po.GSAM: gsam,
    po.SaRA: lambda model, lr: po.SaRA(model.parameters(), lr=lr, threshold=0.3),
    **{
        kind: lambda model, lr, kind=kind: kind(torch.optim.SGD(model.parameters(), lr))
        for kind in (schedulefree.ScheduleFreeWrapper, schedulefree.ScheduleFreeWrapperReference)
    },
    po.AdaFactor: lambda model, lr: po.AdaFactor(model.parameters(), lr, relative_step=False),
    **{kind: with_own_kind_of_group(kind) for kind in (po.MuonClip, po.DistributedMuon)},
    **{kind: kind for kind in (po.AdamMini, po.LOMO, po.AdaLOMO)},
    **{kind: over_adamw(kind) for kind in (po.SAM, po.LookSAM, po.FriendlySAM)},
}


def builder(kind):
    first = next(iter(inspect.signature(kind).parameters))
    if kind in SPECIAL:
        return SPECIAL[kind]
    if first in ("optimizer", "base_optimizer", "base"):
        return around_adamw(kind)
    if "use_muon" in inspect.getsource(kind.__init__) and kind.__module__.startswith("pytorch_"):
        return with_own_kind_of_group(kind)
    return lambda model, lr: kind(model.parameters(), lr=lr)


def all_builders():
    found = {"timm:Lookahead": builder(timm.optim.Lookahead)}
    for name in timm.optim.list_optimizers():
        found[f"timm:{name}"] = lambda model, lr, name=name: timm.optim.create_optimizer_v2(
            model.parameters(), name, lr, weight_decay=0.01
        )
    for library in (torch.optim, po, schedulefree, prodigyopt, dadaptation):
        package = library.__name__.partition(".")[0]
        for name, kind in vars(library).items():
            is_own = inspect.isclass(kind) and kind.__module__.partition(".")[0] == package
            is_one = is_own and hasattr(kind, "zero_grad") and name != "Optimizer"
            if is_one and not issubclass(kind, torch.nn.Module):
                found[f"{package}:{name}"] = builder(kind)
    return found


BUILDERS = all_builders()


def peak_of(name):
    """Those that find their own step size take a rate of about 1."""
    return 1.0 if re.search("DAdapt|Prodigy", name) else 0.01


def seed(number):
    torch.manual_seed(number)
    random.seed(number)
    np.random.seed(number)


def update(name, model, optimizer, step):
    def closure():
        model.zero_grad()
        with torch.enable_grad():
            value = loss(model, step)
            trained = [p for p in model.parameters() if p.requires_grad]
            second_order = bool(re.search("(?i)hessian|SophiaH", name))
            grads = torch.autograd.grad(value, trained, create_graph=second_order)
        for param, grad in zip(trained, grads, strict=True):
            param.grad = grad.to_sparse() if name == "torch:SparseAdam" else grad
        return (None, value) if name.endswith("GSAM") else value.detach()

    seed(step)
    closure()
    wants_closure = re.search("SAM|Closure|LBFGS|AliG|Emo", name)
    optimizer.step(*[closure] * bool(wants_closure))


def inner_of(optimizer):
    held = (v for v in vars(optimizer).values() if isinstance(v, torch.optim.Optimizer))
    return next(held, optimizer)


class Planned:
    def __init__(self, name, model, head):
        rules = [{"match": "head", "lr_mult": head}, {"match": "stem", "frozen_until": THAW}]
        plan = {"lr": peak_of(name), "schedule": "linear", "rules": rules}
        self.optimizer = self.saver = BUILDERS[name](model, peak_of(name))
        if name in BY_THE_INNER_ONE:
            with refused("Call attach(optimizer.base_optimizer, ...)"):
                lrplan.torch.attach(self.optimizer, model, plan, 0, total=TOTAL)
            self.saver = self.optimizer.base_optimizer
        doubt = pytest.warns(UserWarning, match="could not be tried")
        with doubt if name in UNTRIED else contextlib.nullcontext():
            lrplan.torch.attach(self.saver, model, plan, 0, total=TOTAL)

    def before(self, step):
        assert self.saver.run.step == step

    def save(self):
        return self.saver.state_dict()

    def load(self, state, step):
        self.saver.load_state_dict(state)


class ByHand:
    """A group for each part. The stem's is added when it thaws."""

    def __init__(self, name, model, head):
        self.optimizer = BUILDERS[name](model, peak_of(name))
        # Wrappers that read no rate see the frozen group, and Lookahead counts on in it.
        self.is_wrapper = inner_of(self.optimizer) is not self.optimizer and "Free" not in name
        self.saver, self.model = self.optimizer, model
        if name in BY_THE_INNER_ONE:
            self.saver = inner_of(self.optimizer)
        self.rates = {"stem": peak_of(name), "blocks": peak_of(name), "head": head * peak_of(name)}
        self.part_of = {p: n.partition(".")[0] for n, p in model.named_parameters()}
        parts = [["stem"], ["blocks"], ["head"]] if head != 1 else [["stem"], ["blocks", "head"]]
        groups = self.optimizer.param_groups
        split = [
            {**group, "params": [p for p in group["params"] if self.part_of[p] in part]}
            for part in parts
            for group in groups
        ]
        groups[:] = [group for group in split if group["params"]]
        self.waiting = [] if self.is_wrapper else [g for g in groups if self.part(g) == "stem"]
        del groups[: len(self.waiting)]

    def part(self, group):
        return self.part_of[group["params"][0]]

    def before(self, step):
        self.model.stem.requires_grad_(step >= THAW)
        while step >= THAW and self.waiting:
            self.optimizer.param_groups.append(self.waiting.pop(0))
        for group in self.optimizer.param_groups:
            frozen = self.part(group) == "stem" and step < THAW
            group["lr"] = 0.0 if frozen else self.rates[self.part(group)] * (1 - step / TOTAL)

    def save(self):
        with self.with_all_groups():
            return self.saver.state_dict()

    @contextlib.contextmanager
    def with_all_groups(self):
        waiting = len(self.waiting)
        self.saver.param_groups.extend(self.waiting)
        yield
        self.waiting = [self.saver.param_groups.pop() for _ in range(waiting)][::-1]

    def load(self, state, step):
        self.before(step)
        groups, moments = self.saver.param_groups, self.saver.state
        with self.with_all_groups():
            self.saver.load_state_dict(state)
        if self.saver is not self.optimizer:  # the stock loader replaced what the wrapper shares
            groups[:] = self.saver.param_groups
            moments.update(self.saver.state)
            self.saver.param_groups, self.saver.state = groups, moments


def trained(way, name, head):
    def begin():
        seed(0)
        model = Net()
        run = way(name, model, head)
        for group in getattr(run, "waiting", ()):  # train() would miss it
            group.update({"train_mode": True} if "train_mode" in group else {})
        getattr(run.optimizer, "train", lambda: None)()
        return model, run

    model, run = begin()
    for step in range(TOTAL):
        run.before(step)
        if step in SAVES:
            weights, state = copy.deepcopy((model.state_dict(), run.save()))
            model, run = begin()
            model.load_state_dict(weights)
            run.load(state, step)
            run.before(step)
        update(name, model, run.optimizer, step)
    start = Net().state_dict()
    return {key: value - start[key] for key, value in model.state_dict().items()}


def assert_as_by_hand(name, head):
    ours, theirs = trained(Planned, name, head), trained(ByHand, name, head)
    assert theirs["head.weight"].any()
    assert theirs["stem.weight"].any()
    for key, moved in theirs.items():
        assert (ours[key] - moved).norm() <= 1e-5 * moved.norm(), key


def run_alone(name):
    optimizer = BUILDERS[name](model := Net(), peak_of(name))
    getattr(optimizer, "train", lambda: None)()
    update(name, model, optimizer, 0)


@pytest.mark.parametrize("name", sorted(BUILDERS.keys() - REFUSED.keys() - CANNOT_RUN.keys()))
def test_it_moves_as_with_its_rates_written_by_hand(name):
    assert_as_by_hand(name, head=3)


@pytest.mark.parametrize("name", REFUSED)
def test_it_is_refused_with_its_reason(name):
    with refused(REFUSED[name]):
        Planned(name, Net(), head=3)


@pytest.mark.parametrize("name", [name for name in REFUSED if REFUSED[name] == ONE_RATE])
def test_with_one_rate_it_follows_a_schedule_and_a_thaw(name):
    assert_as_by_hand(name, head=1)


@pytest.mark.parametrize("name", CANNOT_RUN)
def test_it_does_not_run_here_even_without_a_plan(name):
    with pytest.raises(Exception, match=CANNOT_RUN[name]):
        run_alone(name)


def test_the_docs_give_the_counts_and_name_the_refused():
    page = (ROOT / "docs/optimizers.md").read_text()
    tried = BUILDERS.keys() - CANNOT_RUN.keys()
    assert len(REFUSED) <= len(tried) / 10
    counts = (
        collections.Counter(name.partition(":")[0] for name in names)
        for names in (tried - REFUSED.keys(), REFUSED, CANNOT_RUN)
    )
    works, refusals, missing = counts
    for library in works | refusals:
        row = f"| {works[library]} | {refusals[library]} | {missing[library]} |"
        assert f"| {library.replace('_', '-')} {row}" in page
    assert f"| all | {works.total()} | {len(REFUSED)} | {len(CANNOT_RUN)} |" in page
    for name in (*REFUSED, *UNTRIED):
        assert f"`{name.partition(':')[2]}`" in page
