"""Other people's models."""

from contextlib import closing

import numpy as np
import pytest

from quantizer.api.interpreter import Interpreter
from quantizer.formats.opening import entry_point, open_model
from quantizer.runtimes.interpreter.registry import find_kernel
from support import litert
from support.corpus import corpus_file, models, needs_corpus
from support.runners import open_runner
from support.samples import random_samples
from tflite_schema.enums import Op
from tflite_schema.reader import read_model

pytestmark = needs_corpus
#: These are malformed, need custom operators, or take only particular inputs.
BEYOND_LITERT = {
    *("audio_preprocessor_float", "custom_op", "dynamic_shapes", "lstm_calibrated2", "lstm_quantized2", "mixed"),
    *("person_detect", "single_conv_no_bias", "single_slice", "softplus_flex", "sparse_tensor", "svdf_calibrated"),
    *("svdf_quantized", "transpose"),
}


@pytest.mark.parametrize("path", models("real", "conformance"))
def test_every_built_in_operator_has_a_kernel(path):
    operators = read_model(path.read_bytes()).operators()
    assert [operator.kind for operator in operators if operator.code != Op.CUSTOM and not find_kernel(operator)] == []


def random_input(detail, rng):
    dtype, shape = np.dtype(detail["dtype"]), detail["shape"]
    if dtype.kind in "iu" and detail["quantization"][0]:
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    return np.asarray(rng.random(shape) if dtype.kind == "f" else rng.integers(0, 2, shape)).astype(dtype)


def run_on_litert(path):
    oracle, rng = litert.load(path), np.random.default_rng(0)
    inputs = [random_input(detail, rng) for detail in oracle.get_input_details()]
    return inputs, litert.invoke(oracle, inputs)


@pytest.mark.parametrize("path", models("real", "conformance"))
def test_a_whole_model_agrees_with_litert(path):
    """To 70 dB in float. Rounded activations can land one step apart, and later layers carry that on."""
    if path.stem in BEYOND_LITERT:
        with pytest.raises((RuntimeError, ValueError)):
            run_on_litert(path)
        return
    inputs, expected = run_on_litert(path)
    model = read_model(path.read_bytes())
    first = next((signature.key for signature in model.signatures if signature.subgraph is model.subgraphs[0]), None)
    actual = Interpreter(path, signature=first).run(inputs, raw=True).values()
    rounds = any(tensor.quantization is not None for tensor in model.tensors())
    for theirs, ours in zip(expected, actual, strict=True):
        assert litert.snr(theirs, ours) >= (40 if rounds else 70)


@pytest.mark.parametrize(
    "name", ["real/kws_half_quantized.tflite", "conformance/litert-quantizer/conv_fc_mnist_srq_a8w8.tflite"]
)
def test_each_layer_of_a_quantized_model_agrees_given_the_runtimes_inputs(name):
    document = open_model(corpus_file(name))
    entry, theirs = entry_point(document), {}
    labels = {label for layer in document.layers for label in layer.inputs + layer.outputs}
    with closing(open_runner(document, entry, "litert")) as runner:
        runner.run(next(iter(random_samples(entry.inputs))).feeds, labels, theirs.__setitem__)
    ours = open_runner(document, entry)
    for layer in document.layers:
        actual = ours.compute(layer.outputs[0], {label: theirs[label] for label in layer.inputs})
        assert litert.snr(theirs[layer.outputs[0]], actual) >= 60, layer.name
