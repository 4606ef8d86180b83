"""Reading and writing back changes nothing that LiteRT's own bindings can see."""

import io
import zipfile

import flatbuffers
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as bindings
from hypothesis import given
from hypothesis import strategies as st

from support import corpus, litert
from support.builder import Builder
from tflite_schema import control_edges
from tflite_schema.decoder import TableDecoder
from tflite_schema.encoder import Contents, Encoder
from tflite_schema.enums import Op
from tflite_schema.reader import read_model
from tflite_schema.tables import SCALARS, TABLES, UNIONS, Record, fields
from tflite_schema.writer import lay_out, to_bytes


def plain(value):
    if isinstance(value, np.ndarray):
        return value.tobytes() or None
    if isinstance(value, list):
        return [plain(item) for item in value] or None
    return (
        {"": type(value).__name__, **{k: plain(v) for k, v in vars(value).items()}}
        if hasattr(value, "__dict__")
        else value
    )


def meaning(data):
    """The model as the bindings see it, with buffers and operator codes put where their indices were."""
    model = plain(bindings.ModelT.InitFromPackedBuf(data))
    buffers = [data[b["offset"] :][: b["size"]] if b["offset"] > 1 else b["data"] for b in model.pop("buffers") or ()]
    codes = model.pop("operatorCodes")
    for graph in model["subgraphs"]:
        for operator in graph["operators"] or ():
            code = codes[operator.pop("opcodeIndex")]
            operator["code"] = (
                max(code["builtinCode"], code["deprecatedBuiltinCode"]),
                code["version"],
                code["customCode"],
            )
    for holder in [t for graph in model["subgraphs"] for t in graph["tensors"] or ()] + (model["metadata"] or []):
        holder["buffer"] = buffers[holder["buffer"]] if buffers else None
    model["metadataBuffer"] = [buffers[i] for i in np.frombuffer(model["metadataBuffer"] or b"", np.int32)]
    return model


def appended_files(data):
    if not zipfile.is_zipfile(io.BytesIO(data)):
        return None
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def dense_model():
    b = Builder()
    return b.build(b.dense(b.dense(b.input((1, 40)), 24), 8), signature="main")


@pytest.mark.parametrize("path", corpus.models("conformance", "real"))
def test_corpus_models_come_back_whole(path):
    before = path.read_bytes()
    after = to_bytes(read_model(before))
    assert meaning(after) == meaning(before)
    assert appended_files(after) == appended_files(before)


def records(table):
    def value(field):
        if field.type in UNIONS:
            return st.sampled_from(UNIONS[field.type]).flatmap(records)
        if field.type in TABLES:
            item = st.deferred(lambda: records(field.type))
        elif field.type in ("str", "bool", "f32"):
            item = {"str": st.text(max_size=5), "bool": st.booleans(), "f32": st.sampled_from([0.0, 0.5, -3.0])}[
                field.type
            ]
        else:
            limits = np.iinfo(SCALARS[field.type])
            item = st.integers(int(limits.min), int(limits.max))
        if not field.is_vector:
            return item
        items = st.lists(item, max_size=3)
        return items if field.type in TABLES else items.map(lambda v: np.array(v, SCALARS[field.type]))

    optional = {field.name: value(field) for field in fields(table)}
    return st.fixed_dictionaries({}, optional=optional).map(lambda values: Record(table, **values))


@given(records("Model"))
def test_any_records_survive_a_pass_through_the_bindings(model):
    def encode(record):
        return b"".join(map(bytes, Encoder(Contents()).encode(record)))

    seen = bindings.ModelT.InitFromPackedBuf(encode(model))
    builder = flatbuffers.Builder(0)
    builder.Finish(seen.Pack(builder), b"TFL3")
    again = encode(TableDecoder(bytes(builder.Output())).root())
    assert plain(bindings.ModelT.InitFromPackedBuf(again)) == plain(seen)


def test_data_can_follow_the_flatbuffer():
    inline = dense_model()
    outside = lay_out(read_model(inline), max_inline_bytes=0).to_bytes()
    buffers = bindings.ModelT.InitFromPackedBuf(outside).buffers[1:]
    assert all(buffer.data is None and buffer.offset % 16 == 0 for buffer in buffers)
    assert meaning(outside) == meaning(inline)
    assert litert.agreement(inline, outside) == 200
    assert to_bytes(read_model(outside)) == inline


def test_large_custom_options_follow_the_flatbuffer_too():
    b = Builder()
    y = b.op("Blob", [b.input((1,))], (1,))
    options = b.graph.operators[0].custom_options = b.rng.integers(0, 255, 3 << 20, np.uint8)
    data = lay_out(b.finish(y), max_inline_bytes=0).to_bytes()
    operator = bindings.ModelT.InitFromPackedBuf(data).subgraphs[0].operators[0]
    assert data[operator.largeCustomOptionsOffset :][: operator.largeCustomOptionsSize] == options.tobytes()
    assert np.array_equal(next(read_model(data).operators()).custom_options, options)


def test_an_appended_zip_counts_its_offsets_from_the_new_start():
    file = io.BytesIO(dense_model() + bytes(64))
    with zipfile.ZipFile(file, "a") as archive:
        archive.writestr("labels.txt", "cat\ndog\n")
    data = to_bytes(read_model(file.getvalue()))
    assert appended_files(data) == {"labels.txt": b"cat\ndog\n"}
    directory = int.from_bytes(data[-6:-2], "little")
    assert data[directory:][:4] == b"PK\x01\x02"
    assert data[int.from_bytes(data[directory + 42 :][:4], "little") :][:4] == b"PK\x03\x04"


def test_identical_buffers_are_stored_once_and_near_twins_are_not():
    b = Builder()
    x = b.input((1, 64))
    weights = b.rng.standard_normal((64, 64)).astype(np.float32)
    near = weights.copy()
    near[0, 0] += 1
    data = b.build(*(b.dense(x, b.constant(w), bias=False) for w in (weights, weights.copy(), near, near.copy())))
    assert 2 * weights.nbytes < len(data) < 2.1 * weights.nbytes
    first, second, third, _ = litert.run(data, [np.ones((1, 64), np.float32)])
    assert np.array_equal(first, second)
    assert third[0, 0] == pytest.approx(first[0, 0] + 1, abs=1e-4)


def test_control_dependencies_follow_their_operators():
    b = Builder()
    x = b.input((2,))
    y = b.op(Op.NEG, [b.op(Op.ABS, [x], (2,))], (2,))
    b.graph.control_edges = [tuple(b.graph.operators)]
    b.model.metadata.append((control_edges.METADATA_NAME, None))
    b.op(Op.EXP, [x], (2,))
    b.graph.operators.insert(0, b.graph.operators.pop())
    data = b.build(y)
    model = read_model(data)
    assert dict(model.metadata)[control_edges.METADATA_NAME].tobytes() == bytes([1, 1, 1, 2, 4])
    assert [(a.kind, b.kind) for a, b in model.subgraphs[0].control_edges] == [("ABS", "NEG")]
    assert litert.run(data, [np.float32([1, -2])])[0].tolist() == [-1, -2]


def test_names_that_are_not_text_are_kept_and_shown_as_escapes():
    b = Builder()
    data = b.build(b.op(Op.ABS, [b.input((1,), name="a\udcff\x1b[2J")], (1,)))
    assert b"a\xff\x1b[2J" in to_bytes(read_model(data))
    assert next(read_model(data).tensors()).label == "a\\udcff\\x1b[2J"
