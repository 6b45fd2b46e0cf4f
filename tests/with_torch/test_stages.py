"""Stages of a pipeline in one process. `tests/ranks` runs them on two."""

import copy

import pytest
import torch
from helpers import close, one_warning, refused
from pipelines import PLANS, Tower, bind_all
from torch import nn
from torch_helpers import on_disk

import lrplan.torch
from lrplan import Plan

DECAYED = Plan(lr=1, optimizer="sgd", layer_decay=0.5)
SPLITS = {"two": [[0, 1], [2, 3]], "three": [[0], [1, 2], [3]], "v": [[0, 3], [1, 2]]}


def train(parts, optimizers, steps):
    """Gradients depend only on names, so a stage gets those of the whole."""
    for step in steps:
        for part, optimizer in zip(parts, optimizers, strict=True):
            for name, weight in part.named_parameters():
                generator = torch.Generator().manual_seed(step + sum(name.encode()))
                grad = torch.randn(weight.shape, generator=generator)
                weight.grad = grad if weight.requires_grad else None
            optimizer.step()


def weights(parts):
    return {name: value for part in parts for name, value in part.state_dict().items()}


def assert_same(stages, model):
    torch.testing.assert_close(weights(stages), weights([model]), rtol=0, atol=0)


def shapes():
    return {name: tuple(weight.shape) for name, weight in Tower().named_parameters()}


@pytest.mark.parametrize("whole", [lambda: Tower().to("meta"), shapes], ids=["meta", "shapes"])
@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("plan", PLANS)
def test_the_stages_train_as_the_whole_does(plan, split, whole):
    stages = [Tower(blocks) for blocks in SPLITS[split]]
    model, optimizers = Tower(), bind_all(stages, PLANS[plan], whole())
    [alone] = bind_all([model], PLANS[plan])
    for first in (0, 3):
        train([model, *stages], [alone, *optimizers], range(first, first + 3))
        for optimizer in (alone, *optimizers):
            optimizer.run.scale(0.5, "blocks.3.fc")
            optimizer.run.set_lr(0.001)
    assert_same(stages, model)
    assert all(optimizer.run.logs() == alone.run.logs() for optimizer in optimizers)


def adamw(part):
    return torch.optim.AdamW(part.parameters(), 0.01, weight_decay=0.3)


def two_groups(part):
    sides = ([w for w in part.parameters() if w.ndim == ndim] for ndim in (1, 2))
    return torch.optim.NAdam([{"params": some, "lr": 0.01 * some[0].ndim} for some in sides])


def two_optimizers(part):
    vectors, matrices = ([w for w in part.parameters() if w.ndim == ndim] for ndim in (1, 2))
    return [torch.optim.RMSprop(vectors, 0.01), torch.optim.AdamW(matrices, 0.02)]


@pytest.mark.parametrize("build", [adamw, two_groups, two_optimizers])
def test_so_do_attached_optimizers_at_their_own_rates(build):
    plan = {"layer_decay": 0.5, "rules": [{"match": "head", "lr_mult": 3}]}
    parts = [Tower(), Tower([0, 1]), Tower([2, 3])]
    wholes = [None, shapes(), Tower().to("meta")]
    optimizers = [
        lrplan.torch.attach(build(part), part, plan, whole=whole)
        for part, whole in zip(parts, wholes, strict=True)
    ]
    train(parts, optimizers, range(3))
    assert_same(parts[1:], parts[0])


@pytest.mark.parametrize("plan", PLANS)
def test_a_stage_resumes_from_its_own_state_from_the_wholes_or_as_a_copy(plan):
    model, stages = Tower(), [Tower([0]), Tower([1, 2]), Tower([3])]
    optimizers = [*bind_all([model], PLANS[plan]), *bind_all(stages, PLANS[plan], shapes())]
    train([model, *stages], optimizers, range(3))
    stages[2], optimizers[3] = copy.deepcopy((stages[2], optimizers[3]))
    saved = [on_disk(optimizers[at].state_dict()) for at in (1, 0)]
    optimizers[1:3] = bind_all(stages[:2], PLANS[plan], shapes())
    for optimizer, state in zip(optimizers[1:3], saved, strict=True):
        optimizer.load_state_dict(state)
    train([model, *stages], optimizers, range(3, 6))
    assert_same(stages, model)


def test_it_resumes_under_another_plan_but_not_from_another_stage():
    stages, plan = [Tower([0, 1]), Tower([2, 3])], DECAYED.replace(optimizer="adamw")
    train(stages, optimizers := bind_all(stages, plan, shapes()), range(2))
    saved = [optimizer.state_dict() for optimizer in optimizers]
    [resumed] = bind_all(stages[:1], plan.replace(layer_decay=0.1), shapes())
    with refused("embed.weight", "did not arrive"):
        resumed.load_state_dict(saved[1])
    with one_warning("layer_decay"):
        resumed.load_state_dict(saved[0])
    assert resumed.param_groups[0]["lr"] == close(0.1**5)


