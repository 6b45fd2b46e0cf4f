"""Muon and the figures of monitoring, from their definitions. They share no code with lrplan."""

import numpy as np


def muon(weight, grads, lr, decay=0.0, momentum=0.95, nesterov=True, ns_steps=5, scale="adamw"):
    """An (outputs, inputs) matrix after an update for each gradient, or a stack of such."""
    weight, grads = np.float64(weight), np.float64(grads)
    if weight.ndim > 2:
        options = (lr, decay, momentum, nesterov, ns_steps, scale)
        return np.stack([muon(own, grads[:, at], *options) for at, own in enumerate(weight)])
    rows, columns = weight.shape
    factor = 0.2 * max(rows, columns) ** 0.5 if scale == "adamw" else max(1, rows / columns) ** 0.5
    average = np.zeros_like(weight)
    for grad in grads:
        average += (1 - momentum) * (grad - average)
        x = grad + momentum * (average - grad) if nesterov else average
        x = x / max(np.linalg.norm(x), 1e-7)
        for _ in range(ns_steps):
            gram = x @ x.T
            x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
        weight = weight * (1 - lr * decay) - lr * factor * x
    return weight


def matrices(array, reading):
    """`reading` gives each axis a letter: i for inputs, o for outputs, and s for a stack."""
    sides = [[axis for axis, each in enumerate(reading) if each == side] for side in "soi"]
    sizes = [int(np.prod([array.shape[axis] for axis in side])) for side in sides]
    return np.transpose(array, [axis for side in sides for axis in side]).reshape(sizes)


# Only under this scale does it show which side is taken for the outputs.
ORIGINAL = {
    "lr": 0.1,
    "rules": [{"kind": ["matrix", "embedding"], "optimizer": {"muon": {"scale": "original"}}}],
}


def assert_read_as(reading, before, grads, after, tolerance=2e-5):
    """That `ORIGINAL` moved it as those matrices."""
    start, end = (matrices(np.asarray(each), reading) for each in (before, after))
    grads = [matrices(np.asarray(grad), reading) for grad in grads]
    np.testing.assert_allclose(end, muon(start, grads, 0.1, scale="original"), 0, tolerance)


def figures(before, grad, after):
    """What monitoring must report of one tensor, from copies of it around an update."""
    before, grad, after = (np.asarray(each).astype("float64") for each in (before, grad, after))
    weight, update = (np.sqrt(np.mean(each**2)) for each in (before, after - before))
    return {
        "weight_rms": weight,
        "grad_rms": np.sqrt(np.mean(grad**2)),
        "update_rms": update,
        **({"update_ratio": update / weight} if weight else {}),
        "stalled": np.mean((after == before)[grad != 0]) if grad.any() else 0,
    }
