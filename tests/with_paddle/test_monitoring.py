import paddle
import pytest
from formulas import figures
from helpers import close, one_warning

import lrplan.paddle

SGD = {"optimizer": "sgd", "lr": 2**-13}


def update(optimizer, *weights):
    sum(weight.astype("float32").sum() for weight in weights).backward()
    optimizer.step()
    optimizer.clear_grad()


@pytest.mark.parametrize("has_master", [True, False])
def test_half_precision_is_warned_of_only_where_no_master_copy_keeps_the_update(has_master):
    weight = paddle.create_parameter((3,), "float16")
    weight.set_value(before := paddle.to_tensor([1, 1, 2**-6], "float16").numpy())
    optimizer = lrplan.paddle.optimizer({"w": weight}, SGD, monitor=1)
    optimizer._multi_precision = has_master  # as amp.decorate sets it
    if has_master:
        update(optimizer, weight)
    else:
        with one_warning('"w"', "half precision", category=UserWarning):
            update(optimizer, weight)
    expected = {"step": 0, "lr": 2**-13, **figures(before, [1, 1, 1], weight.numpy())}
    assert optimizer.run.stats()["default"] == close(expected, 1e-6)


def test_a_weight_that_the_loss_never_reaches_is_warned_of_unless_the_user_froze_it():
    weights = {name: paddle.create_parameter((2,), "float32") for name in ("x", "unused", "frozen")}
    weights["frozen"].stop_gradient = True
    optimizer = lrplan.paddle.optimizer(weights, SGD, monitor=2)
    with one_warning('"unused" should train, but gets no gradient.\n', category=UserWarning):
        for _ in range(5):
            update(optimizer, weights["x"])
    assert optimizer.run.stats(by="parameter").keys() == {"x", "unused"}
