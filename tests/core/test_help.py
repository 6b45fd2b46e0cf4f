"""What `help`, `inspect` and an editor show."""

import importlib
import inspect
import json
import pydoc
import re
import subprocess
import sys
from typing import Annotated

import pydantic
import pytest

import lrplan
from lrplan._plan.schema import schema

MODULES = ["lrplan", *(f"lrplan.compat.{name}" for name in lrplan.compat.__all__)]


def public(*modules):
    """Each public class, function and alias of the modules, and each member of a class, by name."""
    found = {}
    for module in map(importlib.import_module, modules):
        for name in module.__all__:
            thing, name = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.ismodule(thing):
                continue
            found[name] = thing
            if inspect.isclass(thing) and thing.__module__.startswith("lrplan"):
                found.update({f"{name}.{key}": each for key, each in members(thing).items()})
    return found


def members(owner):
    """The public methods and properties that lrplan gave a class. A phase's are not for calling."""
    if owner is not lrplan.Schedule and hasattr(owner, "_fit"):
        return {}
    return {
        name: member
        for name, member in inspect.getmembers(owner)
        if not name.startswith("_")
        and (isinstance(member, property) or inspect.isfunction(member))
        and getattr(member, "fget", member).__module__.startswith("lrplan")
    }


def check_documented(thing):
    """It has a docstring of its own, whose `Args:` are exactly those of its signature."""
    assert thing.__doc__
    text = inspect.cleandoc(thing.__doc__)
    section = text.partition("\nArgs:\n")[2].partition("\n\n")[0]
    documented = re.findall(r"^    \**(\w+): \S", section, re.MULTILINE)
    takes_arguments = inspect.isfunction(thing.__init__ if inspect.isclass(thing) else thing)
    arguments = inspect.signature(thing).parameters if takes_arguments else ()
    assert sorted(documented) == sorted(set(arguments) - {"self"})


PUBLIC = public(*MODULES) | {"lrplan.tools.schema": schema}
RECORDS = {name: each for name, each in PUBLIC.items() if hasattr(each, "model_fields")}


class Sawtooth(lrplan.Schedule, called="help.sawtooth"):
    """Falls and jumps
    back.

    Args:
        period (Length): From one jump
            to the next: a tooth.
        depth: Gives way to the field's own description.

    Raises:
        teeth: Is no argument.
    """

    period: lrplan.Length
    depth: Annotated[float, pydantic.Field(gt=0, description="How far it falls.")] = 1.0
    teeth: list[lrplan.Length] | None = None

    def value(self, u, xp):
        return self.start * (1 - self.depth * (u % self.period) / self.period)


class Bare(lrplan.Schedule, called="help.bare"):
    height: float = 1.0


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_documents_each_argument(name):
    check_documented(PUBLIC[name])


@pytest.mark.parametrize("record", [*RECORDS.values(), Sawtooth], ids=[*RECORDS, "own"])
def test_help_shows_our_text_and_nothing_of_pydantic(record):
    text = pydoc.plain(pydoc.render_doc(record))
    assert record.__doc__.splitlines()[0] in text
    assert all(f"{key}: " in text for key in record.model_fields)
    # Python itself lists the base classes.
    rest = text.replace("pydantic.main.BaseModel\n", "", 1)
    assert not re.findall(r"(?i)pydantic|Annotated|\bmodel_(?!width)\w+|\*\*data|\bAny\b.*=", rest)


def test_help_shows_our_methods_and_length():
    assert {"replace", "save", "to_dict"} == set(dir(lrplan.Plan))
    assert "value(self, u" in pydoc.plain(pydoc.render_doc(lrplan.Schedule))
    assert "3 epochs" in pydoc.render_doc(lrplan.Length)


