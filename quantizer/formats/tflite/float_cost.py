"""What the layers that still compute in float cost a microcontroller, against the same model with them in int8."""

from collections import Counter

import numpy as np

from quantizer.formats.tflite.work import arithmetic_of, work_of
from quantizer.targets.micro import Micro, float_operators
from tflite_schema.enums import Op, TensorType
from tflite_schema.graph import Model, Quantization, Tensor

_ANY_SCALE = Quantization(np.ones(1, np.float32), np.zeros(1, np.int64))


def float_cost_notes(model: Model, target: Micro) -> list[str]:
    kinds = Counter(operator.kind for operator in float_operators(model))
    if not kinds:
        return []
    narrow, listed = _in_int8(model), ", ".join(f"{count} {kind}" for kind, count in kinds.items())
    slower = _nanoseconds(model, target) / _nanoseconds(narrow, target)
    return [
        f"Float layers remain ({listed}). By estimate they make the arena {target.arena_bytes(model):,} bytes where "
        f"int8 would need {target.arena_bytes(narrow):,}, and a run take {slower:.1f} times as long, "
        "or more without an FPU."
    ]


def _nanoseconds(model: Model, target: Micro) -> float:
    stored, slow = {tensor for tensor in model.tensors() if tensor.data is not None}, set(target.off_fast_path(model))
    return sum(target.rates.nanoseconds(work_of(o, stored), arithmetic_of(o), o in slow) for o in model.operators())


def _in_int8(model: Model) -> Model:
    """Return a sketch of the model in int8 that is never run: its shapes and types, without idle conversions."""
    sketch, _ = model.copy()
    ports = {tensor for graph in sketch.subgraphs for tensor in (*graph.inputs, *graph.outputs)}
    for operator in float_operators(sketch):
        for tensor in filter(None, (*operator.inputs, *operator.outputs)):
            if tensor.type == TensorType.FLOAT32:
                tensor.type, tensor.quantization = TensorType.INT8, _ANY_SCALE
    for graph in sketch.subgraphs:
        merged: dict[Tensor | None, Tensor | None] = {}
        for operator in graph.operators:
            source, result = operator.input(0), operator.outputs[0] if operator.outputs else None
            is_conversion = operator.code in (Op.QUANTIZE, Op.DEQUANTIZE) and result not in ports
            if is_conversion and source and result and source.type == result.type:
                merged[result] = merged.get(source, source)
            operator.inputs = [merged.get(tensor, tensor) for tensor in operator.inputs]
        graph.operators = [o for o in graph.operators if merged.keys().isdisjoint(o.outputs)]
        graph.tensors = [tensor for tensor in graph.tensors if tensor not in merged]
    return sketch.link()
