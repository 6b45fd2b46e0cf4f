"""The first guess: each tensor's rate in proportion to how far it may have to go."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping
from statistics import geometric_mean
from typing import NamedTuple

import numpy as np

from lrplan._run import Era
from lrplan.torch._tune.patterns import template
from lrplan.torch._tune.strides import fan_in, is_normalised, stride
from lrplan.torch._tune.survey import BODY, Facts, Survey

# These are for a run whose schedule, squared, sums to _LENGTH. Longer runs get less.
_LENGTH = 50
_UNTRAINED, _PRETRAINED = 0.2, 0.11
_SCALE_FREE = 2.2  # such matrices bear this much more, since their growth does no harm
_HEAD = 0.1  # over the fourth root of its number of inputs
_ON_TRAINED = 1 / 3  # the share of that which it needs on features that are good already
# Under a new head, trained layers bear less, and the first least. But their tables bear more.
_UNDER_NEW_HEAD, _ADAPTED = 0.45, {"first": 0.5, "embeddings": 4.0}
_NECK = 4  # how much farther its new weights go than trained ones of their size
_TABLES = 4  # a new table's least size, over the typical matrix's
_RAREST = 6  # beyond this, a table's rarely used rows earn it no more
_MOST_PARTS = 20
_NONZERO = ("first", "matrices")  # the body's sorts whose weights have a size


class Part(NamedTuple):
    """Parameters that get one rate."""

    sort: str
    names: list[str]
    ratio: float  # to the plan's `lr`


def guess(era: Era, survey: Survey, fixed: Collection[str]) -> tuple[float, list[Part]]:
    """The plan's `lr`, and the parts of what no rule gives a rate. The first has the `lr` itself.

    In `era` the plan's `lr` is 1. The rates of the `fixed` do not follow it.
    """
    facts = {n: each for n, each in survey.facts.items() if n not in fixed and era.group_of(n).peak}
    sizes = _sizes(era, facts)
    strides = {n: stride(era, n, each.weight, each.gradient) for n, each in facts.items()}
    free = [name for name in facts if "lr" not in dict(era.resolutions[name].winners)]
    wanted = _wanted(era, facts, sizes, strides)
    parts = _parts({name: wanted[name] for name in free}, facts)
    ratios = {name: part.ratio for part in parts for name in part.names}
    steps = {n: ratios.get(n, 1.0) * era.group_of(n).peak * strides[n] for n in facts}

    # The rate may be high beside the weights, or high beside the loss, but not both.
    body = _those(facts, lambda each: each.sort in BODY and each.weight > 0)
    shortness = _shortness(era, body[0])
    counts = [math.prod(era.model.by_name[name].shape) for name in body]
    untrained = float(np.average([facts[name].is_untrained for name in body], weights=counts))
    boldness = _UNTRAINED**untrained * _PRETRAINED ** (1 - untrained) * shortness
    beside_weights = _typical([steps[name] / sizes[name] for name in body])
    beside_loss = sum(steps[name] * facts[name].pull for name in facts) / (abs(survey.start) or 1)
    lr = boldness / math.sqrt(beside_weights * max(beside_loss, beside_weights / 100) or 1)
    scale_free = statistics.fmean(facts[name].is_scale_free for name in body)
    adapted = (1 - untrained) * ({"head", "matrices"} <= {each.sort for each in facts.values()})
    lr *= _SCALE_FREE**scale_free * _UNDER_NEW_HEAD**adapted

    is_linear = facts[body[0]].sort == "head"
    if _is_plain_sgd(era, body[0]) and is_linear:  # Polyak's step, of its bias too
        lr = 1 / (beside_loss or 1 / lr)
    elif _is_plain_sgd(era, body[0]):
        # As new weights grow, so do their gradients. Before a norm they shrink instead.
        lr *= (2 if _has_norms(era) else 0.25) ** untrained
        lr *= (2**scale_free * 0.2 ** (1 - scale_free)) ** adapted

    heads = {
        name: steps[name]
        for name, each in facts.items()
        if each.sort == "head" and each.pull and era.model.by_name[name].kind == "matrix"
    }
    if heads and (asked := _for_head(era, survey, heads, shortness, adapted)):
        if next(iter(heads)) in ratios and parts[0].sort != "head":
            parts = [
                p._replace(ratio=p.ratio * asked / lr) if p.sort == "head" else p for p in parts
            ]
        else:
            lr = asked if is_linear else math.sqrt(lr * asked)
    return _leaned(lr, parts, facts, adapted)


def _for_head(
    era: Era, survey: Survey, steps: Mapping[str, float], shortness: float, adapted: float
) -> float | None:
    """The `lr` that suits these matrices of a new head, if they want one of their own."""
    # Polyak's step, which would remove the loss if that fell straight.
    polyak = abs(survey.start) / sum(step * survey.facts[n].pull for n, step in steps.items())
    first = next(iter(steps))
    if not is_normalised(era.group_of(first)):  # it suits SGD while the inputs keep their size
        return polyak if _is_plain_sgd(era, first) and adapted > 0.5 else None
    asked = _HEAD * shortness * _ON_TRAINED ** max(adapted, survey.has_adapters)
    asked /= _typical([fan_in(era, name) ** 0.25 * step for name, step in steps.items()])
    # These bounds count where its outputs are far larger or smaller than the targets.
    least = asked ** (1 / 3) * (polyak / 20) ** (2 / 3)
    return float(min(max(asked, least), 2.5 * polyak or asked))


def _leaned(
    lr: float, parts: list[Part], facts: Mapping[str, Facts], adapted: float
) -> tuple[float, list[Part]]:
    """With what some sorts bear beyond their share of the level."""

    def lean(part: Part) -> float:
        free = statistics.fmean(facts[name].is_scale_free for name in part.names)
        inner = _SCALE_FREE**free if part.sort == "matrices" else 1
        return float(inner * _ADAPTED.get(part.sort, 1) ** adapted)

    # If the user's rules hold the matrices, they follow the `lr`, which no other sort may move.
    base = lean(parts[0]) if parts and parts[0].sort == "matrices" else 1
    rest = [part._replace(ratio=part.ratio * lean(part) / base) for part in parts[1:]]
    return lr * base, [*parts[:1], *rest]


def _is_plain_sgd(era: Era, name: str) -> bool:
    return era.group_of(name).optimizer.name == "sgd" and not era.group_of(name).trust


def _those(facts: Mapping[str, Facts], holds: Callable[[Facts], bool]) -> list[str]:
    return [name for name in facts if holds(facts[name])] or list(facts)


def _has_norms(era: Era) -> bool:
    return any(param.kind == "norm" for param in era.model.params)


def _typical(values: list[float]) -> float:
    return geometric_mean([value for value in values if value > 0] or [1.0])


def _shortness(era: Era, name: str) -> float:
    """The best rate falls with about the cube root of a run's length."""
    total, index = era.total or 0, era.index_of[name]
    steps = range(0, total, max(total // 200, 1))
    curve = statistics.fmean((era.rate(index, s) / era.groups[index].peak) ** 2 for s in steps)
    return float((_LENGTH / (total * curve or _LENGTH)) ** (1 / 3))


def _sizes(era: Era, facts: Mapping[str, Facts]) -> dict[str, float]:
    """A matrix's size is its weights'. That of the rest says less of how far they go."""
    body = _those(facts, lambda each: each.sort in _NONZERO)
    typical = _typical([facts[name].weight for name in body])
    gains = _typical([each.weight for each in facts.values() if each.sort == "norms"])
    tables = [name for name in facts if facts[name].sort == "embeddings"] or body
    counts = {name: math.prod(era.model.by_name[name].shape) for name in tables}
    table = facts[max(tables, key=counts.__getitem__)]
    table_size = max(table.weight, typical * (_TABLES if table.is_untrained else 1))
    if table.is_untrained and not _has_norms(era):  # nothing then undoes its growth
        table_size = math.sqrt(table_size * typical)
    # A batch moves only the rows that it uses, so the fewer those are, the farther they may go.
    rarity = table.gradient * max(counts.values()) / (2 * table.pull or math.inf)
    # Norms let the matrices before them bear a higher `lr`, but bear no more themselves.
    relief = _SCALE_FREE ** statistics.fmean(facts[name].is_scale_free for name in body)
    by_sort = {
        "norms": math.sqrt(typical * max(gains, typical)) / relief,
        "embeddings": table_size * math.sqrt(min(max(rarity, 1), _RAREST)),
    }
    sizes, alike = {}, defaultdict(list)
    for name, each in facts.items():
        if each.sort in (*BODY, "neck"):
            sizes[name] = (each.weight or typical) * (_NECK if each.sort == "neck" else 1)
            alike[template(name), era.model.by_name[name].shape, each.sort].append(name)
        else:
            sizes[name] = by_sort.get(each.sort, typical)
    for names in alike.values():  # one rate for the same layer of every block
        sizes |= dict.fromkeys(names, _typical([sizes[name] for name in names]))
    return sizes


def _wanted(
    era: Era, facts: Mapping[str, Facts], sizes: Mapping[str, float], strides: Mapping[str, float]
) -> dict[str, float]:
    """Each tensor's `lr_mult`, but for a common factor."""
    wanted, pools = {}, defaultdict(list)
    for name in facts:
        group, factors = era.group_of(name), dict(era.resolutions[name].factors)
        if is_normalised(group):
            wanted[name] = sizes[name] / strides[name] * factors.get("layer decay", 1) / group.peak
        else:
            pools[group.optimizer.name].append(name)
    # The first gradients say too little of later ones to set SGD's layers apart by.
    for names in pools.values():
        matrices = _those({n: facts[n] for n in names}, lambda f: f.sort in _NONZERO)
        wanted |= dict.fromkeys(names, 1 / _typical([strides[n] / sizes[n] for n in matrices]))
    return wanted


def _parts(wanted: Mapping[str, float], facts: Mapping[str, Facts]) -> list[Part]:
    """Those of a sort that want about the same share a part."""
    if not wanted:
        return []
    body = _those({name: facts[name] for name in wanted}, lambda each: each.sort == "matrices")
    middle = sorted(body, key=wanted.__getitem__)[(len(body) - 1) // 2]
    width = math.log(2)
    while True:
        alike: dict[tuple[str, Hashable], list[str]] = {(facts[middle].sort, 0): []}
        for name, ratio in wanted.items():
            place = round(math.log(ratio / wanted[middle]) / width)
            alike.setdefault((facts[name].sort, place), []).append(name)
        if len(alike) <= _MOST_PARTS:
            break
        width *= 1.5
    base = _typical([wanted[name] for name in next(iter(alike.values()))])
    return [
        Part(sort, names, _typical([wanted[name] for name in names]) / base)
        for (sort, _), names in alike.items()
    ]
