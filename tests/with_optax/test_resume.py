import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from flax.traverse_util import unflatten_dict
from helpers import ROOT, close, one_warning, refused

import lrplan.optax
from lrplan import Plan
from lrplan.optax import _curves, optimizer, resume, run_of, with_run

PARAMS = {"body": [{"w": jnp.ones(2)}], "head": {"w": jnp.ones(3)}}
PLAN = Plan(lr=0.5, schedule={"linear": 8})


def steps(tx, state, count, params=PARAMS):
    """The state after some updates, and how far the last one moved the head."""
    for _ in range(count):
        updates, state = jax.jit(tx.update)(jax.tree.map(jnp.ones_like, params), state, params)
    return state, -float(jax.tree.leaves(updates)[-1].ravel()[0])


@pytest.fixture
def through_orbax(tmp_path):
    def restore(state, target=None):
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(tmp_path / "saved", state, force=True)
            checkpointer.wait_until_finished()
            return checkpointer.restore(tmp_path / "saved", target)

    return restore


def adjusted_state(tx):
    state = steps(tx, tx.init(PARAMS), 2)[0]
    (run := run_of(state)).scale(0.5, "head")
    return steps(tx, with_run(state, run), 2)[0]


@pytest.mark.parametrize("with_target", [True, False])
def test_a_checkpoint_restores_under_another_schedule_with_its_history(through_orbax, with_target):
    tx = optimizer(Plan(lr=0.5, rules=[{"match": "body", "frozen": True}]))
    saved = through_orbax(adjusted_state(optimizer(PLAN)), tx.init(PARAMS) if with_target else None)
    with one_warning("schedule", "0.125 -> 0.25"):
        state = resume(tx, saved, PARAMS)
    state, moved = steps(tx, state, 1)
    assert moved == close(0.25, rel=1e-5)
    assert [entry["kind"] for entry in run_of(state).history] == ["scale", "change"]
    assert run_of(state).lr("head", 3) == 0.15625


def test_a_state_that_another_plan_updated_is_not_misreported():
    tx = optimizer(Plan(lr=0.5, rules=[{"match": "body", "lr": 1}]))
    state, moved = steps(tx, adjusted_state(optimizer(PLAN)), 2)
    assert moved == close(0.25, rel=1e-5)
    with refused("resume", "update 4"):
        run_of(state)
    with one_warning("update 4"):
        run = run_of(resume(tx, state, PARAMS))
    assert (run.step, run.lr("head", 3), run.lr("head", 4)) == (6, 0.15625, 0.25)


def test_a_restart_reaches_an_update_that_was_compiled_before_it():
    tx = optimizer(PLAN.replace(lr=1, on_change="restart"))
    steps(tx, tx.init(PARAMS), 1)
    with one_warning("restart"):
        state = resume(tx, adjusted_state(optimizer(PLAN)), PARAMS)
    assert steps(tx, state, 2)[1] == close(0.875, rel=1e-5)

    _curves._REGISTERED.clear()  # as in a new process
    jax.clear_caches()
    unresumed, moved = steps(tx, state, 1)
    assert np.isnan(moved)
    with refused("resume"):
        run_of(unresumed)
    assert steps(tx, resume(tx, state, PARAMS), 2)[1] == close(0.875, rel=1e-5)


def test_accumulation_is_added_kept_and_removed(through_orbax):
    tx = optimizer(PLAN)
    every_two = optax.MultiSteps(optax.chain(optax.clip(9), optimizer(PLAN)), 2)
    state = resume(every_two, through_orbax(adjusted_state(tx)), PARAMS)
    state = steps(every_two, state, 3)[0]
    assert (state.gradient_step, run_of(state).step) == (5, 5)
    state = resume(every_two, through_orbax(state), PARAMS)
    assert steps(every_two, state, 1)[1] == close(0.09375, rel=1e-5)
    with one_warning("1 accumulated"):
        assert run_of(resume(tx, through_orbax(state), PARAMS)).step == 5


def test_other_transformations_keep_their_state_or_are_said_to_lose_it():
    tx = optax.chain(optimizer(PLAN), optax.scale_by_schedule(lambda count: 1 / (1 + count)))
    state = steps(tx, tx.init(PARAMS), 3)[0]
    assert steps(tx, resume(tx, state, PARAMS), 1)[1] == close(0.3125 / 4, rel=1e-5)
    with one_warning("start fresh", "count"):
        resume(optax.apply_if_finite(tx, 3), state, PARAMS)


