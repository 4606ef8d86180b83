"""`quantize-model quantize`: calling the API, writing the files and printing the summary."""

from pathlib import Path
from typing import Any

import click

from quantize_model.destinations import destinations
from quantize_model.interruption import is_wanted
from quantize_model.terminal import erase, plain, progress_bar, warn
from quantizer.api.quantize import quantize
from quantizer.api.result import BudgetError, Result, SearchInterrupted
from quantizer.report import summary
from quantizer.report.shell import command_line, path_word
from quantizer.report.verdict import check_line


def quantize_and_write(
    model: str,
    output: str | None,
    json_path: str | None,
    html_path: str | None,
    save_recipe: str | None,
    c_array: str | None,
    **options: Any,
) -> None:
    source = Path(model)
    output = output or str(source.parent / f"{source.stem}.quantized{source.suffix}")
    if "-" in (output, html_path, save_recipe, c_array):
        raise click.UsageError("only --json takes - for standard output; for the others, give /dev/stdout")
    outputs = destinations(output, json_path, html_path, save_recipe, c_array)
    outputs.ledger.model_output = Path(output)
    miss, has_warned = None, False
    with progress_bar() as progress:
        try:
            result = quantize(model, progress=progress, **options)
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
    if result.outputs:
        return lines + summary.measurement_lines(result.outputs, result.samples, result.is_held_out)
    reads_text = result.check.kl is not None if result.check else model.endswith(".litertlm")
    data = "TEXT.txt" if reads_text else "SAMPLES"
    diff = "  " + command_line(["diff", path_word(model), path_word(output), "--data", data])
    if result.check:
        lines += [check_line(result.check), "Accuracy was not measured on real samples. Do so with:", diff]
    elif any(layer.encoding.scheme != "unchanged" for layer in result.plan):
        lines += ["Accuracy was not measured, and plain quantization ruins some models. Check it with:", diff]
    return lines
