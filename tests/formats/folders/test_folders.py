"""A model's folder goes in and comes out whole, and nothing of the user's is replaced."""

import json
import shutil

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from onnx import numpy_helper

import quantizer
from quantize_model.main import cli
from support import onnx_graphs
from support.exports import OnOnnxRuntime, TinyWriter

WRITER = TinyWriter(hears=False)
SOURCE, TOKENS = np.arange(10, 19), [0, 11, 40, 23, 90]


@pytest.fixture
def folder(tmp_path):
    return WRITER.export(tmp_path / "tiny-0.5b")


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def saved(folder, path, **options):
    result = quantizer.quantize(folder, **{"check": False, **options})
    result.save(path)
    return result


def command(*arguments):
    return CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False)


def snr(folder, is_merged=True):
    actual = OnOnnxRuntime(folder, is_merged).logits(SOURCE, TOKENS)
    return onnx_graphs.snr(WRITER.logits(SOURCE, TOKENS).astype("f4"), actual)


def codes(path):
    tensors = map(numpy_helper.to_array, onnx.load(path).graph.initializer)
    return {each.tobytes() for each in tensors if each.dtype.itemsize == 1 and each.size >= 1024}


def test_the_output_has_the_same_files_and_the_others_are_copied(folder):
    (folder / "docs").mkdir()
    (folder / "docs/README.md").write_text("mine")
    (folder / ".git").mkdir()
    (folder / ".git/object").write_text("the float model again")
    before = contents(folder)
    assert command(f"{folder}/").exit_code == 0
    after = contents(folder.with_name("tiny-0.5b.quantized"))
    assert contents(folder) == before
    assert after.keys() == before.keys() - {".git/object"} | {".quantize-model.json"}
    for name in before.keys() & after.keys():
        assert len(after[name]) < 0.6 * len(before[name]) if name.endswith(".onnx") else after[name] == before[name]


def test_sizes_count_the_files_that_an_application_loads(folder, tmp_path):
    result = saved(folder, tmp_path / "out")
    for size, where in ((result.bytes_before, folder), (result.bytes_after, tmp_path / "out")):
        assert size == sum(
            (where / f"{name}.onnx").stat().st_size for name in ("encoder_model", "decoder_model_merged")
        )
    assert [each["name"] for each in quantizer.inspect(folder)["members"]] == ["encoder_model", "decoder_model_merged"]


@pytest.mark.parametrize("options", [{}, {"bits": 4, "granularity": "block"}, {"scheme": "float16"}])
@pytest.mark.parametrize("files", [("", "_with_past", "_merged"), ("", "_with_past")])
def test_every_decoder_gets_the_same_codes_and_keeps_its_ports(tmp_path, files, options):
    folder, out = WRITER.export(tmp_path / "model", files), tmp_path / "out"
    result = saved(folder, out, data=[" ".join(f"w{n + at}" for at in range(9)) for n in range(8, 100, 4)], **options)
    assert snr(out, is_merged=False) > (8 if options.get("bits") else 25)
    assert codes(out / "decoder_with_past_model.onnx") <= codes(out / "decoder_model.onnx")
    for path in folder.glob("*.onnx"):
        ours, theirs = onnx.load(path).graph, onnx.load(out / path.name).graph
        assert (ours.input, ours.output) == (theirs.input, theirs.output)
    if "_merged" in files:
        assert codes(out / "decoder_model.onnx") == codes(out / "decoder_model_merged.onnx")
        assert snr(out) == pytest.approx(snr(out, is_merged=False), abs=0.1)
    else:
        assert result.bytes_after == sum(path.stat().st_size for path in out.glob("*.onnx"))


def test_a_decoder_with_other_weights_is_not_replaced_by_the_merged_one(folder, tmp_path):
    other = TinyWriter(hears=False, seed=1).export(tmp_path / "other")
    for name in ("decoder_model.onnx", "decoder_with_past_model.onnx"):
        shutil.copy(other / name, folder / name)
    saved(folder, tmp_path / "out")
    expected, actual = (OnOnnxRuntime(each, False).logits(SOURCE, TOKENS) for each in (folder, tmp_path / "out"))
    assert onnx_graphs.snr(expected, actual) > 25 and snr(tmp_path / "out") > 25


def test_external_data_in_a_sub_folder_is_not_left_behind_in_float(tmp_path):
    folder = WRITER.export(tmp_path / "model", inside="onnx", save_as_external_data=True)
    saved(folder, tmp_path / "out")
    assert list(folder.rglob("*.onnx_data")) and not list((tmp_path / "out").rglob("*.onnx_data"))
    assert (tmp_path / "out/onnx/encoder_model.onnx").exists() and snr(tmp_path / "out") > 25


