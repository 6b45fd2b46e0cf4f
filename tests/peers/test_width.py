"""The width that `tuned_at` finds, against the one that each model was configured with."""

import pytest
from peers import zoo
from peers.test_depth_transformers import KINDS

import lrplan.tools
from lrplan._run import controller_of

LANGUAGE = " ".join(
    KINDS[k] for k in ("encoders", "decoders", "experts", "encoder-decoders")
).split()
OTHERS = " ".join(KINDS[kind] for kind in ("multimodal", "speech", "vision")).split()
TIMM = """vit_tiny_patch16_224 deit3_small_patch16_224 beit_base_patch16_224 cait_xxs24_224
    eva02_tiny_patch14_224 mixer_s16_224 resmlp_12_224 gmlp_ti16_224 xcit_nano_12_p16_224
    convmixer_768_32 convit_tiny"""
STAGED = "resnet18 resnet50 convnext_atto swin_tiny_patch4_window7_224 efficientnet_b0"
REFUSED = {"MobileBertModel"}  # 512 between its blocks, and 128 within them


def found(model):
    try:
        run = lrplan.tools.show({"lr": 1, "tuned_at": {"width": 1}}, model)
    except lrplan.PlanError:
        return None
    return round(1 / min(group.peak for group in controller_of(run).era.groups if group.peak))


@pytest.mark.parametrize("name", LANGUAGE + OTHERS)
def test_transformers(name):
    model = zoo.transformers_model(name)[0]
    parts = [model.config, *(getattr(model.config, key) for key in model.config.sub_configs)]
    configured = {getattr(part, "hidden_size", None) for part in parts}
    width = found(model)
    if name in LANGUAGE:
        assert (width is None) == (name in REFUSED)
    assert width is None or width in configured


@pytest.mark.parametrize("name", TIMM.split())
def test_timm(name):
    model = zoo.timm_model(name)[0]
    assert found(model) == model.num_features


@pytest.mark.parametrize("name", STAGED.split())
def test_a_model_in_stages_has_no_one_width(name):
    assert found(zoo.timm_model(name)[0]) is None
