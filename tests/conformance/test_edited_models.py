"""`on_load` in every binding, judged by how far the weights move."""

import numpy as np
import pytest
from bindings import BINDINGS
from helpers import close, one_warning, refused

from lrplan import Plan

# Under gradients of 1, a fresh parameter moves by 1, then by 1.5, 1.75 and 1.875.
PLAN = Plan(optimizer={"sgd": {"momentum": 0.5}}, lr=1)


@pytest.fixture(params=BINDINGS)
def bind(request):
    def bound(shapes, **on_load):
        weights = {name: np.zeros(shape, "float32") for name, shape in shapes.items()}
        return BINDINGS[request.param](PLAN.replace(on_load=on_load or None), weights)

    return bound


def update(bound):
    """How far each parameter moves."""
    before = bound.weights()
    bound.update({name: np.ones_like(weight) for name, weight in before.items()})
    return {name: float((before[name] - w).mean()) for name, w in bound.weights().items()}


def saved_after_an_update(bound):
    update(bound)
    return bound.save()


def test_a_renamed_layer_keeps_its_moments_and_its_adjustments(bind):
    old = bind({"body.w": (2,), "head.w": (2,)})
    old.adjust(lambda run: run.scale(0.5, "body"))
    new = bind({"encoder.w": (2,), "head.w": (2,)}, rename={"body": "encoder"})
    with one_warning("renames"):
        new.load(saved_after_an_update(old))
    assert update(new) == close({"encoder.w": 0.75, "head.w": 1.5})


@pytest.mark.parametrize("shape", [(3, 2), (5, 2)], ids=["new head", "larger vocabulary"])
def test_what_is_reset_starts_fresh_and_only_once(bind, shape):
    saved = saved_after_an_update(bind({"body.w": (2,), "table.w": (3, 2)}))
    shapes = {"body.w": (2,), "table.w": shape}
    with one_warning("fresh moments"):
        (new := bind(shapes, reset=["table"])).load(saved)
    assert update(new) == close({"body.w": 1.5, "table.w": 1})
    (again := bind(shapes, reset=["table"])).load(new.save())
    assert update(again) == close({"body.w": 1.75, "table.w": 1.5})


def test_a_swap_of_names_acts_once(bind):
    shapes, swap = {"a.w": (2,), "b.w": (2,)}, {"a": "b", "b": "a"}
    old = bind(shapes)
    old.update({"a.w": np.float32([4, 4]), "b.w": np.float32([0, 0])})
    with one_warning("renames"):
        (new := bind(shapes, rename=swap)).load(old.save())
    (again := bind(shapes, rename=swap)).load(new.save())
    assert update(again) == close({"a.w": 1, "b.w": 3})


def test_a_shape_that_does_not_fit_names_on_load_and_changes_nothing(bind):
    saved = saved_after_an_update(bind({"body.w": (2,), "table.w": (3, 2)}))
    new = bind({"body.w": (2,), "table.w": (5, 2)})
    with refused('"table.w"', "(3, 2)", "on_load"):
        new.load(saved)
    assert (new.run.step, update(new)) == (0, {"body.w": 1, "table.w": 1})
