import fnmatch

import pytest
from helpers import blocks, close, one_warning, refused, shapes
from hypothesis import given
from hypothesis import strategies as st

from lrplan import Param, Run

NAMES = [
    "embed.weight",
    *(
        f"text.layers.{i}.{part}.weight"
        for i in (0, 1, 10, 11)
        for part in ("q_proj", "k_proj", "mlp")
    ),
    "head.weight",
]


def selected(names=NAMES, **selectors):
    run = Run({"lr": 1, "rules": [{**selectors, "lr": 2}]}, shapes(*names))
    return [name for name in names if run.lr(name) == 2]


@pytest.mark.parametrize(
    ("selectors", "count"),
    [
        ({"match": "text.layers.1"}, 3),
        ({"match": "layers.1*"}, 9),
        ({"match": "^head"}, 1),
        ({"match": "{q, k}_proj"}, 8),
        ({"match": "layers.{1..10}"}, 6),
        ({"match": "layers.{0..999999999}"}, 12),
        ({"match": "text.**.mlp"}, 4),
        ({"match": "text.**.layers"}, 12),
        ({"match": "*.weight"}, 14),
        ({"match": "^*.weight"}, 2),
        ({"match": "{0.mlp,1.*_proj}"}, 3),
        ({"match": ["head", "embed"]}, 2),
        ({"match": 10}, 3),
        ({"regex": r"\.1\d\."}, 6),
        ({"match": "text", "exclude": ["mlp", "layers.0"], "regex": "q_"}, 3),
        ({"kind": "embedding"}, 1),
        ({}, 14),
    ],
)
def test_selectors(selectors, count):
    assert len(selected(**selectors)) == count


@given(
    st.lists(st.sampled_from(["a", "b", "*", "a*", "*b*", "**"]), min_size=1, max_size=4),
    st.lists(st.sampled_from(["a", "b", "ab", "ba"]), min_size=1, max_size=5),
)
def test_matching_agrees_with_a_plain_search(pattern, name):
    def begins(pattern, name):
        if not pattern:
            return True
        if pattern[0] == "**":
            return any(begins(pattern[1:], name[skip:]) for skip in range(len(name) + 1))
        return (
            bool(name)
            and fnmatch.fnmatchcase(name[0], pattern[0])
            and begins(pattern[1:], name[1:])
        )

    expected = any(begins(pattern, name[skip:]) for skip in range(len(name)))
    assert bool(selected([".".join(name)], match=".".join(pattern), optional=True)) == expected


@pytest.mark.parametrize("pattern", ["*a" * 200 + "b", "**.a." * 100 + "b", "{a,aa}" * 100 + "b"])
def test_patterns_that_would_backtrack_for_ever_finish(pattern):
    assert selected(["a" * 300, ".".join("a" * 300)], match=pattern, optional=True) == []


@pytest.mark.parametrize(
    ("rules", "parts"),
    [
        ([{"match": "text.model.layers.1", "frozen": True}], ["rule 1", '"text.layers.1"']),
        ([{"match": ["head", "haed"], "lr": 2}], ["item 2", '"haed"']),
        ([{"match": "proj", "lr": 2}], ["*proj*"]),
        ([{"match": "head.*$", "lr": 2}], ["regex"]),
        ([{"exclude": "pooler", "lr": 2}], ["exclude", "pooler"]),
        ([{"regex": "^x", "lr": 2}], ["regex", "matches no parameter"]),
        ([{"match": "head", "kind": "bias", "lr": 2}], ["matches no parameter"]),
        (
            [{"match": "text", "lr": 2}, {"match": "mlp", "lr_mult": 3}],
            ["rule 2: never wins", "rule 1"],
        ),
        ([{"frozen": True}], ["never trains"]),
        ([{"lr_mult": 0}], ["never trains"]),
        ([{"schedule": {"linear": {"start": 0}}}], ["never trains"]),
        ([{"frozen_until": "100%"}], ["never trains"]),
        ([{"match": "a..b", "lr": 2}], ["empty segment"]),
        ([{"match": "{a", "lr": 2}], ["braces"]),
        ([{"match": "{5..1}", "lr": 2}], ["{1..5}"]),
        ([{"match": "a**", "lr": 2}], ["inside a segment"]),
    ],
)
def test_mistakes(rules, parts):
    with refused(*parts):
        Run({"lr": 1, "rules": rules}, shapes(*NAMES), total=10)


def test_a_pattern_that_begins_some_names_and_lies_inside_others_is_ambiguous():
    names = ["conv1.weight", "layer1.0.conv1.weight"]
    with refused('"^conv1"', '"**.conv1"'):
        selected(names, match="conv1")
    assert selected(names, match="^conv1") == names[:1]
    assert selected(names, match="**.conv1") == names


def test_each_row_is_settled_by_its_own_first_rule():
    rules = [{"match": "backbone", "lr_mult": 0.1}, {"kind": "norm", "wd_mult": 0}, {"lr_mult": 2}]
    run = Run(
        {"lr": 1e-3, "weight_decay": 0.05, "rules": rules},
        shapes("backbone.norm.weight", "backbone.fc.weight", "head.w"),
    )
    got = [(run.lr(name), run.weight_decay(name)) for name in ("norm.weight", "fc.weight", "head")]
    assert got == [(1e-4, 0), (1e-4, 0.05), (2e-3, 0.05)]


