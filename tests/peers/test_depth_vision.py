"""Depths and roles in torchvision's models and diffusers' U-Nets, against their forward passes."""

import pytest
from peers import zoo
from peers.depths import check_model, check_names_alone, check_roles, check_starter, depths_of
from peers.forward_order import first_uses

TORCHVISION = """fasterrcnn_resnet50_fpn fasterrcnn_resnet50_fpn_v2 maskrcnn_resnet50_fpn
    fasterrcnn_mobilenet_v3_large_fpn keypointrcnn_resnet50_fpn retinanet_resnet50_fpn
    fcos_resnet50_fpn ssd300_vgg16 ssdlite320_mobilenet_v3_large deeplabv3_resnet50 fcn_resnet50
    lraspp_mobilenet_v3_large alexnet convnext_tiny densenet121 efficientnet_b0 googlenet
    inception_v3 maxvit_t mnasnet1_0 mobilenet_v2 mobilenet_v3_small resnet50 shufflenet_v2_x1_0
    squeezenet1_1 swin_t vit_b_16"""
DIFFUSERS = """UNet2DModel UNet2DModel:deep UNet2DConditionModel UNet2DConditionModel:xl
    UNet3DConditionModel AutoencoderKL"""
MODELS = dict.fromkeys(TORCHVISION.split(), zoo.torchvision_model)
MODELS |= dict.fromkeys(DIFFUSERS.split(), zoo.diffusers_model)
REFUSED = {"alexnet", "ssd300_vgg16", "AutoencoderKL"}


def test_at_most_one_in_seven_is_refused():
    assert set(MODELS) > REFUSED
    assert 7 * len(REFUSED) <= len(MODELS)


@pytest.mark.parametrize("name", MODELS)
def test_model(name):
    model, inputs, call = MODELS[name](name)
    uses = first_uses(model, inputs, call)
    layer_decay = check_model(model, uses, name in REFUSED, released=name)
    check_names_alone(model, uses)
    check_roles(model, uses, layer_decay)
    check_starter(model)


def test_a_detectors_backbone_has_the_depths_that_it_has_alone():
    detector = depths_of(zoo.torchvision_model("retinanet_resnet50_fpn")[0])
    alone = depths_of(zoo.torchvision_model("resnet50")[0])
    assert detector == {
        name: alone.get(name.removeprefix("backbone.body."), 0) for name in detector
    }


def test_every_block_of_a_unet_is_a_level_of_one_tower():
    depths = depths_of(zoo.diffusers_model("UNet2DModel")[0])
    assert (depths["conv_in.weight"], depths["conv_out.weight"]) == (4 * 2 + 1 + 4 * 3 + 1, 0)
    assert set(depths.values()) == set(range(23))
