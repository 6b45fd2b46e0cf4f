import json
import math
import re

import pytest
from helpers import blocks, close, one_warning, refused, saved, shapes
from hypothesis import given
from hypothesis import strategies as st
from ruamel.yaml import YAML

from lrplan import Param, Plan, PlanError, Run
from lrplan._parameters import depth
from lrplan._parameters.param import Model
from lrplan._parameters.roles import roles

SEGMENTS = """0 1 2 blocks layer1 layer2 stages encoder decoder down1 down2 up1 up2 mid stem embed
    backbone head norm attn fc block_1_a block_2_a"""
SEGMENTS = SEGMENTS.split()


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


def layers(*names):
    return [f"{name}.weight" for name in names]


def pairs(count, prefix):
    """Blocks of two layers each."""
    return layers(*(f"{prefix}.{i}.{part}" for i in range(count) for part in ("fc1", "fc2")))


def offered(params, **options):
    """Each `layer_decay` that the refusal offers, without its factor."""
    with pytest.raises(PlanError) as refusal:
        exponents(params, **options)
    found = re.findall(r"`layer_decay: \{factor: 0.75, (.*?)\}`", str(refusal.value))
    return [YAML(typ="safe").load(f"{{{keys}}}") for keys in found]


def test_a_stems_and_a_necks_numbered_layers_are_no_depth():
    stem, neck = layers("stem.0.conv", "stem.1.conv", "stem.2.conv"), pairs(2, "fpn.inner_blocks")
    assert exponents([*stem, *pairs(2, "blocks"), *neck]) == [3] * 3 + [2, 2, 1, 1] + [0] * 4
    upsamplers = layers("fpn1.0", "fpn1.3", "fpn2.0")
    assert exponents([*layers("patch_embed"), *blocks(2), *upsamplers]) == [3, 2, 2, 1, 1, 0, 0, 0]


def test_what_a_backbone_feeds_is_its_head():
    names = [*pairs(2, "encoder.layers"), *layers("backbone.stem"), *pairs(2, "backbone.layers")]
    assert exponents(names) == [0] * 4 + [3, 2, 2, 1, 1]


@pytest.mark.parametrize("ordered", [True, False])
def test_a_unet_is_one_tower_wherever_its_middle_is_listed(ordered):
    halves = [f"{half}_blocks.{i}.conv" for half in ("down", "up") for i in range(2)]
    names = layers("conv_in", *halves, "mid_block.conv", "conv_out")
    model = Model(tuple(Param(name, (4, 4)) for name in names), ordered)
    assert depth.exponents(model) == dict(zip(names, [5, 4, 3, 2, 1, 3, 0], strict=True))


def test_blocks_may_be_numbered_inside_a_segment():
    parts = [f"conv{s}_block{b}_{p}_conv" for s, b in ((2, 1), (2, 2), (3, 1)) for p in (1, 2)]
    assert exponents(layers("conv1_conv", *parts, "probs")) == [4, 3, 3, 2, 2, 1, 1, 0]


def test_stacks_with_inputs_of_their_own_are_towers():
    left, right = ([f"{side}.embed.weight", *pairs(2, f"{side}.h")] for side in ("left", "right"))
    assert exponents([*left, *right]) == [3, 2, 2, 1, 1] * 2


def test_networks_that_are_named_after_their_tasks_are_towers():
    assert exponents([*pairs(2, "actor.h"), *pairs(2, "critic.h")]) == [2, 2, 1, 1] * 2


def test_a_middle_with_a_block_for_each_stage_is_still_the_middle():
    down, up = (pairs(2, f"{h}.0.resnets") + pairs(2, f"{h}.1.resnets") for h in ("down", "up"))
    found = exponents([*down, *up, *pairs(2, "mid.resnets")])
    assert found[::2] == [9, 8, 7, 6, 4, 3, 2, 1, 5, 5]


def test_a_block_after_a_long_stack_shifts_nothing():
    names = [*pairs(5, "layers"), "norm.weight", *pairs(1, "mtp.layers"), "head.weight"]
    assert exponents(names)[8:] == [1, 1, 0, 1, 1, 0]


def test_the_norm_of_debertas_relative_positions_is_no_final_norm():
    stack = [f"layer.{i}.{part}" for i in range(2) for part in ("dense", "LayerNorm")]
    names = layers(*stack, "rel_embeddings", "LayerNorm")
    params = [Param(name, (4,) if "Norm" in name else (4, 4)) for name in names]
    assert exponents(params)[4:] == [3, 3]


def found_in(shapes, ordered=True):
    names = shapes if ordered else sorted(shapes)
    return depth.exponents(Model(tuple(Param(name, shapes[name]) for name in names), ordered))


def attending(count, stack="layers"):
    return shapes(*(f"{stack}.{i}.{part}.weight" for i in range(count) for part in ("attn", "fc")))


@pytest.mark.parametrize("ordered", [True, False])
def test_a_projectors_table_of_positions_goes_with_the_projector(ordered):
    projector = shapes("projector.proj.weight", "projector.position_embed.weight")
    found = found_in(attending(3, "vision.h") | projector | attending(3, "text.h"), ordered)
    assert [found[name] for name in projector] == [0, 0]


def test_a_name_that_repeats_its_holders_makes_no_tower():
    model = {"vision.sam.patch_embed.weight": (4, 3, 2, 2)} | attending(3, "vision.sam.layers")
    model |= attending(3, "vision.vision_encoder.layers")
    assert list(map(found_in(model).get, model))[::2] == [7, 6, 5, 4, 3, 2, 1]


def test_one_of_a_transformers_several_norms_is_not_taken_for_the_last():
    with refused('"fusion_norm.weight"'):
        found_in(attending(3) | {"norm.weight": (4,), "fusion_norm.weight": (4,)})


