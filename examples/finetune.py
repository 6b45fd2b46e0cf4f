"""Fine-tune DINOv2 on handwritten digits. Stop half-way, and resume at a lower rate."""

import os
import tempfile
from pathlib import Path

# Torch's threads spin while they wait for each other. If one must share its core, that slows the
# run several times over, so they sleep instead. It is read when torch is imported.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import torch
import torch.nn.functional as F
import transformers
from rich import print
from rich.progress import track
from sklearn.datasets import load_digits

import lrplan.torch

MODEL = "facebook/dinov2-small"
PLAN = lrplan.load(Path(__file__).with_suffix(".yaml"))
TOTAL, BATCH, TRAINING_IMAGES = 100, 32, 1300


def digits():
    """The 8x8 images, shuffled and scaled up to three of the model's patches a side."""
    data = load_digits()
    images = torch.tensor(data.images, dtype=torch.float32)[:, None] / 8 - 1
    images = F.interpolate(images, size=42, mode="bilinear").expand(-1, 3, -1, -1)
    order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))
    return images[order], torch.tensor(data.target)[order]


def build(plan):
    model = transformers.AutoModelForImageClassification.from_pretrained(MODEL, num_labels=10)
    return model, lrplan.torch.optimizer(model, plan, total=TOTAL)


def train(model, optimizer, images, labels, until):
    model.train()
    for step in track(range(optimizer.run.step, until), f"Training to update {until}"):
        batch = torch.arange(step * BATCH, (step + 1) * BATCH) % TRAINING_IMAGES
        model(images[batch], labels=labels[batch]).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()  # there is no scheduler to step
        optimizer.zero_grad()


def accuracy(model, images, labels):
    with torch.no_grad():
        guesses = model.eval()(images[TRAINING_IMAGES:]).logits.argmax(1)
    return (guesses == labels[TRAINING_IMAGES:]).float().mean().item()


def main():
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    images, labels = digits()

    model, optimizer = build(PLAN)
    print(optimizer.run)
    train(model, optimizer, images, labels, until=TOTAL // 2)

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "checkpoint.pt")
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path)
        saved = torch.load(path, weights_only=True)

    # The checkpoint gives the progress and the moments. The plan gives the rates, and a
    # PlanChanged warning says how they differ.
    model, optimizer = build(PLAN.replace(lr=PLAN.lr / 2))
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    train(model, optimizer, images, labels, until=TOTAL)

    print(f"Held-out accuracy: {accuracy(model, images, labels):.1%}")


if __name__ == "__main__":
    main()
