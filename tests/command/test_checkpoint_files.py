"""`inspect` on what real training scripts save."""

import argparse
import collections
import json
import pickle
from pathlib import Path

import keras
import numpy as np
import orbax.checkpoint as ocp
import paddle
import pytest
import torch
import torch.distributed.checkpoint as dcp
from helpers import ROOT, one_warning, refused
from omegaconf import OmegaConf
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict
from torch_helpers import Net, train

import lrplan.keras
import lrplan.optax
import lrplan.paddle
import lrplan.torch
from lrplan import tools

PLAN = {"lr": 0.5, "schedule": {"linear": 10}}

pytestmark = [
    pytest.mark.usefixtures("command"),
    pytest.mark.filterwarnings("ignore:torch.distributed is", "ignore:TypedStorage is"),
]


def planned(updates):
    train(model := Net(), optimizer := lrplan.torch.optimizer(model, PLAN), range(updates))
    return model, optimizer


def stock(updates):
    train(model := Net(), optimizer := torch.optim.AdamW(model.parameters(), 0.25), range(updates))
    return model, optimizer


def save(state, name, **options):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    torch.save(state, name, **options)


def steps(path, **key):
    return {each.key: each.step for each in tools.inspect(path, **key)}


def note(*parts):
    return one_warning(*parts, category=UserWarning)


class Config(dict):
    """As EasyDict and yacs make them."""


class WritesAFile:
    def __reduce__(self):
        return open, ("ran", "w")


@pytest.mark.parametrize(
    "beside",
    [
        argparse.Namespace(lr=1e-3, output=Path("out")),
        np.random.get_state(),
        np.float64(0.9),
        Config(lr=1e-3),
        collections.defaultdict(list, loss=[1.0]),
        OmegaConf.create({"optimizer": {"lr": 1e-3}}),
        {"param_groups": [{"params": ["stem"], "lr": 1e-4}], "lrplan": "plan.yaml"},
        WritesAFile(),
    ],
    ids=lambda beside: type(beside).__name__,
)
def test_what_lies_beside_the_optimizer_is_passed_over_and_never_run(beside):
    save({"args": beside, "optimizer": planned(3)[1].state_dict()}, "last.pth.tar")
    assert steps("last.pth.tar") == {"optimizer": 3}
    assert not Path("ran").exists()


def test_torchs_older_format():
    save(planned(3)[1].state_dict(), "last.pt", _use_new_zipfile_serialization=False)
    assert steps("last.pt") == {"": 3}


def test_a_trainers_count_stands_in_for_that_of_sgd_and_says_so(command):
    sgd = torch.optim.SGD(Net().parameters(), 0.1)
    save({"optimizer": sgd.state_dict(), "global_step": torch.tensor(7)}, "last.pt")
    printed = command("inspect", "last.pt", "--json")
    assert (json.loads(printed.out)["step"], "global_step" in printed.err) == (7, True)


@pytest.mark.parametrize("use_collectives", [True, False])
@pytest.mark.parametrize("flatten", [True, False])
def test_each_optimizer_of_a_distributed_checkpoint_has_its_own_step(flatten, use_collectives):
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    pairs = {"actor": planned(5), "critic": planned(5), "stock": stock(2)}
    state = {key: get_optimizer_state_dict(*pair, options=options) for key, pair in pairs.items()}
    state["loader"] = {"step": 640, "state": {"sampler": {"step": 641}}}
    dcp.save(state, checkpoint_id="last", use_collectives=use_collectives)
    found = {each.key: (each.step, {*each.rates.values()}) for each in tools.inspect("last")}
    assert found == {"actor": (5, {0.25}), "critic": (5, {0.25}), "stock": (2, {0.25})}
    assert steps("last", key="critic") == {"critic": 5}
    with refused('"critc" picks nothing', '"actor", "critic", "stock"'):
        steps("last", key="critc")


@pytest.mark.parametrize("rate", [0.25, 0.125])
@pytest.mark.parametrize("distributed", [True, False])
def test_a_record_that_a_stock_optimizer_carried_along_is_not_its_present(distributed, rate):
    model, ours = planned(5)
    (optimizer := torch.optim.AdamW(model.parameters())).load_state_dict(ours.state_dict())
    optimizer.param_groups[0]["lr"] = rate
    train(model, optimizer, range(10))
    if distributed:
        dcp.save({"optimizer": get_optimizer_state_dict(model, optimizer)}, checkpoint_id="last")
    else:
        save(optimizer.state_dict(), "last")
    with pytest.warns(UserWarning, match="stock optimizer took over"):
        [found] = tools.inspect("last")
    assert (found.step, found.run, [*found.rates.values()]) == (15, None, [rate])


@pytest.mark.parametrize(
    "name",
    ["checkpoint-{}/optimizer.pt", "checkpoint_{}/optimizer.bin", "epoch=0-step={}.ckpt", "{}.pth"],
)
def test_of_numbered_checkpoints_the_latest_is_read_and_named(name):
    for number, updates in ((9, 1), (10, 2)):
        save(planned(updates)[1].state_dict(), f"out/{name.format(number)}")
    with note("the latest", name.format(10).split("/")[0]):
        assert steps("out") == {"": 2}


