"""Updates, changes and restarts in random order, on a real optimizer.

The weights must move by the rates that the model of the manual gives, the momentum must be kept,
and just those calls must be refused that the model refuses.
"""

from collections import Counter
from types import MappingProxyType

import histories
import torch
from helpers import close
from torch_helpers import on_disk, ones

import lrplan.torch

NAMES = tuple(histories.SHAPES)


class Training(histories.History):
    KEYS = MappingProxyType({"optimizer": {"sgd": {"momentum": 0.5}}})

    def build(self, plan, total, epoch):
        params = ones(*NAMES)
        return params, lrplan.torch.optimizer(params, plan, total, updates_per_epoch=epoch)

    def start(self):
        self.params, self.optimizer = self.build(*self.given)
        self.run, self.momenta = self.optimizer.run, dict.fromkeys(NAMES, 0.0)

    def reload(self, *given):
        params, optimizer = self.build(*given)
        optimizer.load_state_dict(on_disk(self.optimizer.state_dict()))
        self.params, self.optimizer, self.run = params, optimizer, optimizer.run

    def advance(self, count):
        for ahead in range(-count, 0):  # the model has made these updates already
            for name, param in self.params.items():
                param.data.zero_()
                param.grad = torch.ones_like(param)
                if self.model.trains(self.model.layers[name], ahead):
                    self.momenta[name] = 0.5 * self.momenta[name] + 1
            self.optimizer.step()
            moved = [-self.params[name].item() for name in NAMES]
            assert moved == close([self.model.rate(n, ahead) * self.momenta[n] for n in NAMES])


def test_weights_move_as_the_manual_says_through_any_history():
    tally = Counter()
    for seed in range(1000, 1060):
        if histories.WORLDS[seed % len(histories.WORLDS)] != "mixed":
            histories.play(seed, tally, Training)
    for move in ("change", "set_lr", "resume"):
        assert 0 < tally[move, False] < tally[move, True]
