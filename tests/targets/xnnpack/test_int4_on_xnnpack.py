"""int4 convolutions are written as dense layers, or stay int8."""

import numpy as np
import pytest

import quantizer
from support import gpu, litert
from support.builder import Builder
from support.integer import kinds, only, quantize, samples, worst_snr
from tflite_schema.enums import Activation, Op, Padding, TensorType


def convolution(image, kernel, stride=1, padding=Padding.SAME, dilation=1, filters=32, **fields):
    """Its weights are int4 codes already, so that only the activations' rounding is left to differ."""
    b = Builder()
    x = b.input(image, **fields)
    codes = b.rng.integers(-7, 8, (filters, *kernel, image[3]))
    codes[:, 0, 0, 0] = 7
    weights = (codes * b.rng.uniform(0.002, 0.004, (filters, 1, 1, 1))).astype(np.float32)
    lost = [(taps - 1) * dilation * (padding == Padding.VALID) for taps in kernel]
    size = [-(-(side - less) // stride) for side, less in zip(image[1:3], lost, strict=True)]
    options = {"stride_h": stride, "stride_w": stride, "dilation_h_factor": dilation, "dilation_w_factor": dilation}
    inputs = [x, weights, b.random((filters,), 0.1)]
    y = b.op(Op.CONV_2D, inputs, (image[0], *size, filters), "Conv2D", name="y", padding=padding,
             fused_activation_function=Activation.RELU6, **options)  # fmt: skip
    return b.build(y)


def four_bits(model, **options):
    return quantizer.quantize(model, bits=4, rounding="nearest", check=False, **options)


def network():
    b = Builder()
    x = b.conv(b.input((1, 8, 8, 32)), 32, name="wide")
    x = b.conv(b.depthwise(b.conv(x, 64, size=1, name="point"), size=5, name="depthwise"), 8, name="narrow")
    return b.build(x)


@pytest.mark.parametrize("seed", range(40))
def test_any_window_gives_the_convolutions_result(seed):
    rng = np.random.default_rng(seed)
    kernel, stride = rng.integers(1, 6, 2).tolist(), int(rng.integers(1, 4))
    kernel = [stride] * 2 if seed % 4 == 0 else kernel
    dilation = int(rng.integers(1, 3)) if stride == 1 else 1
    image = int(rng.integers(1, 3)), *rng.integers(9, 14, 2).tolist(), 128 if max(kernel) < 4 else 64
    model = convolution(image, kernel, stride, Padding(seed // 4 % 2), dilation)
    data = samples(model, 2)
    for result in (four_bits(model), quantize(model, data, bits=4, rounding="nearest")):
        assert only(result, Op.FULLY_CONNECTED).inputs[1].type == TensorType.INT4
        assert litert.off_xnnpack(result.to_bytes()) == []
        assert worst_snr(model, result, data) > 33


@pytest.mark.parametrize("filters", [2, 3, 64])
@pytest.mark.parametrize("options", [{}, {"granularity": "block"}, {"scheme": "int8"}])
def test_a_pointwise_convolution_needs_no_other_operator(filters, options):
    model = convolution((1, 3, 5, 2048 // min(filters, 32) // 2 * 2), (1, 1), filters=filters)
    data = samples(model, 2)
    result = quantize(model, data, **{"scheme": "hybrid", **options}, bits=4, rounding="nearest")
    assert [kind for kind in kinds(result) if "QUANTIZE" not in kind] == ["FULLY_CONNECTED"]
    assert litert.off_xnnpack(result.to_bytes()) == []
    assert worst_snr(model, result, data) > 33


@pytest.mark.parametrize("kernels", litert.REQUIRED)
@pytest.mark.parametrize(("kernel", "stride"), [((1, 1), 1), ((3, 3), 1), ((3, 3), 2), ((1, 1), 2)])
def test_a_resized_input_gives_the_right_result_or_an_error(kernel, stride, kernels):
    model = convolution((1, 8, 8, 64), kernel, stride)

    def resized(data, x):
        interpreter = litert.load(data, kernels)
        interpreter.resize_tensor_input(interpreter.get_input_details()[0]["index"], x.shape)
        interpreter.allocate_tensors()
        return litert.invoke(interpreter, [x])[0]

    quantized = four_bits(model).to_bytes()
    even, odd = (np.random.default_rng(0).standard_normal((3, 12, side, 64), np.float32) for side in (6, 7))
    assert litert.snr(resized(model, even), resized(quantized, even)) > 35
    if stride == 1:
        assert litert.snr(resized(model, odd), resized(quantized, odd)) > 35
    else:
        with pytest.raises(RuntimeError):
            resized(quantized, odd)


@pytest.mark.parametrize(
    "model",
    [
        convolution((1, 8, 8, 64), (3, 3), filters=16),
        convolution((1, 128, 128, 32), (3, 3)),
        convolution((1, 8, 8, 33), (3, 3)),
        convolution((1, 8, 8, 16), (7, 7)),
        convolution((1, 8, 8, 64), (3, 3), 2, shape_signature=(1, -1, -1, 64)),
        convolution((1, 2, 2, 2048), (1, 1), filters=1),
    ],
    ids=["few filters", "large image", "odd rows", "wide kernel", "unknown size", "one filter"],
)
def test_int8_stays_where_int4_cannot_be_fast(model):
    result = four_bits(model)
    assert result.plan[0].encoding.bits == 8 and "XNNPACK" in result.plan[0].reason
    assert kinds(result) == ["CONV_2D"] and litert.off_xnnpack(result.to_bytes()) == []


def test_a_rule_or_weight_only_gets_the_slow_int4_that_it_asks_for():
    assert [layer.encoding.bits for layer in four_bits(network()).plan] == [4, 4, 8, 8]
    for options in ({"scheme": "weight-only"}, {"recipe": {"rules": [{"match": "*", "bits": 4}]}}):
        result = four_bits(network(), **options)
        assert [layer.encoding.bits for layer in result.plan] == [4] * 4
        assert all("slower" in layer.reason for layer in result.plan[2:])


def test_layers_keep_their_names_and_can_be_measured():
    model = network()
    data = samples(model)
    result = quantize(model, data, scheme="hybrid", bits=4)
    assert [layer["name"] for layer in quantizer.inspect(result.to_bytes())["layers"]] == [x.name for x in result.plan]
    for layer in quantizer.compare(model, result.to_bytes(), data=data).layers:
        least, most = (12, 30) if layer.name in ("wide", "point") else (15, 60)
        assert least < layer.local_snr_db < most and least < layer.weight_snr_db < most


def test_a_budget_uses_only_fast_forms_and_its_recipe_repeats_them(tmp_path):
    model = network()
    data = {"data": samples(model), "eval_data": samples(model, 48)[16:]}
    result = quantizer.quantize(model, **data, min_snr=12)
    assert [layer.encoding.bits for layer in result.plan] == [4, 4, 8, 8]
    assert litert.off_xnnpack(result.to_bytes()) == []
    result.save_recipe(tmp_path / "plan.toml")
    assert quantizer.quantize(model, **data, recipe=tmp_path / "plan.toml").to_bytes() == result.to_bytes()


def test_layers_that_share_filters_share_their_bytes():
    b = Builder()
    x, filters = b.input((1, 6, 6, 64)), b.random((64, 3, 3, 64), 0.04)
    model = b.build(b.conv(b.conv(x, filters), filters, stride=2))
    result = four_bits(model)
    assert kinds(result).count("FULLY_CONNECTED") == 2 and len(result.to_bytes()) < 0.8 * filters.size
    assert litert.agreement(model, result.to_bytes()) > 13


def test_an_old_runtime_and_tflite_micro_keep_the_convolution():
    model = convolution((1, 4, 4, 64), (1, 1))
    assert "FULLY_CONNECTED" in kinds(quantize(model, bits=4, runtime_version="2.19"))
    for scheme in ("hybrid", "int8"):
        assert (
            only(quantize(model, scheme=scheme, bits=4, runtime_version="2.18"), Op.CONV_2D).inputs[1].type
            == TensorType.INT8
        )
    assert only(quantize(model, bits=4, target="micro"), Op.CONV_2D).inputs[1].type == TensorType.INT4


def test_the_dense_forms_are_right_on_the_gpu_too():
    windows = [((1, 1), 1), ((1, 1), 2), ((2, 2), 2), ((3, 3), 1), ((3, 3), 2)]
    models = [convolution((1, 8, 8, 64), *window) for window in windows] + [convolution((2, 5, 5, 34), (3, 3))]
    cases = [(model, scheme, samples(model, 2)) for model in models for scheme in ("hybrid", "int8")]
    written = [(quantize(m, data, scheme=s, bits=4, rounding="nearest").to_bytes(), data) for m, s, data in cases]
    found = [gpu.snr(m, data, outcome) for (m, _, data), outcome in zip(cases, gpu.run(written), strict=True)]
    assert min(found) > 33, found
