"""Random schedules and plans."""

from hypothesis import strategies as st

lengths = st.one_of(st.integers(0, 30), st.sampled_from(["3%", "2.5 %", "1 epoch", "160 samples"]))
levels = st.floats(0, 2).map(lambda level: round(level, 3))
powers = st.sampled_from([0.5, 1, 2.5])
UNITS = {"total": 2000, "updates_per_epoch": 7, "samples_per_update": 16}


def phase(name, optional=None, **required):
    arguments = st.fixed_dictionaries({"length": lengths, **required}, optional=optional or {})
    return arguments.map(lambda given: {name: given})


periods = st.one_of(st.integers(1, 40), st.sampled_from(["1%", "1 epoch", "48 samples"]))
ends = {"start": levels, "to": levels, "stair": periods, "over": periods}
stairs = {"every": st.integers(1, 9), "staircase": st.booleans()}
formulas = st.one_of(
    phase("warmup", {"to": levels, "stair": periods, "shape": st.sampled_from(["linear", "log"])}),
    phase("linear", ends),
    phase("cosine", ends),
    phase("polynomial", {**ends, "power": powers}),
    phase("cooldown", {**ends, "power": powers}),
    phase(
        "arc",
        {**ends, "begin": st.just(0.25), "end": st.sampled_from([0, 0.8])},
        shape=st.sampled_from(["cosine", "polynomial", "exponential", "tanh"]),
    ),
    phase("hold", {"start": levels}),
    phase("exponential", stairs, factor=st.sampled_from([0, 0.5, 0.99, 1.01])),
    phase("inverse_time", {**stairs, "power": powers}, factor=levels),
    phase("rsqrt", timescale=st.integers(1, 50)),
    phase(
        "piecewise", boundaries=st.just([5, "1%"]), values=st.lists(levels, min_size=3, max_size=3)
    ),
)
simple = st.lists(formulas, min_size=1, max_size=3)
cycles = simple.map(lambda phases: [{"linear": 2}, *phases])
repeats = phase(
    "repeat",
    {"times": st.integers(1, 3), "stretch": st.sampled_from([0.5, 1, 2]), "shrink": levels},
    phases=cycles,
)
combined = st.sampled_from(["product", "plus", "maximum", "minimum"]).flatmap(
    lambda name: phase(name, length=st.just(200), of=st.lists(simple, min_size=1, max_size=2))
)
schedules = st.lists(st.one_of(formulas, repeats, combined), min_size=1, max_size=3)

patterns = st.sampled_from(
    ["*.bias", "{q,k}_proj", "1.10", "^head", "no", "a b", "é#: x", "?a", ":b"]
)
rules = st.fixed_dictionaries(
    {"lr_mult": levels},
    optional={
        "name": st.sampled_from(["body", "1", "null"]),
        "match": st.one_of(patterns, st.lists(patterns, min_size=1, max_size=2)),
        "regex": st.just(r"layer\.\d+$"),
        "kind": st.sampled_from(["norm", ["bias", "norm"]]),
        "frozen_until": lengths,
        "schedule": simple,
        "trust": st.sampled_from([False, {}, {"max": float("inf"), "offset": 0.1}]),
    },
)
plans = st.fixed_dictionaries(
    {"lr": st.floats(1e-9, 10)},
    optional={
        "schedule": schedules,
        "total": st.sampled_from([2000, "1e9 tokens", "2.5 epochs"]),
        "optimizer": st.sampled_from(
            ["adam", "lars", {"sgd": {"momentum": {"hold": {"start": 0.5}}}}]
        ),
        "weight_decay": st.one_of(levels, st.just({"cosine": {"start": 0.04, "to": 0.4}})),
        "layer_decay": st.sampled_from([0.75, {"factor": 0.5, "layers": "*"}]),
        "rules": st.lists(rules, max_size=3),
        "plateau": st.sampled_from([{}, {"mode": "max"}, False]),
        "on_change": st.sampled_from(["follow", "continue", "restart"]),
        "blend": lengths,
    },
)
