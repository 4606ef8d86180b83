"""What the README and the docs show, run as a reader would."""

import re
import runpy
import shlex
import shutil
import tomllib
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from onnx import helper, numpy_helper
from PIL import Image

import quantizer
from quantize_model.main import cli
from quantize_model.quantize import command as quantize_command
from quantizer.recipe.files import load_recipe
from support.networks import FASHION_MODEL, FASHION_SAMPLES, SAMPLE_MODELS

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(*languages):
    pattern = re.compile(r"^```(\w*)\n(.*?)^```$", re.S | re.M)
    found = ((page, block) for page in PAGES for block in pattern.finditer(page.read_text(encoding="utf-8")))
    return [(page.name, block[2]) for page, block in found if block[1] in languages]


COMMANDS = [
    line.removeprefix("uv run ")
    for _, block in blocks("sh", "")
    for line in block.replace("\\\n", "").splitlines()
    if line.removeprefix("uv run ").startswith("quantize-model ")
]
PROGRAMS = [pytest.param(block, id=page) for page, block in blocks("python") if block.startswith("import ")]


@pytest.fixture
def readers_folder(tmp_path, monkeypatch):
    """A clone's sample models, and stand-ins for the reader's own files."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(SAMPLE_MODELS, "sample_models")
    shutil.copy(FASHION_MODEL, "model.tflite")
    quantizer.quantize(FASHION_MODEL, check=False).save("model.quantized.tflite")
    images = np.load(FASHION_SAMPLES)["image"][:24]
    for folder in ("samples", "photos"):
        Path(folder).mkdir()
    for path in ("samples.npz", "samples/some.npz"):
        np.savez(path, image=images)
    Image.fromarray(images[0].reshape(28, 28).astype(np.uint8)).save("photos/one.png")
    weights = numpy_helper.from_array(np.random.default_rng(0).standard_normal((784, 10)).astype(np.float32), "w")
    nodes = [helper.make_node("Flatten", ["image"], ["flat"]), helper.make_node("MatMul", ["flat", "w"], ["y"])]
    ends = (
        [helper.make_tensor_value_info(name, 1, shape)] for name, shape in (("image", (1, 28, 28, 1)), ("y", (1, 10)))
    )
    graph = helper.make_graph(nodes, "main", *ends, [weights])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8), "model.onnx")


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_runs(command, readers_folder):
    result = CliRunner().invoke(cli, shlex.split(command, comments=True)[1:], catch_exceptions=False)
    assert result.exit_code == 0, result.output


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_program_runs(program, readers_folder):
    names = {}
    exec(program, names)
    assert names["quantizer"] is quantizer


def test_the_pipeline_example_publishes_a_model(tmp_path):
    assert runpy.run_path(str(ROOT / "examples" / "pipeline.py"))["main"](tmp_path) == 0
    assert (tmp_path / "model.tflite").stat().st_size < 120_000


def test_the_recipes_are_valid():
    first, second = (load_recipe(tomllib.loads(block)) for page, block in blocks("toml") if page == "recipes.md")
    assert quantizer.quantize(FASHION_MODEL, recipe=tomllib.loads(blocks("toml")[0][1])).plan[1].reason
    assert (len(first.rules), len(second.custom_operators)) == (2, 1)


def test_every_option_and_public_name_is_documented():
    commands, api = ((ROOT / "docs" / name).read_text(encoding="utf-8") for name in ("commands.md", "api.md"))
    assert [flag for option in quantize_command.params[1:] for flag in option.opts if f"`{flag}" not in commands] == []
    assert [name for name in quantizer.__all__ if f"`{name}" not in api] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
