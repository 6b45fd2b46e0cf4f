"""The curves that a plan has in this process.

Curves are compiled into the update, not kept in the state, where a restore would bring old ones
back. But a restart, `continue`, a blend or a new batch size gives a plan other curves than it has
from update 0. `resume` registers those here, and the state names them by their fingerprint.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from lrplan._checkpoints import fingerprint
from lrplan._rates.traced import Rows, rows_at
from lrplan._run import Era

_REGISTERED: dict[int, dict[int, Era]] = {}
_TRACED: set[int] = set()


def register(first: Era, era: Era) -> int:
    """The fingerprint of the era's curves: 0 if they are those that the plan has anyway."""
    curves = fingerprint.of_curves(era)
    if curves == fingerprint.of_curves(first):
        return 0
    plan = fingerprint.of_plan(first)
    if curves not in _REGISTERED.setdefault(plan, {}):
        _REGISTERED[plan][curves] = era
        if plan in _TRACED:
            jax.clear_caches()  # an update that is compiled already lacks these curves
            _TRACED.clear()
    return curves


def eras_of(plan: int, first: Era) -> dict[int, Era]:
    _TRACED.add(plan)
    return {0: first, **_REGISTERED.get(plan, {})}


def rows_on(curves: Any, eras: dict[int, Era], names: Sequence[str], step: Any) -> tuple[Rows, Any]:
    """The rows on the curves that the state names, and whether those are known."""
    rows, known = rows_at(eras[0], names, step), curves == 0
    for mark, era in eras.items():
        if mark:
            choose = functools.partial(jnp.where, curves == mark)
            rows = jax.tree.map(choose, rows_at(era, names, step), rows)
            known = known | (curves == mark)
    # Compiled code cannot raise. Rather than train at rates that are known to be wrong, it
    # gives NaN.
    return rows._replace(rates=jnp.where(known, rows.rates, jnp.nan)), known
