"""Carrying a run out on the buffers in which DeepSpeed keeps its own copy of the weights.

ZeRO and half precision refill an optimizer's groups, and call its `step` once for each buffer. So
the engine gets a stock twin. The plan's optimizer keeps the model's tensors and never steps: the
run writes into its groups as ever, and they are copied to the twin's.
"""

from __future__ import annotations

import copy
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor
from torch.optim import Optimizer

from lrplan._errors import PlanError, quote
from lrplan._run import Era
from lrplan.torch._combined import Combined
from lrplan.torch._deepspeed.engine import Engine
from lrplan.torch._deepspeed.meter import BufferMeter
from lrplan.torch._options import INCIDENTAL, OPTION_KEYS, Lamb, ParamGroup
from lrplan.torch._params.parts import RUN_KEY, copy_of, same
from lrplan.torch._step.layout import step_fitted
from lrplan.torch._trial import works_elementwise

if TYPE_CHECKING:
    from lrplan.torch._binding import TorchBinding

_COPIED = ("lr", "weight_decay", *sorted(OPTION_KEYS))
_ELEMENTWISE = {
    getattr(torch.optim, name)
    for name in "Adadelta Adagrad Adam Adamax AdamW NAdam RAdam RMSprop SGD".split()  # noqa: SIM905
}
_WHOLE_TENSORS = "Use ZeRO stage 0 in float32, or shard with FSDP2: both keep tensors whole."


