"""Finding out how a third-party class treats its groups, by trying a twin of it on scratch tensors.

Two trials that differ only in the rates of their last update show whose rate moves what. That
assumes nothing of the algorithm, not even that a step is proportional to its rate.
"""

import contextlib
import copy
import io
import itertools
import math
import random
import sys
import warnings
from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode

from lrplan.torch._options import is_third_party, without_hooks
from lrplan.torch._ranks import has_several_ranks, local

_RATE, _SIDE = 0.01, 4  # of the scratch tensors
_FEWEST_MOVES, _MOST_UPDATES = 3, 16  # some classes only watch their first gradients
_DTYPES = (torch.float64, torch.float32)  # the first shows the smallest steps
_GRADIENTS = ("plain", "second-order", "sparse")  # a class may run with only one kind


class Conduct(NamedTuple):
    doubt: str = ""  # why it could not be tried
    has_step: bool = True
    keeps_rates: bool = True  # as opposed to writing its own into the groups
    follows_schedule: bool = True
    rates_by_group: bool = True
    takes_new_groups: bool = True
    prepares_closure: bool = False  # it moves weights or clears gradients before it calls one
    reads: tuple[str, ...] = ()  # the keys that its step looks up in a group
    members: Mapping[str, tuple[Any, ...]] = {}  # of several that were attached, each one's

    @classmethod
    def of_several(cls, conducts: Mapping[str, "Conduct"]) -> "Conduct":
        return cls(
            follows_schedule=all(each.follows_schedule for each in conducts.values()),
            rates_by_group=all(each.rates_by_group for each in conducts.values()),
            reads=tuple({key: None for each in conducts.values() for key in each.reads}),
            members={label: tuple(each) for label, each in conducts.items()},  # plain, for pickles
        )


def conduct_of(optimizer: Optimizer) -> Conduct:
    """It leaves the optimizer, its tensors and the random streams as they are."""
    if not is_third_party(type(optimizer)):
        return Conduct()
    failures = []
    for setting in itertools.product((False, True), _GRADIENTS, _DTYPES):
        try:
            return _Trials(optimizer, *setting).conduct()
        except Exception as error:  # whatever the class raises
            failures.append(error)
            if isinstance(error, _Inconclusive):
                break
    if all(isinstance(error, NotImplementedError) and not error.args for error in failures):
        return Conduct(has_step=False)
    return Conduct(doubt=f"{type(failures[0]).__name__.strip('_')}: {failures[0]}"[:200])


def works_elementwise(optimizer: Optimizer) -> bool:
    """Whether it was seen to move a matrix as it moves the same numbers in two flat pieces."""
    for on_the_cpu in (False, True):  # a class made for offloading runs only there
        with contextlib.suppress(Exception):  # whatever the class raises
            trials = _Trials(optimizer, False, "plain", torch.float32)
            whole = trials.moves_as([(4, 4)], on_the_cpu)
            return bool(whole.any()) and not _differ(
                whole, trials.moves_as([(4,), (12,)], on_the_cpu)
            )
    return False


class _Inconclusive(Exception):
    """The class ran, so another setting would not help."""


