"""Caffe2's `build_lr`. Its counter is `iter_val + 1` at the first update."""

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
    """Caffe2's `build_lr`, as a plan's `lr`.

    The counter `t` is `iter_val + 1` at the first update. An argument that the policy does not use
    brings a warning.

    Args:
        base_learning_rate: The rate that the policy multiplies.
        policy: The shape of the multiplier: `fixed`, `step`, `exp`, `inv` or `poly`, which are
            Caffe's; or `gate`, `linearWarmup`, `constantWarmup`, `pieceWarmup`, `alter`, `hill`,
            `slope`, `cyclical`, `cosine`, `constantThenLinearWarmup`, `compositeCyclical`,
            `compositeCosine` or `composite`.
        iter_val: The counter before the first update.
        stepsize: The updates between the drops of `step`, or in half a cycle of `cyclical`.
        gamma: The factor of `step` and `exp`, or the steepness of `inv` and `hill`: `(1 + gamma
            t)^-power`.
        power: The exponent of `inv`, `poly` and `hill`.
        max_iter: The count at which `poly` reaches 0.
        num_iter: The count at which `gate` switches, or the warmup of `linearWarmup`,
            `constantWarmup` and `hill` ends.
        start_multiplier: The multiplier from which `linearWarmup` and `hill` rise to 1.
        end_multiplier: The floor of `hill` after its warmup.
        multiplier: The multiplier of `constantWarmup` before `num_iter`.
        multiplier_1: The first multiplier of `gate` (by default 1) or `slope` (by default 0).
        multiplier_2: The second multiplier of `gate` (by default 1) or `slope` (by default 0).
        num_iter_1: The count at which `slope` leaves `multiplier_1`.
        num_iter_2: The count at which `slope` reaches `multiplier_2`.
        m1: The multiplier of `pieceWarmup` before `n1`.
        m2: The multiplier of `pieceWarmup` from `n1` until `n2`.
        m3: The multiplier of `pieceWarmup` from `n2` on.
        n1: The count at which `pieceWarmup` goes from `m1` to `m2`.
        n2: The count at which `pieceWarmup` goes from `m2` to `m3`.
        active_period: The updates in each cycle of `alter` with a multiplier of 1.
        inactive_period: The updates in each cycle of `alter` with a multiplier of 0.
        active_first: Whether a cycle of `alter` begins with its active period.
        max_lr: The top rate of `cyclical` (by default 0.005), or the top multiplier of `cosine` (by
            default 0.5).
        decay: How many times as high each swing of `cyclical` is as the one before.
        min_lr: The multiplier at the end of a cycle of `cosine`.
        period: The updates in the first cycle of `cosine`.
        t_mult: How many times as long each cycle of `cosine` is as the one before.
        lr_shrink: How many times as high each cycle of `cosine` is as the one before.
        start_warmup_multiplier: The multiplier at which `constantThenLinearWarmup`,
            `compositeCyclical` and `compositeCosine` begin.
        constant_warmup_num_iter: The updates for which `start_warmup_multiplier` holds.
        linear_warmup_num_iter: The updates in which `start_warmup_multiplier` then rises to 1.
        cyclical_max_lr: In `compositeCyclical`, what `max_lr` is in `cyclical`.
        cyclical_step_size: In `compositeCyclical`, what `stepsize` is in `cyclical`.
        cyclical_decay: In `compositeCyclical`, what `decay` is in `cyclical`.
        cosine_min_lr: In `compositeCosine`, what `min_lr` is in `cosine`.
        cosine_max_lr: In `compositeCosine`, what `max_lr` is in `cosine`.
        cosine_period: In `compositeCosine`, what `period` is in `cosine`.
        cosine_t_mult: In `compositeCosine`, what `t_mult` is in `cosine`.
        cosine_lr_shrink: In `compositeCosine`, what `lr_shrink` is in `cosine`.
        sub_policy_num_iters: The updates in each piece of `composite`. The last piece never ends.
        sub_policies: The pieces of `composite`. Write them as Caffe2 does, one key for each
            argument of each piece: `sub_policy_0_policy`, `sub_policy_0_gamma` and so on, with
            `sub_policy_0_lr_scale` for a factor on the piece.
        length: How long it lasts, if other phases follow it. The original has no such argument.

    Raises:
        PlanError: If an argument is missing, unknown or out of range, or the rate would become
            negative or NaN.

    Examples:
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
