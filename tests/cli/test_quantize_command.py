import io
import json
import os
import signal
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import quantizer
from quantize_model.main import cli
from support import litert
from support.networks import perceptron, vectors

MODEL = perceptron()
posix = pytest.mark.skipif(os.name != "posix", reason="uses signals and resource limits")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model.tflite").write_bytes(MODEL)
    np.save("samples.npy", vectors(80))


def run(*arguments):
    return CliRunner().invoke(cli, arguments, catch_exceptions=False)


def run_after(preamble, *arguments):
    """The real command in a process of its own."""
    code = f"{preamble}\nfrom quantize_model.__main__ import start\nstart()"
    return subprocess.run([sys.executable, "-c", code, *arguments], capture_output=True, text=True, timeout=120)


def files():
    return sorted(path.name for path in Path().iterdir())


def test_a_bare_model_is_quantized_beside_itself_with_a_summary():
    result = run("model.tflite", "--skip", "first")
    assert (result.exit_code, result.stderr) == (0, "")
    assert litert.agreement(MODEL, Path("model.quantized.tflite").read_bytes()) > 30
    for phrase in (
        f"{len(MODEL) / 1000:.1f} kB -> ",
        "2  layers  int8 hybrid",
        "left alone by --skip",
        "Needs TensorFlow Lite 2.17 or ai-edge-litert 1.0",
        "Accuracy was not measured",
        "quantize-model diff model.tflite model.quantized.tflite --data",
    ):
        assert phrase in result.stdout


def test_the_summary_for_a_microcontroller_names_its_arena_and_no_release():
    summary = run("model.tflite", "--data", "samples.npy", "--target", "micro").stdout
    assert "arena" in summary
    assert "Needs" not in summary


def test_json_on_standard_output_is_all_that_goes_there():
    content = json.loads(run("--json", "-", "model.tflite", "--data", "samples.npy", "-o", "out").stdout)
    assert (content["version"], content["bytes_after"], content["samples"]) == (1, Path("out").stat().st_size, 20)
    assert content["snr_db"] == content["outputs"][0]["snr_db"] > 35
    assert content["layers"][0] == {
        **{"name": "first", "operator": "FULLY_CONNECTED", "encoding": "int8 hybrid", "scheme": "hybrid", "bits": 8},
        **{"granularity": "channel", "block_size": 0, "rounding": "calibrated", "reason": "", "elements": 4096},
        **{"bytes_before": 16384, "bytes_after": 4096 + 256},
    }


def test_inspect_lists_the_names_that_skip_takes():
    found = json.loads(run("inspect", "model.tflite", "--json", "-").stdout)
    assert [(layer["name"], layer["bytes"]) for layer in found["layers"]] == [
        (n, 16384) for n in ("first", "second", "third")
    ]
    assert (found["signatures"][0]["name"], found["inputs"][0]["shape"]) == ("main", [1, 64])
    assert "64x64" in run("inspect", "model.tflite").stdout


def test_names_from_the_model_cannot_drive_the_terminal():
    Path("model.tflite").write_bytes(perceptron(("\x1b[2Jwiped", "[bold]b\n")))
    for result in (run("inspect", "model.tflite"), run("model.tflite", "--skip", "wiped")):
        assert "\\x1b[2Jwiped" in result.output
        assert "\x1b" not in result.output


def test_nothing_to_quantize_gives_a_copy_and_a_warning_that_strict_refuses():
    result = run("model.tflite", "-o", "out", "--min-elements", "99999")
    assert (result.exit_code, Path("out").read_bytes()) == (0, MODEL)
    assert "warning: nothing was quantized" in result.stderr
    assert run("model.tflite", "-o", "other", "--min-elements", "99999", "--strict").exit_code == 1
    assert "other" not in files()


def test_a_missed_budget_exits_1_and_writes_its_report_but_no_model():
    result = run("model.tflite", "--data", "samples.npy", "--max-size", "1kB", "--html", "report.html")
    assert result.exit_code == 1
    assert "the smallest model has" in result.stderr
    assert files() == ["model.tflite", "report.html", "samples.npy"]


