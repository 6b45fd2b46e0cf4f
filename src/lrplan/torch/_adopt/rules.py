"""From what each parameter gets to a plan's own values, its layer decay and its rules."""

import contextlib
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from lrplan._errors import PlanError
from lrplan._parameters.depth import exponents
from lrplan._parameters.param import Model
from lrplan._record import flow
from lrplan.torch._adopt.selectors import Selectors
from lrplan.torch._adopt.spelling import short

Keys = dict[str, Any]
_MOST_STACKS = 6


class Rules:
    def __init__(self, model: Model) -> None:
        self._model, self._selectors = model, Selectors(model.params)

    def setting(self, settings: Mapping[str, Keys]) -> list[Keys]:
        """Rules that give each named parameter its keys, which may be none. Others may get any."""
        members: dict[str, set[str]] = defaultdict(set)
        keys_of = {}
        for name, keys in settings.items():
            if keys:
                members[text := repr(keys)].add(name)
                keys_of[text] = keys
        # A rule may take what an earlier one has won, unless it has another name to be won by.
        tied = {param.name for param in self._model.params if param.aliases}
        allowed = {param.name for param in self._model.params} - settings.keys() - tied
        rules = []
        for text, names in sorted(members.items(), key=lambda item: len(item[1])):
            rules += [
                each | keys_of[text] for each in self._selectors.cover(names, allowed | names)
            ]
            allowed |= names - tied
        return rules

    def peaks(self, peaks: Mapping[str, float], usual: float | None) -> tuple[Keys, list[Keys]]:
        """The plan's `lr` and `layer_decay`, and the rules, in whichever way is shortest."""
        ways = [self._peaks(peaks, usual, {})]
        for layer_decay, depths in self._decays(peaks):
            tops = {n: peak / layer_decay["factor"] ** depths[n] for n, peak in peaks.items()}
            spelled = layer_decay if "layers" in layer_decay else layer_decay["factor"]
            ways.append(self._peaks(tops, None, {"layer_decay": spelled}))
        return min(ways, key=lambda way: (len(way[1]), len(flow(list(way)))))

    def _peaks(
        self, peaks: Mapping[str, float], usual: float | None, keys: Keys
    ) -> tuple[Keys, list[Keys]]:
        peaks = {name: float(f"{peak:.11g}") for name, peak in peaks.items()}
        counts = Counter(filter(None, peaks.values()))
        lr = usual if usual in counts else max(counts, key=lambda peak: (counts[peak], peak))
        assert lr

        def setting(peak: float) -> Keys:
            mult = float(f"{peak / lr:.9g}")
            by_mult = len(str(mult)) <= max(len(str(peak)), 6)
            return {} if mult == 1 else {"lr_mult": mult} if by_mult else {"lr": peak}

        return {"lr": lr, **keys}, self.setting({n: setting(peak) for n, peak in peaks.items()})

    def _decays(self, peaks: Mapping[str, float]) -> Iterator[tuple[Keys, dict[str, int]]]:
        """For each stack that might be meant, the factor that most of its blocks have."""
        if len(set(peaks.values())) < 3:
            return
        numbered = (re.finditer(r"(?<![^.])\d+(?=\.)", name) for name in peaks)
        starts = Counter(each.string[: each.start()] for found in numbered for each in found)
        stacks = Counter(
            re.sub(r"(?<![^.])\d+(?=\.)", "*", start) + "*" for start in starts.elements()
        )
        for layers in (None, *(pattern for pattern, _ in stacks.most_common(_MOST_STACKS))):
            with contextlib.suppress(PlanError):
                depths = exponents(self._model, (layers and [layers]) or None)
                at_depth: dict[int, Counter[float]] = defaultdict(Counter)
                for name, peak in peaks.items():
                    at_depth[depths[name]][peak] += 1
                usual = {depth: each.most_common(1)[0][0] for depth, each in at_depth.items()}
                steps = [
                    usual[d + 1] / peak for d, peak in usual.items() if peak and d + 1 in usual
                ]
                factors = Counter(short(step) for step in steps if 0 < step < 1 - 1e-9)
                for factor, count in factors.most_common(1):
                    if count > 1 and math.pow(factor, max(depths.values())):
                        yield {"factor": factor} | ({"layers": layers} if layers else {}), depths


def joined(*lists: list[Keys]) -> list[Keys]:
    """The rules of several settings. Those that select alike become one, if the order allows."""

    def selector(rule: Keys) -> list[Any]:
        return [rule.get(key) for key in ("match", "kind", "regex")]

    rules: list[Keys] = []
    for own in lists:
        after = 0
        for rule in own:
            places = (i for i in range(after, len(rules)) if selector(rules[i]) == selector(rule))
            place = next(places, len(rules))
            rules[place : place + 1] = [(rules[place] if rules[place:] else {}) | rule]
            after = place + 1
    return rules
