import json
from pathlib import Path

import pytest
from click.testing import CliRunner

import quantizer
from quantize_model.main import cli
from support.builder import Builder


@pytest.fixture
def diff(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    b = Builder()
    x = b.input((1, 40))
    model = b.build(*(b.dense(x, 40, name=f"\x1b[2Jhead{n}/" + "long/" * 30) for n in range(9)))
    Path("a.tflite").write_bytes(model)
    quantizer.quantize(model).save("b.tflite")
    return lambda *options: CliRunner().invoke(cli, ["diff", "a.tflite", "b.tflite", *options], env={"COLUMNS": "80"})


def test_the_report_fits_a_screen_and_leads_with_the_verdict(diff):
    result = diff()
    lines = result.stdout.splitlines()
    assert (result.exit_code, lines[0]) == (0, "Close to the float model, on random inputs")
    assert len(lines) <= 24
    assert all(len(line) <= 80 and line.isprintable() for line in lines)
    assert "RANDOM" in result.stderr


@pytest.mark.parametrize(("least", "status", "word"), [("30", 0, "Pass"), ("90", 1, "Fail")])
def test_min_snr_is_a_gate_and_the_files_are_still_written(diff, least, status, word):
    result = diff("--min-snr", least, "--json", "r.json", "--html", "r.html", "--model-explorer", "n.json")
    assert (result.exit_code, result.stdout[:4]) == (status, word)
    report = json.loads(Path("r.json").read_text())
    assert report["passed"] is not bool(status)
    assert f"<h1>{word}" in Path("r.html").read_text(encoding="utf-8")
    nodes = json.loads(Path("n.json").read_text())["results"]
    assert nodes == {layer["name"]: {"value": round(layer["output_snr_db"], 1)} for layer in report["layers"]}


def test_json_on_standard_output_is_alone_there(diff):
    result = diff("--json", "-", "--min-snr", "90")
    assert json.loads(result.stdout)["snr_db"] == quantizer.compare("a.tflite", "b.tflite").snr_db
    assert (result.exit_code, result.stderr[:4]) == (1, "Fail")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--html", "b.tflite"], "it is an input"),
        (["--html", "r", "--json", "./r"], "a file of their own"),
        (["--html", "absent/r.html"], "cannot write"),
        (["--data", "absent.npz"], "cannot read absent.npz"),
        (["--min-snr", "nan"], "finite number"),
        (["--image-range", "0-255"], "commas between them"),
        (["--signature", "other"], "has no signature"),
    ],
)
def test_bad_usage_exits_2(diff, options, message):
    result = diff(*options)
    assert result.exit_code == 2
    assert message in result.stderr
