"""Tables, labelled records, metadata files and batches give the samples that arrays would."""

import csv
import io
import json

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import quantizer
from quantizer.data.export import Export
from quantizer.data.options import SampleOptions
from quantizer.formats.opening import open_model
from quantizer.workloads.registry import load_samples
from support import onnx_graphs
from support.decoders import TinyDecoder
from support.exports import TinyWriter
from support.onnx_graphs import info, node, normal

VALUES = np.round(normal(8, 4) * 10, 2)
CLASSES = [0, 1, 1, 0, 2, 1, 0, 2]
TEXTS = ['w4 "w5" w6, w7', "w8 w9 w10", "w11; w12 w13 w14", "w15 w16 w17"]
IDS = [[4, 1, 1, 7], [8, 9, 10], [1, 12, 13, 14], [15, 16, 17]]


def taking(*shape, dtype="f4"):
    """A classifier of three classes, whose first axis is free."""
    nodes = [
        node("Cast", ["x"], ["real"], to=1),
        node("Flatten", ["real"], ["flat"]),
        node("MatMul", ["flat", "w"], ["y"]),
    ]
    body = onnx_graphs.graph(
        nodes, [info("x", shape, dtype)], [info("y", [None, 3])], w=normal(int(np.prod(shape[1:])), 3)
    )
    return onnx_graphs.helper.make_model(body, opset_imports=[onnx_graphs.helper.make_opsetid("", 17)], ir_version=10)


@pytest.fixture
def reader(tmp_path):
    """A folder with a classifier of text, its tokenizer and its classes' names."""
    nodes = [
        node("Gather", ["table", "input_ids"], ["rows"]),
        node("ReduceMean", ["rows"], ["logits"], axes=[1], keepdims=0),
    ]
    inputs = [info(name, ["batch", "length"], "i8") for name in ("input_ids", "token_type_ids")]
    body = onnx_graphs.graph(nodes, inputs, [info("logits", ["batch", 2])], table=normal(256, 2))
    model = onnx_graphs.helper.make_model(body, opset_imports=[onnx_graphs.helper.make_opsetid("", 17)], ir_version=10)
    (folder := tmp_path / "model").mkdir()
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    (folder / "tokenizer.json").write_text(TinyDecoder().tokenizer())
    (folder / "config.json").write_text(
        json.dumps({"model_type": "bert", "id2label": {"0": "NEGATIVE", "1": "POSITIVE"}})
    )
    return folder


def read(model, data, **options):
    return load_samples(data, open_model(model), SampleOptions(**options, export=Export.beside(model)))


def table(path, rows, delimiter=",", encoding="utf-8"):
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows(rows)
    path.write_bytes(text.getvalue().encode(encoding))
    return path


def inputs_of(samples, name="x"):
    return [each.feeds[name].reshape(-1).tolist() for each in samples]


def labels_of(samples):
    return [each.label for each in samples]


LAYOUTS = {
    "named label": [["a", "b", "c", "d", "Label"], *([*row, y] for row, y in zip(VALUES, CLASSES, strict=True))],
    "other name": [["a", "b", "c", "d", "species"], *([*row, y] for row, y in zip(VALUES, CLASSES, strict=True))],
    "label first, no header": [[y, *row] for row, y in zip(VALUES, CLASSES, strict=True)],
    "pandas' index": [["", "a", "b", "c", "d", "y"], *([at, *row, CLASSES[at]] for at, row in enumerate(VALUES))],
    "numbered columns": [[0, 1, 2, 3, 4], *([*row, y] for row, y in zip(VALUES, CLASSES, strict=True))],
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("name", "delimiter"), [("a.csv", ","), ("a.csv", ";"), ("a.TSV", "\t")])
def test_rows_of_numbers_are_samples_with_labels(tmp_path, layout, name, delimiter):
    rows = [[str(cell).replace(".", "," if delimiter == ";" else ".") for cell in row] for row in LAYOUTS[layout]]
    samples = read(taking(None, 4), table(tmp_path / name, [*rows, []], delimiter, "utf-8-sig"))
    assert (inputs_of(samples), labels_of(samples), samples.warnings) == (VALUES.tolist(), CLASSES, ())


