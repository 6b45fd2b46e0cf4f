"""Layer decay on models as people write them by hand, against the order of their forward pass."""

from collections import OrderedDict

import pytest
import torch
from peers.depths import check_order, depths_of, pasted
from peers.forward_order import first_uses
from torch import nn

import lrplan


class Net(nn.Module):
    """Layers that are listed in one order, and run by `run`."""

    def __init__(self, run, **layers):
        super().__init__()
        self.run = run
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, *inputs, **named):
        return self.run(self, *inputs, **named)


class Block(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.fc1, self.fc2 = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        return x + self.fc2(self.fc1(self.norm(x)))


def blocks(count, width=32):
    return nn.ModuleList(Block(width) for _ in range(count))


def through(x, *layers):
    for layer in layers:
        x = layer(x)
    return x


def convs(takes, gives):
    first, second = nn.Conv2d(takes, gives, 3, padding=1), nn.Conv2d(gives, gives, 3, padding=1)
    return nn.Sequential(first, nn.BatchNorm2d(gives), second, nn.BatchNorm2d(gives))


def halve(width):
    return nn.Conv2d(width, width // 2, 1)


WIDTHS = [(3, 16), (16, 32), (32, 64), (64, 128)]
ROWS, IMAGE = {"x": (2, 5, 32)}, {"x": (2, 3, 8, 8)}


def unet_of_lists():
    def run(m, x):
        x = through(x, *m.downs, m.bottleneck)
        for up, block in zip(m.upconvs, m.ups, strict=True):
            x = block(up(x))
        return m.final_conv(x)

    ups = [128, 64, 32, 16]
    return Net(
        run,
        ups=nn.ModuleList(convs(w, w) for w in ups),
        upconvs=nn.ModuleList(halve(2 * w) for w in ups),
        downs=nn.ModuleList(convs(*w) for w in WIDTHS),
        bottleneck=convs(128, 256),
        final_conv=nn.Conv2d(16, 2, 1),
    )


def unet_that_counts_down():
    layers = {f"encoder{i}": convs(*w) for i, w in enumerate(WIDTHS, 1)}
    layers["bottleneck"] = convs(128, 256)
    for i in (4, 3, 2, 1):
        layers |= {f"upconv{i}": halve(16 << i), f"decoder{i}": convs(8 << i, 8 << i)}
    layers["conv"] = nn.Conv2d(16, 2, 1)
    return Net(lambda m, x: through(x, *m.children()), **layers)


def unet_listed_by_level():
    layers = {}
    for i, (takes, gives) in enumerate(WIDTHS, 1):
        layers |= {f"down{i}": convs(takes, gives), f"up{i}": convs(gives, takes)}
    order = [f"down{i}" for i in (1, 2, 3, 4)] + [f"up{i}" for i in (4, 3, 2, 1)]
    return Net(lambda m, x: through(x, *(getattr(m, name) for name in order)), **layers)


def unet_with_pools_apart():
    def run(m, x):
        x = m.conv_in(x)
        for block, pool in zip(m.encoder, m.downsamples, strict=True):
            x = pool(block(x))
        return through(x, m.middle, *m.decoder, m.conv_out)

    return Net(
        run,
        conv_in=nn.Conv2d(3, 16, 1),
        encoder=nn.ModuleList(convs(16 << i, 32 << i) for i in range(5)),
        downsamples=nn.ModuleList(nn.Conv2d(32 << i, 32 << i, 1) for i in range(5)),
        decoder=nn.ModuleList(convs(512 >> i, 256 >> i) for i in range(5)),
        middle=convs(512, 512),
        conv_out=nn.Conv2d(16, 3, 1),
    )


def named_by_words():
    layers = {name: Block() for name in ("first", "second", "third", "fourth", "fifth")}
    return Net(lambda m, x: through(x, *m.children()), **layers, last=nn.Linear(32, 2))


def parts_in_lists():
    def run(m, x):
        for layers in zip(m.norms, m.mixers, m.mlps, strict=True):
            x = through(x, *layers)
        return m.head(x)

    def pairs():
        return nn.ModuleList(nn.Sequential(nn.Linear(32, 8), nn.Linear(8, 32)) for _ in range(5))

    norms = nn.ModuleList(nn.LayerNorm(32) for _ in range(5))
    return Net(run, mixers=pairs(), mlps=pairs(), norms=norms, head=nn.Linear(32, 2))


def lists_in_turns():
    def run(m, x):
        for pair in zip(m.spatial_blocks, m.temporal_blocks, strict=True):
            x = through(x, *pair)
        return m.head(x)

    return Net(run, spatial_blocks=blocks(5), temporal_blocks=blocks(5), head=nn.Linear(32, 2))


def lists_in_series():
    def run(m, x):
        return through(x, *m.double_blocks, *m.single_blocks, m.head)

    return Net(run, double_blocks=blocks(4), single_blocks=blocks(7), head=nn.Linear(32, 2))


def adapters_in_a_list():
    def run(m, x):
        for pair in zip(m.blocks, m.adapters, strict=True):
            x = through(x, *pair)
        return m.head(x)

    adapters = nn.ModuleList(nn.Linear(32, 32) for _ in range(6))
    return Net(run, blocks=blocks(6), head=nn.Linear(32, 2), adapters=adapters)


def head_listed_first():
    def run(m, x):
        return through(x, m.stem, *m.blocks, m.head)

    return Net(run, head=nn.Linear(32, 2), blocks=blocks(5), stem=nn.Linear(32, 32))


def backbone_listed_last():
    body = nn.Sequential(*(convs(*w) for w in WIDTHS))

    def run(m, x):
        return through(m.project(m.backbone(x)).mean((2, 3)), m.transformer, m.class_embed)

    return Net(
        run,
        transformer=Net(lambda m, x: through(x, *m.layers), layers=blocks(6)),
        class_embed=nn.Linear(32, 2),
        project=nn.Conv2d(128, 32, 1),
        backbone=Net(lambda m, x: m.body(x), body=body),
    )


def autoencoder():
    def half():
        return Net(lambda m, x: through(x, *m.layers), layers=blocks(4))

    def run(m, x):
        return through(x, m.encoder, m.to_code, m.from_code, m.decoder)

    code = {"to_code": nn.Linear(32, 4), "from_code": nn.Linear(4, 32)}
    return Net(run, encoder=half(), decoder=half(), **code)


def sequence_of_models():
    def part():
        return Net(lambda m, x: through(x, m.proj, *m.h), proj=nn.Linear(32, 32), h=blocks(4))

    return nn.Sequential(OrderedDict(left=part(), join=nn.Linear(32, 32), right=part()))


def two_unnamed_towers():
    def tower(count):
        return Net(lambda m, x: through(x, m.proj, *m.h), proj=nn.Linear(32, 32), h=blocks(count))

    return Net(lambda m, x, y: (m.left(x), m.right(y)), left=tower(4), right=tower(6))


def translator():
    def run(m, x, y):
        return m.generator(m.transformer(m.source(x), m.target(y)))

    transformer = nn.Transformer(32, 2, 4, 4, batch_first=True)
    layers = {"source": nn.Linear(32, 32), "target": nn.Linear(32, 32)}
    return Net(run, **layers, transformer=transformer, generator=nn.Linear(32, 9))


TWO = {**ROWS, "y": (2, 5, 32)}
PLACED = {
    unet_of_lists: IMAGE,
    unet_that_counts_down: IMAGE,
    unet_listed_by_level: IMAGE,
    unet_with_pools_apart: IMAGE,
    named_by_words: ROWS,
    parts_in_lists: ROWS,
    lists_in_series: ROWS,
    adapters_in_a_list: ROWS,
    head_listed_first: ROWS,
    backbone_listed_last: IMAGE,
    sequence_of_models: ROWS,
    translator: TWO,
}
REFUSED = {lists_in_turns: ROWS, autoencoder: ROWS, two_unnamed_towers: TWO}


def traced(build, shapes):
    with torch.device("meta"):
        model = build()
        inputs = {name: torch.empty(shape) for name, shape in shapes.items()}
    return model, first_uses(model, inputs, lambda m, **given: m(*given.values()))


@pytest.mark.parametrize("build", PLACED)
def test_depth_follows_the_forward_pass(build):
    model, uses = traced(build, PLACED[build])
    depths = depths_of(model)
    check_order(depths, uses)
    assert max(depths.values()) >= 4


@pytest.mark.parametrize("build", REFUSED)
def test_what_the_facts_leave_open_is_refused_with_keys_that_work(build):
    model, uses = traced(build, REFUSED[build])
    with pytest.raises(lrplan.PlanError) as refusal:
        depths_of(model)
    depths = depths_of(model, pasted(refusal.value))
    check_order(depths, uses)
    assert max(depths.values()) >= 4
