"""Weights that are shared, hidden, nested or unusable."""

import numpy as np
import pytest

import quantizer
from support import litert, reading
from support.builder import Builder
from tflite_schema.enums import Op, TensorType
from tflite_schema.reader import read_model

N = 64
SCHEMES = [{}, {"scheme": "weight-only"}, {"scheme": "float16"}, {"granularity": "tensor"}, {"bits": 4}]


def uneven(b, dtype=np.float32):
    return b.constant((b.rng.standard_normal((N, N)) * np.geomspace(0.05, 0.3, N)[:, None]).astype(dtype))


def widened(b, half):
    return b.op(Op.DEQUANTIZE, [half], half.shape, version=3)


def two_layers(b, x, w):
    return [b.dense(b.dense(x, w), w)]


def two_tensors_on_one_buffer(b, x, w):
    return [b.dense(b.dense(x, w), b.tensor(w.shape, data=w.data) if w.data is not None else w)]


def tied_to_a_gather(b, x, w):
    return [b.dense(b.op(Op.GATHER, [w, b.input((3,), np.int32)], (3, N), "Gather"), w)]


def tied_to_a_lookup(b, x, w):
    return [b.dense(b.op(Op.EMBEDDING_LOOKUP, [b.input((3,), np.int32), w], (3, N)), w)]


def tied_through_a_transpose(b, x, w):
    rows = b.op(Op.GATHER, [w, b.input((3,), np.int32)], (3, N), "Gather")
    return [b.op(Op.BATCH_MATMUL, [rows, b.op(Op.TRANSPOSE, [w, [1, 0]], (N, N))], (3, N), "BatchMatMul")]


def two_axes(b, x, w):
    return [b.dense(x, w), b.op(Op.BATCH_MATMUL, [x, w], x.shape, "BatchMatMul")]


def gathered_along_the_other_axis(b, x, w):
    return [b.dense(x, w), b.op(Op.GATHER, [w, b.input((3,), np.int32)], (N, 3), "Gather", axis=1)]


def also_added(b, x, w):
    return [b.op(Op.ADD, [b.input((N, N)), w], (N, N), "Add"), b.dense(x, w)]


def also_recurrent(b, x, w):
    inputs = [x, w, w, b.random((N,)), b.tensor(x.shape, is_variable=True)]
    return [b.dense(x, w), b.op(Op.RNN, inputs, x.shape, "RNN")]


def behind_a_transpose(b, x, w):
    return [b.dense(x, b.op(Op.TRANSPOSE, [w, [1, 0]], (N, N)))]


def behind_a_reshape_and_a_transpose(b, x, w):
    kernel = b.op(Op.RESHAPE, [w, [2, 2, 16, N]], (2, 2, 16, N))
    return [b.conv(b.input((1, 4, 4, 16)), b.op(Op.TRANSPOSE, [kernel, [3, 0, 1, 2]], (N, 2, 2, 16)))]


