import copy

import numpy as np
import paddle
import pytest
from helpers import close, one_warning, refused
from paddle import nn

import lrplan.paddle
from lrplan import Plan

SGD = Plan(optimizer="sgd", lr=1, schedule={"linear": 8})


def net(**bias):
    paddle.seed(0)
    head = nn.Linear(2, 1, bias_attr=paddle.ParamAttr(**bias))
    return nn.Sequential(("body", nn.Linear(2, 2)), ("bn", nn.BatchNorm1D(2)), ("head", head))


def loss(model):
    """The gradient of the head's bias is 1."""
    return model(paddle.to_tensor([[1.0, 2.0], [0.0, -3.0]])).mean()


def train(model, optimizer, count):
    for _ in range(count):
        loss(model).backward()
        optimizer.step()
        optimizer.clear_grad()
    return -model.head.bias.item()


def test_names_and_kinds_are_the_models_own():
    plan = SGD.replace(rules=[{"kind": "norm", "lr": 2}, {"match": "^body.weight", "lr": 3}])
    optimizer = lrplan.paddle.optimizer(net(), plan)
    assert isinstance(optimizer, paddle.optimizer.Optimizer)
    assert (optimizer.run.lr("bn"), optimizer.get_lr()) == (2, 3)


def test_a_parameters_own_multiplier_is_applied_and_reported():
    model = net(learning_rate=0.5)
    optimizer = lrplan.paddle.optimizer(model, SGD.replace(rules=[{"match": "head", "lr_mult": 4}]))
    assert (optimizer.run.lr("head.bias"), train(model, optimizer, 1)) == (2, 2)
    model.head.bias.optimize_attr["learning_rate"] = 1.0
    with refused("behind"):
        train(model, optimizer, 1)


def test_weights_equal_paddles_own_adamw():
    ours, theirs = net(), net()
    clip = nn.ClipGradByGlobalNorm(0.5)
    train(ours, lrplan.paddle.optimizer(ours, {"lr": 0.01, "weight_decay": 0.1}, grad_clip=clip), 5)
    train(
        theirs,
        paddle.optimizer.AdamW(
            0.01, parameters=theirs.parameters(), weight_decay=0.1, grad_clip=clip
        ),
        5,
    )
    np.testing.assert_allclose(ours.bn.bias.numpy(), theirs.bn.bias.numpy(), 1e-5)


@pytest.mark.filterwarnings("ignore:Tensor do not have")  # Paddle warns of its own code
def test_a_layer_thaws_in_a_model_that_was_made_static():
    model = net()
    plan = SGD.replace(rules=[{"match": "head", "frozen_until": 2}])
    optimizer = lrplan.paddle.optimizer(model, plan)
    assert train(paddle.jit.to_static(model, full_graph=True), optimizer, 4) == 0.75 + 0.625


def test_a_later_plan_thaws_only_what_a_plan_froze():
    model = net()
    model.bn.bias.stop_gradient = True
    lrplan.paddle.optimizer(model, SGD.replace(rules=[{"match": "head", "frozen": True}]))
    assert train(model, lrplan.paddle.optimizer(model, SGD), 1) == 1
    assert not model.bn.bias.numpy().any()


def test_minimize_and_a_scaler_apply_one_update_each():
    model, scaler = net(), paddle.amp.GradScaler(enable=False)
    optimizer = lrplan.paddle.optimizer(model, SGD)
    for apply in (optimizer.minimize, lambda value: scaler.step(optimizer)):
        (value := loss(model)).backward()
        apply(value)
        optimizer.clear_grad()
    assert -model.head.bias.item() == close(1.875)


