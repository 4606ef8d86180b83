"""`quantize-model diff`."""

import os
import shutil
from typing import Any

import click

from quantize_model.help import GroupedCommand
from quantize_model.options import FILE, data_option, file_option, metric_options, sample_options
from quantize_model.process import Missed

_COLOURS = {"good": "green", "fair": "yellow", "poor": "red", "unknown": "yellow"}
_EXAMPLES = (
    ("What was lost, and in which layers", "diff model.tflite model.quantized.tflite --data samples/"),
    (
        "A quick gate for CI",
        "diff model.tflite model.quantized.tflite --data samples/ --min-snr 20 --no-layers",
    ),
)


@click.command(
    "diff",
    cls=GroupedCommand,
    examples=_EXAMPLES,
    short_help="Measure how much a quantized model lost, and in which layers.",
)
@click.argument("float_model", type=FILE, metavar="FLOAT")
@click.argument("quantized_model", type=FILE, metavar="QUANTIZED")
@data_option("--data", "Samples: {kinds}.")
@click.option("--min-snr", type=float, metavar="DB", help="Exit 1 if the worst output's SNR is lower.")
@click.option("--max-drop", type=float, metavar="POINTS", help="Exit 1 if more top-1, or more words, are lost.")
@click.option("--max-kl", type=float, metavar="NATS", help="Exit 1 if a language model's KL divergence is higher.")
@metric_options("Exit 1 if --metric is lower.")
@click.option("--no-layers", is_flag=True, help="Measure only the outputs, which is several times quicker.")
@file_option("--json", "json_path", help="Write the report as JSON; - is standard output.")
@file_option("--html", "html_path", help="Write the report as one offline page.")
@file_option("--model-explorer", "explorer_path", help="Write node data for Model Explorer.")
@sample_options
def command(
    float_model: str,
    quantized_model: str,
    json_path: str | None,
    html_path: str | None,
    explorer_path: str | None,
    **options: Any,
) -> None:
    """Measure how much QUANTIZED lost against FLOAT, and which layers lost it. Any tool may have quantized it.

    Without --data the inputs are generated, which shows a ruined model but not a small loss.
    """
    from quantize_model.destinations import destinations
    from quantize_model.terminal import progress_bar, warn
    from quantizer.api.compare import compare
    from quantizer.report.headline import RANDOM_INPUTS, headline
    from quantizer.report.report import Report
    from quantizer.report.text import render_text

    wanted = ((json_path, Report.to_json), (html_path, Report.to_html), (explorer_path, Report.to_model_explorer))
    paths = [path for path, _ in wanted if path]
    outputs = destinations(*paths)
    with progress_bar() as progress:
        report = compare(float_model, quantized_model, progress=progress, **options)
    outputs.write({path: render(report) for path, render in wanted if path})
    found = headline(report)
    title, _, rest = render_text(report, min(shutil.get_terminal_size((100, 24)).columns, 140)).partition("\n")
    if not os.environ.get("NO_COLOR"):
        title = click.style(title, fg=_COLOURS[found.grade], bold=True)
    if "-" not in paths:
        click.echo(f"{title}\n{rest}")
    elif report.passed is False:
        click.echo(title, err=True)
    generated = [RANDOM_INPUTS.format(report.samples.source)] if report.samples and report.samples.is_random else []
    for warning in (*report.warnings, *generated):
        warn(warning)
    if report.passed is False:
        raise Missed
