"""A plan to begin from, in a model's own names."""

import json
import re
from typing import Any

from lrplan._errors import PlanError
from lrplan._parameters.depth import exponents
from lrplan._parameters.names import compact
from lrplan._parameters.param import Model
from lrplan.tools._models import model_of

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


def init(model: Any) -> str:
    """The text of a commented YAML plan for this model.

    Args:
        model: A model, or a weights file, a folder, a Hugging Face name or `module:factory`.

    Raises:
        PlanError: If the model cannot be read.
    """
    described = model_of(model)
    try:
        depths = exponents(described)
    except PlanError:
        depths = {}
    lines = [_HEAD, "# The model's parameters:"]
    lines += [f"#   {line}" for line in compact([param.name for param in described.params], 12)]
    if depths:
        lines += [
            "",
            f"# Each of its {max(depths.values())} levels learns more slowly than the one above.",
        ]
        lines.append("layer_decay: 0.9" if max(depths.values()) < 30 else "layer_decay: 0.98")
    lines += ["", "# For each setting, the first rule that gives it wins.", "rules:"]
    kinds = [kind for kind in ("bias", "norm") if any(p.kind == kind for p in described.params)]
    if kinds:
        lines.append(f"  - {{kind: [{', '.join(kinds)}], wd_mult: 0}}")
    names = sorted(depths, key=depths.__getitem__, reverse=True) or [
        p.name for p in described.params
    ]
    layers = [name for name in names if described.by_name[name].kind != "norm"] or names
    top = None if depths.get(layers[-1]) else _pattern(layers[-1], described, depths)
    if top:
        lines.append(f"  - {{match: {top}, lr_mult: 1}}  # raise it if this layer is new")
    if (bottom := _pattern(layers[0], described, depths)) and bottom != top:
        lines.append(f"  - {{match: {bottom}, lr_mult: 1}}  # or hold it with frozen_until: 10%")
    return "\n".join(lines) + "\n"


def _pattern(name: str, model: Model, depths: dict[str, int]) -> str | None:
    """The largest module around a parameter that lies at one depth, quoted for YAML."""
    segments = name.split(".")
    for count in range(1, len(segments) + 1):
        prefix = ".".join(segments[:count])
        inside = [param.name for param in model.params if param.name.startswith(f"{prefix}.")]
        if len({depths.get(each) for each in inside}) <= 1 and len(inside) < len(model.params):
            break
    return (
        json.dumps(f"^{prefix}") if re.fullmatch(r"[\w/-]+(\.[\w/-]+)*", prefix, re.ASCII) else None
    )
