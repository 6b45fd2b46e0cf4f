"""Run every benchmark, or those that are named: `python benchmarks/run.py lars lamb`."""

import os
import platform
import sys
import tempfile
from pathlib import Path

os.environ.setdefault("KINETO_LOG_LEVEL", "6")

import adopting
import core
import jax
import jax_steps
import monitoring
import muon
import torch
import torch_steps
import tuning
import width


def own_work():
    with tempfile.TemporaryDirectory() as folder:
        torch_steps.own_work(Path(folder, "plan.yaml"))


BENCHMARKS = [
    torch_steps.lars,
    torch_steps.lamb,
    torch_steps.layer_decay,
    torch_steps.small_groups,
    muon.muon,
    monitoring.monitoring,
    own_work,
    core.binding,
    core.adjusting,
    core.growth,
    adopting.comparing,
    jax_steps.jax_adamw,
    jax_steps.jax_lars,
    jax_steps.jax_lamb,
    jax_steps.jax_muon,
    jax_steps.jax_monitoring,
    width.widths,
    tuning.tuning,
]

if __name__ == "__main__":
    by_name = {benchmark.__name__: benchmark for benchmark in BENCHMARKS}
    if unknown := set(sys.argv[1:]) - by_name.keys():
        sys.exit(f"unknown: {', '.join(unknown)}. The benchmarks are: {', '.join(by_name)}")
    print(
        f"{platform.machine()}, {os.cpu_count()} cores, torch {torch.__version__} on "
        f"{torch_steps.DEVICE}, jax {jax.__version__} on {jax.default_backend()}"
    )
    for name in sys.argv[1:] or by_name:
        by_name[name]()
