"""Which layers' sensitivities can be measured in reasonable time, and estimates for the rest.

A probe puts one quantized layer's output into the float model and runs the rest of that. Doing so for every layer is
quadratic. Work is counted in multiply-adds, never by the clock, so that the same input gives the same result.
"""

import bisect
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from quantizer.core.layers import Layer
from quantizer.core.runner import Runner
from quantizer.core.timing import Work
from quantizer.evaluation.outputs import Criterion
from quantizer.numerics import Array

SAMPLES, _FEWEST_SAMPLES, _MOST_SAMPLES = 8, 2, 128
#: The probes get the work of this many runs of the model, or `SMALL_WORK` (a few seconds) if that is more.
RUNS = 64
SMALL_WORK = 1.5e11
#: Where a run takes this much, each layer gets one probe. It takes one sample, if each output has this many values.
_LONG_RUN, _AMPLE_VALUES = 1e10, 1 << 16
_RUNS_A_SAMPLE = 3  # in float, quantized, and a layer at a time
_NEIGHBOURS = 3  # on each side


class Probe(NamedTuple):
    candidate: int
    layer: int  # its position in the order that the layers run


def layer_work(layers: Sequence[Layer], sizes: Mapping[str, int]) -> Array:
    """Return each layer's effort, from the sizes of the tensors that were computed, in all the turns of a loop."""

    def cost(layer: Layer) -> float:
        made = [sizes[label] for label in layer.outputs if label in sizes]
        row = sum(weight.size // max(weight.channels, 1) for weight in layer.weights)
        return Work(sum(made) * row, 2 * sum(made)).effort if made else 0.0

    return np.array([cost(layer) for layer in layers])


def run_work(reference: Runner, layers: Sequence[Layer], feeds: Mapping[str, Array]) -> Array:
    """`layer_work` for one sample."""
    sizes = Counter[str]()
    reference.reset()
    taps = {label for layer in layers for label in layer.outputs}
    reference.run(feeds, taps, lambda label, value: sizes.update({label: value.size}))
    return layer_work(layers, sizes)


def affordable_count(
    reference: Runner, layers: Sequence[Layer], feeds: Mapping[str, Array], usual: int = SAMPLES
) -> int:
    """Return how many samples to use: more than usual where the model is small enough to probe every layer on them.

    It is fewer where one run takes seconds, since such a sample has thousands of positions.
    """
    work = run_work(reference, layers, feeds)
    least = np.clip(SMALL_WORK / max(_RUNS_A_SAMPLE * work.sum(), 1), _FEWEST_SAMPLES, usual)
    return int(np.clip(SMALL_WORK / max(work[::-1].cumsum().sum(), 1), least, _MOST_SAMPLES))


def choose_probes(
    local: Mapping[Probe, float], work: Array, samples: int, allowed: float, output_size: int
) -> tuple[list[Probe], int]:
    """Return the probes to run within the work allowed, and on how many samples. Samples are given up first."""
    probes = _by_priority(local)
    if not probes:
        return [], 0
    if work.sum() >= _LONG_RUN:
        probes = probes[: len({probe.layer for probe in probes})]
        samples = 1 if output_size >= _AMPLE_VALUES else samples
    from_here_on = work[::-1].cumsum()[::-1]
    spent = np.cumsum([from_here_on[probe.layer] for probe in probes])  # on one sample
    samples = min(samples, max(_FEWEST_SAMPLES, int(allowed / spent[-1])))
    affordable = int(np.searchsorted(spent * samples, allowed, "right"))
    return sorted(probes[: max(affordable, 1)]), samples


def _by_priority(local: Mapping[Probe, float]) -> list[Probe]:
    """The noisiest first, but each layer once before any layer twice, since one probe gives that layer's gain."""
    seen, turns = Counter[int](), {}
    for probe in sorted(filter(local.get, local), key=lambda probe: -local[probe]):
        turns[probe] = seen[probe.layer]
        seen[probe.layer] += 1
    return sorted(turns, key=turns.__getitem__)


class Gains:
    """How much of a layer's own noise reaches each output, from the probes that were run."""

    def __init__(self, local: Mapping[Probe, float], measured: Mapping[Probe, Mapping[Criterion, float]]) -> None:
        # A layer's mildest probe comes last and is kept, since small errors pass through most linearly.
        self._gains = {
            probe.layer: {name: noise / local[probe] for name, noise in measured[probe].items()}
            for probe in sorted(measured, key=lambda probe: -local[probe])
            if local[probe] < np.inf
        }
        self._layers = sorted(self._gains)

    def estimate(self, layer: int, output: Criterion, noise: float) -> float:
        """By the layer's own gain if it has one, or else by the median of its neighbours'."""
        if not 0 < noise < np.inf:
            return noise
        at = bisect.bisect(self._layers, layer)
        near = [layer] if layer in self._gains else self._layers[max(at - _NEIGHBOURS, 0) : at + _NEIGHBOURS]
        return noise * statistics.median([self._gains[each].get(output, 1.0) for each in near] or [1.0])
