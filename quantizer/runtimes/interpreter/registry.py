"""Which function computes which operator.

A kernel takes the operator's inputs in order, None for an absent one, and returns its output or a list of them. It
never changes an input. Its keyword-only parameters are filled from the options table by name, except for:

- `operator`: the operator itself;
- `machine`: the machine that runs it, for state and subgraphs;
- `on_the_fly`: what the runtime does to activations before it multiplies them by this operator's weights.

Except in recurrent operators, a fused activation is applied for the kernel, in place, so it must return a new array.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from quantizer.numerics import Array
from tflite_schema.enums import Op
from tflite_schema.graph import Operator

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Kernel:
    function: Callable[..., Any]
    #: Whether it works on elements as they are stored. If not, it is given real values and its result is quantized.
    stored: bool = False
    #: The input that, in an integer operator, is counted in steps of the input `data` times those of input 1.
    bias: int | None = None
    data: int = 0
    #: Whether input 1 is best laid out with its first axis innermost, which BLAS prefers for small matrices.
    transposes_weights: bool = False
    #: Whether it reads or writes anything but its own tensors, so that it keeps its place and is never folded.
    effects: bool = False
    #: The operators that it is for, where one code has several kernels.
    when: Callable[[Operator], bool] | None = None

    @cached_property
    def keywords(self) -> dict[str, Any]:
        """Its keyword-only parameters, with the value of each when an operator has no options table."""
        parameters = inspect.signature(self.function).parameters.values()
        return {p.name: 0 if p.default is p.empty else p.default for p in parameters if p.kind is p.KEYWORD_ONLY}

    @cached_property
    def takes_machine(self) -> bool:
        return "machine" in self.keywords


#: By built-in code or custom name. Filled as the kernels are imported, and constant from then on.
KERNELS: dict[int | str, list[Kernel]] = {}
#: What users have registered, by custom name.
USER_KERNELS: dict[str, Kernel] = {}


def kernel(*codes: int | str, **traits: Any) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        for code in codes:
            known = KERNELS.setdefault(code, [])
            known.insert(0 if "when" in traits else len(known), Kernel(function, **traits))
        return function

    return register


def find_kernel(operator: Operator) -> Kernel | None:
    code = (operator.custom_code or "") if operator.code == Op.CUSTOM else operator.code
    if isinstance(code, str) and code in USER_KERNELS:
        return USER_KERNELS[code]
    return next((k for k in KERNELS.get(code, ()) if k.when is None or k.when(operator)), None)


def register_user_kernel(name: str, function: Callable[..., Any] | None) -> None:
    if function is None:
        USER_KERNELS.pop(name, None)
        return
    takes_options = not isinstance(function, np.ufunc) and "options" in inspect.signature(function).parameters

    def call(*inputs: Array | None, operator: Operator) -> Any:
        # Read-only views, since other operators share these arrays.
        views = [None if x is None else np.broadcast_to(x, x.shape) for x in inputs]
        options = b"" if operator.custom_options is None else operator.custom_options.tobytes()
        return function(*views, options=options) if takes_options else function(*views)

    USER_KERNELS[name] = Kernel(call)
