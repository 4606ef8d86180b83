"""One function for each operator, by family. `quantizer.interpreter.registry` says how they are called."""

from quantizer.interpreter.kernels import convolution, dense, elementwise, pooling, reduction, resize, shapes

__all__ = ["convolution", "dense", "elementwise", "pooling", "reduction", "resize", "shapes"]
