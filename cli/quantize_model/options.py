"""Options that several commands share. Each arrives under the name of the API's keyword argument."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

Command = TypeVar("Command", bound=Callable[..., Any])

#: Checks nothing, and has the shell complete file names.
FILE = click.Path(readable=False)


class Words(click.types.StringParamType):
    """Choices to show and to complete. The library checks them, since it takes other spellings too."""

    def __init__(self, words: str) -> None:
        self.words = words.split()

    def get_metavar(self, param: click.Parameter, ctx: click.Context) -> str:
        return f"[{'|'.join(self.words)}]"

    def shell_complete(self, ctx: click.Context, param: click.Parameter, incomplete: str) -> list[Any]:
        return click.Choice(self.words).shell_complete(ctx, param, incomplete)


class Numbers(click.ParamType):  # type: ignore[type-arg, unused-ignore]  # generic only in newer releases
    name = "numbers"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> tuple[float, ...]:
        try:
            return tuple(float(part) for part in value.strip("[]() ").replace(",", " ").split())
        except ValueError:
            self.fail(f"{value!r} is not numbers with commas between them, such as -1,1 or 0.5,0.4,0.4", param, ctx)


def _one_or_several(
    ctx: click.Context, param: click.Parameter, values: tuple[str, ...]
) -> str | tuple[str, ...] | None:
    return values[0] if len(values) == 1 else values or None


def data_option(flag: str, text: str, *, required: bool = False) -> Callable[[Command], Command]:
    """Arrives as None, one string, or a tuple of several."""

    text = text.replace(
        "{kinds}", ".npz, .npy, .csv, .tsv, .txt or .jsonl, or a folder of those, images or sounds; repeatable"
    )
    return click.option(
        flag,
        type=FILE,
        multiple=True,
        required=required,
        callback=_one_or_several,
        metavar="[SIGNATURE=]PATH",
        help=text,
    )


def file_option(*names: str, help: str) -> Callable[[Command], Command]:
    return click.option(*names, type=FILE, metavar="FILE", help=help)


def reading_options(command: Command) -> Command:
    """How files become samples."""
    for flag, kind, metavar, text in (
        ("--tokenizer", FILE, "FILE", "A tokenizer.json or SentencePiece model, for text.  [default: the model's own]"),
        ("--label-column", str, "NAME", "The column or field with each sample's class, or the text to write for it."),
        ("--sample-rate", int, "HZ", "The rate that the model takes, if its metadata has none. Sound is resampled."),
        ("--preprocess", FILE, "FILE.py:FUNCTION", "Your own function from a file's path to a sample."),
        ("--labels", FILE, "FILE", "Class names, one a line, in the model's order.  [default: the model's own]"),
        ("--image-channels", Words("rgb bgr"), None, "The order of the colours.  [default: rgb]"),
        ("--image-fit", Words("stretch crop letterbox"), None, "How images get the input's shape.  [default: stretch]"),
        ("--image-std", Numbers(), "S[,S,S]", "Then divide by this, for all channels or for each."),
        ("--image-mean", Numbers(), "M[,M,M]", "Then subtract this, for all channels or for each."),
        ("--image-range", Numbers(), "LOW,HIGH", "The values of black and white.  [default: found from the model]"),
    ):
        command = click.option(flag, type=kind, metavar=metavar, help=text)(command)
    for flag, metavar, text in (
        ("--text-column", "NAME", "The column or field that holds the text; twice for a pair."),
        ("--input-shape", "[NAME=]1,3,224,224", "Fix an input's dynamic axes, for samples only; repeatable."),
    ):
        command = click.option(flag, multiple=True, callback=_one_or_several, metavar=metavar, help=text)(command)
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


engine_option = click.option(
    "--engine",
    type=click.Choice(["auto", "reference", "litert"]),
    default="auto",
    help="What runs a .tflite: the built-in interpreter, or LiteRT itself. auto takes LiteRT where it is installed "
    "and helps.  [default: auto]",
)


def sample_options(command: Command) -> Command:
    """All of the above."""
    return reading_options(signature_option(output_name_option(stateful_option(state_option(engine_option(command))))))


def metric_options(purpose: str) -> Callable[[Command], Command]:
    """`purpose` says what the command does with `--min-metric`."""
    metric = click.option(
        "--metric", type=Words("top1 cosine iou detections"), help="The task's own measure, against the float model."
    )
    least = click.option("--min-metric", type=float, metavar="X", help=purpose)
    threshold = click.option(
        "--score-threshold",
        type=float,
        metavar="P",
        help="The score that counts, for detections and iou.  [default: 0.5]",
    )
    return lambda command: metric(least(threshold(command)))
