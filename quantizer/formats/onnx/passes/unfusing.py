"""Takes the products out of ONNX Runtime's fused operators, so that they get integer kernels and calibration.

Each becomes a standard operator under the fused node's name. What stays float the runtime fuses again as it loads.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from quantizer.core.graph import Preparing
from quantizer.formats.onnx.file.protos import MICROSOFT, Type, pb, set_attributes
from quantizer.formats.onnx.file.stored import Stored
from quantizer.formats.onnx.graph import Node, Value
from quantizer.formats.onnx.layers import Layers
from quantizer.formats.onnx.passes.draft import Draft
from tflite_schema.graph import UniqueNames

#: The activations that are standard operators, with the names of their parameters.
_ACTIVATIONS = {
    **dict.fromkeys(("Relu", "Tanh", "Sigmoid", "Softsign", "Softplus"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
    "Clip": ("min", "max"),
}
_CLIP_INPUTS_SINCE, _SPLIT_INPUT_SINCE = 11, 13
_MASK, _PAST, _ATTENTION_BIAS = 3, 4, 5  # Attention's inputs
_ATTENTION_OPTIONS = ("num_heads", "scale", "mask_filter_value", "unidirectional")


class _Unfusing:
    """One node while it is taken apart. The added nodes are layers too, so they get ordinary names."""

    def __init__(
        self, draft: Draft, node: Node, columns: int, names: UniqueNames, rank_of: Callable[[Value], int]
    ) -> None:
        self.draft, self.node, self.rank_of, self._names = draft, node, rank_of, names
        self.columns = columns  # of its weights
        self.inputs = [*node.proto.input, *[""] * _ATTENTION_BIAS]
        self._base = node.proto.name or node.outputs[0].port

    def become(self, operator: str, *inputs: str, kept: Collection[str] = ()) -> str:
        """Change the node into a product with some of its attributes, and return the name of that one's result."""
        edit = self.draft.edit(self.node)
        edit.become(operator, *inputs, **self.attributes(kept))
        edit.core.ClearField("domain")
        edit.core.name, edit.core.output[:] = self._base, [self._name("product")]
        return str(edit.core.output[0])

    def attributes(self, names: Collection[str]) -> dict[str, Any]:
        return {each.name: self.node.attribute(each.name) for each in self.node.proto.attribute if each.name in names}

    def then(self, operator: str, *inputs: str, outputs: int = 1, domain: str = "", **attributes: Any) -> list[str]:
        results = [self._name(operator) for _ in range(outputs)]
        added = pb.NodeProto(name=results[0], op_type=operator, input=inputs, output=results, domain=domain)
        set_attributes(added, **attributes)
        self.draft.edit(self.node).after.nodes.append(added)
        return results

    def activate(self, result: str, operator: str, parameters: Mapping[str, float]) -> None:
        if operator == "Clip" and self.draft.model.opset >= _CLIP_INPUTS_SINCE:
            self.then(operator, result, *(self.draft.constant(np.float32(each)) for each in parameters.values()))
        else:
            self.then(operator, result, **dict[str, Any](parameters))

    def _name(self, role: str) -> str:
        return self._names.claim(f"{self._base}/{role}")


def _gemm(step: _Unfusing) -> bool:
    activation = step.node.attribute("activation", b"").decode(errors="replace")
    if activation not in _ACTIVATIONS or activation == "Clip":
        return False
    result = step.become("Gemm", *step.node.proto.input, kept=("alpha", "beta", "transA", "transB"))
    given = step.attributes([f"activation_{name}" for name in _ACTIVATIONS[activation]])
    step.activate(result, activation, {name.removeprefix("activation_"): value for name, value in given.items()})
    return True


