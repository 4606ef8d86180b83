"""What an encoding of some layers costs, by the target's own rules. No weight is encoded and nothing is run."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from quantizer.core.encoding import UNCHANGED, Encoding
from quantizer.core.layers import Layer
from quantizer.core.timing import Work
from quantizer.pipeline.job import Job
from quantizer.pipeline.planning import Choices

#: Without a budget for time, adding the float model's whole time has to save this share of the default's size. So a
#: slow form goes where it saves much, as in a late layer with many weights, and not where it saves little.
_SIZE_FOR_TIME = 0.05
#: Promoting a layer of a full-integer model adds conversions. These prices were not measured. They only order the
#: choices: both exceed the 200 bytes of two conversions, and float costs more than 16 bits as it leaves an NPU.
_PROMOTED_BYTES, _FLOAT_BYTES = {"int8": 0, "int16x8": 400}, 1000
_ACTIVATION_BYTES = {"int8": 1, "int16x8": 2}


class Cost(NamedTuple):
    bytes: float
    time: float  # that it adds, as a share of the float model's
    arena: int  # the bytes that the largest of the layers needs while it runs


class Costs:
    def __init__(self, job: Job) -> None:
        self._job, self._is_integer = job, job.recipe.settings.encoding().is_full_integer
        self._works = defaultdict[Layer, list[tuple[int, Work]]](list)
        for phase in job.phases:
            for layer, work in job.model.work(phase).items():
                self._works[layer].append((phase.repeats, work))
        self._whole = sum(self._nanoseconds(layer, UNCHANGED) for layer in list(self._works)) or 1.0
        self._known: dict[tuple[Layer, Encoding], Cost] = {}
        self._timed: Mapping[tuple[Layer, Encoding], float] = {}
        #: The bytes of the default's weights.
        self.size = sum(job.target.size(x, each.encoding) for x, each in job.default_choices.items() if x.weights)
        # A model with integer ends is meant for an accelerator, whose rates are not this processor's.
        is_for_accelerator = job.target.has_integer_ends and job.target.is_timed_here
        #: The bytes that the float model's whole time is worth.
        self.price_of_time = 0.0 if is_for_accelerator else _SIZE_FOR_TIME * self.size

    def use_times(self, timed: Mapping[tuple[Layer, Encoding], float]) -> None:
        """From now on, let these measured times take the place of estimates."""
        self._timed, self._known = timed, {}

    def of(self, choices: Choices) -> Cost:
        each = [self._of_layer(layer, choice.encoding) for layer, choice in choices.items()]
        return Cost(sum(x.bytes for x in each), sum(x.time for x in each), max((x.arena for x in each), default=0))

    def in_bytes(self, choices: Choices) -> float:
        """Return their bytes, and those that their time is worth."""
        cost = self.of(choices)
        return cost.bytes + self.price_of_time * cost.time

    def _of_layer(self, layer: Layer, encoding: Encoding) -> Cost:
        if (layer, encoding) not in self._known:
            size: float = self._job.target.size(layer, encoding) if layer.weights else 0
            if self._is_integer:
                size += _PROMOTED_BYTES.get(encoding.scheme, _FLOAT_BYTES) * (1 + layer.elements / 10_000)
            estimate = (self._nanoseconds(layer, encoding) - self._nanoseconds(layer, UNCHANGED)) / self._whole
            # What runs the float kernel takes the float time. Timing it would only add noise.
            time = self._timed.get((layer, encoding), estimate) if estimate else 0.0
            # A microcontroller unpacks int4 weights before it uses them.
            width, works = _ACTIVATION_BYTES.get(encoding.scheme, 4), self._works[layer]
            arena = max((x.elements * width + (x.weights if encoding.is_packed else 0) for _, x in works), default=0)
            self._known[layer, encoding] = Cost(size, time, arena)
        return self._known[layer, encoding]

    def _nanoseconds(self, layer: Layer, encoding: Encoding) -> float:
        encoding = layer.encoding if encoding == UNCHANGED else encoding
        return sum(repeats * self._job.target.time(layer, encoding, work) for repeats, work in self._works[layer])
