"""A model as objects that point at each other. Indices exist only in the reader and the writer.

Each object keeps, in `rest`, the fields of its table that have no attribute, so that they are written back.
Arrays and records are shared between copies of a model: replace them, never change them in place.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tflite_schema.computed import Data
from tflite_schema.enums import Op, TensorType
from tflite_schema.tables import Record

#: The types whose elements NumPy holds as the file does.
DTYPES: dict[int, np.dtype[Any]] = {
    kind: np.dtype(kind.name.lower())
    for kind in TensorType
    if kind.name.lower() in np.sctypeDict and kind not in (TensorType.STRING, TensorType.BFLOAT16)
    if not kind.name.startswith("FLOAT8") and kind not in (TensorType.INT4, TensorType.INT2, TensorType.UINT4)
}
#: The bits of an element, for the types that have a fixed width.
BITS: dict[int, int] = {kind: 8 * dtype.itemsize for kind, dtype in DTYPES.items()} | {
    TensorType.INT4: 4,
    TensorType.UINT4: 4,
    TensorType.INT2: 2,
    TensorType.BFLOAT16: 16,
    TensorType.FLOAT8_E4M3FN: 8,
    TensorType.FLOAT8_E5M2: 8,
}
_OP_NAMES = {op.value: op.name for op in Op}
_TYPE_NAMES = {kind.value: kind.name.lower() for kind in TensorType}


class FormatError(ValueError):
    """The bytes are not a model that can be read and written back whole."""


class UnknownFormat(FormatError):
    """The bytes hold something newer than these tables, and may well be sound."""


@dataclass(frozen=True, slots=True, eq=False)
class Quantization:
    """The mapping `real = (code - zero_point) * scale`, with one pair for the tensor or for each index along `axis`."""

    scale: NDArray[np.float32]
    zero_point: NDArray[np.int64]
    axis: int = 0


@dataclass(frozen=True, slots=True, eq=False)
class Blocks:
    """One scale for each block: usually `size` elements of a row. No operator lists the tensors that hold them."""

    scales: "Tensor"
    zero_points: "Tensor | None"
    size: int
    details: Record = field(default_factory=lambda: Record("BlockwiseQuantization"))

    def extents(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return a block's length along each axis of a tensor of that shape."""
        if given := self.details.get("block_shape"):
            return (1,) * (len(shape) - len(given)) + tuple(given)
        if self.details.table == "BlockwiseQuantization":
            return (1,) * (len(shape) - 1) + (self.size,)
        # Each index of the listed axes has its own scales. Blocks, if there are any, run along the last other axis.
        listed = self.details["quantized_dimensions"] or ()
        extents = [1 if axis in listed else length for axis, length in enumerate(shape)]
        if self.size and shape:
            extents[max((axis for axis in range(len(shape)) if axis not in listed), default=-1)] = self.size
        return tuple(extents)


@dataclass(slots=True, eq=False)
class Tensor:
    name: str
    shape: tuple[int, ...]
    type: int = TensorType.FLOAT32
    data: Data | None = None  # tensors behind one buffer hold the same object
    quantization: Quantization | None = None
    blocks: Blocks | None = None
    shape_signature: tuple[int, ...] | None = None
    is_variable: bool = False
    sparsity: Record | None = None
    rest: Record = field(default_factory=lambda: Record("Tensor"), repr=False)
    # Set by Model.link. The label is the name, made unique in the model; a copy keeps it.
    label: str = ""
    producer: "Operator | None" = field(default=None, repr=False)
    consumers: list["Operator"] = field(default_factory=list, repr=False)

    @classmethod
    def constant(cls, name: str, values: np.ndarray, quantization: Quantization | None = None) -> "Tensor":
        kind = TensorType[values.dtype.name.upper()]
        return cls(name, values.shape, kind, np.ascontiguousarray(values).reshape(-1).view(np.uint8), quantization)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def type_name(self) -> str:
        return _TYPE_NAMES.get(self.type, f"type {self.type}")


@dataclass(frozen=True, slots=True, eq=False)
class Bytecode:
    """A DISPATCH_OP's program for an NPU, which follows the flatbuffer at a multiple of `alignment`."""

    data: NDArray[np.uint8]  # operators that share a program hold the same object
    alignment: int


@dataclass(slots=True, eq=False)
class Operator:
    code: int
    inputs: list[Tensor | None]
    outputs: list[Tensor]
    options: Record | None = None  # builtin_options or builtin_options_2, whichever it has
    version: int = 1
    custom_code: str | None = None
    custom_options: NDArray[np.uint8] | None = None
    intermediates: list[Tensor] = field(default_factory=list)
    rest: Record = field(default_factory=lambda: Record("Operator"), repr=False)
    bytecode: Bytecode | None = None

    @property
    def kind(self) -> str:
        """The built-in's name, such as CONV_2D, or a custom operator's own."""
        if self.code == Op.CUSTOM and self.custom_code:
            return printable(self.custom_code)
        return _OP_NAMES.get(self.code) or f"BUILTIN_{self.code}"

    def input(self, position: int) -> Tensor | None:
        """Return an optional input, which a file may mark as absent or simply leave off."""
        return self.inputs[position] if position < len(self.inputs) else None

    def option(self, name: str, absent: Any = 0) -> Any:
        """Return an option's value; `absent` if the operator has no table with that field."""
        try:
            return absent if self.options is None else self.options[name]
        except KeyError:
            return absent


