import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from helpers import close, reference, refused
from hypothesis import given, settings
from jax.sharding import NamedSharding, PartitionSpec
from strategies import UNITS, schedules

import lrplan
import lrplan.optax
from lrplan import Plan
from lrplan.optax import run_of, with_run

SGD = Plan(optimizer="sgd", lr=1)


def tree(seed=0, dtype=jnp.float32):
    random = np.random.default_rng(seed)
    shapes = {"body": {"kernel": (4, 2), "bias": (2,)}, "head": {"kernel": (2, 4)}}
    return jax.tree.map(
        lambda s: jnp.asarray(random.normal(size=s), dtype),
        shapes,
        is_leaf=lambda s: isinstance(s, tuple),
    )


def train(tx, params, steps, **more):
    @jax.jit
    def step(params, state, grads):
        updates, state = tx.update(grads, state, params, **more)
        return optax.apply_updates(params, updates), state

    state = tx.init(params)
    for index in range(steps):
        params, state = step(
            params, state, jax.tree.map(lambda p, i=index: jnp.sin(3 * p + i), params)
        )
    return params, state


def assert_close(one, other, tolerance=1e-5):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, tolerance, tolerance), one, other)


@reference("core/reference/schedules.json")
def test_every_recipe_under_jit(case):
    rates = jax.jit(lrplan.schedule(case["schedule"]))(jnp.array(case["updates"]))
    np.testing.assert_allclose(
        rates,
        case["rates"],
        max(case["rtol"], 2e-5),
        1e-12 if case["atol"] < 1e-8 else case["atol"],
    )


@settings(max_examples=25)
@given(schedules)
def test_every_native_curve_under_jit(spec):
    rate, steps = lrplan.schedule(spec, **UNITS), np.arange(0, 700, 3)
    np.testing.assert_allclose(jax.jit(rate)(jnp.asarray(steps)), rate(steps), 2e-5, 1e-30)


@pytest.mark.parametrize("far", [2**24 + 1, 2 * 10**9])
def test_boundaries_are_exact_far_out(far):
    steps = np.arange(far - 3, far + 4)
    for spec in [
        [{"hold": {"length": far, "start": 0}}, {"warmup": 3}],
        {"piecewise": {"boundaries": [far, 2**40], "values": [1, 2, 3]}},
        {"exponential": {"factor": 0.5, "every": far, "staircase": True}},
        {"exponential": {"factor": 1 - 1e-9}},
        {"repeat": {"phases": {"cosine": far}, "stretch": 1.01}},
        {"cooldown": far},
        {
            "caffe2.build_lr": {
                "base_learning_rate": 1,
                "policy": "cosine",
                "period": far,
                "t_mult": 1.5,
            }
        },
    ]:
        rate = lrplan.schedule(spec)
        np.testing.assert_allclose(jax.jit(jax.vmap(rate))(jnp.asarray(steps)), rate(steps), 1e-5)


def test_a_length_beyond_int32_is_refused_before_training():
    with refused("2^31"):
        lrplan.optax.optimizer(SGD.replace(schedule={"cosine": 2**32})).init(tree())


CURVE = [{"warmup": 2}, {"cosine": 9}]
RATE = lrplan.schedule({"product": {"of": [CURVE, 0.1]}})


@pytest.mark.parametrize(
    ("keys", "stock"),
    [
        ({}, optax.adamw(RATE, weight_decay=0.2)),
        ({"optimizer": "lamb"}, optax.lamb(RATE, weight_decay=0.2)),
        (
            {"optimizer": "lars", "trust": {"coefficient": 1, "decay_in_gradient": True}},
            optax.lars(RATE, 0.2, trust_coefficient=1),
        ),
    ],
    ids=["adamw", "lamb", "lars"],
)
def test_weights_equal_optaxs_own(keys, stock):
    ours = lrplan.optax.optimizer(Plan(lr=0.1, weight_decay=0.2, schedule=CURVE, **keys))
    assert_close(train(ours, tree(), 8)[0], train(stock, tree(), 8)[0])


def test_the_structure_of_the_state_does_not_depend_on_the_rates():
    rules = [{"match": "body", "frozen": True}, {"match": "head", "schedule": CURVE, "trust": True}]
    plans = [Plan(lr=1), Plan(lr=2, weight_decay=0.1, rules=rules)]
    first, second = (jax.eval_shape(lrplan.optax.optimizer(plan).init, tree()) for plan in plans)
    assert first == second


def test_optax_can_map_over_the_parts_that_are_shaped_like_the_parameters():
    tx = lrplan.optax.optimizer({"lr": 1})
    state = optax.tree_map_params(tx, lambda _, weight: weight, tx.init(tree()), tree())
    assert_close(state.moments, {"mu": tree(), "nu": tree()}, 0)
    assert run_of(state).step == 0


