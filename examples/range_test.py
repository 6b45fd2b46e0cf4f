"""Find a peak for the fine-tune, and train with it: `python range_test.py PICTURE`."""

import sys

import torch
from finetune import BATCH, PLAN, TOTAL, TRAINING_IMAGES, accuracy, build, digits, train

import lrplan.torch

torch.manual_seed(0)
images, labels = digits()
model, optimizer = build(PLAN)


def loss(batch):
    return model.train()(images[batch], labels=labels[batch]).loss


batches = torch.arange(TRAINING_IMAGES).split(BATCH)
found = lrplan.torch.find(model, optimizer, loss, batches, low=1e-5, steps=60)
found.plot(sys.argv[1])
print(f"Suggested peak: {found.suggestion:.2g}")

optimizer.run.change(PLAN.replace(lr=found.suggestion))
train(model, optimizer, images, labels, until=TOTAL)
print(f"Held-out accuracy: {accuracy(model, images, labels):.1%}")
