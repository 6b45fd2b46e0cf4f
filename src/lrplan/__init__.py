"""Give every layer the learning rate that you intended, at every update.

The bindings are `lrplan.torch`, `lrplan.optax`, `lrplan.keras` and `lrplan.paddle`, with
`lrplan.transformers` and `lrplan.lightning` for trainers. Importing `lrplan` loads none of them.
"""

from collections.abc import Callable as _Callable

from lrplan import compat  # it also registers its schedules, so that files may name them
from lrplan._errors import PlanChanged, PlanError
from lrplan._parameters.param import Param
from lrplan._plan.plan import Plan, load
from lrplan._plan.rule import Rule
from lrplan._run.run import Run
from lrplan._schedules import combinations as _combinations
from lrplan._schedules import formulas as _formulas
from lrplan._schedules.function import schedule
from lrplan._schedules.lengths import Length
from lrplan._schedules.phase import Phase as _Phase
from lrplan._schedules.phase import Schedule
from lrplan._schedules.repeat import Repeat as _Repeat

__version__ = "0.1.0"

_MakesPhase = _Callable[..., _Phase]

warmup: _MakesPhase = _formulas.Warmup
linear: _MakesPhase = _formulas.Linear
cosine: _MakesPhase = _formulas.Cosine
polynomial: _MakesPhase = _formulas.Polynomial
cooldown: _MakesPhase = _formulas.Cooldown
hold: _MakesPhase = _formulas.Hold
exponential: _MakesPhase = _formulas.Exponential
inverse_time: _MakesPhase = _formulas.InverseTime
rsqrt: _MakesPhase = _formulas.Rsqrt
piecewise: _MakesPhase = _formulas.Piecewise
repeat: _MakesPhase = _Repeat
product: _MakesPhase = _combinations.Product
plus: _MakesPhase = _combinations.Plus
maximum: _MakesPhase = _combinations.Maximum
minimum: _MakesPhase = _combinations.Minimum

__all__ = [
    "Length",
    "Param",
    "Plan",
    "PlanChanged",
    "PlanError",
    "Rule",
    "Run",
    "Schedule",
    "compat",
    "cooldown",
    "cosine",
    "exponential",
    "hold",
    "inverse_time",
    "linear",
    "load",
    "maximum",
    "minimum",
    "piecewise",
    "plus",
    "polynomial",
    "product",
    "repeat",
    "rsqrt",
    "schedule",
    "warmup",
]