def test_a_state_with_a_copy_for_each_device_is_refused_clearly():
    tx = optimizer(PLAN)
    copies = jax.tree.map(lambda array: jnp.stack([array, array]), tx.init(PARAMS))
    for act in (run_of, lambda state: resume(tx, state, PARAMS)):
        with refused("pmap", "array[0]"):
            act(copies)


@pytest.mark.parametrize(
    ("name", "stock"),
    [
        ("adam", optax.adam(lrplan.schedule({"linear": {"length": 8, "start": 0.5}}))),
        ("adamw", optax.MultiSteps(optax.adamw(0.25, weight_decay=0), 1)),
        ({"sgd": {"momentum": 0.9}}, optax.sgd(lambda step: 0.25, 0.9)),
        ("sgd", optax.inject_hyperparams(optax.sgd)(0.25)),
    ],
    ids=["adam", "adamw", "momentum", "sgd"],
)
def test_a_stock_state_is_taken_over(through_orbax, name, stock):
    tx, saved = optimizer(PLAN.replace(optimizer=name)), steps(stock, stock.init(PARAMS), 4)[0]
    for form in (saved, through_orbax(saved)):
        with one_warning("takes over", "update 4"):
            state = resume(tx, form, PARAMS)
        assert steps(tx, state, 1)[1] == close(steps(stock, saved, 1)[1], rel=1e-4)


def test_a_stock_sgd_that_does_not_count_is_asked_for_its_step():
    tx, saved = (
        optimizer(PLAN.replace(optimizer={"sgd": {"momentum": 0.9}})),
        optax.sgd(1, 0.9).init(PARAMS),
    )
    with refused("step="):
        resume(tx, saved, PARAMS)
    with one_warning():
        assert run_of(resume(tx, saved, PARAMS, step=4)).lr("head") == 0.25


@pytest.mark.parametrize(
    ("saved", "part"),
    [
        (lambda: optax.adam(1).init({**PARAMS, "head": {"w": jnp.ones(9)}}), '"head.w"'),
        (lambda: optax.adam(1).init({"params": PARAMS}), "params.head.w"),
        (lambda: optax.sgd(1, 0.9).init(PARAMS), "trace"),
        (lambda: optax.amsgrad(1).init(PARAMS), "does not fit"),
        (lambda: PARAMS, "does not fit"),
        (lambda: optimizer(PLAN).init(PARAMS)._replace(record=jnp.ones(9, jnp.uint8)), "damaged"),
        (lambda: optimizer(PLAN).init(PARAMS)._replace(moments={}), "damaged"),
        (lambda: optimizer(PLAN).init(PARAMS)._replace(count=jnp.ones(7, int)), "damaged"),
    ],
)
def test_what_does_not_fit_raises(saved, part):
    with refused(part):
        resume(optimizer(PLAN), saved(), PARAMS)


def test_an_nnx_optimizer_resumes_from_a_tree_without_types(through_orbax):
    def build():
        model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
        return model, nnx.Optimizer(model, optimizer(PLAN), wrt=nnx.Param)

    def update(model, its):
        its.update(model, nnx.grad(lambda m: m.bias[...].sum())(model))

    update(*(old := build()))
    model, new = build()
    saved = through_orbax(nnx.state(old[1]))
    state = resume(new.tx, saved, nnx.state(model, nnx.Param))
    new.opt_state = jax.tree.structure(new.opt_state).unflatten(jax.tree.leaves(state))
    update(model, new)
    assert (run_of(new).step, model.bias[0]) == close((2, -0.4375), rel=1e-5)


def test_a_history_too_large_for_the_state_gives_up_its_oldest_part():
    tx = optimizer(PLAN)
    run = run_of(state := tx.init(PARAMS))
    random = np.random.default_rng(0)
    for _ in range(150):
        run.scale(1.01, ["head", "{head," + random.bytes(480).hex() + "}"])
    run = run_of(with_run(state, run))
    assert (run.history[0]["kind"], run.lr("head")) == ("merged", close(0.5 * 1.01**150))


def test_a_state_of_format_version_1_opens():
    saved = unflatten_dict(dict(np.load(ROOT / "tests/fixtures/optax-v1.npz")), sep=".")
    params = jax.tree.map(jnp.ones_like, saved["moments"]["mu"])
    state = resume(
        optimizer(ROOT / "tests/fixtures/plan-v1.yaml", samples_per_update=8), saved, params
    )
    assert (run_of(state).step, state.count.tolist(), state.factor.tolist()) == (
        5,
        [2, 2, 5, 5],
        [1, 1, 0.5, 1],
    )
    np.testing.assert_array_equal(
        state.moments["nu"]["1"]["bias"], saved["moments"]["nu"]["1"]["bias"]
    )
