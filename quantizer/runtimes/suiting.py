"""Choosing the quickest way to take many samples through a .tflite model, where no engine was named."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from quantizer.core.model import Model
from quantizer.core.timing import Work
from quantizer.runtimes.engines import Runtime, litert_nanoseconds, usable_cores

#: In multiply-adds: what the interpreter spends on an element of an activation and on a depthwise product, and the
#: whole that repays starting threads and processes, which takes it about two seconds.
_ELEMENT, _DEPTHWISE, _WORTHWHILE = 30, 16, 6e10
#: LiteRT holds a float model's weights twice, and every tapped tensor at once. The interpreter does neither.
_MOST_BYTES, _MOST_ELEMENTS = 1 << 28, 1 << 26
#: A quantized model that LiteRT runs this many times slower than the float one is quicker on the interpreter.
_SLOWEST = 4


@contextmanager
def suited(runtime: Runtime, model: Model, samples: int) -> Iterator[Runtime]:
    """For that many samples that do not share state."""
    if not samples or model.format != "tflite" or not _is_worthwhile(model, samples):
        yield runtime
        return
    runtime = replace(runtime, lanes=runtime.threads or usable_cores())
    if runtime.may_choose_litert(model) and model.size <= _MOST_BYTES:
        runtime = replace(runtime, litert_within=_SLOWEST * litert_nanoseconds(model))
    with runtime.reusing_processes() as reusing:
        yield reusing


def _is_worthwhile(model: Model, samples: int) -> bool:
    works = [model.work(layer) for layer in model.layers]
    if samples * sum(map(_cost, works)) < _WORTHWHILE or sum(work.elements for work in works) > _MOST_ELEMENTS:
        return False
    from quantizer.runtimes.interpreter.registry import USER_KERNELS

    # Free lengths hide how large the tensors get. The user's own kernels may not expect threads, and LiteRT lacks them.
    is_free = any(any(port.dynamic[1:]) for entry in model.entry_points for port in entry.inputs)
    return not is_free and not any(layer.operator in USER_KERNELS for layer in model.layers)


def _cost(work: Work) -> int:
    return work.products * (_DEPTHWISE if work.is_depthwise else 1) + work.elements * _ELEMENT
