"""What the GPU's rules choose and say, and the passes that they need, on the CPU."""

import numpy as np
import pytest

import quantizer
from quantizer.core.plan import Plan, Step
from quantizer.formats.tflite.model import open_tflite
from quantizer.formats.tflite.passes.float import batch_axis, merge_rows, subsample
from quantizer.targets.gpu import Gpu
from quantizer.targets.litert import LiteRT
from support import integer, litert
from support.builder import Builder
from support.gpu_cases import gpu_model
from support.layers import LAYERS, layer_model
from tflite_schema.reader import read_model

GUARDED = {
    "strided pointwise": subsample,
    "pointwise strided along one axis": subsample,
    "dense that merges an image": merge_rows,
}


def for_gpu(model, **options):
    return quantizer.quantize(model, target="gpu", min_elements=0, check=False, **options)


@pytest.mark.parametrize("name", GUARDED)
def test_a_pass_keeps_the_float_outputs(name):
    source = gpu_model(name)
    model = open_tflite(source, name)
    result = model.rewrite(Plan(Gpu(), passes=(Step(GUARDED[name].NAME, model.layers[0]),))).model.to_bytes()
    assert len(list(read_model(result).operators())) == 2
    assert litert.agreement(source, result) > 120


def test_a_batch_axis_keeps_the_float_outputs_and_is_only_for_the_gpu():
    source = gpu_model("positions")
    model = open_tflite(source, "positions")
    assert not list(batch_axis.find(Plan(LiteRT()), model.layers))
    result = model.rewrite(model.decide(Plan(Gpu()), {})).model.to_bytes()
    assert [operator.kind for operator in read_model(result).operators()].count("RESHAPE") == 4
    assert litert.agreement(source, result) > 120


@pytest.mark.parametrize("scheme", ["hybrid", "int8"])
@pytest.mark.parametrize("name", GUARDED)
def test_a_guarded_layer_stays_in_xnnpack_and_keeps_its_name_and_its_sensitivity(name, scheme):
    source = gpu_model(name)
    data = integer.samples(source, 8)
    result = quantizer.quantize(source, scheme=scheme, data=data, eval_data=data[:1])
    assert integer.worst_snr(source, result, data) > 33
    assert len(integer.kinds(result)) == (2 if scheme == "hybrid" else 4)
    steps = [step["op_name"] for step in litert.load(result.to_bytes())._get_ops_details()]
    assert steps.count("DELEGATE") == 1
    (layer,) = quantizer.compare(source, result.to_bytes(), data=data).to_dict()["layers"]
    assert layer["name"] == result.plan[0].name
    assert 33 < layer["local_snr_db"] < 60


@pytest.mark.parametrize(
    ("shape", "resized", "build"),
    [
        ((1, 8, 8, 32), (2, 5, 12, 32), lambda b, x: b.conv(x, 64, 1, 2)),
        ((1, 4, 32), (3, 7, 32), lambda b, x: b.dense(x, 64)),
    ],
)
def test_a_guarded_layer_can_still_be_resized(shape, resized, build):
    b = Builder()
    source = b.build(build(b, b.input(shape, shape_signature=(*[-1] * (len(shape) - 1), 32))))
    value, outputs = np.random.default_rng(0).standard_normal(resized, np.float32), []
    for model in (source, quantizer.quantize(source).to_bytes()):
        interpreter = litert.load(model)
        interpreter.resize_tensor_input(interpreter.get_input_details()[0]["index"], resized)
        interpreter.allocate_tensors()
        outputs += litert.invoke(interpreter, [value])
    assert 35 < litert.snr(*outputs) < 60


def test_micro_gets_no_guard():
    result = integer.quantize(gpu_model("strided pointwise"), target="micro")
    assert integer.kinds(result) == ["QUANTIZE", "CONV_2D", "DEQUANTIZE"]


@pytest.mark.parametrize(
    ("name", "options", "encoding", "reason"),
    [
        ("dense", {"scheme": "weight-only"}, "int8 hybrid", "weight-only layers"),
        ("dense", {"bits": 4, "granularity": "block"}, "int4 hybrid", "blocks"),
        ("depthwise", {}, "int8 hybrid", ""),
        ("grouped conv", {"granularity": "tensor"}, "int8 hybrid", "a scale for each channel"),
        ("grouped pointwise", {}, "float16", "groups"),
        ("gather", {"bits": 4}, "int8 weight-only", "int4 rows"),
        ("embedding", {"scheme": "float16"}, "unchanged", "float16 tables"),
    ],
)
def test_a_fallback_gives_its_reason(name, options, encoding, reason):
    (layer,) = for_gpu(gpu_model(name), **options).plan
    assert str(layer.encoding) == encoding
    assert reason in layer.reason if reason else not layer.reason


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("options", [{"scheme": "weight-only", "granularity": "tensor"}, {"runtime_version": "2.5"}])
def test_every_layer_ends_in_a_form_that_is_right_on_the_cpu_too(name, options):
    model = layer_model(name)
    result = for_gpu(model, **options)
    assert litert.agreement(model, result.to_bytes()) > 26
    assert not any("weight-only" in warning for warning in result.warnings)


@pytest.mark.parametrize(("scheme", "allowed"), [("hybrid", {"hybrid", "float16"}), ("int8", {"int8", "hybrid"})])
def test_a_budget_climbs_only_through_the_gpus_forms(scheme, allowed):
    b = Builder()
    model = b.build(b.dense(b.dense(b.dense(b.input((4, 64)), 64), 64), 64))
    data, used = integer.samples(model, 32), set()
    for least in (20, 34, 38, 45):
        result = for_gpu(model, scheme=scheme, data=data, min_snr=least)
        assert result.snr_db >= least
        assert Gpu().off_fast_path(read_model(result.to_bytes())) == []
        used |= {layer.encoding.scheme for layer in result.plan}
    assert used - {"unchanged"} == allowed


def test_what_the_source_has_wrong_is_a_warning():
    b = Builder()
    source = b.build(b.dense(b.dense(b.input((1, 64)), 64), 32))
    source = quantizer.quantize(source, scheme="weight-only", min_elements=4096, check=False)
    assert any("weight-only matrices (1)" in note for note in source.notes)
    b = Builder()
    assert "reshape their input" in for_gpu(b.build(b.dense(b.input((1, 4, 4, 8)), b.random((10, 128))))).warnings[0]
    assert "weight-only matrices" in for_gpu(source.to_bytes()).warnings[0]
    assert "variable tensors" in for_gpu(layer_model("lstm")).warnings[0]


def test_int16_ends_are_refused():
    with pytest.raises(quantizer.OptionError, match="no int16"):
        integer.quantize(gpu_model("dense"), target="gpu", scheme="int16x8", input_type="int16")
