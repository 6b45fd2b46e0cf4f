"""Depths and roles in one model of every timm family, against its forward pass."""

import pytest
import timm
from peers import zoo
from peers.depths import check_model, check_names_alone, check_roles, check_starter
from peers.forward_order import first_uses

import lrplan.tools

FAMILIES = [family for family in timm.list_modules() if timm.list_models(module=family)]
REFUSED = {"efficientvim", "vgg"}


def test_at_most_one_in_seven_is_refused():
    assert set(FAMILIES) > REFUSED
    assert 7 * len(REFUSED) <= len(FAMILIES)


@pytest.mark.parametrize("family", FAMILIES)
def test_family(family):
    name = zoo.smallest(timm.list_models(module=family))
    model, inputs, call = zoo.timm_model(name)
    uses = first_uses(model, inputs, call)
    layer_decay = check_model(model, uses, family in REFUSED, released=f"timm/{name}")
    check_names_alone(model, uses)
    check_roles(model, uses, layer_decay)
    check_starter(model)


def test_a_hub_name_gives_the_model_as_timm_builds_it():
    model = zoo.timm_model("resnet18")[0]
    assert lrplan.tools.init("timm/resnet18.a1_in1k") == lrplan.tools.init(model)


def test_a_config_that_timm_saved_gives_the_model_as_timm_builds_it(tmp_path):
    model = timm.create_model("test_resnet", num_classes=7)
    timm.models.save_for_hf(model, tmp_path, safe_serialization=True)
    (tmp_path / "model.safetensors").unlink()
    assert lrplan.tools.init(tmp_path) == lrplan.tools.init(model)
