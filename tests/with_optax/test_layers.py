"""Kinds and depths in trees that `scan` has stacked, or that `partition` has masked."""

import jax
import numpy as np
import optax
import pytest
from helpers import refused

import lrplan.optax

DECAYED = {"optimizer": "sgd", "lr": 1.0, "layer_decay": 0.5}


def ones(*shape):
    return np.ones(shape, "f")


def moves(tx, params):
    return jax.tree.map(lambda x: -np.asarray(x), tx.update(params, tx.init(params), params)[0])


def block():
    return {"norm": {"scale": ones(2)}, "mlp": {"kernel": ones(2, 2)}}


@pytest.mark.parametrize("ours", [["embed"], ["embed", "layer_0"], ["layer_1", "layer_3", "head"]])
def test_layer_decay_counts_the_blocks_that_another_optimizer_trains(ours):
    params = {f"layer_{i}": block() for i in range(4)}
    params |= {"embed": {"embedding": ones(2, 2)}, "head": {"kernel": ones(2, 2)}}
    alone = moves(lrplan.optax.optimizer(DECAYED), params)
    parts = {True: lrplan.optax.optimizer(DECAYED), False: optax.set_to_zero()}
    shared = moves(optax.partition(parts, {name: name in ours for name in params}), params)
    assert alone["embed"]["embedding"][0, 0] == 0.5**5
    for name in ours:
        jax.tree.map(np.testing.assert_array_equal, shared[name], alone[name])


def test_a_masked_leaf_need_not_be_placed():
    params = {"layer_0": block(), "layer_1": block(), "mystery": {"kernel": ones(2, 2)}}
    tx = optax.masked(lrplan.optax.optimizer(DECAYED), {n: n != "mystery" for n in params})
    assert moves(tx, params)["layer_0"]["norm"]["scale"][0] == 0.25


def test_masked_leaves_of_a_scanned_stack_are_counted_by_the_others():
    params = {"blocks": {"a": {"kernel": ones(3, 2, 2)}, "b": {"kernel": ones(3, 2, 2)}}}
    tx = lrplan.optax.optimizer(DECAYED, stacked="blocks")
    moved = moves(optax.masked(tx, {"blocks": {"a": True, "b": False}}), params)
    assert moved["blocks"]["a"]["kernel"][:, 0, 0].tolist() == [0.125, 0.25, 0.5]


@pytest.mark.parametrize("shapes", [[(8, 3, 16), (16, 3, 8)], [(512, 3), (512, 3, 8)]])
def test_leaves_that_are_stacked_on_another_axis_are_refused(shapes):
    params = {"layers": {name: ones(*shape) for name, shape in zip("ab", shapes, strict=True)}}
    with refused("stacked", "first axis"):
        lrplan.optax.optimizer({"lr": 1}, stacked="layers").init(params)


def test_a_scanned_norm_is_a_norm_without_stacked():
    norms = {
        "LayerNorm_0": {"scale": ones(3, 4), "bias": ones(3, 4)},
        "pre": {"scale": ones(3, 4)},
        "ln_1": {"weight": ones(3, 4)},
    }
    layers = {"mlp": {"kernel": ones(3, 4, 4)}, "ada_norm": {"weight": ones(3, 4), "bias": ones(3)}}
    plan = {"optimizer": "sgd", "lr": 1, "rules": [{"kind": "norm", "frozen": True}]}
    moved = moves(lrplan.optax.optimizer(plan), {"blocks": norms | layers})["blocks"]
    assert {name for name in moved if any(x.any() for x in moved[name].values())} == layers.keys()