class LinenNet(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Embed(3, 2)(x)
        for index in range(11):
            init = nn.with_partitioning(nn.initializers.ones, (None, None))
            x = nn.Dense(2, kernel_init=init, name=f"layers_{index}")(x)
        return nn.Dense(1, name="head")(nn.LayerNorm(name="last")(x))


class NnxNet(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.embed = nnx.Embed(3, 2, rngs=rngs)
        self.layers = nnx.List([nnx.Linear(2, 2, rngs=rngs) for _ in range(11)])
        self.last = nnx.LayerNorm(2, rngs=rngs)
        self.head = nnx.Linear(2, 1, rngs=rngs)


class EquinoxNet(eqx.Module):
    embed: eqx.nn.Embedding
    layers: list
    last: eqx.nn.LayerNorm
    head: dict


def equinox_params():
    key = jax.random.key(0)
    layers = [eqx.nn.Linear(2, 2, key=key) for _ in range(11)]
    model = EquinoxNet(
        eqx.nn.Embedding(3, 2, key=key),
        layers,
        eqx.nn.LayerNorm(2),
        {"value": jnp.ones(1), "act": jax.nn.relu},
    )
    return eqx.filter(model, eqx.is_inexact_array)


@pytest.mark.parametrize(
    ("params", "names"),
    [
        (
            lambda: LinenNet().init(jax.random.key(0), jnp.zeros(1, int))["params"],
            ["Embed_0.embedding", "layers_2.kernel", "layers_10.kernel", "head.kernel"],
        ),
        (
            lambda: nnx.state(NnxNet(), nnx.Param),
            ["embed.embedding", "layers.2.kernel", "layers.10.kernel", "head.kernel"],
        ),
        (equinox_params, ["embed.weight", "layers.2.weight", "layers.10.weight", "head.value"]),
    ],
    ids=["linen", "nnx", "equinox"],
)
def test_names_kinds_and_depths_are_natural(params, names):
    plan = Plan(lr=1, layer_decay=0.5, rules=[{"kind": "norm", "lr": 3}])
    run = run_of(train(lrplan.optax.optimizer(plan), params(), 1)[1])
    assert [run.explain(name).split(":")[0] for name in names] == names
    assert [run.lr(name) for name in [*names, "last"]] == [2**-12, 2**-9, 2**-1, 1, 3]


def test_in_a_sorted_tree_only_names_can_place_a_leaf():
    params = {name: {"w": jnp.ones(1)} for name in ("adapter", "layers_0", "layers_1")}
    with refused("adapter.w", "before"):
        lrplan.optax.optimizer({"lr": 1, "layer_decay": 0.5}).init(params)
    with refused("no names"):
        lrplan.optax.optimizer(SGD).init([jnp.ones(1)])
    with refused('"a.b"'):
        lrplan.optax.optimizer(SGD).init({"a.b": jnp.ones(1), "a": {"b": jnp.ones(1)}})


@pytest.mark.parametrize("optimizer", ["adamw", "lars", "lamb"])
def test_stacked_layers_train_as_separate_ones_do(optimizer):
    rules = [
        {"match": "blocks.0", "frozen_until": 2},
        {"kind": "bias", "wd_mult": 0},
        {"match": "blocks.1", "trust": False},
    ]
    plan = Plan(optimizer=optimizer, lr=0.1, weight_decay=0.1, layer_decay=0.5, rules=rules)

    def stack(layers):
        return jax.tree.map(lambda *leaves: jnp.stack(leaves), *layers)

    layers = [tree(seed) for seed in range(3)]
    apart, state = train(lrplan.optax.optimizer(plan), {"blocks": layers}, 4)
    together, stacked = train(
        lrplan.optax.optimizer(plan, stacked="blocks"), {"blocks": stack(layers)}, 4
    )
    assert_close(together["blocks"], stack(apart["blocks"]))
    assert run_of(stacked).trust_ratios() == close(run_of(state).trust_ratios(), rel=1e-5)


def test_only_real_updates_count_under_wrappers():
    inner = optax.chain(
        optax.clip_by_global_norm(1e9), lrplan.optax.optimizer(SGD.replace(schedule={"linear": 4}))
    )
    tx = optax.apply_if_finite(optax.MultiSteps(inner, 2).gradient_transformation(), 9)
    state = TrainState.create(apply_fn=None, params={"w": jnp.zeros(())}, tx=tx)
    step = jax.jit(lambda state, grad: state.apply_gradients(grads={"w": grad}), donate_argnums=0)
    for grad in (1.0, 1.0, np.nan, 1.0, 1.0, 1.0):
        state = step(state, grad)
    assert (state.step, run_of(state).step, state.params["w"]) == (6, 2, -1.75)


def test_an_nnx_optimizer_is_read_and_adjusted():
    model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, lrplan.optax.optimizer({"lr": 1}), wrt=nnx.Param)
    step = nnx.jit(lambda m, o: o.update(m, nnx.grad(lambda m: m.bias[...].sum())(m)))
    step(model, optimizer)
    (run := run_of(optimizer)).scale(0.5, "bias")
    with_run(optimizer, run)
    step(model, optimizer)
    assert (run_of(optimizer).step, model.bias[0]) == close((2, -1.5), rel=1e-5)


def test_in_a_scan_with_bfloat16():
    tx, params = (
        lrplan.optax.optimizer(Plan(lr=0.25, schedule={"linear": 4})),
        tree(dtype=jnp.bfloat16),
    )

    def step(state, _):
        updates, state = tx.update(jax.tree.map(jnp.ones_like, params), state, params)
        return state, updates["body"]["bias"][0]

    state, updates = jax.lax.scan(step, tx.init(params), length=4)
    assert (updates.dtype, run_of(state).step) == (jnp.bfloat16, 4)
    assert updates.tolist() == close([-0.25, -0.1875, -0.125, -0.0625], rel=1e-2)


@pytest.mark.parametrize("sharded", [False, True])
def test_adjusting_never_recompiles_and_sharding_is_kept(sharded):
    tx, params, traces = lrplan.optax.optimizer({"optimizer": "lamb", "lr": 0.1}), tree(), []
    if sharded:
        mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,))
        params = jax.device_put(params, NamedSharding(mesh, PartitionSpec("x")))

    @jax.jit
    def step(state):
        traces.append(1)
        return tx.update(params, state, params)

    state = step(step(tx.init(params))[1])[1]
    before, compiled = step(state)[0], (len(traces), step._cache_size())
    (run := run_of(state)).scale(0.5, "head")
    after = step(with_run(state, run))[0]
    assert (len(traces), step._cache_size()) == compiled
    assert_close(after, {**before, "head": {"kernel": before["head"]["kernel"] / 2}})
    assert after["body"]["kernel"].sharding.is_equivalent_to(params["body"]["kernel"].sharding, 2)
    assert_close(train(tx, params, 3)[0], train(tx, tree(), 3)[0])


