"""Settings for the tests, and for the examples in docstrings."""

import os

import pytest
from hypothesis import HealthCheck, settings

import lrplan

# Collected for doctests, it would be imported again under another name, and redefine its curve.
collect_ignore = ["tests/scripted.py"]
collect_ignore_glob = ["tests/ranks/*jobs.py"]  # other processes run them, some in another venv

os.environ.setdefault("KERAS_BACKEND", "jax")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # the tests run in parallel, on tiny tensors

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _names_for_docstrings(doctest_namespace):
    doctest_namespace.update({name: getattr(lrplan, name) for name in lrplan.__all__})
