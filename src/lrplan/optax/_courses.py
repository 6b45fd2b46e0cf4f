"""The courses that a plan's curves take in this process.

Curves are compiled into the update, not kept in the state, where a restore would bring old ones
back. But a restart, `continue`, a blend or a new batch size gives a plan's curves another course
than they have from update 0. `resume` registers that course here, and the state names it.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from lrplan._record import spell
from lrplan._run.era import Era
from lrplan._run.rows import Rows, digest, fingerprint, rows_at

_REGISTERED: dict[int, dict[int, Era]] = {}
_TRACED: set[int] = set()


def plan_mark(first: Era) -> int:
    brief = first.brief
    rest = {key: spell(value) for key, value in brief.curves().items()}
    return digest((fingerprint(first), rest, spell(brief.total), spell(brief.units)))


def register(first: Era, era: Era) -> int:
    """The mark of the era's course: 0 if it is the one that the plan takes anyway."""
    course = fingerprint(era)
    if course == fingerprint(first):
        return 0
    plan = plan_mark(first)
    if course not in _REGISTERED.setdefault(plan, {}):
        _REGISTERED[plan][course] = era
        if plan in _TRACED:
            jax.clear_caches()  # an update that is compiled already lacks this course
            _TRACED.clear()
    return course


def eras_of(plan: int, first: Era) -> dict[int, Era]:
    _TRACED.add(plan)
    return {0: first, **_REGISTERED.get(plan, {})}


def rows_on(course: Any, eras: dict[int, Era], names: Sequence[str], step: Any) -> tuple[Rows, Any]:
    """The rows on the course that the state names, and whether that course is known."""
    rows, known = rows_at(eras[0], names, step), course == 0
    for mark, era in eras.items():
        if mark:
            choose = functools.partial(jnp.where, course == mark)
            rows, known = (
                jax.tree.map(choose, rows_at(era, names, step), rows),
                known | (course == mark),
            )
    # Compiled code cannot raise. Rather than train at rates that are known to be wrong, it
    # gives NaN.
    return rows._replace(rates=jnp.where(known, rows.rates, jnp.nan)), known
