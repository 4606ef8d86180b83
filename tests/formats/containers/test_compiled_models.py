"""Models that are partly compiled for an NPU. LiteRT's own bindings read what is written."""

import io
import struct
import zipfile

import numpy as np
import onnx
import pytest
from ai_edge_litert import schema_py_generated as bindings
from flatbuffers import flexbuffers
from hypothesis import given, settings
from hypothesis import strategies as st

import quantizer
from support import bundles, onnx_graphs
from support.builder import Builder
from tflite_schema.reader import read_model
from tflite_schema.writer import lay_out, to_bytes


def options(offset, size, name, width=8):
    builder = flexbuffers.Builder()
    with builder.Map():
        builder.Key("bytecode_offset"), builder.UInt(offset, byte_width=width)
        builder.Key("bytecode_size"), builder.UInt(size)
        builder.String("name", name)
    return np.frombuffer(builder.Finish(), np.uint8)


def with_options(*each):
    """A model with a DISPATCH_OP for each of these, and then a float layer."""
    b = Builder()
    x = b.input((1, 256))
    for given_options in each:
        x = b.op("DISPATCH_OP", [x], (1, 256))
        b.graph.operators[-1].custom_options = given_options
    return to_bytes(b.finish(b.dense(x, 512)))


def compiled(programs, uses, alignment=64):
    """Each operator runs the program that `uses` names."""
    content = with_options(*(options(0, len(programs[use]), f"part {at}") for at, use in enumerate(uses)))
    tail, offsets = b"", []
    for program in programs:
        tail += bytes(-(len(content) + len(tail)) % alignment)
        offsets.append(len(content) + len(tail))
        tail += program
    return with_options(*(options(offsets[x], len(programs[x]), f"part {at}") for at, x in enumerate(uses))) + tail


def dispatched(content):
    """Each DISPATCH_OP's name, offset and bytecode."""
    operators = bindings.ModelT.InitFromPackedBuf(content).subgraphs[0].operators
    found = [flexbuffers.Loads(bytes(x.customOptions)) for x in operators if x.customOptions is not None]
    return [(x["name"], x["bytecode_offset"], content[x["bytecode_offset"] :][: x["bytecode_size"]]) for x in found]


def check_same_programs(before, after, alignment):
    old, new = dispatched(before), dispatched(after)
    assert [(name, code) for name, _, code in new] == [(name, code) for name, _, code in old]
    assert all(offset % alignment == 0 for _, offset, _ in new)
    assert len({offset for _, offset, _ in new}) == len({offset for _, offset, _ in old})


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    st.lists(st.binary(min_size=1, max_size=99) | st.just(b"PK\x03\x04 is no ZIP"), min_size=3, max_size=3),
    st.lists(st.integers(0, 2), min_size=1, max_size=4),
    st.sampled_from([1, 64, 4096, 65536]),
)
def test_each_offset_follows_its_bytecode(programs, uses, alignment):
    original = compiled(programs, [*uses, 2], alignment)
    result = quantizer.quantize(original, check=False)
    assert result.bytes_after == len(result.to_bytes()) < len(original)
    check_same_programs(original, result.to_bytes(), alignment)
    check_same_programs(original, lay_out(read_model(original), max_inline_bytes=0).to_bytes(), alignment)


def test_a_zip_after_the_bytecode_is_kept():
    file = io.BytesIO(original := compiled([b"program"], [0]))
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr("labels.txt", "cat")
    written = quantizer.quantize(file.getvalue()).to_bytes()
    check_same_programs(original, written, 64)
    assert bundles.files_in(written) == {"labels.txt": b"cat"}


def test_bytecode_is_found_in_a_litertlm():
    original = compiled([b"first", b"second"], [0, 1], 4096)
    written = quantizer.quantize(bundles.litertlm({"prefill_decode": original}), check=False).to_bytes()
    check_same_programs(original, bundles.models_in(written)["prefill_decode"], 4096)


@pytest.mark.parametrize("skip", [None, "b/*"])
def test_bytecode_stays_aligned_in_the_file_of_a_task(skip):
    models, file = {f"{x}.tflite": compiled([f"program {x}".encode()], [0], 4096) for x in "ab"}, io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, model in models.items():
            info, zeros = zipfile.ZipInfo(name), -(file.tell() + 30 + len(name) + 4) % 4096
            info.extra = struct.pack("<2H", 0xD935, zeros) + bytes(zeros)
            archive.writestr(info, model)
    written = quantizer.quantize(file.getvalue(), check=False, skip=skip).to_bytes()
    for name, model in bundles.files_in(written).items():
        check_same_programs(models[name], model, 4096)
    assert written.index(b"program a") % 4096 == written.index(b"program b") % 4096 == 0


def test_an_operator_with_no_bytecode_in_the_file_is_carried_through():
    written = quantizer.quantize(with_options(options(0, 0, "later"))).to_bytes()
    assert dispatched(written) == [("later", 0, b"")]


@pytest.mark.parametrize(
    ("given_options", "message"),
    [
        (options(1 << 30, 8, "part"), "bytecode of its DISPATCH_OP is not all there"),
        (options(64, 8, "part", width=1), "DISPATCH_OP is not 64 bits wide"),
        (np.uint8([1, 2, 3]), "DISPATCH_OP has no readable bytecode_offset"),
    ],
    ids=["past the end", "narrow", "no map"],
)
def test_an_offset_that_cannot_be_kept_right_is_refused(given_options, message):
    with pytest.raises(quantizer.ModelError, match=message):
        quantizer.quantize(with_options(given_options))


@pytest.mark.parametrize("embed_mode", [0, 1])
def test_an_onnx_model_is_not_parted_from_its_compiled_context(tmp_path, embed_mode):
    original, _ = onnx_graphs.dense()
    context = {"embed_mode": embed_mode, "ep_cache_context": "npu.bin"}
    original.graph.node.append(onnx_graphs.node("EPContext", ["y"], ["z"], domain="com.microsoft", **context))
    original.graph.output[0].name = "z"
    original.opset_import.add(domain="com.microsoft", version=1)
    result = quantizer.quantize(original, check=False)
    if not embed_mode:
        with pytest.raises(quantizer.OutputError, match=r"EPContext node loads 'npu\.bin'"):
            result.save(tmp_path / "out.onnx")
        (tmp_path / "npu.bin").touch()
    result.save(tmp_path / "out.onnx")
    assert onnx.load(tmp_path / "out.onnx").graph.node[-1] == original.graph.node[-1]
