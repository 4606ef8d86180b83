"""Reading and writing: external data, what has to be kept, and files that are not right."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

import quantizer
from quantizer.core.errors import ModelError, OptionError, OutputError, QuantizerError
from quantizer.formats.onnx.file import writer
from quantizer.formats.opening import open_model
from support.onnx_graphs import constant, dense, info, large_floats, model, node, normal, quantized, run, worst_snr


def two_layers():
    feeds = {"x": normal(5, 64)}
    nodes = [
        constant("u", normal(64, 64)),
        node("MatMul", ["x", "u"], ["h"], "first"),
        node("Gemm", ["h", "w", "b"], ["y"], "second"),
    ]
    return model(nodes, feeds, w=normal(64, 48), b=normal(48)), feeds


def saved_apart(folder, location="weights.bin"):
    path = folder / "model.onnx"
    options = {"location": location, "size_threshold": 0, "convert_attribute": True}
    onnx.save(two_layers()[0], path, save_as_external_data=True, **options)
    return path


def edit_entries(path, key, value):
    proto = onnx.load(path, load_external_data=False)
    for entry in proto.graph.initializer[0].external_data:
        if entry.key == key:
            entry.value = value
    path.write_bytes(proto.SerializeToString())


def test_a_path_bytes_a_proto_and_external_data_give_the_same_model(tmp_path):
    original, _ = two_layers()
    untouched = original.SerializeToString()
    (tmp_path / "whole").write_bytes(untouched)
    sources = original, untouched, tmp_path / "whole", saved_apart(tmp_path)
    assert len({quantizer.quantize(source, check=False).to_bytes() for source in sources}) == 1
    assert original.SerializeToString() == untouched


@pytest.mark.parametrize("kind", [TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE, TensorProto.BFLOAT16])
def test_weights_in_typed_fields_are_read(kind):
    values = np.round(normal(64, 48) * 16) / 16
    nodes = [node("Cast", ["s"], ["w"], to=TensorProto.FLOAT), node("MatMul", ["x", "w"], ["y"])]
    original = model(nodes, {"x": normal(2, 64)}, s=values)
    original.graph.initializer[0].CopyFrom(helper.make_tensor("s", kind, values.shape, values.reshape(-1).tolist()))
    assert np.array_equal(open_model(original).layers[0].weights[0].load(), values)
    assert worst_snr(original, quantized(original)[1], {"x": normal(2, 64)}) > 33


def test_weights_are_views_of_the_file(tmp_path):
    onnx.save(two_layers()[0], tmp_path / "inline.onnx")
    for path in (tmp_path / "inline.onnx", saved_apart(tmp_path)):
        for layer in open_model(path).layers:
            first, second = layer.weights[0].load(), layer.weights[0].load()
            assert np.shares_memory(first, second) and not first.flags.writeable


def test_a_model_past_the_limit_gets_a_data_file(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "MAX_INLINE_BYTES", 5000)
    source, output = saved_apart(tmp_path), tmp_path / "out" / "small.onnx"
    output.parent.mkdir()
    result = quantizer.quantize(source, skip="first")
    result.save(output)
    assert sorted(path.name for path in output.parent.iterdir()) == ["small.onnx", "small.onnx.data"]
    assert output.stat().st_size < 5000
    assert sum(path.stat().st_size for path in output.parent.iterdir()) <= result.bytes_after
    onnx.checker.check_model(output, full_check=True)
    assert worst_snr(str(source), str(output), two_layers()[1]) > 33
    with pytest.raises(OutputError, match="save it to a path"):
        result.to_bytes()


@pytest.mark.parametrize("name", ["out.onnx", "out.onnx.data"])
def test_the_inputs_data_file_is_never_overwritten(tmp_path, monkeypatch, name):
    monkeypatch.setattr(writer, "MAX_INLINE_BYTES", 5000)
    result = quantizer.quantize(saved_apart(tmp_path, "out.onnx.data"))
    before = (tmp_path / "out.onnx.data").read_bytes()
    with pytest.raises(OutputError, match="it is an input"):
        result.save(tmp_path / name)
    assert (tmp_path / "out.onnx.data").read_bytes() == before
    assert not (tmp_path / "out.onnx").exists()


def test_an_unchanged_copy_takes_its_external_data_along(tmp_path):
    original, feeds = two_layers()
    result = quantizer.quantize(saved_apart(tmp_path), skip="*")
    assert np.array_equal(run(result.to_bytes(), feeds), run(original, feeds))


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("location", "absent.bin", "absent.bin is missing"),
        ("location", "../weights.bin", "outside the model's folder"),
        ("location", "link.bin", "outside the model's folder"),
        ("location", "{outer}/weights.bin", "outside the model's folder"),
        ("location", "", "names no file"),
        ("offset", "99999", "weights.bin is truncated"),
        ("offset", "-4", "no valid offset"),
        ("length", "many", "no valid offset"),
        ("length", "8", "do not fit its shape"),
    ],
)
def test_bad_external_data_is_named(tmp_path, key, value, message):
    (tmp_path / "inner").mkdir()
    saved_apart(tmp_path)
    path = saved_apart(tmp_path / "inner")
    (tmp_path / "inner" / "link.bin").symlink_to(tmp_path / "weights.bin")
    edit_entries(path, key, value.format(outer=tmp_path))
    with pytest.raises(ModelError, match=message):
        quantizer.quantize(path)


def test_a_download_cache_of_links_is_read(tmp_path):
    for folder in ("blobs", "snapshot"):
        (tmp_path / folder).mkdir()
    saved_apart(tmp_path / "blobs")
    for name in ("model.onnx", "weights.bin"):
        (tmp_path / "snapshot" / name).symlink_to(tmp_path / "blobs" / name)
    assert len(quantizer.quantize(tmp_path / "snapshot" / "model.onnx").plan) == 2


def test_external_data_needs_a_path(tmp_path):
    with pytest.raises(ModelError, match="give the model's path"):
        quantizer.quantize(saved_apart(tmp_path).read_bytes())


def test_a_file_cut_anywhere_is_called_truncated():
    content = two_layers()[0].SerializeToString()
    for length in [*range(3, 200, 7), *range(200, len(content), 997), *range(len(content) - 40, len(content))]:
        with pytest.raises(ModelError, match="truncated"):
            open_model(content[:length])


@settings(max_examples=300)
@given(st.data())
def test_a_damaged_byte_gives_a_model_or_a_named_error(data):
    content = bytearray(_SOUND)
    content[data.draw(st.sampled_from(_STRUCTURE))] = data.draw(st.integers(0, 255))
    try:
        assert quantizer.quantize(content, threads=1, check=False).to_bytes()
    except QuantizerError as error:
        assert str(error).isprintable()


_SOUND = two_layers()[0].SerializeToString()
_WEIGHTS = [(_SOUND.index(w.tobytes()), w.nbytes) for w in (normal(64, 64), normal(64, 48), normal(48))]
_STRUCTURE = [at for at in range(len(_SOUND)) if not any(0 <= at - start < size for start, size in _WEIGHTS)]


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([node("Relu", ["nowhere"], ["y"])], "'nowhere', which nothing defines"),
        ([node("Relu", ["x"], ["y"]), node("Relu", ["x"], ["y"])], "defines the tensor 'y' twice"),
        ([node("Relu", ["z"], ["y"]), node("Relu", ["y"], ["z"])], "cycle"),
    ],
)
def test_a_broken_graph_is_named(nodes, message):
    with pytest.raises(ModelError, match=message):
        open_model(helper.make_model(helper.make_graph(nodes, "g", [info("x", [1])], [info("y", [1])])))


def test_functions_that_call_themselves_are_refused():
    call = node("F", ["x"], ["y"], domain="local")
    function = helper.make_function("local", "F", ["x"], ["y"], [call], [helper.make_opsetid("local", 1)])
    body = helper.make_graph([call], "g", [info("x", [1])], [info("y", [1])])
    with pytest.raises(ModelError, match="call themselves"):
        open_model(helper.make_model(body, functions=[function]))


def test_unsorted_nodes_come_out_sorted():
    original, feeds = two_layers()
    original.graph.node.reverse()
    assert worst_snr(original, quantized(original)[1], feeds) > 33


@pytest.mark.parametrize(("opset", "options"), [(17, {}), (9, {}), (11, {"scheme": "int8"})])
def test_metadata_and_dynamic_axes_are_kept(opset, options):
    original, feeds = dense(opset=opset)
    original.graph.input[0].CopyFrom(info("x", ["batch", 64]))
    original.doc_string, original.producer_name, original.model_version = "the location of it", "maker", 7
    original.graph.doc_string = original.graph.node[0].doc_string = "words"
    original.graph.node[0].metadata_props.add(key="line", value="12")
    helper.set_model_props(original, {"labels": "cat,dog" * 500})
    _, written = quantized(original, data=[feeds], **options)
    for field in ("doc_string", "producer_name", "model_version", "metadata_props"):
        assert getattr(written, field) == getattr(original, field)
    for field in ("name", "doc_string", "input", "output"):
        assert getattr(written.graph, field) == getattr(original.graph, field)
    (core,) = (each for each in written.graph.node if each.name == "dense")
    assert (core.doc_string, core.metadata_props[0].value) == ("words", "12")
    assert run(written, {"x": normal(11, 64)})[0].shape == (11, 48)


def with_initializers_as_inputs(ir_version):
    original, feeds = two_layers()
    original.opset_import[0].version, original.ir_version = 9, ir_version
    original.graph.input.extend(info(tensor.name, tensor.dims) for tensor in original.graph.initializer)
    return original, feeds


def test_an_overridable_weight_becomes_a_constant_with_a_warning():
    original, feeds = with_initializers_as_inputs(6)
    result, written = quantized(original)
    assert [each.name for each in written.graph.input] == ["x", "b"]
    assert "could override" in result.warnings[0]
    assert worst_snr(original, written, {**feeds, "b": normal(48, seed=1) * 100}) > 33
    assert not quantized(original, skip="second")[0].warnings


def test_initializers_leave_the_inputs_of_an_old_model():
    original, feeds = with_initializers_as_inputs(3)
    result, written = quantized(original, data=[feeds, {name: -values for name, values in feeds.items()}])
    assert [each.name for each in written.graph.input] == ["x"]
    assert written.ir_version >= 4 and not result.warnings
    assert result.snr_db > 33


def test_a_quantized_model_can_be_quantized_further():
    original, feeds = two_layers()
    result, written = quantized(quantized(original, skip="second")[1])
    assert [(step.name, step.reason) for step in result.plan] == [("first", "already quantized"), ("second", "")]
    assert worst_snr(original, written, feeds) > 33 and not large_floats(written.graph)


def test_layer_names_are_unique_and_printable():
    original, _ = two_layers()
    original.graph.node[1].name = original.graph.node[2].name = "same\x1b"
    assert [layer.name for layer in open_model(original).layers] == ["same\\x1b", "same\\x1b#2"]


def test_a_weight_with_nan_is_left_alone():
    original, _ = dense()
    original.graph.initializer[0].CopyFrom(numpy_helper.from_array(np.full((64, 48), np.nan, np.float32), "w"))
    result, _ = quantized(original)
    assert result.to_bytes() == original.SerializeToString() and "NaN" in result.warnings[0]


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"scheme": "int16x8"}, "--scheme int16x8"),
        ({"target": "micro"}, "--target micro"),
        ({"runtime_version": "2.14"}, "--runtime-version"),
        ({"scheme": "int8", "input_type": "int8"}, "--input-type int8"),
        ({"scheme": "int8", "output_type": "uint8"}, "--output-type uint8"),
        ({"engine": "litert"}, "--engine litert"),
        ({"bits": 4, "granularity": "block", "block_size": 96}, "--block-size"),
        ({"recipe": {"custom_operators": [{"name": "MatMul", "weight_inputs": [1]}]}}, "custom operators"),
    ],
)
def test_an_option_without_meaning_is_refused_by_name(options, named):
    original, feeds = dense()
    with pytest.raises(OptionError, match=named):
        quantizer.quantize(original, data=[feeds, {name: -values for name, values in feeds.items()}], **options)


def test_an_old_opset_is_refused():
    with pytest.raises(ModelError, match="opset 8"):
        quantizer.quantize(dense(opset=8)[0])


def test_only_measuring_needs_the_runtime(tmp_path):
    onnx.save(dense()[0], tmp_path / "model.onnx")
    script = """
import sys, numpy, quantizer
sys.modules["onnxruntime"] = None
assert quantizer.quantize("model.onnx").to_bytes()
try:
    quantizer.quantize("model.onnx", data={"x": numpy.ones((4, 5, 64))})
except quantizer.QuantizerError as error:
    print(error)
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "pip install onnxruntime" in done.stdout


def test_a_model_that_was_fitted_to_generated_samples_says_so():
    original = model([node("Conv", ["x", "w"], ["y"])], {"x": normal(1, 3, 16, 16)}, w=normal(64, 3, 3, 3))
    options = {"bits": 4, "image_range": (0, 1)}
    fitted, plain = (quantized(original, **options, synthetic=each)[1] for each in (True, False))
    reports = (quantizer.compare(original, each, image_range=(0, 1)) for each in (fitted, plain))
    assert [report.verdict.evidence for report in reports] == ["none", "estimated"]
