"""The run within an engine's checkpoint, as part of its `client_state`.

DeepSpeed loads buffers by position, and pads or cuts those that do not fit. So a checkpoint whose
buffers hold other parameters must be refused, or it would scramble the weights themselves.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import json
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from lrplan._checkpoints.state import damaged, restore
from lrplan._errors import PlanError, quote, warn
from lrplan._run import Change, announce
from lrplan.torch._checkpoints import stock
from lrplan.torch._deepspeed.buffers import Buffers
from lrplan.torch._options import key_of
from lrplan.torch._params.parts import RUN_KEY

if TYPE_CHECKING:
    from lrplan.torch._binding import TorchBinding

_AFRESH = (
    "Or load only the weights, before deepspeed.initialize; the checkpoint's zero_to_fp32.py "
    "gathers them."
)


class Checkpoints:
    def __init__(self, engine: Any, binding: TorchBinding, buffers: Buffers | None) -> None:
        """Without `buffers`, the engine saves and loads the plan's optimizer itself."""
        self._engine, self._binding, self._buffers = engine, binding, buffers
        engine.save_checkpoint = _around(engine.save_checkpoint, self._save)
        engine.load_checkpoint = _around(engine.load_checkpoint, self._load)

    def _save(self, save: Callable[..., Any], asked: dict[str, Any]) -> Any:
        groups = self._binding.groups
        record: dict[str, Any] = {"run": self._binding.run.state_dict()}
        if self._buffers:
            self._buffers.write()
            groups.notice_edits()
            record |= {"buffers": self._buffers.names, "edited": sorted(groups.edited)}
        state = {**(asked["client_state"] or {}), RUN_KEY: json.dumps(record)}
        return save(**{**asked, "client_state": state})

    def _load(self, load: Callable[..., Any], asked: dict[str, Any]) -> Any:
        engine, buffers = self._engine, self._buffers
        loading = _Load(engine, self._binding, buffers, asked)

        def load_weights(checkpoint: Mapping[str, Any], **keywords: Any) -> Any:
            loading.propose(checkpoint)  # the last moment at which a refusal changes nothing
            return type(engine).load_module_state_dict(engine, checkpoint, **keywords)

        vars(engine)["load_module_state_dict"] = load_weights
        try:
            if buffers:
                buffers.is_loading = True
            path, client_state = load(**asked)
        finally:
            del vars(engine)["load_module_state_dict"]
            if buffers:
                buffers.is_loading = False
        if path is not None:
            if engine.load_universal_checkpoint():  # its weights come by another way
                loading.propose(client_state)
            loading.commit()
            client_state.pop(RUN_KEY, None)
        return path, client_state


