"""Jitted optimizer steps in JAX, beside Optax's own."""

import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
from timing import in_turns, report

import lrplan.optax

SCHEDULE = [{"warmup": 10}, {"cosine": 10**6}]


def tree(seed, blocks=50):
    """Each block has 6 leaves and 0.2M parameters."""
    random = np.random.default_rng(seed)
    block = {
        "q": (256, 256),
        "up": (256, 264),
        "down": (264, 256),
        "q_bias": (256,),
        "up_bias": (264,),
        "down_bias": (256,),
    }
    return {
        f"blocks_{i}": {k: jnp.asarray(random.normal(size=s), "float32") for k, s in block.items()}
        for i in range(blocks)
    }


def curve(peak):
    return optax.warmup_cosine_decay_schedule(0, peak, 10, 10**6)


def compare(title, transformations, blocks=50):
    grads, steps, notes = tree(1, blocks), {}, {}
    for name, tx in transformations.items():

        def update(params, state, grads, tx=tx):
            updates, state = tx.update(grads, state, params)
            return optax.apply_updates(params, updates), state

        carry = [params := tree(0, blocks), tx.init(params)]
        start = time.perf_counter()
        compiled = jax.jit(update, donate_argnums=(0, 1)).lower(*carry, grads).compile()
        notes[name] = f"traced and compiled in {time.perf_counter() - start:4.1f} s"

        def step(carry=carry, compiled=compiled):
            carry[:] = jax.block_until_ready(compiled(*carry, grads))

        steps[name] = step
    report(
        f"{title}, {6 * blocks} leaves and {blocks // 5}M parameters", in_turns(steps, 40), notes
    )


def planned(monitor=None, **keys):
    plan = {"lr": 1e-3, "weight_decay": 0.01, "schedule": SCHEDULE, **keys}
    return lrplan.optax.optimizer(plan, monitor=monitor)


def jax_adamw():
    labels = {name: dict.fromkeys(block, name) for name, block in tree(0).items()}
    each = {name: optax.adamw(curve(1e-3 * 0.95**i)) for i, name in enumerate(labels)}
    contenders = {
        "lrplan": planned(layer_decay=0.95),
        "optax.adamw, one rate": optax.adamw(curve(1e-3)),
        "optax.partition": optax.partition(each, labels),
    }
    compare("JAX AdamW step with 50 rates", contenders)


def jax_lars():
    ours = planned(optimizer="lars", trust={"decay_in_gradient": True})
    compare("JAX LARS step", {"lrplan": ours, "optax.lars": optax.lars(curve(1e-3), 0.01)})


def jax_lamb():
    compare(
        "JAX LAMB step",
        {
            "lrplan": planned(optimizer="lamb"),
            "optax.lamb": optax.lamb(curve(1e-3), weight_decay=0.01),
        },
    )


def jax_muon():
    ours = planned(rules=[{"kind": "matrix", "optimizer": "muon"}])
    theirs = optax.contrib.muon(curve(1e-3), weight_decay=0.01)
    compare("JAX Muon step", {"lrplan": ours, "optax.contrib.muon": theirs}, blocks=5)


def jax_monitoring():
    contenders = {
        "lrplan": planned(),
        "between measured updates": planned(monitor=10**6),
        "a measured update": planned(monitor=1),
    }
    compare("JAX AdamW step under monitor=", contenders, blocks=20)
