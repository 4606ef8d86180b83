"""Which ports, layers and tensors of a quantized model stand for which of the float model's.

Other tools rename tensors, reorder operators and add conversions, so names are trusted only where the structure agrees.
"""

import itertools
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from quantizer.core.errors import ModelError
from quantizer.core.layers import Layer
from quantizer.core.model import EntryPoint, Model, Port
from quantizer.core.runner import Runner, Tap
from quantizer.data.feeds import fitted_shape, shape_text
from quantizer.evaluation.weights import likeness
from quantizer.numerics import Array

_RIVALS = 16  # look-alikes whose weights are compared
_EXPANSION = 12  # operators that one layer may have become
_ALIKE = 0.7  # the cosine above which two weights are the same one


@dataclass(frozen=True, slots=True, eq=False)
class Match:
    """Every key is the float model's, and every value the quantized model's."""

    inputs: Mapping[str, Port]
    outputs: Mapping[str, Port]
    layers: Mapping[Layer, Layer]
    labels: Mapping[str, str]


def match_models(original: Model, entry: EntryPoint, quantized: Model, twin_entry: EntryPoint) -> Match:
    def refuse(cause: str) -> ModelError:
        return ModelError(f"{original.name} and {quantized.name} are not the same model: {cause}")

    if original.format != quantized.format:
        raise refuse(f"one is {original.format} and the other {quantized.format}")
    ports = []
    for kind, ours, theirs in (
        ("inputs", entry.inputs, twin_entry.inputs),
        ("outputs", entry.outputs, twin_entry.outputs),
    ):
        paired = _match_ports(ours, theirs)
        if paired is None:
            raise refuse(f"the {kind} of one are {_described(ours)}, and of the other {_described(theirs)}")
        ports.append(paired)
    inputs, outputs = ports
    matcher = _Matcher(
        original.layers, quantized.layers, {port.label: inputs[port.name].label for port in entry.inputs}
    )
    weighted = [layer for layer in original.layers if layer.weights]
    found = sum(
        layer in matcher.layers or any(label in matcher.labels for label in layer.outputs) for layer in weighted
    )
    if 2 * found < len(weighted):
        raise refuse(f"only {found} of the first one's {len(weighted)} layers with weights are in the second")
    return Match(inputs, outputs, matcher.layers, matcher.labels)


def surviving_layers(original: Model, quantized: Model) -> set[str]:
    """The names of the float model's layers that the quantized one still has, as the same operator."""
    ours, theirs = ([port.label for x in model.entry_points for port in x.inputs] for model in (original, quantized))
    twins = _Matcher(original.layers, quantized.layers, dict(zip(ours, theirs, strict=False))).layers
    return {layer.name for layer, twin in twins.items() if twin.operator == layer.operator}


def _described(ports: Sequence[Port]) -> str:
    return ", ".join(f"{port.name} {shape_text(port)}" for port in ports[:6]) + (", ..." if len(ports) > 6 else "")


def _match_ports(ours: Sequence[Port], theirs: Sequence[Port]) -> dict[str, Port] | None:
    """By name, by label, and then in order among those whose shapes fit."""
    paired: dict[str, Port] = {}
    free = list(theirs)
    for key in (lambda port: port.name, lambda port: port.label, lambda port: None):
        for port in ours:
            twin = (
                None if port.name in paired else next((p for p in free if key(p) == key(port) and _fit(p, port)), None)
            )
            if twin:
                paired[port.name] = twin
                free.remove(twin)
    return paired if len(paired) == len(ours) == len(theirs) else None


def _fit(first: Port, second: Port) -> bool:
    if not first.shape or not second.shape:  # files write an unknown shape as a scalar's
        return True
    if len(first.shape) == len(second.shape):
        axes = zip(first.shape, second.shape, first.dynamic, second.dynamic, strict=True)
        return all(a == b or any(free) for a, b, *free in axes)
    return fitted_shape(first.shape, second) is not None


def _is_conversion(layer: Layer) -> bool:
    return "quantize" in layer.operator.lower() and not layer.weights and bool(layer.inputs)


def _sizes(layer: Layer) -> tuple[int, ...]:
    return tuple(weight.size for weight in layer.weights)