def test_lora_plus():
    rules = [{"match": "lora_embedding_*", "lr": 1e-6}, {"match": "lora_B", "lr_mult": 1.2}]
    names = ["q.lora_A.weight", "q.lora_B.weight", "e.lora_embedding_A", "e.lora_embedding_B"]
    run = Run({"lr": 5e-5, "rules": rules}, shapes(*names))
    assert [run.lr(name) for name in names] == close([5e-5, 6e-5, 1e-6, 1e-6])


TIED = [Param("embed.weight", (9, 4), aliases=["lm_head.weight"]), Param("fc.weight", (4, 4))]


@pytest.mark.parametrize("match", ["embed", "lm_head", ["embed", "lm_head"]])
def test_a_tied_parameter_answers_to_all_its_names(match):
    run = Run({"lr": 1, "rules": [{"match": match, "lr_mult": 0.1}]}, TIED)
    assert run.lr("embed.weight") == run.lr("lm_head.weight") == 0.1


def test_a_tied_parameter_cannot_get_two_values():
    rules = [{"match": "embed", "lr_mult": 0.1}, {"match": "lm_head", "lr_mult": 2}]
    with refused("embed.weight", "lm_head.weight"):
        Run({"lr": 1, "rules": rules}, TIED)


def test_warmup_keeps_the_ratio_between_peaks():
    run = Run(
        {"lr": 2e-2, "schedule": {"warmup": 4}, "rules": [{"match": "b", "lr": 1e-5}]},
        shapes("a", "b"),
    )
    assert [run.lr(name, step) for step in (1, 3) for name in "ab"] == close(
        [1e-2, 5e-6, 2e-2, 1e-5]
    )


def test_one_part_has_its_own_schedule():
    run = Run(
        {"lr": 0.01, "rules": [{"match": "head", "lr": 0.1, "schedule": "cosine"}]},
        shapes("body", "head"),
        100,
    )
    assert (run.lr("head", 50), run.lr("body", 50)) == close((0.05, 0.01))


def test_a_rules_schedule_begins_at_the_thaw_and_has_the_rest_of_the_run():
    rule = {
        "match": "body",
        "lr": 1e-4,
        "frozen_until": 100,
        "schedule": [{"warmup": "10%"}, "linear"],
    }
    run = Run({"lr": 1e-3, "weight_decay": 0.1, "rules": [rule]}, shapes("body", "head"), 200)
    assert [run.lr("body", step) for step in (99, 100, 109, 155)] == close([0, 1e-5, 1e-4, 5e-5])
    assert (run.lr("head", 100), run.weight_decay("body", 99)) == (1e-3, 0)


def test_equal_settings_share_a_group_unless_their_rules_are_named_differently():
    def labels(first, second):
        rules = [
            {"match": "a", "lr": 2, "name": first},
            {"match": "b", "lr_mult": 2, "name": second},
        ]
        return Run({"lr": 1, "rules": rules}, shapes("a", "b", "c")).rates()

    assert labels(None, None) == {"a": 2, "default": 1}
    assert labels("x", "y") == {"x": 2, "y": 2, "default": 1}
    assert labels("default", "default") == {"default": 2, "default/c": 1}


def test_labels_are_unique_under_layer_decay():
    plan = {
        "lr": 1,
        "layer_decay": 0.5,
        "weight_decay": 1,
        "rules": [{"kind": "bias", "wd_mult": 0}, {"name": "all", "lr": 1}],
    }
    assert list(Run(plan, shapes(*blocks(2))).rates()) == [
        "all/depth_2",
        "all/bias/depth_2",
        "all/depth_1",
        "all/bias/depth_1",
    ]


def test_what_the_user_froze_stays_frozen_and_a_vain_thaw_is_reported():
    params = [Param("a", (1,), frozen=True), Param("b", (1,))]
    with one_warning("thaw nothing", category=UserWarning):
        run = Run({"lr": 1, "rules": [{"match": "a", "frozen_until": 2}]}, params)
    assert (run.lr("a", 5), run.rates()) == (0, {"default": 1})


@pytest.mark.parametrize(
    ("name", "shape", "kind"),
    [
        ("h.0.ln_1.bias", (4,), "norm"),
        ("LayerNorm_0.scale", (4,), "norm"),
        ("norms.2.weight", (4,), "norm"),
        ("bn1.weight", (4,), "norm"),
        ("fc.bias", (4,), "bias"),
        ("attn.in_proj_bias", (4,), "bias"),
        ("word_embeddings.weight", (9, 4), "embedding"),
        ("reg_token", (1, 4, 4), "embedding"),
        ("pos_embed", (1, 9, 4), "embedding"),
        ("patch_embed.proj.weight", (4, 3, 2, 2), "matrix"),
        ("embed_out.weight", (9, 4), "matrix"),
        ("normal_head.weight", (4, 4), "matrix"),
        ("layer_scale.gamma", (4,), "vector"),
    ],
)
def test_kinds_from_name_and_shape(name, shape, kind):
    assert Param(name, shape).kind == kind


@pytest.mark.parametrize(
    "params", [[(4, 4)], ["a"], {}, {"a": 4}, [Param("a", ()), Param("a", ())], None]
)
def test_parameters_need_names_and_shapes(params):
    with refused():
        Run({"lr": 1}, params)


@pytest.mark.parametrize("leaf", ["lora_a", "lora_b", "lora_kernel_b"])
def test_the_second_matrix_of_lora_is_no_bias(leaf):
    assert Param(f"dense.{leaf}", (2, 8)).kind == "matrix"
