import lightning
import pytest
import torch
from helpers import close, one_warning, refused
from lightning.pytorch.callbacks import LearningRateMonitor
from lightning.pytorch.loggers import CSVLogger
from torch_helpers import Net, assert_same_weights, batch

import lrplan.lightning
import lrplan.torch
from lrplan import Plan

pytestmark = pytest.mark.filterwarnings(
    "ignore::lightning.fabric.utilities.warnings.PossibleUserWarning"
)
LINEAR = Plan(
    optimizer="sgd", lr=0.1, schedule="linear", rules=[{"name": "head", "match": "head", "lr": 1}]
)


class Module(lightning.LightningModule):
    """The gradient of the head's bias is always 1."""

    def __init__(self, plan, skips=()):
        super().__init__()
        self.net, self.plan, self.skips = Net(), plan, skips

    def training_step(self, x, index):
        return None if index in self.skips else self.net(x).mean(0).sum()

    def configure_optimizers(self):
        return lrplan.lightning.optimizer(self, self.plan)


class Gan(lightning.LightningModule):
    def __init__(self, *plans):
        super().__init__()
        self.nets, self.plans = torch.nn.ModuleList([Net(), Net()]), plans
        self.automatic_optimization = False

    def training_step(self, x):
        for net, optimizer in zip(self.nets, self.optimizers(), strict=True):
            self.toggle_optimizer(optimizer)
            self.manual_backward(net(x).mean(0).sum())
            optimizer.step()
            optimizer.zero_grad()
            self.untoggle_optimizer(optimizer)

    def configure_optimizers(self):
        return [
            lrplan.lightning.optimizer(self, *pair)
            for pair in zip(self.plans, self.nets, strict=True)
        ]


def fit(module, ckpt_path=None, **options):
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    trainer = lightning.Trainer(accelerator="cpu", **quiet | options)
    trainer.fit(module, torch.utils.data.DataLoader(batch(0), batch_size=2), ckpt_path=ckpt_path)
    return trainer


def moved(net):
    return (Net().head.bias - net.head.bias)[0].item()


@pytest.mark.parametrize("length", [{"max_epochs": 2}, {"max_steps": 4}])
def test_accumulation_units_and_the_monitors_named_groups(tmp_path, length):
    module = Module(
        LINEAR.replace(schedule=[{"warmup": "1 epoch"}, {"hold": "4 samples"}, "linear"])
    )
    monitor = LearningRateMonitor("step")
    fit(
        module,
        accumulate_grad_batches=2,
        callbacks=[monitor],
        logger=CSVLogger(tmp_path),
        log_every_n_steps=1,
        **length,
    )
    assert monitor.lrs["lr-SGD/head"][::2] == [0.5, 1, 1, 1]
    assert moved(module.net) == close(3.5, rel=1e-5)


def test_resuming_is_exact_and_obeys_a_changed_plan(tmp_path):
    plan = Plan(lr=0.1, total=8, schedule="linear", rules=[{"match": "stem", "frozen_until": 6}])
    fit(Module(plan), max_epochs=1).save_checkpoint(tmp_path / "a.ckpt")
    fit(whole := Module(plan), max_epochs=2)
    fit(resumed := Module(plan), tmp_path / "a.ckpt", max_epochs=2)
    assert_same_weights(whole, resumed)
    with one_warning("lr: 0.1 -> 1"):
        fit(changed := Module(Plan(lr=1, schedule="linear")), tmp_path / "a.ckpt", max_epochs=2)
    assert moved(changed.net) == close(0.325 + 1.25, rel=1e-5)


@pytest.mark.filterwarnings("ignore:.*returned `None`")
def test_a_skipped_batch_is_no_update():
    trainer = fit(Module(LINEAR, skips=[1]), max_epochs=1)
    assert lrplan.torch.run_of(trainer.optimizers[0]).step == 3


def test_a_gan_has_two_runs():
    gan = Gan(LINEAR, Plan(optimizer="sgd", lr=1, rules=[{"match": "head", "frozen_until": 3}]))
    fit(gan, max_epochs=1)
    assert [moved(net) for net in gan.nets] == close([2.5, 1], rel=1e-5)
    assert [lrplan.torch.run_of(each).step for each in gan.optimizers()] == [4, 4]


def test_a_total_that_the_trainer_cannot_know_is_asked_for():
    with refused("total"):
        fit(Gan(LINEAR, LINEAR), max_steps=6)
    with refused("total"):
        fit(Module(LINEAR), max_epochs=-1)


def test_a_second_fit_goes_on_from_the_trainers_step():
    trainer = fit(module := Module(LINEAR.replace(total=8)), max_epochs=1)
    trainer.fit_loop.max_epochs = 2
    with pytest.warns(UserWarning, match="goes on from update 4"):
        trainer.fit(module, trainer.train_dataloader)
    assert moved(module.net) == close(4.5, rel=1e-6)


def test_a_stock_checkpoint_is_taken_over_when_training_starts(tmp_path):
    class Stock(Module):
        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 0.1, weight_decay=0)

        def on_train_start(self):
            if self.plan:
                units = {"updates_per_epoch": 4, "samples_per_update": 2}
                lrplan.torch.attach(self.trainer.optimizers[0], self, self.plan, **units)

    plan = Plan(lr=1, schedule="linear", total=16)
    fit(Stock(None), max_epochs=1).save_checkpoint(tmp_path / "stock.ckpt")
    fit(Stock(plan), tmp_path / "stock.ckpt", max_epochs=2).save_checkpoint(tmp_path / "ours.ckpt")
    fit(module := Module(plan), tmp_path / "ours.ckpt", max_epochs=3)
    assert moved(module.net) == close(0.4 + sum(1 - s / 16 for s in range(4, 12)), rel=1e-5)