@pytest.mark.parametrize("options", SCHEMES, ids=str)
@pytest.mark.parametrize("stored", [np.float32, np.float16])
@pytest.mark.parametrize(
    "graph",
    [
        *(two_layers, two_tensors_on_one_buffer, tied_to_a_gather, tied_to_a_lookup, tied_through_a_transpose),
        *(two_axes, gathered_along_the_other_axis, also_added, also_recurrent),
        *(behind_a_transpose, behind_a_reshape_and_a_transpose),
    ],
)
def test_a_weight_stays_right_and_is_stored_once(graph, stored, options):
    b = Builder()
    weights = uneven(b) if stored == np.float32 else widened(b, uneven(b, stored))
    model = b.build(*graph(b, b.input((2, N)), weights), signature="main")
    result = quantizer.quantize(model, **options)
    bits = 16 if options.get("scheme") == "float16" else max(step.encoding.bits for step in result.plan)
    assert reading.large_buffers(result.to_bytes()) == [N * N * bits // 8]
    assert litert.agreement(model, result.to_bytes()) > (12 if bits == 4 else 27)
    before, after = quantizer.inspect(model), quantizer.inspect(result.to_bytes())
    assert after["signatures"] == before["signatures"]


def test_a_weight_that_is_also_an_output_stays_exact():
    b = Builder()
    w = uneven(b)
    model = b.build(w, b.dense(b.dense(b.input((2, N)), w), N))
    result = quantizer.quantize(model)
    assert result.plan[0].reason == "also an output"
    assert reading.large_buffers(result.to_bytes()) == [N * N, 4 * N * N]
    assert litert.run(result.to_bytes(), litert.random_inputs(model))[0].tobytes() == w.data.tobytes()


def test_a_hidden_weight_is_folded_and_its_layer_is_hybrid():
    b = Builder()
    model = b.build(*behind_a_reshape_and_a_transpose(b, None, widened(b, uneven(b, np.float16))))
    assert reading.kinds(quantizer.quantize(model).to_bytes()) == ["CONV_2D"]


@pytest.mark.parametrize("scheme", ["hybrid", "weight-only"])
def test_a_float16_bias_becomes_float32_beside_integer_weights(scheme):
    b = Builder()
    bias = widened(b, b.constant(b.rng.standard_normal(N).astype(np.float16)))
    model = b.build(b.dense(b.input((1, N)), widened(b, uneven(b, np.float16)), bias=bias))
    result = quantizer.quantize(model, scheme=scheme).to_bytes()
    assert reading.only(result, "FULLY_CONNECTED").inputs[2].data.nbytes == 4 * N
    assert litert.agreement(model, result) > 35


def test_a_skipped_layer_keeps_its_shared_weight_exact():
    b = Builder()
    w = uneven(b)
    model = b.build(b.dense(b.dense(b.input((1, N)), w, name="first"), w, name="second"))
    result = quantizer.quantize(model, skip="second")
    assert result.to_bytes() == model
    assert "shares a weight" in result.plan[0].reason


def test_weights_in_every_subgraph_are_quantized_and_shared():
    b = Builder()
    x, w = b.input((1, N)), uneven(b)
    for _ in range(2):
        branch = b.subgraph()
        branch.finish(branch.dense(branch.input((1, N)), branch.tensor(w.shape, data=w.data)))
    chosen = b.op(
        Op.IF, [b.input((1,), bool), b.dense(x, w)], (1, N), "If", then_subgraph_index=1, else_subgraph_index=2
    )
    model = b.build(chosen)
    result = quantizer.quantize(model).to_bytes()
    assert reading.large_buffers(result) == [N * N]
    for condition in (True, False):
        assert litert.agreement(model, result, [np.ones((1, N), np.float32), np.array([condition])]) > 30


def dense_with(values):
    b = Builder()
    x = b.input((1, N))
    return b.build(b.dense(x, b.constant(values.astype(np.float32), name="odd"), bias=None), b.dense(x, N))


@pytest.mark.parametrize("options", [*SCHEMES, {"bits": 4, "granularity": "block"}], ids=str)
@pytest.mark.parametrize("data", [None, np.random.default_rng(1).standard_normal((40, N))], ids=["no data", "data"])
def test_zero_and_denormal_channels_still_load(options, data):
    values = np.random.default_rng(0).standard_normal((N, N))
    values[0], values[1], values[2], values[3] = 0, 1e-42, 1e-9 * values[2], 1e-6 * values[3]
    result = quantizer.quantize(dense_with(values), data=data, **{"scheme": "hybrid", **options})
    assert all(step.encoding.scheme != "unchanged" for step in result.plan)
    assert litert.agreement(dense_with(values), result.to_bytes()) > 12


@pytest.mark.parametrize("size", [1e-30, 1e-7, 1e7, 1e30])
@pytest.mark.parametrize("options", [*SCHEMES, {"bits": 4, "granularity": "block"}], ids=str)
def test_weights_of_any_size_are_right_or_left_alone(size, options):
    model = dense_with(size * np.random.default_rng(0).standard_normal((N, N)))
    for data in (None, np.random.default_rng(1).standard_normal((200, N))):
        assert litert.agreement(model, quantizer.quantize(model, data=data, **options).to_bytes()) > 12


@pytest.mark.parametrize(
    ("value", "options", "reason"),
    [
        (np.nan, {}, "NaN or infinity"),
        (-np.inf, {"granularity": "tensor"}, "NaN or infinity"),
        (np.nan, {"bits": 4}, "NaN or infinity"),
        (np.inf, {"scheme": "float16"}, "NaN or infinity"),
        (70000, {"scheme": "float16"}, "too large for float16"),
    ],
)
def test_an_unusable_weight_is_left_as_it_was_with_a_warning(value, options, reason):
    values = np.ones((N, N))
    values[-1, -1] = value
    result = quantizer.quantize(dense_with(values), **options)
    first, second = (op.inputs[1] for op in reading.operators(result.to_bytes()) if op.kind == "FULLY_CONNECTED")
    assert first.data.tobytes() == values.astype(np.float32).tobytes()
    assert second.data is None or second.type != TensorType.FLOAT32
    (warning,) = result.warnings
    assert "'odd'" in warning
    assert reason in warning
    assert reason in result.plan[0].reason


@pytest.mark.parametrize("size", [1e-7, 1e-12, 1e7])
@pytest.mark.parametrize("calibrates", [False, True])
def test_weights_whose_block_scales_float16_cannot_hold_get_a_scale_for_each_channel(size, calibrates):
    b = Builder()
    model = b.build(b.dense(b.input((16, 64)), b.random((64, 64), size), bias=False))
    data = [litert.random_inputs(model, seed) for seed in range(12)] if calibrates else None
    result = quantizer.quantize(model, bits=4, granularity="block", data=data, check=False)
    (row,) = result.plan
    assert str(row.encoding) == "int4 hybrid" and "for float16" in row.reason
    assert not any("left as it was" in warning for warning in result.warnings)
    assert litert.agreement(model, result.to_bytes()) > 15


def test_a_weight_is_left_alone_where_quantizing_would_grow_the_file():
    b = Builder()
    model = b.build(b.dense(b.input((1, 2)), 1024))
    result = quantizer.quantize(model)
    assert result.plan[0].reason == "would make the file larger"
    assert result.to_bytes() == model
    assert "nothing was quantized" in result.warnings[0]


def test_layer_names_are_unique_where_the_file_repeats_or_omits_them():
    b = Builder()
    x = b.input((1, N))
    for name in ("same", "same", "", "", "fused;a", "fused;b", "alone;c"):
        x = b.dense(x, N, name=name)
    result = quantizer.quantize(b.build(x), skip="same#2")
    names = ["same", "same#2", "tensor", "tensor#2", "fused;a", "fused;b", "alone"]
    assert [step.name for step in result.plan] == names
    assert [step.name for step in result.plan if step.encoding.scheme == "unchanged"] == ["same#2"]
    assert [layer["name"] for layer in quantizer.inspect(result.to_bytes())["layers"]] == names


@pytest.mark.parametrize(("hybrid", "kinds"), [(True, ["Mix"]), (False, ["DEQUANTIZE", "Mix"])])
def test_a_recipe_declares_a_custom_operators_weights(hybrid, kinds):
    b = Builder()
    model = b.build(b.op("Mix", [b.input((1, N)), b.random((N, 32))], (1, 32)))
    assert "a recipe can declare" in quantizer.quantize(model).plan[0].reason
    recipe = {"custom_operators": [{"name": "Mix", "weight_inputs": [1], "channel_axis": 1, "hybrid": hybrid}]}
    result = quantizer.quantize(model, recipe=recipe).to_bytes()
    assert reading.kinds(result) == kinds
    (codes,) = (tensor for tensor in read_model(result).tensors() if tensor.type == TensorType.INT8)
    assert (codes.quantization.axis, len(codes.quantization.scale)) == (1, 32)


def test_a_stale_offline_memory_plan_is_removed_with_a_warning():
    b = Builder()
    b.model.metadata.append(("OfflineMemoryAllocation", np.int32([0, 0, 4, -1, -1, -1, -1]).view(np.uint8)))
    result = quantizer.quantize(b.build(b.dense(b.input((1, N)), N)))
    assert "OfflineMemoryAllocation" not in reading.metadata(result.to_bytes())
    assert "offline memory plan" in result.warnings[0]
