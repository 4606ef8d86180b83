"""What the README and the docs show, run as a reader would."""

import re
import runpy
import shlex
import shutil
import tomllib
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

import quantizer
from quantize_model.main import cli
from quantize_model.quantize import command as quantize_command
from quantizer.recipe.files import load_recipe
from support import bundles, exports, onnx_graphs
from support.decoders import TinyDecoder
from support.networks import FASHION_MODEL, FASHION_SAMPLES, SAMPLE_MODELS

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")), SAMPLE_MODELS / "README.md"]
LINKING = [*PAGES, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md"]
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.S | re.M)
#: In running text, a command that names no file, or has a placeholder such as MODEL, only shows a form.
INLINE = re.compile(r"`(quantize-model (?![^`]*\b[A-Z]{2})[^`]*\w\.[a-z][^`]*)`")
COMMAND = re.compile(r"(?:^|&& )(?:uv run |\.venv/bin/)?(quantize-model .*?)(?= &&|$)")


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def blocks(language):
    found = ((page, block) for page in PAGES for block in FENCE.finditer(page.read_text(encoding="utf-8")))
    return [(page.name, block[2]) for page, block in found if block[1] == language]


def commands_in(text):
    """Each command, with the lines of output that follow it after a `$` prompt."""
    found = []
    for _, block in FENCE.findall(text):
        has_prompts, shown = block.lstrip().startswith("$ "), []
        for line in block.replace("\\\n", "").splitlines():
            if has_prompts and not line.lstrip().startswith("$ "):
                shown.append(line)
            else:
                shown = []
                found += [(command, shown) for command in COMMAND.findall(line.strip().removeprefix("$ "))]
    return found + [(command, []) for command in INLINE.findall(FENCE.sub("", text))]


COMMANDS = {name_of(page): found for page in PAGES if (found := commands_in(page.read_text(encoding="utf-8")))}
# The README repeats some commands of the pages that it links to, and once is enough for those.
_IN_DOCS = {command for page, found in COMMANDS.items() if page != "README.md" for command, _ in found}
COMMANDS["README.md"] = [
    (command, shown) for command, shown in COMMANDS["README.md"] if shown or command not in _IN_DOCS
]
PROGRAMS = [pytest.param(block, id=page) for page, block in blocks("python") if block.startswith("import ")]


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    """A clone's sample models, and small stand-ins for the reader's own files."""
    folder = tmp_path_factory.mktemp("stand-ins")
    shutil.copytree(SAMPLE_MODELS, folder / "sample_models")
    model, images = FASHION_MODEL.read_bytes(), np.load(FASHION_SAMPLES)["image"][:16]
    for name in ("samples", "photos"):
        (folder / name).mkdir()
    for name in ("samples.npz", "samples/some.npz"):
        np.savez(folder / name, image=images)
    for index, image in enumerate(images):
        Image.fromarray((255 * image.reshape(28, 28)).astype(np.uint8)).save(folder / "photos" / f"{index}.png")
    nodes = [onnx_graphs.node("Flatten", ["image"], ["flat"]), onnx_graphs.node("MatMul", ["flat", "w"], ["y"])]
    dense = onnx_graphs.model(nodes, {"image": images[0].reshape(1, 28, 28, 1)}, w=onnx_graphs.normal(784, 10))
    decoder = TinyDecoder(depth=1, prefills=(32,))
    tokenizer = decoder.tokenizer().encode()
    files = {
        "model.tflite": model,
        "model.quantized.tflite": quantizer.quantize(model, check=False).to_bytes(),
        "model.onnx": dense.SerializeToString(),
        "hand_landmarker.task": bundles.task({"hand_detector.tflite": model, "hand_landmarks.tflite": model}),
        "decoder.tflite": decoder.tflite(),
        "model.litertlm": bundles.litertlm({"prefill_decode": decoder.tflite()}, tokenizer=tokenizer),
        "tokenizer.json": tokenizer,
        "text.txt": decoder.text(1200).encode(),
        "other.txt": decoder.text(200, seed=1).encode(),
        "recipe.toml": blocks("toml")[0][1].encode(),
    }
    for name, content in files.items():
        (folder / name).write_bytes(content)
    exports.TinyWriter().export(folder / "whisper-tiny")
    rows = "".join(f"{path.name},w8 w9 w10\n" for path in sorted(exports.clips(folder / "clips").iterdir()))
    (folder / "clips/metadata.csv").write_text(f"file_name,transcription\n{rows}")
    return folder


@pytest.fixture
def readers_folder(stand_ins, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(stand_ins, tmp_path / "reader"))


def wording(line):
    """Figures differ between processors."""
    return re.sub(r"\d[\d.,]*", "0", " ".join(line.split()))


@pytest.mark.parametrize("page", COMMANDS)
def test_a_pages_commands_run_in_order_and_print_what_it_shows(page, readers_folder):
    for command, shown in COMMANDS[page]:
        result = CliRunner().invoke(cli, shlex.split(command, comments=True)[1:], catch_exceptions=False)
        assert result.exit_code == 0, f"{command}\n{result.output}"
        printed = set(map(wording, result.output.splitlines()))
        # A search may choose other encodings on another processor, so the rows that count layers are not compared.
        lines = [line for line in shown if line != "..." and not re.match(r" +\d+  layer", line)]
        assert [line for line in lines if wording(line) not in printed] == [], f"{command}\n{result.output}"


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("```text\nquantize-model a.onnx\n```", []),
        ("```\ncd here && .venv/bin/quantize-model \\\na.onnx && ls\n```", []),
        ("- In a list:\n  ```sh\n  uv run quantize-model a.onnx\n  ```", []),
        ("```console\n$ quantize-model a.onnx\nquantize-model b.onnx\n$ ls\na.onnx\n```", ["quantize-model b.onnx"]),
        ("Run `quantize-model a.onnx`, not `quantize-model MODEL -o OUT.npz` or `quantize-model --bits 4`.", []),
    ],
)
def test_a_command_is_found_however_it_is_shown(text, shown):
    assert commands_in(text) == [("quantize-model a.onnx", shown)]


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_program_runs(program, readers_folder):
    names = {}
    exec(program, names)
    quantizer.register_kernel("Scale", None)  # one program registers it for the whole process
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


def test_the_readme_lists_every_page_and_the_code_names_no_other():
    pages = {path.name for path in (ROOT / "docs").glob("*.md")}
    assert set(re.findall(r"docs/([\w-]+\.md)", PAGES[0].read_text(encoding="utf-8"))) == pages
    for path in (path for folder in ("quantizer", "cli", "benchmarks") for path in (ROOT / folder).rglob("*.py")):
        assert set(re.findall(r"docs/([\w-]+\.md)", path.read_text(encoding="utf-8"))) <= pages, path


@pytest.mark.parametrize("page", LINKING, ids=name_of)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
