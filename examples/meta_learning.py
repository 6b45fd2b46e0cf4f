"""Learn a rate for each layer, by differentiating a short training run through `lr_scale`."""

import digits
import jax
import jax.numpy as jnp
import optax

import lrplan.optax

tx = lrplan.optax.optimizer({"optimizer": {"sgd": {"momentum": 0.9}}, "lr": 0.01})
keys = jax.random.split(jax.random.key(0))
start = {
    "body": jax.random.normal(keys[0], (64, 64)) / 8,
    "head": jax.random.normal(keys[1], (64, 10)) / 8,
}
training = digits.IMAGES[:1024].reshape(32, 32, 64), digits.LABELS[:1024].reshape(32, 32)
validation = digits.IMAGES[1024:], digits.LABELS[1024:]


def logits(params, images):
    return jnp.tanh(images @ params["body"]) @ params["head"]


def loss(params, batch):
    return optax.softmax_cross_entropy_with_integer_labels(
        logits(params, batch[0]), batch[1]
    ).mean()


def trained(log_scales):
    def update(carry, batch):
        params, state = carry
        scales = jax.tree.map(jnp.exp, log_scales)
        updates, state = tx.update(jax.grad(loss)(params, batch), state, lr_scale=scales)
        return (optax.apply_updates(params, updates), state), None

    return jax.lax.scan(update, (start, tx.init(start)), training)[0][0]


outcome = jax.jit(jax.value_and_grad(lambda log_scales: loss(trained(log_scales), validation)))
log_scales, meta = {"body": 0.0, "head": 0.0}, optax.adam(0.1)
meta_state = meta.init(log_scales)
for step in range(41):
    value, slopes = outcome(log_scales)
    if step % 10 == 0:
        rates = ", ".join(f"{name} {0.01 * jnp.exp(s):.3f}" for name, s in log_scales.items())
        print(f"validation loss {value:.3f} with the rates: {rates}")
    changes, meta_state = meta.update(slopes, meta_state)
    log_scales = optax.apply_updates(log_scales, changes)
digits.report(logits(trained(log_scales), digits.TEST_IMAGES))
