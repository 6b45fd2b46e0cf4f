"""Making one optimizer of several that the user built."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch.optim import Optimizer

from lrplan._errors import PlanError
from lrplan.torch._checks import check_attachable
from lrplan.torch._combined import Combined
from lrplan.torch._options import MEMBER_KEY, algorithm_of
from lrplan.torch._trial import Conduct
from lrplan.torch._wrappers import to_govern

_ALONE = "Attach it on its own. Runs on one model may share a plan."


@contextmanager
def combining(optimizers: Sequence[Optimizer]) -> Iterator[tuple[Combined, Conduct]]:
    """If the block raises, the optimizers are left as they were."""
    if not optimizers or not all(hasattr(each, "param_groups") for each in optimizers):
        raise PlanError("this is no optimizer, and no list of them", "Pass [muon, adamw].")
    _check_apart(optimizers)
    members: dict[str, Optimizer] = {}
    conducts = {}
    for optimizer in optimizers:
        kind = type(optimizer).__name__
        if to_govern(optimizer) is not optimizer:
            raise PlanError(f"{kind} is a wrapper, and cannot be one of several", _ALONE)
        conduct = check_attachable(optimizer)
        if conduct.prepares_closure or isinstance(optimizer, torch.optim.LBFGS):
            reason = f"{kind} calls the closure itself, which would change the others' gradients"
            raise PlanError(reason, _ALONE)
        label = algorithm_of(optimizer)
        label += f"/{len(members) + 1}" if label in members else ""
        members[label], conducts[label] = optimizer, conduct
    combined = Combined(members, [group for each in optimizers for group in each.param_groups])
    try:
        for label, member in members.items():
            combined.take_back(label)
            for group in member.param_groups:
                group[MEMBER_KEY] = label
        yield combined, Conduct.of_several(conducts)
    except BaseException:
        for group in combined.param_groups:
            group.pop(MEMBER_KEY, None)
        raise
    for member in optimizers:
        vars(member)["step"] = _step_alone


def _check_apart(optimizers: Sequence[Optimizer]) -> None:
    holder: dict[int, int] = {}
    for place, optimizer in enumerate(optimizers):
        for tensor in (tensor for group in optimizer.param_groups for tensor in group["params"]):
            if (first := holder.setdefault(id(tensor), place)) != place:
                raise PlanError(
                    f"optimizers {first + 1} and {place + 1} both hold a tensor of the shape "
                    f"{tuple(tensor.shape)}, which would be updated twice",
                    "Give each parameter to one of them.",
                )


def _step_alone(*arguments: Any, **keywords: Any) -> NoReturn:
    raise PlanError(
        "this optimizer was attached together with others, and its own `step` would not be counted",
        "Call `step` once, on the optimizer that `attach` returned.",
    )
