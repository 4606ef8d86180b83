"""No input is ever lost, outputs appear whole and together, and streams get exactly a file's bytes."""

import errno
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

import quantizer
from quantize_model.main import cli
from quantizer.core import files
from quantizer.formats.onnx.file import writer
from quantizer.pipeline.encoding.encoder import WeightEncoder
from support import onnx_graphs
from support.bundles import with_external_weights
from support.files import pad_until_mapped
from support.networks import perceptron, vectors

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses links, pipes and signals")
MODEL = perceptron()
OUTPUTS = ("-o", "--json", "--html", "--save-recipe", "--c-array")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model.tflite").write_bytes(MODEL)
    onnx.save(onnx_graphs.dense()[0], "model.onnx", save_as_external_data=True, location="weights.bin")
    np.save("samples.npy", vectors(8))
    np.save("x.npy", onnx_graphs.normal(4, 5, 64))
    Path("recipe.toml").write_text("version = 1\n")
    for name in ("samples/empty", "elsewhere"):
        Path(name).mkdir(parents=True)
    Path("samples/linked").symlink_to("../elsewhere")
    for seed, name in enumerate(("samples/a.npy", "samples/b.npy", "elsewhere/c.npy", "outside.npy")):
        np.save(name, vectors(4, seed))
    Path("samples/d.npy").symlink_to("../outside.npy")


def run(line):
    return CliRunner().invoke(cli, line.split(), catch_exceptions=False)


def shell(line, preamble=""):
    """The real command, with a shell's redirections."""
    code = f"{preamble}\nfrom quantize_model.__main__ import start\nstart()"
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    command = ["bash", "-o", "pipefail", "-c", f'"$0" -c "$1" {line}', sys.executable, code]
    return subprocess.run(command, capture_output=True, env=environment, timeout=120)


def everything():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def assert_refused_before_the_work(line, monkeypatch, cause="it is an input"):
    monkeypatch.setattr(WeightEncoder, "encode", lambda *_: pytest.fail("the work began"))
    before, result = everything(), run(line)
    assert (result.exit_code, everything()) == (2, before)
    assert cause in result.stderr


@pytest.mark.parametrize("way", ["name", "symlink", "hard link"])
@pytest.mark.parametrize(
    ("line", "victim"),
    [
        *((f"model.onnx {option}", "weights.bin") for option in OUTPUTS),
        ("model.onnx --json", "model.onnx"),
        ("model.tflite --recipe recipe.toml --save-recipe", "recipe.toml"),
        ("model.tflite --data samples.npy --html", "samples.npy"),
        ("model.tflite --eval-data samples.npy -o", "samples.npy"),
        ("model.tflite --data main=samples.npy -o", "samples.npy"),
        *(("model.tflite --data samples -o", name) for name in ("samples/a.npy", "elsewhere/c.npy", "outside.npy")),
        ("inspect model.onnx --json", "weights.bin"),
        *((f"diff model.onnx model.onnx {option}", "weights.bin") for option in ("--json", "--model-explorer")),
        ("diff model.tflite model.tflite --data samples --html", "samples/b.npy"),
        ("run model.onnx --data x.npy -o", "weights.bin"),
        ("run model.tflite --data samples -o", "elsewhere/c.npy"),
    ],
)
def test_no_output_lands_on_an_input(line, victim, way, monkeypatch):
    if way != "name":
        (Path("alias").symlink_to if way == "symlink" else Path("alias").hardlink_to)(victim)
    assert_refused_before_the_work(f"{line} {victim if way == 'name' else 'alias'}", monkeypatch)


@pytest.mark.parametrize("option", ["--labels classes.txt", "--preprocess reading.py:load"])
def test_no_output_lands_on_a_file_that_describes_the_samples(option, monkeypatch):
    Path("classes.txt").write_text("".join(f"class {number}\n" for number in range(64)))
    Path("reading.py").write_text("import numpy\ndef load(path): return numpy.load(path)[0]\n")
    victim = option.split()[1].removesuffix(":load")
    assert_refused_before_the_work(f"model.tflite --data samples {option} --json {victim}", monkeypatch)


def test_no_output_lands_on_a_tflite_models_external_weights(monkeypatch):
    model, weights = with_external_weights(MODEL, "c.npy")
    Path("elsewhere/model.tflite").write_bytes(model)
    Path("elsewhere/c.npy").write_bytes(weights)
    assert_refused_before_the_work("elsewhere/model.tflite --json elsewhere/c.npy", monkeypatch)


@pytest.mark.parametrize("name", ["samples/new.npz", "samples/empty/new.npz", "elsewhere/new.npz", "samples/notes.txt"])
def test_a_folder_of_samples_gains_no_sample_and_loses_no_file(name, monkeypatch):
    Path("samples/notes.txt").write_text("precious")
    assert_refused_before_the_work(
        f"run model.tflite --data samples -o {name}", monkeypatch, "replace or join the samples"
    )


