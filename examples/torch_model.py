"""The model of the short PyTorch examples."""

from pathlib import Path

import digits
import torch

PLAN = Path(__file__).with_name("digits.yaml")
DATA = [
    {"images": torch.tensor(i), "labels": int(n)}
    for i, n in zip(digits.IMAGES, digits.LABELS, strict=True)
]


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head = torch.nn.Linear(64, 64), torch.nn.Linear(64, 10)

    def forward(self, images, labels):
        logits = self.head(self.body(images).relu())
        return {"loss": torch.nn.functional.cross_entropy(logits, labels), "logits": logits}


def held_out_logits(model):
    device = next(model.parameters()).device
    with torch.no_grad():
        held_out = (
            torch.tensor(each, device=device) for each in (digits.TEST_IMAGES, digits.TEST_LABELS)
        )
        return model(*held_out)["logits"].cpu()
