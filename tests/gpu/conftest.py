"""`make gpu` runs these tests on CUDA, and `make gpu DEVICE=cpu` on the CPU."""

import os

import pytest
import torch

DEVICE = torch.device(os.environ.get("TORCH_TEST_DEVICE", "cuda"))


@pytest.fixture(scope="session", autouse=True)
def device():
    if DEVICE.type == "cuda" and not torch.cuda.is_available():
        pytest.exit(f"These tests need a CUDA device, and torch {torch.__version__} finds none.", 1)
    return DEVICE


@pytest.fixture
def cuda(device):
    if device.type != "cuda":
        pytest.skip("only CUDA has this")