@pytest.mark.parametrize(
    "last",
    [
        {"embedding_norm.weight": (4,)},
        {"in_conv.weight": (8, 4)},
        {"mixer.input_mix.weight": (2, 4)},
    ],
)
def test_a_word_alone_does_not_put_a_sorted_models_last_layer_first(last):
    model = {"embed.weight": (20, 4)} | attending(3) | last
    module = next(iter(last)).partition(".")[0]
    with refused(f'after: "^{module}"', "only a guess", "forward pass"):
        found_in(model, ordered=False)


def test_a_sorted_models_input_layer_needs_no_keys_where_its_shape_agrees():
    assert found_in({"in_proj.weight": (4, 10)} | attending(3), False)["in_proj.weight"] == 4


def test_modules_with_stacks_of_unlike_lengths_are_guessed_to_run_in_turn():
    model = attending(2, "first.layers") | shapes("second.proj.weight")
    with refused("If they run one after another", "only a guess"):
        found_in(model | attending(5, "second.layers"))


def test_a_guess_takes_in_each_of_several_late_listed_inputs():
    inputs = {"prompt.weight": (4, 3), "latent.weight": (4, 3)}
    with refused('before: ["^prompt", "^latent"]'):
        found_in(attending(3) | inputs)


def test_stacks_that_nothing_relates_are_refused_with_both_readings():
    names = [*pairs(3, "frame_blocks"), *pairs(3, "global_blocks")]
    side_by_side, in_turn = offered(names)
    assert exponents(names, **side_by_side)[::2] == [3, 2, 1, 3, 2, 1]
    assert exponents(names, **in_turn)[::2] == [6, 5, 4, 3, 2, 1]


def test_the_keys_that_are_offered_keep_the_users_own():
    names = ["mystery", "riddle", *blocks(2)]
    [keys] = offered(names, before="mystery")
    assert keys == {"layers": "^blocks.{0..1}", "before": "mystery", "after": "^riddle"}
    assert exponents(names, **keys) == [3, 0, 2, 2, 1, 1]


def test_a_model_with_no_stack_is_offered_its_largest_list():
    names = layers("features.0", "features.3", "features.6", "classifier")
    [keys] = offered(names)
    assert exponents(names, **keys) == [3, 2, 1, 0]


def test_numbers_tell_the_order_of_a_sorted_model():
    names = sorted([*layers("net.0.conv", "net.11.proj"), *pairs(11, "net")[2:]])
    found = depth.exponents(Model(tuple(Param(name, (4, 4)) for name in names), ordered=False))
    assert [found[name] for name in layers("net.0.conv", "net.2.fc1", "net.11.proj")] == [11, 9, 0]


def test_a_factor_of_one_names_the_stack_without_decaying_it():
    run = Run({"lr": 1, "layer_decay": {"factor": 1, "layers": "*"}}, shapes("0.w", "2.w"))
    assert set(run.rates().values()) == {1}


def test_a_structure_serves_as_well_after_json():
    block = ("Block", (), ())
    names = ("one", "two", "three")
    structure = (block, ("Net", tuple((name, 0) for name in names), ()))
    params = tuple(Param(f"{name}.{part}.weight", (4, 4)) for name in names for part in "ab")
    for form in (structure, json.loads(json.dumps(structure))):
        assert list(depth.exponents(Model(params, structure=form)).values()) == [3, 3, 2, 2, 1, 1]
    with refused("no stack"):
        depth.exponents(Model(params))


def test_a_run_that_was_saved_under_other_depths_resumes_with_a_warning():
    names = [*layers("stem.0.conv", "stem.1.conv"), *pairs(3, "blocks")]
    plan = {"lr": 1, "layer_decay": 0.5}
    towers = {"factor": 0.5, "layers": "{stem,blocks}.*"}  # as the first release saw this model
    state = saved(Run({**plan, "layer_decay": towers}, shapes(*names)))
    for request in (state["given"], *state["eras"]):
        request["plan"]["layer_decay"] = 0.5
    run = Run(plan, shapes(*names))
    with one_warning("stem"):
        run.load_state_dict(state)
    assert run.lr("stem") == 0.5**4


def test_a_run_that_was_saved_for_a_model_that_is_now_refused_resumes_with_the_keys():
    model = shapes(*pairs(3, "frame_blocks"), *pairs(3, "global_blocks"))
    plan = {"lr": 1, "layer_decay": {"factor": 0.5, "layers": "*_blocks.*"}}
    state = saved(Run(plan, model))
    for request in (state["given"], *state["eras"]):
        request["plan"]["layer_decay"] = 0.5
    run = Run(plan, model)
    with one_warning("layer_decay"):
        run.load_state_dict(state)
    assert run.lr("frame_blocks.0") == 0.125


@given(st.lists(st.lists(st.sampled_from(SEGMENTS), min_size=1, max_size=4), min_size=1), st.data())
def test_any_names_get_depths_or_keys_that_bind(paths, data):
    sizes = st.sampled_from([(), (4,), (4, 4), (8, 4), (8, 3, 3, 3)])
    names = dict.fromkeys(".".join([*path, "weight"]) for path in paths)
    model = Model(tuple(Param(name, data.draw(sizes)) for name in names), data.draw(st.booleans()))
    try:
        found = depth.exponents(model)
    except PlanError as refusal:
        keys = YAML(typ="safe").load(re.search(r"`layer_decay: (.*?)`", str(refusal))[1])
        decay = Plan(lr=1, layer_decay=keys).layer_decay
        found = depth.exponents(model, decay.layers, decay.before, decay.after)
    assert found.keys() == names.keys()
    assert min(found.values()) >= 0
    assert set(roles(model, ["*"]).values()) <= {"input", "hidden", "output"}