def test_with_run_refuses_a_changed_plan_and_a_stale_run():
    tx = lrplan.optax.optimizer(SGD)
    state = tx.init(tree())
    with refused("run_of"):
        with_run(tx.update(tree(), state)[1], run_of(state))
    (run := run_of(state)).change(SGD.replace(lr=2))
    with refused("resume"):
        with_run(state, run)


@pytest.mark.parametrize("optimizer", ["adamw", "lamb", "rmsprop"])
def test_gradients_through_lr_scale_match_finite_differences(optimizer):
    with jax.enable_x64():
        tx = lrplan.optax.optimizer(
            {"optimizer": optimizer, "lr": 0.001, "rules": [{"match": "head", "frozen_until": 2}]}
        )
        params = tree(dtype=jnp.float64)

        def loss(params):  # the gradient of one entry of the bias is exactly 0
            return (
                jnp.sum((params["body"]["kernel"] @ params["head"]["kernel"]) ** 2)
                + params["body"]["bias"][0] ** 2
            )

        @jax.jit
        def after_training(scale):
            def step(carry, _):
                updates, state = tx.update(
                    jax.grad(loss)(carry[0]), carry[1], carry[0], lr_scale=scale
                )
                return (optax.apply_updates(carry[0], updates), state), None

            return loss(jax.lax.scan(step, (params, tx.init(params)), length=5)[0][0])

        ones = jax.tree.map(lambda _: 1.0, params)
        slopes = jax.tree.leaves(jax.grad(after_training)(ones))
        assert float(jax.grad(after_training)(1.0)) == close(float(sum(slopes)))
        for slope, direction in zip(slopes, np.eye(3), strict=True):
            up, down = (
                after_training(jax.tree.structure(ones).unflatten(1 + h * direction))
                for h in (1e-5, -1e-5)
            )
            assert float(slope) == close(float(up - down) / 2e-5, rel=1e-5)


def test_weights_are_matched_to_gradients_by_name_and_the_state_may_be_numpys():
    tx, grads = (
        lrplan.optax.optimizer(SGD.replace(weight_decay=1)),
        {"act": None, "w": jnp.zeros(())},
    )
    state = jax.device_get(tx.init(grads))
    assert tx.update(grads, state, {"act": jax.nn.relu, "w": jnp.array(3.0)})[0]["w"] == -3


def test_mistakes_in_calling_update():
    tx = lrplan.optax.optimizer({"lr": 1, "weight_decay": 0.1})
    with refused("params"):
        tx.update(tree(), tx.init(tree()))
    with refused("lr_scale"):
        tx.update(tree(), tx.init(tree()), tree(), lr_scale={"head": 1.0})
    with refused("resume"):
        run_of(optax.adam(1).init(tree()))
