"""What is particular to monitoring in a compiled step and a state of arrays."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from formulas import figures
from helpers import close, one_warning, refused

from lrplan import Plan
from lrplan.optax import _monitor, optimizer, resume, run_of, with_run

SGD = Plan(optimizer="sgd", lr=0.5)
ONES = {"w": jnp.ones(2)}


def stepper(tx):
    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return step


def test_the_state_has_one_structure_with_monitoring_on_and_off():
    off, on = (jax.eval_shape(optimizer(SGD, monitor=n).init, ONES) for n in (None, 5))
    assert off == on


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_stacked_layers_in_half_precision(dtype):
    random = np.random.default_rng(0)
    before, grad = (jnp.asarray(random.normal(size=(2, 20, 20)), dtype) for _ in range(2))
    rules = [{"match": "blocks.0", "lr": 1e-5}]
    tx, params = (
        optimizer(SGD.replace(lr=0.01, rules=rules), stacked="blocks", monitor=1),
        {"blocks": before},
    )
    after, state = jax.jit(stepper(tx))(params, tx.init(params), {"blocks": grad})
    with one_warning('"blocks.0"', "half precision", category=UserWarning):
        stats = run_of(state).stats(by="parameter")
    for layer, own in enumerate(stats.values()):
        del own["step"], own["lr"]
        assert own == close(figures(before[layer], grad[layer], after["blocks"][layer]), 1e-5)


def test_under_wrappers_it_measures_its_own_part_of_real_updates_in_a_scan():
    inner = optax.chain(optax.clip(1), optimizer(SGD, monitor=2), optax.scale(10))
    tx = optax.MultiSteps(inner, 2)

    def step(carry, grad):
        return stepper(tx)(*carry, {"w": jnp.full(2, grad)}), None

    state = jax.lax.scan(step, (ONES, tx.init(ONES)), jnp.array([0.25] * 4 + [3.0] * 5))[0][1]
    assert run_of(state).stats()["default"] == close(
        {"step": 2, "lr": 0.5, **figures([-1.5], [1], [-2])}
    )


def test_gradients_still_flow_through_lr_scale():
    tx = optimizer(SGD, monitor=1)

    def moved(scale):
        return tx.update(ONES, tx.init(ONES), ONES, lr_scale=scale)[0]["w"].sum()

    assert jax.jit(jax.grad(moved))(1.0) == -1


def test_an_nnx_optimizer_is_measured_and_adjusted():
    model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))
    its = nnx.Optimizer(model, optimizer(SGD, monitor=2), wrt=nnx.Param)
    its.update(model, jax.tree.map(jnp.ones_like, nnx.state(model, nnx.Param)))
    (run := run_of(its)).scale(0.5, "bias")
    assert run_of(with_run(its, run)).stats(by="parameter")["bias"]["update_rms"] == 0.5


def test_runs_of_one_plan_keep_their_own_figures():
    tx = optimizer(SGD, monitor=1)
    step, first = jax.jit(stepper(tx)), tx.init(ONES)
    runs = [run_of(step(ONES, first, {"w": jnp.full(2, grad)})[1]) for grad in (1.0, 2.0)]
    assert [run.stats()["default"]["grad_rms"] for run in runs] == [1, 2]
    assert run_of(first).stats() == {}


def test_a_record_that_is_full_to_its_end_is_not_written_over():
    tx = optimizer(SGD, monitor=1)
    state = tx.init(ONES)
    full = state._replace(record=state.record.at[-_monitor.room(1) :].set(7))
    state = tx.update(ONES, full, ONES)[1]
    np.testing.assert_array_equal(state.record, full.record)
    assert run_of(state).stats() == {}
    assert run_of(tx.update(ONES, resume(tx, state, ONES), ONES)[1]).stats()


def test_it_needs_the_weights():
    tx = optimizer(SGD, monitor=1)
    with refused("monitor", "params"):
        tx.update(ONES, tx.init(ONES))
