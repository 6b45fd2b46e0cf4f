"""Damaged states and interrupted updates, in the bindings that keep their own moments."""

import copy
import itertools
import json
import random
import signal
import warnings

import numpy as np
import pytest
from bindings import BINDINGS

from lrplan import Plan, PlanChanged, PlanError
from lrplan._updates import rules

PLAN = Plan(lr=0.1, schedule={"linear": 8}, rules=[{"match": "a", "lr_mult": 0.5}])
ONES = {"a.w": np.ones((2, 3), "float32"), "b.w": np.ones(2, "float32")}
GONE = object()
JUNK = [GONE, None, "text", -1, [[1], []], {"x": 1}, np.full((7, 1), -1.0, "float32")]


def trained(binding, updates):
    bound = BINDINGS[binding](PLAN, ONES)
    for grad in range(updates):
        bound.update({name: ones * (grad + 1) for name, ones in ONES.items()})
    return bound


def opened(binding, bound):
    """The state as a tree of plain parts."""
    if binding == "optax":
        return bound.save()._asdict()
    if binding == "keras":
        bound.optimizer.save_own_variables(flat := {})
        return {**flat, "lrplan": json.loads(flat["lrplan"].tobytes())}
    flat = bound.optimizer.state_dict()
    return {k: json.loads(part) if k == "lrplan" else part.numpy() for k, part in flat.items()}


def load(binding, bound, tree):
    if isinstance(tree.get("lrplan"), dict):
        text = json.dumps(tree["lrplan"], default=np.ndarray.tolist)
        tree["lrplan"] = np.frombuffer(text.encode(), np.uint8) if binding == "keras" else text
    if binding == "optax":
        bound.load(tree)
    elif binding == "keras":
        bound.optimizer.load_own_variables(tree)
    else:
        bound.optimizer.set_state_dict(tree)


def places(tree, path=()):
    for key, part in tree.items() if isinstance(tree, dict) else enumerate(tree):
        yield (*path, key)
        if isinstance(part, dict | list):
            yield from places(part, (*path, key))


def damage(tree, path, junk):
    *way, last = path
    for key in way:
        tree = tree[key]
    if junk is GONE:
        del tree[last]
    else:
        tree[last] = junk


@pytest.mark.parametrize("binding", ["optax", "keras", "paddle"])
def test_a_part_that_is_lost_or_garbled_raises_and_changes_nothing(binding):
    sound, bound = opened(binding, trained(binding, 2)), trained(binding, 1)
    before = opened(binding, bound)
    # Within the run much may be empty, so there only a PlanError is asked of what is refused.
    # Optax's factors and peaks are not read: the record has them too.
    paths = [path for path in places(sound) if path[0] not in ("factor", "peak")]
    in_the_run = [path for path in paths if path[:2] == ("lrplan", "run") and path[2:]]
    cases = [(path, junk) for path in paths if path not in in_the_run for junk in JUNK]
    chance = random.Random(0)
    cases += [(path, chance.choice(JUNK)) for path in chance.choices(in_the_run or paths, k=100)]
    for path, junk in cases:
        damage(tree := copy.deepcopy(sound), path, junk)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", PlanChanged)
                load(binding, bound, tree)
        except PlanError:
            np.testing.assert_equal(opened(binding, bound), before)
        else:
            assert path in in_the_run, (path, junk)
            before = opened(binding, bound)
    load(binding, bound, copy.deepcopy(sound))
    assert bound.run.step == 2


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


def no_memory():
    raise MemoryError


@pytest.mark.parametrize("binding", ["keras", "paddle"])
@pytest.mark.parametrize(
    ("mishap", "after", "moved"), [(ctrl_c, 1, 2), (no_memory, 1, 1), (no_memory, 0, 0)]
)
def test_an_update_counts_once_a_weight_has_moved(monkeypatch, binding, mishap, after, moved):
    def update(*arguments):
        if next(calls) == after:
            mishap()
        return stock(*arguments)

    bound, stock, calls = trained(binding, 0), rules.update, itertools.count()
    monkeypatch.setattr(rules, "update", update)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a job may ignore it
    try:
        with pytest.raises((KeyboardInterrupt, MemoryError)):
            bound.update(ONES)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert sum((weight != 1).all() for weight in bound.weights().values()) == moved
    counts = opened(binding, bound)["lrplan"]["counts"]
    assert (bound.run.step, sum(counts.values())) == (min(moved, 1), moved)