class Buffers(Engine):
    holds_weights = True

    def __init__(self, binding: TorchBinding, lacks_stages: bool, in_lockstep: bool) -> None:
        """`in_lockstep` if the stages of a pipeline reduce their norms group by group."""
        super().__init__(lacks_stages)
        self._binding, groups = binding, binding.groups
        self.names: list[list[str]] = []  # for each of the twin's groups
        self._copied: list[dict[str, Any]] = []
        self._homes: tuple[object, list[int]] = (None, [])
        self._resting: set[int] = set()
        self._stepped = self.is_loading = False
        self.check(binding.controller.era)
        if binding.controller.step and any(groups.optimizer.state.values()):
            raise PlanError(
                "this optimizer has moments, which DeepSpeed would drop as it flattens the weights",
                "Give DeepSpeed a new one, and resume with the engine's load_checkpoint.",
            )
        shares = list(self._shares(in_lockstep))
        self.names = [names for names, _ in shares]
        self._twin = _twin_of(groups.optimizer, binding.stepper.stock, [g for _, g in shares])
        if type(self._twin) not in _ELEMENTWISE and not works_elementwise(self._twin):
            raise _ruled_out(f"{type(self._twin).__name__} needs whole tensors")

    def _shares(self, in_lockstep: bool) -> Iterator[tuple[list[str], ParamGroup]]:
        """Split by what selects a parameter, so that new numbers in the plan need no new split."""
        groups, era = self._binding.groups, self._binding.controller.era
        tensors = dict(groups.named_tensors())
        shares: dict[Any, list[str]] = defaultdict(list)
        for at, names in enumerate(groups.names):
            for name in (name for name in names if tensors[name].requires_grad):
                found = era.resolutions[name]
                depth = found.depth if era.request.plan.layer_decay else None
                shares[at, _experts_of(tensors[name]), found.winners, depth].append(name)
        ordered = list(shares.items())
        if not groups.attached:  # the user's groups keep their order, for a stock checkpoint
            place = {param.name: at for at, param in enumerate(era.model.params)}
            ordered.sort(key=lambda share: place[share[1][0]])
        for (at, experts, *_), names in _evened_out(ordered) if in_lockstep else ordered:
            group = copy_of(groups.optimizer.param_groups[at])
            del group[RUN_KEY]
            group.update({key: list(names) for key in groups.lists & group.keys()})
            group.update({"moe": True, "name": experts} if experts else {})
            yield names, {**group, "params": [tensors[name] for name in names]}

    @contextmanager
    def standing_still(self) -> Iterator[Optimizer]:
        """Gives the twin. In half precision an engine begins with a step on gradients of zero."""
        vars(self._twin)["step"] = lambda: None
        yield self._twin
        del vars(self._twin)["step"]

    def follow(self, wrapper: Any) -> None:
        """From here on, one `step` of the engine's wrapper around the twin is one update."""
        binding = self._binding
        self._twin = twin = wrapper.optimizer  # it builds Adagrad anew
        # So GradScaler skips an update by not calling `step`, rather than inside a fused kernel.
        vars(twin).update(step=self._step_some, _step_supports_amp_scaling=False)
        twin.register_load_state_dict_pre_hook(self._check_loading)
        binding.meter = self._meter = BufferMeter(binding.groups, binding.meter.interval, wrapper)
        update = functools.partial(self._update, wrapper.step)
        vars(wrapper).update(step=update, run=binding.run, _lrplan=binding)
        idle = ("step", "state_dict", "load_state_dict", "add_param_group")
        planned = vars(binding.groups.optimizer)
        planned.update({name: functools.partial(_refuse, name) for name in idle})
        planned["zero_grad"] = twin.zero_grad  # the model's gradients may be half accumulated
        binding.lookout.look_a_last_time(binding.controller.era)
        self.write()

    def check(self, era: Era) -> None:
        super().check(era)
        trained = [group for group in era.groups if not group.user_frozen]
        algorithms = sorted({era.algorithm_of(group.names[0]) for group in trained})
        if any("muon" in algorithm.lower() for algorithm in algorithms):
            raise _ruled_out("Muon needs whole matrices")
        if self._binding.stepper.stock is Combined:
            raise _ruled_out(f"mixed optimizers ({', '.join(algorithms)}) need whole tensors")
        if self._binding.stepper.stock is Lamb or any(group.trust for group in trained):
            raise _ruled_out("trust ratios, as in lars and lamb, need whole tensors")
        if any(getattr(group.optimizer, "rate_in_momentum", False) for group in trained):
            raise _ruled_out("rate_in_momentum needs the model's own tensors")
        for first, *others in self.names:
            for name in others:
                if era.index_of[name] != era.index_of[first]:
                    raise PlanError(
                        f"this would regroup the parameters, but DeepSpeed keeps {quote(first)} "
                        f"and {quote(name)} in one flat buffer, with one rate",
                        "Before deepspeed.initialize, give what you will set apart a rule of its "
                        "own, even one with `lr_mult: 1`.",
                    )

    def _pairs(self) -> list[tuple[ParamGroup, ParamGroup, int]]:
        """Each of the twin's groups, with the plan's that it lies in, and the index of that."""
        groups = self._binding.groups
        if self._homes[0] is not groups.names:
            home = {name: at for at, names in enumerate(groups.names) for name in names}
            self._homes = groups.names, [home[names[0]] for names in self.names]
        ours, pairs = groups.optimizer.param_groups, zip(self.groups, self._homes[1], strict=True)
        return [(theirs, ours[at], at) for theirs, at in pairs]

    @property
    def groups(self) -> list[ParamGroup]:
        return self._twin.param_groups

    def write(self) -> None:
        """What was written to the twin goes the other way first, for the binding to judge."""
        pairs = self._pairs()
        for (theirs, ours, _), copied in zip(pairs, self._copied, strict=False):
            ours.update({k: theirs[k] for k, was in copied.items() if not same(theirs[k], was)})
        self._copied = [
            {key: copy.copy(ours[key]) for key in _COPIED if key in ours} for _, ours, _ in pairs
        ]
        for (theirs, ours, _), copied in zip(pairs, self._copied, strict=True):
            theirs.update(copied)
            theirs.update({} if theirs.get("moe") else {"name": ours["name"]})

    def _update(self, step: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        binding = self._binding
        self.write()
        binding.before_update(has_closure=False)
        self._stepped = False
        try:
            binding.begin(has_closure=False)
            self.write()
            resting = set(binding.groups.resting)
            self._resting = {id(theirs) for theirs, _, at in self._pairs() if at in resting}
            return step(*arguments, **keywords)
        finally:
            binding.end(self._stepped)  # after an overflow it has not stepped the twin
            binding.after_update()

    def _step_some(self, *arguments: Any, **keywords: Any) -> Any:
        """The twin's `step`. DeepSpeed shows it some buffers, and the frozen ones are left out."""
        twin, shown = self._twin, self._twin.param_groups
        self._stepped = True
        try:
            twin.param_groups = [g for g in shown if g["params"] and id(g) not in self._resting]
            step = functools.partial(type(twin).step, twin, *arguments, **keywords)
            with self._meter.around([buffer for group in shown for buffer in group["params"]]):
                return step_fitted(twin, step) if twin.param_groups else None
        finally:
            twin.param_groups = shown

    def _check_loading(self, *_: Any) -> None:
        if not self.is_loading:
            _refuse("load_state_dict")

    def take_back(self, before: Sequence[ParamGroup], edited: Sequence[str]) -> None:
        """A load has put the saved groups' options in the twin. Only the user's edits stay."""
        for (theirs, ours, _), was in zip(self._pairs(), before, strict=True):
            ours.update({key: theirs[key] for key in edited if key in theirs})
            theirs.update({key: was[key] for key in was.keys() & {*INCIDENTAL, "name"}})
            theirs["moe"] = was.get("moe", False)
        self._copied = []
        for state in self._twin.state.values():
            if "step" in state:  # from a universal checkpoint, all would count up one tensor
                state["step"] = copy.deepcopy(state["step"])


def _evened_out(shares: list[tuple[Any, list[str]]]) -> Iterator[tuple[Any, list[str]]]:
    """Split until every rank has as many, or the stages would wait for each other for ever."""
    every: list[Any] = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(every, (len(shares), sum(len(n) for _, n in shares)))
    most, fewest = max(count for count, _ in every), min(tensors for _, tensors in every)
    if fewest < most:
        raise PlanError(
            f"ZeRO needs as many groups in every stage, but one has {most} and another has only "
            f"{fewest} tensors",
            "Use ZeRO stage 0, divide the layers more evenly, or use fewer rules.",
        )
    lacking = most - len(shares)
    for key, names in shares:
        cuts = min(lacking, len(names) - 1)
        lacking -= cuts
        yield from ((key, [name]) for name in names[:cuts])
        yield key, names[cuts:]


def _twin_of(planned: Optimizer, stock: Any, groups: list[ParamGroup]) -> Optimizer:
    twin: Optimizer = object.__new__(stock)
    vars(twin).update({key: value for key, value in vars(planned).items() if key != "_lrplan"})
    vars(twin).update(param_groups=groups, state=defaultdict(dict))
    return twin


def _experts_of(tensor: Tensor) -> str | None:
    """The ranks that share it, if it is in one of DeepSpeed's experts. ZeRO wants those apart."""
    return None if getattr(tensor, "allreduce", True) else vars(tensor)["group_name"]


def _ruled_out(reason: str) -> PlanError:
    return PlanError(f"{reason}, and DeepSpeed updates buffers of its own instead", _WHOLE_TENSORS)


def _refuse(method: str, *_: Any, **__: Any) -> NoReturn:
    raise PlanError(
        f"DeepSpeed has taken this optimizer's weights and moments, so `{method}` cannot be used",
        "Use the engine's step, save_checkpoint and load_checkpoint. To regroup or add parameters, "
        "build another optimizer and engine.",
    )
