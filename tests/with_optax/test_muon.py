"""Muon where there are only names to tell a kernel's outputs from its inputs."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization
from formulas import ORIGINAL, assert_read_as, muon
from helpers import one_warning, refused

from lrplan import Plan
from lrplan.optax import optimizer, rates, resume, run_of


def random_like(tree, seed):
    random = np.random.default_rng(seed)
    return jax.tree.map(lambda a: random.normal(size=a.shape).astype(a.dtype), tree)


def shaped(**shapes):
    return random_like({k.replace("__", "."): np.ones(s, "f") for k, s in shapes.items()}, 0)


def train(tx, params, seeds=(1,), state=None):
    state, update = state or tx.init(params), jax.jit(tx.update)
    for seed in seeds:
        updates, state = update(random_like(params, seed), state, params)
        params = optax.apply_updates(params, updates)
    return params, state


def assert_read(readings, params, **keywords):
    """`readings` has one for each kernel, under the end of its name."""
    params = random_like(params, 0)
    trees = params, random_like(params, 1), train(optimizer(ORIGINAL, **keywords), params)[0]
    before, grad, after = (
        {
            jax.tree_util.keystr(p, simple=True, separator="."): a
            for p, a in jax.tree.leaves_with_path(t)
        }
        for t in trees
    )
    for part, reading in readings.items():
        [name] = [name for name in before if name.removesuffix(".value").endswith(part)]
        assert_read_as(reading, before[name], [grad[name]], after[name])


@pytest.mark.parametrize("scale", ["adamw", "original"])
def test_in_float64_it_is_the_formula(scale):
    plan = Plan(
        lr=0.1,
        weight_decay=0.2,
        rules=[{"kind": "matrix", "optimizer": {"muon": {"scale": scale}}}],
    )
    with jax.enable_x64():
        params = random_like({"kernel": np.ones((4, 9))}, 0)
        moved = train(optimizer(plan), params, (1, 2, 3))[0]["kernel"]
    grads = [random_like(params, seed)["kernel"].T for seed in (1, 2, 3)]
    np.testing.assert_allclose(
        moved.T, muon(params["kernel"].T, grads, 0.1, 0.2, scale=scale), 0, 1e-12
    )


class Zoo(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Dense(9)(nn.Embed(3, 4)(x))
        x = nn.Conv(18, (2, 2), feature_group_count=9)(nn.Conv(9, (2,))(x))
        x = nn.ConvTranspose(40, (2,), transpose_kernel=True)(nn.ConvTranspose(3, (2,))(x))
        x = nn.MultiHeadAttention(2, qkv_features=6, use_bias=False)(x)
        many = nn.vmap(nn.Dense, variable_axes={"params": 0}, split_rngs={"params": True})
        return many(50)(x), many(50, name="experts")(x)


def test_flax_linens_layers():
    readings = {
        "Embed_0.embedding": "io",
        ".Dense_0.kernel": "io",
        "Conv_0.kernel": "iiio",
        "Conv_1.kernel": "iio",
        "ConvTranspose_0.kernel": "ioi",
        "ConvTranspose_1.kernel": "iio",
        "query.kernel": "ioo",
        "value.kernel": "ioo",
        "out.kernel": "iio",
        "VmapDense_0.kernel": "sio",
        "experts.kernel": "sio",
    }
    assert_read(readings, jax.eval_shape(Zoo().init, jax.random.key(0), jnp.zeros((2, 2, 2), int)))


def test_equinox_layers_tell_by_their_type():
    def model(key):
        return {
            "a": eqx.nn.Linear(2, 7, key=key),
            "b": eqx.nn.Conv2d(2, 12, 2, key=key),
            "c": eqx.nn.ConvTranspose1d(2, 7, 2, key=key),
            "d": eqx.nn.Embedding(3, 7, key=key),
            "e": eqx.nn.GRUCell(2, 3, key=key),
            "f": eqx.filter_vmap(lambda k: eqx.nn.Conv1d(2, 7, 2, key=k))(jax.random.split(key)),
            "g": eqx.filter_vmap(lambda k: eqx.nn.Linear(2, 7, key=k))(jax.random.split(key)),
        }

    readings = dict(zip("abcdfg", ["oi", "oiii", "oii", "io", "soii", "soi"], strict=True))
    readings = {f"{name}.weight": reading for name, reading in readings.items()}
    assert_read(readings | {"weight_ih": "oi"}, eqx.filter_eval_shape(model, jax.random.key(0)))


def test_each_stacked_layer_is_read_on_its_own():
    attention = {
        "query": {"kernel": np.ones((3, 4, 2, 5), "f")},
        "out": {"kernel": np.ones((3, 2, 5, 4), "f")},
    }
    params = {"blocks": {"attn": attention, "up": {"kernel": np.ones((3, 4, 9), "f")}}}
    assert_read(
        {"query.kernel": "sioo", "out.kernel": "siio", "up.kernel": "sio"}, params, stacked="blocks"
    )


@pytest.mark.parametrize(
    "shapes",
    [
        {"mixer__kernel": (2, 3, 4)},
        {"DenseGeneral_0__kernel": (2, 3, 4), "DenseGeneral_0__bias": (3, 4)},
        {"mlp__out__kernel": (2, 3, 4)},
        # Layers that `scan` has stacked, and `stacked` does not name:
        {"attn__query__kernel": (3, 4, 2, 2)},
        {"attn__q_proj__kernel": (3, 4, 4), "attn__o_proj__kernel": (3, 4, 4)},
        {"attn__query__kernel": (3, 4, 4), "attn__query__bias": (3, 4)},
        {"conv__kernel": (3, 2, 4, 4), "conv__bias": (3, 4)},
        {"block__conv__kernel": (3, 2, 4, 4), "block__norm__scale": (3, 4)},
    ],
    ids=str,
)
def test_a_kernel_whose_name_does_not_tell_is_refused_unless_it_is_frozen(shapes):
    with refused("kernel", "input_axes", "stacked"):
        optimizer(ORIGINAL).init(shaped(**shapes))
    rules = [{"match": "kernel", "frozen": True}, *ORIGINAL["rules"]]
    train(optimizer({**ORIGINAL, "rules": rules}), shaped(**shapes, bias=(2,)))


def test_input_axes_for_the_kernels_leaves_a_plain_matrix_as_it_is():
    plan = Plan(
        lr=0.1,
        rules=[
            {"kind": "matrix", "optimizer": {"muon": {"input_axes": [0, 1], "scale": "original"}}}
        ],
    )
    params = shaped(x=(2, 3, 9), y=(2, 9))
    moved = train(optimizer(plan), params)[0]
    for name, reading in {"x": "iio", "y": "io"}.items():
        assert_read_as(reading, params[name], [random_like(params, 1)[name]], moved[name])


def test_the_layers_of_one_leaf_may_have_different_optimizers():
    rules = [
        {"match": "blocks.0", "optimizer": "lamb", "frozen_until": 1},
        {"match": "blocks.1", "optimizer": {"muon": {"momentum": 0.5}}},
        {"match": "blocks.2", "optimizer": "lars"},
    ]
    plan, params = Plan(lr=0.1, weight_decay=0.1, rules=rules), shaped(blocks__kernel=(4, 3, 5))

    def apart(tree):
        return {f"blocks.{at}.kernel": own for at, own in enumerate(tree["blocks.kernel"])}

    txs, trees = (optimizer(plan, stacked="blocks"), optimizer(plan)), (dict, apart)
    results = []
    for tx, form in zip(txs, trees, strict=True):
        state, update = tx.init(form(params)), jax.jit(tx.update)
        for seed in range(3):
            state = resume(tx, state, form(params))
            updates, state = update(form(random_like(params, seed)), state, form(params))
        results.append((updates, run_of(state).trust_ratios()))
    np.testing.assert_allclose(
        results[0][0]["blocks.kernel"], list(results[1][0].values()), 0, 1e-6
    )
    assert results[0][1] == pytest.approx(results[1][1], rel=1e-5)


MUON = Plan(lr=0.1, optimizer="muon")
NET = shaped(
    layers_0__kernel=(2, 3), layers_1__kernel=(3, 4), layers_1__bias=(4,), layers_2__kernel=(4, 2)
)


@pytest.mark.parametrize("way", ["target", "no target", "msgpack"])
def test_a_state_holds_only_the_moments_in_use_and_restores(tmp_path, way):
    params, state = train(tx := optimizer(MUON), NET)
    assert state.moments["nu"]["layers_1.kernel"] == optax.MaskedNode()
    assert rates(tx, state) == pytest.approx(run_of(state).rates())
    if way == "msgpack":
        saved = serialization.msgpack_restore(serialization.to_bytes(state))
    else:
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(tmp_path / "saved", state)
            checkpointer.wait_until_finished()
            saved = checkpointer.restore(
                tmp_path / "saved", tx.init(NET) if way == "target" else None
            )
    jax.tree.map(
        np.testing.assert_array_equal, resume(tx, saved, params), resume(tx, state, params)
    )
    jax.tree.map(np.testing.assert_array_equal, resume(tx, saved, params).moments, state.moments)


def test_a_state_of_other_algorithms_is_refused_by_update():
    other = MUON.replace(optimizer="adamw", rules=[{"match": "layers_0", "optimizer": "muon"}])
    with refused("resume"):
        optimizer(MUON).update(NET, optimizer(other).init(NET), NET)


def test_optax_can_map_over_the_moments():
    state = (tx := optimizer(MUON)).init(NET)
    ones = optax.tree_map_params(tx, jnp.ones_like, state)
    assert [float(moment.min()) for moment in jax.tree.leaves(ones.moments)] == [1] * 7
    assert run_of(ones).step == 0


def test_muon_takes_over_from_a_stock_adamw_where_its_matrices_are_reset():
    params, saved = train(stock := optax.adamw(0.1, weight_decay=0), NET)
    with refused("muon", '"layers_1.kernel" in `on_load.reset`'):
        resume(optimizer(MUON), saved, params)
    tx = optimizer(MUON.replace(on_load={"reset": "layers_1.kernel"}))
    with one_warning("takes over"):
        moved = train(tx, params, [2], resume(tx, saved, params))[0]
    expected = train(stock, params, [2], saved)[0]
    name = "layers_1.kernel"
    expected[name] = muon(params[name], [random_like(params, 2)[name]], 0.1)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 0, 1e-5), moved, expected)


def test_a_leaf_that_is_declared_stacked_takes_no_moments_of_another_algorithm():
    params = shaped(blocks__kernel=(2, 3, 3), bias=(2,))
    saved = train(optimizer({"lr": 1}), params)[1]
    with one_warning("fresh"):
        state = resume(optimizer(ORIGINAL, stacked="blocks"), saved, params)
    assert not state.moments["mu"]["blocks.kernel"].any()


def test_an_nnx_optimizer_trains_and_resumes():
    def build():
        model = nnx.Sequential(*(nnx.Linear(3, 3, rngs=nnx.Rngs(seed)) for seed in range(3)))
        return model, nnx.Optimizer(model, optimizer(MUON), wrt=nnx.Param)

    (model, first), (twin, second) = build(), build()
    before = np.array(model.layers[1].kernel[...])
    grads = [random_like(nnx.state(model, nnx.Param), seed) for seed in (1, 2)]
    first.update(model, grads[0])
    nnx.update(twin, nnx.state(model))
    resume(second, nnx.state(first), nnx.state(twin, nnx.Param))
    nnx.jit(lambda its, net, grad: its.update(net, grad))(second, twin, grads[1])
    expected = muon(before, [each["layers"][1]["kernel"].get_value() for each in grads], 0.1)
    np.testing.assert_allclose(twin.layers[1].kernel[...], expected, 0, 1e-5)