def test_signatures_read_as_calls_are_written():
    Sawtooth(period=2)  # pydantic writes a signature of its own at the first use
    assert str(inspect.signature(Sawtooth)) == (
        "(length: 'Length | None' = None, *, start: 'float | None' = None, period: 'Length', "
        "depth: 'float' = 1.0, teeth: 'list[Length] | None' = None)"
    )
    assert str(inspect.signature(lrplan.rsqrt)) == (
        "(length: 'Length | None' = None, start: 'float | None' = None, timescale: 'Length')"
    )
    plan = inspect.signature(lrplan.Plan).parameters
    assert str(plan["optimizer"]) == "optimizer: 'str | dict' = 'adamw'"
    assert str(plan["lr"]) == "lr: 'float | Phases'"
    assert str(plan["rules"]) == "rules: 'Rule | list[Rule]' = []"
    assert str(plan["blend"]) == "blend: 'Length' = 0"
    assert inspect.signature(lrplan.Rule).parameters["match"].annotation == "str | list[str] | None"


# A value for each argument that some record requires. Those of one record all differ.
REQUIRED = {
    "lr": 0.1,
    "factor": 0.5,
    "timescale": 7,
    "phases": {"hold": 3},
    "of": [0.5],
    "boundaries": [3],
    "values": [1, 0.5],
    "base_lr": 0.1,
    "lr_policy": "fixed",
    "base_learning_rate": 0.1,
    "step": 5,
    "max_update": 50,
    "d_model": 64,
    "warmup_steps": 4,
    "learning_rate": 0.1,
    "decay_steps": 10,
    "decay_rate": 0.5,
    "step_each_epoch": 6,
    "epochs": 3,
    "start_lr": 0.01,
    "end_lr": 0.2,
}


@pytest.mark.filterwarnings("ignore:caffe2.build_lr")
@pytest.mark.parametrize("name", sorted(RECORDS.keys() - {"lrplan.Rule", "lrplan.Schedule"}))
def test_a_signature_has_the_true_order_and_defaults(name):
    record, parameters = RECORDS[name], inspect.signature(RECORDS[name]).parameters
    known = REQUIRED | ({"step": [5]} if "MultiFactor" in name else {})
    required = {key: known[key] for key, each in parameters.items() if each.default is each.empty}
    every = {key: required.get(key, each.default) for key, each in parameters.items()}
    by_position = [
        every.pop(key) for key, each in parameters.items() if each.kind is not each.KEYWORD_ONLY
    ]
    assert record(*by_position, **every) == record(**required)
    with pytest.raises((lrplan.PlanError, TypeError), match="too many|positional"):
        record(*by_position, 1, **every)
    for key in required:
        with pytest.raises(lrplan.PlanError, match=f"{key}: is missing"):
            record(**required | {key: None})


def keys_and_names(part, path=""):
    """Each key that a schema allows, and each name of a phase or an optimizer, with its schema."""
    if isinstance(part, dict):
        if "const" in part:
            yield f"{path}/{part['const']}", part
        for key, value in part.items():
            if key in ("properties", "patternProperties"):
                yield from ((f"{path}/{name}", each) for name, each in value.items())
            yield from keys_and_names(value, f"{path}/{key}")
    elif isinstance(part, list):
        for item in part:
            yield from keys_and_names(item, path)


def test_the_schema_describes_every_key():
    # In a process of its own, which knows no other test's curves.
    found = list(keys_and_names(schema_from_python()))
    assert [path for path, each in found if not each.get("description")] == []
    names = {path.rpartition("/")[2] for path, _ in found}
    assert {"lr", "wd_mult", "lamb", "beta2", "min_scale", "cosine", "to", "t_mult"} <= names


def test_the_schema_describes_a_curve_of_your_own_as_far_as_it_is_documented():
    phases = schema()["$defs"]["phase"]["anyOf"][-1]["properties"]
    sawtooth, bare = (phases[f"help.{name}"]["anyOf"][0] for name in ("sawtooth", "bare"))
    assert sawtooth["description"] == "Falls and jumps back."
    keys = sawtooth["properties"]
    assert keys["period"]["description"] == "From one jump to the next: a tooth."
    assert keys["depth"]["description"] == "How far it falls."
    assert "description" not in keys["teeth"]
    assert "description" not in bare["properties"]["height"]
    assert "where the phase before ended" in bare["properties"]["start"]["description"]


def test_the_schema_needs_no_docstrings():
    assert schema_from_python("-OO")["properties"].keys() == schema()["properties"].keys()


def schema_from_python(*options):
    code = "import json, lrplan._plan.schema as s; print(json.dumps(s.schema()))"
    return json.loads(subprocess.check_output([sys.executable, *options, "-c", code]))
