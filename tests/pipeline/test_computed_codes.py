"""Past a size, codes are not kept: they are computed again from the file whenever they are read."""

import errno
import tempfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper

import quantizer
from quantizer.core.layers import Weight
from quantizer.numerics.rotation import PLAIN
from quantizer.pipeline.encoding import store, streaming
from quantizer.pipeline.encoding.streaming import Form
from support import bundles, litert, onnx_graphs
from support.builder import Builder
from support.files import pad_until_mapped
from tflite_schema import computed
from tflite_schema.computed import Computed, send

WIDTH = 301  # odd, so that a row of int4 does not fill its last byte


def layers(*matrices):
    builder = Builder()
    x = builder.input((1, WIDTH))
    for matrix in matrices:
        x = builder.dense(x, builder.constant(matrix))
    return builder.build(x)


def matrix(seed):
    return onnx_graphs.normal(WIDTH, WIDTH, seed=seed) / np.float32(WIDTH**0.5)


@pytest.fixture
def large(monkeypatch):
    """Call it to make every model count as large, with nowhere to put a temporary file."""

    def pretend():
        monkeypatch.setattr(store, "MEMORY_BYTES", 0)
        monkeypatch.setattr(computed, "_SENT_BYTES", 5000)
        monkeypatch.setattr(streaming, "_PIECE_ELEMENTS", 2000)
        monkeypatch.setattr(tempfile, "tempdir", "/no/such/folder")

    return pretend


@given(
    st.lists(st.integers(1, 9), min_size=1, max_size=4),
    st.sampled_from([2, 4, 8, 16]),
    st.sampled_from(["channel", "tensor"]),
    st.integers(0, 3),
    st.slices(200),
)
def test_any_slice_is_that_of_the_bytes_encoded_at_once(shape, bits, granularity, axis, span):
    values, form = onnx_graphs.normal(*shape), Form(bits, granularity)
    weight = Weight("w", values.shape, axis % values.ndim, values.nbytes, lambda: values)
    pieces = []
    scales = streaming.encode(values, weight, form, PLAIN, pieces.append)
    encoded, span = streaming.with_codes_to_come(values, weight, form, 1), slice(span.start, span.stop)
    assert np.array_equal(encoded.scales, scales)
    assert np.array_equal(encoded.data[span], np.concatenate(pieces)[span])


@pytest.mark.parametrize(
    "options",
    [{}, {"granularity": "tensor"}, {"scheme": "float16"}, {"scheme": "weight-only", "bits": 4, "rounding": "nearest"}],
    ids=str,
)
def test_a_large_model_gets_the_same_bytes_and_check_without_a_temporary_file(options, large, tmp_path):
    model = layers(matrix(0), matrix(1))
    expected = quantizer.quantize(model, engine="reference", **options)
    large()
    result = quantizer.quantize(model, engine="reference", threads=3, **options)
    result.save(tmp_path / "out.tflite")
    assert (tmp_path / "out.tflite").read_bytes() == result.to_bytes() == expected.to_bytes()
    assert result.check == expected.check


def test_litert_agrees_with_the_float_model(large):
    model = layers(matrix(0), matrix(1))
    large()
    assert litert.agreement(model, quantizer.quantize(model, check=False).to_bytes()) > 30


@pytest.mark.parametrize("options", [{}, {"scheme": "weight-only"}, {"granularity": "tensor"}], ids=str)
def test_an_onnx_model_gets_the_same_bytes(options, large):
    feeds = {"x": onnx_graphs.normal(1, WIDTH)}
    model = onnx_graphs.model([helper.make_node("MatMul", ["x", "w"], ["y"])], feeds, w=matrix(0))
    expected = quantizer.quantize(model, check=False, **options).to_bytes()
    large()
    assert quantizer.quantize(model, check=False, **options).to_bytes() == expected


def test_a_bundle_gets_the_same_bytes_and_checksums(large):
    bundle = bundles.task({"one.tflite": layers(matrix(0))})
    expected = quantizer.quantize(bundle, check=False).to_bytes()
    large()
    assert quantizer.quantize(bundle, check=False).to_bytes() == expected


def test_equal_codes_are_stored_once_and_nearly_equal_ones_twice(large):
    other = matrix(0)
    other[-1] *= -1
    large()
    same, different = (quantizer.quantize(layers(matrix(0), x), check=False) for x in (matrix(0) * 2, other))
    assert same.bytes_after < 1.5 * WIDTH**2 < 2 * WIDTH**2 < different.bytes_after


def test_a_nan_in_the_last_row_still_changes_the_plan(large):
    broken = matrix(1)
    broken[-1, -1] = np.nan
    large()
    result = quantizer.quantize(layers(matrix(0), broken), check=False)
    assert [layer.encoding.scheme for layer in result.plan] == ["hybrid", "unchanged"]
    assert "holds NaN" in result.warnings[0]


def test_a_file_that_is_edited_before_saving_is_refused(large, tmp_path):
    path = tmp_path / "model.tflite"
    path.write_bytes(layers(matrix(0)))
    pad_until_mapped(path)
    large()
    result = quantizer.quantize(path, check=False)
    with path.open("r+b") as file:
        file.write(layers(matrix(0) * 9) + bytes(16))
    with pytest.raises(quantizer.ModelError, match="changed while it was in use"):
        result.save(tmp_path / "out.tflite")


def test_a_failed_write_stops_the_threads_and_reaches_the_caller():
    written = []

    def write(piece):
        if len(written) == 5:
            raise OSError(errno.ENOSPC, "No space left on device")
        written.append(piece[0])

    with pytest.raises(OSError, match="No space"):
        send(
            [Computed(100 << 20, 1 << 20, lambda start, stop: np.full(stop - start, start >> 20, np.uint8), 4)],
            write,
        )
    assert written == [0, 1, 2, 3, 4]
