"""Timing models and their layers on this machine's real runtime, with one thread."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress

import numpy as np

from quantizer.core.encoding import UNCHANGED, Encoding
from quantizer.core.errors import ModelError
from quantizer.core.layers import Layer
from quantizer.core.model import Model
from quantizer.core.runner import Call, Runner
from quantizer.evaluation.timing import Timed, time_in_turns
from quantizer.formats.opening import entry_point
from quantizer.numerics import Array
from quantizer.pipeline.job import Job
from quantizer.pipeline.planning import Choices
from quantizer.pipeline.stages import build
from quantizer.runtimes.engines import real_runtime

_LAYER_SECONDS = 0.002
_MOST_LAYERS = 1000  # each is loaded once for each plan. More keep their estimates


class Stopwatch(ExitStack):
    def __init__(self, job: Job) -> None:
        """Each signature is timed on its first calibration sample. Without any, the default one is timed on ones."""
        super().__init__()
        self._job, self._runtime = job, real_runtime(job.model)
        parts = (own for each in job.calibrators for own in each.samples.by_signature().values())
        self._calls = [next(iter(each)).calls[-1] for each in parts]
        if not self._calls:
            phase = next((each for each in reversed(job.phases) if each.name), job.phases[0])
            inputs = entry_point(job.model, phase.signature).inputs
            ones = {port.name: np.ones(phase.shapes.get(port.name, port.shape), port.dtype) for port in inputs}
            self._calls = [Call(phase.signature, ones)]
        self._float = self.enter_context(self._runtime.load(job.original))
        self._float[self._calls[0].signature]  # so that a missing runtime is named before the long work

    def ratio(self, model: Model) -> float:
        """The slowest signature's time over the float model's."""
        if model is self._job.original:
            return 1.0
        with self._runtime.load(model) as quantized:
            times = [time_in_turns(self._float[key], feeds, quantized[key], feeds) for key, feeds in self._calls]
        return max(after / before for before, after in filter(None, times))

    def layer_times(self, plans: Sequence[Choices]) -> dict[tuple[Layer, Encoding], float]:
        """How much longer each layer takes with each encoding than in float, as a share of the float model's time.

        Each is timed alone, right after the float one. Layers that cannot run alone are left out.
        """
        job, found = self._job, dict[tuple[Layer, Encoding], float]()
        for signature, feeds in self._calls if len(job.requests) <= _MOST_LAYERS else ():
            exact = self._float[signature]
            assert isinstance(exact, Timed)
            known = {port.label: feeds[port.name] for port in entry_point(job.model, signature).inputs}
            job.reference.reset()
            job.reference[signature].run(feeds, {x for layer in job.requests for x in layer.inputs}, known.__setitem__)
            whole = exact.latency(feeds, 50 * _LAYER_SECONDS)
            for done, plan in enumerate(plans):
                job.progress("Timing layers", done, len(plans))
                fresh = [x for x, c in plan.items() if c.encoding != UNCHANGED and (x, c.encoding) not in found]
                with self._runtime.load(build(job, plan).model) as quantized:
                    for layer in fresh:
                        extra = _extra_seconds(layer, known, exact, quantized[signature])
                        found |= {} if extra is None else {(layer, plan[layer].encoding): extra / whole}
        return found


def _extra_seconds(layer: Layer, known: dict[str, Array], exact: Timed, quantized: Runner) -> float | None:
    assert isinstance(quantized, Timed)
    if layer.outputs and all(label in known for label in layer.inputs):
        given = {label: known[label] for label in layer.inputs}
        with suppress(ModelError):  # the whole model is timed in any case
            before, after = (each.piece_latency(layer.outputs[0], given, _LAYER_SECONDS) for each in (exact, quantized))
            return None if before is None or after is None else after - before
    return None
