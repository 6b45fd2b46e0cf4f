import time

import pytest
from helpers import one_warning, refused
from torch_helpers import moves, on_disk, ones

import lrplan.torch
from lrplan._run import watch


@pytest.fixture
def path(tmp_path):
    (tmp_path / "plan.yaml").write_text("optimizer: sgd\nlr: 1\n")
    return tmp_path / "plan.yaml"


@pytest.fixture
def clock(monkeypatch):
    """Each look at the watcher's clock finds it due, and the file just written."""

    class Clock:
        now = 0.0

        def monotonic(self):
            self.now += 1
            return self.now

        def time(self):
            return 0.0

    monkeypatch.setattr(watch, "time", Clock())


def rates(params, optimizer, count):
    return [moves(params, optimizer)["w"] for _ in range(count)]


def test_an_edit_is_applied_once_the_file_has_stood_still(path):
    optimizer = lrplan.torch.optimizer(params := ones("w"), path, watch=True)
    rates(params, optimizer, 1)
    path.write_text("optimizer: sgd\nlr: 0.5\n")
    time.sleep(1)
    with one_warning("lr: 1 -> 0.5"):
        assert rates(params, optimizer, 2) == [1, 0.5]
    assert [(entry["step"], entry["cause"]) for entry in optimizer.run.history] == [(2, "watch")]


@pytest.mark.usefixtures("clock")
def test_half_an_edit_is_never_applied_even_if_it_is_a_valid_plan(path):
    optimizer = lrplan.torch.optimizer(params := ones("w"), path, watch=True)
    for text in ("", "optimizer: sgd\nlr: 5"):
        path.write_text(text)
        assert rates(params, optimizer, 1) == [1]
    path.write_text("optimizer: sgd\nlr: 5e-1\n")
    with one_warning():
        assert rates(params, optimizer, 3) == [1, 1, 0.5]


@pytest.mark.usefixtures("clock")
@pytest.mark.parametrize(
    "text", [None, "", "lr: [", "lr: 2", "optimizer: sgd\nlr: 2\nrules: [{match: x, lr: 1}]"]
)
def test_a_bad_file_is_reported_once_and_changes_nothing(path, text):
    optimizer = lrplan.torch.optimizer(params := ones("w"), path, watch=True)
    path.unlink() if text is None else path.write_text(text)
    with one_warning("not applied", category=UserWarning):
        assert rates(params, optimizer, 6) == [1] * 6
    path.write_text("optimizer: sgd\nlr: 1  # mended\n")
    assert (rates(params, optimizer, 3), optimizer.run.history) == ([1] * 3, [])


@pytest.mark.usefixtures("clock")
def test_a_restart_after_an_edit_and_a_live_change_changes_nothing(path):
    optimizer = lrplan.torch.optimizer(params := ones("w"), path, watch=True)
    path.write_text("optimizer: sgd\nlr: 0.5\n")
    with one_warning():
        rates(params, optimizer, 3)
    optimizer.run.change({"optimizer": "sgd", "lr": 0.25})
    path.write_text("optimizer: sgd\nlr: 0.5  # only a comment\n")
    assert rates(params, optimizer, 3) == [0.25] * 3
    restarted = lrplan.torch.optimizer(params, path, watch=True)
    restarted.load_state_dict(on_disk(optimizer.state_dict()))
    assert rates(params, restarted, 3) == [0.25] * 3


def test_only_a_file_can_be_watched():
    with refused("needs a file"):
        lrplan.torch.optimizer(ones("w"), {"lr": 1}, watch=True)


@pytest.mark.usefixtures("clock")
@pytest.mark.parametrize("copied", [lambda plan: plan, on_disk])
def test_the_file_that_was_loaded_is_watched_after_a_chdir(path, monkeypatch, copied):
    monkeypatch.chdir(path.parent)
    plan = copied(lrplan.load(path.name))
    (path.parent / "out").mkdir()
    (path.parent / "out" / path.name).write_text("optimizer: sgd\nlr: 7\n")
    monkeypatch.chdir("out")
    optimizer = lrplan.torch.optimizer(params := ones("w"), plan, watch=True)
    path.write_text("optimizer: sgd\nlr: 0.5\n")
    with one_warning("lr: 1 -> 0.5"):
        assert rates(params, optimizer, 4)[-1] == 0.5
