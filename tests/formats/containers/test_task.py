import io
import struct
import zipfile

import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

import quantizer
from quantize_model.main import cli
from quantizer.formats.containers import task as task_format
from quantizer.formats.metadata import read_tokenizer
from quantizer.formats.opening import open_model
from support import litert
from support.bundles import files_in, task
from support.metadata import classifier, metadata_bytes, picture
from support.networks import perceptron, vectors

SMALL = perceptron(("only",))
LABELLED = classifier(classes=8, metadata=metadata_bytes(picture(0, 255)), labels=list("abcdefgh"))
INNER = task({"detector.tflite": perceptron(), "notes.txt": b"inner"}, padding=2)
FILES = {"landmarker.task": INNER, "geometry.binarypb": b"\0\1\2" * 99, "classifier.tflite": LABELLED}
BUNDLE = task(FILES, padding=2)


def plain(model, **options):
    return quantizer.quantize(model, check=False, **options).to_bytes()


def test_nested_models_come_out_as_they_would_alone_and_all_else_is_kept():
    result = quantizer.quantize(BUNDLE, check=False)
    found = files_in(result.to_bytes())
    assert (result.bytes_before, result.bytes_after) == (len(BUNDLE), len(result.to_bytes()))
    assert list(found) == list(FILES)
    assert files_in(found["landmarker.task"]) == {"detector.tflite": plain(perceptron()), "notes.txt": b"inner"}
    assert (found["geometry.binarypb"], found["classifier.tflite"]) == (FILES["geometry.binarypb"], plain(LABELLED))
    assert files_in(found["classifier.tflite"])["classes.txt"] == b"\n".join(b"a b c d e f g h".split())
    assert {layer.name.partition("/")[0] for layer in result.plan} == {"landmarker.detector", "classifier"}
    assert zipfile.ZipFile(io.BytesIO(result.to_bytes())).infolist()[0].date_time == (2024, 5, 6, 7, 8, 10)


@settings(max_examples=15)
@given(st.lists(st.tuples(st.text("aé/=. ", max_size=20), st.integers(0, 40)), max_size=4), st.integers(0, 3))
def test_every_model_is_aligned_in_the_file_and_has_a_name_of_its_own(others, padding):
    files = {}
    for index, (name, size) in enumerate(others):
        files |= {f"{index}{name}.bin": bytes(size), f"m{name}.tflite": SMALL}
    result = quantizer.quantize(task({**files, "z.task": task({"m.tflite": SMALL})}, padding=padding), check=False)
    written, expected = result.to_bytes(), plain(SMALL)
    starts = np.cumsum([len(piece) + len(expected) for piece in written.split(expected)[:-1]]) - len(expected)
    assert len(starts) == len({layer.name for layer in result.plan}) == 1 + sum(x == SMALL for x in files.values())
    assert not (starts % 16).any()
    assert {name: x for name, x in files_in(written).items() if name.endswith(".bin")}.items() <= files.items()


def test_a_bundle_in_which_nothing_changes_is_copied():
    assert plain(BUNDLE, skip="*") == BUNDLE


def test_a_bundle_past_4_gib_gets_zip64_records(monkeypatch):
    expected = files_in(plain(task({"a.tflite": SMALL, "b": b"b"})))
    monkeypatch.setattr(task_format, "_ZIP64_FROM", 100)
    written = plain(task({"a.tflite": SMALL, "b": b"b"}))
    assert b"PK\6\6" in written
    assert files_in(written) == expected
    assert quantizer.inspect(written)["members"] == [{"name": "a", "bytes": len(expected["a.tflite"])}]


def test_files_that_archivers_add_are_carried_through():
    class Pipe(io.BytesIO):
        def seek(self, *_):
            raise OSError  # so sizes follow each file instead

    with zipfile.ZipFile(file := Pipe(), "w") as archive:
        archive.comment = b"a comment"
        archive.writestr("folder/", b"")
        archive.writestr("folder/a.tflite", SMALL)
        archive.writestr("__MACOSX/folder/._a.tflite", b"attributes")
        archive.writestr("read me.txt", b"text " * 99, zipfile.ZIP_DEFLATED)
    written = plain(file.getvalue())
    assert files_in(written) == files_in(file.getvalue()) | {"folder/a.tflite": plain(SMALL)}
    assert written.endswith(b"a comment")


@pytest.mark.parametrize(("metadata", "start"), [(b"\x32\5<bos>", "<bos>"), (b"\x20\2", (2,)), (b"", None)])
def test_a_language_models_task_has_its_decoder_first_and_a_tokenizer(metadata, start):
    files = {"TF_LITE_EMBEDDER": SMALL, "TF_LITE_PREFILL_DECODE": SMALL, "TOKENIZER_MODEL": b"x", "METADATA": metadata}
    model = open_model(task(files))
    assert [entry.signature for entry in model.entry_points] == ["prefill_decode/main", "embedder/main"]
    found = read_tokenizer(model)
    assert (found.kind, found.content, found.start_token) == ("sentencepiece", b"x", start)


def nested(depth):
    return task({"a.task": nested(depth - 1)}) if depth else task({"a.tflite": SMALL})


def overlapping():
    """Both entries of the directory point at the first file."""
    content = task({"a.tflite": SMALL, "b.tflite": SMALL})
    at = content.rindex(b"PK\1\2") + 42
    return content[:at] + struct.pack("<I", 0) + content[at + 4 :]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (BUNDLE[:-40], "truncated or damaged ZIP"),
        (BUNDLE.replace(b"inner", b"outer"), r"notes\.txt does not match its checksum"),
        (task({"a.tflite": SMALL + bytes(1 << 22)}, zipfile.ZIP_DEFLATED), r"a\.tflite is compressed.*zip -0"),
        (task({"a.task": INNER}, zipfile.ZIP_DEFLATED), r"a\.task is compressed"),
        (nested(4), "nested more than 4 deep"),
        (overlapping(), "its files overlap"),
        (task({f"{n}.task": task({f"{m}.tflite": b"" for m in range(99)}) for n in range(3)}), "more than 256 files"),
        (task({f"{n}{'x' * 60_000}": b"" for n in range(20)}), "list of files is over the limit"),
        (task({"a.tflite": b"not a model"}), "'a' in the model: it is not a .tflite model"),
        (task({"data.pkl": b"\x80\2"}), r"PyTorch checkpoint, with no \.tflite model"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damage_and_excess_are_named(content, message):
    with pytest.raises(quantizer.ModelError, match=message):
        quantizer.inspect(content)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"scheme": "int8", "input_type": "int8"}, "leave out --input-type"), ({"target": "micro"}, "no microcontroller")],
)
def test_what_its_runtime_could_not_load_is_refused(options, message):
    with pytest.raises(quantizer.OptionError, match=message):
        quantizer.quantize(BUNDLE, data=vectors(4), **options)


def test_the_commands_take_a_bundle_and_the_output_keeps_its_suffix(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.task").write_bytes(BUNDLE)
    commands = ["a.task --html a.html", "inspect a.quantized.task", "diff a.task a.quantized.task --min-snr 30"]
    results = [CliRunner().invoke(cli, command.split(), catch_exceptions=False) for command in commands]
    assert [result.exit_code for result in results] == [0, 0, 0]
    assert "A bundle of 2 models" in results[1].output
    assert "classifier: scores" in results[2].output and "landmarker.detector/main: third" in results[2].output
    assert "classifier/scores" in (tmp_path / "a.html").read_text()
    assert litert.agreement(LABELLED, files_in((tmp_path / "a.quantized.task").read_bytes())["classifier.tflite"]) > 30
