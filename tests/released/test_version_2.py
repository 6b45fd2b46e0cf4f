"""Files of format version 2 open whole, and train on as they did when they were written."""

import json
import pickle

import numpy as np
import pytest
import scripted
from bindings import BINDINGS
from helpers import ROOT
from released.test_version_1 import assert_told, assert_weights

import lrplan

FILES = ROOT / "tests/fixtures/v2"
EXPECTED = json.loads((FILES / "expected.json").read_text())


@pytest.mark.parametrize("binding", BINDINGS)
def test_a_checkpoint(binding):
    expected = EXPECTED[binding]
    weights = {name: np.float32(w) for name, w in expected["saved_weights"].items()}
    saved = next(FILES.glob(f"{binding}.*")).read_bytes()
    bound = BINDINGS[binding](scripted.EDITED, weights, scripted.TOTAL)
    if binding == "optax":
        saved = pickle.loads(saved)
        assert bound.state.marks[0] == saved.marks[0]
    bound.load(saved)
    scripted.train(bound, range(5, 9))
    assert_weights(bound.weights(), expected, binding)
    assert_told(scripted.told_by(bound.run), expected)


@pytest.mark.parametrize("binding", BINDINGS)
def test_a_monitored_checkpoint_of_several_algorithms(binding):
    expected = json.loads((FILES / "several/expected.json").read_text())[binding]
    weights = {name: np.float32(w) for name, w in expected["saved_weights"].items()}
    saved = next(FILES.glob(f"several/{binding}.*")).read_bytes()
    bound = scripted.with_several_algorithms(BINDINGS[binding], weights)
    if binding == "optax":
        saved = pickle.loads(saved)
        assert bound.state.marks[0] == saved.marks[0]
    bound.load(saved)
    scripted.train(bound, range(5, 9))
    assert_weights(bound.weights(), expected, binding)
    assert_told(scripted.told_by(bound.run), expected)


@pytest.mark.parametrize("name", ["planned", "attached"])
def test_a_whole_torch_optimizer_of_several_algorithms(name):
    import torch

    expected = json.loads((FILES / "several/expected.json").read_text())[name]
    model, optimizer = torch.load(FILES / f"several/{name}.pt", weights_only=False)
    assert_weights(scripted.torch_train(model, optimizer, range(2, 6)), expected, "torch")
    assert_told(scripted.told_by(optimizer.run), expected)
    assert optimizer.run.stats()


def test_core_pickles():
    plan, run = pickle.loads((FILES / "plan-and-run.pkl").read_bytes())
    assert plan == run.plan.replace(on_load=plan.on_load) == lrplan.load(scripted.EDITED)
    run.advance(4)
    assert_told(scripted.told_by(run), EXPECTED["torch"])


def test_a_whole_torch_optimizer_with_its_groups_own_rates():
    import torch

    model, optimizer = torch.load(FILES / "whole.pt", weights_only=False)
    assert_weights(scripted.torch_train(model, optimizer, range(2, 6)), EXPECTED["whole"], "torch")
    assert_told(scripted.told_by(optimizer.run), EXPECTED["whole"])


def test_a_keras_model():
    import keras

    import lrplan.keras  # noqa: F401 - it registers the optimizer

    model = keras.saving.load_model(FILES / "model.keras")
    assert_weights(scripted.keras_train(model, range(2, 6)), EXPECTED["model"], "keras")
