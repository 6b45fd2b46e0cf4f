import pytest
from helpers import ROOT, blocks, close, shapes

from lrplan import Run

RECIPES = ROOT / "examples/recipes"
NAMES = [
    "backbone.embed.weight",
    *blocks(3, "layers"),
    "layers.0.lora_B.weight",
    "last_layer.weight",
]
UNITS = {"updates_per_epoch": 10, "tokens_per_update": 1e7}
# For each recipe: its total if it has none, and (what, parameter, update, value).
CASES = {
    "transformer": (
        None,
        [
            ("lr", "last_layer", 0, 1.747e-7),
            ("lr", "last_layer", 3999, 6.988e-4),
            ("lr", "last_layer", 15_999, 3.494e-4),
        ],
    ),
    "resnet": (
        None,
        [("lr", "embed", 299, 0.1), ("lr", "embed", 300, 0.01), ("lr", "embed", 600, 0.001)],
    ),
    "one_cycle": (
        100,
        [("lr", "embed", 0, 0.004), ("lr", "embed", 30, 0.1), ("lr", "embed", 100, 4e-7)],
    ),
    "ulmfit": (
        None,
        [
            ("lr", "last_layer", 0, 0.01 / 32),
            ("lr", "layers.2", 9, 0),
            ("lr", "layers.2", 10, 0.01 / 2.6),
            ("lr", "embed", 39, 0),
        ],
    ),
    "mae": (
        None,
        [
            ("lr", "last_layer", 50, 4e-3),
            ("lr", "embed", 50, 4e-3 * 0.75**4),
            ("weight_decay", "bias", 0, 0),
        ],
    ),
    "dino": (
        None,
        [
            ("weight_decay", "embed", 0, 0.04),
            ("weight_decay", "embed", 500, 0.22),
            ("lr", "last_layer", 9, 0),
            ("lr", "embed", 1000, 1e-6),
        ],
    ),
    "detr": (
        None,
        [
            ("lr", "backbone", 1999, 1e-5),
            ("lr", "backbone", 2000, 1e-6),
            ("lr", "layers", 2000, 1e-5),
        ],
    ),
    "lora_plus": (100, [("lr", "lora_B", 2, 8e-4), ("lr", "fc", 2, 5e-5)]),
    "warmup_stable_decay": (
        None,
        [("lr", "fc", 19, 1e-3), ("lr", "fc", 1600, 1e-3), ("lr", "fc", 1700, 5e-4)],
    ),
    "simclr": (
        None,
        [("lr", "fc", 50, 2.4), ("lr", "fc", 550, 2.4), ("weight_decay", "bias", 0, 0)],
    ),
    "bert_lamb": (100, [("lr", "fc", 19, 5e-3), ("lr", "fc", 60, 2.5e-3)]),
}


@pytest.mark.parametrize("path", sorted(RECIPES.glob("*.yaml")), ids=lambda path: path.stem)
def test_each_recipe_at_its_key_steps(path):
    total, checks = CASES[path.stem]
    run = Run(path, shapes(*NAMES), total, **UNITS)
    assert [getattr(run, what)(name, step) for what, name, step, _ in checks] == close(
        [check[-1] for check in checks], rel=1e-3
    )


def test_one_cycles_momentum_mirrors_its_rate():
    import torch

    import lrplan.torch

    optimizer = lrplan.torch.optimizer(torch.nn.Linear(1, 1), RECIPES / "one_cycle.yaml", 100)
    momenta = []
    for updates in (0, 30, 70):
        optimizer.run.advance(updates)
        momenta.append(optimizer.param_groups[0]["momentum"])
    assert momenta == close([0.95, 0.85, 0.95])
