"""Networks whose channels differ widely, through `quantize` and on the real runtimes."""

import numpy as np
import pytest

import quantizer
from support import integer, litert, onnx_graphs
from support.builder import Builder
from support.bundles import files_in, task
from support.litert import snr
from support.mobile_networks import ACTIVATIONS, FORMATS, Tflite, inverted_residual
from support.onnx_graphs import node, normal
from support.vela import compiled
from tflite_schema.enums import Op


def quantized(net, model, equalize=None, **options):
    recipe = options.pop("recipe", {"scheme": options.pop("scheme", "int8")})
    recipe = recipe if equalize is None else {**recipe, "equalize": equalize}
    return quantizer.quantize(model, recipe=recipe, data=net.samples(32), threads=1, **options)


def accuracy(net, model, result):
    fresh = net.samples(8, seed=2)
    return snr(net.run(model, fresh)[0], net.run(result.to_bytes(), fresh)[0])


def is_equalized(result):
    return "equalize" in [each["name"] for each in result.to_dict()["passes"]]


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_uneven_channels_are_equalized_unasked(kind, activation):
    net = kind()
    model = inverted_residual(net, activation)
    result = quantized(net, model)
    assert is_equalized(result) and any("equalized" in note for note in result.notes)
    assert accuracy(net, model, result) > max(accuracy(net, model, quantized(net, model, False)) + 5, 26)
    assert kind is not Tflite or not litert.off_xnnpack(result.to_bytes())


@pytest.mark.parametrize("kind", FORMATS)
def test_a_model_that_is_accurate_anyway_is_calibrated_once(kind):
    net, tasks = kind(), []
    model = inverted_residual(net, "relu", spread=1)
    result = quantized(net, model, progress=lambda task, done, total: tasks.append(task))
    assert "Measuring channels" not in tasks
    assert result.to_bytes() == quantized(net, model, False).to_bytes()


def test_hybrid_convolutions_are_equalized_without_another_operator():
    net = Tflite()
    gains = net.gains(32, 300)
    model = net.build(net.conv(net.unary("relu", net.conv(net.input, 32, 3, after=gains)), 32, 3, before=gains))
    result, plain = (quantized(net, model, each, scheme="hybrid") for each in (None, False))
    assert accuracy(net, model, result) > accuracy(net, model, plain) + 10
    assert integer.kinds(result) == integer.kinds(plain)


@pytest.mark.parametrize("target", ["micro", "ethos-u"])
def test_an_equalized_model_is_right_on_a_microcontroller_and_stays_on_its_npu(target):
    net = Tflite()
    model = inverted_residual(net)
    result = quantized(net, model, target=target, input_type="int8", output_type="int8")
    assert is_equalized(result) and all(layer.encoding.scheme == "int8" for layer in result.plan)
    assert integer.worst_snr(model, result, [[x] for x in net.samples(8, seed=2)], ["micro", "builtin"]) > 26
    assert not compiled(result.to_bytes())[1]


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("options", [{}, {"min_snr": 36}, {"skip": "op:*ADD"}], ids=str)
def test_a_saved_recipe_gives_the_same_bytes(kind, options, tmp_path):
    net = kind()
    model = inverted_residual(net)
    result = quantized(net, model, **options)
    result.save_recipe(tmp_path / "recipe.toml")
    assert is_equalized(result) and accuracy(net, model, result) > options.get("min_snr", 26) - 1
    assert quantized(net, model, recipe=tmp_path / "recipe.toml").to_bytes() == result.to_bytes()


@pytest.mark.parametrize("kind", FORMATS)
def test_a_skipped_layer_keeps_its_weights(kind):
    net = kind()
    model = inverted_residual(net)
    name = [layer["name"] for layer in quantizer.inspect(model)["layers"]][-2]
    result = quantized(net, model, True, skip=name)
    (changed,) = (each["layers"] for each in result.to_dict()["passes"] if each["name"] == "equalize")
    assert changed and name not in changed


@pytest.mark.parametrize("kind", FORMATS)
def test_the_plan_and_a_comparison_of_the_files_describe_the_rescaled_layers(kind):
    net = kind()
    model = inverted_residual(net)
    result = quantized(net, model)
    planned = {x.name: x for x in result.plan if x.encoding.is_full_integer and x.operator != "RELU"}
    for report in (result.report, quantizer.compare(model, result.to_bytes(), data=net.samples(8, seed=2))):
        rows = {row["name"]: row for row in report.to_dict()["layers"]}
        assert rows.keys() >= planned.keys()
        assert min(rows[name]["weight_snr_db"] for name, layer in planned.items() if layer.elements) > 25
        assert min(rows[name]["cumulative_snr_db"] for name in planned) > 20


@pytest.mark.parametrize("kind", FORMATS)
def test_sequential_calibration_makes_up_for_a_clipped_activation(kind, tmp_path):
    net = kind()
    hidden = net.unary("relu", net.conv(net.input, 16, 3))
    model = net.build(net.conv(hidden, 8))
    clipped = {"tensor": getattr(hidden[0], "name", hidden[0]), "low": 0, "high": 0.5}
    recipe = {"scheme": "int8", "ranges": [clipped]}
    plain, refitted = (quantized(net, model, False, recipe=recipe | {"statistics": x}) for x in ("float", "sequential"))
    assert accuracy(net, model, refitted) > accuracy(net, model, plain) + 2
    refitted.save_recipe(tmp_path / "recipe.toml")
    assert quantized(net, model, recipe=tmp_path / "recipe.toml").to_bytes() == refitted.to_bytes()


