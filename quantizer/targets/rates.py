"""How fast each target is. The CPU runtimes' rates are rounded from benchmarks/rates.py on one AVX2 core.

Integer products vary most between processors: from a third of float's time where there are dot-product instructions
(VNNI, or Arm's SDOT) to 1.4 times it where there are none. The rates here lie between the two.
"""

from quantizer.core.timing import Rate, Rates

_INT16 = Rate(0.75, 3.5, 1.3)  # XNNPACK has no such kernels
LITERT = Rates(
    fast={
        "float": Rate(0.025, 0.045, 0.04),
        "hybrid": Rate(0.017, 0.45, 0.4),
        "int8": Rate(0.017, 0.07, 0.08),
        "int16x8": _INT16,
    },
    slow={
        "float": Rate(0.08, 0.3, 0.06),
        "hybrid": Rate(0.075, 0.45, 0.6),
        "int8": Rate(0.08, 0.8, 2.0),
        "int16x8": _INT16,
    },
    weight_byte=0.045,
    operator=300,
)
_ONNX_KERNELS = {"float": Rate(0.025, 0.045, 0.07), "hybrid": Rate(0.012, 0.045, 0.7), "int8": Rate(0.014, 0.1, 0.1)}
#: Its slow path is MatMulNBits, which unpacks the weights as it goes.
ONNX_RUNTIME = Rates(
    fast=_ONNX_KERNELS,
    slow=dict.fromkeys(_ONNX_KERNELS, Rate(0.032, 0.1, 0.1)),
    weight_byte=0.045,
    operator=1000,
)

#: onnxruntime-web on one thread. Its slow path decodes the weights in every run.
WASM = Rates(
    fast={"float": Rate(0.12, 0.2, 0.3), **dict.fromkeys(("hybrid", "int8"), Rate(0.06, 0.2, 2))},
    slow={"float": Rate(0.13, 0.2, 0.3, 2), **dict.fromkeys(("hybrid", "int8"), Rate(0.25, 0.2, 0.3, 3))},
    weight_byte=0.045,
    operator=3000,
)
# A Cortex-M4 with an FPU, at 2 ns an instruction. The products' instructions were counted in Unicorn for a 3x3
# convolution on 6x6x32, with GCC 12 at -O2: CMSIS-NN's and, in float, the reference kernels'. They are not cycles.
# The elements' rates follow TFLite Micro's on a host (benchmarks/rates.py).
_CORTEX_M = {
    **dict.fromkeys(("float", "hybrid"), Rate(9.3, 40, 2)),
    "int8": Rate(3.8, 11, 20),
    "int16x8": Rate(4.1, 24, 20),
}
MICRO = Rates(fast=_CORTEX_M, slow=_CORTEX_M, operator=1000)
#: Vela's estimates for an Ethos-U55-128 at 500 MHz with weights in flash, rounded from benchmarks/rates.py.
ETHOS_U = Rates(
    fast=_CORTEX_M | {"int8": Rate(0.016, 0.11, 0.3), "int16x8": Rate(0.031, 0.27, 0.3)},
    slow=_CORTEX_M,
    weight_byte=1.9,
    operator=1000,
)