def test_results_that_are_no_samples_can_be_kept_beside_them_run_after_run():
    for _ in range(2):
        assert run("model.tflite --data samples -o samples/small.tflite --json samples/plan.json").exit_code == 0


@pytest.mark.parametrize("method", ["save", "save_recipe", "save_c_array"])
def test_a_result_never_writes_over_an_input_even_from_another_folder(method, tmp_path, monkeypatch):
    result, before = quantizer.quantize("model.tflite", data="samples", recipe="recipe.toml"), everything()
    monkeypatch.chdir("elsewhere")
    for victim in ("../model.tflite", "../recipe.toml", "../outside.npy", "c.npy", "new.npy"):
        with pytest.raises(quantizer.OutputError, match=r"it is an input|join the samples"):
            getattr(result, method)(victim)
    monkeypatch.chdir(tmp_path)
    assert everything() == before


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("model.tflite -o new --html link", "a file of their own"),
        ("model.tflite -o recipe.toml --c-array twin", "a file of their own"),
        ("model.tflite -o /dev/stdout --json -", "a file of their own"),
        ("model.onnx -o new --json new.data", "a file of their own"),
        ("model.onnx -o weights", "it is an input"),
    ],
)
def test_outputs_collide_neither_by_links_nor_with_a_large_models_data_file(line, cause, monkeypatch):
    monkeypatch.setattr(writer, "MAX_INLINE_BYTES", 1000)
    Path("link").symlink_to("new")
    Path("twin").hardlink_to("recipe.toml")
    Path("weights.data").symlink_to("weights.bin")
    assert_refused_before_the_work(line, monkeypatch, cause)


def test_a_failed_write_of_the_model_leaves_every_other_output_as_it_was():
    for name in ("plan.json", "page.html", "model.h"):
        Path(name).write_text("precious")
    before = everything()
    others = "--json plan.json --html page.html --c-array model.h --save-recipe new.toml"
    result = run(f"model.tflite --target litert -o /dev/full {others}")
    assert (result.exit_code, everything()) == (2, before)
    assert "cannot write /dev/full: No space left" in result.stderr


@given(st.lists(st.booleans(), min_size=1, max_size=4), st.integers(0, 4), st.booleans())
def test_files_appear_together_whichever_rename_fails(exist, failing, nameless):
    paths, rename, calls = [Path(f"out{number}") for number in range(len(exist))], Path.replace, iter(range(99))
    for path, exists in zip(paths, exist, strict=True):
        path.write_text("old") if exists else path.unlink(missing_ok=True)
    before = everything()

    def replace(source, target):
        if next(calls) == failing:
            raise OSError(errno.EBUSY, "busy")
        return rename(source, target)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Path, "replace", replace)
        if not nameless:
            patch.delattr(os, "O_TMPFILE")
        try:
            with files.together():
                for path in paths:
                    files.write_text(path, "new")
        except quantizer.OutputError:
            assert failing < len(paths)
    assert everything() == (before if failing < len(paths) else before | dict.fromkeys(paths, b"new"))


@pytest.mark.parametrize(
    "line", ["model.tflite -o", "run model.tflite --data samples.npy -o", "inspect model.tflite --json"]
)
def test_a_fifo_gets_a_files_bytes_and_stays_a_fifo(line):
    os.mkfifo("pipe")
    assert run(f"{line} file").exit_code == 0
    with ThreadPoolExecutor() as pool:
        received = pool.submit(Path("pipe").read_bytes)
        assert run(f"{line} pipe").exit_code == 0
    assert (received.result(), Path("pipe").is_fifo()) == (Path("file").read_bytes(), True)


@pytest.mark.parametrize(
    ("ending", "kept", "summary_on"),
    [
        ("/dev/stdout | cat > got", b"", "stderr"),
        ("/dev/stdout >> got", b"earlier", "stderr"),
        ("/dev/stdout > got 2>&1", b"", None),
        ("/dev/fd/5 5>> got", b"earlier", "stdout"),
    ],
)
def test_an_open_file_gets_exactly_the_model_and_the_summary_goes_elsewhere(ending, kept, summary_on):
    Path("got").write_bytes(b"earlier")
    inode, done = Path("got").stat().st_ino, shell(f"model.tflite -o {ending}")
    assert (done.returncode, Path("got").stat().st_ino) == (0, inode)
    assert Path("got").read_bytes() == kept + quantizer.quantize(MODEL).to_bytes()
    assert not summary_on or b"Wrote" in getattr(done, summary_on)


def test_a_report_on_standard_output_is_all_that_goes_there():
    assert json.loads(shell("diff model.tflite model.tflite --json /dev/stdout").stdout)["outputs"]


