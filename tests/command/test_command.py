import json
import re
import shlex
import subprocess
import sys

import jax.numpy as jnp
import jsonschema
import optax
import orbax.checkpoint as ocp
import pytest
import torch
import transformers
from helpers import ROOT, close
from ruamel.yaml import YAML
from safetensors.torch import save_file
from torch_helpers import Net, train

import lrplan.optax
import lrplan.torch
from lrplan import Plan, tools

PLAN = Plan(
    lr=0.1,
    weight_decay=0.1,
    schedule=[{"warmup": "10%"}, "linear"],
    layer_decay=0.5,
    rules=[{"kind": ["bias", "norm"], "wd_mult": 0}, {"match": "stem", "frozen_until": 5}],
)
NET = ("--model", "torch_helpers:Net")


@pytest.fixture(autouse=True)
def _plan(command):
    PLAN.save("plan.yaml")


@pytest.fixture
def checkpoint(command):
    model = Net()
    optimizer = lrplan.torch.optimizer(model, PLAN, 100)
    train(model, optimizer, range(10))
    optimizer.run.scale(0.5, "head")
    torch.save(
        {"model": model.state_dict(), "deep": {"optimizers": [optimizer.state_dict()]}}, "a.pt"
    )
    return optimizer.run


def test_show_prints_the_table_and_a_chart_within_80_columns(command):
    text = command("show", "plan.yaml", *NET, "--total", 100, "--at", 9).out
    for part in ("blocks.{0..1}", "weight_decay by rule 1", "0.0125", "█"):
        assert part in text
    assert max(map(len, text.splitlines())) <= 80
    assert "\x1b" not in text


def test_show_explains_one_rate(command):
    text = command("show", "plan.yaml", *NET, "--total", 100, "--explain", "blocks.0.fc.bias").out
    for part in ("0.5^2", "x 0.1 from the plan", "0.0025 at update 0", "rule 1"):
        assert part in text


def test_show_without_a_model_says_what_it_cannot_check(command):
    printed = command("show", "plan.yaml", "--total", "2 epochs", "--updates-per-epoch", 50)
    assert "match: stem" in printed.out
    assert "no pattern is checked" in printed.err


@pytest.mark.parametrize("source", ["torch_helpers:Net", "a.pt", "a.safetensors", "shards"])
def test_every_source_of_a_model_gives_the_rates_of_the_model(
    command, checkpoint, tmp_path, source
):
    state = {**Net().state_dict(), "head.running_mean": torch.ones(2), "ids": torch.arange(2)}
    save_file(state, "a.safetensors")
    (tmp_path / "shards").mkdir()
    for index in (0, 1):
        save_file(dict(list(state.items())[index::2]), f"shards/{index}.safetensors")
    printed = command("show", "plan.yaml", "--model", source, "--total", 100, "--at", 7, "--json")
    shown = {
        name: (p["lr"], p["weight_decay"])
        for name, p in json.loads(printed.out)["parameters"].items()
    }
    assert shown == {
        name: (checkpoint.lr(name, 7), checkpoint.weight_decay(name, 7))
        for name in Net().state_dict()
    }
    assert ("guess" in printed.err) == (":" not in source)


def test_a_hugging_face_folder_needs_no_weights_and_runs_no_code(command, tmp_path):
    transformers.LlamaConfig(
        num_hidden_layers=80, architectures=["LlamaForCausalLM"]
    ).save_pretrained("llama")
    (tmp_path / "starter.yaml").write_text(command("init", "--model", "llama").out)
    starter = lrplan.load("starter.yaml")
    assert (starter.total, starter.rules[1].match) == (None, ("^lm_head",))
    text = command("show", "starter.yaml", "--model", "llama", "--total", 1000).out
    assert "layers.{0..79}" in text
    assert len(text.splitlines()) < 60
    remote = {"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}
    (tmp_path / "llama/config.json").write_text(json.dumps(remote))
    assert "factory" in command("init", "--model", "llama", status=2).err


def test_show_on_safetensors_imports_no_framework(command):
    save_file(Net().state_dict(), "a.safetensors")
    arguments = [
        "-X",
        "importtime",
        "-m",
        "lrplan",
        "show",
        "plan.yaml",
        "--model=a.safetensors",
        "--total=9",
    ]
    imports = subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, check=True
    ).stderr
    loaded = {line.split("|")[-1].strip() for line in imports.splitlines()}
    assert "typer" in loaded
    assert not loaded & {"torch", "numpy", "jax", "matplotlib"}


