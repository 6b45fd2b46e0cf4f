import copy
import json
import pickle
import subprocess
import sys

import pytest
from helpers import refused, shapes
from hypothesis import given, settings
from strategies import plans

import lrplan
from lrplan import Plan

CLEAN = Plan(
    optimizer="adamw",
    lr=1e-3,
    total=1000,
    schedule=[lrplan.warmup("10%"), lrplan.cosine()],
    rules=[lrplan.Rule(match="body", lr_mult=0.1)],
)
TEXTS = {
    "plan.yaml": "# a comment\noptimizer: AdamW\nlr: '1e-3'  # quoted\ntotal: 1e3\nweight_decay:\n"
    "schedule:\n  - warmup: 10 %\n  - cosine:\nrules:\n  - {match: body, lr_mult: .1}\n",
    "plan.json": '{\n\t"lr": 1e-3, // a comment\n\t"total": 1000, /* and\nanother */\n'
    '\t"schedule": [{"warmup": "10%"}, "cosine"],\n'
    '\t"rules": [{"match": "body", "lr_mult": 0.1}]\n}',
    "PLAN.TOML": '# a comment\nlr = 1e-3\ntotal = 1_000\nschedule = [{warmup = "10%"}, "cosine"]\n'
    '[[rules]]\nmatch = "body"\nlr_mult = 0.1\n',
}


