"""Train with Flax, save with Orbax, and resume under a new schedule."""

import tempfile
from pathlib import Path

import digits
import flax.linen as nn
import jax
import optax
import orbax.checkpoint as ocp

import lrplan.optax

PLAN = lrplan.load(Path(__file__).with_name("digits.yaml"))


class Model(nn.Module):
    @nn.compact
    def __call__(self, images):
        return nn.Dense(10, name="head")(nn.relu(nn.Dense(64, name="body")(images)))


def train(tx, params, state, until):
    def loss(params, images, labels):
        return optax.softmax_cross_entropy_with_integer_labels(
            Model().apply(params, images), labels
        ).mean()

    @jax.jit
    def update(params, state, batch):
        updates, state = tx.update(jax.grad(loss)(params, *batch), state, params)
        return optax.apply_updates(params, updates), state

    for step in range(lrplan.optax.run_of(state).step, until):
        params, state = update(params, state, digits.batch(step))
    return params, state


params = Model().init(jax.random.key(0), digits.IMAGES)
tx = lrplan.optax.optimizer(PLAN, total=200)
params, state = train(tx, params, tx.init(params), until=100)

with tempfile.TemporaryDirectory() as folder, ocp.StandardCheckpointer() as checkpointer:
    checkpointer.save(f"{folder}/100", {"params": params, "state": state})
    checkpointer.wait_until_finished()
    saved = checkpointer.restore(f"{folder}/100")

# A longer run on a straight line, which passes through the rates that the layers have now.
tx = lrplan.optax.optimizer(PLAN.replace(schedule="linear", on_change="continue"), total=300)
state = lrplan.optax.resume(tx, saved["state"], saved["params"])
print(lrplan.optax.run_of(state))
params, state = train(tx, saved["params"], state, until=300)
digits.report(Model().apply(params, digits.TEST_IMAGES))