def test_inspect_finds_the_run_under_any_key(command, checkpoint):
    found = json.loads(command("inspect", "a.pt", "--json").out)
    assert (found["step"], found["rates"], found["history"]) == (
        10,
        checkpoint.rates(),
        checkpoint.history,
    )
    assert lrplan.load(found["plan"]) == PLAN
    assert "10: scale {factor: 0.5, match: head}" in command("inspect", "a.pt").out


def test_inspect_a_stock_trainer_checkpoint(command, tmp_path):
    (folder := tmp_path / "out/checkpoint-7").mkdir(parents=True)
    torch.save(torch.optim.SGD(Net().parameters(), 0.25).state_dict(), folder / "optimizer.pt")
    (folder / "trainer_state.json").write_text('{"global_step": 7}')
    found = json.loads(command("inspect", "out", "--json").out)
    assert (found["step"], found["rates"]) == (7, {"group 0": 0.25})
    assert "no plan" in command("diff", folder, "plan.yaml", status=2).err


def test_inspect_an_orbax_folder(command, tmp_path):
    params = {"w": jnp.ones(2)}
    tx = optax.chain(optax.clip(1), lrplan.optax.optimizer({"lr": 1, "schedule": {"linear": 4}}))
    with ocp.CheckpointManager(tmp_path / "orbax") as manager:
        state = tx.update(params, tx.init(params))[1]
        manager.save(1, args=ocp.args.StandardSave({"params": params, "opt_state": state}))
    found = json.loads(command("inspect", "orbax", "--json").out)
    assert (found["step"], found["rates"]) == (1, {"default": 0.75})


def test_diff_says_what_a_resume_would_change(command, checkpoint):
    assert "Nothing" in command("diff", "a.pt", "plan.yaml").out
    assert "total: 100 -> 200" in command("diff", "a.pt", "plan.yaml", "--total", 200, status=1).out
    PLAN.replace(lr=0.2).save("b.toml")
    text = command("diff", "a.pt", "b.toml", status=1).out
    assert "x4       head." in text  # the adjustment goes with the old peak
    assert "x2       blocks.0" in text
    PLAN.replace(optimizer="sgd").save("b.toml")
    assert "refused" in command("diff", "a.pt", "b.toml", status=1).out


@pytest.mark.parametrize("model", [(), NET])
def test_diff_of_two_plans(command, model):
    PLAN.save("b.json")
    command("diff", "plan.yaml", "b.json", "--total", 100, *model)
    PLAN.replace(schedule="hold").save("b.json")
    assert (
        "x2"
        in command("diff", "plan.yaml", "b.json", "--total", 100, "--at", 55, *model, status=1).out
    )


@pytest.mark.parametrize(
    ("name", "magic"), [("a.png", b"\x89PNG"), ("a.svg", b"<?xml"), ("a.pdf", b"%PDF")]
)
def test_plot_overlays_a_checkpoint_and_a_plan(command, checkpoint, tmp_path, name, magic):
    command("plot", "a.pt", "plan.yaml", *NET, "--total", 200, "-o", name)
    assert (tmp_path / name).read_bytes().startswith(magic)


def test_a_billion_steps_keep_their_corners():
    spec = [
        {"warmup": 100},
        {"piecewise": {"boundaries": [333_333_337, 333_333_339], "values": [1, 3, 1]}},
    ]
    [curve] = tools.plot({"lr": 1, "schedule": spec}, total=10**9).axes[0].lines
    drawn = dict(zip(*curve.get_data(), strict=True))
    assert [drawn[step] for step in (0, 99, 333_333_336, 333_333_337, 333_333_339)] == close(
        [0.01, 1, 1, 3, 1]
    )
    assert len(drawn) < 1000


def test_names_stay_text(command, tmp_path):
    names = ["[/bold]x.w", r"_$\oops$.w", "\x1b[2J.w"]
    save_file({name: torch.ones(1) for name in names}, "a.safetensors")
    Plan(lr=1, rules=[{"regex": "oops", "lr": 2}, {"regex": "bold", "lr": 3}]).save("plan.yaml")
    text = command("show", "plan.yaml", "--model", "a.safetensors").out
    assert (names[0] in text, names[1] in text, "\x1b" in text) == (True, True, False)
    command("plot", "plan.yaml", "--model", "a.safetensors", "-o", "a.svg")
    assert (tmp_path / "a.svg").read_text().count(f">{names[1]}</text>") == 2


