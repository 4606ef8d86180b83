"""One function for each operator, by family. `quantizer.runtimes.interpreter.registry` says how they are called."""

from quantizer.runtimes.interpreter.kernels import (  # noqa: F401
    control,
    convolution,
    curves16,
    dense,
    detection,
    elementwise,
    indexing,
    lstm,
    making,
    pooling,
    recurrent,
    reduction,
    resize,
    shapes,
)
