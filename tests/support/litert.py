"""Stock LiteRT, as the oracle."""

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

KERNEL_SETS = {
    "xnnpack": OpResolverType.AUTO,
    "builtin": OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    "reference": OpResolverType.BUILTIN_REF,
}
#: What an output has to be right on.
REQUIRED = ("xnnpack", "builtin")


def load(model, kernels="xnnpack", **options):
    source = {"model_content": model} if isinstance(model, bytes) else {"model_path": str(model)}
    interpreter = Interpreter(**source, **options, num_threads=1, experimental_op_resolver_type=KERNEL_SETS[kernels])
    interpreter.allocate_tensors()
    return interpreter


def invoke(interpreter, inputs):
    for detail, value in zip(interpreter.get_input_details(), inputs, strict=True):
        interpreter.set_tensor(detail["index"], value)
    interpreter.invoke()
    return [interpreter.get_tensor(detail["index"]) for detail in interpreter.get_output_details()]


def run(model, inputs, kernels="xnnpack"):
    """The outputs, in order, for a list of inputs in order."""
    return invoke(load(model, kernels), inputs)


def random_inputs(model, seed=0):
    """Normal floats, any codes for quantized inputs, and 0 or 1 for other integers, which may be indices."""
    rng = np.random.default_rng(seed)
    inputs = []
    for detail in load(model, "builtin").get_input_details():
        dtype, shape = np.dtype(detail["dtype"]), detail["shape"]
        if dtype.kind in "iu" and detail["quantization"][0]:
            values = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, endpoint=True)
        else:
            values = rng.standard_normal(shape) if dtype.kind in "fc" else rng.integers(0, 2, shape)
        inputs.append(np.asarray(values).astype(dtype))
    return inputs


def snr(expected, actual):
    expected, actual = np.asarray(expected, np.float64), np.asarray(actual, np.float64)
    assert expected.shape == actual.shape
    noise = np.sum((expected - actual) ** 2)
    return 200.0 if noise == 0 else float(10 * np.log10(max(np.sum(expected**2), 1e-300) / noise))


def agreement(float_model, quantized_model, inputs=None):
    """The worst SNR over the outputs and the required kernel sets. NaN if an output is."""
    inputs = random_inputs(float_model) if inputs is None else inputs
    pairs = (zip(run(float_model, inputs, k), run(quantized_model, inputs, k), strict=True) for k in REQUIRED)
    return float(np.min([snr(expected, actual) for outputs in pairs for expected, actual in outputs]))


def off_xnnpack(model):
    """The names of the operators that XNNPACK did not take, in order."""
    interpreter = load(model)
    operators = interpreter._get_ops_details()
    # The delegate's own nodes are listed last, so they hide the operators that they replaced.
    producers = {int(tensor): operator for operator in operators for tensor in operator["outputs"]}
    reached, pending = {}, [detail["index"] for detail in interpreter.get_output_details()]
    while pending:
        operator = producers.get(int(pending.pop()))
        if operator and operator["index"] not in reached:
            reached[operator["index"]] = operator["op_name"]
            pending.extend(operator["inputs"])
    return [name for _, name in sorted(reached.items()) if name != "DELEGATE"]
