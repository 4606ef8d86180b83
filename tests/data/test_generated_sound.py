"""Which inputs get generated sound, and at what rate."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import quantizer
from quantizer.core.metadata import InputMetadata, Metadata
from quantizer.data.generators.source import Drawn, drawn_source
from quantizer.data.options import SampleOptions
from quantizer.data.roles import find_roles
from quantizer.formats.opening import open_model
from quantizer.runtimes.engines import Runtime
from quantizer.workloads.calls import Calls
from support import onnx_graphs
from support.builder import Builder
from support.metadata import audio, metadata_bytes
from support.onnx_graphs import node, normal
from tflite_schema.enums import Op
from tflite_schema.writer import to_bytes


def with_gain(format, rate):
    """A dense layer on a short waveform, times a scalar."""
    if format == "tflite":
        b = Builder()
        model = b.finish(b.op(Op.MUL, [b.dense(b.input((1, 512)), 32), b.input((), name="gain")], (1, 32), "Mul"))
        if rate:
            model.metadata.append(("TFLITE_METADATA", np.frombuffer(metadata_bytes(audio(rate), audio(rate)), "u1")))
        return to_bytes(model)
    nodes = [node("MatMul", ["x", "w"], ["h"]), node("Mul", ["h", "gain"], ["y"])]
    model = onnx_graphs.model(nodes, {"x": normal(1, 512), "gain": np.ones((), "f4")}, w=normal(512, 32))
    if rate:
        model.metadata_props.add(key="sample_rate", value=str(rate))
    return model.SerializeToString()


@pytest.mark.parametrize("format", ["tflite", "onnx"])
@pytest.mark.parametrize("synthetic", [False, True])
def test_a_scalar_beside_sound_is_checked_alike_with_the_rate_in_the_metadata_or_the_option(format, synthetic):
    recorded = quantizer.quantize(with_gain(format, 8000), synthetic=synthetic).check
    assert recorded.snr_db > 34 and recorded.inputs == "generated sounds"
    assert quantizer.quantize(with_gain(format, None), synthetic=synthetic, sample_rate=8000).check == recorded


@given(
    shape=st.lists(st.sampled_from([1, 2, 3, 80]), max_size=3).map(tuple),
    name=st.sampled_from(["other", "gain", "mask", "state", "length"]),
    dtype=st.sampled_from(["f4", "i2", "i8"]),
)
def test_a_rate_makes_only_the_longest_input_sound(shape, name, dtype):
    ports = (
        quantizer.Port("x", "x", (1, 512), (False, False), np.dtype("f4")),
        quantizer.Port(name, name, shape, (False,) * len(shape), np.dtype(dtype)),
    )
    metadata = Metadata(dict.fromkeys(ports, InputMetadata(sample_rate=16000)))
    roles = find_roles([], quantizer.EntryPoint(None, ports, ()), metadata)
    assert [role.kind == "waveform" for role in roles] == [True, False]
    assert next(iter(Drawn(roles, None, Calls()).to_measure(1))).feeds[name].shape == shape


@pytest.mark.parametrize("rate", [8000, 16000, 48000])
def test_generated_sound_lasts_a_second_and_has_the_pitch_of_a_voice_at_any_rate(rate):
    nodes = [node("Identity", ["audio"], ["y"]), node("Identity", ["sr"], ["z"])]
    proto = onnx_graphs.model(nodes, {"audio": normal(1, 8), "sr": np.ones((), "i8")}, ["y", "z"])
    proto.graph.input[0].CopyFrom(onnx_graphs.info("audio", [1, "time"]))
    model = open_model(proto)
    with Runtime().load(model) as executor:
        source = drawn_source(model, model.entry_points[0], SampleOptions(sample_rate=rate), executor, Calls())
    samples = source.to_measure(32)
    assert {(sample.feeds["audio"].shape, sample.feeds["sr"].item()) for sample in samples} == {((1, rate), rate)}
    hertz = [np.abs(np.fft.rfft(sample.feeds["audio"][0])).argmax() for sample in samples]
    # Voices run from 80 Hz to 2 kHz, give or take 10%, and three times that pitch would have none under 200.
    assert 65 < min(hertz) < 130 and max(hertz) < 2300


def test_weights_calibrated_on_generated_sound_suit_broadband_sound_too():
    """Fitted to tones alone, they would hide their error in the high bands."""
    nodes = [node("Conv", ["audio", "w"], ["y"], strides=[32])]
    hiss = {"audio": normal(1, 1, 4096)}
    model = onnx_graphs.model(nodes, hiss, w=normal(48, 1, 64))
    plain, fitted = (quantizer.quantize(model, synthetic=x).to_bytes() for x in (False, True))
    assert onnx_graphs.worst_snr(model, fitted, hiss) > onnx_graphs.worst_snr(model, plain, hiss) - 2
