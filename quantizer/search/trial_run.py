"""A first run of the float model, which counts its work and gives up on a model too large for a quick check."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from quantizer.core.errors import QuantizerError
from quantizer.core.layers import Layer
from quantizer.core.model import EntryPoint, Model
from quantizer.core.runner import Runner
from quantizer.evaluation.probes import layer_work
from quantizer.numerics import Array

#: The check is to fit 256 MiB and a few seconds. It holds about 5 bytes for each weight; 1e10 is about half a second.
MOST_WEIGHTS, MOST_LAYERS, MOST_INPUT_ELEMENTS, MOST_WORK = 32_000_000, 5000, 1 << 22, 1.5e10
#: ONNX Runtime keeps every tapped tensor to the end of the run, so only this many layers are looked at.
_ONNX_TAPS = 12


class TooLarge(QuantizerError):
    def __init__(self, what: str) -> None:
        super().__init__(f"it is too large for a quick check ({what})")


def refuse_large(model: Model, entry: EntryPoint) -> None:
    """What can be told without running it."""
    if len(model.layers) > MOST_LAYERS:
        raise TooLarge(f"over {MOST_LAYERS:,} layers")
    if sum(weight.size for weight in {weight for layer in model.layers for weight in layer.weights}) > MOST_WEIGHTS:
        raise TooLarge(f"over {MOST_WEIGHTS:,} weights")
    if sum(np.prod(port.shape, dtype=float) for port in entry.inputs) > MOST_INPUT_ELEMENTS:
        raise TooLarge(f"over {MOST_INPUT_ELEMENTS:,} input values")


def rehearse_if_onnx(model: Any, feeds: Mapping[str, Array]) -> None:
    """ONNX Runtime runs in this process, so a model that crashes it is first tried in another."""
    if model.format == "onnx":
        from quantizer.runtimes.onnxruntime.rehearsal import rehearse

        rehearse(model.stored, feeds)


class TrialRun:
    def __init__(self, model: Any, runner: Runner) -> None:
        self._model, self._runner = model, runner
        self.work = 0.0  # of the last run, in multiply-adds

    def __call__(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        self.work = 0.0
        self._runner.reset()
        return self._sampled(feeds) if self._model.format == "onnx" else self._counted(feeds)

    def _counted(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        """The count grows as the model runs, which also ends an endless loop."""
        makers = {layer.outputs[0]: layer for layer in self._model.layers if layer.outputs}
        return self._runner.run(feeds, makers.keys(), lambda label, value: self._add(makers[label], value.size))

    def _sampled(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        rehearse_if_onnx(self._model, feeds)
        layers: list[Layer] = [layer for layer in self._model.layers if layer.operand]
        tapped = {layer.outputs[0]: layer for layer in layers[:: len(layers) // _ONNX_TAPS + 1]}
        sizes: dict[str, int] = {}
        outputs = self._runner.run(feeds, tapped.keys(), lambda label, value: sizes.update({label: value.size}))
        positions = 1
        for layer in layers:  # each is taken to work at as many positions as the last that was tapped
            channels = layer.weights[0].channels
            positions = sizes.get(layer.outputs[0], positions * channels) // channels
            self._add(layer, positions * channels)
        return outputs

    def _add(self, layer: Layer, elements: int) -> None:
        self.work += float(layer_work([layer], {layer.outputs[0]: elements})[0])
        if self.work > MOST_WORK:
            raise TooLarge(f"over {MOST_WORK / 1e9:.0f} billion operations for one sample")