@pytest.mark.parametrize(
    ("act", "part"),
    [
        (lambda optimizer: optimizer.set_lr(0.1), "run.set_lr"),
        (lambda optimizer: optimizer.set_state_dict({"linear_0.w_0_moment1_0": 0}), "advance"),
        (
            lambda _: lrplan.paddle.optimizer(
                net(regularizer=paddle.regularizer.L2Decay(1.0)), SGD
            ),
            "regularizer",
        ),
        (lambda _: lrplan.paddle.optimizer(net().parameters(), SGD), "no names"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(act, part):
    with refused(part):
        act(lrplan.paddle.optimizer(net(), SGD))


@pytest.mark.parametrize("method", ["step", "minimize"])
def test_an_update_that_the_scaler_skips_does_not_count(monkeypatch, method):
    with monkeypatch.context() as patch:
        # This skips the check that keeps the scaler to accelerators; it runs on a CPU too.
        patch.setattr(paddle.amp.grad_scaler, "in_dynamic_mode", lambda: False)
        scaler = paddle.amp.GradScaler(init_loss_scaling=4, decr_every_n_nan_or_inf=2)
    monkeypatch.setattr(paddle.amp.grad_scaler.amp_global_state(), "amp_dtype", "float16")
    optimizer = lrplan.paddle.optimizer(model := net(), SGD)
    for factor in (1, np.inf, 1):
        (value := scaler.scale(loss(model) * factor)).backward()
        if method == "step":
            scaler.step(optimizer)
            scaler.update()
        else:
            scaler.minimize(optimizer, value)
        optimizer.clear_grad()
    assert (-model.head.bias.item(), optimizer.run.step) == (1.875, 2)


def test_a_gradient_from_before_a_freeze_is_not_applied_after_it():
    optimizer = lrplan.paddle.optimizer(model := net(), SGD)
    loss(model).backward()
    optimizer.step()
    optimizer.run.change(SGD.replace(rules=[{"match": "head", "frozen": True}]))
    optimizer.clear_grad()
    optimizer.run.change(SGD)
    assert train(model, optimizer, 1) == 1.875


def test_updates_too_small_for_half_precision_add_up_in_master_weights():
    weight = nn.Linear(1, 1, nn.initializer.Constant(1), False).to(dtype="float16").weight

    def update(saved):
        optimizer = lrplan.paddle.optimizer({"w": weight}, {"optimizer": "sgd", "lr": 2**-13})
        if saved:
            optimizer.set_state_dict(saved)
        weight.astype("float32").sum().backward()
        optimizer.step()
        optimizer.clear_grad()
        return optimizer.state_dict()

    saved = None
    for _ in range(16):
        saved = update(saved)
    assert weight.item() == 1 - 2**-9
    weight.set_value(paddle.zeros_like(weight))  # the master must not undo this
    update(saved)
    assert weight.item() == -(2**-13)


def test_explain_credits_a_parameters_own_rate_to_the_model():
    model = paddle.nn.Linear(2, 2, weight_attr=paddle.ParamAttr(learning_rate=0.5))
    run = lrplan.paddle.optimizer(model, {"lr": 0.1}).run
    assert run.explain("weight").splitlines()[2:4] == [
        "  lr          0.1 from the plan",
        "  own rate    x 0.5, the learning_rate that the model gave it",
    ]
    assert "own rate" not in run.explain("bias")


def test_freezing_and_unfreezing_after_binding_act_as_in_paddles_own_optimizer():
    ours, theirs = net(), net()
    for model in (ours, theirs):
        model.bn.bias.stop_gradient = True
    stock = paddle.optimizer.AdamW(0.01, parameters=theirs.parameters(), weight_decay=0.1)
    planned = lrplan.paddle.optimizer(ours, {"lr": 0.01, "weight_decay": 0.1})
    for model, optimizer in ((ours, planned), (theirs, stock)):
        train(model, optimizer, 2)
        model.bn.bias.stop_gradient, model.head.bias.stop_gradient = False, True
        train(model, optimizer, 2)
    for layer in ("bn", "head"):
        np.testing.assert_allclose(ours[layer].bias.numpy(), theirs[layer].bias.numpy(), 1e-5)
    assert (planned.run.lr("bn.bias", 1), planned.run.lr("bn.bias", 2)) == (0, 0.01)


def test_a_layer_that_is_replaced_is_noticed_and_a_resized_tensor_refused():
    optimizer = lrplan.paddle.optimizer(model := net(), SGD)
    model.body = nn.Linear(2, 2)
    loss(model).backward()
    with one_warning('"body.weight"', "Bind the plan again", category=UserWarning):
        for _ in range(2):
            optimizer.step()
    with paddle.no_grad():
        paddle.assign(paddle.zeros([3]), model.head.bias)
    before = model.head.weight.numpy()
    with refused('"head.bias" was resized'):
        optimizer.step()
    assert (model.head.weight.numpy() == before).all()


def test_need_clip_and_minimizes_own_list_of_parameters_hold():
    model = net(need_clip=False)
    optimizer = lrplan.paddle.optimizer(model, SGD, grad_clip=nn.ClipGradByGlobalNorm(1e-3))
    assert train(model, optimizer, 1) == 1
    (value := loss(model)).backward()
    optimizer.minimize(value, parameters=[model.bn.bias])
    assert (-model.head.bias.item(), optimizer.run.step) == (1, 2)


def test_gradients_that_fleet_gathers_in_main_grad_are_applied():
    optimizer = lrplan.paddle.optimizer(model := net(), SGD)
    model.head.bias.main_grad = paddle.ones([1])
    optimizer.step()
    assert model.head.bias.item() == -1


def test_paddles_model_resumes_and_its_plateau_callback_cuts_the_rate(tmp_path):
    def prepared():
        model = paddle.Model(network := net())
        model.prepare(optimizer := lrplan.paddle.optimizer(network, {"lr": 0.1}), nn.MSELoss())
        return model, network, optimizer

    batch = [np.float32([[1, 2], [0, -3]])], [np.float32([[9], [9]])]
    first, second = prepared(), prepared()
    first[0].train_batch(*batch)
    (cutter := paddle.callbacks.ReduceLROnPlateau(patience=1, verbose=0)).set_model(first[0])
    for _ in range(2):
        cutter.on_eval_end({"loss": [1.0]})
    first[0].save(str(tmp_path / "saved"))
    second[0].load(str(tmp_path / "saved"))
    for model, network, optimizer in (first, second):
        model.train_batch(*batch)
        assert (network.head.bias.item(), optimizer.run.step) == close((0.11, 2), rel=1e-3)


def test_a_copy_of_model_and_optimizer_trains_on_alone():
    optimizer = lrplan.paddle.optimizer(model := net(), Plan(optimizer="lamb", lr=0.1))
    before = train(model, optimizer, 1)
    twins = copy.deepcopy((model, optimizer))
    after = train(*twins, 1)
    assert (-model.head.bias.item(), train(model, optimizer, 1)) == (before, after)
    assert twins[1].run.trust_ratios() == optimizer.run.trust_ratios() != {}
