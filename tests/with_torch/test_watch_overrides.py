import copy
import pickle
import time

import pytest
from helpers import one_warning
from torch_helpers import moves, ones

import lrplan.torch


@pytest.mark.parametrize(
    "clone", [lambda x: x, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_overrides_outlast_an_edit_of_the_file(clone, tmp_path):
    text = "optimizer: sgd\nlr: 1\nrules: [{name: all, lr_mult: 1}]\n"
    (path := tmp_path / "plan.yaml").write_text(text)
    plan = clone(lrplan.load(lrplan.load(path, ["lr=8"]), {"lr": 0.5}))
    params = ones("w")
    params, optimizer = clone((params, lrplan.torch.optimizer(params, plan, watch=True)))
    path.write_text(text.replace("lr_mult: 1", "lr_mult: 0.5").replace("lr: 1", "lr: 2"))
    time.sleep(0.6)
    with one_warning("lr_mult"):
        assert [moves(params, optimizer)["w"] for _ in range(2)] == [0.5, 0.25]
