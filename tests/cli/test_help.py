"""`--help` and Tab completion."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import click
import pytest
from click.testing import CliRunner

from quantize_model import options
from quantize_model.main import cli
from quantizer.data.options import IMAGE_CHANNELS, IMAGE_FITS
from quantizer.evaluation.options import Judging
from quantizer.recipe.rules import CHOICES, flag
from support.terminals import Terminal

COMMANDS = {name: cli.get_command(click.Context(cli), name) for name in ("quantize", "inspect", "diff", "run")}
#: The lines that docs/commands.md gives, each in a shell with no settings of its own.
SHELLS = {
    "bash": (["bash", "--norc"], 'eval "$(quantize-model --completion bash)"'),
    "zsh": (["zsh", "-f"], 'eval "$(quantize-model --completion zsh)"'),
    "fish": (["fish", "--no-config"], "quantize-model --completion fish | source"),
}
TYPED = {
    "insp\t": "inspect",
    "my\t": "my model.tflite",
    "dis\t": "distilled.onnx",
    "my\t--sch\twe\t": "my model.tflite|--scheme|weight-only",
    "--targ\teth\tdis\t": "--target|ethos-u|distilled.onnx",
    "m --bits 2 --rounding=bal\t--data=samp\t": "m|--bits|2|--rounding=balanced|--data=samples.npz",
    "diff dis\tmy\t--data samp\t": "diff|distilled.onnx|my model.tflite|--data|samples.npz",
}


def help_of(*words):
    return CliRunner().invoke(cli, [*words, "--help"], prog_name="quantize-model").stdout


@pytest.mark.parametrize("name", ["quantize", "diff", "run"])
def test_every_option_is_listed_once_under_a_purpose(name):
    text = help_of(name)
    listed = re.findall(r"^  (?:-\w, )?(--[\w-]+)", text, re.M)
    own = [max(each.opts, key=len) for each in COMMANDS[name].params if isinstance(each, click.Option)]
    assert sorted(listed) == sorted([*own, "--help"])
    headings = re.findall(r"^(\w[\w ]*):$", text, re.M)
    assert headings[0] == "Examples" and "Samples" in headings and "Other" not in headings


@pytest.mark.parametrize(("words", "count"), [([], 5), (["quantize"], 5), (["diff"], 2), (["run"], 1)])
def test_the_examples_are_valid_commands(words, count):
    examples = [shlex.split(line) for line in re.findall(r"^  quantize-model (.*)", help_of(*words), re.M)]
    assert len(examples) == count
    for example in examples:
        name = example.pop(0) if example[0] in COMMANDS else "quantize"
        assert example[0] in COMMANDS[name].make_context(name, list(example)).params.values()


def test_the_choices_that_are_offered_are_the_librarys():
    offered = {x.opts[0]: x.type.words for x in COMMANDS["quantize"].params if isinstance(x.type, options.Words)}
    assert [Judging.checked(None, name).metric for name in offered["--metric"]] == offered.pop("--metric")
    known = {flag(key): words for key, words in CHOICES.items() if key not in ("statistics", "engine")}
    known |= {"--image-fit": IMAGE_FITS, "--image-channels": IMAGE_CHANNELS}
    assert offered == {key: [word for word in words if word != "unchanged"] for key, words in known.items()}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("model.tflite --sch", ["--scheme"]),
        ("absent --scheme int", ["int8", "int16x8"]),
        ("d", ["diff", "distilled.onnx"]),
        ("--ver", ["--version"]),
        ("run m --ra", ["--raw"]),
    ],
)
def test_completion_offers_what_fits_and_imports_no_library(line, expected, tmp_path):
    (tmp_path / "distilled.onnx").touch()
    code = "import atexit, sys; atexit.register(lambda: print(*sys.modules, file=sys.stderr))\n"
    code += "from quantize_model.__main__ import start; start()"
    asked = {"COMP_WORDS": f"quantize-model {line}", "COMP_CWORD": str(len(line.split()))}
    environment = os.environ | asked | {"_QUANTIZE_MODEL_COMPLETE": "bash_complete"}
    done = subprocess.run([sys.executable, "-c", code], env=environment, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.split() == [f"plain,{word}" for word in expected]
    assert {"numpy", "rich"}.isdisjoint(done.stderr.split())


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
@pytest.mark.parametrize("shell", [name for name in SHELLS if shutil.which(name)])
def test_tab_completes_in_a_real_shell(shell, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("my model.tflite", "distilled.onnx", "samples.npz"):
        Path(name).touch()
    Path(".bin").mkdir()
    program = Path(".bin", "quantize-model").absolute()
    program.write_text(f"""#!/bin/sh
case "$_QUANTIZE_MODEL_COMPLETE$1" in *_complete|--completion) exec '{sys.executable}' -m quantize_model "$@";; esac
IFS='|'; echo "ran <$*>"
""")
    program.chmod(0o755)
    command, enabling = SHELLS[shell]
    assert enabling in (Path(__file__).parents[2] / "docs" / "commands.md").read_text().replace("\\|", "|")
    path = f"{program.parent}:{os.environ['PATH']}"
    with Terminal(*command, PATH=path, HOME=str(program.parent), TERM="dumb") as terminal:
        terminal.type(f"{enabling}; quantize-model ready\n")
        terminal.expect("ran <ready>")
        for keys, words in TYPED.items():
            terminal.raw = b""
            terminal.type(f"quantize-model {keys}\n")
            assert terminal.expect("ran <(.*)>")[1] == words
