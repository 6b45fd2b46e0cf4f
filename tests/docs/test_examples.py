"""The examples, run as a user would. The fine-tune downloads its model."""

import os
import re
import runpy
import socket
import subprocess
import sys

import pytest
from helpers import ROOT

pytestmark = pytest.mark.filterwarnings("ignore")  # the frameworks' advice on a toy setup
EXAMPLES = ROOT / "examples"


def accuracy(printed):
    return float(re.fullmatch(r"Held-out accuracy: (.*)%", printed.splitlines()[-1])[1])


@pytest.mark.parametrize(
    "name",
    [
        "with_flax",
        "meta_learning",
        "with_trainer",
        "with_lightning",
        "with_accelerate",
        "with_keras",
        "with_paddle",
    ],
)
def test_a_short_example_learns(name, monkeypatch, capsys, tmp_path):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert accuracy(capsys.readouterr().out) > 90


def test_the_fine_tune_resumes_at_a_lower_rate_and_learns():
    done = subprocess.run(
        [sys.executable, EXAMPLES / "finetune.py"], capture_output=True, text=True
    )
    assert "lr: 0.003 -> 0.0015" in done.stderr, done.stderr
    assert accuracy(done.stdout) >= 95


def test_the_demos_model_is_tuned_and_learns(monkeypatch, capsys, tmp_path):
    monkeypatch.syspath_prepend(EXAMPLES)
    runpy.run_path(str(EXAMPLES / "tune_the_demo.py"))["main"](tmp_path / "tuned.yaml", total=12)
    printed = capsys.readouterr().out
    assert (tmp_path / "tuned.yaml").read_text() in printed
    assert accuracy(printed) > 40  # after an eighth of the example's updates


def test_the_language_model_learns_under_adamw_and_under_muon(monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)
    runpy.run_path(str(EXAMPLES / "with_muon.py"))["main"](20)
    losses = re.search(r"AdamW (\S+), Muon (\S+)", capsys.readouterr().out).groups()
    assert max(map(float, losses)) < 4  # of 5.5 at the start


def test_torchrun_starts_the_fsdp2_example(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    printed = subprocess.check_output(
        [*launcher, EXAMPLES / "with_fsdp2.py", tmp_path], text=True, env=environment, timeout=300
    )
    assert accuracy(printed) > 90
    assert (tmp_path / ".metadata").exists()
