"""A small GPT that reads bytes, and real text for it that needs no download.

The text is the Python Software Foundation's language reference, which comes with Python.
"""

from pydoc_data.topics import topics

import torch
from torch import nn
from torch.nn import functional

VOCABULARY = 256


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x):
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        attended = functional.scaled_dot_product_attention(
            *qkv.permute(2, 0, 3, 1, 4), is_causal=True
        )
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.mlp_norm(x))))


class GPT(nn.Module):
    """Calling it on a batch of text gives the loss of predicting each next byte, in nats."""

    def __init__(self, width=64, depth=2, context=64, head_size=16, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.tokens = nn.Embedding(VOCABULARY, width)
        self.positions = nn.Embedding(context, width)
        self.blocks = nn.ModuleList(Block(width, width // head_size) for _ in range(depth))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, VOCABULARY, bias=False)
        for table in (self.tokens, self.positions):
            nn.init.normal_(table.weight, std=0.02)

    def forward(self, text):
        given, following = text[:, :-1], text[:, 1:]
        x = self.tokens(given) + self.positions(torch.arange(given.shape[1], device=text.device))
        for block in self.blocks:
            x = block(x)
        return functional.cross_entropy(self.head(self.norm(x)).flatten(0, 1), following.flatten())


def _texts():
    """Topics quote one another, so each paragraph is kept once. Every tenth is held out."""
    paragraphs = list(dict.fromkeys(p for _, t in sorted(topics.items()) for p in t.split("\n\n")))
    training = [paragraph for at, paragraph in enumerate(paragraphs) if at % 10]
    return (torch.tensor(list("\n\n".join(some).encode())) for some in (training, paragraphs[::10]))


TRAINING, HELD_OUT = _texts()


def batches(count, size=16, context=64, seed=0):
    """`count` batches of `size` random passages from the training text."""
    passages = TRAINING.unfold(0, context + 1, 1)
    generator = torch.Generator().manual_seed(seed)
    return [passages[at] for at in torch.randint(len(passages), (count, size), generator=generator)]


@torch.no_grad()
def held_out_loss(model, context=64):
    device = next(model.parameters()).device
    return model(HELD_OUT.unfold(0, context + 1, context).to(device)).item()
