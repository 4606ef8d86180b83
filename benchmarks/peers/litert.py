"""Run Google's litert-quantizer at its best: `litert.py FLOAT OUT RECIPE[:ALGORITHM] [--data SAMPLES.npz]`.

As shipped it skips float16 weights and old operator codes, and cannot calibrate without a signature. So the model is
first repaired for it, and a race times its own command instead of this.
"""

import sys
from pathlib import Path

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as fb
from litert_quantizer import quantizer, recipe


def widen_float16(model, graph):
    """Replace each constant float16 -> DEQUANTIZE pair by a float32 constant."""
    kept = []
    for op in graph.operators:
        source, target = graph.tensors[op.inputs[0]], graph.tensors[op.outputs[0]]
        data = model.buffers[source.buffer].data
        is_dequantize = model.operatorCodes[op.opcodeIndex].builtinCode == fb.BuiltinOperator.DEQUANTIZE
        if is_dequantize and source.type == fb.TensorType.FLOAT16 and data is not None:
            model.buffers.append(fb.BufferT(data=data.view(np.float16).astype(np.float32).view(np.uint8)))
            target.buffer, source.shape = len(model.buffers) - 1, None
        else:
            kept.append(op)
    graph.operators = kept


def drop_unused(model, graph):
    used = sorted({int(i) for x in [graph, *graph.operators] for i in [*x.inputs, *x.outputs] if i >= 0})
    for tensor in (t for i, t in enumerate(graph.tensors) if i not in set(used)):
        if not any(graph.tensors[i].buffer == tensor.buffer for i in used):
            model.buffers[tensor.buffer].data = None
    index = {old: new for new, old in enumerate(used)} | {-1: -1}
    graph.tensors = [graph.tensors[i] for i in used]
    for x in [graph, *graph.operators]:
        x.inputs, x.outputs = [index[i] for i in x.inputs], [index[i] for i in x.outputs]


def repaired(path):
    model = fb.ModelT.InitFromPackedBuf(bytearray(Path(path).read_bytes()))
    graph = model.subgraphs[0]
    for code in model.operatorCodes:
        code.builtinCode = max(code.builtinCode, code.deprecatedBuiltinCode)
    if any(t.type == fb.TensorType.FLOAT16 for t in graph.tensors):
        widen_float16(model, graph)
        drop_unused(model, graph)
    if not model.signatureDefs:
        ends = ([fb.TensorMapT(graph.tensors[i].name, int(i)) for i in x] for x in (graph.inputs, graph.outputs))
        model.signatureDefs = [fb.SignatureDefT(*ends, signatureKey=b"serving_default")]
    builder = flatbuffers.Builder(0)
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytearray(builder.Output()), model.signatureDefs[0]


def main(source, out, choice, _=None, calibration=None):
    name, _, algorithm = choice.partition(":")
    content, signature = repaired(source)
    job = quantizer.Quantizer(content, getattr(recipe, name)(**({"algorithm_key": algorithm} if algorithm else {})))
    statistics = None
    if job.need_calibration:
        arrays = dict(np.load(calibration))
        keys = [signature.inputs[0].name.decode()] if len(arrays) == 1 else list(arrays)
        feeds = [dict(zip(keys, values, strict=False)) for values in zip(*arrays.values(), strict=False)]
        statistics = job.calibrate({signature.signatureKey.decode(): feeds}, num_threads=1)
    Path(out).write_bytes(job.quantize(statistics, enable_progress_report=False).quantized_model)


if __name__ == "__main__":
    main(*sys.argv[1:])
