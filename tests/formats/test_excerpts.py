"""A part of a model, cut out, gives on the real runtime what it gave within the whole."""

import numpy as np
import pytest

from quantizer.formats.opening import open_model
from quantizer.runtimes.engines import Runtime
from support import graphs, litert, onnx_graphs
from support.builder import Builder
from support.onnx_graphs import node, normal
from support.random_networks import random_network
from tflite_schema.enums import Op
from tflite_schema.writer import to_bytes


@pytest.mark.parametrize("seed", range(8))
def test_two_halves_give_the_whole(seed):
    source = random_network(seed)
    model, inputs = open_model(source), litert.random_inputs(source)
    (entry,), middle = model.entry_points, len(model.layers) // 2
    live = {port.label: value for port, value in zip(entry.inputs, inputs, strict=True)}
    outputs = [port.label for port in entry.outputs]
    for wanted in ([label for layer in model.layers[: middle + 1] for label in layer.outputs], outputs):
        part = model.excerpt(live, wanted)
        results = litert.run(part.to_bytes(), [live[port.label] for port in part.entry_points[0].inputs])
        live |= dict(zip(wanted, results, strict=True))
    assert len(part.layers) < len(model.layers)
    for label, expected in zip(outputs, litert.run(source, inputs), strict=True):
        assert litert.snr(expected, live[label]) > 100


def test_only_the_subgraphs_that_it_calls_come_along():
    b = Builder()
    x = b.input((1, 4))
    for code, name in ((Op.TANH, "first"), (Op.ABS, "second")):
        inner = b.subgraph()
        inner.finish(inner.op(code, [inner.input((1, 4))], (1, 4)))
        options = {
            "decomposition_subgraph_index": inner.index,
            "composite_attributes": np.uint8([0, 0, 1, 0, 0, 36, 1]),
        }
        x = b.op(Op.STABLEHLO_COMPOSITE, [x], (1, 4), "StableHLOComposite", name=name, **options)
        b.graph.operators[-1].options["name"] = name
    values = np.float32([[-3, 2, -1, 0]])
    part = open_model(b.build(x)).excerpt({"first": values}, ["second"])
    assert len(part.graph.subgraphs) == 2
    assert litert.run(part.to_bytes(), [values])[0].tolist() == [[3, 2, 1, 0]]


def test_what_needs_a_variable_or_a_missing_input_has_no_excerpt():
    for graph, is_fed in ((graphs.accumulator(), True), (graphs.diamond(), False)):
        model = open_model(graph if isinstance(graph, bytes) else to_bytes(graph))
        entry = model.entry_points[0]
        given = {port.label: np.zeros(port.shape) for port in entry.inputs if is_fed}
        assert model.excerpt(given, [entry.outputs[0].label]) is None


def test_an_onnx_excerpt_holds_only_its_own_weights():
    feeds, second = {"x": normal(2, 8)}, normal(16, 4)
    nodes = [node("MatMul", ["x", "a"], ["h"]), node("Tanh", ["h"], ["t"]), node("MatMul", ["t", "b"], ["y"])]
    model = open_model(onnx_graphs.model(nodes, feeds, a=normal(8, 16), b=second))
    given = {"x": feeds["x"], "h": normal(3, 16)}
    part = model.excerpt(given, ["y"])
    assert [weight.name for layer in part.layers for weight in layer.weights] == ["b"]
    with Runtime().load(part) as executor:
        assert onnx_graphs.snr(np.tanh(given["h"]) @ second, executor[None].run({"h": given["h"]})["y"]) > 100