@pytest.fixture
def write(tmp_path):
    def write(text, name="plan.yaml"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / name

    return write


@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize("bom", ["", "\ufeff"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_people_save_them(write, name, bom, newline):
    assert lrplan.load(write(bom + TEXTS[name].replace("\n", newline), name)) == CLEAN


@settings(max_examples=40)
@given(keys=plans)
def test_round_trips(tmp_path_factory, keys):
    plan, folder = Plan(**keys), tmp_path_factory.mktemp("plans")
    copies = [plan.replace(), copy.deepcopy(plan), pickle.loads(pickle.dumps(plan))]
    copies.append(lrplan.load(json.loads(json.dumps(plan.to_dict(), allow_nan=False))))
    for name in ("a.yaml", "a.json", "a.toml"):
        plan.save(folder / name)
        copies.append(lrplan.load(folder / name))
    for each in copies:
        assert each == plan
        assert hash(each) == hash(plan)


def test_a_plan_is_immutable_and_replace_validates():
    with refused("replace"):
        CLEAN.lr = 1
    with refused("lr"):
        CLEAN.replace(lr=-1)
    assert CLEAN.replace(rules=None, schedule=None, total=None) == Plan(lr=0.001)


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("lr: 1\nwieght_decay: 0", [":2: wieght_decay", '"weight_decay"']),
        ("learning_rate: 1", [":1:", "`lr`"]),
        ("optimizer: sgd", ["lr: is missing"]),
        ("lr: 1\nlr: 2", [":2:", "duplicate", "lr"]),
        ("lr: true", [":1: lr", "not a number"]),
        ("lr: 0,001", ["0,001", "0.001"]),
        ("lr: .nan", ["not a number"]),
        ("lr: .inf", ["finite"]),
        ("lr:\xa01e-3\ntotal: 5", ["no-break space"]),
        ("lr: 1\nrules:\n  - match:\n    lr: 2", [":3: rule 1, match: is empty"]),
        ("```yaml\nlr: 1\n```", [":1:", "Markdown fence"]),
        ("lr:1e-3", ["with the space"]),
        ("", ["is empty"]),
        ("- lr: 1", ["not keys and values"]),
        ("lr: 1\n---\nlr: 2", ["one plan"]),
        ("lr: 1\nrules:\n\t- frozen: true", [":3:", "tabs"]),
        ("lr: !!python/object/apply:os.getcwd []", ["runs no code"]),
        ("lr: 1\nrules:\n  - match: *.bias\n    wd_mult: 0", [":3:", "quote"]),
        ("lr: 1\nrules:\n  - match: {q,k}_proj\n    wd_mult: 0", [":3:", "quote"]),
        ("lr: 1\nrules:\n  - {match: h.{0..5}, wd_mult: 0}", [":3:", "quote"]),
        ("lr: 1\nrules:\n  - match: {q,k}\n    wd_mult: 0", [":3: rule 1", "Quote"]),
        ("lr: 1\nrules:\n  - wd_mult: 0\n    match: 1.10", [":4: rule 1", "Quote"]),
        ('lr: 1\nrules:\n  - {regex: "a\\.b", wd_mult: 0}', ["single quotes"]),
        ("lr: 1\nrules:\n  - {regex: '*.b', wd_mult: 0}", ["not a regular expression"]),
        ("lr: 1\nrules:\n  - match: a\n  - lr_mult: 2", [":3: rule 1: sets nothing"]),
        ("lr: 1\nrules:\n  - {match: [], lr: 2}", ["empty"]),
        ("lr: 1\nrules:\n  - {lr: 1, lr_mult: 2}", ["both lr and lr_mult"]),
        ("lr: 1\nrules:\n  - {kind: norms, wd_mult: 0}", ['"norm"']),
        ("lr: 1\nrules:\n  - {frozen: maybe}", ["frozen", "maybe"]),
        ("lr: 1\nschedule:\n  - warmup: 5\n  - cosine: {too: 0}", [":4: schedule item 2", '"to"']),
        ("lr: 1\nschedule:\n  - warmup: 0.1", [":3:", '"10%"']),
        ("lr: {cosine: 100}", ["lr.cosine.start", "absolute"]),
        ("lr: [{warmup: 5}, {hold: {start: 1}}]", ["warmup.to", "absolute"]),
        ("lr: 1\nweight_decay: linear", [":2: weight_decay.linear.start"]),
        ("lr: {product: {of: [hold, hold]}}", ["absolute"]),
        ("lr: {hold: {start: 1}}\nschedule: hold", [":2: schedule", "no peak"]),
        ("lr: {hold: {start: 1}}\nrules: [{lr: 2}]", ["lr_mult"]),
        ("lr: 1\noptimizer: adamm", ['"adam"', "attach"]),
        ("lr: 1\noptimizer:\n  adam: {betas: [0.9, 0.99]}", [":3:", "beta1"]),
        ("lr: 1\noptimizer: {adam: {momentum: 0.9}}", ["momentum: unknown key"]),
        ("lr: 1\noptimizer: {adam: {beta1: 1}}", ["below 1"]),
        ("lr: 1\noptimizer: {sgd: {nesterov: true}}", ["needs momentum"]),
        ("lr: 1\noptimizer: lamb\ntrust: {coefficient: 1}", [":3:", "no effect"]),
        ("lr: 1\ntrust: {min: 2, max: 1}", ["above max"]),
        ("lr: 1\nlayer_decay: 1.5", [":2: layer_decay", "1.5"]),
        ("lr: 1\non_change: resume", ["follow"]),
        ("lr: 1\ntotal: 2020-01-01", ["not a length"]),
        ("lr: 1".encode("utf-16"), ["UTF-8"]),
    ],
)
def test_a_mistake_names_its_place_and_its_fix(write, text, parts):
    with refused("plan.yaml", *parts):
        lrplan.load(write(text))


@pytest.mark.parametrize(
    ("name", "text", "parts"),
    [
        ("a.json", '{"lr": 1,\n"lr": 2}', ["a.json:2", "duplicate"]),
        ("a.json", '{"lr": 1,\n}', ["a.json:", "commas"]),
        ("a.json", '{"lr": 1,\n"rules": [\n{"lr": -1}]}', ["a.json:3: rule 1, lr"]),
        ("a.toml", "lr = 1\nlr = 2\n", ["a.toml:2", "lr"]),
        ("a.toml", "lr = 1\n\n[[rules]]\nlr = 1\n[[rules]]\nlr = -1\n", ["a.toml:6: rule 2, lr"]),
        ("a.txt", "lr: 1", [".yaml"]),
    ],
)
def test_mistakes_in_the_other_formats(write, name, text, parts):
    with refused(*parts):
        lrplan.load(write(text, name))


def test_a_mistake_that_needs_the_model_still_has_its_line(write):
    path = write("lr: 1\nrules:\n  - {match: head, lr: 2}\n  - {match: body.layer.3, lr: 2}\n")
    with refused("plan.yaml:4: rule 2", '"body.layers.3"', "optional: true"):
        lrplan.Run(path, shapes("head.w", "body.layers.3.w"))


def test_a_missing_file(tmp_path):
    with refused("nothing.yaml", "cannot be read"):
        lrplan.load(tmp_path / "nothing.yaml")


BOMB = "a0: &a0 {x: 1}\n" + "".join(
    f"a{i + 1}: &a{i + 1} {{<<: [*a{i}, *a{i}]}}\n" for i in range(60)
)


@pytest.mark.parametrize(
    ("name", "text", "limit"),
    [
        ("a.yaml", "lr: 1\n" + "#" * 1_000_000, "1 MB"),
        ("a.yaml", "lr: " + "[" * 5000, "32 levels"),
        ("a.yaml", "lr: &a [*a]", "32 levels"),
        ("a.yaml", BOMB, "100,000"),
        ("a.json", '{"lr": ' + "[" * 50_000, "32 levels"),
        ("a.toml", "lr = " + "[" * 40 + "]" * 40, "32 levels"),
        ("a.toml", "lr = [" + "1," * 200_000 + "]", "100,000"),
    ],
    ids=lambda value: value[:12],
)
def test_input_past_a_limit_is_refused(write, name, text, limit):
    with refused(limit):
        lrplan.load(write(text, name))


def test_anchors_within_the_limit_work(write):
    path = write("lr: 1\nrules:\n  - &slow {match: a, lr_mult: 0.1}\n  - {<<: *slow, match: b}\n")
    assert lrplan.Run(path, shapes("a", "b")).lr("b") == 0.1


def test_importing_loads_no_framework_and_no_heavy_library():
    code = "import sys, lrplan; print(*{name.split('.')[0] for name in sys.modules})"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not loaded & {"numpy", "torch", "jax", "keras", "paddle", "rich", "typer", "matplotlib"}


@pytest.mark.parametrize("key", ["total", "lr", "blend", "layer_decay"])
def test_a_number_too_long_to_print_is_a_mistake_like_any_other(key):
    with refused(key, "100 digits"):
        lrplan.Plan(**{"lr": 1, key: 10**5000})


@pytest.mark.parametrize(
    "text", ['{"lr"\n: 1%s}', '{"lr":1,"rules":{"name":"\\ud83d\\ude00\x7f"}%s}']
)
def test_json_that_is_no_yaml_is_read_and_its_mistakes_are_named(tmp_path, text):
    (path := tmp_path / "plan.json").write_text(text % "")
    assert lrplan.load(path).lr == 1
    path.write_text(text % ', "totl": 3')
    with refused("plan.json", "totl"):
        lrplan.load(path)
    path.write_text(text % ', "lr": 3')
    with refused("plan.json", "duplicate"):
        lrplan.load(path)


@pytest.mark.parametrize(
    "table",
    [
        "[[rules]]",
        "[[rules]]\nlr = 1\n[[rules]]",
        "[[schedule]]",
        "[layer_decay]",
        "[[rules]]\nlr = 1\n[[rules.schedule]]",
    ],
)
def test_an_empty_table_in_toml_is_a_mistake(tmp_path, table):
    (path := tmp_path / "plan.toml").write_text(f"lr = 0.1\n{table}\n")
    with refused("plan.toml"):
        lrplan.load(path)


@pytest.mark.parametrize(
    "keys", [{"\x1b[2J": 1}, {"rules": [{"\x1b[2J": 1}]}, {"optimizer": {"sgd": {"\x1b[2J": 1}}}]
)
def test_escape_codes_in_a_mistake_stay_text(keys):
    with refused("\\x1b[2J"):
        lrplan.load({"lr": 1, **keys})


def test_saving_keeps_a_files_permissions(tmp_path):
    (path := tmp_path / "plan.yaml").write_text("lr: 1")
    path.chmod(0o640)
    lrplan.Plan(lr=2).save(path)
    assert (path.stat().st_mode & 0o777, lrplan.load(path).lr) == (0o640, 2)


@pytest.mark.parametrize(
    "keys",
    [
        {"layer_decay": {"layers": "*"}},
        {"schedule": "exponential"},
        {"lr": "paddle.exponential_decay"},
    ],
)
def test_a_required_key_takes_no_default_from_another(keys):
    with refused("missing"):
        lrplan.load({"lr": 1, **keys})
