"""`quantize-model quantize`: its options."""

from typing import Any

import click

from quantize_model.help import EXAMPLES, GroupedCommand
from quantize_model.options import FILE, Words, data_option, file_option, metric_options, sample_options

_END_TYPES = Words("float32 int8 uint8 int16")


@click.command(
    "quantize", cls=GroupedCommand, examples=EXAMPLES, short_help="Write a smaller model. This is the default command."
)
@click.argument("model", type=FILE)
@click.option("-o", "--output", type=FILE, metavar="OUT", help="Where to write it.  [default: NAME.quantized.EXT]")
@click.option(
    "--scheme",
    type=Words("hybrid weight-only float16 int8 int16x8"),
    help="How weights are stored and used. int8 and int16x8 need samples.  [default: hybrid]",
)
@click.option(
    "--bits",
    type=int,
    metavar="[8|4|2]",
    shell_complete=Words("8 4 2").shell_complete,
    help="The width of integer weights.  [default: 8]",
)
@click.option(
    "--granularity", type=Words("channel tensor block"), help="What gets a scale of its own.  [default: channel]"
)
@click.option("--block-size", type=int, metavar="N", help="Elements in a block.  [default: 32]")
@click.option("--min-elements", type=int, metavar="N", help="Leave smaller weights alone.  [default: 1024]")
@click.option(
    "--rounding",
    type=Words("auto nearest balanced calibrated"),
    help="auto takes the best that the data allows.  [default: auto]",
)
@click.option(
    "--rotation",
    type=Words("auto hadamard none"),
    help="Of dense layers' inputs. auto rotates where that lowers the error.  [default: auto]",
)
@click.option("--skip", multiple=True, metavar="PATTERN", help="Leave layers alone: a name, a glob, or op:CONV_2D.")
@click.option("--recipe", type=FILE, metavar="FILE_OR_NAME", help="Per-layer rules, or a litert-quantizer recipe.")
@data_option("--data", "Samples to calibrate on: {kinds}.")
@data_option("--eval-data", "Samples to measure on.  [default: a quarter of --data]")
@click.option("--synthetic", is_flag=True, help="Calibrate, measure and search on generated samples, without --data.")
@click.option("--no-check", is_flag=True, help="Without samples, skip the check on generated ones and its repair.")
@click.option("--min-snr", type=float, metavar="DB", help="Find the smallest model with this SNR or more.")
@click.option("--max-kl", type=float, metavar="NATS", help="Find the smallest language model within this divergence.")
@click.option(
    "--max-drop", type=float, metavar="POINTS", help="Find the smallest model that loses no more top-1, or words."
)
@metric_options("Find the smallest model whose --metric is this or more, from 0 to 1.")
@click.option("--max-size", metavar="SIZE", help="Find the most accurate model within a size, such as 4MB.")
@click.option(
    "--max-latency", type=float, metavar="RATIO", help="Keep within this share of the float model's time here."
)
@click.option("--max-arena", metavar="SIZE", help="Keep within this much working memory, on micro and ethos-u.")
@click.option(
    "--time-limit",
    type=float,
    metavar="SECONDS",
    help="End a search by then, with the best model that it has verified.",
)
@click.option(
    "--target",
    type=Words("litert gpu web wasm micro ethos-u"),
    help="What has to load the file. micro and ethos-u make int8 the default scheme.  [default: litert]",
)
@click.option(
    "--runtime-version",
    metavar="VERSION",
    help="Use only what this runtime has, such as litert-2.1, TensorFlow Lite's 2.14 or ONNX Runtime's 1.22.",
)
@click.option("--input-type", type=_END_TYPES, help="For full-integer models.  [default: float32; integer for ethos-u]")
@click.option(
    "--output-type", type=_END_TYPES, help="For full-integer models.  [default: float32; integer for ethos-u]"
)
@click.option("--allow-float", is_flag=True, default=None, help="On micro, let a budget leave layers in float.")
@sample_options
@click.option("--strict", is_flag=True, help="On any warning, or without evidence, write no model and exit 1.")
@click.option(
    "--threads", type=int, metavar="N", help="The output does not depend on it.  [default: the cores, up to 8]"
)
@file_option("--json", "json_path", help="Write the plan and measurements; - is standard output.")
@file_option("--html", "html_path", help="Write the report as one offline page.")
@file_option("--save-recipe", help="Write the plan as a recipe that gives the same model again.")
@file_option("--c-array", help="Also write the model as an aligned C array. It makes micro the default target.")
def command(**options: Any) -> None:
    """Quantize MODEL, a .tflite or ONNX file, a .litertlm or .task bundle, or a Hugging Face export's folder.

    With --data the result is more accurate, and is measured. With a budget as well (--min-snr, --max-drop,
    --min-metric, --max-kl or --max-size), each layer gets the encoding that makes the whole model smallest.
    """
    from quantize_model.quantizing import quantize_and_write

    quantize_and_write(**options)
