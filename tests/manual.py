"""A small, slow model of docs/schedules.md and docs/resuming.md. It shares no code with lrplan.

It counts in today's updates: a new size of an epoch rescales every remembered step. That is exact
as long as all of them stay whole, which the histories see to.
"""

import copy
import functools
import math
import operator
from fractions import Fraction
from types import SimpleNamespace

DEPTHS = {"stem.w": 3, "blocks.0.w": 2, "blocks.1.w": 1, "head.w": 0}
COMBINE = {"product": operator.mul, "plus": operator.add, "maximum": max, "minimum": min}
NEEDS_AN_END = ("warmup", "linear", "cosine")


class Refused(Exception):
    pass


class Unsure(Exception):
    """Phases overrun total by no more than their rounding. The manual does not say what then."""


def updates(length, epoch, whole=None):
    if isinstance(length, int):
        return length
    amount = Fraction(length.rstrip("% epochs"))
    return math.floor((amount * whole / 100 if "%" in length else amount * epoch) + Fraction(1, 2))


def curve(phases, begin, end, size, level=None):
    """A function of the step. With `left`, it gives the level handed on by stopping there."""
    phases = [next(iter(phase.items())) for phase in phases]
    lengths = [own_length(name, keys, size) for name, keys in phases]
    endless = lengths[-1] is None and phases[-1][0] not in NEEDS_AN_END
    spare = (end - begin) - sum(filter(None, lengths))
    if spare < 0 and any(lengths):
        rounded = sum(not isinstance(keys.get("length", 0), int) for _, keys in phases)
        raise Unsure if -spare <= (rounded + 1) // 2 else Refused
    if None in lengths[: len(lengths) - endless] and end <= begin:
        raise Refused
    pieces, at = [], begin
    for index, ((name, keys), length) in enumerate(zip(phases, lengths, strict=True)):
        forever = endless and index == len(phases) - 1
        length = spare if length is None else length
        if length or forever:
            pieces.append((at, phase(name, keys, at, length, size, level, begin)))
            at += length
            level = None if forever else pieces[-1][1](at, True)
    if not endless:
        pieces.append((at, lambda step, left: 1 if level is None else level))

    def value(step, left=False):
        step = max(step, begin)
        begun = [f for start, f in pieces if start < step or (start == step and not left)]
        return begun[-1](step, left)

    return value


def cycle_length(keys, size, index):
    lengths = (size(arguments["length"]) for each in keys["phases"] for arguments in each.values())
    return sum(lengths) * keys["stretch"] ** index


def own_length(name, keys, size):
    if "length" in keys:
        return size(keys["length"])
    if "times" in keys:
        return sum(cycle_length(keys, size, index) for index in range(keys["times"]))
    return None


def phase(name, keys, begin, length, size, level, list_begin):
    start = keys.get("start", 1 if level is None else level)
    if name in COMBINE:
        parts = [
            curve(each, begin, begin + length, size, None if name == "product" and i else level)
            for i, each in enumerate(keys["of"])
        ]
        return lambda step, left: functools.reduce(COMBINE[name], (f(step, left) for f in parts))

    def value(step, left):
        u = step - begin
        if "stair" in keys and u < length:
            width = getattr(size, "unstretched", size)(keys["stair"])
            u = u // width * width + (width - 1 if name == "warmup" else 0)
        if name == "warmup":
            bend = math.log if keys.get("shape") == "log" and length > 1 else float
            done = bend(min(u + 1, length)) / bend(length)
            return (level or 0) * (1 - done) + keys["to"] * done
        if name in ("linear", "cosine"):
            x = min(u / size(keys["over"]), 1) if "over" in keys else u / length
            share = 1 - x if name == "linear" else (1 + math.cos(math.pi * x)) / 2
            return keys["to"] + (start - keys["to"]) * share
        if name == "exponential":
            periods = u / size(keys["every"])
            return start * keys["factor"] ** (math.floor(periods) if keys["staircase"] else periods)
        if name == "piecewise":
            return keys["values"][sum(list_begin + size(b) <= step for b in keys["boundaries"])]
        if name == "repeat":
            index = 0
            while u >= (whole := cycle_length(keys, size, index)) + left:
                if index + 1 == keys.get("times"):
                    u, left = whole, True
                    break
                u, index = u - whole, index + 1

            def stretched(each):
                return size(each) * keys["stretch"] ** index

            stretched.unstretched = size
            cycle = curve(keys["phases"], 0, whole, stretched, level)
            return cycle(u, left) * keys["shrink"] ** index
        assert name == "hold"
        return start

    return value


def content(plan):
    return {key: value for key, value in plan.items() if key not in ("on_change", "blend")}


def respelled(value, epoch):
    """With every length in epochs written in updates."""
    if isinstance(value, dict):
        return {key: respelled(each, epoch) for key, each in value.items()}
    if isinstance(value, list):
        return [respelled(each, epoch) for each in value]
    return updates(value, epoch) if isinstance(value, str) and "epochs" in value else value


