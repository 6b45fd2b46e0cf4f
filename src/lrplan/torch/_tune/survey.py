"""What a few batches tell of a model before any trial: its sizes, its gradients and its head."""

import contextlib
import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from lrplan._errors import PlanError
from lrplan._parameters.roles import roles
from lrplan._plan.plan import Plan
from lrplan._run import Era
from lrplan.torch._ranks import local, mean_over_ranks
from lrplan.torch._tune.strides import fan_in, mean, products, rms, total
from lrplan.torch._tune.trials import Bench
from lrplan.torch._untrained import looks_random

BODY = ("first", "matrices", "zeros")  # among the sorts


class Facts(NamedTuple):
    """Of one tensor."""

    # head, neck (its hidden layers), embeddings, first (matrix), zeros (as LoRA's B), matrices,
    # norms or vectors
    sort: str
    weight: float  # root mean squares
    gradient: float
    pull: float  # the sum of the gradient's magnitudes
    is_untrained: bool
    is_scale_free: bool  # as before a BatchNorm


class Survey(NamedTuple):
    facts: dict[str, Facts]
    start: float  # the loss of the highest batch
    idle: float  # a loss that takes no learning: the mean at the start, or that of a blank head
    held_out: float | None  # at the start
    has_adapters: bool  # new layers that start at no effect, beside frozen ones


def survey(bench: Bench, plan: Plan, count: int) -> Survey:
    """It calls the loss `count` + 1 times."""
    era, tensors = bench.era, bench.tensors
    with bench.bound(plan) as optimizer:
        optimizer.run.advance(_fullest_step(era, tensors))
        batches = list(bench.batches(count))
        outputs = _outputs(era, tensors)
        blank, is_head = _blanked(bench, outputs, batches[0])
        bench.snapshot.rewind()
        for name in outputs if is_head else ():
            if not rms(tensors[name]):  # or the layers before it would show no gradient
                local(tensors[name].detach()).normal_(std=0.5 / math.sqrt(fan_in(era, name)))
        losses, squares, pulls = [], defaultdict[str, float](float), defaultdict[str, float](float)
        for batch in batches:
            losses.append(bench.backward(batch))
            for name, tensor in tensors.items():
                if tensor.grad is not None:
                    squares[name] += rms(tensor.grad) ** 2 / count
                    pulls[name] += total(tensor.grad) / count
        scale_free = {name for name, tensor in tensors.items() if _is_scale_free(tensor)}
    bench.snapshot.rewind()
    _check(losses, sum(pulls.values()), held_out := bench.held_out())
    bench.snapshot.rewind()

    # A head is new if the model does little better with it than without.
    is_new = is_head and losses[0] > blank - 0.1 * abs(blank)
    heads = {name.rpartition(".")[0] or name for name in outputs} if is_new else set()
    facts = {}
    for name, tensor in tensors.items():
        kind, size = era.model.by_name[name].kind, rms(tensor)
        sort = {"embedding": "embeddings", "norm": "norms", "matrix": "matrices"}.get(kind)
        if name in outputs if kind == "matrix" else kind == "bias":
            sort = "head" if (name.rpartition(".")[0] or name) in heads else sort
        sort = "zeros" if sort == "matrices" and not size else sort or "vectors"
        gradient = math.sqrt(squares[name])
        is_random = bool(size) and mean_over_ranks(looks_random(tensor), tensor.device) == 1
        facts[name] = Facts(sort, size, gradient, pulls[name], is_random, name in scale_free)
    matrices = [name for name in facts if facts[name].sort == "matrices"]
    # A new head may have several layers, which have farther to go than the trained ones before.
    neck = list(itertools.takewhile(lambda name: facts[name].is_untrained, reversed(matrices)))
    before = [facts[name].is_untrained for name in matrices if name not in neck]
    if is_new and 2 * sum(before) < len(before):
        facts |= {name: facts[name]._replace(sort="neck") for name in neck}
    # A matrix that takes in the data itself often wants another rate than those after it.
    first = next((param.name for param in era.model.params if param.kind == "matrix"), None)
    has_table = any(param.kind == "embedding" for param in era.model.params)
    if matrices[1:] and matrices[0] == first and not has_table:
        facts[matrices[0]] = facts[matrices[0]]._replace(sort="first")
    idle = statistics.fmean(losses) + (min(blank - losses[0], 0) if is_new else 0)
    has_frozen = any(p.kind == "matrix" and p.name not in tensors for p in era.model.params)
    has_adapters = has_frozen and any(each.sort == "zeros" for each in facts.values())
    return Survey(facts, max(losses), idle, held_out, has_adapters)


def _check(losses: list[float], pull: float, held_out: float | None) -> None:
    fix = "Look for NaN or infinity in the data, and in the model's output."
    for what, value in (("loss", sum(losses)), ("gradient", pull), ("held-out loss", held_out)):
        if not math.isfinite(value or 0):
            raise PlanError(f"the {what} is not finite before any training", fix)
    if not pull:
        fix = "Compute the loss with the model that is passed."
        raise PlanError("the loss gives no gradient to any parameter that trains", fix)


def _fullest_step(era: Era, tensors: Mapping[str, Tensor]) -> int:
    steps = {0, *(turn for group in era.groups for turn in group.turns if turn < (era.total or 0))}
    return min(sorted(steps), key=lambda step: sum(era.group_of(n).frozen(step) for n in tensors))


def _outputs(era: Era, tensors: Mapping[str, Tensor]) -> list[str]:
    """The matrices that may be heads: by their role, or else the last."""
    matrices = [name for name in tensors if era.model.by_name[name].kind == "matrix"]
    with contextlib.suppress(PlanError):
        role_of = roles(era.model)
        return [name for name in matrices if role_of[name] == "output"] or matrices[-1:]
    return matrices[-1:]


def _blanked(bench: Bench, outputs: list[str], batch: Any) -> tuple[float, bool]:
    """The loss with these matrices at zero, and whether all gradients flow through them."""
    for name in outputs:
        local(bench.tensors[name].detach()).zero_()
    try:
        loss = bench.backward(batch)
    except (ValueError, RuntimeError, ArithmeticError, AssertionError):
        return math.nan, False  # a fault that blanking did not cause shows with the next batch
    pulls = {n: rms(t.grad) for n, t in bench.tensors.items() if t.grad is not None and t.dim() > 1}
    own = sum(pulls.pop(name, 0.0) for name in outputs)
    return loss, math.isfinite(loss) and sum(pulls.values()) < 1e-3 * own


def _is_scale_free(tensor: Tensor) -> bool:
    """Whether the loss is blind to the length of each row: the gradient is square to them all."""
    if tensor.dim() < 2 or tensor.grad is None or not tensor.numel():
        return False
    slopes = products(tensor.grad, local(tensor.detach()))
    along = slopes.reshape(-1, tensor.numel() // len(tensor)).sum(1)
    return mean(along.square()) < 1e-3 * mean(slopes.square()) * tensor.numel() / len(tensor)
