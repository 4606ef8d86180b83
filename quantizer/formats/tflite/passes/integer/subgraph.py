"""The float model as the integer passes see it: the tensors that hold real values, and each operator's width."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from quantizer.core.layers import Layer
from quantizer.formats.tflite.constants import READS_NO_VALUES, Constant, is_activation
from quantizer.numerics.ranges import Distribution
from quantizer.targets.litert import LiteRT
from quantizer.targets.tflite.operators import FLOAT, Integer, ScaleRule, facts_for
from tflite_schema.enums import Op, TensorType
from tflite_schema.graph import Model, Operator, Subgraph, Tensor

PORT_WIDTHS = {"float32": FLOAT, "int8": 8, "uint8": 8, "int16": 16}


def size_arithmetic(model: Model, constants: Mapping[Tensor, Constant]) -> set[Operator]:
    """Return the operators whose inputs come from shapes alone."""
    sizes: set[Tensor] = set()
    found = set()
    for operator in model.operators():
        live = [tensor for tensor in operator.inputs if tensor is not None and tensor not in constants]
        is_exact = bool(live) and sizes.issuperset(live) and operator.code not in (Op.FILL, Op.BROADCAST_TO, Op.TILE)
        if operator.code in READS_NO_VALUES or (is_exact and facts_for(operator.code).weights is None):
            sizes.update(operator.outputs)
            found.add(operator)
    return found


@dataclass(slots=True, eq=False)
class IntegerSubgraph:
    """One subgraph of the original model, with its distributions and the width that each operator is to have."""

    subgraph: Subgraph
    constants: Mapping[Tensor, Constant]
    distributions: Mapping[str, Distribution]
    layers: Mapping[Operator, Layer]
    target: LiteRT
    widths: dict[Operator, int]  # of the operators that become integer
    input_width: int = FLOAT
    output_width: int = FLOAT
    means: set[Operator] = field(default_factory=set)  # average pools that are written as a MEAN
    may_spare: bool = False  # whether operators may stay float for speed
    spared: set[Operator] = field(default_factory=set)  # int8 operators that stay float only since that is faster
    inputs: set[Tensor] = field(init=False)
    outputs: set[Tensor] = field(init=False)

    def __post_init__(self) -> None:
        self.inputs, self.outputs = set(self.subgraph.inputs), set(self.subgraph.outputs)

    def width(self, operator: Operator) -> int:
        return self.widths.get(operator, FLOAT)

    def written_width(self, tensor: Tensor) -> int:
        if tensor.producer is not None:
            return self.width(tensor.producer)
        return self.input_width if tensor in self.inputs and tensor.label in self.distributions else FLOAT

    def integer_operators(self) -> list[Operator]:
        return [operator for operator in self.subgraph.operators if operator in self.widths]

    def sources(self, operator: Operator) -> list[Tensor]:
        """Return the activations that an operator reads, apart from its state."""
        return [t for t in operator.inputs if t and is_activation(t, self.constants) and not t.is_variable]

    def results(self, operator: Operator) -> list[Tensor]:
        return [tensor for tensor in operator.outputs if is_activation(tensor, self.constants)]

    def real_constants(self, operator: Operator) -> list[Tensor]:
        return [t for t in operator.inputs if t and t.type == TensorType.FLOAT32 and t in self.constants]

    def readers(self, tensor: Tensor) -> list[Operator]:
        return [operator for operator in tensor.consumers if operator.code not in READS_NO_VALUES]

    def only_reader(self, tensor: Tensor) -> Operator | None:
        readers = self.readers(tensor) if len(tensor.consumers) < 8 else []
        return readers[0] if len(readers) == 1 and tensor not in self.outputs else None

    def seen(self, tensor: Tensor) -> Distribution:
        return self.distributions[tensor.label]

    def rule(self, operator: Operator) -> ScaleRule | None:
        facts = facts_for(Op.MEAN if operator in self.means else operator.code).integer
        return facts.rule if facts else None

    def shares_qparams(self, operator: Operator) -> bool:
        return self.rule(operator) in ("selects", "shares")


def integer_facts(operator: Operator) -> Integer:
    facts = facts_for(operator.code).integer
    assert facts is not None
    return facts