class Manual:
    """A call that is refused leaves it in no useful state, so make calls on a `clone`."""

    def __init__(self, plan, total, epoch):
        self.plan, self.total, self.epoch = plan, total, epoch
        self.given = (plan, total, epoch)
        self.now = self.origin = 0
        self.restarted = self.just_loaded = False
        self.blend, self.peaks_before = (0, 0), []
        self.best, self.waited = None, 0
        self.layers = {name: self.settled(name) for name in DEPTHS}
        for layer in self.layers.values():
            self.draw(layer)

    def clone(self):
        twin = copy.copy(self)
        twin.layers = {name: copy.copy(layer) for name, layer in self.layers.items()}
        return twin

    @property
    def end(self):
        return updates(self.total, self.epoch)

    def settled(self, name):
        """A layer as the plan in force has it, with no past."""
        size = functools.partial(updates, epoch=self.epoch, whole=self.end)
        rule = next((r for r in self.plan["rules"] if name == f"{r['match']}.w"), {})
        gradual = None if {"frozen", "frozen_until"} & rule.keys() else self.plan["thaw"]
        thaw = (
            DEPTHS[name] * size(gradual["every"]) if gradual else size(rule.get("frozen_until", 0))
        )
        stop = size(rule["frozen_after"]) if "frozen_after" in rule else math.inf
        return SimpleNamespace(
            peak=rule.get("lr", self.plan["lr"] * rule.get("lr_mult", 1)),
            own=rule.get("schedule"),
            thaw=math.inf if rule.get("frozen") or stop <= thaw else thaw,
            stop=stop,
            rise=size(gradual["warmup"]) if gradual else 0,
            thawed=0,
            factor=1,
            cuts=1,
            scale=1,
            blend_from=None,
            held=False,
        )

    def draw(self, layer):
        layer.start = max(self.origin, layer.thaw, layer.thawed) if layer.own else self.origin
        layer.curve = lambda step: 0
        if layer.thaw < math.inf:
            whole = max(self.end - layer.start, 0)
            size = functools.partial(updates, epoch=self.epoch, whole=whole)
            try:
                layer.curve = curve(layer.own or self.plan["schedule"], layer.start, self.end, size)
            except Refused:
                if not layer.own or (layer.thaw < self.end and self.now < layer.stop):
                    raise

    def planned(self, layer, step):
        rise = min((max(step - layer.thaw, 0) + 1) / layer.rise, 1) if layer.rise else 1
        return layer.peak * layer.curve(step) * rise

    def unadjusted(self, layer, step):
        rate, (begin, length) = self.planned(layer, step) * layer.scale, self.blend
        if layer.blend_from is None or step >= begin + length:
            return rate
        return layer.blend_from + (rate - layer.blend_from) * (step - begin) / length

    def trains(self, layer, ahead=0):
        return layer.thaw <= self.now + ahead < layer.stop

    def rate(self, name, ahead=0):
        layer = self.layers[name]
        if not self.trains(layer, ahead):
            return 0
        return self.unadjusted(layer, self.now + ahead) * layer.factor

    def blows_up(self, name, allowed):
        layer = self.layers[name]
        later = max(self.rate(name, ahead) for ahead in range(self.end - self.now))
        if not later:
            return False
        own = max(self.planned(layer, s) for s in range(min(layer.start, self.now), self.end))
        return later > max(allowed, own) * (1 + 1e-9)

    def advance(self, count):
        self.now, self.just_loaded = self.now + count, False

    def scale(self, factor, names):
        for name in names:
            self.layers[name].factor *= factor

    def set_lr(self, value, names):
        highest = max(map(self.rate, names))
        if not highest or any(0 < self.rate(n) * (1 + 1e-12) < self.rate(n, 1) for n in names):
            raise Refused
        self.scale(value / highest, names)
        if value > highest and any(self.blows_up(name, value) for name in names):
            raise Refused

    def observe(self, metric):
        options = self.plan["plateau"]
        if not options:
            raise Refused
        improved = self.best is None or self.best - metric > 1e-4 * abs(self.best)
        self.waited = 0 if improved else self.waited + 1
        if improved or options["against"] == "last":
            self.best = metric
        if self.waited > options["patience"]:
            self.waited = 0
            for layer in self.layers.values():
                cuts = min(layer.cuts, max(layer.cuts * options["factor"], options["min_scale"]))
                layer.factor, layer.cuts = layer.factor * cuts / layer.cuts, cuts

    def change(self, plan=None, total=None, epoch=None):
        wanted = (plan or self.plan, total or self.total, epoch or self.epoch)
        same = (content(wanted[0]), *wanted[1:]) == (content(self.plan), self.total, self.epoch)
        was_restart = self.plan["on_change"] == "restart"
        restarts = plan and plan["on_change"] == "restart" and (same or not was_restart)
        if same and wanted[0] == self.plan:
            if not restarts or self.origin == self.now:
                return
            repeated, self.just_loaded = self.restarted and self.just_loaded, False
            if repeated:
                return
        self.take_over(*wanted, restarts)

    def give(self, plan, total, epoch):
        """A resume, or an edit of the watched file. Each thing stays unless it has a new value."""
        (had, had_total, had_epoch), self.given = self.given, (plan, total, epoch)
        if content(plan) == content(had) != content(self.plan):
            plan = self.plan if plan == had else {**plan, **content(self.plan)}
        if self.total != had_total and updates(total, epoch) == updates(had_total, epoch):
            total = self.total
        epoch = self.epoch if epoch == had_epoch else epoch
        if (content(plan), total, epoch) != (content(self.plan), self.total, self.epoch):
            self.take_over(plan, total, epoch, False)

    def resume(self, plan, total, epoch):
        Manual(plan, total, epoch)
        self.give(plan, total, epoch)
        self.just_loaded = True

    def resize(self, epoch):
        ratio, self.epoch = Fraction(epoch, self.epoch), epoch

        def moved(step):
            assert step == math.inf or (step * ratio).denominator == 1
            return step if step == math.inf else int(step * ratio)

        self.now, self.origin = moved(self.now), moved(self.origin)
        for layer in self.layers.values():
            for key in ("thaw", "stop", "thawed", "start"):
                setattr(layer, key, moved(getattr(layer, key)))

    def take_over(self, plan, total, epoch, restarts):
        old = self.clone()
        self.resize(epoch)
        same_end = updates(total, epoch) == self.end
        same_plan = content(plan) == content(old.plan)
        mode = plan["on_change"]
        repeated = mode == old.plan["on_change"] == "restart" and same_plan
        if repeated and not restarts and (old.restarted or same_end):
            mode = "follow"
        self.plan, self.total = plan, total
        if self.end < self.now:
            raise Refused
        peaks = {name: layer.peak * old.trains(layer) for name, layer in old.layers.items()}
        self.peaks_before = [*self.peaks_before, (old.now, peaks)]
        if not (plan["plateau"] and old.plan["plateau"]) or (
            plan["plateau"]["against"] != old.plan["plateau"]["against"]
        ):
            self.best, self.waited = None, 0
        alike = respelled(content(plan), epoch) == respelled(content(old.plan), epoch)
        if same_end and not restarts and epoch == old.epoch and alike:
            if same_plan or not any(layer.held for layer in self.layers.values()):
                return
            raise Unsure
        if same_end and not restarts and same_plan and mode != "restart":
            trial = self.clone()
            try:
                trial.hand_over(old, mode if mode == "continue" else None)
                vars(self).update(vars(trial))
                return
            except Refused:
                mode = None
        self.restarted = mode == "restart" or (old.restarted and same_plan)
        self.hand_over(old, mode)

    def hand_over(self, old, mode):
        self.origin = self.now if mode == "restart" else self.origin
        self.blend = (self.now, self.plan["blend"])
        scales, waiting, bent = {}, [], []
        for name, was in self.layers.items():
            layer = self.layers[name] = self.settled(name)
            if self.trains(was) and layer.thaw < math.inf and not self.trains(layer):
                same = all(self.plan[key] == old.plan[key] for key in ("rules", "thaw"))
                if same and was.thaw and self.now < layer.thaw and mode in (None, "continue"):
                    layer.thaw, layer.held = was.thaw, True
                elif mode == "continue":
                    raise Refused
            thawed = max(was.thawed, was.thaw, was.start if was.own else 0)
            moves_with_the_plan = thawed == was.thaw and 0 < layer.thaw < math.inf
            layer.thawed = (
                self.now if not self.trains(was) else 0 if moves_with_the_plan else thawed
            )
            self.draw(layer)
            same_peak = math.isclose(layer.peak, was.peak, rel_tol=1e-12)
            if same_peak:
                layer.factor, layer.cuts = was.factor, was.cuts
            shared = (repr(layer.own), layer.start)
            if mode is None:
                layer.scale = was.scale
            elif mode == "continue" and self.trains(was) and self.trains(layer):
                before = old.unadjusted(old.layers[name], old.now)
                if not (same_peak and before and self.planned(layer, self.now)):
                    raise Refused
                layer.scale = before / self.planned(layer, self.now)
                first, other = scales.setdefault(shared, (layer.scale, name))
                bent += [] if math.isclose(first, layer.scale, rel_tol=1e-9) else [(other, name)]
            elif mode == "continue":
                waiting.append((layer, shared))
            if self.plan["blend"]:
                layer.blend_from = old.rate(name) / layer.factor
        for layer, shared in waiting:
            layer.scale = scales.get(shared, [1])[0]
        for name, layer in self.layers.items() if mode == "continue" else ():
            now = layer.factor * self.unadjusted(layer, self.now)
            if layer.scale > 1 + 1e-9 and self.blows_up(name, now):
                raise Refused
        if 0 < old.blend[0] <= old.now < sum(old.blend):
            had = next(peaks for step, peaks in self.peaks_before if step == old.blend[0])
            for a, b in bent:
                if not math.isclose(had[a] * old.layers[b].peak, had[b] * old.layers[a].peak):
                    raise Refused
