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
from lrplan.optax import _curves, optimizer, rates, resume, run_of, with_run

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


@pytest.mark.parametrize("way", ["as tx", "as saved", "under a new tx", "by hand"])
def test_an_nnx_optimizer_resumes_in_place(through_orbax, way):
    def build():
        model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
        return model, nnx.Optimizer(model, optimizer(PLAN), wrt=nnx.Param)

    def update(model, its):
        its.update(model, nnx.grad(lambda m: m.bias[...].sum())(model))

    update(*(old := build()))
    model, new = build()
    params = nnx.state(model, nnx.Param)
    if way == "as tx":
        resume(new, through_orbax(nnx.state(old[1])), params)
    elif way == "by hand":
        state = resume(new.tx, through_orbax(nnx.state(old[1])), params)
        new.opt_state = jax.tree.structure(new.opt_state).unflatten(jax.tree.leaves(state))
    else:
        nnx.update(new, nnx.state(old[1]))
        tx = optimizer(PLAN.replace(lr=1))
        with one_warning("lr"):
            resume(tx if way == "as saved" else optax.chain(optax.clip(9), tx), new, params)
    update(model, new)
    moved = 0.4375 if way in ("as tx", "by hand") else 0.875
    assert (run_of(new).step, -model.bias[0]) == close((2, moved), rel=1e-5)
    assert float(rates(new.tx, new)["default"]) == close(moved * 6 / 7, rel=1e-6)


# Under gradients of 1, a fresh leaf moves by its rate times 1, then 1.5, 1.75 and 1.875.
MOMENTUM = Plan(optimizer={"sgd": {"momentum": 0.5}}, lr=1)
THREE = {name: jnp.ones(1) for name in "abc"}


def moves(tx, state, params):
    updates, state = tx.update(jax.tree.map(jnp.ones_like, params), state, params)
    return state, [-float(x) for leaf in jax.tree.leaves(updates) for x in leaf.ravel()]


def parts(labels="xyz", **transforms):
    return optax.partition(transforms, dict(zip("abc", labels, strict=True)))


def test_several_plans_and_a_stock_part_resume_together(through_orbax):
    stock, double = optax.sgd(1, 0.5), MOMENTUM.replace(lr=2)
    old = parts(x=optimizer(MOMENTUM), y=optimizer(double), z=stock)
    saved = through_orbax(moves(old, old.init(THREE), THREE)[0])
    assert moves(old, resume(old, saved, THREE), THREE)[1] == [1.5, 3, 1.5]

    relabelled = parts("yxz", y=optimizer(MOMENTUM), x=optimizer(MOMENTUM), z=stock)
    new = optax.chain(optax.clip(9), relabelled)
    with one_warning('under "x"', "lr: 2 -> 1"):
        assert moves(new, resume(new, saved, THREE), THREE)[1] == [1.5, 1.5, 1.5]

    new = parts(x=optimizer(MOMENTUM), y=optimizer(double), z=optimizer(double))
    with one_warning('under "z"', "takes over"):
        assert moves(new, resume(new, saved, THREE, step=1), THREE)[1] == [1.5, 3, 3]


def test_a_part_may_join_or_leave_a_partition():
    frozen = parts("xxy", x=optimizer(MOMENTUM), y=optax.set_to_zero())
    both = parts(
        "xxy", x=optimizer(MOMENTUM), y=optimizer(MOMENTUM.replace(schedule={"linear": 4}))
    )
    with one_warning('under "y"'):
        state = resume(both, moves(frozen, frozen.init(THREE), THREE)[0], THREE)
    state, moved = moves(both, state, THREE)
    assert moved == [1.5, 1.5, 0.75]
    with one_warning('"c" is dropped'):
        resume(frozen, state, THREE)


def test_plans_in_a_chain_each_get_their_own_state():
    tx = optax.chain(optimizer(MOMENTUM.replace(lr=2)), optimizer(MOMENTUM))
    state = moves(tx, tx.init(THREE), THREE)[0]
    assert moves(tx, resume(tx, state, THREE), THREE)[1] == moves(tx, state, THREE)[1]


