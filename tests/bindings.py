"""One interface over every binding, so that all of them run the same tests.

Each imports its framework when it is built, and so fails if that is missing.
"""

import copy
import io
import os
import pickle
import tempfile
from pathlib import Path

import numpy as np

DEVICE = os.environ.get("TORCH_TEST_DEVICE", "cpu")  # `make gpu` sets it


class InPlace:
    """For the bindings whose optimizer has a live `.run`."""

    @property
    def run(self):
        return self.optimizer.run

    def adjust(self, act):
        act(self.run)

    def change(self, plan, **units):
        self.run.change(plan, **units)


class Torch(InPlace):
    def __init__(self, plan, weights, total=None, **keywords):
        import torch

        import lrplan.torch

        self.torch = torch
        self.params = {
            name: torch.nn.Parameter(torch.tensor(w, device=DEVICE)) for name, w in weights.items()
        }
        self.optimizer = lrplan.torch.optimizer(self.params, plan, total, **keywords)

    def update(self, grads):
        for name, grad in grads.items():
            self.params[name].grad = self.torch.tensor(grad, device=DEVICE)
        self.optimizer.step()

    def weights(self):
        return {name: param.detach().cpu().numpy().copy() for name, param in self.params.items()}

    def save(self):
        self.torch.save(self.optimizer.state_dict(), stream := io.BytesIO())
        return stream.getvalue()

    def load(self, saved):
        self.optimizer.load_state_dict(self.torch.load(io.BytesIO(saved), weights_only=True))


class Optax:
    def __init__(self, plan, weights, total=None, **keywords):
        import jax

        import lrplan.optax

        self.jax, self.binding, self.total = jax, lrplan.optax, total
        self.keywords = keywords
        self.params = jax.tree.map(jax.numpy.asarray, dict(weights))
        self._build(plan)
        self.state = self.tx.init(self.params)

    def _build(self, plan):
        self.tx = self.binding.optimizer(plan, self.total, **self.keywords)
        self._update = self.jax.jit(self.tx.update)

    @property
    def run(self):
        return self.binding.run_of(self.state)

    def update(self, grads):
        updates, self.state = self._update(dict(grads), self.state, self.params)
        self.params = {name: self.params[name] + updates[name] for name in updates}

    def weights(self):
        return {name: np.array(param) for name, param in self.params.items()}

    def adjust(self, act):
        act(run := self.run)
        self.state = self.binding.with_run(self.state, run)

    def change(self, plan, **units):
        import warnings

        import lrplan

        self.keywords |= units
        self._build(plan)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", lrplan.PlanChanged)
            self.load(self.state)

    def save(self):
        return copy.deepcopy(self.jax.device_get(self.state))

    def load(self, saved):
        self.state = self.binding.resume(self.tx, saved, self.params)


class Keras(InPlace):
    def __init__(self, plan, weights, total=None, **keywords):
        import keras

        import lrplan.keras

        self.keras, self.model, self.variables = keras, keras.Model(), {}
        for name, value in weights.items():
            self.variables[name] = self.model.add_weight(value.shape, name=name)
            self.variables[name].assign(value)
        self.model.built = True
        self.optimizer = lrplan.keras.optimizer(self.model, plan, total, **keywords)

    def update(self, grads):
        tensors = [self.keras.ops.convert_to_tensor(grads[name]) for name in self.variables]
        self.optimizer.apply(tensors, list(self.variables.values()))

    def weights(self):
        return {name: variable.numpy().copy() for name, variable in self.variables.items()}

    def save(self):
        self.optimizer.save_own_variables(store := {})
        return pickle.dumps(store)

    def load(self, saved):
        self.optimizer.load_own_variables(pickle.loads(saved))


class Paddle(InPlace):
    def __init__(self, plan, weights, total=None, **keywords):
        import paddle

        import lrplan.paddle

        self.paddle, self.params = paddle, {}
        for name, value in weights.items():
            self.params[name] = paddle.create_parameter(value.shape, "float32")
            self.params[name].set_value(value)
        self.optimizer = lrplan.paddle.optimizer(self.params, plan, total, **keywords)

    def update(self, grads):
        sum(
            (self.params[name] * self.paddle.to_tensor(g)).sum() for name, g in grads.items()
        ).backward()
        self.optimizer.step()
        self.optimizer.clear_grad()

    def weights(self):
        return {name: param.numpy().copy() for name, param in self.params.items()}

    def save(self):
        with tempfile.TemporaryDirectory() as folder:
            self.paddle.save(self.optimizer.state_dict(), f"{folder}/state.pdopt")
            return Path(folder, "state.pdopt").read_bytes()

    def load(self, saved):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "state.pdopt").write_bytes(saved)
            self.optimizer.set_state_dict(self.paddle.load(f"{folder}/state.pdopt"))


BINDINGS = {"torch": Torch, "optax": Optax, "keras": Keras, "paddle": Paddle}
