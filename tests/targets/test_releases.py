"""Which releases a model is said to need. tests/sweeps/releases.py holds the same claims to the releases themselves."""

import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

import quantizer
from quantize_model.main import cli
from quantizer import OptionError
from quantizer.targets.tflite import numbering
from support import litert
from support.builder import Builder, quantization
from support.integer import kinds, samples, worst_snr
from support.layers import layer_model
from support.networks import perceptron
from tflite_schema.enums import Op
from tflite_schema.reader import read_model
from tflite_schema.writer import to_bytes

ALL_INTEGER = {"input_type": "int8", "output_type": "int8"}  # otherwise what XNNPACK leaves would stay float
MIXED = {"scheme": "int8", "rules": [{"match": "second", "scheme": "int16x8"}]}


def plain(model, **options):
    return quantizer.quantize(model, check=False, **options)


def quantize(model, **options):
    return quantizer.quantize(model, data=samples(model), **{"scheme": "int8", **options})


def oldest(result):
    found = result.to_dict()["releases"]
    return found["tensorflow_lite"], found["ai_edge_litert"]


def attention():
    b = Builder()
    return b.build(b.op(Op.BATCH_MATMUL, [b.input((2, 8, 8)), b.input((2, 8, 8))], (2, 8, 8), "BatchMatMul"))


def one_output():
    b = Builder()
    return b.build(b.dense(b.input((8, 2048)), 1))


def stating(version):
    model = read_model(layer_model("conv"))
    model.metadata.append(("min_runtime_version", np.frombuffer(version.encode().ljust(16, b"\0"), np.uint8)))
    return to_bytes(model)


@pytest.mark.parametrize(
    ("layer", "options", "expected"),
    [
        ("conv", {}, ("2.4", "1.0")),
        ("dense", {}, ("2.17", "1.0")),
        ("embedding", {}, ("2.18", "1.0")),
        ("dense", {"bits": 4}, ("2.19", "1.1")),
        ("batch matmul", {}, ("2.20", "1.3")),
        ("gather", {"scheme": "float16"}, ("2.20", "1.3")),
        ("dense", {"bits": 4, "granularity": "block"}, ("2.21", "2.1")),
    ],
)
def test_both_numberings_are_named_and_the_file_alone_tells_them(layer, options, expected):
    result = plain(layer_model(layer), **options)
    assert oldest(result) == expected
    assert result.runtime == "TensorFlow Lite {} or ai-edge-litert {}".format(*expected)
    found = quantizer.inspect(result.to_bytes())
    assert (found["runtime"], found["releases"]) == (result.runtime, result.to_dict()["releases"])
    assert (
        dict(read_model(result.to_bytes()).metadata)["min_runtime_version"].tobytes().startswith(expected[0].encode())
    )


@pytest.mark.parametrize(
    ("stated", "expected"),
    [
        ("2.20.0", "TensorFlow Lite 2.20 or ai-edge-litert 2.0.2"),
        ("2.23.0", "TensorFlow Lite 2.22 or ai-edge-litert 2.3"),
        ("7.5.0", "a runtime newer than TensorFlow Lite 2.22 and ai-edge-litert 2.4.1"),
    ],
)
def test_a_release_that_does_not_exist_is_never_named(stated, expected):
    assert quantizer.inspect(stating(stated))["runtime"] == expected


def test_widening_codes_needs_a_new_release_and_goes_by_way_of_float_on_an_older_one():
    model = perceptron()
    assert oldest(quantize(model, recipe=MIXED)) == ("2.22", "2.1.3")
    for release in ("2.14", "litert-2.1"):
        result = quantize(model, recipe=MIXED, runtime_version=release)
        assert [layer.encoding.scheme for layer in result.plan] == ["int8", "int16x8", "int8"]
        assert kinds(result)[1:5] == ["FULLY_CONNECTED", "DEQUANTIZE", "QUANTIZE", "FULLY_CONNECTED"]
        assert not result.warnings and worst_snr(model, result) > 30


def test_a_later_release_that_is_wrong_is_named():
    result = quantize(attention(), **ALL_INTEGER)
    fault = "is silently wrong on TensorFlow Lite 2.21 and ai-edge-litert 2.0.2 to 2.1.2"
    assert any(fault in note for note in result.notes) and not result.warnings
    assert fault in quantizer.inspect(result.to_bytes())["releases"]["faults"][0]
    assert not quantize(layer_model("batch matmul")).to_dict()["releases"]["faults"]