@dataclass(slots=True, eq=False)
class Subgraph:
    tensors: list[Tensor] = field(default_factory=list)
    inputs: list[Tensor] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)
    operators: list[Operator] = field(default_factory=list)  # in the order they run
    control_edges: list[tuple[Operator, Operator]] = field(default_factory=list)
    rest: Record = field(default_factory=lambda: Record("SubGraph"), repr=False)

    def add(self, tensor: Tensor) -> Tensor:
        self.tensors.append(tensor)
        return tensor


@dataclass(slots=True, eq=False)
class Signature:
    key: str
    subgraph: Subgraph
    inputs: list[tuple[str, Tensor]]
    outputs: list[tuple[str, Tensor]]
    rest: Record = field(default_factory=lambda: Record("SignatureDef"), repr=False)


@dataclass(slots=True, eq=False)
class Model:
    subgraphs: list[Subgraph]  # never reordered, since the options of IF, WHILE and composites count them
    signatures: list[Signature] = field(default_factory=list)
    metadata: list[tuple[str, NDArray[np.uint8] | None]] = field(default_factory=list)
    unnamed_metadata: list[NDArray[np.uint8] | None] = field(default_factory=list)
    trailer: bytes = b""  # what follows the model in its file: usually a ZIP of labels
    rest: Record = field(default_factory=lambda: Record("Model", version=3), repr=False)
    namespace: str = ""  # tells its labels from those of the other models in a bundle; never written

    def qualified(self, name: str) -> str:
        return f"{self.namespace}/{name}" if self.namespace else name

    def unqualified(self, label: str) -> str:
        return label.removeprefix(self.qualified(""))

    def tensors(self) -> Iterator[Tensor]:
        return (tensor for subgraph in self.subgraphs for tensor in subgraph.tensors)

    def operators(self) -> Iterator[Operator]:
        return (operator for subgraph in self.subgraphs for operator in subgraph.operators)

    def outputs(self) -> set[Tensor]:
        """Return the tensors that a subgraph or a signature gives out."""
        named = (tensor for signature in self.signatures for _, tensor in signature.outputs)
        return {*named, *(tensor for subgraph in self.subgraphs for tensor in subgraph.outputs)}

    def link(self) -> "Model":
        """Label new tensors, and tell every tensor its producer and consumers. Call it after changing the graph."""
        names = UniqueNames({tensor.label for tensor in self.tensors()})
        for tensor in self.tensors():
            tensor.label = tensor.label or names.claim(self.qualified(printable(tensor.name) or "tensor"))
            tensor.producer, tensor.consumers = None, []
        for operator in self.operators():
            for source in operator.inputs:
                if source is not None and (not source.consumers or source.consumers[-1] is not operator):
                    source.consumers.append(operator)
            for result in operator.outputs:
                result.producer = operator
        return self

    def copy(self) -> tuple["Model", dict[Any, Any]]:
        """Return an unlinked copy that can be changed freely, and each subgraph's, tensor's and operator's twin."""
        twin: dict[Any, Any] = {None: None}
        for t in self.tensors():
            twin[t] = Tensor(
                t.name, t.shape, t.type, t.data, t.quantization, None,
                t.shape_signature, t.is_variable, t.sparsity, t.rest, t.label,
            )  # fmt: skip
        for t in self.tensors():
            if t.blocks:
                twin[t].blocks = replace(t.blocks, scales=twin[t.blocks.scales], zero_points=twin[t.blocks.zero_points])

        def twins(originals: list[Any]) -> list[Any]:
            return [twin[original] for original in originals]

        for o in self.operators():
            twin[o] = Operator(
                o.code, twins(o.inputs), twins(o.outputs), o.options, o.version,
                o.custom_code, o.custom_options, twins(o.intermediates), o.rest, o.bytecode,
            )  # fmt: skip
        for g in self.subgraphs:
            edges = [(twin[first], twin[second]) for first, second in g.control_edges]
            twin[g] = Subgraph(twins(g.tensors), twins(g.inputs), twins(g.outputs), twins(g.operators), edges, g.rest)

        def named(end: list[tuple[str, Tensor]]) -> list[tuple[str, Tensor]]:
            return [(name, twin[tensor]) for name, tensor in end]

        signatures = [
            Signature(s.key, twin[s.subgraph], named(s.inputs), named(s.outputs), s.rest) for s in self.signatures
        ]
        return replace(self, subgraphs=twins(self.subgraphs), signatures=signatures, metadata=list(self.metadata)), twin


class UniqueNames:
    """Hands out each name once: a repeat becomes `name#2`, `name#3` and so on."""

    def __init__(self, taken: set[str] | None = None) -> None:
        self._taken = taken or set()
        self._repeats: dict[str, int] = {}

    def claim(self, name: str) -> str:
        unique = name
        while unique in self._taken:
            self._repeats[name] = self._repeats.get(name, 1) + 1
            unique = f"{name}#{self._repeats[name]}"
        self._taken.add(unique)
        return unique


def printable(text: str) -> str:
    """Return text from a file with its control characters and undecodable bytes written as escapes."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
