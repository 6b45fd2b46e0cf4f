"""The labels of groups, and the keys that loggers get."""

import pytest
from helpers import blocks, close, saved, shapes

from lrplan import Run
from lrplan._parameters.names import summary
from lrplan._parameters.param import Model, Param
from lrplan._run import controller_of

MODEL = shapes("embed.weight", *blocks(2), "head.weight", "head.bias")
DEEP = [
    f"base_model.model.model.layers.{layer}.{part}.lora_{side}.default.weight"
    for layer in range(2)
    for part in ("self_attn.q_proj", "mlp.up_proj")
    for side in "AB"
]


def swept(lr_mult=10, weight_decay=0.1, layer_decay=0.5, frozen_until=3):
    rules = [
        {"match": "head", "lr_mult": lr_mult},
        {"kind": "bias", "wd_mult": 0},
        {"match": "embed", "frozen_until": frozen_until},
    ]
    plan = {"lr": 1, "weight_decay": weight_decay, "layer_decay": layer_decay, "rules": rules}
    return Run(plan, MODEL)


@pytest.mark.parametrize(
    "values",
    [
        {"weight_decay": 0},
        {"layer_decay": 1},
        {"layer_decay": 1, "lr_mult": 1},
        {"layer_decay": 1, "lr_mult": 1, "weight_decay": 0, "frozen_until": 0},
    ],
)
def test_log_keys_stay_where_a_swept_value_makes_groups_equal(values):
    run = swept(**values)
    assert len(run.rates()) < len(swept().rates())
    logs = controller_of(run).logs()
    assert logs.keys() == controller_of(swept()).logs().keys()
    assert logs["learning_rate/head"] == run.lr("head.weight")
    assert logs["learning_rate/bias/depth_2"] == close(run.lr("blocks.0.fc.bias"))
    (resumed := swept(**values)).load_state_dict(saved(run))
    assert controller_of(resumed).logs() == logs


def test_labels_of_deeply_nested_layers_keep_only_what_tells_them_apart():
    multipliers = {name: 1 + index // 2 for index, name in enumerate(DEEP)}
    model = Model(tuple(Param(name, (2, 2)) for name in DEEP), multipliers=multipliers)
    assert Run({"lr": 1}, model).rates() == {
        "default/layers.0.self_attn": 1,
        "default/layers.0.mlp": 2,
        "default/layers.1.self_attn": 3,
        "default/layers.1.mlp": 4,
    }


def test_several_long_patterns_give_way_to_the_numbers_of_their_rules():
    rules = [
        {"match": "model.layers.1.self_attn", "lr_mult": 2},
        {"match": "self_attn.q_proj.lora_B", "weight_decay": 0.1},
    ]
    assert Run({"lr": 1, "rules": rules}, shapes(*DEEP)).rates()["rules_1_2"] == 2


def test_a_run_that_was_saved_under_other_labels_resumes_without_a_word():
    (run := swept()).advance(4)
    state = saved(run)
    state["eras"][0]["groups"][0]["label"] = "default/base_model.model.model.embed"
    (resumed := swept()).load_state_dict(state)
    assert (resumed.step, [*resumed.rates().values()]) == (4, [*run.rates().values()])


def test_a_summary_of_long_names_keeps_their_ending():
    assert summary(DEEP[1::2]) == "base_model.model.model...lora_B.default.weight"