def _convolution(step: _Unfusing) -> bool:
    activation = step.node.attribute("activation", b"").decode(errors="replace")
    values = step.node.attribute("activation_params", ())
    if activation and (activation not in _ACTIVATIONS or len(values) != len(_ACTIVATIONS[activation])):
        return False
    kept = ("auto_pad", "dilations", "group", "kernel_shape", "pads", "strides")
    result = step.become("Conv", *filter(None, step.inputs[:3]), kept=kept)
    if term := step.inputs[3]:
        (result,) = step.then("Add", result, term)
    if activation:
        step.activate(result, activation, dict(zip(_ACTIVATIONS[activation], values, strict=True)))
    return True


def _product(step: _Unfusing) -> bool:
    node, (x, weights) = step.node, step.inputs[:2]
    if any(node.attribute(name, 0) for name in ("transA", "transBatchA", "transBatchB")):
        return False
    if node.attribute("transB", 0):
        weights = step.draft.edit(node).before.transpose(weights, (1, 0))
    result = step.become("MatMul", x, weights)
    if (alpha := node.attribute("alpha", 1.0)) != 1:
        step.then("Mul", result, step.draft.constant(np.float32(alpha)))
    return True


def _attention(step: _Unfusing) -> bool:
    """QAttention would take every form, but it gives all tokens of a batch one scale. Here each has its own."""
    node, inputs, mask = step.node, step.inputs, step.node.input(_MASK)
    is_lengths = mask and mask.comes_from(f"{MICROSOFT}.EmbedLayerNormalization")
    is_summed = mask and mask.producer and mask.comes_from("ReduceSum") and not mask.producer.attribute("keepdims", 1)
    # A vector may also hold where sequences start, which MultiHeadAttention does not take.
    if mask and not (is_lengths or is_summed or step.rank_of(mask) in (2, 3)):
        return False
    if node.input(_PAST) or len(node.outputs) > 1 or node.attribute("do_rotary", 0):
        return False
    result, opset = step.become("MatMul", *inputs[:2]), step.draft.model.opset
    sizes = node.attribute("qkv_hidden_sizes", ()) or [step.columns // 3] * 3
    if opset >= _SPLIT_INPUT_SINCE:
        parts = step.then("Split", result, step.draft.integers(sizes), outputs=3, axis=-1)
    else:
        parts = step.then("Split", result, outputs=3, axis=-1, split=list(sizes))
    others = inputs[2], inputs[_MASK], inputs[_ATTENTION_BIAS]
    step.then("MultiHeadAttention", *parts, *others, domain=MICROSOFT, **step.attributes(_ATTENTION_OPTIONS))
    return True


_FUSED: dict[str, Callable[[_Unfusing], bool]] = {
    f"{MICROSOFT}.FusedGemm": _gemm,
    f"{MICROSOFT}.FusedConv": _convolution,
    f"{MICROSOFT}.FusedMatMul": _product,
    f"{MICROSOFT}.TransposeMatMul": _product,
    f"{MICROSOFT}.Attention": _attention,
}


def unfuse(layers: Layers, preparing: Preparing, rank_of: Callable[[Value], int]) -> tuple[Stored, list[str]] | None:
    """Return the model and the names of the layers that were taken apart, or None if there are none."""
    fused = [
        (layer, place)
        for layer, place in layers.places.items()
        if place.node.operator in _FUSED and layer.name not in preparing.kept and not layer.fixed
        if layer.elements >= preparing.fewest_unfused
        if [(use.position, use.constant.type) for use in place.uses] == [(1, Type.FLOAT)]
        if len(place.uses[0].shape) == 2 or _FUSED[place.node.operator] is _convolution
    ]
    if not fused:
        return None
    draft, model, done = Draft(layers.model), layers.model, []
    names = UniqueNames({value.name for value in model.values.values()} | {node.proto.name for node in model.nodes})
    for layer, place in fused:
        if _FUSED[place.node.operator](_Unfusing(draft, place.node, place.uses[0].shape[-1], names, rank_of)):
            done.append(layer.name)
    return (draft.finish(), done) if done else None
