"""Finds the activation ranges that quantization-aware training (QAT) left in a model's fake quantization."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from quantizer.core.graph import GraphView
from quantizer.core.model import Model
from quantizer.numerics.ranges import Distribution, QParams


@dataclass(frozen=True, slots=True, eq=False)
class QatRange(Distribution):
    """Stands in for a histogram where training chose the parameters. It counts each code once."""

    given: QParams = field(kw_only=True)

    @classmethod
    def on(cls, given: QParams) -> "QatRange":
        values = np.linspace(given.low, given.high, 256)
        return cls(values, np.ones(256), given.low, given.high, given=given)

    def qparams(self, bits: int = 8, symmetric: bool = False, clip_cost: float = 1.0) -> QParams:
        if bits == self.given.bits and not (symmetric and self.given.zero_point):
            return self.given
        return QParams.spanning(self.low, self.high, bits, symmetric)


def qat_ranges(model: Model) -> dict[str, Distribution]:
    """Return the ranges of the activations that need no calibration, by label."""
    return {label: QatRange.on(each) for view in model.views.values() for label, each in _known_qparams(view).items()}


def _known_qparams(view: GraphView) -> dict[str, QParams]:
    """Start from the tensors that were just dequantized or are about to be quantized, and spread their parameters."""
    rules = [rule for layer in view.layers if (rule := view.range_rule(layer))]
    if not any(rule.kind == "dequantizes" for rule in rules):
        return {}
    readings = Counter(label for layer in view.layers for label in set(layer.inputs))
    readings.update(tensor.label for tensor in view.outputs)
    known: dict[str, QParams] = {}
    for rule in rules:
        if rule.qparams and rule.kind == "quantizes":
            known |= {x: rule.qparams for x in rule.sources if readings[x] == 1 and x not in known}
        elif rule.qparams:
            known |= dict.fromkeys(rule.results, rule.qparams)
    for rule in reversed(rules):
        if rule.may_clip_first and len(rule.results) == 1 and rule.results[0] in known:
            known |= {x: known[rule.results[0]] for x in rule.sources if readings[x] == 1 and x not in known}
    for rule in rules:
        found = {known.get(label) for label in rule.sources}
        if rule.keeps_range and len(found) == 1 and (qparams := found.pop()):
            known |= {label: qparams for label in rule.results if label not in known}
    return known
