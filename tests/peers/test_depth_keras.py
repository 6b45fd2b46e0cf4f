"""Depths in `keras.applications`, against the order in which a traced pass reads the weights."""

from typing import NamedTuple

import pytest
from peers.depths import check_model, depths_of
from peers.keras_order import application, first_reads

from lrplan.keras._names import describe

# With the number of levels, where the network's paper counts its blocks.
APPLICATIONS = {
    "ConvNeXtTiny": 18,
    "DenseNet121": 58,
    "EfficientNetB0": 16,
    "EfficientNetV2B0": 21,
    "InceptionResNetV2": 43,
    "InceptionV3": 11,
    "MobileNet": 13,
    "MobileNetV2": 16,  # and the first, which has no number
    "MobileNetV3Small": 10,  # likewise
    "NASNetMobile": None,
    "ResNet50": 16,
    "ResNet50V2": 16,
    "VGG16": 5,
    "Xception": 14,
}


class Use(NamedTuple):
    time: int
    tower: str = "image"


@pytest.mark.parametrize("name", APPLICATIONS)
def test_application(name):
    model = application(name)
    reads = first_reads(model)
    uses = {key: Use(reads[id(variable)]) for key, variable in describe(model, {})[1].items()}
    check_model(model, uses, is_refused=False)
    if APPLICATIONS[name]:
        assert (
            len(set(depths_of(model).values()) - {0, APPLICATIONS[name] + 1}) == APPLICATIONS[name]
        )