def test_a_model_in_a_bundle_is_equalized_too():
    net = Tflite()
    model = inverted_residual(net)
    bundle = task({"a.tflite": model})
    written = quantized(net, bundle).to_bytes()
    fresh = net.samples(8, seed=2)
    expected, alone = net.run(model, fresh), net.run(quantized(net, model).to_bytes(), fresh)
    # Its last layer stays float in a bundle, so the two are not the same.
    assert snr(expected, net.run(files_in(written)["a.tflite"], fresh)) >= snr(expected, alone)
    rows = quantizer.compare(bundle, written, data=fresh[:2]).to_dict()["layers"]
    assert min(row["weight_snr_db"] for row in rows if row["weight_snr_db"] is not None) > 25


def test_an_unknown_layer_to_except_is_named():
    net = Tflite()
    with pytest.raises(quantizer.OptionError, match="'stem' in equalize_except"):
        quantized(net, inverted_residual(net), recipe={"scheme": "int8", "equalize": True, "equalize_except": "stem"})


def test_a_transformer_block_keeps_its_normalization_in_float_and_its_outliers_out_of_the_dense_layers():
    b = Builder()
    x, gains = b.input((16, 32)), np.where(np.arange(64) % 16, 1, 100).astype(np.float32)
    wide = b.dense(x, b.constant(b.rng.standard_normal((64, 32), np.float32) * gains[:, None] / 6))
    narrow = b.constant(b.rng.standard_normal((32, 64), np.float32) / gains / 8)
    y = b.op(Op.ADD, [x, b.dense(b.op(Op.GELU, [wide], wide.shape), narrow)], x.shape, "Add")
    power = b.op(Op.MEAN, [b.op(Op.MUL, [y, y], y.shape, "Mul"), [1]], (16, 1), "Reducer", keep_dims=True)
    model = b.build(b.op(Op.MUL, [y, b.op(Op.RSQRT, [power], (16, 1))], y.shape, "Mul"))
    result = integer.quantize(model, integer.samples(model, 24))
    assert [layer.operator for layer in result.plan if layer.encoding.is_full_integer] == ["FULLY_CONNECTED"] * 2
    assert integer.worst_snr(model, result) > 28 and not litert.off_xnnpack(result.to_bytes())


def test_an_onnx_transformers_outliers_are_scaled_down_before_its_dense_layers():
    gains = np.where(np.arange(64) % 16, 1, 100).astype(np.float32)
    x = normal(32, 1, 16, 64) * gains
    model = onnx_graphs.model([node("MatMul", ["x", "w"], ["y"])], {"x": x[0]}, w=normal(64, 32) / gains[:, None])
    # Without a rule, such unlike columns would be taken for raw readings, and stay float.
    recipe = {"scheme": "int8", "rules": [{"match": "op:MatMul", "scheme": "int8"}]}
    results = (quantizer.quantize(model, recipe=recipe | {"equalize": each}, data=x[1:]) for each in (True, False))
    equalized, plain = (onnx_graphs.worst_snr(model, result.to_bytes(), {"x": x[0]}) for result in results)
    assert equalized > max(plain + 15, 30)


def test_a_last_sigmoid_stays_float_where_its_results_are_small():
    def model(offset):
        b = Builder()
        logits = b.dense(b.input((4, 16)), 8, bias=b.constant(np.full(8, offset, np.float32)))
        return b.build(b.op(Op.LOGISTIC, [logits], logits.shape))

    rare, usual = (integer.quantize(model(offset), integer.samples(model(0), 64)) for offset in (-7, 0))
    assert [result.plan[-1].encoding.scheme for result in (rare, usual)] == ["unchanged", "int8"]
    assert integer.worst_snr(model(-7), rare) > 30


def patch_transformer_tflite():
    b = Builder()
    x = b.op(Op.RESHAPE, [b.conv(b.input((1, 16, 16, 3)), 256, 4, 4, name="patches"), [16, 256]], (16, 256))
    for _ in range(3):
        gains = np.exp(b.rng.standard_normal((256, 1), np.float32))
        wide = b.dense(x, b.constant(b.rng.standard_normal((256, 256), np.float32) * gains / 16))
        x = b.op(Op.ADD, [x, b.dense(b.op(Op.GELU, [wide], wide.shape), 256)], x.shape, "Add")
    return b.build(x)


def test_the_convolution_that_begins_a_residual_stream_computes_in_float():
    model = patch_transformer_tflite()
    for target, scheme in (("litert", "weight-only"), ("micro", "int8")):
        result = integer.quantize(model, target=target, recipe={"equalize": False})
        assert next(layer.encoding.scheme for layer in result.plan if layer.name == "patches") == scheme


@pytest.mark.parametrize("kind", ["tflite", "onnx"])
def test_rare_peaks_in_every_channel_are_spread_by_a_rotation(kind):
    rng = np.random.default_rng(0)
    x = (rng.standard_normal((40, 1, 32, 256)) * np.where(rng.random((40, 1, 32, 256)) < 0.002, 60, 1)).astype("f")
    if kind == "onnx":
        model = onnx_graphs.model([node("MatMul", ["x", "w"], ["y"])], {"x": x[0]}, w=normal(256, 256))
    else:
        b = Builder()
        hidden = b.dense(b.input((1, 32, 256)), 256)
        model = b.build(b.op(Op.GELU, [hidden], hidden.shape))
    results = [quantizer.quantize(model, recipe={"scheme": "int8", "equalize": each}, data=x) for each in (True, False)]
    assert results[0].snr_db > results[1].snr_db + (5 if kind == "onnx" else 2)
    assert quantizer.compare(model, results[0].to_bytes(), data=x[:2]).layers[0].weight_snr_db > 35
