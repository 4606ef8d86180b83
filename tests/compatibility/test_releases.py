"""What a release's docs show still works. Each folder here was written by its release, through support/surface.py."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import quantizer
from quantize_model.main import cli
from support import surface

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/surface.txt"))
pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)
IN_THE_CHANGELOG = r"(compare|quantize|quantize-model (quantize|diff|run))\W+engine\W+defaults to .?reference.?"
KINDS = {dict: "an object", list: "a list", str: "text", bool: "a truth value", int: "a number", float: "a number"}


def stored(release, name):
    return json.loads((release / name).read_text())


def keys(content, path=""):
    """Every key at any depth, and the kind of value that it holds. A list's items all have one path."""
    found = {path, f"{path} is {KINDS[type(content)]}"} if content is not None else {path}
    if isinstance(content, dict):
        return found.union(*(keys(value, f"{path}.{key}") for key, value in content.items()))
    if isinstance(content, list):
        return found.union(*(keys(item, f"{path}[]") for item in content))
    return found


def json_of(*words):
    done = CliRunner().invoke(cli, [*map(str, words), "--json", "out.json"], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return json.loads(Path("out.json").read_text())


def holds(fact, now):
    """An argument that was required may have become optional."""
    subject, required, names = fact.partition(" requires only (")
    if not required:
        return fact in now
    found = [each.removeprefix(subject + required) for each in now if each.startswith(subject + required)]
    return any(f"{names[:-1]}, ".startswith(f"{each[:-1]}, ".lstrip(", ")) for each in found)


@pytest.fixture
def few_samples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("samples.npz", **{name: values[:24] for name, values in np.load(surface.SAMPLES).items()})
    return "samples.npz"


def test_no_public_name_argument_or_flag_is_lost(release):
    now = set(surface.facts())
    lost = [fact for fact in (release / "surface.txt").read_text().splitlines() if not holds(fact, now)]
    assert [fact for fact in lost if not re.fullmatch(IN_THE_CHANGELOG, fact)] == []


@pytest.mark.parametrize("name", ["recipe.toml", "recipe.json"])
def test_a_saved_recipe_gives_its_plan_again(release, name, few_samples):
    plan = quantizer.quantize(surface.MODEL, recipe=release / name, data=few_samples).plan
    expected = [
        (each["name"], each["encoding"], each["rounding"]) for each in stored(release, "quantize.json")["layers"]
    ]
    assert [(layer.name, str(layer.encoding), layer.rounding) for layer in plan] == expected


def test_a_stored_report_opens_with_the_same_figures(release):
    report, before = quantizer.Report.from_json((release / "diff.json").read_text()), stored(release, "diff.json")
    assert keys(before) - keys(json.loads(report.to_json())) == set()
    assert report.snr_db == before["snr_db"]
    assert [layer.local_snr_db for layer in report.layers] == [layer["local_snr_db"] for layer in before["layers"]]
    assert before["layers"][0]["name"] in str(report)
    assert before["layers"][0]["name"] in report.to_html()


def test_the_json_of_each_command_keeps_every_key(release, few_samples):
    job = ["--data", few_samples, "--min-snr", surface.MIN_SNR, "-o", "small.tflite"]
    written = {
        "quantize.json": json_of(surface.MODEL, *job),
        "inspect.json": json_of("inspect", "small.tflite"),
        "diff.json": json_of("diff", surface.MODEL, "small.tflite", "--data", few_samples),
    }
    for name, content in written.items():
        assert keys(stored(release, name)) - keys(content) == set(), name
        assert content["version"] == stored(release, name)["version"]