class _Group(dict[str, Any]):
    reads: set[str]

    def __getitem__(self, key: str) -> Any:
        self.reads.add(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self.reads.add(key)
        return super().get(key, default)


class _Trials:
    def __init__(
        self, optimizer: Optimizer, with_state: bool, gradients: str, dtype: torch.dtype
    ) -> None:
        self._dtype = dtype
        self._optimizer, self._with_state, self._gradients = optimizer, with_state, gradients
        # A finalizer could free what the twin shares with the user's optimizer.
        stock: Any = type(optimizer)
        self._class = type(stock)(stock.__name__, (stock,), {"__del__": lambda self: None})
        self._step = without_hooks(stock.step)
        self._updates = 0  # as many as the first trial needs for all tensors to move
        self._reads: set[str] = set()
        self._keeps_rates, self._prepares_closure, self._draws = True, False, False

    def conduct(self) -> Conduct:
        count = len(self._optimizer.param_groups)
        usual = self._moves([1.0] * count)
        if not any(move.any() for move in usual) or not all(m.isfinite().all() for m in usual):
            raise _Inconclusive("the weights did not move, or not by finite amounts")
        if any(map(_differ, usual, self._moves([1.0] * count))):
            raise _Inconclusive("two equal trials ended differently")
        follows = self._obeys([0.5] * count, usual, but_idle=True)
        more = self._moves_if_it_runs([1.0] * (count + 1))
        # The added group repeats the first. Only chance, in a class that draws, sets them apart.
        ratio = float(more[-1].norm() / more[0].norm()) if more else 0.0
        takes_new = ratio > 0 if self._draws else 0.75 < ratio < 1.33
        usual = more if takes_new else usual
        halves = ([0.5 if at % 2 == odd else 1.0 for at in range(len(usual))] for odd in (0, 1))
        return Conduct(
            keeps_rates=self._keeps_rates,
            follows_schedule=follows,
            rates_by_group=all(self._obeys(factors, usual) for factors in halves),
            takes_new_groups=takes_new,
            prepares_closure=self._prepares_closure,
            reads=tuple(sorted(map(str, self._reads))),
        )

    def moves_as(self, shapes: list[tuple[int, ...]], on_the_cpu: bool) -> Tensor:
        """How the same 16 numbers in each group move, when held in tensors of these shapes."""
        twin, samples = self._twin(len(self._optimizer.param_groups))
        start = _noise(torch.empty(16, device="cpu" if on_the_cpu else samples[0].device), -1)

        def cut(numbers: Tensor) -> list[Tensor]:
            pieces = numbers.split([math.prod(shape) for shape in shapes])  # type: ignore[no-untyped-call]
            return [piece.view(shape).clone() for piece, shape in zip(pieces, shapes, strict=True)]

        for group in twin.param_groups:
            group.update(params=list(map(nn.Parameter, cut(start))), lr=_RATE)
        with _sealed(start.device):
            for update in range(_MOST_UPDATES):
                for group in twin.param_groups:
                    for weight, grad in zip(
                        group["params"], cut(_noise(start, update)), strict=True
                    ):
                        weight.grad = grad
                self._step(twin)
        ends = [
            weight.detach().flatten() for group in twin.param_groups for weight in group["params"]
        ]
        return torch.cat(ends).view(-1, 16) - start

    def _obeys(self, factors: list[float], usual: list[Tensor], but_idle: bool = False) -> bool:
        """Whether just those tensors move otherwise whose rate is another."""
        moves = self._moves_if_it_runs(factors)
        return bool(moves) and all(
            _differ(move, was) == (factor != 1) or (but_idle and not was.any())
            for move, was, factor in zip(moves, usual, factors, strict=True)
        )

    def _moves_if_it_runs(self, factors: list[float]) -> list[Tensor]:
        try:
            return self._moves(factors)
        except Exception:  # as from a class that allows one rate only
            return []

    def _moves(self, factors: list[float]) -> list[Tensor]:
        """How the last update moves each group's tensor, with its rate times the group's factor."""
        twin, weights = self._twin(len(factors))
        groups, moved = list(twin.param_groups), 0
        with _sealed(weights[0].device):
            stream = torch.get_rng_state()
            getattr(twin, "train", lambda: None)()  # schedule-free classes step only then
            for update in range(1, (self._updates or _MOST_UPDATES) + 1):
                rates = [_RATE * (f if update == self._updates else 1) for f in factors]
                for group, rate in zip(groups, rates, strict=True):
                    was = group["lr"]
                    group["lr"] = was.new_tensor(rate) if isinstance(was, Tensor) else rate
                given = [float(group["lr"]) for group in groups]
                moves = self._update(twin, weights, update)
                self._keeps_rates &= given == [float(group["lr"]) for group in groups]
                moved += all(map(torch.any, moves))
                if not self._updates and moved == _FEWEST_MOVES:
                    break
            self._draws |= not torch.equal(stream, torch.get_rng_state())
        self._updates = update
        return moves

    def _update(self, twin: Any, weights: list[Tensor], update: int) -> list[Tensor]:
        before = [weight.detach().clone() for weight in weights]
        calls = []

        def closure() -> Tensor:
            kept = zip(weights, before, strict=True)
            calls.append(all(w.grad is not None and torch.equal(w, was) for w, was in kept))
            return self._backward(weights, update)

        self._backward(weights, update)
        try:
            self._step(twin, closure)
        except TypeError:
            if calls:
                raise
            self._step(twin)  # it takes no closure
        self._prepares_closure |= calls[:1] == [False]
        return [weight.detach() - was for weight, was in zip(weights, before, strict=True)]

    @torch.enable_grad()
    def _backward(self, weights: list[Tensor], update: int) -> Tensor:
        targets = (_noise(weight, 0) + 0.1 * _noise(weight, update) for weight in weights)
        losses = [(w - target).square().sum() for w, target in zip(weights, targets, strict=True)]
        loss = torch.stack([each.to(losses[0].device) for each in losses]).sum()
        grads = torch.autograd.grad(loss, weights, create_graph=self._gradients == "second-order")
        for weight, grad in zip(weights, grads, strict=True):
            weight.grad = grad.to_sparse(1) if self._gradients == "sparse" else grad
        return loss

    def _twin(self, count: int) -> tuple[Any, list[Tensor]]:
        """A copy with `count` groups of one small tensor. One that is added repeats the first."""
        real, twin = self._optimizer, object.__new__(self._class)
        groups: list[_Group] = []
        state: dict[Any, Any] = defaultdict(dict)
        memo: dict[int, Any] = {id(heavy): None for heavy in _heavy_in(_attributes(real), 4)}
        # A compiled extension cannot be copied.
        memo |= {id(each): each for each in vars(real).values() if isinstance(each, ModuleType)}
        memo |= {id(real): twin, id(real.param_groups): groups, id(real.state): state}
        filled = [group for group in real.param_groups if group["params"]]
        weights = []
        for source in [*real.param_groups, filled[0]][:count]:
            sample = max(source["params"] or filled[0]["params"], key=torch.Tensor.dim)
            weights.append(weight := _scratch(sample, self._dtype))
            groups.append(group := _Group(params=[weight]))
            group.reads = self._reads
            for each in (*source["params"], source):
                memo.setdefault(id(each), group if each is source else weight)
            if self._with_state:
                state[weight] = _cropped(real.state.get(sample, {}), sample, weight)
        for group, source in zip(groups, [*real.param_groups, filled[0]], strict=False):
            options = {key: value for key, value in source.items() if key != "params"}
            group.update(copy.deepcopy(options, dict(memo) if source is filled[0] else memo))
            if "weight_decay" in group:
                group["weight_decay"] = 0.0  # or a rate that reaches only the decay would pass
        shared = {key: value for key, value in real.state.items() if not isinstance(key, Tensor)}
        state.update(copy.deepcopy(shared, memo))
        vars(twin).update(copy.deepcopy(_attributes(real), memo))
        vars(twin).update({key: OrderedDict() for key in vars(real) if key.endswith("_hooks")})
        vars(twin).update(param_groups=groups, state=state)
        return twin, weights


def _attributes(optimizer: Optimizer) -> dict[str, Any]:
    ours = ("param_groups", "state")
    return {k: v for k, v in vars(optimizer).items() if k not in ours and not k.endswith("_hooks")}


def _heavy_in(value: Any, depth: int) -> Iterator[Any]:
    """Models and large tensors, which a twin must neither copy nor share."""
    if isinstance(value, nn.Module) or (isinstance(value, Tensor) and value.numel() > 1024):
        yield value
    elif depth and not callable(value):
        value = value if isinstance(value, Mapping) else getattr(value, "__dict__", value)
        inside = [*value, *value.values()] if isinstance(value, Mapping) else value
        for each in inside if isinstance(inside, list | tuple | set) else ():
            yield from _heavy_in(each, depth - 1)


def _scratch(sample: Tensor, dtype: torch.dtype) -> Tensor:
    shape = [min(max(side, 1), _SIDE) for side in sample.shape]
    weight = torch.empty(shape, dtype=dtype, device="cpu" if sample.is_meta else sample.device)
    scratch = nn.Parameter(0.03 * _noise(weight, -1))
    vars(scratch).update(
        {k: v for k, v in vars(sample).items() if isinstance(v, str | float | int)}
    )
    return scratch


def _cropped(state: Mapping[str, Any], sample: Tensor, weight: Tensor) -> dict[str, Any]:
    """For a class that makes its state as it is built."""
    corner = tuple(map(slice, weight.shape))
    return {
        key: local(value)[corner].to(weight.dtype if value.is_floating_point() else None, copy=True)
        if isinstance(value, Tensor) and value.shape == sample.shape
        else copy.deepcopy(value)
        for key, value in state.items()
    }


def _noise(like: Tensor, seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed + 1)
    return torch.randn(like.shape, generator=generator, dtype=like.dtype, device="cpu").to(like)


def _differ(one: Tensor, other: Tensor) -> bool:
    return not bool((one - other).norm() <= 1e-4 * other.norm())


class _NoCollectives(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """A trial must not wait for ranks whose own may have failed."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if "c10d" in func.namespace:
            raise RuntimeError("its step talks to other ranks")
        return func(*args, **kwargs or {})


@contextlib.contextmanager
def _sealed(device: torch.device) -> Iterator[None]:
    """Nothing is printed, and every random stream ends where it began."""
    with contextlib.ExitStack() as stack:
        devices = [] if device.type == "cpu" else [device]
        stack.enter_context(torch.random.fork_rng(devices, device_type=device.type))
        stack.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):
            stack.callback(numpy.random.set_state, numpy.random.get_state())
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        if has_several_ranks():
            stack.enter_context(_NoCollectives())  # type: ignore[no-untyped-call]
        yield