def zipped(name):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(name, "{}")
    return file.getvalue()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (MODEL[:5], "truncated"),
        (MODEL[:300], "truncated"),
        (MODEL[:-100], "truncated"),
        (MODEL + zipped("labels.txt")[:-30], "appended ZIP is truncated"),
        (MODEL[:8] + b"\xff" * 200 + MODEL[208:], "damaged"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
        (b"\n\n<!DOCTYPE html><html>", "web page"),
        (b"\x89HDF\r\n\x1a\n" + bytes(40), "Keras"),
        (zipped("metadata.json"), "Keras"),
        (b"\x08\x01\x12\xaa\x01" + bytes(40), "SavedModel"),
        (b"just some notes", "not a .tflite or ONNX model"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_model_gets_its_cause_named_and_the_output_is_kept(content, cause):
    Path("bad.tflite").write_bytes(content)
    Path("out").write_text("precious")
    for arguments in (("bad.tflite", "-o", "out"), ("inspect", "bad.tflite")):
        result = run(*arguments)
        assert (result.exit_code, result.stdout) == (2, "")
        assert "bad.tflite" in result.stderr
        assert cause in result.stderr
    assert Path("out").read_text() == "precious"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("missing.tflite", "No such file"),
        ("inspcet model.tflite", "neither a file nor a command"),
        ("saved", "SavedModel"),
        ("model.tflite -o model.tflite", "it is an input"),
        ("model.tflite -o saved", "it is a folder"),
        ("model.tflite -o nowhere/out", "there is no folder nowhere"),
        ("model.tflite -o out --json out", "a file of their own"),
        ("model.tflite --scheme int9", "did you mean 'int8'"),
        ("model.tflite --scheme int8", "needs --data"),
        ("model.tflite --rounding calibrated", "needs --data"),
        ("model.tflite --min-snr 30", "need samples"),
        ("model.tflite --min-snr nan --data samples.npy", "finite"),
        ("model.tflite --max-size 4,5MB", "a size such as"),
        ("model.tflite --input-type int8", "need --scheme int8"),
        ("model.tflite --scheme float16 --bits 4", "not --scheme float16"),
        ("model.tflite --granularity block", "needs --bits 4"),
        ("model.tflite --bits 4 --block-size 48", "multiple of 32"),
        ("model.tflite --signature mian", "it has: main"),
    ],
)
def test_bad_usage_exits_2_and_writes_nothing(arguments, cause):
    Path("saved").mkdir()
    Path("saved/saved_model.pb").touch()
    result = run(*arguments.split())
    assert result.exit_code == 2
    assert cause in result.stderr
    assert files() == ["model.tflite", "samples.npy", "saved"]


@posix
def test_a_write_that_fails_half_way_leaves_the_old_output():
    Path("out").write_text("precious")
    result = run_after(
        "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))", "model.tflite", "-o", "out"
    )
    assert (result.returncode, result.stderr) == (2, "error: cannot write out: File too large\n")
    assert (Path("out").read_text(), files()) == ("precious", ["model.tflite", "out", "samples.npy"])


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_is_named():
    result = run("model.tflite", "-o", "/dev/full")
    assert result.exit_code == 2
    assert "No space left on device" in result.stderr


@posix
@pytest.mark.parametrize(("name", "status"), [("SIGINT", 130), ("SIGTERM", -15), ("SIGKILL", -9)])
def test_a_signal_in_mid_write_leaves_the_old_output_and_nothing_else(name, status):
    if name != "SIGINT" and sys.platform != "linux":
        pytest.skip("only Linux has nameless files")
    Path("out").write_text("precious")
    preamble = f"""
import os, signal, tflite_schema.writer as writer
signal.signal(signal.SIGINT, signal.default_int_handler)
def write(self, file):
    file.write(b"half"); file.flush(); os.kill(os.getpid(), {getattr(signal, name).value})
writer.Image.write = write"""
    result = run_after(preamble, "model.tflite", "-o", "out")
    assert result.returncode == status
    assert "Traceback" not in result.stderr
    assert (Path("out").read_text(), files()) == ("precious", ["model.tflite", "out", "samples.npy"])


def test_a_plain_tflite_job_imports_nothing_heavy():
    heavy = {"onnx", "onnxruntime", "scipy", "PIL", "jinja2", "rich", "ai_edge_litert"}
    result = run_after("import atexit, sys; atexit.register(lambda: print(*sys.modules))", "model.tflite")
    assert result.returncode == 0
    assert heavy.isdisjoint(result.stdout.split())


def test_the_version_is_printed_without_importing_numpy():
    result = run_after("import atexit, sys; atexit.register(lambda: print(*sys.modules))", "--version")
    assert quantizer.__version__ in result.stdout
    assert "numpy" not in result.stdout.split()


def test_the_api_takes_paths_and_bytes_and_prints_nothing(capfd):
    tasks = []
    results = [
        quantizer.quantize(x, progress=lambda *step: tasks.append(step)) for x in ("model.tflite", bytearray(MODEL))
    ]
    assert results[0].to_bytes() == results[1].to_bytes()
    assert ("Encoding weights", 3 * 4096, 3 * 4096) in tasks and tasks[-1] == ("Checking on generated samples", 32, 32)
    assert capfd.readouterr() == ("", "")
    with pytest.raises(quantizer.OutputError, match="it is an input"):
        results[0].save("model.tflite")


def test_concurrent_calls_do_not_interfere():
    jobs = [{"bits": bits, "data": vectors(40, seed), "min_snr": 25} for bits in (4, 8) for seed in range(3)]

    def work(options):
        return quantizer.quantize(MODEL, **options).to_bytes()

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(work, jobs)) == list(map(work, jobs))


def test_every_public_name_exists():
    assert all(getattr(quantizer, name) is not None for name in quantizer.__all__)
