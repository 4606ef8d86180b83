"""How much each layer computes, from the shapes that ONNX can infer."""

import math
from collections.abc import Mapping, Sequence

from quantizer.core.layers import Layer
from quantizer.core.timing import Work

_FREE = ("Reshape", "Squeeze", "Unsqueeze", "Flatten", "Shape", "Identity", "QuantizeLinear", "DequantizeLinear")
_PRODUCTS = ("MatMul", "Gemm")


def layer_work(layers: Sequence[Layer], shapes: Mapping[str, tuple[int, ...]], rows: int) -> dict[Layer, Work]:
    """A layer whose shapes are unknown is taken to work on as many rows as the one before it, or at first on `rows`."""
    works = {}
    for layer in layers:
        works[layer] = work = _work_of(layer, shapes, max(rows, 1))
        rows = work.products // work.weights if work.weights else rows
    return works


def _work_of(layer: Layer, shapes: Mapping[str, tuple[int, ...]], usual_rows: int) -> Work:
    if layer.operator in _FREE:
        return Work()
    written, read = (sum(math.prod(shapes.get(each, (0,))) for each in end) for end in (layer.outputs, layer.inputs))
    if layer.operator == "Gather":
        return Work(elements=2 * written)
    if not layer.weights:
        source = shapes.get(layer.inputs[0], ()) if layer.operator in _PRODUCTS and layer.inputs else ()
        return Work(written * source[-1] if source else 0, written + read)
    weight = layer.weights[0]
    if layer.operator == "ConvTranspose":  # every weight is used once at each position of its input
        positions = read // weight.shape[0]
    else:
        positions = math.prod(shapes.get(layer.outputs[0], (0,))) // weight.channels
    positions = positions or usual_rows
    elements = written + read if written and read else positions * (weight.channels + weight.columns)
    return Work(positions * layer.elements, elements, layer.elements, layer.is_depthwise)
