"""What the first release stored opens whole, and trains on as it did there."""

import json
import pickle
import re
import shutil
import time

import numpy as np
import pytest
import scripted
from bindings import BINDINGS
from helpers import ROOT, close, one_warning, refused

import lrplan
from lrplan._checkpoints.state import dump, restore

FILES = ROOT / "tests/fixtures/v1"
EXPECTED = json.loads((FILES / "expected.json").read_text())
LIBRARIES = {"torch": "torch", "optax": "jaxlib", "keras": "jaxlib", "paddle": "paddlepaddle"}


def unpickled(name):
    return pickle.loads((FILES / name).read_bytes())


def assert_weights(found, expected, binding):
    """Bit for bit where the arithmetic is that which made the fixture, and else to rounding."""
    if binding == "keras":
        import keras

        binding = "torch" if keras.backend.backend() == "torch" else binding
    slack = 0 if scripted.made_with(LIBRARIES[binding]) == expected["made_with"] else 2e-6
    wanted = expected["weights"]
    for key in wanted if isinstance(wanted, dict) else range(len(wanted)):
        np.testing.assert_allclose(found[key], wanted[key], rtol=slack, atol=slack)


def assert_told(found, expected):
    assert found["history"] == [
        {key: close(v, 1e-14) if isinstance(v, float) else v for key, v in entry.items()}
        for entry in expected["history"]
    ]
    assert found["rates"] == [close(rates, 1e-14) for rates in expected["rates"]]


def unmarked(state):
    """Without the mark on eras that came from a file of format 1."""
    return {**state, "eras": [{**era, "format_1": None} for era in state["eras"]]}


@pytest.mark.parametrize("source", ["pinned", "live"])
@pytest.mark.parametrize("algorithm", scripted.ALGORITHMS)
@pytest.mark.parametrize("binding", BINDINGS)
def test_a_scripted_run_goes_as_it_did(binding, algorithm, source):
    bind = BINDINGS[binding]
    expected = json.loads((FILES / f"{binding}-{algorithm}.json").read_text())
    if source == "live":
        bound = scripted.until_the_save(bind, algorithm)
        weights, saved = bound.weights(), bound.save()
    else:
        weights = {name: np.float32(w) for name, w in expected["saved_weights"].items()}
        [path] = FILES.glob(f"{binding}-{algorithm}.p*")
        saved = unpickled(path.name) if binding == "optax" else path.read_bytes()
    found = scripted.after_the_save(bind, algorithm, weights, saved)
    assert_weights(found["weights"], expected, binding)
    assert_told(found, expected)
    for model in found["state"]["models"]:
        model.pop("structure", None)  # which version 1 did not have
    assert unmarked(found["state"]) == unmarked(dump(restore(expected["state"])))
    found["table"] = re.sub(r"\n    adamw \{.*", "", found["table"])  # it showed no options
    for key in ("table", "explain", "warnings"):
        assert found[key] == expected[key]


def test_optax_marks_stay():
    """A changed mark makes a restored state count as another plan's, without a word."""
    import lrplan.optax

    block = {"w": np.ones((2, 2), "f")}
    params = {"blocks": {"0": block, "1": block}, "head": {"w": np.ones(2, "f")}}
    for case in json.loads((FILES / "optax-marks.json").read_text()):
        first = case.get("after", case["plan"])
        state = lrplan.optax.optimizer(first, 100, updates_per_epoch=10).init(params)
        if "after" in case:
            epoch = case.get("updates_per_epoch", 10)
            tx = lrplan.optax.optimizer(case["plan"], 100, updates_per_epoch=epoch)
            with one_warning():
                state = lrplan.optax.resume(tx, state._replace(step=state.step + 20), params)
        assert state.marks.tolist() == case["marks"], case


def test_an_optax_state_trains_on_without_resume():
    plan = {**scripted.PLAN, **scripted.ALGORITHMS["lars"]}
    weights, state = unpickled("optax-state.pkl")
    bound = BINDINGS["optax"](plan, weights, scripted.TOTAL)
    bound.state = state
    scripted.train(bound, range(6, 9))
    assert_weights(bound.weights(), EXPECTED["optax-state"], "optax")
    assert_told(scripted.told_by(bound.run), EXPECTED["optax-state"])


@pytest.mark.parametrize("name", ["model.keras", "model.weights.h5"])
def test_keras_files(name):
    import keras

    import lrplan.keras

    expected = EXPECTED["keras"]
    if name == "model.keras":
        model = keras.saving.load_model(FILES / name)
    else:
        model = scripted.keras_model()
        optimizer = lrplan.keras.optimizer(model, expected["plan"], 20, global_clipnorm=2.0)
        model.compile(optimizer, "mse")
        model.load_weights(FILES / name)
    assert_weights(scripted.keras_train(model, range(3, 7)), expected, "keras")
    assert_told(scripted.told_by(model.optimizer.run), expected)


