"""The README and the docs say what the product does."""

import pkgutil
import re

import optax
import pytest
import torch
import transformers
from helpers import ROOT, close
from ruamel.yaml import YAML
from torch.optim import lr_scheduler
from torch_helpers import Net, loss, train

import lrplan

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page):
    return re.findall(r"```(python|yaml)\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.filterwarnings("ignore::lrplan.PlanChanged")
@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train(earlier := Net(), stock := torch.optim.AdamW(earlier.parameters()), [0])
    given = {
        "model": Net(),
        "loss": lambda model: loss(model, 0),
        "stock_checkpoint": stock.state_dict(),
    }
    names = {"__name__": __name__, **(given if page.parent.name == "docs" else {})}
    for language, code in blocks(page):
        if language == "python":
            exec(code, names)
        else:
            path = tmp_path / (re.match(r"# (\S+\.yaml)", code) or [0, "unnamed.yaml"])[1]
            path.write_text(code)
            lrplan.load(path)


@each_page
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_reference_has_a_section_for_every_public_module():
    listed = re.findall(r"^## (\S+)", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    public = [each.name for each in pkgutil.iter_modules(lrplan.__path__) if each.name[0] != "_"]
    assert {"lrplan", *(f"lrplan.{name}" for name in public)} <= set(listed)


def section(heading):
    return (
        (ROOT / "docs/coming-from.md").read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    )


def rows(heading):
    return pytest.mark.parametrize(
        ("theirs", "ours"),
        re.findall(r"^\| `(.*?)` \| `(.*?)` \|$", section(heading), re.MULTILINE),
    )


def our_rates(spelling):
    return list(map(lrplan.schedule(YAML(typ="safe").load(spelling), total=20), range(20)))


def stepped(build):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    scheduler, rates = build(optimizer), []
    for _ in range(20):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return rates


@rows("torch.optim.lr_scheduler")
def test_torchs_schedulers(theirs, ours):
    assert our_rates(ours) == close(stepped(lambda o: eval(theirs, {**vars(lr_scheduler), "o": o})))


@rows("transformers.get_scheduler")
def test_transformers_schedulers(theirs, ours):
    name, _, arguments = theirs.partition("(")
    options = eval(f"dict({arguments}")
    assert our_rates(ours) == close(
        stepped(lambda o: transformers.get_scheduler(name, o, 4, 20, options))
    )


@rows("Optax")
def test_optaxs_schedules(theirs, ours):
    rate = eval(theirs, {**vars(optax.schedules)})
    # Optax's float32 is good to about 1e-7 of the peak.
    assert our_rates(ours) == pytest.approx(
        [float(rate(step)) for step in range(20)], rel=1e-6, abs=2e-7
    )


def test_no_schedule_of_those_libraries_is_left_out():
    for heading, names in {
        "torch.optim.lr_scheduler": set(lr_scheduler.__all__) - {"LRScheduler"},
        "transformers.get_scheduler": [each.value for each in transformers.SchedulerType],
        "Optax": [
            name
            for name in dir(optax.schedules)
            if re.fullmatch(r"[a-z].*_(schedules?|decay)", name)
        ],
    }.items():
        assert [name for name in names if f"`{name}" not in section(heading)] == []


@pytest.mark.parametrize("mode", ["min", "max"])
def test_plateau_equals_torchs(mode):
    options = {"mode": mode, "factor": 0.5, "patience": 1, "threshold": 0.1, "cooldown": 2}
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    theirs = lr_scheduler.ReduceLROnPlateau(optimizer, min_lr=0.01, **options)
    run = lrplan.Run({"lr": 1, "plateau": {**options, "min_scale": 0.01}}, {"w": ()})
    for metric in torch.rand(40, generator=torch.Generator().manual_seed(0)):
        theirs.step(metric)
        run.observe(metric)
        assert run.lr("w") == close(optimizer.param_groups[0]["lr"])
    assert run.lr("w") == close(0.01)