class _Load:
    def __init__(
        self, engine: Any, binding: TorchBinding, buffers: Buffers | None, asked: dict[str, Any]
    ) -> None:
        self._engine, self._binding, self._buffers = engine, binding, buffers
        self._before = [dict(group) for group in buffers.groups] if buffers else []
        whole = not asked["load_module_only"]
        self._moments = whole and asked["load_optimizer_states"]
        # The run stands where a scheduler would, but must also go with the moments.
        self._progress = self._moments or (whole and asked["load_lr_scheduler_states"])
        stage = engine.zero_optimization_stage()
        self._by_position = self._moments or stage == 3 or (stage > 0 and whole)
        self._record: dict[str, Any] = {}
        self._change: Change | None = None

    def propose(self, checkpoint: Mapping[str, Any]) -> None:
        controller = self._binding.controller
        if self._moments and not self._buffers:
            return
        if RUN_KEY in checkpoint:
            self._record = _read(checkpoint[RUN_KEY])
        if self._record and self._progress:
            self._change = controller.resumed(restore(self._record["run"]))
            self._binding.check(self._change.timeline.era)
            if self._moments and self._change.timeline.edit.reset:
                raise PlanError(
                    "on_load.reset cannot reach into DeepSpeed's flat buffers",
                    "Pass load_optimizer_states=False, for fresh moments throughout.",
                )
        if self._buffers and self._engine.load_universal_checkpoint():
            self._check_universal(self._buffers)
        elif self._buffers and self._by_position:
            self._check_buffers(self._buffers, checkpoint)

    def _check_buffers(self, buffers: Buffers, checkpoint: Mapping[str, Any]) -> None:
        if "buffers" in self._record:
            owner = self._change.owner if self._change else str
            saved = [[owner(name) or name for name in names] for names in self._record["buffers"]]
            live = buffers.names
        elif checkpoint.get("param_shapes"):
            saved = list(map(list, checkpoint["param_shapes"]))
            live = list(map(list, self._engine._get_zero_param_shapes()))
        else:
            raise PlanError(
                "this checkpoint does not say which parameters its moments belong to",
                "Pass load_module_only=True.",
            )
        for at, (was, now) in enumerate(itertools.zip_longest(saved, live, fillvalue=list[str]())):
            if was != now:
                name = next(b or a for a, b in itertools.zip_longest(was, now) if a != b)
                fix = "Keep its rules, and change only their numbers."
                if not self._record:
                    fix = "Build the optimizer as that run did, and attach a plan with no rules."
                raise PlanError(
                    "this would regroup the parameters, but DeepSpeed loads its flat buffers by "
                    f"position, and its group {at} differs from this run's at {quote(name)}",
                    f"{fix} {_AFRESH}",
                )

    def _check_universal(self, buffers: Buffers) -> None:
        """It goes by name, but for two things that DeepSpeed passes over in silence."""
        if not self._moments:
            return
        stage, saved = self._engine.zero_optimization_stage(), self._record.get("buffers")
        if stage < 3 and (saved is None or len(saved) < len(buffers.names)):
            raise PlanError(
                "below ZeRO stage 3, DeepSpeed loads only as many groups of a universal checkpoint "
                "as were saved, and this plan may regroup the parameters into more",
                "Load it at stage 3, or pass load_optimizer_states=False.",
            )
        eras = self._change.timeline.eras if self._change else []
        groups = (group for era in eras for group in era.groups if not group.user_frozen)
        if stage == 3 and not all(group.always_trains for group in groups):
            raise PlanError(
                "at ZeRO stage 3, a universal checkpoint gives all parameters one count of "
                "updates, which is wrong for those that the plan freezes",
                "Load it at stage 1 or 2, or pass load_optimizer_states=False.",
            )

    def commit(self) -> None:
        binding, buffers, change = self._binding, self._buffers, self._change
        if not self._progress or (self._moments and not buffers):
            return
        saved = [dict(group) for group in buffers.groups] if buffers else []
        if buffers and self._moments:
            buffers.take_back(self._before, list(map(key_of, self._record.get("edited", ()))))
            binding.rewrite()
        change = change or self._taken_over(saved)
        binding.controller.commit(change)
        binding.checkpointer.loads += 1
        announce(change.warning)
        if not self._moments:
            warn(
                f"the optimizer's state was not loaded: the plan goes on from update "
                f"{binding.controller.step:,} with fresh moments. To begin at 0, also pass "
                "load_lr_scheduler_states=False."
            )

    def _taken_over(self, groups: list[dict[str, Any]]) -> Change:
        """From a run without lrplan."""
        binding, step = self._binding, self._engine.global_steps - self._engine.skipped_steps
        if not (self._buffers and self._moments):
            return binding.controller.started_at(step, {})
        pairs = zip(groups, self._buffers.names, strict=True)
        named: list[Mapping[str, Any]] = [{**g, "params": own, "step": step} for g, own in pairs]
        names = {name: name for own in self._buffers.names for name in own}
        return stock.take_over(binding.controller, binding.groups, named, names, {})


def _read(text: Any) -> dict[str, Any]:
    try:
        record = dict(json.loads(text))
        names = itertools.chain(record.get("edited", ()), *record.get("buffers", ()))
        if not record["run"] or not all(isinstance(name, str) for name in names):
            raise TypeError("it has the wrong form")
    except (ValueError, TypeError, KeyError) as error:
        raise damaged(f"its plan cannot be read ({error})") from None
    return record


def _around(method: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
    """`ours` gets the method, and all of a call's arguments by name."""

    @functools.wraps(method)  # Trainer reads the signature
    def wrapped(*arguments: Any, **keywords: Any) -> Any:
        asked = inspect.signature(method).bind(*arguments, **keywords)
        asked.apply_defaults()
        return ours(method, asked.arguments)

    return wrapped