class _Matcher:
    """Walks the float model in order, so that a layer's inputs are matched before it is."""

    def __init__(self, ours: Sequence[Layer], theirs: Sequence[Layer], inputs: Mapping[str, str]) -> None:
        self.layers: dict[Layer, Layer] = {}
        self.labels = dict(inputs)
        self._producers = {label: layer for layer in theirs for label in layer.outputs}
        self._origins: dict[str, str] = {}
        self._named = {layer.name: layer for layer in theirs}
        self._taken: set[Layer] = set()
        # Dicts as ordered sets, from which a layer is dropped once it is taken.
        self._groups: dict[Hashable, dict[Layer, None]] = defaultdict(dict)
        for layer in theirs:
            if _is_conversion(layer):
                self._origins.update(dict.fromkeys(layer.outputs, self._origin(layer.inputs[0])))
            for key in self._keys(layer, layer.inputs):
                self._groups[key][layer] = None
        # What no layer computes, such as a loop's inputs and variables, can only be known by name.
        computed = {label for layer in ours for label in layer.outputs} | self._producers.keys()
        read = {label for layer in theirs for label in layer.inputs} - computed - set(inputs.values())
        self.labels |= {
            label: label for layer in ours for label in layer.inputs if label in read and label not in inputs
        }
        for layer in ours:
            self._match(layer)

    def _origin(self, label: str) -> str:
        return self._origins.get(label, label)

    def _keys(self, layer: Layer, inputs: Iterable[str]) -> tuple[Hashable, Hashable]:
        """Its place in the graph, and its weights' sizes."""
        return (layer.operator, tuple(sorted(map(self._origin, inputs)))), _sizes(layer)

    def _match(self, layer: Layer) -> None:
        twin = self._find(layer)
        if twin:
            self.layers[layer] = twin
            self._taken.add(twin)
            for key in self._keys(twin, twin.inputs):
                del self._groups[key][twin]
        for position, label in enumerate(layer.outputs):
            namesake = self._producers.get(label)
            if twin and twin.operator == layer.operator and len(twin.outputs) == len(layer.outputs):
                self.labels[label] = label if self._follows(namesake, twin) else twin.outputs[position]
            elif namesake and self._may_be(layer, namesake):
                self.labels[label] = label
            elif _is_conversion(layer) and layer.inputs[0] in self.labels:
                self.labels[label] = self.labels[layer.inputs[0]]
            elif twin and twin.weights and len(twin.outputs) == len(layer.outputs) and twin.name == layer.name:
                self.labels[label] = twin.outputs[position]

    def _find(self, layer: Layer) -> Layer | None:
        place, sizes = self._keys(layer, [self.labels.get(label, "") for label in layer.inputs])
        in_place = self._groups.get(place, {})
        namesakes = [self._named.get(layer.name), *(self._producers.get(label) for label in layer.outputs)]
        named = [twin for twin in namesakes if twin and twin not in self._taken and self._may_be(layer, twin)]
        if twin := next((twin for twin in named if twin in in_place), None):
            return twin
        rivals = [twin for twin in itertools.islice(in_place, _RIVALS) if self._may_be(layer, twin)]
        if rivals:
            return max(rivals, key=lambda twin: _likeness(layer, twin)) if len(rivals) > 1 else rivals[0]
        if twin := next((twin for twin in named if twin.operator == layer.operator or twin.weights), None):
            return twin
        for twin in itertools.islice(self._groups.get(sizes, ()) if layer.weights else (), _RIVALS):
            if _likeness(layer, twin) > _ALIKE:
                return twin
        return None

    @staticmethod
    def _may_be(layer: Layer, twin: Layer) -> bool:
        return not layer.weights or not twin.weights or sum(_sizes(layer)) == sum(_sizes(twin))

    def _follows(self, later: Layer | None, earlier: Layer) -> bool:
        """Whether a layer is another, or just what converts and scales the other's result."""
        queue = [later] if later else []
        for layer in itertools.islice(queue, _EXPANSION):
            if layer is earlier:
                return True
            if not layer.weights and layer.operator != earlier.operator:
                queue += [self._producers[label] for label in layer.inputs if label in self._producers]
        return False


def _likeness(layer: Layer, twin: Layer) -> float:
    return likeness(layer.weights[0], twin.weights[0]) if layer.weights and twin.weights else 0.0


class Translated:
    """The quantized model's runner, spoken to in the float model's names."""

    def __init__(self, runner: Runner, match: Match) -> None:
        self._runner, self._match = runner, match

    def feeds(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        fitted = {}
        for name, port in self._match.inputs.items():
            value = feeds[name]
            dtype = value.dtype if port.quantization or value.dtype.kind in "SUO" else port.dtype
            fitted[port.name] = np.asarray(value, dtype).reshape(fitted_shape(value.shape, port) or value.shape)
        return fitted

    def run(
        self, feeds: Mapping[str, Array], taps: Collection[str] = (), on_tap: Tap | None = None
    ) -> dict[str, Array]:
        listeners = defaultdict(list)
        for label in taps:
            if label in self._match.labels:
                listeners[self._match.labels[label]].append(label)

        def relay(label: str, value: Array) -> None:
            for ours in listeners[label] if on_tap else ():
                assert on_tap
                on_tap(ours, value)

        return self._outputs(self._runner.run(self.feeds(feeds), set(listeners), relay))

    def compute(self, label: str, given: Mapping[str, Array]) -> Array | None:
        labels = self._match.labels
        if label not in labels or not given.keys() <= labels.keys():
            return None
        return self._runner.compute(labels[label], self._tensors(given))

    def resume(
        self, known: Mapping[str, Array], label: str, value: Array, taps: Collection[str] = ()
    ) -> dict[str, Array] | None:
        twin = self._match.labels.get(label)
        results = None if twin is None else self._runner.resume(self._tensors(known), twin, value)
        return results and self._outputs(results)

    def reset(self) -> None:
        self._runner.reset()

    def close(self) -> None:
        self._runner.close()

    def _tensors(self, values: Mapping[str, Array]) -> dict[str, Array]:
        return {self._match.labels[label]: value for label, value in values.items() if label in self._match.labels}

    def _outputs(self, results: Mapping[str, Array]) -> dict[str, Array]:
        return {name: results[port.name] for name, port in self._match.outputs.items()}