def test_a_half_written_checkpoint_is_passed_over_and_named(command):
    for name in ("checkpoint-7", "checkpoint-14", "tmp-checkpoint-28"):
        save(planned(7)[1].state_dict(), f"out/{name}/optimizer.pt")
    cut = Path("out/checkpoint-14/optimizer.pt")
    cut.write_bytes(cut.read_bytes()[:-40])
    save(Net().state_dict(), "out/checkpoint-21/pytorch_model.bin")
    printed = command("inspect", "out")
    assert "step: 7" in printed.out
    assert 'is checkpoint-7, as "checkpoint-14", "checkpoint-21" gave no' in printed.err
    assert "checkpoint-14/optimizer.pt: cannot be read" in printed.err


def test_the_optimizers_of_a_folder_go_by_their_files(command):
    save(planned(1)[1].state_dict(), "last/optimizer.bin")
    save(planned(2)[1].state_dict(), "last/optimizer_1.bin")
    assert steps("last") == {"optimizer.bin": 1, "optimizer_1.bin": 2}
    with refused('"optimizer.bin", "optimizer_1.bin"', "--key"):
        tools.diff("last", PLAN)
    assert tools.diff("last", PLAN, key="optimizer_1.bin").step == 2
    assert tools.diff("last", PLAN, optimizer=1).step == 1


def test_orbax_steps_may_have_a_prefix(tmp_path):
    state = lrplan.optax.optimizer(PLAN).init({"w": np.ones(2, "f")})
    options = ocp.CheckpointManagerOptions(step_prefix="checkpoint")
    with ocp.CheckpointManager(tmp_path / "out", options=options) as manager:
        manager.save(0, args=ocp.args.StandardSave({"optimizer": state, "step": 9}))
    assert steps("out") == {"optimizer": 0}
    Path("state.pkl").write_bytes(pickle.dumps(state._asdict()))
    with refused("running its code", "run_of"):
        tools.inspect("state.pkl")


def keras_trained(optimizer_for):
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, name="head")])
    model.compile(optimizer_for(model), "mse")
    model.fit(np.ones((5, 2)), np.ones(5), batch_size=1, verbose=0)
    return model


def saved_by_keras(model):
    for name in ("last.keras", "last.weights.h5", "last.h5"):
        (model.save_weights if "weights" in name else model.save)(name)
        yield name


def test_a_keras_checkpoint():
    model = keras_trained(lambda model: lrplan.keras.optimizer(model, PLAN))
    model.optimizer.run.scale(0.5)
    for name in saved_by_keras(model):
        [found] = tools.inspect(name)
        assert (found.step, found.rates) == (5, {"default": 0.125})
        assert tools.diff(name, {**PLAN, "lr": 1}).rates["head.kernel"] == (0.125, 0.5)
    assert not tools.diff("last.keras", PLAN, "last.keras")
    with refused("Keras", ".keras file"):
        tools.show(PLAN, "last.weights.h5")


def test_a_checkpoint_of_kerass_own_optimizer():
    model = keras_trained(lambda _: keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.25)))
    for name in saved_by_keras(model):
        with note("Keras's count"):
            assert [(each.step, each.rates) for each in tools.inspect(name)] == [
                (5, {"group 0": 0.25})
            ]


@pytest.mark.parametrize("protocol", [2, 4])
def test_a_paddle_checkpoint(protocol):
    model = paddle.nn.Sequential(paddle.nn.Linear(2, 3), paddle.nn.BatchNorm1D(3))
    optimizer = lrplan.paddle.optimizer(model, PLAN)
    model(paddle.ones([2, 2])).sum().backward()
    optimizer.step()
    both = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    paddle.save(both, "both.pd", protocol)
    paddle.save(both["optimizer"], "last.pdopt", protocol)
    paddle.save(both["model"], "last.pdparams", protocol)
    assert (steps("both.pd"), steps("last.pdopt")) == ({"optimizer": 1}, {"": 1})
    for name in ("both.pd", "last.pdparams"):
        with note("guess"):
            found = tools.show(PLAN, name).state_dict()["models"][0]["params"]
        assert [row[:2] for row in found] == [
            ["0.weight", [2, 3]],
            *([name, [3]] for name in ("0.bias", "1.weight", "1.bias")),
        ]


def test_a_paddle_file_runs_no_code_and_a_stock_one_gives_its_rate():
    scheduler = paddle.optimizer.lr.StepDecay(0.5, 1, 0.5)
    scheduler.step()
    state = paddle.optimizer.Adam(scheduler, parameters=paddle.nn.Linear(2, 2).parameters())
    paddle.save({**state.state_dict(), "x": WritesAFile()}, "last.pdopt")
    assert [(each.step, each.rates) for each in tools.inspect("last.pdopt")] == [
        (None, {"group 0": 0.25})
    ]
    assert not Path("ran").exists()


@pytest.mark.parametrize("name", ["model.keras", "model.weights.h5", "paddle-adamw.pdopt"])
def test_the_first_releases_files(name):
    [found] = tools.inspect(ROOT / "tests/fixtures/v1" / name)
    assert found.step == found.run.step > 0


def test_a_file_of_no_known_format_is_quoted():
    Path("last.pt").write_text("version https://git-lfs.github.com/spec/v1\n")
    with refused("is no torch file", "git-lfs"):
        tools.inspect("last.pt")