# What was read from an old pickle must survive today's pickling too.
rounds = pytest.mark.parametrize(
    "again", [lambda it: it, lambda it: pickle.loads(pickle.dumps(it))], ids=["once", "twice"]
)


@rounds
def test_core_pickle_of_a_plan(again):
    plan = again(unpickled("plan.pkl"))
    assert plan == lrplan.load(FILES / "plan.yaml")
    assert hash(plan) == hash(lrplan.load(FILES / "plan.yaml"))
    with refused("plan.yaml:6", "matches no parameter"):
        lrplan.Run(plan, {"head.bias": (2,)}, 50)


@rounds
def test_core_pickle_of_a_run(again):
    run = again(unpickled("run.pkl"))
    run.advance(3)
    run.observe(3)
    run.change(total="6 epochs")
    run.advance(2)
    assert_told(scripted.told_by(run), EXPECTED["run"])


@rounds
def test_core_pickles_of_schedules(again):
    rates = [
        [rate(step) for step in range(0, 110, 9)] for rate in again(unpickled("schedules.pkl"))
    ]
    assert rates == [close(each, 1e-14) for each in EXPECTED["schedules"]]


@pytest.fixture
def beside_the_plan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / shutil.copy(FILES / "plan.yaml", "plan.yaml")


@rounds
@pytest.mark.usefixtures("beside_the_plan")
@pytest.mark.parametrize("name", ["torch-lamb", "torch-attached", "torch-watching"])
def test_whole_optimizers_of_torch(name, again):
    import torch

    model, optimizer = again(torch.load(FILES / f"{name}-whole.pt", weights_only=False))
    assert_weights(scripted.torch_train(model, optimizer, range(3, 8)), EXPECTED[name], "torch")
    assert_told(scripted.told_by(optimizer.run), EXPECTED[name])


@rounds
def test_a_whole_torch_optimizer_goes_on_watching(beside_the_plan, again):
    import torch

    model, optimizer = again(torch.load(FILES / "torch-watching-whole.pt", weights_only=False))
    beside_the_plan.write_text(beside_the_plan.read_text().replace("lr: 0.1", "lr: 0.3"))
    time.sleep(0.6)
    with one_warning("lr: 0.1 -> 0.3"):
        scripted.torch_train(model, optimizer, [3])
    assert optimizer.run.total == 50


def test_the_state_of_an_attached_torch_optimizer():
    import torch

    import lrplan.torch

    model = torch.nn.ModuleDict({"body": torch.nn.Linear(3, 4), "head": torch.nn.Linear(4, 2)})
    body = {"params": model.body.parameters(), "betas": (0.8, 0.9), "weight_decay": 0.1}
    optimizer = torch.optim.NAdam([body, {"params": model.head.parameters()}], lr=0.05)
    plan = {"schedule": "linear", "rules": [{"match": "head.bias", "lr_mult": 2}]}
    lrplan.torch.attach(optimizer, model, plan, total=20)
    saved = torch.load(FILES / "torch-attached-state.pt", weights_only=True)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    expected = EXPECTED["torch-attached"]
    assert_weights(scripted.torch_train(model, optimizer, range(3, 8)), expected, "torch")
    assert_told(scripted.told_by(optimizer.run), expected)


CORRECTED = json.loads((FILES / "since-corrected.json").read_text())


@pytest.mark.parametrize("case", CORRECTED)
def test_rates_that_today_would_be_others_replay_as_they_were_applied(case):
    (plan, total, epoch), state = CORRECTED[case]["given"], CORRECTED[case]["state"]
    shapes = {name: shape for name, shape, *_ in state["models"][0]["params"]}
    for _ in range(2):
        run = lrplan.Run(plan, shapes, total, updates_per_epoch=epoch)
        run.load_state_dict(state)
        state = run.state_dict()
        for name, rates in CORRECTED[case]["rates"].items():
            assert [run.lr(name, step) for step in range(len(rates))] == close(rates, 1e-14)


def test_the_next_change_corrects_the_level_that_a_finished_phase_handed_on():
    case = CORRECTED["finished repeat"]
    plan, total, epoch = case["given"]
    shapes = {name: shape for name, shape, *_ in case["state"]["models"][0]["params"]}
    run = lrplan.Run(plan, shapes, total, updates_per_epoch=epoch)
    run.load_state_dict(case["state"])
    run.change(total="20 epochs")
    assert (run.lr("head", run.step - 1), run.lr("head")) == close(
        (case["rates"]["head.w"][-1], 0.1)
    )
    assert run.lr("head", run.step - 1) != close(0.1)
