"""Options, configs and the ways of terminals. No framework is needed."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import lrplan

CONFIG = """\
rate: 0.5
model: {width: 8}
trainer:
  plan:
    lr: ${rate}
    rules:
      - {match: w, lr_mult: 2}
other:
  _target_: lrplan.Plan
  lr: 0.25
  rules:
    - {match: w, lr_mult: 2}
    - {match: nothing, lr_mult: 2}
"""


@pytest.fixture(autouse=True)
def _files(command):
    Path("plan.yaml").write_text("lr: 1\nschedule: linear\ntotal: 4 epochs\n")
    Path("config.yaml").write_text(CONFIG)
    Path("nets.py").write_text(
        "def build():\n    print('2 layers')\n    return {'t\\xeate.w': (2, 2), 'b': (2,)}\n"
    )


def in_a_process(*arguments, stdout=subprocess.PIPE, **environment):
    line = [sys.executable, "-m", "lrplan", *arguments]
    return subprocess.run(line, stdout=stdout, env={**os.environ, **environment})


def test_version(command):
    assert command("--version").out == f"lrplan {lrplan.__version__}\n"


@pytest.mark.parametrize("at", ["20", "2e1", "50%", "2 epochs", "640 samples"])
def test_at_takes_any_length(command, at):
    sizes = ("--updates-per-epoch", 10, "--samples-per-update", 32)
    shown = json.loads(command("show", "plan.yaml", "--at", at, "--json", *sizes).out)
    assert (shown["step"], shown["rates"]) == (20, {"default": 0.5})


def test_at_says_which_size_it_needs(command):
    arguments = ("show", "plan.yaml", "--updates-per-epoch", 10, "--at", "5 tokens")
    assert "at: a length in tokens needs" in command(*arguments, status=2).err


def test_a_key_finds_a_plan_in_a_hydra_config(command):
    show = ("show", "config.yaml", "--model", "nets:build", "--json")
    assert 'plan is "trainer.plan", "other", pick it with --key' in command(*show, status=2).err
    printed = command(*show, "--key", "trainer.plan")
    assert json.loads(printed.out)["rates"] == {"w": 1, "default": 0.5}
    assert printed.err == "2 layers\n"
    assert "config.yaml:13: rule 2" in command(*show, "--key", "other", status=2).err
    keys = ("--key", "trainer.plan", "--key", "other")
    assert "lr: 0.5 -> 0.25" in command("diff", *["config.yaml"] * 2, *keys, status=1).out
    Path("config.yaml").write_text(CONFIG.replace("rate: 0.5", "rate: ???"))
    assert "--resolve" in command(*show, "--key", "trainer.plan", status=2).err


def test_a_key_that_picks_nothing_is_a_mistake(command):
    assert "picks nothing" in command("show", "plan.yaml", "--key", "plan", status=2).err


def test_init_writes_utf_8_whatever_the_locale():
    done = in_a_process("init", "--model", "nets:build", PYTHONIOENCODING="cp1252")
    assert "tête" in done.stdout.decode()


def test_a_closed_pipe_is_no_difference():
    reader, writer = os.pipe()
    os.close(reader)
    done = in_a_process("diff", "plan.yaml", "plan.yaml", "--updates-per-epoch=2", stdout=writer)
    os.close(writer)
    assert done.returncode == 141


@pytest.mark.parametrize("columns", [40, 50])
def test_a_narrow_terminal_keeps_a_groups_numbers_on_one_line(command, monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    lines = command("show", "plan.yaml", "--updates-per-epoch", 10).out.splitlines()
    assert ["-", "1", "1", "0"] in [line.split()[-4:] for line in lines]
    assert max(map(len, lines)) <= columns


def test_a_picture_may_go_to_the_home_folder(command, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    command("plot", "~/plan.yaml", "--updates-per-epoch", 10, "--output=~/plan.png")
    assert (tmp_path / "plan.png").exists()


def test_set_works_wherever_a_plan_is_taken(command):
    sets = ("--set", "lr=3", "--set", "schedule.linear.to=0.5", "--updates-per-epoch", 10)
    shown = json.loads(command("show", "plan.yaml", "--at", "50%", "--json", *sets).out)
    assert shown["rates"] == {"default": 2.25}
    assert "lr: 1 -> 3" in command("diff", "plan.yaml", "plan.yaml", *sets, status=1).out
    command("plot", "plan.yaml", "-o", "a.svg", *sets)
    assert ">3.0</text>" in Path("a.svg").read_text()
    run = lrplan.Run("plan.yaml", {"w": (2,)}, updates_per_epoch=10)
    Path("run.json").write_text(json.dumps(run.state_dict()))
    for b in ("plan.yaml", "run.json"):
        assert "lr: 1 -> 3" in command("diff", "run.json", b, *sets, status=1).out
    assert "no plan to" in command("plot", "run.json", "-o", "a.svg", *sets, status=2).err
    section = ("show", "config.yaml", "--key", "trainer.plan", "--json")
    assert json.loads(command(*section, "--set", "rules.w.lr_mult=4").out)["rates"]["rule_1"] == 2
    assert "lr=fast" in command(*section, "--set", "lr=fast", status=2).err