def test_a_column_too_many_is_not_guessed_away(tmp_path):
    path = table(tmp_path / "a.csv", [["a", "b", "c", "d", "price"], *([*row, row[0] + 0.5] for row in VALUES)])
    with pytest.raises(quantizer.DataError, match=r"has 5 column.*takes 4 numbers.*--label-column"):
        read(taking(None, 4), path)
    samples = read(taking(None, 4), path, label_column="Price")
    assert (
        inputs_of(samples) == VALUES.tolist() and "'price'" in samples.warnings[0] and set(labels_of(samples)) == {None}
    )


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"a,b,c,d\n1,2,3,4\n1,,3,4\n", "line 3, has '' in column 'b'"),
        (b"1,2,3,4\n\n1,2,nan,4\n", "line 3, has 'nan' in column '3'"),
        (b"1,2,3,4\n1,2,3\n", "line 2, has 3 cell"),
        (b"a,b,c,d\n", "no rows|in column"),
        (b"Report,,,,\na,b,c,d,label\n1,2,3,4,0\n", "line 2, seems to be the header"),
        (b"\n", "holds no rows"),
        (b"a,a,c,d\n1,2,3,4\n", "two columns called 'a'"),
        ("1,2,3,4\n".encode("utf-16"), "not UTF-8"),
        (b'1,2,3,"4\n', "cannot be read as a table's row"),
    ],
)
def test_a_damaged_table_names_its_line(tmp_path, content, cause):
    (tmp_path / "a.csv").write_bytes(content)
    with pytest.raises(quantizer.DataError, match=cause):
        read(taking(None, 4), tmp_path / "a.csv")


def test_flattened_pixels_follow_the_image_options(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (8, 64))
    samples = read(taking(None, 1, 8, 8), table(tmp_path / "a.csv", pixels), image_range=(0, 1))
    assert np.allclose(inputs_of(samples), pixels / 255)


def test_each_input_can_have_a_column(tmp_path):
    model = onnx_graphs.model([node("Sub", ["age", "Fare"], ["y"])], {"age": normal(1, 1), "Fare": normal(1, 1)})
    samples = read(model, table(tmp_path / "a.csv", [["fare", "name", "age"], [1.5, "x", 30], [2.5, "y", 40]]))
    assert (inputs_of(samples, "age"), inputs_of(samples, "Fare")) == ([[30], [40]], [[1.5], [2.5]])


@pytest.mark.parametrize(
    "rows",
    [
        [["sentence", "label"], *zip(TEXTS, [1, 0, 1, 0], strict=True)],
        [["idx", "Review", "Sentiment"], *zip(range(4), TEXTS, ["positive", "Negative"] * 2, strict=True)],
        list(zip([1, 0, 1, 0], TEXTS, strict=True)),
    ],
)
@pytest.mark.parametrize(("name", "delimiter"), [("a.csv", ","), ("a.tsv", "\t")])
def test_rows_of_text_use_the_folders_tokenizer_and_classes(reader, tmp_path, rows, name, delimiter):
    for model in (reader, reader / "model.onnx"):
        samples = read(model, table(tmp_path / name, rows, delimiter))
        assert (inputs_of(samples, "input_ids"), labels_of(samples)) == (IDS, [1, 0, 1, 0])
    assert "tokenizer.json" in samples.notes[0]


def test_a_tsv_that_quotes_nothing_keeps_its_quotes(reader, tmp_path):
    (tmp_path / "a.tsv").write_text('sentence\tlabel\n"w4" w5\t1\nw6 "w7\t0\n')
    assert inputs_of(read(reader, tmp_path / "a.tsv"), "input_ids") == [[1, 5], [6, 1]]


def test_two_columns_of_text_need_a_choice_unless_they_are_a_known_pair(reader, tmp_path):
    path = table(tmp_path / "a.csv", [["old", "new", "label"], ["w4 w5 w6", "w7 w8 w9", 1]])
    with pytest.raises(quantizer.DataError, match="'old', 'new'; name the model's with --text-column"):
        read(reader, path)
    assert inputs_of(read(reader, path, text_column="NEW"), "input_ids") == [[7, 8, 9]]
    with pytest.raises(quantizer.DataError, match=r"--text-column: .* has no 'third'; it has: 'old', 'new', 'label'"):
        read(reader, path, text_column="third")
    (tmp_path / "a.jsonl").write_text('{"hypothesis": "w7", "premise": "w4 w5", "label": 1}')
    for samples in (
        read(reader, tmp_path / "a.jsonl"),
        read(reader, table(path, [["premise", "hypothesis"], ["w4 w5", "w7"]])),
    ):
        assert inputs_of(samples, "input_ids") == [[4, 5, 7]]


def test_a_pair_has_the_marks_and_token_types_of_its_tokenizer(reader, tmp_path):
    (reader / "tokenizer.json").write_text(TinyDecoder().tokenizer(starts=True))
    samples = read(reader, table(tmp_path / "a.csv", [["x", "y"], ["w4 w5", "w7"]]), text_column=["x", "y"])
    assert (inputs_of(samples, "input_ids"), inputs_of(samples, "token_type_ids")) == ([[0, 4, 5, 7]], [[0, 0, 0, 1]])


@given(st.lists(st.text('w12 ,;"\t\n', min_size=1).filter(lambda text: "w" in text), min_size=2, max_size=5))
def test_any_text_that_a_spreadsheet_writes_is_read_back(tmp_path_factory, texts):
    from quantizer.data.readers.table_files import read_table

    path = table(tmp_path_factory.mktemp("table") / "a.csv", [["text", "label"], *([text, 1] for text in texts)])
    assert read_table(path).columns(True)["text"] == [text.strip() for text in texts]


