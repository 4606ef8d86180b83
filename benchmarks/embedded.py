"""The figures behind `--target micro` and `ethos-u`: their rates, and their arenas on the corpus.

    uv run python benchmarks/embedded.py [CORPUS]

It needs tflite-micro and Vela, which the test extra has.
"""

import subprocess
import sys
from pathlib import Path

import numpy as np
from rates import DEPTH, KINDS, nanoseconds, normal, tflite_chain
from tflite_micro.python.tflite_micro import runtime

import quantizer
from quantizer.runtimes import vela
from quantizer.targets.tflite.npu_memory import sram_bytes
from tflite_schema.reader import read_model

ENDS = {"int8": "int8", "int16x8": "int16"}
LOAD = """
import sys
from tflite_micro.python.tflite_micro import runtime
runtime.Interpreter.from_bytes(sys.stdin.buffer.read(), arena_size=int(sys.argv[1]))
"""


def quantized(model, target, scheme):
    (source,) = read_model(model).subgraphs[0].inputs
    ends = dict.fromkeys(("input_type", "output_type"), ENDS[scheme])
    data = normal((2, *source.shape))
    return quantizer.quantize(model, target=target, scheme=scheme, data=data, rounding="nearest", **ends)


def time_of(model, target, scheme):
    model = model if scheme == "float" else quantized(model, target, scheme).to_bytes()
    if target == "ethos-u":
        return 1e6 * vela.compile_model(model).milliseconds
    return nanoseconds(runtime.Interpreter.from_bytes(model, arena_size=1 << 24).invoke)


def print_rates():
    print(f"{'ns for each':20}" + "".join(f"{kind:>11}" for kind in KINDS))
    for target, scheme in [("micro", "float"), *((t, s) for t in ("micro", "ethos-u") for s in ENDS)]:
        cells = []
        for kind, (shape, weights) in KINDS.items():
            count = np.prod(shape) * (np.prod(weights) // shape[-1] if weights else 1) * DEPTH
            cells.append(time_of(tflite_chain(kind, shape, weights), target, scheme) / count)
        print(f"{target + ' ' + scheme:20}" + "".join(f"{cell:11.4f}" for cell in cells))


def smallest_arena(model, guess):
    """By bisection, in child processes, since an arena that is too small can crash the runtime."""
    low, high = guess // 2, guess * 2
    while high - low > 16:
        middle = (low + high) // 2
        fails = subprocess.run([sys.executable, "-c", LOAD, str(middle)], input=model, capture_output=True).returncode
        low, high = (middle, high) if fails else (low, middle)
    return high


def print_arenas(corpus):
    print("model, scheme, micro's estimate, smallest that loads, ethos-u's estimate, Vela's SRAM, ms, CPU operators")
    for name in ("anomaly", "resnet8", "vww", "mnist_lstm"):
        if not (path := corpus / "real" / f"{name}.tflite").exists():
            print(f"{name}, skipped: the corpus has no real/{path.name}")
            continue
        for scheme in ENDS:
            model = path.read_bytes()
            micro, npu = quantized(model, "micro", scheme), quantized(model, "ethos-u", scheme).to_bytes()
            arenas = micro.arena_bytes, smallest_arena(micro.to_bytes(), micro.arena_bytes)
            compiled = vela.compile_model(npu)
            figures = compiled.sram_bytes, f"{compiled.milliseconds:.2f}", compiled.on_cpu.total()
            print(name, scheme, *arenas, sram_bytes(read_model(npu)), *figures, sep=", ")


if __name__ == "__main__":
    print_arenas(Path(sys.argv[1])) if len(sys.argv) > 1 else print_rates()