def test_a_descriptor_that_is_not_open_for_writing_is_refused(monkeypatch):
    with Path("recipe.toml").open() as file:
        for number in (file.fileno(), 999):
            assert_refused_before_the_work(f"model.tflite -o /dev/fd/{number}", monkeypatch, "Bad file descriptor")


READER_GONE = "import os; reading, writing = os.pipe(); os.close(reading); os.dup2(writing, 1)"


@pytest.mark.parametrize(
    ("line", "preamble", "status", "message"),
    [
        ("model.tflite -o out >&- 2>&-", "", 0, b""),
        ("model.tflite --json - >&-", "", 2, b"standard output is closed"),
        ("model.tflite -o /dev/stdout >&-", "", 2, b"cannot write /dev/stdout"),
        ("--help > /dev/full", "", 2, b"No space left"),
        ("model.tflite -o out", READER_GONE, 141, b""),
    ],
)
def test_a_closed_or_full_standard_output_gives_no_traceback(line, preamble, status, message):
    done = shell(line, preamble)
    assert (done.returncode, Path("out").exists()) == (status, "-o out" in line)
    assert message in done.stderr if message else done.stderr == b""
    assert b"Traceback" not in done.stderr and b"Exception" not in done.stderr


@pytest.mark.parametrize("module", ["click", "numpy._core._multiarray_umath", "quantizer.pipeline.job"])
def test_ctrl_c_during_an_import_gives_no_traceback(module):
    preamble = f"""
import signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(lambda event, args: (event, *args[:1]) == ("import", {module!r}) and signal.raise_signal(2))"""
    done = shell("model.tflite", preamble)
    assert (done.returncode, done.stderr) == (130, b"error: interrupted\n")


def spoil(name, how):
    if how == "truncated":
        os.truncate(name, 0)
    else:
        with Path(name).open("r+b") as file:
            file.seek(Path(name).stat().st_size // 8 * 4)
            file.write(bytes(400))
        os.utime(name, (0, 0))  # a file's clock is too coarse to tell this write from the first


@pytest.mark.parametrize("how", ["truncated", "overwritten"])
@pytest.mark.parametrize(
    ("model", "data", "victim"),
    [
        ("model.tflite", None, "model.tflite"),
        ("model.onnx", None, "weights.bin"),
        ("model.tflite", "samples.npy", "samples.npy"),
        ("model.tflite", "samples", "samples/b.npy"),
    ],
)
def test_the_api_names_an_input_that_changes_during_a_run(model, data, victim, how):
    with pytest.raises(quantizer.DataError if data else quantizer.ModelError, match=f"{victim} was truncated or chan"):
        quantizer.quantize(model, data=data, progress=lambda *_: Path(victim).stat().st_size and spoil(victim, how))


@pytest.mark.parametrize("how", ["truncated", "overwritten"])
def test_nothing_reads_a_mapped_model_once_it_has_changed(how):
    pad_until_mapped("model.tflite")
    result, interpreter = quantizer.quantize("model.tflite", skip="first"), quantizer.Interpreter("model.tflite")
    spoil("model.tflite", how)
    for use in (result.to_bytes, result.to_html, lambda: result.save("out"), lambda: interpreter.run(vectors(1)[0])):
        with pytest.raises(quantizer.ModelError, match=r"model\.tflite was truncated or changed"):
            use()
    assert not Path("out").exists()


def test_a_result_outlives_the_deletion_of_its_inputs():
    pad_until_mapped("model.tflite")
    result = quantizer.quantize("model.tflite", data="samples.npy", skip="first")
    expected = result.to_bytes()
    for name in ("model.tflite", "samples.npy"):
        Path(name).unlink()
    for _ in range(2):
        result.save("out")
    assert Path("out").read_bytes() == expected


@pytest.mark.parametrize(
    ("line", "after"),
    [
        ("model.tflite -o out", "quantizer.formats.tflite.model.TfliteModel.check"),
        ("model.tflite --skip first -o out", "quantizer.core.files._Batch.add"),
        ("run model.tflite --data samples.npy -o out", "quantizer.runtimes.engines.Runtime.load"),
    ],
)
def test_the_command_names_a_mapped_model_that_is_truncated_under_it(line, after):
    owner, method = after.rsplit(".", 1)
    preamble = f"""
import os, pkgutil, quantizer.core.ledger as ledger
ledger.COPIED_BYTES, owner = 0, pkgutil.resolve_name({owner!r})
original = owner.{method}
owner.{method} = lambda *arguments: (original(*arguments), os.truncate("model.tflite", 0))[0]"""
    done = shell(line, preamble)
    assert (done.returncode, Path("out").exists()) == (2, False)
    assert done.stderr.startswith(b"error: model.tflite was truncated or changed")
