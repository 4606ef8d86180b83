"""Options that several commands share. Each arrives under the name of the API's keyword argument."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from quantizer.core.runner import DEFAULT_ENGINE

Command = TypeVar("Command", bound=Callable[..., Any])


class Numbers(click.ParamType):  # type: ignore[type-arg, unused-ignore]  # generic only in newer releases
    name = "numbers"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> tuple[float, ...]:
        try:
            return tuple(float(part) for part in value.strip("[]() ").replace(",", " ").split())
        except ValueError:
            self.fail(f"{value!r} is not numbers with commas between them, such as -1,1 or 0.5,0.4,0.4", param, ctx)


def data_option(flag: str, text: str, *, required: bool = False) -> Callable[[Command], Command]:
    """Arrives as None, one string, or a tuple of several."""

    def given(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> str | tuple[str, ...] | None:
        return values[0] if len(values) == 1 else values or None

    text = text.replace("{kinds}", ".npz, .npy, .txt or .jsonl, or a folder of those, of images or of WAV; repeatable")
    return click.option(flag, multiple=True, required=required, callback=given, metavar="[SIGNATURE=]PATH", help=text)


def reading_options(command: Command) -> Command:
    """How files become samples."""
    for flag, kind, metavar, text in (
        ("--tokenizer", str, "FILE", "A tokenizer.json or SentencePiece model, for text.  [default: the bundle's]"),
        ("--preprocess", str, "FILE.py:FUNCTION", "Your own function from a file's path to a sample."),
        ("--labels", str, "FILE", "Class names, one a line, in the model's order.  [default: the model's own]"),
        ("--image-channels", str, "[rgb|bgr]", "The order of the colours.  [default: rgb]"),
        ("--image-fit", str, "[stretch|crop|letterbox]", "How images get the input's shape.  [default: stretch]"),
        ("--image-std", Numbers(), "S[,S,S]", "Then divide by this, for all channels or for each."),
        ("--image-mean", Numbers(), "M[,M,M]", "Then subtract this, for all channels or for each."),
        ("--image-range", Numbers(), "LOW,HIGH", "The values of black and white.  [default: the metadata's, or 0,1]"),
    ):
        command = click.option(flag, type=kind, metavar=metavar, help=text)(command)
    return command


signature_option = click.option("--signature", metavar="NAME", help="The entry point that the samples feed.")
output_name_option = click.option(
    "--output-name", multiple=True, metavar="NAME", help="Use only this output; repeatable.  [default: all]"
)
stateful_option = click.option("--stateful", is_flag=True, help="Keep the model's state from one sample to the next.")
state_option = click.option(
    "--state",
    multiple=True,
    metavar="IN=OUT",
    help="Feed an output back into an input; repeatable. Implies --stateful.",
)


def _engine(ctx: click.Context, param: click.Parameter, value: str) -> str:
    return DEFAULT_ENGINE if ctx.get_parameter_source("engine") is click.core.ParameterSource.DEFAULT else value


engine_option = click.option(
    "--engine",
    type=click.Choice(["reference", "litert"]),
    default="reference",
    callback=_engine,
    help="What runs a .tflite: the built-in interpreter, or LiteRT itself.  "
    "[default: reference, but litert for a quantized language model]",
)


def sample_options(command: Command) -> Command:
    """All of the above."""
    return reading_options(signature_option(output_name_option(stateful_option(state_option(engine_option(command))))))


def metric_options(purpose: str) -> Callable[[Command], Command]:
    """`purpose` says what the command does with `--min-metric`."""
    metric = click.option(
        "--metric", metavar="[top1|cosine|iou|detections]", help="The task's own measure, against the float model."
    )
    least = click.option("--min-metric", type=float, metavar="X", help=purpose)
    threshold = click.option(
        "--score-threshold",
        type=float,
        metavar="P",
        help="The score that counts, for detections and iou.  [default: 0.5]",
    )
    return lambda command: metric(least(threshold(command)))
