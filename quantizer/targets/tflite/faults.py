"""Kernels that some releases get wrong, though earlier and later ones are right."""

from collections.abc import Callable
from dataclasses import dataclass

from quantizer.core.encoding import Encoding, Scheme
from quantizer.core.target import Version
from quantizer.targets.tflite.numbering import LITERT, between
from tflite_schema.enums import Op
from tflite_schema.graph import Operator


@dataclass(frozen=True, slots=True)
class Fault:
    what: str
    first: Version
    fixed: Version
    code: int
    #: Takes the operator, its encoding, and whether it has constant weights.
    strikes: Callable[[Operator, Encoding, bool], bool]

    def covers(self, release: Version) -> bool:
        return self.first <= release < self.fixed

    def __str__(self) -> str:
        return f"{self.what} on {between(self.first, self.fixed)}"


def _one_output(scheme: Scheme, bits: int) -> Callable[[Operator, Encoding, bool], bool]:
    def strikes(operator: Operator, encoding: Encoding, has_weights: bool) -> bool:
        weights = operator.input(1)
        is_single = has_weights and weights is not None and weights.shape[:1] == (1,)
        return is_single and (encoding.scheme, encoding.bits) == (scheme, bits) and encoding.granularity != "block"

    return strikes


#: All are XNNPACK's. tests/sweeps/releases.py checks each on the releases in its range, and on those beside it.
FAULTS = (
    Fault(
        "an int8 BATCH_MATMUL of two activations is silently wrong",
        LITERT["2.0.2"],
        LITERT["2.1.3"],
        Op.BATCH_MATMUL,
        lambda _, encoding, has_weights: encoding.scheme == "int8" and not has_weights,
    ),
    Fault(
        "a hybrid FULLY_CONNECTED with one output does not load",
        (2, 17),
        LITERT["1.0.0"],
        Op.FULLY_CONNECTED,
        _one_output("hybrid", 8),
    ),
    Fault(
        "an int4 hybrid FULLY_CONNECTED with one output does not load",
        (2, 17),
        LITERT["1.3.0"],
        Op.FULLY_CONNECTED,
        _one_output("hybrid", 4),
    ),
    Fault(
        "an int8 FULLY_CONNECTED with int4 weights and one output does not load",
        LITERT["1.3.0"],
        LITERT["2.1.5"],
        Op.FULLY_CONNECTED,
        _one_output("int8", 4),
    ),
)


def faults_of(operator: Operator, encoding: Encoding, has_weights: bool) -> list[Fault]:
    return [fault for fault in FAULTS if fault.code == operator.code and fault.strikes(operator, encoding, has_weights)]
