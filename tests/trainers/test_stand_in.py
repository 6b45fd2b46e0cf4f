"""`lrplan.torch.scheduler` where a trainer wants a scheduler."""

import lightning
import pytest
import torch
import transformers as hf
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from helpers import close
from torch_helpers import Net, batch

import lrplan.lightning
import lrplan.torch
import lrplan.transformers

PLAN = {"optimizer": "sgd", "lr": 1, "schedule": {"linear": 4}}
RATES = [1, 0.75, 0.5, 0.25]


def moved(net):
    """The gradient of the head's bias is always 1."""
    return (Net().head.bias - net.head.bias)[0].item()


def test_accelerate_prepares_steps_saves_and_loads_it(tmp_path):
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=2), Net()
    optimizer = lrplan.torch.optimizer(model, PLAN)
    model, optimizer, scheduler = accelerator.prepare(
        model, optimizer, lrplan.torch.scheduler(optimizer)
    )
    accelerator.save_state(tmp_path)
    told = []
    for step in range(8):
        told += scheduler.get_last_lr()
        with accelerator.accumulate(model):
            accelerator.backward(model(batch(step)).mean(0).sum())
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    assert (told[::2], moved(model)) == (RATES, close(2.5, rel=1e-6))
    accelerator.load_state(tmp_path)
    assert scheduler.get_last_lr() == [1]


class Model(Net):
    def forward(self, x, labels):
        return {"loss": super().forward(x).mean(0).sum()}


@pytest.mark.parametrize("attached", [False, True])
def test_trainer_logs_the_rates_that_moved_the_weights_and_resumes(attached, tmp_path):
    def trained(checkpoint):
        quiet = {"report_to": [], "disable_tqdm": True, "use_cpu": True, "max_grad_norm": 0}
        args = hf.TrainingArguments(tmp_path, max_steps=4, save_steps=2, logging_steps=1, **quiet)
        optimizer = lrplan.torch.optimizer(model := Model(), PLAN)
        data = [{"x": x, "labels": 0} for x in batch(0)]
        pair = optimizer, lrplan.torch.scheduler(optimizer)
        trainer = hf.Trainer(model, args, train_dataset=data, optimizers=pair)
        if attached:
            lrplan.transformers.attach(trainer, PLAN)
        trainer.train(checkpoint)
        return [entry["learning_rate"] for entry in trainer.state.log_history[:4]], moved(model)

    assert trained(None) == trained(str(tmp_path / "checkpoint-2")) == (RATES, close(2.5, rel=1e-6))


@pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")
@pytest.mark.parametrize("interval", ["step", "epoch"])
def test_lightning_takes_it_from_configure_optimizers(interval, tmp_path):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.told = Net(), []

        def training_step(self, x):
            self.told += self.lr_schedulers().get_last_lr()
            return self.net(x).mean(0).sum()

        def configure_optimizers(self):
            optimizer = lrplan.lightning.optimizer(self, PLAN)
            config = {"scheduler": lrplan.torch.scheduler(optimizer), "interval": interval}
            return {"optimizer": optimizer, "lr_scheduler": config}

    def fitted(epochs, checkpoint=None):
        quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
        trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=epochs, **dict.fromkeys(quiet, False)
        )
        trainer.fit(
            module := Module(), torch.utils.data.DataLoader(batch(0), 4), ckpt_path=checkpoint
        )
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        return module.told, moved(module.net)

    assert fitted(2) == (RATES, close(2.5, rel=1e-6))
    assert fitted(2, tmp_path / "last.ckpt") == ([], close(2.5, rel=1e-6))
