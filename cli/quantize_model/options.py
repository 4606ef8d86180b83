"""Options that several commands share. Each arrives under the name of the API's keyword argument."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

Command = TypeVar("Command", bound=Callable[..., Any])


class Numbers(click.ParamType):  # type: ignore[type-arg, unused-ignore]  # generic only in newer releases
    name = "numbers"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> tuple[float, ...]:
        try:
            return tuple(float(part) for part in value.strip("[]() ").replace(",", " ").split())
        except ValueError:
            self.fail(f"{value!r} is not numbers with commas between them, such as -1,1 or 0.5,0.4,0.4", param, ctx)


def image_options(command: Command) -> Command:
    """`image_range`, `image_mean` and `image_std`."""
    for flag, metavar, text in (
        ("--image-std", "S[,S,S]", "Then divide by this, for all channels or for each."),
        ("--image-mean", "M[,M,M]", "Then subtract this, for all channels or for each."),
        ("--image-range", "LOW,HIGH", "The values of black and white in a folder of images.  [default: 0,1]"),
    ):
        command = click.option(flag, type=Numbers(), metavar=metavar, help=text)(command)
    return command


signature_option = click.option("--signature", metavar="NAME", help="The entry point that the samples feed.")
output_name_option = click.option(
    "--output-name", multiple=True, metavar="NAME", help="Use only this output; repeatable.  [default: all]"
)
stateful_option = click.option("--stateful", is_flag=True, help="Keep the model's state from one sample to the next.")
engine_option = click.option(
    "--engine",
    type=click.Choice(["reference", "litert"]),
    default="reference",
    show_default=True,
    help="What runs a .tflite: the built-in interpreter, or LiteRT itself.",
)


def sample_options(command: Command) -> Command:
    """All of the above."""
    return image_options(signature_option(output_name_option(stateful_option(engine_option(command)))))