@pytest.mark.parametrize(
    ("release", "is_avoided"),
    [("litert-1.4", False), ("litert-2.0", True), ("litert-2.1", True), ("2.21", True), ("litert-2.1.3", False)],
)
def test_a_named_release_is_spared_what_it_gets_wrong(release, is_avoided):
    (layer,) = quantize(attention(), runtime_version=release, **ALL_INTEGER).plan
    assert layer.encoding.is_full_integer != is_avoided
    assert ("silently wrong" in layer.reason) == is_avoided


def test_a_fault_that_the_model_already_has_is_warned_of():
    b = Builder()
    operands = [b.input((2, 8, 8), np.int8, quantization=quantization(0.02)) for _ in range(2)]
    product = b.tensor((2, 8, 8), np.int8, quantization=quantization(0.2))
    b.op(Op.BATCH_MATMUL, operands, product, "BatchMatMul", version=2)
    model = b.build(product, b.dense(b.input((1, 64)), 64))
    assert any("silently wrong" in warning for warning in plain(model, runtime_version="litert-2.1").warnings)


def test_the_oldest_release_is_never_one_that_is_wrong():
    assert oldest(plain(one_output())) == ("2.18", "1.0")
    assert oldest(plain(one_output(), bits=4)) == ("2.20", "1.3")
    result = plain(one_output(), bits=4, runtime_version="2.17")
    assert str(result.plan[0].encoding) == "int8 weight-only"
    assert litert.agreement(one_output(), result.to_bytes()) > 30


@pytest.mark.parametrize(
    ("release", "encoding"),
    [
        ("litert-1.0", "int8 hybrid"),
        ("litert-2.0", "int4 hybrid"),
        (" LiteRT 2.1 ", "int4 hybrid, blocks of 32"),
        ("ai-edge-litert==2.3.0", "int4 hybrid, blocks of 32"),
        ("litert-3.0", "int4 hybrid, blocks of 32"),
        ("2.1", "int8 hybrid, per tensor"),
        ("tflite-2.1", "int8 hybrid, per tensor"),
    ],
)
def test_each_numbering_gets_what_it_has_and_a_saved_recipe_replays(release, encoding, tmp_path):
    result = plain(layer_model("dense"), bits=4, granularity="block", runtime_version=release)
    assert str(result.plan[0].encoding) == encoding
    assert any("write litert-2.1" in warning.lower() for warning in result.warnings) == (release == "2.1")
    for name in ("recipe.toml", "recipe.json"):
        result.save_recipe(tmp_path / name)
        again = plain(layer_model("dense"), recipe=tmp_path / name)
        assert (again.to_bytes(), again.warnings) == (result.to_bytes(), result.warnings)


@pytest.mark.parametrize("release", ["2.0", "2.3", "2.4.1", "2.5", "2.14"])
def test_only_a_bare_number_that_both_numberings_have_is_suspected(release, tmp_path):
    (tmp_path / "m.tflite").write_bytes(layer_model("dense"))
    done = CliRunner().invoke(cli, [str(tmp_path / "m.tflite"), "--runtime-version", release, "--no-check"])
    assert ("was read as TensorFlow Lite" in done.output) == (release in ("2.0", "2.3", "2.4.1"))
    assert "ai-edge-litert 1.0, or later." in done.output


@pytest.mark.parametrize(
    ("release", "message"),
    [("1.2", "write litert-1.2"), ("litert-2.17", "write 2.17"), ("litert-0.9", "begin at 1.0"), ("litert", "such as")],
)
def test_a_release_that_cannot_be_meant_is_refused(release, message):
    with pytest.raises(OptionError, match=message):
        plain(layer_model("dense"), runtime_version=release)


@given(st.sampled_from(["", "tflite-", "litert-"]), st.integers(2, 3), st.integers(0, 13), st.integers(0, 9))
def test_a_releases_name_reads_back_as_the_same_release(prefix, major, minor, patch):
    release = numbering.parse(f"{prefix}{major}.{minor}.{patch}", "")
    assert numbering.parse(numbering.name_of(release), "") == release


@pytest.mark.parametrize(("input_type", "is_refused"), [("int8", True), ("int16", True), ("uint8", False)])
def test_inputs_that_mediapipe_tasks_refuses_are_warned_of(input_type, is_refused):
    model = read_model(layer_model("conv"))
    assert not quantize(to_bytes(model), input_type=input_type).warnings
    model.metadata.append(("TFLITE_METADATA", np.zeros(16, np.uint8)))
    warnings = quantize(to_bytes(model), input_type=input_type).warnings
    assert any("Tasks takes only float32 and uint8" in warning for warning in warnings) == is_refused
