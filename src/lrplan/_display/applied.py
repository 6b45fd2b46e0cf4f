"""How the rates that an era applied came about.

A saved era keeps its settings but not its depths. A later release may find other depths in the
same model, or refuse it, and must still show those that were applied.
"""

import contextlib
import math
from collections.abc import Mapping
from weakref import WeakKeyDictionary

from lrplan._errors import PlanError
from lrplan._rates.era import Era
from lrplan._rates.resolve import Resolution, Settings, resolve

_known: WeakKeyDictionary[Era, Mapping[str, Resolution]] = WeakKeyDictionary()


def resolutions(era: Era) -> Mapping[str, Resolution]:
    """Each parameter's resolution, with the depth that its stored peak implies."""
    if era not in _known:
        _known[era] = _applied(era)
    return _known[era]


def _applied(era: Era) -> Mapping[str, Resolution]:
    plan = era.request.plan
    # Format 1 had only layer decay. Where depths decide more, the peaks do not tell them.
    by_place = plan.optimizer.name == "muon" or any(r.depth or r.role for r in plan.rules)
    if not plan.layer_decay or plan.thaw or plan.tuned_at or by_place:
        return era.resolutions
    with contextlib.suppress(PlanError):
        if all(era.resolutions[n].settings.peak == g.peak for g in era.groups for n in g.names):
            return era.resolutions
    undecayed = resolve(plan.replace(layer_decay=None), era.model, era.frame(0), era.request.units)
    return {
        name: _decayed(undecayed[name], group.settings, plan.layer_decay.factor)
        for group in era.groups
        for name in group.names
    }


def _decayed(undecayed: Resolution, stored: Settings, factor: float) -> Resolution:
    if factor == 1 or not (stored.peak and undecayed.settings.peak):
        return undecayed  # the depth had no effect, and left no trace
    depth = round(math.log(stored.peak / undecayed.settings.peak, factor))
    factors = (*undecayed.factors, ("layer decay", factor**depth))
    return undecayed._replace(settings=stored, depth=depth, factors=factors)
