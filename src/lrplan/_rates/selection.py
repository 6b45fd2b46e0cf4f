"""Which rules win for each parameter, and which rules are mistakes."""

import contextlib
import re
from collections.abc import Mapping

from lrplan._errors import PlanError, quote, warn, within
from lrplan._parameters.param import Model, Param
from lrplan._parameters.patterns import Found, Matcher, check_pattern
from lrplan._plan.rule import SELECTORS, Rule, depths_in
from lrplan._record import spell

Winners = tuple[tuple[str, int], ...]  # each setting that a rule settled, with the rule's index
_IF_MISSING = "If this model may lack it, add `optional: true`."


class Selector:
    def __init__(
        self,
        rules: tuple[Rule, ...],
        model: Model,
        depths: Mapping[str, int],
        roles: Mapping[str, str],
    ) -> None:
        self._rules = rules
        self._model, self._roles = model, roles
        self._depths = depths if any(rule.depth for rule in rules) else {}
        # A rule that only names its groups competes for a setting of its own.
        self._settings = [rule._settings() or {"name": ("name", rule.name)} for rule in rules]
        self._matcher = Matcher(p for r in rules for p in (*(r.match or ()), *(r.exclude or ())))
        self._regexes = [(i, re.compile(r.regex)) for i, r in enumerate(rules) if r.regex]
        self._examples: dict[Found, str] = {}
        self._known: dict[object, Winners] = {}
        self._regex_hits: set[int] = set()
        self._lost_to: dict[int, int] = {}
        self._winning: set[int] = set()
        self._conflicts: list[PlanError] = []

    def winners(self, param: Param) -> Winners:
        outcome = self._outcome(param.name)
        outcomes = (outcome, *map(self._outcome, param.aliases)) if param.aliases else (outcome,)
        key = (outcomes, param.kind, self._depths.get(param.name), self._roles.get(param.name))
        if (known := self._known.get(key)) is None:
            known = self._known[key] = self._settle(param, outcomes)
        return known

    def _outcome(self, name: str) -> tuple[Found, tuple[int, ...]]:
        found = self._matcher.find(name)
        self._examples.setdefault(found, name)
        if not self._regexes:
            return found, ()
        return found, tuple([index for index, regex in self._regexes if regex.search(name)])

    def _settle(self, param: Param, outcomes: tuple[tuple[Found, tuple[int, ...]], ...]) -> Winners:
        under_any_name = frozenset().union(*(found.patterns for found, _ in outcomes))
        settled: dict[str, tuple[int, str]] = {}
        depth = self._depths.get(param.name, 0)
        for name, (found, hits) in zip(param._names, outcomes, strict=True):
            self._regex_hits.update(hits)
            won: dict[str, int] = {}
            for index, rule in enumerate(self._rules):
                if (
                    (not rule.match or found.patterns.intersection(rule.match))
                    and (not rule.regex or index in hits)
                    and (not rule.kind or param.kind in rule.kind)
                    and (not rule.depth or any(depth in depths_in(d) for d in rule.depth))
                    and (not rule.role or self._roles.get(param.name) in rule.role)
                    and not under_any_name.intersection(rule.exclude or ())
                ):
                    for setting in self._settings[index]:
                        self._lost_to[index] = won.setdefault(setting, index)
            self._winning.update(won.values())
            for setting, index in won.items():
                first, first_name = settled.setdefault(setting, (index, name))
                if (
                    setting != "name"
                    and self._settings[first][setting] != self._settings[index][setting]
                ):
                    self._conflicts.append(self._conflict(setting, first_name, first, name, index))
        return tuple((setting, index) for setting, (index, _) in sorted(settled.items()))

    def _conflict(self, setting: str, name: str, index: int, alias: str, other: int) -> PlanError:
        def given(index: int) -> str:
            key, value = self._settings[index][setting]
            return f"{key} {spell(value)} from rule {index + 1}"

        return PlanError(
            f"{quote(name)} and {quote(alias)} are one tied parameter, but the first gets "
            f"{given(index)} and the second {given(other)}",
            "Give both names the same value: list them in one rule, ahead of these.",
            ("rules", max(index, other)),
        )

    def check_every_rule_counts(self) -> None:
        """In the whole model, so that the optimizers of its parts can share one plan."""
        if (whole := self._model.whole()) is self._model:
            return self._check()
        suits_its_own = False
        with contextlib.suppress(PlanError):
            self._check()
            suits_its_own = True
        self._model = whole
        for param in whole.params:
            self.winners(param)
        try:
            return self._check()
        except PlanError as mistake:
            if not suits_its_own:
                raise
            return warn(f"with the parameters that other optimizers train, {mistake}")

    def _check(self) -> None:
        for index, rule in enumerate(self._rules):
            with within("rules", index):
                self._check_patterns(index, rule)
                if index not in self._lost_to and not rule.optional:
                    selectors = {k: v for k, v in rule._spelled().items() if k in SELECTORS}
                    fix = f"All of a rule's selectors must hold at once. {_IF_MISSING}"
                    if rule.role:
                        tied = "and a table that is tied to the head is `input`"
                        fix = f"Only embeddings and matrices have a role, {tied}. {fix}"
                    if rule.depth:
                        fix = f"The depths here are 0 to {max(self._depths.values())}. {fix}"
                    raise PlanError(f"matches no parameter: {quote(selectors)}", fix)
                if index in self._lost_to and index not in self._winning:
                    raise PlanError(
                        f"never wins: rule {self._lost_to[index] + 1} comes first, and sets "
                        f"{' and '.join(self._settings[index])} for its parameters",
                        "The first rule that sets something decides it. Move this one "
                        "up, or remove it.",
                    )
        for conflict in self._conflicts:
            raise conflict

    def _check_patterns(self, index: int, rule: Rule) -> None:
        for key in ("match", "exclude"):
            patterns = getattr(rule, key) or ()
            for position, pattern in enumerate(patterns):
                with within(key, *([position] if len(patterns) > 1 else [])):
                    if_missing = None if rule.optional else _IF_MISSING
                    check_pattern(pattern, self._examples, self._model.by_name, if_missing)
        if rule.regex and index not in self._regex_hits and not rule.optional:
            fix = f"Names look like {quote(self._model.params[0].name)}. {_IF_MISSING}"
            raise PlanError(f"{quote(rule.regex)} matches no parameter", fix, ("regex",))
