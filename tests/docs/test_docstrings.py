"""The public names that need a framework are documented like the core's."""

import pytest
from core.test_help import check_documented, public

BINDINGS = ("torch", "transformers", "lightning", "optax", "keras", "paddle")
PUBLIC = public(*(f"lrplan.{name}" for name in (*BINDINGS, "tools", "compat.torchreid")))


@pytest.mark.parametrize("name", PUBLIC)
def test_every_argument_is_documented(name):
    check_documented(PUBLIC[name])
