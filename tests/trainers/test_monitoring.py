import csv

import lightning
import pytest
import torch
import transformers as hf
from helpers import close, refused
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader
from torch_helpers import Net, batch

import lrplan.lightning
import lrplan.torch
import lrplan.transformers

pytestmark = pytest.mark.filterwarnings(
    "ignore::lightning.fabric.utilities.warnings.PossibleUserWarning"
)
# The gradient of the head's bias is always 1, so it moves by its rate.
PLAN = {
    "optimizer": "sgd",
    "lr": 0.06,
    "schedule": "linear",
    "rules": [{"name": "bias", "match": "head.bias", "lr_mult": 2}],
}
RATES = [0.12, 0.10, 0.08, 0.06, 0.04, 0.02]


class Model(Net):
    def forward(self, x, labels=None):
        return {"loss": super().forward(x).mean(0).sum()}


def trainer_for(folder, **keywords):
    quiet = {"report_to": [], "disable_tqdm": True, "use_cpu": True, "save_strategy": "no"}
    args = hf.TrainingArguments(folder, max_steps=6, logging_steps=1, max_grad_norm=0, **quiet)
    data = [{"x": x, "labels": 0} for x in batch(0)]
    return hf.Trainer(keywords.pop("model", None) or Model(), args, train_dataset=data, **keywords)


def logged(trainer, key="update_rms/bias"):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


@pytest.mark.parametrize("source", ["plan", "own", "planned"])
def test_trainer_logs_what_the_last_measured_update_did(tmp_path, source):
    model = Model()
    optimizer = {
        "plan": lambda: None,
        "own": lambda: torch.optim.SGD(model.parameters()),
        "planned": lambda: lrplan.torch.optimizer(model, PLAN, 6, monitor=2),
    }[source]()
    trainer = trainer_for(tmp_path, model=model, optimizers=(optimizer, None))
    lrplan.transformers.attach(trainer, PLAN, monitor=None if source == "planned" else 2)
    trainer.train()
    assert logged(trainer) == close([RATES[step - step % 2] for step in range(6)], 1e-5)
    assert logged(trainer, "grad_rms/bias") == close([1] * 6, 1e-5)
    assert logged(trainer, "learning_rate/bias") == close(RATES)


def test_trainer_measures_only_once_it_is_asked_to(tmp_path):
    class Ask(hf.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 4:
                lrplan.transformers.attach(trainer, PLAN, monitor=1)

    trainer = trainer_for(tmp_path, callbacks=[Ask()])
    with refused("monitor"):
        lrplan.transformers.attach(trainer, PLAN, monitor=0.5)
    lrplan.transformers.attach(trainer, PLAN)
    trainer.train()
    assert logged(trainer) == close(RATES[4:], 1e-5)


class Module(lightning.LightningModule):
    def __init__(self, *intervals):
        super().__init__()
        self.nets, self.intervals = torch.nn.ModuleList(Net() for _ in intervals), intervals
        self.automatic_optimization = len(intervals) == 1

    def training_step(self, x):
        loss = sum(net(x).mean(0).sum() for net in self.nets)
        self.log("loss", loss)
        if self.automatic_optimization:
            return loss
        self.manual_backward(loss)
        for optimizer in self.optimizers():
            optimizer.step()
            optimizer.zero_grad()
        return None

    def configure_optimizers(self):
        pairs = zip(self.nets, self.intervals, strict=True)
        return [lrplan.lightning.optimizer(self, PLAN, net, monitor=n) for net, n in pairs]


def fit(folder, module, accumulated=1):
    """What was logged, as {key: {step: value}}."""
    logger = CSVLogger(folder)
    quiet = {f"enable_{key}": False for key in ("checkpointing", "progress_bar", "model_summary")}
    quiet |= {"accumulate_grad_batches": accumulated, "log_every_n_steps": 1}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=3, logger=logger, **quiet)
    trainer.fit(module, DataLoader(batch(0), batch_size=4 // accumulated))
    with open(logger.experiment.metrics_file_path) as stream:
        rows = list(csv.DictReader(stream))
    return {key: {int(row["step"]): float(row[key]) for row in rows if row[key]} for key in rows[0]}


def test_lightning_logs_each_measured_update_once_beside_its_loss(tmp_path):
    logs = fit(tmp_path, module := Module(2), accumulated=2)
    expected = {step: RATES[step] for step in (0, 2, 4)}
    assert logs["update_rms/bias"] == close(expected, 1e-5)
    assert logs["learning_rate/bias"] == close(expected)
    assert list(logs["loss"]) == list(range(6))
    assert module.trainer.callback_metrics["update_rms/bias"].item() == close(RATES[4], 1e-5)


def test_lightning_tells_several_optimizers_apart(tmp_path):
    logs = fit(tmp_path, Module(3, None, 5))
    assert logs["optimizer_0/update_rms/bias"] == close({0: RATES[0], 3: RATES[3]}, 1e-5)
    assert logs["optimizer_2/update_rms/bias"] == close({0: RATES[0], 5: RATES[5]}, 1e-5)
    assert not any(key.startswith("optimizer_1") for key in logs)
