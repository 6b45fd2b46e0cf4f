"""A small model, and a way to train it that depends only on the step."""

import io

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(4)
        self.fc = nn.Linear(4, 4)

    def forward(self, x):
        return x + self.fc(self.norm(x)).tanh()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem = nn.Linear(3, 4)
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Linear(4, 2)

    def forward(self, x):
        return self.head(self.blocks(self.stem(x)))


def batch(step):
    return torch.randn(8, 3, generator=torch.Generator().manual_seed(step))


def loss(model, step):
    return (model(batch(step)) - 1).square().mean()


def train(model, optimizer, steps, after=lambda: None):
    for step in steps:
        loss(model, step).backward()
        optimizer.step()
        optimizer.zero_grad()
        after()


def on_disk(state):
    torch.save(state, stream := io.BytesIO())
    stream.seek(0)
    return torch.load(stream, weights_only=True)


def assert_same_weights(one, other, tolerance=0):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=tolerance, atol=tolerance)


def ones(*names):
    return {name: nn.Parameter(torch.ones(1, dtype=torch.float64)) for name in names}


def moves(params, optimizer):
    """How far one update with gradients of 1 moves each weight."""
    before = {name: param.item() for name, param in params.items()}
    for param in params.values():
        param.grad = torch.ones_like(param)
    optimizer.step()
    return {name: before[name] - param.item() for name, param in params.items()}


class Products(TorchDispatchMode):
    """Notes the first factor of each product of matrices."""

    def __init__(self):
        super().__init__()
        self.factors = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if "mm" in func.__name__:
            self.factors.append(args[0])
        return func(*args, **kwargs or {})
