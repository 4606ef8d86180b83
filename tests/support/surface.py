"""What users can depend on, one fact a line. The facts are worded so that an addition takes none away.

    python tests/support/surface.py tests/compatibility/COMMIT CHECKOUT

stores those that the docs in CHECKOUT show, with files that the installed version writes. Do that once for each
release, and never edit the result.
"""

import inspect
import re
import shutil
import subprocess
import sys
from pathlib import Path

import click

import quantizer
from quantize_model.main import cli

SAMPLE_MODELS = Path(__file__).parents[2] / "sample_models"
MODEL, SAMPLES = SAMPLE_MODELS / "fashion_cnn.tflite", SAMPLE_MODELS / "fashion_samples.npz"
#: With this budget the plan is a mix of encodings, and the JSON has a curve.
MIN_SNR = 26


def function_facts(name, function):
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    required = []
    for position, each in enumerate(parameters):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield f"{name}() takes any {each.kind.description} arguments"
            continue
        if each.kind != each.KEYWORD_ONLY:
            yield f"{name}({each.name}) is at position {position}"
        if each.kind != each.POSITIONAL_ONLY:
            yield f"{name}({each.name}) is a keyword"
        if each.default is each.empty:
            required.append(each.name)
        else:
            yield f"{name}({each.name}) defaults to {'a function' if callable(each.default) else repr(each.default)}"
    yield f"{name}() requires only ({', '.join(required)})"


def class_facts(name, cls, instance):
    if issubclass(cls, Exception):
        yield from (f"{name} derives from {base.__name__}" for base in cls.__mro__[1:-2])
    # Users make an Interpreter. Only the library makes the rest, so how it does so may change.
    special = ("__enter__", "__exit__", "__init__") if cls is quantizer.Interpreter else ()
    for member in dir(instance or cls):
        if (member.startswith("_") and member not in special) or (hasattr(Exception, member) and member not in special):
            continue
        value = getattr(cls, member, None)
        if inspect.isfunction(value) or inspect.ismethod(value):
            yield from function_facts(f"{name}.{member}", value)
        elif not member.startswith("_"):
            yield f"{name}.{member} is an attribute"


def command_facts(name, command):
    required = [
        each.opts[0] if isinstance(each, click.Option) else "a word" for each in command.params if each.required
    ]
    yield f"{name} requires only ({', '.join(required)})"
    for position, parameter in enumerate(each for each in command.params if isinstance(each, click.Argument)):
        yield f"{name} takes a word at position {position}" + ", and any after it" * (parameter.nargs < 0)
    for option in (each for each in command.params if isinstance(each, click.Option)):
        info = option.to_info_dict()
        for flag in (f"{name} {flag}" for flag in (*option.opts, *option.secondary_opts)):
            yield f"{flag} takes {'no' if option.is_flag else 'a'} value"
            yield from (f"{flag} accepts {choice}" for choice in info["type"].get("choices", ()))
            if option.multiple:
                yield f"{flag} repeats"
            if isinstance(info["default"], int | float | str):
                yield f"{flag} defaults to {info['default']}"


def facts():
    result = quantizer.quantize(MODEL)
    instances = {"Result": result, "BudgetError": quantizer.BudgetError("", result)}
    for name in quantizer.__all__:
        yield f"{name} is public"
        value = getattr(quantizer, name)
        if inspect.isclass(value):
            yield from class_facts(name, value, instances.get(name))
        elif callable(value):
            yield from function_facts(name, value)
    context = click.Context(cli)
    yield from command_facts("quantize-model", cli)
    for name in cli.list_commands(context):
        yield from command_facts(f"quantize-model {name}", cli.get_command(context, name))


def is_shown(fact, docs):
    """Tell whether the docs have every name in a fact's subject, such as `Result.save(path)` or a command's flag."""
    subject = re.split(r" (?:is|takes|requires|defaults|derives|accepts|repeats)\b", fact)[0]
    return all(name in docs for name in re.findall(r"[\w-]+", subject) if not name.startswith("__"))


def store(folder, checkout):
    def run(line):
        subprocess.run([sys.executable, "-m", "quantize_model", *line.split()], cwd=folder, check=True)

    folder.mkdir(parents=True)
    pages = (checkout / "README.md", *checkout.glob("docs/*.md"))
    docs = set(re.findall(r"[\w-]+", " ".join(page.read_text() for page in pages)))
    # Keyword arguments mirror the options.
    docs |= {word.lstrip("-").replace("-", "_") for word in docs}
    (folder / "surface.txt").write_text("".join(f"{fact}\n" for fact in facts() if is_shown(fact, docs)))
    shutil.copy(MODEL, folder / "model.tflite")
    shutil.copy(SAMPLES, folder / "samples.npz")
    job = f"model.tflite --data samples.npz --min-snr {MIN_SNR} -o small.tflite"
    run(f"{job} --save-recipe recipe.toml --json quantize.json")
    run(f"{job} --save-recipe recipe.json")
    run("inspect small.tflite --json inspect.json")
    run("diff model.tflite small.tflite --data samples.npz --json diff.json")
    for name in ("model.tflite", "samples.npz", "small.tflite"):
        (folder / name).unlink()


if __name__ == "__main__":
    store(*map(Path, sys.argv[1:]))
