import pickle

import lightning
import pytest
import torch
from helpers import close, one_warning, refused
from lightning.pytorch import callbacks
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader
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


def trainer_with(**options):
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return lightning.Trainer(accelerator="cpu", **quiet | options)


def fit(module, ckpt_path=None, **options):
    trainer = trainer_with(**options)
    trainer.fit(module, DataLoader(batch(0), batch_size=2), ckpt_path=ckpt_path)
    return trainer


def moved(net):
    return (Net().head.bias - net.head.bias)[0].item()


@pytest.mark.parametrize("length", [{"max_epochs": 2}, {"max_steps": 4}])
def test_accumulation_units_and_the_monitors_named_groups(tmp_path, length):
    module = Module(
        LINEAR.replace(schedule=[{"warmup": "1 epoch"}, {"hold": "4 samples"}, "linear"])
    )
    monitor = callbacks.LearningRateMonitor("step")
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


class Stream:
    def __init__(self, at):
        self.at = at

    def __iter__(self):
        while True:
            self.at += 1
            yield batch(self.at)


class StatefulStream(Stream):
    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


@pytest.mark.parametrize(
    "data",
    [
        lambda module: StatefulStream(0),
        lambda module: Stream(module.global_step),
        lambda module: DataLoader(batch(module.current_epoch), batch_size=2, shuffle=True),
    ],
    ids=["stateful", "placed by the step", "shuffled"],
)
def test_a_resumed_run_sees_the_data_that_it_would_without_a_plan(tmp_path, data):
    class Planned(Module):
        train_dataloader = data

    class Stock(Planned):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    resumed = []
    for kind in (Stock, Planned):
        plan = Plan(optimizer="sgd", lr=0.1, total=8)
        (first := trainer_with(max_steps=4)).fit(kind(plan))
        first.save_checkpoint(tmp_path / "a.ckpt")
        resumed.append(kind(plan))
        trainer_with(max_steps=8).fit(resumed[-1], ckpt_path=tmp_path / "a.ckpt")
    assert_same_weights(*resumed, 1e-6)


class FreezesTheStem(callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.net.stem)

    def finetune_function(self, module, epoch, optimizer):
        pass


class ThawsTheStem(FreezesTheStem):
    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.net.stem, optimizer)


@pytest.mark.parametrize(
    ("callback", "advice"),
    [
        (lambda: callbacks.StochasticWeightAveraging(0.01), "WeightAveraging callback"),
        (lambda: callbacks.BackboneFinetuning(1), "frozen_until"),
        (ThawsTheStem, "frozen_until"),
        (callbacks.LearningRateFinder, "lrplan.torch.find"),
    ],
)
def test_callbacks_that_set_rates_are_refused_before_training(callback, advice):
    module = Module(LINEAR)
    module.backbone = module.net.stem
    with refused(advice):
        fit(module, max_epochs=3, callbacks=[callback()])
    assert module.global_step == 0


def test_a_scheduler_beside_the_optimizer_is_refused_before_training():
    class Scheduled(Module):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 2)]

    with refused("StepLR"):
        fit(module := Scheduled(LINEAR), max_epochs=3)
    assert module.global_step == 0


@pytest.mark.filterwarnings("ignore:Be aware that when using `ckpt_path`")
@pytest.mark.parametrize(
    "callback",
    [
        FreezesTheStem,
        lambda: callbacks.ModelPruning("l1_unstructured", parameter_names=["weight"], amount=0.1),
    ],
)
def test_callbacks_that_leave_rates_alone_train_and_resume(tmp_path, callback):
    plan = LINEAR.replace(total=120)
    fit(Module(plan), max_epochs=28, callbacks=[callback()]).save_checkpoint(tmp_path / "a.ckpt")
    module = Module(Plan(optimizer="sgd", lr=0.01, total=120))
    with one_warning("lr: 0.1 -> 0.01"):
        fit(module, tmp_path / "a.ckpt", max_epochs=30, callbacks=[callback()])
    assert moved(module.net) == close(sum(1 - s / 120 for s in range(112)) + 0.08, rel=1e-5)


class Sized(Module):
    batch_size = 1

    def train_dataloader(self):
        return DataLoader(batch(0), batch_size=self.batch_size)


def rates_of(trainer):
    run = lrplan.torch.run_of(trainer.optimizers[0])
    assert run.step == run.total == trainer.global_step
    return sum(1 - step / run.total for step in range(run.total))


def test_the_tuner_scales_the_batch_and_its_refusal_leaves_the_trainer_usable(tmp_path):
    trainer, module = trainer_with(max_epochs=2, default_root_dir=tmp_path), Sized(LINEAR)
    with refused("lr_find"):
        Tuner(trainer).lr_find(module)
    Tuner(trainer).scale_batch_size(module, max_trials=1, steps_per_trial=1)
    trainer.fit(module)
    assert module.batch_size > 1
    assert moved(module.net) == close(rates_of(trainer), rel=1e-5)


