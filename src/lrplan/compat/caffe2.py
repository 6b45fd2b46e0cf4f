"""Caffe2's `build_lr`. Its counter is `iter_val + 1` at the first update."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable
from typing import Any

from lrplan._errors import PlanError, some, warn, within
from lrplan._record import Count, NonNegative, PositiveCount, Real
from lrplan._schedules.curves import Curve, Pieces, scaled
from lrplan._schedules.phase import Phase
from lrplan.compat._caffe2_policies import POLICIES, Arguments
from lrplan.compat._recipe import Recipe, choose

__all__ = ["build_lr"]

_OF_A_PIECE = re.compile(r"sub_policy_(\d{1,3})_(.+)")


class _Piece(Arguments):
    policy: str
    lr_scale: Real = 1.0


class _BuildLr(Recipe, Arguments, called="caffe2.build_lr"):
    """`build_lr(base_learning_rate, policy="fixed", iter_val=0, **arguments)`.

    >>> rate = schedule(build_lr(0.1, "step", stepsize=10, gamma=0.5))
    >>> rate(8), rate(9)
    (0.1, 0.05)
    """

    base_learning_rate: NonNegative
    iter_val: Count = 0
    sub_policy_num_iters: tuple[PositiveCount, ...] = ()
    sub_policies: tuple[_Piece, ...] = ()  # gathered from the keys sub_policy_0_policy and so on

    _positional = ("base_learning_rate", "policy", "iter_val")

    def __init__(self, /, *values: Any, **keys: Any) -> None:
        pieces: dict[int, dict[str, Any]] = {}
        for key in list(keys):
            if found := _OF_A_PIECE.fullmatch(key):
                pieces.setdefault(int(found[1]), {})[found[2]] = keys.pop(key)
        for index in range(max(pieces, default=-1) + 1):
            try:
                keys.setdefault("sub_policies", []).append(_Piece(**pieces.get(index, {})))
            except PlanError as mistake:
                mistake._path = (self._name, f"sub_policy_{index}_{mistake._path[0]}")
                raise
        super().__init__(*values, **keys)
        for arguments in (self, *self.sub_policies):
            _report_unused(arguments)

    def _written(self) -> dict[str, Any]:
        written = super()._written()
        for index, piece in enumerate(written.pop("sub_policies", ())):
            written.update({f"sub_policy_{index}_{k}": v for k, v in piece._written().items()})
        return written

    def _absolute_rate(self) -> float:
        return self.base_learning_rate

    def _first_count(self) -> int:
        return self.iter_val + 1

    def _curve(self) -> Curve:
        base = self.base_learning_rate
        if self.policy != "composite":
            build, _ = choose({**POLICIES, "composite": None}, self.policy, "policy")
            return scaled(build(self, base), base)
        lengths = self.sub_policy_num_iters
        if not lengths or len(lengths) != len(self.sub_policies):
            raise PlanError(
                f"has {len(lengths)} lengths for {len(self.sub_policies)} pieces",
                "Give one length for each of sub_policy_0_policy, sub_policy_1_policy and so on.",
                ("sub_policy_num_iters",),
            )
        curves = []
        for index, piece in enumerate(self.sub_policies):
            with within(f"sub_policy_{index}"):
                build, _ = choose(POLICIES, piece.policy, "policy")
                curves.append(scaled(build(piece, base), base * piece.lr_scale))
        return Pieces(tuple(end + 1 for end in itertools.accumulate(lengths[:-1])), tuple(curves))


def _report_unused(arguments: Arguments) -> None:
    used = POLICIES[arguments.policy][1].split() if arguments.policy in POLICIES else []
    unused = arguments.model_fields_set & {*Arguments.model_fields} - {"policy", *used}
    if arguments.policy != "composite":
        unused |= arguments.model_fields_set & {"sub_policy_num_iters", "sub_policies"}
    if unused:
        warn(f"caffe2.build_lr: the policy {arguments.policy} does not use {some(sorted(unused))}")


build_lr: Callable[..., Phase] = _BuildLr