def test_one_optimizer_serves_the_stages_of_a_rank():
    chunks = [Tower([0]), Tower([2])]
    pairs = [pair for chunk in chunks for pair in chunk.named_parameters()]
    optimizer = lrplan.torch.optimizer(pairs, DECAYED, whole=Tower().to("meta"))
    assert [group["lr"] for group in optimizer.param_groups] == [0.5**5, 0.5**4, 0.5**2]


def test_a_head_that_is_tied_to_another_stages_table_gets_its_rate():
    whole = Tower().to("meta")
    whole.head.weight = whole.embed.weight
    plan = DECAYED.replace(rules=[{"role": "input", "lr_mult": 8}])
    last = lrplan.torch.optimizer(stage := Tower([2, 3]), plan, whole=whole)
    [group] = [g for g in last.param_groups if any(w is stage.head.weight for w in g["params"])]
    assert group["lr"] == lrplan.torch.optimizer(whole, plan).run.lr("embed.weight") == 8 * 0.5**5
    with refused("embed.weight", "head.weight", "Tie them"):
        lrplan.torch.optimizer(Tower([0, 3]), plan, whole=whole)


def test_a_rule_that_matches_nothing_in_the_whole_is_still_a_mistake():
    with refused('"haed"', '"head"'):
        bind_all([Tower([0, 1])], {"lr": 1, "rules": [{"match": "haed", "lr": 2}]}, shapes())


def test_a_stage_that_does_not_fit_the_whole_is_refused():
    renumbered = Tower([2, 3])
    renumbered.blocks = nn.ModuleList(renumbered.blocks.values())
    for stage, whole, parts in [
        (renumbered, shapes(), ["last stage", "blocks.0.", "ModuleDict"]),
        (Tower([0]), {f"model.{n}": s for n, s in shapes().items()}, ['"model.embed.weight"']),
        (Tower([0]), shapes() | {"embed.weight": (9, 9)}, ["(9, 9) in `whole`"]),
        (Tower([0]), list(Tower().parameters()), ["`whole`"]),
        (Tower([0]), {"embed.weight": "big"}, ["`whole`"]),
        (Tower([0]).requires_grad_(False), shapes(), ["frozen: true"]),
    ]:
        with refused(*parts):
            lrplan.torch.optimizer(stage, DECAYED, whole=whole)


@pytest.mark.parametrize(
    "keys",
    [
        {"layer_decay": 0.5},
        {"thaw": {"every": 2}},
        {"rules": [{"role": "output", "lr": 2}]},
        {"rules": [{"depth": 1, "lr": 2}]},
    ],
    ids=str,
)
def test_a_later_stage_without_the_whole_is_refused_if_the_plan_needs_that(keys):
    plan = {"lr": 1, **keys}
    for stage in (Tower([2, 3]), dict(Tower([2, 3], count=6).named_parameters())):
        with refused('"blocks.2"', "whole="):
            lrplan.torch.optimizer(stage, plan)
    optimizer = lrplan.torch.optimizer(stage := Tower([2, 3]), {"lr": 1})
    with refused("whole="):
        optimizer.run.change(plan)
    lrplan.torch.optimizer(stage, plan, whole=stage)


def test_whole_models_that_count_from_elsewhere_are_not_taken_for_stages():
    layers = [nn.Flatten(), nn.Dropout(), *(nn.Linear(2, 2) for _ in range(3))]
    from_one = nn.ModuleDict({str(at): nn.Linear(2, 2) for at in (1, 2, 3)})
    for blocks in (nn.Sequential(*layers), from_one):
        optimizer = lrplan.torch.optimizer(nn.ModuleDict({"blocks": blocks}), DECAYED)
        assert list(optimizer.run.rates().values()) == [0.125, 0.25, 0.5]


def test_a_range_of_blocks_that_the_model_ends_within_is_refused():
    def plan(layers):
        return DECAYED.replace(layer_decay={"factor": 0.5, "layers": layers})

    with refused("counts to 3", '"blocks.1"', "whole="):
        lrplan.torch.optimizer(Tower([0, 1]), plan("blocks.{0..3}"))
    [first] = bind_all([Tower([0, 1])], plan("blocks.{0..3}"), shapes())
    assert first.run.lr("blocks.0") == 0.5**4
    for layers in ([nn.Linear(2, 2), nn.Linear(2, 2), nn.ReLU()], [nn.Linear(2, 2), nn.ReLU()]):
        model = nn.ModuleDict({"features": nn.Sequential(*layers)})
        pattern = f"features.{{0..{len(layers) - 1}}}"
        assert lrplan.torch.optimizer(model, plan(pattern)).run.lr("features.0") < 1
