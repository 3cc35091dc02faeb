"""An update rule for each group of weights."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

from onnxtrain.learning.rates import BaseLearningRate


@dataclass(frozen=True)
class Groups:
    """The rules of ``learning_rate={pattern: rule}``. A lone rule is one group with no pattern."""

    rules: tuple[BaseLearningRate, ...]
    patterns: tuple[str, ...] = ()
    #: The number of each weight's group.
    places: Mapping[str, int] = field(default_factory=dict)

    @staticmethod
    def of(rule: "Rules") -> "Groups":
        return rule if isinstance(rule, Groups) else Groups((rule,))

    def place(self, name: str) -> int:
        return self.places[name] if self.patterns else 0

    def rule_for(self, name: str) -> BaseLearningRate:
        return self.rules[self.place(name)]

    def clipped_together(self, names: Iterable[str]) -> list[list[str]]:
        """Sort weights into the sets that share one norm: those with the same ``clip_norm``."""
        sets: dict[Hashable, list[str]] = {}
        for name in names:
            ours = type(rule := self.rule_for(name)).clip is BaseLearningRate.clip
            sets.setdefault((rule.clip_norm, ours or id(rule)), []).append(name)
        return list(sets.values())

    def share_memory_with(self, other: "Groups") -> bool:
        """Tell whether every weight has the same class of rule in both."""
        names = [*self.places, *other.places] or [""]
        return all(type(self.rule_for(name)) is type(other.rule_for(name)) for name in names)


Rules: TypeAlias = BaseLearningRate | Groups
