"""A plan to begin from, in a model's own names."""

import fnmatch
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from lrplan._errors import PlanError
from lrplan._parameters.depth import exponents
from lrplan._parameters.names import compact
from lrplan._parameters.param import Model
from lrplan._parameters.patterns import select
from lrplan.tools._keys import KeyLike, Keys
from lrplan.tools._models import built, model_of

_NOT_DECAYED = ("bias", "norm", "vector")
_PLAIN = re.compile(r"[\w/-]+(\.[\w/-]+)*", re.ASCII)  # a name that is its own pattern
_HEAD = """\
# A plan to begin from. Its numbers are common choices, not tuned ones.
# See what it gives with: lrplan show PLAN --model MODEL --total N
optimizer: adamw
lr: 1e-4               # the peak
weight_decay: 0.05
schedule:              # multiplies the peak
  - warmup: 5%
  - cosine: {to: 0.01} # takes the rest of the run
"""


def init(model: Any, *, key: KeyLike = None) -> str:
    """The text of a commented YAML plan for this model.

    Args:
        model: A model, or a weights file, a folder, a Hugging Face name or `module:factory`.
        key: Which of a file's models is meant, if it holds several.

    Raises:
        PlanError: If the model cannot be read.
    """
    model = built(model, keys := Keys(key))
    keys.check_all_were_used()
    described = model_of(model)
    try:
        depths = exponents(described)
    except PlanError:
        depths = {}
    lines = [_HEAD, "# The model's parameters:"]
    lines += [f"#   {line}" for line in compact([param.name for param in described.params], 12)]
    if depths:
        levels = max(depths.values())
        lines += ["", f"# Each of its {levels} levels learns more slowly than the one above."]
        lines.append("layer_decay: 0.9" if levels < 30 else "layer_decay: 0.98")
    lines += ["", "# For each setting, the first rule that gives it wins.", "rules:"]
    kinds = [kind for kind in _NOT_DECAYED if any(p.kind == kind for p in described.params)]
    if kinds:
        lines.append(f"  - {{kind: [{', '.join(kinds)}], wd_mult: 0}}")
    marked = set(_marked(model))
    spared = [p.name for p in described.params if marked & {*p._names} and p.kind not in kinds]
    if spared:
        lines.append(f"  - {{{_selector(spared, described)}, wd_mult: 0}}  # as the model asks")
    names = sorted((p.name for p in described.params), key=lambda name: -depths.get(name, 0))
    layers = [name for name in names if described.by_name[name].kind != "norm"] or names
    top = None if depths.get(layers[-1]) else _pattern(layers[-1], described, depths)
    if top:
        lines.append(f"  - {{match: {top}, lr_mult: 1}}  # raise it if this layer is new")
    if (bottom := _pattern(layers[0], described, depths)) and bottom != top:
        lines.append(f"  - {{match: {bottom}, lr_mult: 1}}  # or hold it with frozen_until: 10%")
    return "\n".join(lines) + "\n"


def _marked(model: Any) -> Iterator[str]:
    """The names that a torch model exempts from weight decay: by timm's method, by Swin's
    keywords, or by the mark that Mamba or S4 sets on a tensor."""
    if not hasattr(model, "named_modules") or not hasattr(model, "named_parameters"):
        return
    # Wrappers leave their segments out of names, so tensors are matched instead.
    from lrplan.torch._params.names import entries_of, parts_of

    name_of = {id(entry.tensor): name for name, entry in entries_of(parts_of(model)).items()}
    for module in model.modules():
        patterns = [p for each in _asked(module, "no_weight_decay") for p in (each, f"{each}.*")]
        patterns += [f"*{each}*" for each in _asked(module, "no_weight_decay_keywords")]
        for name, tensor in module.named_parameters(recurse=bool(patterns), remove_duplicate=False):
            if (
                getattr(tensor, "_no_weight_decay", False)
                or getattr(tensor, "_optim", {}).get("weight_decay") == 0
                or any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)
            ):
                yield name_of[id(tensor)]


def _asked(module: Any, method: str) -> Iterable[str]:
    found = getattr(module, method, None) or ()
    return (found() if callable(found) else found) or ()


def _selector(names: list[str], model: Model) -> str:
    """The key of a rule that selects just these, with a `*` for a number where that adds none."""
    if not all(map(_PLAIN.fullmatch, names)):
        return f"regex: {json.dumps('^(' + '|'.join(map(re.escape, names)) + ')$')}"
    forms: dict[str, list[str]] = {}
    for name in names:
        forms.setdefault(re.sub(r"(?<=\.)\d+(?=\.)", "*", f"^{name}"), []).append(f"^{name}")
    patterns = []
    for form, exact in forms.items():
        patterns += [form] if len(select([form], model.by_name)) == len(exact) > 1 else exact
    return f"match: {json.dumps(patterns)}"


def _pattern(name: str, model: Model, depths: dict[str, int]) -> str | None:
    """The largest module around a parameter that lies at one depth, quoted for YAML."""
    segments = name.split(".")
    for count in range(1, len(segments) + 1):
        prefix = ".".join(segments[:count])
        inside = [param.name for param in model.params if param.name.startswith(f"{prefix}.")]
        if len({depths.get(each) for each in inside}) <= 1 and len(inside) < len(model.params):
            break
    return json.dumps(f"^{prefix}") if _PLAIN.fullmatch(prefix) else None