def test_a_snapshot_in_the_hubs_cache_gives_real_files(tmp_path):
    export = WRITER.export(tmp_path / "export", inside="onnx", save_as_external_data=True)
    blobs, snapshot = tmp_path / "models--a--b/blobs", tmp_path / "models--a--b/snapshots/abc"
    blobs.mkdir(parents=True)
    for number, (name, content) in enumerate(contents(export).items()):
        (blobs / str(number)).write_bytes(content)
        (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
        (snapshot / name).symlink_to("../" * (2 + name.count("/")) + f"blobs/{number}")
    saved(snapshot, tmp_path / "out")
    saved(export, tmp_path / "plain")
    assert contents(tmp_path / "out") == contents(tmp_path / "plain")
    assert not any(path.is_symlink() for path in (tmp_path / "out").rglob("*"))


def test_a_link_out_of_the_folder_stays_a_link(folder, tmp_path):
    (tmp_path / "secret").write_text("private")
    (folder / "notes.txt").symlink_to("../secret")
    saved(folder, tmp_path / "out")
    assert (tmp_path / "out/notes.txt").readlink() == (tmp_path / "secret").resolve()


def test_other_forms_of_a_model_are_copied_and_not_counted(folder, tmp_path):
    plain = saved(folder, tmp_path / "first")
    for suffix in ("_quantized", "_q4f16", "_qint8_avx512"):
        shutil.copy(tmp_path / "first/encoder_model.onnx", folder / f"encoder_model{suffix}.onnx")
    result = saved(folder, tmp_path / "out")
    assert result.bytes_after == plain.bytes_after and any("3 other form(s)" in note for note in result.notes)
    assert contents(tmp_path / "out")["encoder_model_q4f16.onnx"] == contents(folder)["encoder_model_q4f16.onnx"]


def test_a_model_that_is_quantized_already_stays_while_the_rest_is_done(folder, tmp_path):
    saved(folder, tmp_path / "first")
    (folder / "encoder_model.onnx").unlink()
    shutil.copy(tmp_path / "first/encoder_model.onnx", folder / "encoder_model_quantized.onnx")
    result = saved(folder, tmp_path / "out", check=True)
    after, before = contents(tmp_path / "out"), contents(folder)
    assert after["encoder_model_quantized.onnx"] == before["encoder_model_quantized.onnx"]
    assert len(after["decoder_model.onnx"]) < len(before["decoder_model.onnx"]) / 2
    assert result.verdict.evidence == "estimated" and result.check.kl is not None


def test_a_rerun_replaces_its_own_folder_but_no_other(folder, tmp_path):
    out = tmp_path / "out"
    out.mkdir()
    saved(folder, out)
    saved(folder, out, bits=4)
    assert (out / "encoder_model.onnx").stat().st_size < (folder / "encoder_model.onnx").stat().st_size / 4
    for name in ("config.json", "mine.txt"):
        shutil.copytree(out, edited := tmp_path / f"edited-{name}")
        (edited / name).write_text("my own work")
        with pytest.raises(quantizer.OutputError, match=f"'{name}' in it was added or changed"):
            saved(folder, edited)
        assert (edited / name).read_text() == "my own work"
    assert sorted(path.name for path in tmp_path.glob(".*")) == []


@pytest.mark.parametrize("name", ["tiny-0.5b", "tiny-0.5b/inner", ".", "link", "copy", "file", "absent/out"])
def test_the_input_and_foreign_folders_are_refused_before_any_work(folder, tmp_path, name):
    (tmp_path / "link").symlink_to(folder)
    shutil.copytree(folder, tmp_path / "copy")
    (tmp_path / "file").write_text("mine")
    before = contents(tmp_path)
    result = command(folder, "-o", tmp_path / name, "--data", "never read")
    assert result.exit_code == 2 and "cannot write" in result.output
    with pytest.raises(quantizer.OutputError):
        saved(folder, tmp_path / name)
    assert contents(tmp_path) == before


def test_a_report_replaces_no_setting_and_is_not_lost_in_the_output(folder, tmp_path):
    saved(folder, tmp_path / "out")
    before = contents(tmp_path)
    for report in (folder / "config.json", tmp_path / "out/report.json"):
        assert command(folder, "-o", tmp_path / "out", "--json", report).exit_code == 2
    assert contents(tmp_path) == before


def test_a_failure_leaves_the_earlier_output_as_it_was(folder, tmp_path):
    saved(folder, tmp_path / "out")
    before = contents(tmp_path)
    result = command(folder, "-o", tmp_path / "out", "--bits", "4", "--no-check", "--json", "/dev/full")
    assert result.exit_code == 2 and contents(tmp_path) == before
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "tiny-0.5b"]


def test_layers_are_named_after_their_file_and_answer_to_their_own_name(folder):
    def left(pattern):
        plan = quantizer.quantize(folder, skip=pattern, check=False).plan
        return [layer.name for layer in plan if "--skip" in layer.reason]

    assert left("encoder_model/mix/*") == left("/mix/MatMul") == ["encoder_model/mix/MatMul"]


def test_a_saved_recipe_gives_the_same_folder(folder, tmp_path):
    data = [" ".join(f"w{n + at}" for at in range(9)) for n in range(8, 100, 2)]
    saved(folder, tmp_path / "out", data=data, max_kl=0.05).save_recipe(tmp_path / "plan.toml")
    saved(folder, tmp_path / "again", data=data, recipe=tmp_path / "plan.toml")
    assert contents(tmp_path / "again") == contents(tmp_path / "out")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("model.safetensors", b"", "export it first"),
        ("model.tflite", b"", "give the file itself"),
        ("model.onnx", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("notes.txt", b"", "holds no .onnx file"),
    ],
)
def test_a_folder_without_a_model_says_what_it_holds(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(quantizer.ModelError, match=cause):
        quantizer.inspect(tmp_path)


def test_what_needs_one_files_bytes_is_refused(folder):
    with pytest.raises(quantizer.OutputError, match="is a folder"):
        quantizer.quantize(folder, check=False).to_bytes()
    with pytest.raises(quantizer.OptionError, match="a folder does not have"):
        quantizer.quantize(folder, metric=len, min_metric=1)


def test_inspect_suggests_commands_for_an_encoder_decoder(folder):
    found = json.loads(command("inspect", folder, "--json", "-").output)
    assert found["kind"] == "encoder-decoder"
    assert any("--max-drop 1" in each["command"] for each in found["suggestions"])
    assert "A folder of 2 models" in command("inspect", folder).output
