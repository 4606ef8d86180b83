"""Where a model's weights are stored, and every place that reads them."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from quantizer.core import layers
from quantizer.core.layers import REPORTED_ELEMENTS, CustomOperator, Weight
from quantizer.formats.tflite.constants import Constant
from quantizer.targets.tflite.operators import Weights, weight_facts
from tflite_schema.enums import Op, TensorType
from tflite_schema.graph import FormatError, Model, Operator, Subgraph, Tensor

#: Tensors can share bytes, but a model's weights may not come to more than this many times what it stores.
MAX_WEIGHT_EXPANSION = 16
_FLOATS = (TensorType.FLOAT32, TensorType.FLOAT16)
_OPAQUE = (Op.CUSTOM, Op.WHILE, Op.IF, Op.STABLEHLO_COMPOSITE, Op.STABLEHLO_DOT_GENERAL, Op.STABLEHLO_CONVOLUTION)


@dataclass(slots=True, eq=False, kw_only=True)
class Use(layers.Use):
    graph: Subgraph
    node: Operator
    tensor: Tensor
    constant: Constant
    weight: "Site" = field(init=False)


@dataclass(slots=True, eq=False, kw_only=True)
class Site(Weight):
    """A weight and the tensors that store it. It is folded if every reader moves its axes the same way.

    Otherwise it keeps its layout, and whatever cannot read codes gets the float tensor back from a DEQUANTIZE.
    """

    uses: list[Use] = field(repr=False)
    roots: list[tuple[Subgraph, Tensor]]
    fixed: str


def find_uses(
    model: Model, constants: Mapping[Tensor, Constant], declared: Mapping[str, CustomOperator]
) -> dict[Operator, list[Use]]:
    by_operator: dict[Operator, list[Use]] = {}
    by_storage: dict[object, list[Use]] = defaultdict(list)
    for graph in model.subgraphs:
        for operator in graph.operators:
            if uses := _uses_of(graph, operator, constants, weight_facts(operator.code, declared.get(operator.kind))):
                by_operator[operator] = uses
                for use in uses:
                    by_storage[_storage(use.constant.root)].append(use)

    roots: dict[object, list[tuple[Subgraph, Tensor]]] = defaultdict(list)
    for graph in model.subgraphs:
        for tensor in graph.tensors:
            if tensor in constants and tensor.producer is None:
                roots[_storage(tensor)].append((graph, tensor))
    outputs = model.outputs()
    # Bytes that another tensor keeps in the file would not be saved.
    kept = {
        id(tensor.data)
        for storage, holders in roots.items()
        for _, tensor in holders
        if storage not in by_storage and tensor.data is not None and (tensor.consumers or tensor in outputs)
    }
    weight_inputs = {(use.node, use.position) for uses in by_operator.values() for use in uses}
    for storage, uses in by_storage.items():
        site = _site(roots[storage], uses, _other_readers(roots[storage], constants, weight_inputs, outputs), kept)
        for use in uses:
            use.weight, use.has_stored_layout = site, site.is_folded or not use.constant.moves
            use.is_direct = use.has_stored_layout and use.channel_axis == site.channel_axis
    _refuse_expansion([uses[0].constant.root for uses in by_storage.values()])
    return by_operator


def _storage(root: Tensor) -> object:
    is_plain = root.data is not None and root.type in _FLOATS and root.sparsity is None
    return (id(root.data), root.shape, root.type) if is_plain else root


def _uses_of(
    graph: Subgraph, operator: Operator, constants: Mapping[Tensor, Constant], facts: Weights | None
) -> list[Use]:
    if facts is None and operator.code not in _OPAQUE:
        return []
    uses = []
    for position in facts.inputs if facts else range(len(operator.inputs)):
        tensor = operator.input(position)
        if tensor is None or tensor not in constants or not tensor.shape or tensor.size <= 0:
            continue
        is_real = tensor.type in _FLOATS or tensor.quantization or tensor.blocks
        if is_real and (facts or (len(tensor.shape) > 1 and tensor.size >= REPORTED_ELEMENTS)):
            axis = _channel_axis(operator, facts) % len(tensor.shape)
            reading = operator.kind, position, tensor.shape, axis
            uses.append(Use(*reading, graph=graph, node=operator, tensor=tensor, constant=constants[tensor]))
    return uses


def _channel_axis(operator: Operator, facts: Weights | None) -> int:
    if operator.code == Op.GATHER:
        return int(operator.option("axis"))
    if operator.code == Op.BATCH_MATMUL and operator.option("adj_y"):
        return -2
    return facts.channel_axis if facts else 0


def _other_readers(
    roots: list[tuple[Subgraph, Tensor]],
    constants: Mapping[Tensor, Constant],
    weight_inputs: set[tuple[Operator, int]],
    outputs: set[Tensor],
) -> list[Operator | None]:
    """Return the operators that read the stored values as anything but weights; None for a subgraph's output."""
    readers: list[Operator | None] = []
    pending = [tensor for _, tensor in roots]
    while pending:
        tensor = pending.pop()
        if tensor in outputs:
            readers.append(None)
        for reader in tensor.consumers:
            if reader.outputs and reader.outputs[0] in constants and reader.inputs[0] is tensor:
                pending.append(reader.outputs[0])
            elif any(x is tensor and (reader, at) not in weight_inputs for at, x in enumerate(reader.inputs)):
                readers.append(reader)
    return readers


