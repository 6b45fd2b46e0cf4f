"""Seeded plans and histories, played on a run and on the model of the manual.

`python tests/histories.py 10000` plays that many. A history lives in one of three worlds:

- fixed: lengths are in any unit, and the size of an epoch stays.
- epochs: all lengths are in epochs, whose size changes where positions stay whole.
- mixed: any unit and any size, with rounding. The model cannot follow, so only the promises are
  checked there.
"""

import functools
import json
import math
import random
import sys
import warnings
from collections import Counter
from pathlib import Path
from types import MappingProxyType

from manual import DEPTHS, NEEDS_AN_END, Manual, Refused, Unsure, content, respelled

import lrplan
from lrplan._plan.files import PlanFile
from lrplan._run import controller_of

SHAPES = dict.fromkeys(DEPTHS, (2, 2))
MATCHES = [None, None, "stem", "blocks", "head"]
WORLDS = ("fixed", "epochs", "fixed", "mixed")


class Draw(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        self.world = WORLDS[seed % len(WORLDS)]

    def one(self, *choices):
        return self.choice(choices)

    def length(self, shares=True):
        epochs = self.one("0.5 epochs", "1 epochs", "2 epochs")
        if self.world == "epochs":
            return epochs
        return self.one(epochs, self.one(3, 5, 7), self.one("5%", "10%") if shares else epochs)

    def total(self):
        epochs = self.one(16, 20, 30)
        return f"{epochs} epochs" if self.world == "epochs" or self.one(0, 1) else 4 * epochs

    def epoch(self):
        return self.choice({"fixed": [4], "epochs": [4, 8], "mixed": [3, 4, 6.4, 11]}[self.world])

    def formula(self, shares=True, **keys):
        name = self.one("warmup", "linear", "cosine", "cosine", "hold", "exponential")
        if name == "exponential":
            keys |= {"factor": 0.8, "every": self.length(False), "staircase": self.one(True, False)}
        elif name != "hold":
            keys["to"] = self.one(1, 1, 1.5) if name == "warmup" else self.one(0, 0.1, 0.1, 0.5)
        if name != "warmup" and self.random() < 0.3:
            keys["start"] = self.one(0.5, 1)
        if name in NEEDS_AN_END and self.random() < 0.25:
            keys["stair"] = self.length(False)
        if name in ("linear", "cosine") and self.random() < 0.2:
            keys["over"] = self.one("1 epochs", "5 epochs", "36 epochs")
        # A logarithm is not the same curve in smaller updates, which the model counts on.
        if name == "warmup" and self.world != "epochs" and self.random() < 0.25:
            keys["shape"] = "log"
        return {name: keys}

    def in_a_cycle(self, length):
        """Where a warmup is cut short depends on the size at the time, which the model forgets."""
        phase = self.formula(length=length)
        return self.in_a_cycle(length) if self.world == "epochs" and "warmup" in phase else phase

    def phase(self, last=False):
        length = {} if last else {"length": self.length()}
        kind = self.one("formula", "formula", "formula", "repeat", "combined", "piecewise")
        if kind == "repeat":
            unit = self.length(False)
            cycle = [self.in_a_cycle(unit) for _ in range(self.one(1, 1, 2))]
            keys = {"phases": cycle, "stretch": self.one(1, 1, 2), "shrink": self.one(1, 0.5)}
            return {"repeat": keys | self.one(length, {"times": 2})}
        if kind == "combined" and not last:
            inner = {"phases": [self.in_a_cycle(self.length(False))], "stretch": 1, "shrink": 1}
            parts = [[self.formula()], [self.one({"repeat": inner}, {"hold": {"start": 0.3}})]]
            name = self.one("product", "plus", "maximum", "minimum")
            return {name: {"length": "3 epochs", "of": parts}}
        if kind == "piecewise":
            values = self.one([1, 0.3, 0.1], [0.5, 1, 0.2])
            return {
                "piecewise": {**length, "boundaries": ["1 epochs", "6 epochs"], "values": values}
            }
        return self.formula(**length)

    def schedule(self):
        phases = [*(self.phase() for _ in range(self.one(0, 1, 1, 2))), self.phase(last=True)]
        if self.random() < 0.2 and next(iter(phases[-1])) in ("linear", "cosine"):
            phases.append(self.formula(length=self.length()))
        return phases

    def rule(self, match):
        late = self.one("10 epochs", "10 epochs" if self.world == "epochs" else "60%")
        thaw = self.one(self.length(), "4 epochs", "18 epochs", late)
        peak = self.one({"lr_mult": 1}, {"lr_mult": 0.5}, {"lr_mult": 0.5}, {"lr": 1})
        freezing = self.one(
            {}, {}, {"frozen": True}, {"frozen_until": thaw}, {"frozen_after": late}
        )
        own = {"schedule": self.schedule()} if self.random() < 0.3 else {}
        return {"match": match, **peak, **freezing, **own}

    def keys(self):
        plateau = {"factor": 0.5, "patience": self.one(0, 0, 1), "min_scale": self.one(0, 0.3, 0.3)}
        return {
            "lr": lambda: self.one(1, 1, 2),
            "schedule": self.schedule,
            "rules": lambda: [self.rule(m) for m in ("stem", "blocks.0") if self.random() < 0.6],
            "thaw": lambda: self.one(
                None, None, None, {"every": "1 epochs", "warmup": self.one(0, "2 epochs")}
            ),
            "plateau": lambda: self.one(
                None, *({**plateau, "against": a} for a in ("best", "best", "last"))
            ),
            "on_change": lambda: self.one("follow", "continue", "continue", "restart"),
            "blend": lambda: 0 if self.world == "epochs" else self.one(0, 0, 6),
        }

    def plan(self):
        return {key: draw() for key, draw in self.keys().items()}

    def edit(self, plan):
        """Some keys drawn anew. One that differs in lengths alone might have the same rates."""
        keys = self.keys()
        edited = {
            **plan,
            **{key: keys[key]() for key in self.sample(list(keys), self.one(1, 2, 3))},
        }
        same_shape = outline(content(edited)) == outline(content(plan))
        return {**edited, **content(plan)} if same_shape else edited


def outline(value, key=None):
    lengths = ("length", "every", "stair", "over", "warmup", "frozen_until", "frozen_after")
    if key in lengths and not isinstance(value, dict):
        return None
    if isinstance(value, dict):
        return {key: outline(each, key) for key, each in value.items()}
    return [outline(each) for each in value] if isinstance(value, list) else value


@functools.lru_cache(maxsize=8)
def loaded(text):
    return lrplan.load(json.loads(text))


def selected(match):
    return [name for name in DEPTHS if name.startswith(match or "")]


def near(found, wanted):
    return all(
        math.isclose(a, b, rel_tol=1e-9, abs_tol=1e-15) for a, b in zip(found, wanted, strict=True)
    )


class History:
    """Each move gives a call on the run, the same on the model, and a promise to check after."""

    KEYS = MappingProxyType({})  # those that all its plans have
    MOVES = (
        *("update", "update", "update", "scale", "set_lr", "observe", "observe", "change"),
        *("change", "same", "resize", "resume", "preempt", "watch"),
    )

    def __init__(self, seed, tally):
        self.draw, self.tally = Draw(seed), tally
        self.applied, self.log = [], []
        self.run = self.model = None
        while not self.run:
            self.given = (self.draw.plan() | dict(self.KEYS), self.draw.total(), self.draw.epoch())
            self.plan, self.epoch = self.given[0], self.given[2]
            self.attempt("start", self.given, self.start, lambda model: Manual(*self.given))

    def bind(self, plan, total, epoch):
        return lrplan.Run(loaded(json.dumps(plan)), SHAPES, total, updates_per_epoch=epoch)

    def start(self):
        self.run = self.bind(*self.given)

    def reload(self, plan, total, epoch):
        run = self.bind(plan, total, epoch)
        run.load_state_dict(json.loads(json.dumps(self.run.state_dict())))
        self.run = run

    def advance(self, count):
        self.run.advance(count)

    def rates(self, *ahead):
        return [self.run.lr(name, self.run.step + k) for k in ahead for name in DEPTHS]

    def horizon(self):
        left = self.run.total - self.run.step
        return sorted({k for k in (0, 1, 4, left // 3, left // 2, left - 1) if k < left})

    def attempt(self, move, arguments, call, predict):
        """Whether the call was taken. The model must say the same, and give the same rates."""
        self.log.append((move, arguments))
        allowed = None
        if self.draw.world != "mixed":
            model = self.model and self.model.clone()
            try:
                self.model, allowed = predict(model) or model, True
            except Refused:
                allowed = False
        before = not allowed and self.run and self.run.state_dict()
        try:
            call()
            taken = True
        except lrplan.PlanError as refusal:
            taken = False
            self.log.append(str(refusal))
            assert not allowed, "the manual allows it"
            assert before == (self.run and self.run.state_dict()), "a refusal changed the run"
        self.tally[move, taken] += 1
        if allowed is not None:
            assert taken == allowed, "the manual refuses it"
            if self.run:
                ahead = self.horizon()
                assert self.run.total - self.run.step == self.model.end - self.model.now
                found, wanted = (
                    self.rates(*ahead),
                    [self.model.rate(n, k) for k in ahead for n in DEPTHS],
                )
                assert near(found, wanted), (ahead, found, wanted)
                self.tally["rates"] += len(found)
        return taken

    def update(self):
        quarter = self.epoch // 4 if self.draw.world == "epochs" else 1
        count = quarter * self.draw.one(1, 2, 5, 9, 14)
        if self.run.step + count < self.run.total:
            self.applied += [self.rates(k) for k in range(count)]
            self.attempt("update", count, lambda: self.advance(count), lambda m: m.advance(count))

    def scale(self):
        factor, match, ahead = self.draw.one(0.1, 0.5, 3), self.draw.choice(MATCHES), self.horizon()
        factors = [factor if name in selected(match) else 1 for _ in ahead for name in DEPTHS]
        wanted = [rate * each for rate, each in zip(self.rates(*ahead), factors, strict=True)]
        self.attempt(
            "scale",
            (factor, match),
            lambda: self.run.scale(factor, match),
            lambda m: m.scale(factor, selected(match)),
        )
        assert near(self.rates(*ahead), wanted)

    def set_lr(self):
        value, match = self.draw.one(0.013, 0.37, 1.7), self.draw.choice(MATCHES)
        if self.attempt(
            "set_lr",
            (value, match),
            lambda: self.run.set_lr(value, match),
            lambda m: m.set_lr(value, selected(match)),
        ):
            assert near([max(map(self.run.lr, selected(match)))], [value])

    def observe(self):
        for metric in self.draw.choices([1, 2, 3], k=3 if self.plan["plateau"] else 1):
            self.attempt(
                "observe",
                metric,
                lambda x=metric: self.run.observe(x),
                lambda m, x=metric: m.observe(x),
            )

    def call_change(self, move, plan=None, total=None, epoch=None):
        taken = self.attempt(
            move,
            (plan, total, epoch),
            lambda: self.run.change(
                plan and loaded(json.dumps(plan)), total, updates_per_epoch=epoch
            ),
            lambda model: model.change(plan, total, epoch),
        )
        if taken:
            self.plan, self.epoch = plan or self.plan, epoch or self.epoch
        return taken

    def change(self):
        plan = self.draw.one(None, self.plan, self.draw.edit(self.plan), self.draw.edit(self.plan))
        total, had = self.draw.one(None, self.draw.total()), self.rates(0)
        before = self.run.total
        if self.call_change("change", plan, total) and self.run.step < self.run.total:
            assert total or self.run.total == before
            if self.run.history and self.run.history[-1].get("on_change") == "continue":
                frozen = [f"{r['match']}.w" for r in self.plan["rules"] if r.get("frozen")]
                for name, was, now in zip(DEPTHS, had, self.rates(0), strict=True):
                    assert (
                        not was or near([now], [was]) or name in frozen or self.never_trains(name)
                    )

    def never_trains(self, name):
        return "for the whole run" in self.run.explain(name)

    def same(self):
        """A change that changes nothing."""
        ahead, plan, total = self.horizon(), None, None
        if self.draw.world == "epochs" or self.draw.random() < 0.4:
            plan = {**self.plan, "on_change": "follow"}
        elif self.draw.world == "fixed" and self.draw.random() < 0.5:
            plan = respelled(self.plan, self.epoch)
            if plan == self.plan or self.is_held():
                return
        else:
            total = self.run.total
            total = (
                f"{total // 4} epochs"
                if self.draw.world == "fixed" and self.draw.one(0, 1)
                else total
            )
        before = self.rates(*ahead)
        assert self.call_change("same", plan, total)
        assert self.rates(*ahead) == before

    def is_held(self):
        return any(layer.held for layer in self.model.layers.values())

    def resize(self):
        step, epoch = self.run.step, self.draw.epoch()
        if step + 2 >= self.run.total or not step:
            return
        before = [self.applied[-1], self.rates(0), self.rates(1)]
        is_settled = not self.run.history or self.run.history[-1]["step"] < step
        if self.call_change("resize", epoch=epoch) and is_settled:
            after = [self.rates(k) for k in (0, 1, 2)]
            for index in range(len(DEPTHS)):
                was, now = ([rates[index] for rates in each] for each in (before, after))
                # One update of the larger size accounts for this much.
                move = max(abs(a - b) for each in (was, now) for a in each for b in each)
                assert 0 in (*was, *now) or abs(now[0] - was[1]) <= 4 * move + 1e-12, (was, now)

    def restart_script(self, move, given):
        if taken := self.attempt(
            move, given, lambda: self.reload(*given), lambda m: m.resume(*given)
        ):
            self.took(given)
        return taken

    def took(self, given):
        if self.model:
            self.plan, self.epoch = self.model.plan, self.model.epoch
        else:
            self.plan = next(
                {
                    **plan,
                    "on_change": self.run.plan.on_change,
                    "blend": int(self.run.plan.blend.amount),
                }
                for plan in (given[0], self.plan)
                if lrplan.load(content(plan)) == self.run.plan.replace(on_change=None, blend=None)
            )
        self.given = given

    def resume(self):
        plan, total, epoch = self.given
        plan = self.draw.one(plan, self.draw.edit(self.plan))
        self.restart_script(
            "resume",
            (
                plan,
                self.draw.one(total, self.draw.total()),
                self.draw.one(epoch, self.draw.epoch()),
            ),
        )

    def preempt(self):
        before = self.run.state_dict()
        if self.restart_script("preempt", self.given):
            assert self.run.state_dict() == before
        else:  # a watched file may hold a plan that fits the run, but not one from update 0
            assert "watch" in [entry[0] for entry in self.log]

    def watch(self):
        given = (self.draw.edit(self.plan), *self.given[1:])
        total = self.run.total

        def call():
            with warnings.catch_warnings(record=True) as told:
                warnings.simplefilter("always")
                file = PlanFile(Path("plan.json"), json.dumps(given[0]))
                controller_of(self.run).take_up_edit(file, {})
            for text in (str(each.message) for each in told):
                if "was not applied" in text:
                    raise lrplan.PlanError(text)

        if self.attempt("watch", given, call, lambda model: model.give(*given)):
            self.took(given)
            assert self.run.total == total

    def play(self, moves=10):
        for move in self.draw.choices(self.MOVES, k=moves):
            if self.run.step < self.run.total:
                getattr(self, move)()
        past = [[self.run.lr(name, step) for name in DEPTHS] for step in range(self.run.step)]
        assert past == self.applied


def play(seed, tally, kind=History):
    history = kind.__new__(kind)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            history.__init__(seed, tally)
            history.play()
        except Unsure:
            tally["cut short"] += 1
        except Exception as error:
            raise AssertionError(
                "\n".join(map(str, [f"seed {seed}", *history.log, repr(error)]))
            ) from error
    return history


if __name__ == "__main__":
    tally, failed = Counter(), []
    count, first = int(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 0
    for seed in range(first, first + count):
        try:
            play(seed, tally)
        except AssertionError as violation:
            failed.append(seed)
            print(
                violation
                if count == 1
                else f"seed {seed}: {str(violation).splitlines()[-1][:150]}",
                flush=True,
            )
        if (seed + 1) % 1000 == 0:
            print(f"up to seed {seed:,}: {len(failed)} failed", flush=True)
    for move in sorted({key[0] for key in tally if isinstance(key, tuple)}):
        calls = tally[move, True] + tally[move, False]
        print(f"{move:<8} {calls:>7,} calls, {tally[move, False] / calls:5.1%} refused")
    print(f"{tally['rates']:,} rates compared; {tally['cut short']:,} histories cut short")
    sys.exit(f"{len(failed):,} of {count:,} histories failed" if failed else 0)