@pytest.mark.parametrize("source", ["ours", "stock"])
def test_stacked_layers_are_renamed_reset_and_added_one_by_one(source):
    old = optimizer(MOMENTUM, stacked="blocks") if source == "ours" else optax.sgd(1, 0.5)
    params = {"blocks": {"w": jnp.ones((2, 1))}}
    saved = moves(old, old.init(params), params)[0]
    on_load = {"rename": {"blocks": "layers"}, "reset": ["layers.0"]}
    tx = optimizer(MOMENTUM.replace(on_load=on_load), stacked="layers")
    params = {"layers": {"w": jnp.ones((3, 1))}}
    with one_warning("renames", "fresh"):
        state = resume(tx, saved, params, step=1)
    assert (moves(tx, state, params)[1], state.count.tolist()) == ([1, 1.5, 1], [0, 1, 0])


def test_a_leaf_keeps_its_moments_when_it_is_declared_stacked():
    params = {"blocks": {"w": jnp.ones((2, 1))}}
    whole, layered = optimizer(MOMENTUM), optimizer(MOMENTUM, stacked="blocks")
    for old, new in ((whole, layered), (layered, whole)):
        with one_warning():
            state = resume(new, moves(old, old.init(params), params)[0], params)
        assert (moves(new, state, params)[1], state.count.min()) == ([1.5, 1.5], 1)


def test_a_leaf_that_is_reset_as_it_is_declared_stacked_starts_afresh():
    params, whole = {"blocks": {"w": jnp.ones((2, 1))}}, optimizer(MOMENTUM)
    layered = optimizer(MOMENTUM.replace(on_load={"reset": ["blocks"]}), stacked="blocks")
    with one_warning("fresh"):
        state = resume(layered, moves(whole, whole.init(params), params)[0], params)
    assert (moves(layered, state, params)[1], state.count.max()) == ([1, 1], 0)


def test_moments_that_were_saved_in_half_precision_go_on_in_float32():
    """Under a steady gradient Adam's step is the rate, unless its mean of squares stalls."""
    tx, params = optimizer({"lr": 1}), {"w": jnp.ones(1, jnp.bfloat16)}
    state = tx.init(params)
    narrow = state._replace(moments=optax.tree.cast(state.moments, jnp.bfloat16))
    for start in (state, resume(tx, narrow, params)):
        _, updates = jax.lax.scan(lambda s, _: tx.update(params, s)[::-1], start, length=3000)
        assert float(updates["w"][-1, 0]) == close(-1, rel=2**-8)


def test_rates_are_read_inside_jit_through_wrappers_and_keep_their_labels():
    plan = PLAN.replace(optimizer="sgd", rules=[{"match": "a", "lr": 1, "frozen_until": 1}])
    tx = optax.MultiSteps(optax.apply_if_finite(optax.chain(optax.clip(9), optimizer(plan)), 1), 1)
    read = jax.jit(lambda state: rates(tx, state))
    state = tx.init(THREE)
    assert read(state) == {"a": 0, "default": 0.5}
    (run := run_of(state := steps(tx, state, 1, THREE)[0])).scale(2, "c")
    state = with_run(state, run)
    assert read(state) == {"a": 0.875, "default": 0.875}
    assert steps(tx, state, 1, THREE)[1] == 0.875
    with refused("no plans"):
        rates(optax.sgd(1), state)


def test_rates_are_read_of_one_plan_in_a_partition():
    tx = parts("xxy", x=optimizer(MOMENTUM), y=optimizer(MOMENTUM.replace(lr=2)))
    state = tx.init(THREE)
    assert rates(tx, state.inner_states["y"]) == {"default": 2}
    with refused("2 plans", "inner_states.x"):
        rates(tx, state)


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


def test_an_adjustment_outlasts_a_new_batch_under_tuned_at_even_without_resume():
    plan = Plan(optimizer="sgd", lr=1, tuned_at={"samples_per_update": 3})
    state = adjusted_state(optimizer(plan, samples_per_update=3))
    state, moved = steps(tx := optimizer(plan, samples_per_update=12), state, 1)
    with one_warning("samples_per_update"):
        assert moved == run_of(resume(tx, state, PARAMS)).lr("head", 4) == 2
