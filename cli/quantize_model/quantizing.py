"""`quantize-model quantize`: calling the API, writing the files and printing the summary."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import click

from quantize_model.destinations import destinations
from quantize_model.interruption import is_wanted
from quantize_model.terminal import erase, plain, progress_bar, warn
from quantizer.api.quantize import quantize
from quantizer.api.result import BudgetError, Result, SearchInterrupted
from quantizer.core.errors import ModelError, OptionError, OutputError
from quantizer.core.folders import check_replaceable
from quantizer.recipe.files import load_recipe
from quantizer.report import summary
from quantizer.report.headline import check_line, verdict_line
from quantizer.report.shell import command_line, path_word


def quantize_and_write(
    model: str,
    output: str | None,
    json_path: str | None,
    html_path: str | None,
    save_recipe: str | None,
    c_array: str | None,
    **options: Any,
) -> None:
    is_folder = os.path.isdir(model)  # noqa: PTH112 (unlike Path's, it never raises)
    output = output or _default_output(Path(model), is_folder)
    if "-" in (output, html_path, save_recipe, c_array):
        raise click.UsageError("only --json takes - for standard output; for the others, give /dev/stdout")
    others = json_path, html_path, save_recipe, c_array
    if is_folder:
        _check_folder(Path(output), Path(model), others)
    outputs = destinations(None if is_folder else output, *others)
    outputs.ledger.model_output = None if is_folder else Path(output)
    miss, has_warned = None, False
    with progress_bar() as progress:
        try:
            result = (_for_firmware if c_array else quantize)(model, progress=progress, **options)
        except BudgetError as error:
            result, miss = error.best, error
        except SearchInterrupted as interruption:
            erase(progress)
            if not is_wanted(interruption.best, output):
                raise
            result, has_warned = interruption.best, True
        reports = ((json_path, result.to_json), (html_path, result.to_html))
        with outputs.writing({path: render() for path, render in reports if path}):
            if not miss:
                _save(result, output, save_recipe, c_array)
    if json_path != "-" and not miss:
        click.echo(plain("\n".join(_summary(result, model, output))))
    for warning in () if has_warned else result.warnings:
        warn(warning)
    if miss:
        raise BudgetError(f"{miss}. No model was written", result)


def _default_output(source: Path, is_folder: bool) -> str:
    if not is_folder:
        return str(source.parent / f"{source.stem}.quantized{source.suffix}")
    source = source if source.name not in ("", "..") else source.resolve()
    return str(source.parent / f"{source.name}.quantized")


def _check_folder(output: Path, source: Path, others: Iterable[str | None]) -> None:
    """Fail now, rather than after long work, if the folder cannot be written."""
    check_replaceable(output, source)
    for other in others:
        if other and other != "-" and Path(other).resolve().is_relative_to(output.resolve()):
            raise OutputError(f"cannot write {other}: the folder {output} is replaced whole; write it beside that")


def _for_firmware(model: str, *, recipe: str | None, target: str | None, **options: Any) -> Result:
    """Quantize for TFLite Micro, which is what reads C arrays, unless the options or the recipe name a target."""
    loaded = None if recipe is None else load_recipe(recipe)
    if target or (loaded and "target" in loaded.targeting):
        return quantize(model, recipe=loaded, target=target, **options)
    try:
        return quantize(model, recipe=loaded, target="micro", **options)
    except (ModelError, OptionError) as error:
        if not re.search("micro|int8|full-integer", str(error), re.IGNORECASE):
            raise
        hint = "--c-array is for .tflite models, and means --target micro unless you give --target litert"
        raise type(error)(f"{error}. {hint}") from error


def _save(result: Result, output: str, recipe: str | None, c_array: str | None) -> None:
    result.save(output)
    if c_array:
        result.save_c_array(c_array)
    if recipe:
        result.save_recipe(recipe)


def _summary(result: Result, model: str, output: str) -> list[str]:
    lines = [f"Wrote {output}: {summary.size_line(result.bytes_before, result.bytes_after)}"]
    lines += [*summary.plan_lines(result.plan), *result.notes, summary.latency_line(result.latency)]
    if result.arena_bytes is None:  # TFLite Micro, which has the arena, has no numbered releases
        lines.append(f"Needs {result.runtime}, or later.")
    reads_text = result.check.inputs.startswith("texts") if result.check else model.endswith(".litertlm")
    data = "TEXT.txt" if reads_text else "SAMPLES"
    diff = "  " + command_line(["diff", path_word(model), path_word(output), "--data", data])
    if result.outputs:
        lines += summary.measurement_lines(result.outputs, result.samples, result.is_held_out)
    elif result.check:
        lines += [check_line(result.check), "Accuracy was not measured on real samples. Do so with:", diff]
    elif any(layer.encoding.scheme != "unchanged" for layer in result.plan):
        lines += ["Accuracy was not measured, and plain quantization ruins some models. Check it with:", diff]
    return [*lines, verdict_line(result.verdict, "kl" in result.metrics)]
