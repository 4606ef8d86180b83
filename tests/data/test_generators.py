"""Generated samples suit each input, and the pixel range is found."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from quantizer.core.errors import DataError
from quantizer.core.metadata import Metadata
from quantizer.core.model import EntryPoint, Port
from quantizer.data.generators.drawing import draw
from quantizer.data.generators.pictures import picture
from quantizer.data.generators.pixel_range import BYTES, COMMON, SIGNED, UNIT
from quantizer.data.generators.source import drawn_source
from quantizer.data.generators.waveforms import waveform
from quantizer.data.options import SampleOptions
from quantizer.data.roles import Lengths, find_roles, sized
from quantizer.formats.opening import open_model
from quantizer.runtimes.engines import Runtime
from quantizer.workloads.calls import Calls
from support import metadata, onnx_graphs, pictures
from support.builder import Builder, quantization
from support.corpus import corpus_file, needs_corpus
from support.onnx_graphs import node, normal
from tflite_schema.enums import Op


def port(name, shape, dtype="float32"):
    lengths = tuple(1 if n is None else n for n in shape)
    return Port(name, name, lengths, tuple(n is None for n in shape), np.dtype(dtype))


def roles_of(*ports):
    return find_roles([], EntryPoint(None, ports, ()), Metadata())


def source_of(content, **options):
    model = open_model(content)
    with Runtime().load(model) as executor:
        return drawn_source(model, model.entry_points[0], SampleOptions(**options), executor, Calls())


def stacked(source, name, count=8):
    return np.stack([sample.feeds[name] for sample in source.to_measure(count)])


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "kind", "channel_axis"),
    [
        ("x", (1, 96, 128, 3), "float32", "picture", 3),
        ("x", (None, 3, None, None), "float32", "picture", 1),
        ("x", (64, 48, 3), "uint8", "picture", 2),
        ("x", (1, 28, 28), "float32", "picture", 0),
        ("x", (None, 28, 28), "float32", "picture", None),
        ("x", (1, 8, 32, 32, 3), "float32", "picture", 4),
        ("x", (1, 3, 8, 32, 32), "float32", "picture", 1),
        ("lineImage", (1, 1, 32, 100), "float32", "picture", 1),
        ("x", (1, 49, 10, 1), "float32", "spectrogram", None),
        ("log_mel", (1, 80, 80), "float32", "spectrogram", None),
        ("serving_default_audio:0", (1, 512), "float32", "waveform", None),
        ("pcm", (None,), "int16", "waveform", None),
        ("attention_mask", (1, 16), "int64", "mask", None),
        ("mask", (1, 1, 4, 16), "float32", "causal mask", None),
        ("token_type_ids", (1, 16), "int64", "zeros", None),
        ("input_pos", (16,), "int32", "positions", None),
        ("sr", (), "int64", "sample rate", None),
        ("kv_cache_k_0", (1, 64, 8, 4), "float32", "state", None),
        ("x", (1, 16, 96), "float32", "noise", None),
        ("x", (1, 640), "float32", "noise", None),
        ("x", (4, 3), "int32", "uniform", None),
    ],
)
def test_an_input_is_known_by_its_shape_type_and_name(name, shape, dtype, kind, channel_axis):
    (role,) = roles_of(port(name, shape, dtype))
    assert (role.kind, role.channel_axis) == (kind, channel_axis)


@given(
    st.sampled_from(["x", "image", "audio", "mel", "mask", "pos", "len", "state", "type"]),
    st.lists(st.sampled_from([None, 0, 1, 2, 3, 9, 12]), max_size=5),
    st.sampled_from(["float32", "float16", "uint8", "int8", "int16", "int64", "bool", "complex64"]),
)
def test_any_input_gets_values_that_it_can_take_and_the_same_each_time(name, shape, dtype):
    role = sized(*roles_of(port(name, shape, dtype)), Lengths(8, 20, 5))
    values = draw([role], 3, UNIT)[name]
    assert (values.shape, values.dtype) == (role.port.shape, role.port.dtype) and not np.isnan(values).any()
    np.testing.assert_array_equal(values, draw([role], 3, UNIT)[name])


def test_text_cannot_be_generated():
    with pytest.raises(DataError, match="'words' takes text"):
        roles_of(port("words", (1,), object))


def test_pictures_have_the_spectrum_and_the_edges_of_photographs():
    greys = np.array([picture(np.random.default_rng(seed), 96, 96, 3).mean(-1) for seed in range(12)])
    power = (np.abs(np.fft.fft2(greys)) ** 2).mean(0)[0, 2:24]
    steps = np.diff(greys, axis=1)
    assert -3 < np.polyfit(np.log(np.arange(2, 24)), np.log(power), 1)[0] < -1.5  # about 1/f²; noise gives 0
    assert (steps**4).mean() / (steps**2).mean() ** 2 > 6  # heavy tails; noise gives 3
    assert 0.35 < greys.mean() < 0.6


def test_sounds_span_a_wide_range_of_levels():
    sound = waveform(np.random.default_rng(0), 4096)
    power = np.abs(np.fft.rfft(sound * np.hanning(4096))) ** 2
    assert np.abs(sound).max() <= 1 and power.max() > 1e5 * np.median(power)


def test_token_ids_cover_the_table_that_reads_them_and_end_where_the_mask_does():
    b = Builder()
    ids, mask = b.input((1, 32), np.int32, "a"), b.input((1, 32), np.int32, "mask")
    flat = b.op(Op.RESHAPE, [ids, [32]], (32,), dtype=np.int32)
    source = source_of(b.build(b.op(Op.GATHER, [b.random((500, 8)), flat], (32, 8), "Gather"), mask))
    ids, mask = stacked(source, "a"), stacked(source, "mask")
    assert 400 < ids.max() < 500 and not ids[mask == 0].any()
    assert mask[..., 0].all() and not mask.all() and (np.diff(mask) <= 0).all()


def test_a_free_axis_gets_a_length_that_runs():
    nodes = [node("Conv", ["x", "w"], ["y"], strides=[160])]
    model = onnx_graphs.model(nodes, {"x": normal(1, 1, 400)}, w=normal(8, 1, 400))
    model.graph.input[0].type.tensor_type.shape.dim[2].dim_param = "time"
    source = source_of(model)
    assert source.description == "generated sounds" and stacked(source, "x", 1).shape == (1, 1, 1, 16_000)


def test_inputs_that_give_nan_make_way_for_positive_ones():
    b = Builder()
    assert stacked(source_of(b.build(b.op(Op.LOG, [b.input((1, 64), name="x")], (1, 64)))), "x").min() >= 0


@pytest.mark.parametrize("true", COMMON, ids=str)
def test_the_pixel_range_is_inferred_from_the_first_layer(true):
    ranges = source_of(pictures.network(*true.black, *true.white)).ranges
    assert true in ranges and all(0.2 < each.span / true.span < 5 for each in ranges)
    assert (ranges[0].black == (0,)) == (true.black == (0,))  # a span is only known to within a factor of two


def test_the_range_is_inferred_through_scaling_inside_an_nchw_model():
    filters, biases = pictures.fitted_layer(-1, 1)
    nodes = [
        node("Div", ["x", "half"], ["scaled"]),
        node("Sub", ["scaled", "one"], ["centred"]),
        node("Conv", ["centred", "w", "b"], ["a"]),
        node("Relu", ["a"], ["r"]),
        node("Conv", ["r", "v"], ["y"]),
    ]
    weights = {"w": filters.transpose(0, 3, 1, 2), "b": biases, "v": normal(32, 32, 1, 1)}
    model = onnx_graphs.model(nodes, {"x": normal(1, 3, 24, 24)}, half=np.float32(127.5), one=np.float32(1), **weights)
    assert source_of(model).ranges[0] == BYTES


def test_a_first_layer_without_biases_leaves_the_range_open():
    b = Builder()
    source = source_of(b.build(b.conv(b.conv(b.input((1, 16, 16, 3)), 48, bias=b.random((48,), 0)), 8)))
    assert source.ranges == [UNIT, SIGNED, BYTES]
    assert source.description == "generated pictures from 0 to 1 (inferred; may be -1 to 1 or 0 to 255)"


def test_the_image_options_set_the_range_of_each_channel():
    source = source_of(pictures.network(), image_range=(0, 255), image_mean=(0, 1000, 0), image_std=(1, 1, 255))
    drawn = stacked(source, "x").reshape(-1, 3)
    assert source.origin == "as given" and len(source.ranges) == 1
    np.testing.assert_allclose(drawn.max(0), (255, -745, 1), rtol=0.1)


def test_a_quantized_picture_spans_its_codes():
    b = Builder()
    x = b.input((1, 16, 16, 3), np.uint8, "x", quantization=quantization(1 / 128, 128))
    assert str(source_of(b.build(b.op(Op.DEQUANTIZE, [x], x.shape))).ranges[0]) == "-1 to 0.992"


@needs_corpus
@pytest.mark.parametrize(
    ("name", "true"),
    [("resnet8", BYTES), ("vww", UNIT), ("face_detection_short_range", SIGNED), ("iris_landmark", UNIT)],
)
def test_the_range_of_trained_models_is_inferred(name, true):
    assert source_of(corpus_file(f"real/{name}.tflite")).ranges[0] == true


def test_the_metadata_states_the_range_unless_the_options_do():
    model = metadata.classifier(metadata=metadata.metadata_bytes(metadata.picture(127.5, 127.5)))
    assert source_of(model).description == "generated pictures from -1 to 1 (by the model's metadata)"
    assert source_of(model, image_range=(0, 255)).ranges == [BYTES]
