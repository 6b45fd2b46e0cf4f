"""The runs from which tests/fixtures was made. Pickles name this module, so it stays here."""

import platform
import warnings
from importlib import metadata

import numpy as np

import lrplan


class Sawtooth(lrplan.Schedule, called="scripted.sawtooth"):
    period: lrplan.Length

    def value(self, u, xp):
        return self.start * (1 - (u % self.period) / self.period)


SHAPES = {
    "embed.weight": (5, 3),
    "blocks.0.fc.weight": (3, 3),
    "blocks.0.fc.bias": (3,),
    "blocks.1.fc.weight": (3, 3),
    "blocks.1.fc.bias": (3,),
    "head.weight": (2, 3),
}
PLAN = {
    "lr": 0.05,
    "weight_decay": {"linear": {"start": 0.1, "to": 0.3}},
    "schedule": [{"warmup": 3}, {"cosine": {"to": 0.1}}],
    "layer_decay": {"factor": 0.7, "layers": "blocks.*"},
    "plateau": {"patience": 0, "factor": 0.5},
    "rules": [
        {"match": "embed", "frozen_until": 4, "schedule": [{"warmup": 2}, "linear"]},
        {"match": "blocks.0.fc.bias", "frozen": True},
        {"name": "biases", "kind": "bias", "wd_mult": 0, "trust": False},
    ],
}
ALGORITHMS = {
    "adamw": {"optimizer": {"adamw": {"beta1": {"linear": {"start": 0.8, "to": 0.9}}}}},
    "lars": {"optimizer": "lars", "trust": {"coefficient": 0.5}},
}
TOTAL = 40


def made_with(library):
    """Rounding may differ with the processor and with the library's version."""
    simd = np.show_config("dicts")["SIMD Extensions"].get("found", [])
    return [platform.system(), platform.machine(), *simd, metadata.version(library)]


def arrays(seed, shapes=SHAPES):
    """Made by arithmetic, as NumPy does not promise that its random streams stay."""
    return {
        name: (((np.arange(np.prod(shape)) + 3 * seed + len(name)) * 37 % 23 - 11) / 8)
        .reshape(shape)
        .astype("float32")
        for name, shape in shapes.items()
    }


def train(bound, steps):
    for step in steps:
        bound.update(arrays(step + 1))


def plan_at_the_save(algorithm):
    return {**PLAN, **ALGORITHMS[algorithm], "on_change": "restart", "blend": 3, "lr": 0.04}


def until_the_save(bind, algorithm):
    """Eight updates, with each kind of adjustment and a blended restart."""
    bound = bind({**PLAN, **ALGORITHMS[algorithm]}, arrays(0), TOTAL)
    train(bound, range(6))
    bound.adjust(lambda run: run.set_lr(0.02, "head"))
    bound.change(plan_at_the_save(algorithm))
    train(bound, range(6, 8))
    bound.adjust(lambda run: run.scale(0.5, "blocks.1"))
    bound.adjust(lambda run: [run.observe(metric) for metric in (1.0, 2.0)])
    return bound


def after_the_save(bind, algorithm, weights, saved):
    """A resume under another plan, and what there is to see four updates later."""
    plan = {**plan_at_the_save(algorithm), "schedule": "linear", "on_change": "continue"}
    bound = bind({**plan, "rules": PLAN["rules"][1:]}, weights, TOTAL)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", lrplan.PlanChanged)
        bound.load(saved)
    train(bound, range(8, 12))
    run = bound.run
    return {
        "weights": {name: array.tolist() for name, array in bound.weights().items()},
        "state": run.state_dict(),
        **told_by(run),
        "table": str(run),
        "explain": run.explain("blocks.1.fc.weight"),
        "warnings": [str(each.message) for each in caught],
    }


def told_by(run):
    return {"history": run.history, "rates": [run.rates(step) for step in range(run.step + 3)]}


def keras_model():
    import keras

    layers = [keras.layers.Dense(4, name="body"), keras.layers.Dense(2, name="head")]
    return keras.Sequential([keras.Input((3,)), *layers], name="net")


def keras_train(model, steps):
    import keras

    variables = model.trainable_variables
    shapes = {"w" * at: tuple(variable.shape) for at, variable in enumerate(variables, 1)}
    for step in steps:
        grads = map(keras.ops.convert_to_tensor, arrays(step + 1, shapes).values())
        model.optimizer.apply(list(grads), variables)
    return [variable.numpy().tolist() for variable in variables]


def torch_train(model, optimizer, steps):
    import torch

    params = dict(model.named_parameters())
    for step in steps:
        grads = arrays(step + 1, {name: tuple(param.shape) for name, param in params.items()})
        sum((param * torch.tensor(grads[name])).sum() for name, param in params.items()).backward()
        optimizer.step()
        optimizer.zero_grad()
    return {name: param.tolist() for name, param in params.items()}


# From here on, the runs of tests/fixtures/v2.
PLAN_2 = {
    "lr": 0.05,
    "schedule": {"cosine": {"to": 0.1}},
    "layer_decay": {"factor": 0.7, "layers": "blocks.*"},
    "thaw": {"every": 2, "warmup": 3},
    "plateau": {"patience": 0, "factor": 0.5, "against": "last"},
    "rules": [{"depth": 0, "frozen_after": 7}, {"role": "hidden", "lr_mult": 2}],
}
EDITED = {**PLAN_2, "on_load": {"rename": {"classifier": "head"}, "reset": "blocks.1.fc.bias"}}


def until_the_second_save(bind):
    """A run that was resumed once with its head renamed, and has yet to thaw its last depth."""
    shapes = {name.replace("head", "classifier"): shape for name, shape in SHAPES.items()}
    first = bind(PLAN_2, arrays(0, shapes), TOTAL)
    for step in range(3):
        first.update(arrays(step + 1, shapes))
    first.adjust(lambda run: [run.observe(metric) for metric in (1.0, 2.0)])
    weights = {name.replace("classifier", "head"): w for name, w in first.weights().items()}
    bound = bind(EDITED, weights, TOTAL)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", lrplan.PlanChanged)
        bound.load(first.save())
    train(bound, range(3, 5))
    return bound


SEVERAL = {
    "lr": 0.05,
    "weight_decay": 0.1,
    "optimizer": {"muon": {"momentum": 0.9}},
    "tuned_at": {"width": 1, "model_width": 3, "samples_per_update": 8},
    "schedule": [
        {"warmup": {"length": 3, "shape": "log"}},
        {"cosine": {"length": 4, "stair": 2, "over": 10}},
        {"arc": {"shape": "tanh", "begin": -2, "end": 2}},
    ],
    "rules": [{"kind": "bias", "optimizer": {"adam": {"beta2": 0.9}}}],
}


def with_several_algorithms(bind, weights, monitor=None):
    return bind(SEVERAL, weights, TOTAL, samples_per_update=32, monitor=monitor)
