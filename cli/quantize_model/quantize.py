"""`quantize-model quantize`."""

import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from quantize_model.destinations import destinations
from quantize_model.options import Command, data_option, metric_options, sample_options
from quantize_model.terminal import plain, progress_bar, warn
from quantizer.api.quantize import quantize
from quantizer.api.result import BudgetError, Result
from quantizer.recipe.rules import CHOICES, flag
from quantizer.report import summary
from quantizer.report.verdict import check_line


def _choice(key: str, text: str) -> Callable[[Command], Command]:
    words = [word for word in CHOICES[key] if word != "unchanged"]
    return click.option(flag(key), metavar=f"[{'|'.join(words)}]", help=text)


@click.command("quantize", short_help="Write a smaller model. This is the default command.")
@click.argument("model")
@click.option("-o", "--output", metavar="OUT", help="Where to write it.  [default: NAME.quantized.EXT]")
@_choice("scheme", "How weights are stored and used. int8 and int16x8 need samples.  [default: hybrid]")
@click.option("--bits", type=int, metavar="[8|4|2]", help="The width of integer weights.  [default: 8]")
@_choice("granularity", "What gets a scale of its own.  [default: channel]")
@click.option("--block-size", type=int, metavar="N", help="Elements in a block.  [default: 32]")
@click.option("--min-elements", type=int, metavar="N", help="Leave smaller weights alone.  [default: 1024]")
@_choice("rounding", "auto takes the best that the data allows.  [default: auto]")
@_choice("rotation", "Of dense layers' inputs. auto rotates where that lowers the error.  [default: auto]")
@click.option("--skip", multiple=True, metavar="PATTERN", help="Leave layers alone: a name, a glob, or op:CONV_2D.")
@click.option("--recipe", metavar="FILE_OR_NAME", help="Per-layer rules, or a litert-quantizer recipe.")
@data_option("--data", "Samples to calibrate on: {kinds}.")
@data_option("--eval-data", "Samples to measure on.  [default: a quarter of --data]")
@click.option("--synthetic", is_flag=True, help="Calibrate, measure and search on generated samples, without --data.")
@click.option("--no-check", is_flag=True, help="Without samples, skip the check on generated ones and its repair.")
@click.option("--min-snr", type=float, metavar="DB", help="Find the smallest model with this SNR or more.")
@click.option("--max-kl", type=float, metavar="NATS", help="Find the smallest language model within this divergence.")
@click.option("--max-drop", type=float, metavar="POINTS", help="Find the smallest model that loses no more top-1.")
@metric_options("Find the smallest model whose --metric is this or more, from 0 to 1.")
@click.option("--max-size", metavar="SIZE", help="Find the most accurate model within a size, such as 4MB.")
@click.option(
    "--max-latency", type=float, metavar="RATIO", help="Keep within this share of the float model's time here."
)
@click.option("--max-arena", metavar="SIZE", help="Keep within this much working memory, on micro and ethos-u.")
@_choice("target", "What has to load the file. micro and ethos-u make int8 the default scheme.  [default: litert]")
@click.option(
    "--runtime-version",
    metavar="VERSION",
    help="Use only what this runtime has, such as litert-2.1 or TensorFlow Lite's 2.14.",
)
@_choice("input_type", "For full-integer models.  [default: float32; integer for ethos-u]")
@_choice("output_type", "For full-integer models.  [default: float32; integer for ethos-u]")
@click.option("--allow-float", is_flag=True, default=None, help="On micro, let a budget leave layers in float.")
@sample_options
@click.option("--strict", is_flag=True, help="On any warning, write no model and exit 1.")
@click.option(
    "--threads", type=int, metavar="N", help="The output does not depend on it.  [default: the cores, up to 8]"
)
@click.option("--json", "json_path", metavar="FILE", help="Write the plan and measurements; - is standard output.")
@click.option("--html", "html_path", metavar="FILE", help="Write the report as one offline page.")
@click.option("--save-recipe", metavar="FILE", help="Write the plan as a recipe that gives the same model again.")
@click.option("--c-array", metavar="FILE", help="Also write the model as an aligned C array.")
def command(
    model: str,
    output: str | None,
    json_path: str | None,
    html_path: str | None,
    save_recipe: str | None,
    c_array: str | None,
    **options: Any,
) -> None:
    """Quantize MODEL, a .tflite or ONNX file, or a .litertlm or .task bundle.

    With --data the result is more accurate, and is measured. With a budget as well (--min-snr, --max-drop,
    --min-metric, --max-kl or --max-size), each layer gets the encoding that makes the whole model smallest.
    """
    source = Path(model)
    output = output or str(source.parent / f"{source.stem}.quantized{source.suffix}")
    if "-" in (output, html_path, save_recipe, c_array):
        raise click.UsageError("only --json takes - for standard output; for the others, give /dev/stdout")
    outputs = destinations(output, json_path, html_path, save_recipe, c_array)
    outputs.ledger.model_output = Path(output)
    miss = None
    with progress_bar() as progress:
        try:
            result = quantize(model, progress=progress, **options)
        except BudgetError as error:
            result, miss = error.best, error
        reports = ((json_path, result.to_json), (html_path, result.to_html))
        with outputs.writing({path: render() for path, render in reports if path}):
            if not miss:
                _save(result, output, save_recipe, c_array)
    if json_path != "-" and not miss:
        click.echo(plain("\n".join(_summary(result, model, output))))
    for warning in result.warnings:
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
    data = "SAMPLES" if result.check is None or result.check.kl is None else "TEXT.txt"
    diff = "  " + shlex.join(["quantize-model", "diff", model, output, "--data", data])
    if result.check:
        lines += [check_line(result.check), "Accuracy was not measured on real samples. Do so with:", diff]
    elif any(layer.encoding.scheme != "unchanged" for layer in result.plan):
        lines += ["Accuracy was not measured, and plain quantization ruins some models. Check it with:", diff]
    return lines
