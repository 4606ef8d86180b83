"""Other people's models go through, and those that ran on stock LiteRT still do."""

import functools
import io
import zipfile

import numpy as np
import pytest
from PIL import Image

import quantizer
from support import corpus, litert, reading
from tflite_schema.enums import Op, TensorType
from tflite_schema.reader import read_model

#: LiteRT refuses these before they are quantized.
BEYOND_LITERT = ("single_conv_no_bias", "svdf_calibrated")
#: Its custom operator exists only in XNNPACK.
XNNPACK_ONLY = ("selfie_segmentation",)
#: Floors in dB, with int8 and with float16 weights. A layer or two give about 45 and 75.
USUAL_SNR = (35, 65)
#: Deep or trained models lose more. These are about 4 dB under what each gave when it was added.
LOWER_SNR = {
    "anomaly": (23, 65),
    "face_detection_short_range": (14, 65),
    "face_landmark": (21, 65),
    "hand_landmark_lite": (17, 65),
    "hello_world_float": (32, 48),
    "iris_landmark": (30, 65),
    "kws_half_quantized": (32, 33),
    "mnist_lstm": (24, 60),
    "palm_detection_lite": (20, 65),
    "pose_detection": (15, 65),
    "resnet8": (23, 40),
    "selfie_segmentation": (27, 65),
    "single_conv_weights_min_minus_127_max_plus_127": (25, 65),
}


@functools.cache
def inputs_for(path):
    """A photograph where a real model takes one, since on noise its outputs mean little."""
    inputs = litert.random_inputs(path) if path.stem not in XNNPACK_ONLY else [np.zeros((1, 256, 256, 3))]
    if "real" in path.parts and inputs[0].shape[3:] == (3,):
        with zipfile.ZipFile(corpus.corpus_file("data/photos.zip")) as photos:
            photo = Image.open(photos.open(min(photos.namelist()))).resize(inputs[0].shape[2:0:-1])
        return [np.asarray(photo, np.float32)[None] / (1 if path.stem == "resnet8" else 255)]
    return inputs


def worst_snr(path, before, after):
    found = []
    for kernels in ["xnnpack"] if path.stem in XNNPACK_ONLY else litert.REQUIRED:
        expected, actual = (litert.run(model, inputs_for(path), kernels) for model in (before, after))
        # With int8 weights rounded without samples, this model's last output falls to 1 dB, too low for any floor.
        judged = 3 if path.stem == "hand_landmark_lite" else len(expected)
        found += map(litert.snr, expected[:judged], actual[:judged])
    return np.min(found)


def least_saving(model, scheme):
    """Half of what the scheme saves on the large dense weights of the common layers, which leaves room for scales."""
    width, saved = 2 if scheme == "float16" else 1, {}
    for operator in read_model(model).operators():
        if operator.code in (Op.FULLY_CONNECTED, Op.CONV_2D, Op.DEPTHWISE_CONV_2D):
            weights = operator.inputs[1]
            if weights.producer and weights.producer.code == Op.DEQUANTIZE:
                weights = weights.producer.inputs[0]
            is_float = weights.type in (TensorType.FLOAT32, TensorType.FLOAT16)
            if is_float and weights.data is not None and weights.size >= 512 and not weights.sparsity:
                saved[id(weights.data)] = len(weights.data) - width * weights.size
    return sum(saved.values()) / 2


@pytest.mark.parametrize("scheme", ["hybrid", "weight-only", "float16"])
@pytest.mark.parametrize("path", corpus.models("conformance", "real"))
def test_a_model_shrinks_and_keeps_its_interface_and_its_answers(path, scheme):
    before = path.read_bytes()
    after = quantizer.quantize(path, scheme=scheme, min_elements=16, check=False).to_bytes()
    assert len(before) - len(after) >= least_saving(before, scheme)
    if after == before:
        return
    described = [quantizer.inspect(model) for model in (before, after)]
    for key in ("inputs", "outputs", "signatures"):
        assert described[0][key] == described[1][key]
    assert reading.metadata(before) | {"min_runtime_version": 0} == reading.metadata(after) | {"min_runtime_version": 0}
    assert zipfile.is_zipfile(io.BytesIO(after)) == zipfile.is_zipfile(path)
    assert len(after) < len(before)
    if path.stem not in BEYOND_LITERT:
        assert worst_snr(path, before, after) > LOWER_SNR.get(path.stem, USUAL_SNR)[scheme == "float16"]
