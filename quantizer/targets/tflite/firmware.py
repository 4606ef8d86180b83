"""The operators that a firmware has to register."""

from collections.abc import Iterable

from quantizer.targets.tflite.arena import DETECTION
from tflite_schema.enums import Op
from tflite_schema.graph import Operator

#: The custom operators that come with TFLite Micro, and the resolver's method for each.
CUSTOM_METHODS = {
    "CIRCULAR_BUFFER": "CircularBuffer",
    DETECTION: "DetectionPostprocess",
    "TFLM_DECODE": "Decode",
    "ethos-u": "EthosU",
    **{
        f"Signal{name}": name
        for name in """Delay Energy FftAutoScale FilterBank FilterBankLog FilterBankSpectralSubtraction
            FilterBankSquareRoot Framer Irfft OverlapAdd PCAN Rfft Stacker Window""".split()  # noqa: SIM905
    },
}
_METHODS: dict[int, str] = {
    Op.BATCH_MATMUL: "BatchMatMul",
    Op.CUMSUM: "CumSum",
    Op.PADV2: "PadV2",
    Op.UNIDIRECTIONAL_SEQUENCE_LSTM: "UnidirectionalSequenceLSTM",
}


def resolver_note(operators: Iterable[Operator]) -> str:
    methods = sorted(set(map(_method, operators)))
    return f"TFLite Micro operators to register, in a MicroMutableOpResolver<{len(methods)}>: {', '.join(methods)}"


def _method(operator: Operator) -> str:
    if operator.code == Op.CUSTOM and operator.kind not in CUSTOM_METHODS:
        return f'AddCustom("{operator.kind}", ...)'
    name = CUSTOM_METHODS.get(operator.kind) or _METHODS.get(operator.code) or operator.kind.title().replace("_", "")
    return f"Add{name}()"
