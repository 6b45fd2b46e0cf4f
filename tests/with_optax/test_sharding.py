"""On two devices, weights move as on one, and every array stays where the user has put it."""

import contextlib

import jax
import numpy as np
import optax
import pytest
from helpers import one_warning
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from lrplan import Plan
from lrplan.optax import optimizer, rates, resume, run_of, with_run

RANDOM = np.random.default_rng(0)
SHAPES = {"blocks.kernel": (4, 4, 6), "blocks.bias": (4, 6), "conv.kernel": (2, 2, 4)}
PARAMS, GRADS = ({k: RANDOM.normal(size=s).astype("f") for k, s in SHAPES.items()} for _ in "pg")
PLAN = Plan(
    lr=0.1,
    weight_decay=0.1,
    optimizer="lamb",
    rules=[
        {"match": "blocks.0", "frozen_until": 1},
        {"match": "blocks.1", "optimizer": "lars"},
        {"match": ["conv", "blocks.2.kernel"], "optimizer": "muon"},
    ],
)
kinds = pytest.mark.parametrize(
    "kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"]
)


def placed(tree, mesh, *spec):
    return jax.device_put(tree, NamedSharding(mesh, P(*spec)))


def assert_placed_alike(one, other):
    for ours, theirs in zip(jax.tree.leaves(one), jax.tree.leaves(other), strict=True):
        assert ours.sharding.is_equivalent_to(theirs.sharding, ours.ndim)


def twice(tx, params, grads, state, jit=jax.jit):
    scales = {name: np.full(4, 0.5, "f") if "blocks" in name else 2.0 for name in SHAPES}
    update = jit(lambda g, s, p: tx.update(g, s, p, lr_scale=scales))
    return update(grads, update(grads, state, params)[1], params)


@pytest.fixture(scope="module")
def on_one_device():
    tx = optimizer(PLAN, stacked="blocks", monitor=1)
    return twice(tx, PARAMS, GRADS, tx.init(PARAMS))


@pytest.mark.parametrize(
    ("kind", "weights", "moments", "way"),
    [
        (AxisType.Auto, ["d"], ["d"], "jit"),
        (AxisType.Explicit, ["d"], ["d"], "jit"),
        (AxisType.Explicit, [None, "d"], [None, "d"], "with no mesh set"),
        (AxisType.Explicit, [], ["d"], "jit"),
        (AxisType.Explicit, ["d"], [None, "d"], "eager"),
    ],
    ids=str,
)
def test_an_update_on_a_mesh(on_one_device, kind, weights, moments, way):
    mesh, tx = jax.make_mesh((2,), ("d",), (kind,)), optimizer(PLAN, stacked="blocks", monitor=1)
    with contextlib.nullcontext() if way == "with no mesh set" else jax.set_mesh(mesh):
        params, grads = placed((PARAMS, GRADS), mesh, *weights)
        state = tx.init(params)
        first = state._replace(moments=placed(state.moments, mesh, *moments))
        updates, state = twice(
            tx, params, grads, first, (lambda f: f) if way == "eager" else jax.jit
        )
        assert rates(tx, with_run(state, run_of(state))) == pytest.approx(run_of(state).rates())
    assert_placed_alike((updates, state.moments), (params, first.moments))
    ours, theirs = (
        (moves, held._replace(record=None), run_of(held).stats(by="parameter"))
        for moves, held in ((updates, state), on_one_device)
    )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-5, 1e-5), ours, theirs)


@kinds
@pytest.mark.parametrize("reset", [None, "conv", "blocks.1"])
def test_resume_keeps_moments_and_wrappers_that_are_split_further_than_the_weights(kind, reset):
    def build(plan):
        return optax.chain(optimizer(plan, stacked="blocks"), optax.ema(0.5))

    mesh = jax.make_mesh((2,), ("d",), (kind,))
    params, ours, ema = placed(PARAMS, mesh), *build(PLAN).init(PARAMS)
    moments = placed(jax.tree.map(np.ones_like, ours.moments), mesh, "d")
    saved = ours._replace(moments=moments), ema._replace(ema=placed(GRADS, mesh, None, "d"))
    with one_warning("fresh") if reset else contextlib.nullcontext():
        ours, ema = resume(build(PLAN.replace(on_load=reset and {"reset": reset})), saved, params)
    assert_placed_alike((ours.moments, ema.ema), (moments, saved[1].ema))
    mu, trace = (np.asarray(ours.moments[key]["blocks.kernel"])[:, 0, 0] for key in ("mu", "trace"))
    assert [mu[0], trace[1], mu[2], mu[3]] == [1, reset != "blocks.1", 1, 1]  # layer 1 is LARS's
    assert np.asarray(ours.moments["mu"]["conv.kernel"]).all() == (reset != "conv")


@kinds
def test_moments_that_were_saved_elsewhere_or_whole_follow_the_weights(kind):
    mesh, tx = jax.make_mesh((2,), ("d",), (kind,)), optimizer({"lr": 1})
    other = jax.sharding.Mesh(mesh.devices[::-1], ("d",), axis_types=(kind,))
    params, state = placed(PARAMS, mesh, "d"), tx.init(PARAMS)
    for moments in (
        jax.device_get(state.moments),
        jax.device_put(state.moments, jax.devices()[1]),
        placed(state.moments, mesh),
        placed(state.moments, other, None, "d"),
    ):
        assert_placed_alike(
            resume(tx, state._replace(moments=moments), params).moments["nu"], params
        )
