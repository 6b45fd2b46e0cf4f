"""A LightningModule under a plan."""

import digits
import lightning
from torch.utils.data import DataLoader
from torch_model import DATA, PLAN, Model, held_out_logits

import lrplan.lightning


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = Model()

    def training_step(self, batch):
        return self.model(**batch)["loss"]

    def configure_optimizers(self):
        return lrplan.lightning.optimizer(self, PLAN)


classifier = Classifier()
trainer = lightning.Trainer(max_epochs=10, devices=1, logger=False, enable_checkpointing=False)
trainer.fit(classifier, DataLoader(DATA, batch_size=64))
digits.report(held_out_logits(classifier.model))