@pytest.mark.parametrize(
    "callback",
    [
        lambda: callbacks.BatchSizeFinder(max_trials=1, steps_per_trial=1),
        lambda: callbacks.LambdaCallback(
            on_train_start=lambda trainer, _: setattr(trainer, "accumulate_grad_batches", 2)
        ),
    ],
)
def test_sizes_that_a_callback_settles_before_the_first_update_are_taken_up(tmp_path, callback):
    trainer = trainer_with(max_epochs=2, default_root_dir=tmp_path, callbacks=[callback()])
    trainer.fit(module := Sized(LINEAR))
    assert trainer.global_step < 16
    assert moved(module.net) == close(rates_of(trainer), rel=1e-5)


@pytest.mark.parametrize("keys", [{"on_change": "continue"}, {"blend": 3}])
def test_sizes_that_are_settled_before_the_first_update_take_over_from_nothing(keys):
    halving = callbacks.LambdaCallback(
        on_train_start=lambda trainer, _: setattr(trainer, "accumulate_grad_batches", 2)
    )
    module = Sized(LINEAR.replace(schedule={"warmup": "100%"}, **keys))
    (trainer := trainer_with(max_epochs=2, callbacks=[halving])).fit(module)
    assert moved(module.net) == close((trainer.global_step + 1) / 2, rel=1e-5)


def test_sizes_that_change_later_warn_if_the_plan_relies_on_them():
    class Growing(Sized):
        def on_train_epoch_end(self):
            self.batch_size *= 2

    options = {"max_epochs": 3, "reload_dataloaders_every_n_epochs": 1}
    with one_warning("total from 24 to 12", category=UserWarning):
        trainer_with(**options).fit(Growing(LINEAR))
    trainer_with(**options).fit(Growing(LINEAR.replace(total=14)))


def test_a_second_fit_on_other_data_ends_where_the_plan_does():
    trainer = fit(module := Module(LINEAR), max_epochs=1)
    trainer.fit_loop.max_epochs = 2
    with one_warning("goes on from update 4", category=UserWarning):
        trainer.fit(module, DataLoader(batch(0), batch_size=4))
    assert moved(module.net) == close(2.5 + 2 / 6 + 1 / 6, rel=1e-6)
    assert len(pickle.loads(pickle.dumps(trainer.callbacks))) == 1


def test_a_later_fit_without_a_plan_is_left_alone():
    class Stock(Module):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1)

    trainer = fit(Module(LINEAR), max_epochs=1)
    trainer.fit_loop.max_epochs = 2
    trainer.fit(Stock(None), DataLoader(batch(0), batch_size=4))
    assert trainer.callbacks == []


def test_in_a_second_fit_each_of_several_optimizers_goes_on():
    trainer = fit(gan := Gan(*[LINEAR.replace(total=8)] * 2), max_epochs=1)
    trainer.fit_loop.max_epochs = 2
    with pytest.warns(UserWarning, match="goes on from update 4"):
        trainer.fit(gan, trainer.train_dataloader)
    assert [moved(net) for net in gan.nets] == close([4.5, 4.5], rel=1e-6)


@pytest.mark.parametrize("how", ["not loaded", "built again"])
def test_a_new_optimizer_in_a_resumed_run_goes_on_from_the_trainers_step(tmp_path, how):
    class Forgetful(Module):
        def on_load_checkpoint(self, checkpoint):
            if how == "not loaded":
                checkpoint["optimizer_states"] = []

        def on_train_epoch_start(self):
            if how == "built again":
                self.trainer.strategy.setup_optimizers(self.trainer)

    plan = LINEAR.replace(total=8)
    fit(Module(plan), max_epochs=1).save_checkpoint(tmp_path / "a.ckpt")
    with one_warning("goes on from update 4", category=UserWarning):
        fit(module := Forgetful(plan), tmp_path / "a.ckpt", max_epochs=2)
    assert moved(module.net) == close(4.5, rel=1e-6)


def test_a_plateau_is_fed_or_warns_and_validating_first_changes_nothing():
    class Validated(Module):
        def validation_step(self, x):
            pass

        def on_validation_end(self):
            if self.trainer.state.fn == "fit" and not self.trainer.sanity_checking:
                lrplan.torch.run_of(self.optimizers()).observe(1.0)

    plan = Plan(optimizer="sgd", lr=1, plateau={"patience": 0, "factor": 0.5})
    trainer, data = trainer_with(max_epochs=3), DataLoader(batch(0), batch_size=2)
    trainer.validate(module := Validated(plan), data, verbose=False)
    trainer.fit(module, data, data)
    assert moved(module.net) == close(10, rel=1e-6)
    for epochs in (1, 3):
        with one_warning("nothing has fed", category=UserWarning):
            fit(Module(plan), max_epochs=epochs)
