"""Find the rates for the demo's model, print the plan, and train with it."""

from pathlib import Path

import torch
import transformers
from finetune import BATCH, MODEL, TOTAL, TRAINING_IMAGES, accuracy, digits, train

import lrplan.torch

PLAN = {
    "weight_decay": 0.05,
    "schedule": [{"warmup": "10%"}, {"cosine": {"to": 0.01}}],
    "rules": [{"kind": ["bias", "norm"], "wd_mult": 0}],
}
VALIDATION = torch.arange(TRAINING_IMAGES - 200, TRAINING_IMAGES)


def main(path="tuned.yaml", total=TOTAL):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    images, labels = digits()
    model = transformers.AutoModelForImageClassification.from_pretrained(MODEL, num_labels=10)

    def loss(batch):
        return model(images[batch], labels=labels[batch]).loss

    @torch.no_grad()
    def validate():
        model.eval()
        return loss(VALIDATION)

    batches = torch.arange(VALIDATION[0]).split(BATCH)
    found = lrplan.torch.tune(model.train(), PLAN, loss, batches, total=total, validate=validate)
    print(found)
    found.plan.save(path := Path(path))
    print(f"\n# {path}\n{path.read_text()}")

    # The model is as it was before the trials.
    train(model, lrplan.torch.optimizer(model, path, total), images, labels, until=total)
    print(f"Held-out accuracy: {accuracy(model, images, labels):.1%}")


if __name__ == "__main__":
    main()
