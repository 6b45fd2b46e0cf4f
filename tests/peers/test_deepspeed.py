"""The real DeepSpeed, on two gloo ranks. Its first run compiles `DeepSpeedCPUAdam`."""

import os
import re
import subprocess
import sys

import pytest
from helpers import ROOT, close

import lrplan.tools

pytestmark = pytest.mark.xdist_group("deepspeed")
# Read rather than imported: only the ranks are to import DeepSpeed.
JOBS = [
    f"{module}.{name}"
    for module in ("deepspeed_jobs", "deepspeed_trainer_jobs")
    for name in re.findall(
        r"^def (\w+)\(folder\):", (ROOT / f"tests/ranks/{module}.py").read_text(), re.M
    )
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """One pair of processes runs all the jobs."""
    folder = tmp_path_factory.mktemp("deepspeed")
    paths = f"{ROOT / 'src'}{os.pathsep}{ROOT / 'tests'}"
    environment = {**os.environ, "PYTHONPATH": paths, "DS_ACCELERATOR": "cpu"}
    ranks = [
        subprocess.Popen([sys.executable, "-m", "ranks.rank", folder, rank, *JOBS], env=environment)
        for rank in "01"
    ]
    try:
        for rank in ranks:
            rank.wait(1800)
    finally:
        for rank in ranks:
            rank.kill()
    return folder


@pytest.mark.parametrize("job", JOBS)
def test_on_two_ranks(folder, job):
    for rank in "01":
        outcome = (folder / f"{job}-{rank}").read_text()
        assert outcome == "passed", outcome


@pytest.mark.parametrize("stage", range(4))
def test_an_engines_checkpoint_can_be_inspected(folder, stage):
    runs = [each.run for each in lrplan.tools.inspect(folder / f"stage-{stage}") if each.run]
    assert {run.step for run in runs} == {3}
    assert runs[0].lr("head.bias") == close(0.02 * 5 / 8)
