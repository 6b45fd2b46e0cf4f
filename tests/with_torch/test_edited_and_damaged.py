"""Loading into a model that was edited, and loading a state that was damaged."""

import copy
import random
import warnings

import pytest
import torch
import torch.distributed.checkpoint as dcp
from helpers import one_warning, refused
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch_helpers import Net, assert_same_weights, on_disk, train

import lrplan.torch
from lrplan.torch._checkpoints.sharded import load_sharded
from lrplan.torch._optimizer import binding_of

pytestmark = pytest.mark.filterwarnings(
    "ignore:torch.distributed is disabled|TypedStorage is deprecated"
)


def layers(**rows):
    return nn.ParameterDict({name: torch.zeros(count, 2) for name, count in rows.items()})


def moved(model, optimizer, **gradients):
    before = copy.deepcopy(model)
    for name, param in model.items():
        param.grad = torch.full_like(param, gradients.get(name, 1.0))
    optimizer.step()
    return {name: round((before[name] - model[name]).mean().item(), 4) for name in model}


# After gradients of 1 and then -1 Adam moves by -1/19, and with fresh moments by -1.
KEPT, FRESH = -0.0526, -1.0


@pytest.fixture(params=["plain", "stock", "sharded", "stock sharded"])
def resume(request, tmp_path):
    """After one update of `embed`, `body` and `head`, a function that loads into another model."""
    old = layers(embed=4, body=3, head=3)
    if "stock" in request.param:
        optimizer = torch.optim.AdamW(old.named_parameters(), 1, weight_decay=0)
    else:
        optimizer = lrplan.torch.optimizer(old, {"lr": 1})
    moved(old, optimizer, head=-1)

    def resume(model, **on_load):
        new = lrplan.torch.optimizer(model, {"lr": 1, "on_load": on_load or None})
        if "sharded" in request.param:
            dcp.save({"it": get_optimizer_state_dict(old, optimizer)}, checkpoint_id=tmp_path)
            load_sharded(binding_of(new).checkpointer, model, tmp_path, "it")
        else:
            new.load_state_dict(on_disk(optimizer.state_dict()))
        return moved(model, new, **dict.fromkeys(model, -1))

    if request.param == "stock sharded":
        del optimizer.param_groups[0]["param_names"]
    return resume


def test_moments_follow_a_rename(resume):
    with one_warning("renames"):
        found = resume(layers(table=4, body=3, head=3), rename={"embed": "table"})
    assert found == {"table": KEPT, "body": KEPT, "head": FRESH}


def test_two_layers_may_swap_their_names(resume):
    with one_warning("renames"):
        found = resume(layers(embed=4, body=3, head=3), rename={"body": "head", "head": "body"})
    assert found == {"embed": KEPT, "body": FRESH, "head": KEPT}


@pytest.mark.parametrize("rows", [4, 6], ids=["the same shape", "a larger vocabulary"])
def test_a_layer_that_is_reset_starts_afresh(resume, rows):
    with one_warning("fresh moments"):
        found = resume(layers(embed=rows, body=3, head=3), reset=["embed"])
    assert found == {"embed": FRESH, "body": KEPT, "head": FRESH}


def test_a_shape_that_does_not_fit_says_to_reset(resume):
    with refused('"embed"', "(4, 2)", "on_load"):
        resume(layers(embed=6, body=3, head=3))


@pytest.mark.parametrize("kind", [torch.optim.Adafactor, torch.optim.Adagrad])
def test_so_do_moments_that_are_factored_or_made_at_the_start(kind):
    def bound(rows, **plan):
        model = layers(embed=rows)
        return model, lrplan.torch.attach(kind(model.parameters()), model, plan)

    moved(*(old := bound(4)))
    with refused("on_load"):
        bound(6)[1].load_state_dict(old[1].state_dict())
    new = bound(6, on_load={"reset": "embed"})
    with one_warning("fresh moments"):
        new[1].load_state_dict(old[1].state_dict())
    assert moved(*new) == moved(*bound(6))


class Counting(torch.optim.SGD):
    def step(self, closure=None):
        for group in self.param_groups:
            group["calls"] = group.get("calls", 0) + 1
        return super().step()


PLAN = {"lr": 0.01, "schedule": {"linear": 9}, "rules": [{"match": "stem", "frozen_until": 4}]}
JUNK = [None, "x", -1, float("nan"), [], {}, [None], torch.ones(7), torch.ones(2, 9), b"", ...]


def places(node):
    keys = node if isinstance(node, dict) else range(len(node))
    for key in keys:
        yield node, key
        if isinstance(node[key], dict | list):
            yield from places(node[key])


def damage(state, chance):
    by_key = {}  # each sort of place is as likely as another, however often it occurs
    for node, key in places(state):
        by_key.setdefault(key if isinstance(key, str) else type(node[key]), []).append((node, key))
    node, key = chance.choice(chance.choice(list(by_key.values())))
    if key == "lrplan" and chance.random() < 0.5:
        at, text = chance.randrange(len(node[key])), node[key]
        for group in state["param_groups"]:
            group[key] = text[:at] + chance.choice(["", "]", '"', "-"]) + text[at + 1 :]
    elif (junk := chance.choice(JUNK)) is ...:
        del node[key]
    else:
        node[key] = copy.deepcopy(junk)


@pytest.mark.parametrize("kind", ["adamw", "lamb", "lars", torch.optim.NAdam, Counting], ids=str)
def test_a_damaged_state_is_refused_and_changes_nothing_or_else_trains(kind):
    def trained(steps):
        model = Net()
        if isinstance(kind, str):
            optimizer = lrplan.torch.optimizer(model, {**PLAN, "optimizer": kind})
        else:
            optimizer = lrplan.torch.attach(kind(model.parameters()), model, PLAN, 0)
        train(model, optimizer, range(steps))
        return model, optimizer

    sound, (model, optimizer), refusals = trained(3)[1].state_dict(), trained(1), 0
    before = on_disk(optimizer.state_dict())
    for seed in range(120):
        damage(state := copy.deepcopy(sound), random.Random(seed))
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", lrplan.PlanChanged)
                optimizer.load_state_dict(state)
        except lrplan.PlanError:
            refusals += 1
            now = optimizer.state_dict()
            assert now["param_groups"] == before["param_groups"], seed
            torch.testing.assert_close(now["state"], before["state"], rtol=0, atol=0)
        else:  # what was hit is not read, or is still a value that it might have had
            train(model, optimizer, [0])
            optimizer.load_state_dict(copy.deepcopy(before))
    assert refusals > 30
    model.load_state_dict((twin := trained(1))[0].state_dict())
    for pair in ((model, optimizer), twin):
        train(*pair, range(1, 6))
    assert_same_weights(model, twin[0])
