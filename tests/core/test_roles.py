import pytest
from helpers import refused

from lrplan import Param
from lrplan._parameters.param import Model
from lrplan._parameters.roles import roles

D = 32


def stack(prefix="blocks"):
    parts = {"norm.weight": (D,), "fc1.weight": (4 * D, D), "fc2.weight": (D, 4 * D)}
    return {f"{prefix}.{i}.{part}": shape for i in range(2) for part, shape in parts.items()}


def ends(shapes, *extra, ordered=True, **keys):
    """The layers that are inputs, and those that are outputs. All other matrices are hidden."""
    names = shapes if ordered else sorted(shapes)
    model = Model((*extra, *(Param(name, shapes[name]) for name in names)), ordered)
    found = roles(model, **keys)
    assert found.keys() == {p.name for p in model.params if p.kind in ("embedding", "matrix")}
    return tuple(
        {name.rpartition(".")[0] or name for name in found if found[name] == role}
        for role in ("input", "output")
    )


@pytest.mark.parametrize("ordered", [True, False])
def test_what_feeds_the_stack_is_input_and_the_last_layer_of_a_head_is_output(ordered):
    shapes = {"cls_token": (1, 1, D), "patch_embed.proj.weight": (D, 3, 4, 4), **stack()}
    shapes |= {"pooler.dense.weight": (D, D), "classifier.weight": (5, D)}
    assert ends(shapes, ordered=ordered) == ({"cls_token", "patch_embed.proj"}, {"classifier"})


@pytest.mark.parametrize("ordered", [True, False])
def test_each_head_has_an_output(ordered):
    shapes = {"embed.weight": (99, D), **stack()}
    for head, size in (("box_head", 4), ("class_head", D)):
        shapes |= {f"{head}.0.weight": (D, D), f"{head}.2.weight": (size, D)}
    assert ends(shapes, ordered=ordered) == ({"embed"}, {"box_head.2", "class_head.2"})


def test_a_table_that_is_tied_to_the_head_is_input():
    table = Param("embed.weight", (99, D), aliases=["head.decoder.weight"])
    assert ends({**stack(), "head.dense.weight": (D, D)}, table) == ({"embed"}, set())


def test_each_tower_has_its_own_ends():
    shapes = {"text.embed.weight": (99, D), **stack("text.h")}
    shapes |= {"vision.conv.weight": (D, 3, 4, 4), **stack("vision.h")}
    shapes |= {"visual_projection.weight": (D, D), "text_projection.weight": (D, D)}
    assert ends(shapes) == ({"text.embed", "vision.conv"}, {"visual_projection", "text_projection"})


def test_a_list_of_single_layers_has_ends_of_its_own():
    shapes = {f"layers.{i}.weight": (D, D) for i in range(4)}
    assert ends(shapes) == ({"layers.0"}, {"layers.3"})


def test_with_no_stack_the_order_tells():
    shapes = {"b.weight": (D, 8), "c.weight": (D, D), "a.weight": (2, D), "a.bias": (2,)}
    assert ends(shapes) == ({"b"}, {"a"})
    assert ends({"probe.weight": (2, D)}) == (set(), {"probe"})


def test_with_no_stack_and_no_order_the_names_tell():
    numbered = {f"Dense_{i}.kernel": (D + i, D + i + 1) for i in range(12)}
    assert ends(numbered, ordered=False) == ({"Dense_0"}, {"Dense_11"})
    named = {f"{name}.kernel": (D, D) for name in ("input", "hidden", "head")}
    assert ends(named, ordered=False) == ({"input"}, {"head"})


def test_where_neither_tells_it_is_refused():
    shapes = {f"{name}.kernel": (D, D) for name in "bca"}
    with refused("layers:", "order"):
        ends(shapes, ordered=False)
    assert ends(shapes, ordered=False, layers=["b", "c", "a"]) == ({"b"}, {"a"})
    assert ends(shapes, ordered=False, before=["b"], after=["a"]) == ({"b"}, {"a"})


def test_only_a_matrix_that_cannot_be_placed_is_refused():
    shapes = {"embed.weight": (99, D), **stack(), "head.weight": (2, D)}
    assert ends({"gain": (D,), **shapes}) == ({"embed"}, {"head"})
    with refused('"mixer"', "before"):
        ends({"mixer": (D, D), **shapes})