def _site(roots: list[tuple[Subgraph, Tensor]], uses: list[Use], others: list[Operator | None], kept: set[int]) -> Site:
    root = uses[0].constant.root
    is_folded = not others and len({use.constant.moves for use in uses}) == 1
    # A product's channels matter more than a table's rows, which cost nothing to dequantize along any axis.
    candidates = [use for use in uses if is_folded or not use.constant.moves]
    first = min(candidates, key=lambda use: use.node.code == Op.GATHER, default=None)
    constant = first.constant if first else Constant(root)
    shape = (first.tensor if first else root).shape or (1,)
    facts = weight_facts(first.node.code) if first else None
    kernel_axes = facts.kernel_axes if facts and len(facts.kernel_axes) + 2 == len(shape) else ()
    scales = root.quantization.scale if root.quantization else None
    if root.blocks and root.blocks.scales.data is not None:
        scales = Constant(root.blocks.scales).values().astype("float32")

    fixed = ""
    if root.sparsity is not None:
        fixed = "sparse"
    elif root.type == TensorType.BFLOAT16:
        fixed = "stored as bfloat16"
    elif root.type not in _FLOATS or any(use.constant.is_fake_quantized for use in uses):
        fixed = "already quantized"
    elif id(root.data) in kept:
        fixed = "a tensor that is not a weight shares its bytes"
    elif None in others:
        # XNNPACK folds the DEQUANTIZE of a constant, and then never writes it to the output.
        fixed = "also an output"
    elif any(reader and _needs_stored_input(reader) for reader in others):
        fixed = "also read by an operator that needs a stored constant"
    elif not is_folded and root.type == TensorType.FLOAT16 and not all(_only_widened(x) for _, x in roots):
        fixed = "also read as float16"
    weight = root.label, shape, first.channel_axis if first else 0, _bytes(root), constant.values, kernel_axes, scales
    return Site(*weight, uses=uses, is_folded=is_folded, roots=roots, fixed=fixed)


def _needs_stored_input(reader: Operator) -> bool:
    """Tell whether a reader needs a stored constant.

    What a custom operator needs is unknown, and XNNPACK refuses a dequantized bias beside hybrid weights.
    """
    return reader.code == Op.CUSTOM or (reader.code != Op.BATCH_MATMUL and weight_facts(reader.code) is not None)


def _only_widened(root: Tensor) -> bool:
    return all(reader.code == Op.DEQUANTIZE for reader in root.consumers)


def _bytes(root: Tensor) -> int:
    scales = 4 * len(root.quantization.scale) if root.quantization else 0
    blocks = root.blocks.scales.data if root.blocks else None
    return sum(len(data) for data in (root.data, blocks) if data is not None) + scales


def _refuse_expansion(roots: list[Tensor]) -> None:
    buffers = [root.data for root in roots if root.data is not None and root.type in _FLOATS]
    stored = sum({id(data): len(data) for data in buffers}.values())
    if sum(map(len, buffers)) > MAX_WEIGHT_EXPANSION * stored + (1 << 20):
        raise FormatError(
            f"its weights share bytes under so many shapes that they pass {MAX_WEIGHT_EXPANSION} times it"
        )
