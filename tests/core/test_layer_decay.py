import math

import pytest
from helpers import blocks, close, refused, shapes

from lrplan import Param, Run


def exponents(params, **options):
    params = shapes(*params) if isinstance(params[0], str) else params
    run = Run({"lr": 1, "layer_decay": {"factor": 0.5, **options}}, params)
    names = params if isinstance(params, dict) else [p.name for p in params if not p.frozen]
    return [round(-math.log2(run.lr(name))) for name in names]


def test_no_depth_is_left_over():
    run = Run({"lr": 1, "layer_decay": 0.8}, shapes("embed.weight", *blocks(3), "head.weight"))
    assert list(run.rates().values()) == close([0.4096, 0.512, 0.64, 0.8, 1])


def test_every_input_token_feeds_the_stack():
    assert exponents(["cls_token", "reg_token", *blocks(2), "head.weight"]) == [3, 3, 2, 2, 1, 1, 0]


def test_a_parameter_that_cannot_be_placed_is_reported():
    names = ["mystery", *blocks(2)]
    with refused('"mystery"', "before", "after"):
        exponents(names)
    assert exponents(names, before="mystery")[0] == 3
    assert exponents(names, after="mystery")[0] == 0


@pytest.mark.parametrize(
    ("stack", "copy"),
    [("blocks", "ema_blocks"), ("blocks", "ema.blocks"), ("body.blocks", "ema.body.blocks")],
)
def test_a_frozen_copy_of_the_stack_changes_no_scale(stack, copy):
    params = [Param(name, (4, 4)) for name in ("proj.weight", *blocks(3, stack), "fc.weight")]
    params += [Param(name, (4, 4), frozen=True) for name in blocks(3, copy)]
    assert exponents(params) == [4, 3, 3, 2, 2, 1, 1, 0]


def test_names_overrule_the_order_in_which_layers_were_built():
    names = [
        "final_layer_norm.weight",
        *blocks(2),
        "layernorm_embedding.weight",
        "embed_out.weight",
    ]
    assert exponents(names) == [0, 2, 2, 1, 1, 3, 0]


def test_stages_are_numbered_straight_through():
    names = ["conv1.weight", *blocks(2, "layer1"), *blocks(1, "layer2"), "fc.weight"]
    assert exponents(names) == [4, 3, 3, 2, 2, 1, 1, 0]


def test_numbered_layers_between_stages_take_the_scale_of_the_block_before():
    first, second = blocks(2, "features.1"), blocks(2, "features.3")
    names = ["features.0.0.weight", *first, "features.2.1.weight", *second]
    assert exponents(names) == [5, 4, 4, 3, 3, 3, 2, 2, 1, 1]
    parts = ["embed1.fc.w", "stage1.b1.conv1.fc.w", "stage1.b1.conv2.fc.w", "embed2.fc.w"]
    assert exponents([*parts, "stage2.b1.conv1.fc.w", "stage2.b2.conv1.fc.w"]) == [4, 3, 3, 3, 2, 1]


def test_a_list_that_runs_beside_the_stages_lies_between_their_blocks():
    between = ["downsample.0.0.weight", "downsample.1.0.weight"]
    assert exponents([*between, *blocks(2, "stages.0"), *blocks(1, "stages.1")]) == [
        4,
        2,
        3,
        3,
        2,
        2,
        1,
        1,
    ]


@pytest.mark.parametrize("parts", ["moe.experts", "experts", "attn.heads", "paths"])
def test_parts_side_by_side_are_no_depth(parts):
    names = [name for i in range(2) for name in (f"h.{i}.ln.weight", *blocks(2, f"h.{i}.{parts}"))]
    assert exponents(names) == [2] * 5 + [1] * 5


def test_a_list_of_single_layers_is_a_stack_but_a_heads_own_list_is_not():
    assert exponents(["stem.w", "layers.0.w", "layers.1.w", "out.w"]) == [3, 2, 1, 0]
    assert exponents([*blocks(2), "mlp.0.weight", "mlp.1.weight"]) == [2, 2, 1, 1, 0, 0]


def test_a_heads_repeated_layers_are_no_stack():
    assert exponents(["blocks.0.w", "blocks.1.w", *blocks(2, "head")]) == [2, 1, 0, 0, 0, 0]
    assert exponents([*blocks(2), *blocks(2, "decode_head.parts")]) == [2, 2, 1, 1, 0, 0, 0, 0]
    assert exponents(["layers.0", "layers.1", "head"]) == [2, 1, 0]


def test_a_flat_sequential_needs_its_layers_named():
    names = ["0.weight", "2.weight", "4.weight"]
    with refused('layers: "*"'):
        exponents(names)
    assert exponents(names, layers="*") == [3, 2, 1]
    assert exponents(names, layers=["^0", "^2"]) == [2, 1, 0]


def test_named_layers_in_separate_towers():
    names = [*blocks(2, "text.h"), *blocks(1, "image.h")]
    assert exponents(names, layers="h.*") == [2, 2, 1, 1, 1, 1]


def test_mistakes_in_naming_the_layers():
    with refused("layer_decay.layers", '"blocks'):
        exponents(blocks(2), layers="block.*")
    with refused('"blocks.*"'):
        exponents(blocks(2), layers="blocks")
    with refused("`before` too"):
        exponents(["x.w", *blocks(2)], before="x", after="x")


def test_a_tied_parameter_takes_its_lowest_scale():
    params = [
        *(Param(name, (4,)) for name in blocks(2)),
        Param("head.weight", (4, 4), aliases=["embed.weight"]),
    ]
    assert exponents(params)[-1] == 3