@pytest.mark.parametrize(
    ("labels", "expected"), [([1, 0], [1, 0]), (["positive", "NEGATIVE"], [1, 0]), ([1, -1], [None] * 2)]
)
def test_records_give_their_labels(reader, tmp_path, labels, expected):
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"text": "w5", "label": each}) + "\n" for each in labels))
    samples = read(reader, tmp_path / "a.jsonl")
    assert labels_of(samples) == expected and bool(samples.warnings) == (None in expected)


def test_a_text_to_text_model_takes_its_references_from_a_column_or_a_field(tmp_path):
    folder = TinyWriter(hears=False).export(tmp_path / "model")
    (tmp_path / "a.jsonl").write_text('{"input": "w8 w9", "output": "w10"}')
    for path in (tmp_path / "a.jsonl", table(tmp_path / "a.csv", [["text", "target"], ["w8 w9", "w10"]])):
        (sample,) = read(folder, path)
        assert (sample.feeds["input_ids"].tolist(), sample.reference) == ([[8, 9]], "w10")


@pytest.mark.parametrize("name", ["metadata.csv", "metadata.jsonl"])
def test_a_folders_metadata_labels_its_files(tmp_path, name):
    (tmp_path / "train/more").mkdir(parents=True)
    rows = {"b.png": 2, "more\\é.png": 0, "./a.png": 1, "gone.png": 1}
    for at, file in enumerate(("a.png", "b.png", "more/e\N{COMBINING ACUTE ACCENT}.png", "unlisted.png")):
        Image.new("L", (8, 8), 50 * at).save(tmp_path / "train" / file)
    if name == "metadata.csv":
        table(tmp_path / "train" / name, [["label", "File_Name"], *((y, x) for x, y in rows.items())])
    else:
        (tmp_path / "train" / name).write_text(
            "\n".join(json.dumps({"file_name": x, "label": y}) for x, y in rows.items())
        )
    for path in (tmp_path, tmp_path / "train" / name) if name == "metadata.csv" else (tmp_path,):
        samples = read(taking(None, 1, 8, 8), path, image_range=(0, 1))
        assert labels_of(samples) == [1, 2, 0] and "'unlisted.png', and were left out" in samples.warnings[0]


def test_one_clip_is_a_sample_and_a_long_one_is_several_without_its_reference(tmp_path):
    folder, rng = TinyWriter().export(tmp_path / "model"), np.random.default_rng(0)
    soundfile.write(tmp_path / "short.wav", 0.1 * rng.standard_normal((22050, 2)), 44100)
    soundfile.write(tmp_path / "long.flac", 0.1 * rng.standard_normal(56000), 16000)
    table(tmp_path / "metadata.csv", [["file_name", "text"], ["short.wav", "hello"], ["long.flac", "more"]])
    assert [(x.name, x.reference) for x in read(folder, tmp_path / "short.wav")] == [("short.wav", "hello")]
    assert [(x.name, x.reference) for x in read(folder, tmp_path / "long.flac")] == [
        (f"long.flac#{n}s", None) for n in range(3)
    ]
    assert quantizer.quantize(folder, data=tmp_path / "short.wav").verdict.evidence == "estimated"


@pytest.mark.parametrize("first", [1, None])
def test_a_generators_batches_are_taken_apart(first):
    pictures, labels = normal(7, 3, 8, 8), np.arange(7) % 3
    batches = [(pictures[:4], labels[:4]), (pictures[4:6], labels[4:6]), (pictures[6:], labels[6:])]
    for items in (batches, [{"x": x, "labels": y} for x, y in batches], [({"x": x}, y) for x, y in batches]):
        samples = read(taking(first, 3, 8, 8), iter(items))
        assert np.array_equal(inputs_of(samples), pictures.reshape(7, -1)) and labels_of(samples) == labels.tolist()
    assert len(read(taking(first, 3, 8, 8), ([x] for x, _ in batches))) == 7


def test_a_free_first_axis_of_unknown_meaning_stays_whole():
    assert [each.feeds["x"].shape for each in read(taking(None, 4), iter([normal(5, 4), normal(3, 4)]))] == [
        (5, 4),
        (3, 4),
    ]


def test_an_unknown_kind_of_file_gets_advice_for_this_model(reader, tmp_path):
    (path := tmp_path / "samples.parquet").write_bytes(b"PAR1")
    models = {
        "reads text": reader,
        "takes pictures": taking(1, 3, 8, 8),
        r"takes x \(any, 4\), so give a .csv": taking(None, 4),
    }
    for advice, model in (models | {"takes sound": TinyWriter().export(tmp_path / "hearer")}).items():
        with pytest.raises(
            quantizer.DataError, match=f"no kind of file that can be read as samples; this model {advice}"
        ):
            read(model, path)
