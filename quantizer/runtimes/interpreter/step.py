"""An operator bound to its kernel, its options and its constant inputs."""

from collections.abc import Callable, Container, Mapping
from functools import partial
from typing import Any

import numpy as np

from quantizer.core.errors import ModelError
from quantizer.numerics import Array
from quantizer.runtimes.interpreter.coding import decode, dtype_of, encode, is_coded, is_quantized, qparams
from quantizer.runtimes.interpreter.hybrid import hybrid_weights, is_hybrid, rounding_of
from quantizer.runtimes.interpreter.registry import Kernel
from tflite_schema.enums import Activation, Op, TensorType
from tflite_schema.graph import Operator, Tensor

#: Turns an input's stored elements into what the kernel takes.
Conversion = Callable[[Array], Array]
#: Gives a constant after a conversion, and whether it may be kept. See `Constants.read`.
ReadConstant = Callable[[Tensor, Conversion | None, Operator | None], tuple[Array, bool]]

#: The operators whose fused activation is applied here, in place. The runtime ignores any that is not in `_BOUNDS`.
_CLAMPING = frozenset({
    Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.FULLY_CONNECTED, Op.CONV_2D, Op.DEPTHWISE_CONV_2D, Op.TRANSPOSE_CONV,
    Op.CONV_3D, Op.CONV_3D_TRANSPOSE, Op.AVERAGE_POOL_2D, Op.MAX_POOL_2D, Op.L2_POOL_2D,
})  # fmt: skip
_BOUNDS: dict[int, tuple[np.float32, np.float32]] = {
    Activation.RELU: (np.float32(0), np.float32(np.inf)),
    Activation.RELU6: (np.float32(0), np.float32(6)),
    Activation.RELU_N1_TO_1: (np.float32(-1), np.float32(1)),
}
_SMALL_WEIGHTS = 2**18  # elements; larger weights gain too little from a transposed copy to pay its memory


class Step:
    """Binding waits for the first call, so that a layer that never runs costs nothing."""

    def __init__(self, operator: Operator, kernel: Kernel, position: int, constants: Container[Tensor]) -> None:
        self.operator, self.kernel, self.position, self.constants = operator, kernel, position, constants
        self.after: list[Step] = []  # earlier steps that leave state for it
        self.arguments: list[Array | None] | None = None

    def __call__(self, values: Mapping[Tensor, Array], read_constant: ReadConstant, machine: object) -> list[Array]:
        """`machine` is only handed on, to the kernels that ask for it."""
        arguments = self._bind(read_constant) if self.arguments is None else self.arguments.copy()
        for position, tensor, read in self.live:
            arguments[position] = values[tensor] if read is None else read(values[tensor])
        function = partial(self.function, machine=machine) if self.kernel.takes_machine else self.function
        returned = function(*arguments)
        results = list(returned) if isinstance(returned, list | tuple) else [returned]
        if len(results) != len(self.results):
            raise ModelError(f"it has {len(self.results)} outputs, but its kernel gives {len(results)}")
        for position, (tensor, dtype) in enumerate(self.results):
            result = np.asarray(results[position])
            if self.bounds is not None:
                result = result.clip(*self.bounds, out=result if result.dtype.kind == "f" else None)
            results[position] = result if result.dtype == dtype else encode(result, tensor)
        return results

    def _bind(self, read_constant: ReadConstant) -> list[Array | None]:
        operator, constants = self.operator, self.constants
        self.function = partial(self.kernel.function, **_options(self.kernel, operator))
        self.bounds = _BOUNDS.get(operator.option("fused_activation_function")) if operator.code in _CLAMPING else None
        self.results = [(tensor, dtype_of(tensor)) for tensor in operator.outputs]
        live: list[tuple[int, Tensor, Conversion | None]] = []
        arguments: list[Array | None] = [None] * len(operator.inputs)
        keep = True
        folded = any(tensor in constants for tensor in operator.outputs)
        for position, tensor in enumerate(operator.inputs):
            if tensor is None:
                continue
            read, usual = self._conversion(position, tensor)
            if tensor in constants and not folded:
                if position == 1 and self.kernel.transposes_weights and tensor.size <= _SMALL_WEIGHTS:
                    read, usual = partial(_transposed, read=read), False
                arguments[position], kept = read_constant(tensor, read, None if usual else operator)
                keep &= kept
            else:
                live.append((position, tensor, read))
        self.live = live  # only once it is whole, since another thread may be running this step
        if keep:
            self.arguments = arguments.copy()
        return arguments

    def _conversion(self, position: int, tensor: Tensor) -> tuple[Conversion | None, bool]:
        """How to read an input, and whether other operators would read the tensor in the same way."""
        operator = self.operator
        if self.kernel.stored:
            return None, True
        if position == self.kernel.bias and tensor.type in (TensorType.INT32, TensorType.INT64):
            return partial(_real_bias, data=operator.inputs[self.kernel.data], weights=operator.inputs[1]), False
        if not is_coded(tensor):
            return None, True
        peculiar = tensor.blocks is not None or tensor.type == TensorType.UINT8
        if peculiar and "on_the_fly" in self.kernel.keywords and is_hybrid(operator):
            return partial(hybrid_weights, tensor=tensor, operator=operator), False
        return partial(decode, tensor=tensor), True

    def __str__(self) -> str:
        return " ".join([self.operator.kind, *(f"'{tensor.label}'" for tensor in self.operator.outputs[:1])])


def _transposed(stored: Array, read: Conversion | None) -> Array:
    """The same array, with its first axis innermost in memory."""
    weights = stored if read is None else read(stored)
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(weights, 0, -1)), -1, 0)


def _real_bias(codes: Array, data: Tensor | None, weights: Tensor | None) -> Array:
    """The runtime adds a bias straight to the sum of products, whatever scale the file gives it."""
    if weights is None or weights.quantization is None or not is_quantized(weights):
        raise ModelError("its bias is integer, but its weights have no scale")
    real: Array = codes * (qparams(data)[0] * weights.quantization.scale.astype(np.float64))
    return real.astype(np.float32)


def _options(kernel: Kernel, operator: Operator) -> dict[str, Any]:
    options = {name: operator.option(name, default) for name, default in kernel.keywords.items() if name != "machine"}
    if "operator" in options:
        options["operator"] = operator
    if "on_the_fly" in options:
        options["on_the_fly"] = rounding_of(operator)
    return options
