"""Other people's models become integer and load."""

import numpy as np
import pytest

from support import litert
from support.corpus import corpus_file, needs_corpus
from support.integer import assert_no_redundant_conversions, graph_of, quantize, run_real
from tflite_schema.enums import TensorType
from tflite_schema.reader import read_model

pytestmark = needs_corpus


def noise(model, count, high=1):
    (source,) = read_model(model).subgraphs[0].inputs
    return [[x] for x in np.random.default_rng(0).uniform(0, high, (count, *source.shape)).astype(np.float32)]


def read(name):
    return corpus_file(f"real/{name}.tflite").read_bytes()


@pytest.mark.parametrize("name", ["anomaly", "resnet8", "vww", "mnist_lstm", "kws_half_quantized"])
def test_microcontroller_models_hold_no_float_tensor(name):
    model = read(name)
    data = noise(model, 4, 255 if name == "resnet8" else 1)  # its pixels are not scaled
    result = quantize(model, data, target="micro", input_type="int8", output_type="int8", rounding="nearest")
    assert all(tensor.type != TensorType.FLOAT32 for tensor in graph_of(result).tensors)
    assert litert.snr(litert.run(model, data[0])[0], run_real(result.to_bytes(), data[0], "micro")[0]) > 15


@pytest.mark.parametrize("name", ["pose_detection", "selfie_segmentation"])
def test_sparse_and_custom_layers_load(name):
    model = read(name)
    data = [[2 * x - 1 if name == "pose_detection" else x] for (x,) in noise(model, 2)]
    result = quantize(model, data, rounding="nearest")
    assert_no_redundant_conversions(result)
    assert len(result.to_bytes()) < 0.8 * len(model)
    assert litert.run(result.to_bytes(), data[0])[0].shape == litert.run(model, data[0])[0].shape
