"""Reading lrplan's depths as a user would, and holding them to the order of a forward pass."""

import itertools
import json
import re
import zlib
from pathlib import Path

import pytest
from ruamel.yaml import YAML

import lrplan.tools
from lrplan._parameters.roles import roles
from lrplan._plan.options import LayerDecay
from lrplan.tools._models import model_of
from lrplan.tools._show import as_data

SLACK = 2  # levels
# Digests of the depths that the first release gave, to the models that it had right.
RELEASED = json.loads(Path(__file__).with_name("released_depths.json").read_text())


def depths_of(model, layer_decay=0.75):
    run = lrplan.tools.show({"lr": 1, "layer_decay": layer_decay}, model)
    return {name: about["depth"] for name, about in as_data(run)["parameters"].items()}


def pasted(refusal):
    """The first `layer_decay` that an error offers."""
    return YAML(typ="safe").load(re.search(r"`layer_decay: (.*?)`", str(refusal))[1])


def check_order(depths, uses):
    """No layer is more than two levels faster than one that runs after it in its tower."""
    assert uses
    for tower in {use.tower for use in uses.values()}:
        names = sorted((n for n in uses if uses[n].tower == tower), key=lambda n: uses[n].time)
        fastest = names[0]
        for _, together in itertools.groupby(names, lambda name: uses[name].time):
            together = list(together)
            slowest = max(together, key=depths.get)
            assert depths[slowest] - depths[fastest] <= SLACK, (
                f"{fastest} at depth {depths[fastest]} runs before {slowest} at {depths[slowest]}"
            )
            fastest = min(fastest, *together, key=depths.get)


def check_model(model, uses, is_refused, released=None):
    """Its depths are right; or it is refused, and they are right with the keys that are offered.

    `released` is its key among the models to which the first release gave the right depths.
    """
    layer_decay = 0.75
    if is_refused:
        with pytest.raises(lrplan.PlanError) as refusal:
            depths_of(model)
        layer_decay = pasted(refusal.value)
    depths = depths_of(model, layer_decay)
    check_order(depths, uses)
    assert len(set(depths.values())) > 2
    if released in RELEASED:
        assert digest(depths) == RELEASED[released]
    return layer_decay


def digest(depths):
    return zlib.crc32(json.dumps(sorted(depths.items())).encode())


def check_names_alone(model, uses):
    """With only its names and shapes, it is right too, at once or with the keys offered."""
    shapes = {name: tuple(tensor.shape) for name, tensor in model.named_parameters()}
    try:
        depths = depths_of(shapes)
    except lrplan.PlanError as refusal:
        depths = depths_of(shapes, pasted(refusal))
    check_order(depths, uses)


def check_roles(model, uses, layer_decay, *, ends=True):
    """The first layer to run is an input; and with `ends`, the outputs are the heads' last."""
    described = model_of(model)
    keys = LayerDecay(**layer_decay) if isinstance(layer_decay, dict) else LayerDecay(factor=1)
    found = roles(described, keys.layers, keys.before, keys.after)
    depths = depths_of(model, layer_decay)
    assert found[min(found.keys() & uses, key=lambda name: uses[name].time)] == "input"
    if ends:
        layers = [n for n in uses if described.by_name[n].kind == "matrix" and depths[n] == 0]
        assert {n for n in layers if found[n] == "output"} == {n for n in layers if uses[n].is_last}


def check_starter(model):
    """The plan that `init` writes binds to the model, and spares what the model asks it to."""
    plan = YAML(typ="safe").load(lrplan.tools.init(model))
    given = as_data(lrplan.tools.show(plan, model, at=50, total=100))["parameters"]
    for name in given.keys() & getattr(model, "no_weight_decay", set)():
        assert given[name]["weight_decay"] == 0
    assert any(about["weight_decay"] for about in given.values())
