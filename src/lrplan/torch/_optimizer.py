"""The subclass that puts any optimizer class under a run."""

import abc
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from lrplan._checkpoints import old_pickles
from lrplan._errors import PlanError
from lrplan._plan.plan import Plan, PlanWithoutLr
from lrplan._plan.rule import Rule
from lrplan._record import allow_weights_only
from lrplan._run import Binding, Run
from lrplan._schedules.phase import PHASES, is_ours
from lrplan.torch._binding import TorchBinding
from lrplan.torch._checkpoints import loading, saving
from lrplan.torch._deepspeed.handover import expect_engines
from lrplan.torch._joining import join
from lrplan.torch._params.claims import Claim

# For those that were defined before torch was imported.
allow_weights_only(
    Plan, PlanWithoutLr, Rule, *filter(lambda phase: not is_ours(phase), PHASES.values())
)


class PlannedOptimizer(Optimizer, metaclass=abc.ABCMeta):
    """Its members stand before the stock class's. Hooks would not survive a deepcopy."""

    _lrplan: TorchBinding
    # So GradScaler skips an update by not calling `step`, rather than inside a fused kernel.
    _step_supports_amp_scaling = False

    @property
    def run(self) -> Run:
        """The run that decides this optimizer's rates."""
        return self._lrplan.run

    def step(self, closure: Callable[[], Any] | None = None, *more: Any, **keywords: Any) -> Any:
        binding, stepper = self._lrplan, self._lrplan.stepper
        loss, arguments = None, [None] if more else list[Any]()
        if has_closure := closure is not None and stepper.needs_closure:
            arguments = [_evaluating(binding, closure, [])]
        elif closure is not None:
            with torch.enable_grad():
                loss = closure()
            if stepper.is_third_party:
                arguments = [_evaluating(binding, closure, [loss])]
        if not _before_update(binding, has_closure):
            return loss
        try:
            update = _update if stepper.runs_its_own_hooks else _update_between_hooks
            result = update(self, *arguments, *more, **keywords)
        finally:
            _after_update(binding)
        return loss if result is None else result

    step.hooked = True  # type: ignore[attr-defined]  # or torch would run the hooks once more

    def zero_grad(self, *arguments: Any, **keywords: Any) -> None:
        self._lrplan.freezer.hide_gradients()
        self._lrplan.stepper.stock.zero_grad(self, *arguments, **keywords)
        self._lrplan.freezer.restore_gradients()

    def state_dict(self) -> dict[str, Any]:
        """The stock state, with the run and the parameters' names beside it."""
        with self._lrplan.groups.all_shown():
            return saving.save(self._lrplan.checkpointer, self.run)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take moments and progress from the checkpoint, by name, and rates from the plan."""
        self._lrplan.follow_model()
        loading.load(self._lrplan.checkpointer, self.run, state_dict)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Let named parameters join the plan, which decides their settings."""
        join(self._lrplan, param_group)

    def __bool__(self) -> bool:
        expect_engines()  # the first thing that an engine asks, if DeepSpeed was imported since
        return True

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        stock = self._lrplan.stepper.stock
        return _blank, (stock,), {**stock.__getstate__(self), "_lrplan": self._lrplan.pickled()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        stock = type(self).__bases__[0]
        stock.__setstate__(self, state)  # type: ignore[attr-defined]  # load_state_dict calls it too
        if (data := state.get("_lrplan")) is not None:
            data = data if isinstance(data, dict) else old_pickles.of_torch_binding(data)
            govern(TorchBinding.unpickled(data, self, stock))


# A compiled step would otherwise be traced again for every new count.
_before_update, _begin, _end, _after_update = (
    torch.compiler.disable(getattr(TorchBinding, name))  # type: ignore[no-untyped-call]
    for name in ("before_update", "begin", "end", "after_update")
)


def _update(optimizer: PlannedOptimizer, *arguments: Any, **keywords: Any) -> Any:
    binding = optimizer._lrplan
    _begin(binding, binding.stepper.needs_closure and bool(arguments))
    try:
        result = binding.stepper.update(*arguments, **keywords)
        _end(binding, True)
    except BaseException:
        _end(binding, False)
        raise
    return result


# So a hook finds the run and the groups whole, and the update is counted whatever the hook does.
_update_between_hooks = Optimizer.profile_hook_step(_update)


def _evaluating(binding: TorchBinding, closure: Any, done: list[Any]) -> Callable[[], Any]:
    """For an optimizer that calls the closure itself. `done` has the loss of a call made for it."""

    def evaluate() -> Any:
        if done:
            return done.pop()
        with binding.groups.all_shown():
            result = closure()
            binding.freezer.drop_gradients(binding.controller.era, binding.controller.step)
        return result

    return evaluate


@functools.cache
def _planned(stock: Any) -> type:
    # One base only: Python changes an object's class only to one that is laid out the same.
    members = {k: v for k, v in vars(PlannedOptimizer).items() if not k.startswith(("__a", "_abc"))}
    planned = type(stock)(stock.__name__, (stock,), {**members, "__module__": "lrplan.torch"})
    return PlannedOptimizer.register(planned)


def _blank(stock: type) -> Any:
    return object.__new__(_planned(stock))


def govern(binding: TorchBinding) -> PlannedOptimizer:
    optimizer: Any = binding.groups.optimizer
    vars(optimizer).pop("_step_supports_amp_scaling", None)
    optimizer.__class__ = _planned(binding.stepper.stock)
    optimizer._lrplan = binding.controller.binding = binding
    ending = binding.freezer.claim, weakref.ref(binding)
    weakref.finalize(optimizer, _let_go, *ending).atexit = False
    binding.rewrite()
    binding.lookout.await_first_step(binding.count)
    expect_engines()
    return optimizer  # type: ignore[no-any-return]


def _let_go(claim: Claim, binding: Callable[[], TorchBinding | None]) -> None:
    """The optimizer is gone. A run that was kept goes on as one without a framework."""
    claim.release()
    if kept := binding():
        kept.controller.binding = Binding()


def binding_of(optimizer: Any) -> TorchBinding:
    inner = optimizer
    for _ in range(10):
        if isinstance(binding := getattr(inner, "_lrplan", None), TorchBinding):
            return binding
        inner = getattr(inner, "optimizer", None)
    raise PlanError(
        f"this {type(optimizer).__name__} obeys no plan",
        "Build it with lrplan.torch.optimizer, or pass it to lrplan.torch.attach.",
    )


def run_of(optimizer: Any) -> Run:
    """An optimizer's run, also through Accelerate's and Lightning's wrappers.

    Args:
        optimizer: One that `optimizer` or `attach` gave, or a wrapper around it.

    Raises:
        PlanError: If it obeys no plan.
    """
    return binding_of(optimizer).run
