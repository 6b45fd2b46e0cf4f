"""Hugging Face's Trainer under a plan."""

import tempfile

import digits
from torch_model import DATA, PLAN, Model, held_out_logits
from transformers import Trainer, TrainingArguments

import lrplan.transformers

with tempfile.TemporaryDirectory() as folder:
    args = TrainingArguments(
        folder, per_device_train_batch_size=64, num_train_epochs=10, logging_steps=50
    )
    trainer = Trainer(Model(), args, train_dataset=DATA)
    lrplan.transformers.attach(trainer, PLAN)
    trainer.train()
digits.report(held_out_logits(trainer.model))
