"""Makes a model lose on any processor what it loses on Arm, so that one measurement holds for both.

Given 4-bit weights and 8-bit activations, MatMulNBits gives each block of a row its own scale on x86, but on Arm the
whole row one. An outlying input then costs far more.
"""

from quantizer.formats.onnx.file.protos import Type
from quantizer.formats.onnx.graph import ModelGraph, Node
from quantizer.formats.onnx.passes.draft import Draft
from quantizer.formats.onnx.passes.products import quantize_rows
from quantizer.formats.onnx.weights.coded import INT8_ACTIVATIONS, MATMUL_NBITS
from quantizer.targets.onnxruntime import INTEGER_OPSET, NEWEST_OPSET


def as_on_arm(model: ModelGraph) -> ModelGraph:
    nodes = [node for node in model.nodes if _rounds_by_row(node)]
    if not nodes or not INTEGER_OPSET < model.opset <= NEWEST_OPSET:
        return model
    draft = Draft(model)
    for node in nodes:
        edit, key = draft.edit(node), (node.graph, node.reads[0].name, as_on_arm)
        if key not in draft.derived:
            codes, steps, offsets = quantize_rows(edit.before, node.reads[0].name, -1, has_offset=True)
            values = edit.before.add("Mul", edit.before.cast(codes, Type.UINT8, Type.FLOAT), steps)
            draft.derived[key] = edit.before.add("Sub", values, offsets)
        edit.core.input[0] = draft.derived[key]
    return ModelGraph(draft.finish())


def _rounds_by_row(node: Node) -> bool:
    """Stored zero points, or float16 scales, lead to other kernels."""
    if node.operator != MATMUL_NBITS or node.input(3) or not (scales := node.input(2)):
        return False
    is_half = scales.tensor is not None and scales.tensor.data_type != Type.FLOAT
    return not is_half and (node.attribute("bits", 4), node.attribute("accuracy_level", 0)) == (4, INT8_ACTIVATIONS)
