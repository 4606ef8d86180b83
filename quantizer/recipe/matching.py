"""Which rule each layer falls under."""

import difflib
import fnmatch
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from quantizer.core.errors import OptionError
from quantizer.core.layers import Layer
from quantizer.core.quoting import quoted
from quantizer.recipe.rules import Rule

_OPERATOR_PREFIX = "op:"
_COMPARED_LENGTH = 120


def match_rules(rules: Sequence[Rule], layers: Sequence[Layer]) -> dict[Layer, Rule]:
    """The last rule that matches each layer. A pattern that matches nothing is an error."""
    if not rules:
        return {}
    index = _Index(layers)
    return {layer: rule for rule in rules for layer in index.select(rule)}


class _Index:
    def __init__(self, layers: Sequence[Layer]) -> None:
        self._layers = layers
        self._names = {layer.name: [layer] for layer in layers}
        self._aliases: dict[str, list[Layer]] = defaultdict(list)
        self._operators: dict[str, list[Layer]] = defaultdict(list)
        for layer in layers:
            self._operators[layer.operator.upper()].append(layer)
            for alias in layer.aliases:
                self._aliases[alias].append(layer)

    def select(self, rule: Rule) -> list[Layer]:
        if rule.member:
            return self._in_member(rule, f"{rule.member}/")
        selected = [] if rule.patterns else list(self._layers)
        for pattern in rule.patterns:
            found = self._find(pattern)
            if not found and not rule.may_miss:
                raise OptionError(f"{rule.origin}: {pattern!r} matches no layer; {self._hint(pattern)}")
            selected += found
        if rule.regex is None:
            return selected
        found = [layer for layer in self._layers if rule.regex.search(_scope(layer))]
        if not found:
            pattern = rule.regex.pattern
            raise OptionError(f"{rule.origin}: the regex {pattern!r} matches no layer; {self._hint(pattern)}")
        return list(set(selected).intersection(found))

    def _in_member(self, rule: Rule, prefix: str) -> list[Layer]:
        """Such rules are written for a family of bundles, so it is fine for them to match nothing."""
        found = self.select(replace(rule, member=None, regex=None, may_miss=True))
        own = [layer for layer in found if layer.name.startswith(prefix)]
        return [layer for layer in own if rule.regex is None or rule.regex.search(_scope(layer, prefix))]

    def _find(self, pattern: str) -> list[Layer]:
        if literal := self._names.get(pattern) or self._aliases.get(pattern):
            return literal
        if pattern.lower().startswith(_OPERATOR_PREFIX):
            return _glob(pattern[len(_OPERATOR_PREFIX) :].strip().upper(), self._operators)
        # A fused tensor's name also lists operators that merely shared a constant, so those are a last resort.
        return _glob(pattern, self._names) or _glob(pattern, self._aliases)

    def _hint(self, pattern: str) -> str:
        if pattern.lower().startswith(_OPERATOR_PREFIX):
            return "the model has " + ", ".join(sorted({f"op:{layer.operator}" for layer in self._layers}))
        if pattern.upper() in self._operators:
            return f"did you mean {_offered(f'op:{pattern.upper()}')}?"
        word = pattern.strip("*.^$ ").lower()[:_COMPARED_LENGTH]
        layers = sorted(self._layers, key=lambda layer: not layer.weights)
        names = {layer.name.lower()[:_COMPARED_LENGTH]: layer.name for layer in layers}
        near = [name for name in names if word and word in name][:3] or difflib.get_close_matches(word, names, 3, 0.4)
        listed = ", ".join(_offered(names[name]) for name in near)
        return f"did you mean {listed}?" if near else "`quantize-model inspect` lists the names"


def _offered(name: str) -> str:
    """Return the name in quotes that a shell reads as text, which Python's own are not."""
    return f"'{name}'" if quoted(name) == name else quoted(name)


def _scope(layer: Layer, prefix: str = "") -> str:
    """What a regex searches. As in litert-quantizer, that is the names of the outputs, each followed by a semicolon."""
    return "".join(f"{label.removeprefix(prefix)};" for label in layer.outputs)


def _glob(pattern: str, table: dict[str, list[Layer]]) -> list[Layer]:
    matches = re.compile(fnmatch.translate(pattern)).match
    return [layer for name, layers in table.items() if matches(name) for layer in layers]
