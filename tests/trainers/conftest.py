import gc

import pytest


@pytest.fixture(autouse=True, scope="module")
def _quick_collections():
    """Trainers collect garbage as they begin, which is slow with so much imported."""
    gc.freeze()
    yield
    gc.unfreeze()
