"""`quantizer.inspect`."""

import os
from typing import Any

from quantizer.api.expected_size import Sizes
from quantizer.api.suggestions import advice
from quantizer.core.encoding import UNCHANGED, Choice
from quantizer.core.layers import Layer
from quantizer.core.ledger import recording
from quantizer.core.model import Port
from quantizer.data.export import Export
from quantizer.formats.opening import ModelSource, members_of, open_model
from quantizer.pipeline.preparing import prepare
from quantizer.pipeline.qat import as_written
from quantizer.recipe.rules import Recipe
from quantizer.report.shell import path_word

JSON_VERSION = 1


@recording()
def inspect(model: ModelSource) -> dict[str, Any]:
    """A model's inputs, outputs, signatures and layers, what `quantize` would do, and what to run, as plain data."""
    opened = open_model(model)
    prepared = prepare(opened, Recipe())
    sizes = Sizes(prepared)
    choices = sizes.default
    path = path_word(os.fspath(model)) if isinstance(model, str | os.PathLike) else "MODEL"
    listed = {layer.name for layer in choices}
    floats = {layer.name: layer for layer in opened.layers if layer.weights and layer.name in prepared.qat_layers}
    entries = [
        {"name": entry.signature, "inputs": list(map(_port, entry.inputs)), "outputs": list(map(_port, entry.outputs))}
        for entry in opened.entry_points
    ]
    return {
        "version": JSON_VERSION,
        "format": opened.format,
        "bytes": opened.size,
        "runtime": opened.runtime,
        "releases": opened.releases and opened.releases.to_dict(),
        "members": [{"name": name, "bytes": member.size} for name, member in members_of(opened).items()],
        "inputs": entries[0]["inputs"],
        "outputs": entries[0]["outputs"],
        "signatures": [entry for entry in entries if entry["name"] is not None],
        "layers": [
            _layer(layer, as_written(prepared, layer, choice), floats.get(layer.name))
            for layer, choice in choices.items()
        ],
        "other_layers": [{"name": x.name, "operator": x.operator} for x in opened.layers if x.name not in listed],
        **advice(opened, prepared, sizes, path, Export.beside(model)),
    }


def _port(port: Port) -> dict[str, Any]:
    scale, zero_point = port.quantization or (None, None)
    return {
        "name": port.name,
        "tensor": port.label,
        "shape": [-1 if free else size for size, free in zip(port.shape, port.dynamic, strict=True)],
        "type": port.dtype.name,
        "scale": scale,
        "zero_point": zero_point,
    }


def _layer(layer: Layer, choice: Choice, in_file: Layer | None) -> dict[str, Any]:
    """`in_file` is a trained layer as the file has it, with float weights."""
    return {
        "name": layer.name,
        "operator": layer.operator,
        "weights": [{"name": weight.name, "shape": list(weight.shape)} for weight in layer.weights],
        "elements": layer.elements,
        "bytes": sum(weight.stored_bytes for weight in (in_file or layer).weights),
        "stored_as": "float32" if in_file or layer.encoding == UNCHANGED else str(layer.encoding),
        "by_default": str(choice.encoding),
        "reason": choice.reason,
    }