def test_the_schema_takes_every_example_and_knows_a_typo(command):
    validator = jsonschema.Draft202012Validator(schema := json.loads(command("schema").out))
    validator.check_schema(schema)
    for path in (ROOT / "examples").rglob("*.yaml"):
        validator.validate(YAML(typ="safe").load(path))
    for case in json.loads((ROOT / "tests/conformance/reference/updates.json").read_text()):
        validator.validate(case["plan"])
    for wrong in (
        {"schedule": "cosin"},
        {"schedule": {"cosine": {"too": 1}}},
        {"rules": [{"mach": "a"}]},
        {"totl": 1},
    ):
        assert not validator.is_valid({"lr": 1, **wrong})


class RunsCode:
    def __reduce__(self):
        return open, ("ran", "w")


@pytest.mark.parametrize(
    ("arguments", "part"),
    [
        ("show nothing.yaml", "cannot be read"),
        ("show plan.yaml", "--total"),
        ("show plan.yaml --total 0.5", "whole number"),
        ("show plan.yaml --total 9 --at -1", "no count"),
        ("show plan.yaml --total 9 --model nothing.pt", "no such file"),
        ("show plan.yaml --total 9 --model cut.safetensors", "truncated"),
        ("show plan.yaml --total 9 --model nothing:Net", "No module"),
        ("show plan.yaml --total 9 --model .", "truncated"),
        ("show plan.yaml --total 9 --model torch_helpers:Net --explain fc", "one parameter"),
        ("inspect nothing", "no such file"),
        ("inspect cut.pt", "truncated"),
        ("inspect plan.yaml", "torch file"),
        ("inspect weights.pt", "no optimizer"),
        ("inspect code.pt", "running its code"),
        ("plot plan.yaml --total 9 -o a.gif", ".png"),
        ("plot plan.yaml --total 9 -o nowhere/a.png", "nowhere"),
        ("diff plan.yaml a.pt", "comes first"),
    ],
)
def test_a_mistake_is_one_message_on_standard_error(command, checkpoint, tmp_path, arguments, part):
    save_file(Net().state_dict(), "cut.safetensors")
    for cut, whole in (("cut.safetensors", "cut.safetensors"), ("cut.pt", "a.pt")):
        (tmp_path / cut).write_bytes((tmp_path / whole).read_bytes()[:-40])
    torch.save(Net().state_dict(), "weights.pt")
    torch.save({"x": RunsCode()}, "code.pt")
    printed = command(*arguments.split(), status=2)
    assert (printed.out, printed.err.count("error: ")) == ("", 1)
    assert part in printed.err
    assert not (tmp_path / "ran").exists()


def test_inspect_reads_a_checkpoint_that_has_a_plan_among_its_hyperparameters(tmp_path):
    plan = lrplan.Plan(lr=0.5)
    state = lrplan.torch.optimizer(Net(), plan).state_dict()
    torch.save({"hyper_parameters": {"plan": plan}, "optimizer": state}, tmp_path / "last.ckpt")
    command = [sys.executable, "-m", "lrplan", "inspect", tmp_path / "last.ckpt"]
    assert "lr: 0.5" in subprocess.check_output(command, text=True)


@pytest.mark.filterwarnings("ignore::lrplan.PlanChanged")
def test_a_plot_shows_a_renamed_layers_past():
    old = lrplan.Run({"lr": 0.5}, {"fc.w": ()}, 10)
    old.advance(5)
    new = lrplan.Run({"lr": 0.5, "on_load": {"rename": {"fc": "head"}}}, {"head.w": ()}, 10)
    new.load_state_dict(old.state_dict())
    assert set(tools.plot(new).axes[0].lines[0].get_ydata()) == {0.5}


def test_the_commands_in_the_manual_run(command, checkpoint, tmp_path):
    transformers.GPT2Config(n_layer=2, architectures=["GPT2LMHeadModel"]).save_pretrained("gpt2")
    (tmp_path / "out").mkdir()
    (tmp_path / "a.pt").rename("out/last.pt")
    torch.save({"model": Net().state_dict(), "ema": Net().state_dict()}, "last.pt")
    PLAN.replace(rules=None).save("plan.yaml")
    PLAN.replace(total=200).save("longer.yaml")
    (tmp_path / "config.yaml").write_text("train: {plan: {lr: 1}}")
    lines = re.findall(r"^\$ lrplan (.*)", (ROOT / "docs/command.md").read_text(), re.MULTILINE)
    assert lines
    for line in lines:
        assert command(*shlex.split(line, comments=True), status=int(line.startswith("diff"))).out
