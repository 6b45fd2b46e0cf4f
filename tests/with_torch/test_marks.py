"""What a model says of its own layers: their kinds when parametrized, and what not to decay."""

import pytest
import torch
from ruamel.yaml import YAML
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import lrplan.tools
import lrplan.torch

WAYS = {
    "parametrize": lambda layer: parametrize.register_parametrization(layer, "weight", nn.ReLU()),
    "weight_norm": parametrizations.weight_norm,
    "prune": lambda layer: prune.identity(layer, "weight"),
}


def undecayed(model, plan):
    """The parameters that an update with no gradient leaves as they are."""
    optimizer = lrplan.torch.optimizer(model, plan, total=2)
    for tensor in model.parameters():
        tensor.data.fill_(1)
        tensor.grad = torch.zeros_like(tensor)
    optimizer.step()
    return {name for name, tensor in model.named_parameters() if (tensor == 1).all()}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("names_alone", [False, True])
def test_a_parametrized_layer_keeps_its_kind(way, names_alone):
    table, norm = ("embed", "norm") if names_alone else ("first", "second")
    layers = {table: nn.Embedding(4, 4), norm: nn.LayerNorm(4), "fc": nn.Linear(4, 4, bias=False)}
    model = nn.ModuleDict({"inner": nn.ModuleDict({k: WAYS[way](v) for k, v in layers.items()})})
    plan = {"lr": 0.1, "weight_decay": 1, "rules": [{"kind": ["norm", "embedding"], "wd_mult": 0}]}
    tensors = dict(model.named_parameters())
    run = lrplan.torch.optimizer(tensors if names_alone else {"net": model}, plan).run
    assert all((run.weight_decay(name) > 0) == (".fc." in name) for name in tensors)


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4, bias=False)
        self.A_log, self.B, self.C = (nn.Parameter(torch.ones(4, 4)) for _ in range(3))
        self.gain = nn.Parameter(torch.ones(4))
        self.A_log._no_weight_decay = True
        self.B._optim = {"weight_decay": 0.0}


class Body(nn.Module):
    def __init__(self):
        super().__init__()
        self.cls_token, self.pos_embed = (nn.Parameter(torch.ones(1, 4)) for _ in range(2))
        self.blocks = nn.ModuleList(Mixer() for _ in range(3))

    def no_weight_decay(self):
        return {"cls_token", "dist_token", "blocks.1.C", "blocks.2.fc"}


def test_init_spares_what_the_model_asks_it_to():
    model = nn.ModuleDict({"body": Body(), "head": nn.Linear(4, 2, bias=False)})
    plan = YAML(typ="safe").load(lrplan.tools.init(model)) | {"lr": 0.5, "schedule": None}
    marked = {f"body.blocks.{i}.{leaf}" for i in range(3) for leaf in ("A_log", "B", "gain")}
    asked = {"body.cls_token", "body.blocks.1.C", "body.blocks.2.fc.weight"}
    assert undecayed(model, plan) == marked | asked


def test_match_takes_the_set_that_a_model_gives():
    model = Body()
    rule = {"match": model.no_weight_decay(), "wd_mult": 0, "optional": True}
    plan = lrplan.Plan(lr=0.5, weight_decay=1, rules=[rule])
    assert list(plan.rules[0].match) == sorted(model.no_weight_decay())
    assert undecayed(model, plan) == {"cls_token", "blocks.1.C", "blocks.2.fc.weight"}
