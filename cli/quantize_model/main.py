"""Finds the command, and turns errors into messages and exit statuses."""

import gc
import importlib
import io
import sys
from pathlib import Path
from typing import Any

import click

import quantizer
from quantize_model.process import BAD_INPUT, BROKEN_PIPE, INTERRUPTED, MISSED
from quantizer.core.errors import QuantizerError
from quantizer.version import __version__

_COMMANDS = ("quantize", "inspect", "diff", "run")
_OWN_OPTIONS = ("--help", "-h", "--version")


class Commands(click.Group):
    """Imports only the command that runs, and assumes `quantize` if none is named."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return importlib.import_module(f"quantize_model.{cmd_name}").command if cmd_name in _COMMANDS else None

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if args and args[0] not in (*_COMMANDS, *_OWN_OPTIONS):
            if args[0].isalpha() and len(args[0]) < 20 and not Path(args[0]).exists():
                raise click.UsageError(f"{args[0]!r} is neither a file nor a command ({', '.join(_COMMANDS)})", ctx)
            args = ["quantize", *args]
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except QuantizerError as error:
            status, message = MISSED if isinstance(error, quantizer.BudgetError) else BAD_INPUT, str(error)
        except MemoryError:
            status, message = BAD_INPUT, "there is not enough memory for this model"
        except KeyboardInterrupt:
            status, message = INTERRUPTED, "interrupted"
        except BrokenPipeError:  # click would exit 1, which here means a missed budget
            ctx.exit(BROKEN_PIPE)
        except OSError as error:  # such as standard output on a full disk
            status, message = BAD_INPUT, str(error)
        from quantize_model.terminal import plain  # it brings NumPy, which --version does without

        click.echo(f"error: {plain(message)}", err=True)
        ctx.exit(status)


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(__version__, prog_name="quantize-model")
def cli() -> None:
    """Make a .tflite or ONNX model small, and prove what that cost.

    `quantize-model MODEL` is short for `quantize-model quantize MODEL`.
    """


def main() -> None:
    # A large graph is a million long-lived objects, which the collector would otherwise walk again and again.
    gc.set_threshold(200_000, 50, 100)
    if isinstance(sys.stdout, io.TextIOWrapper):  # None if it is closed
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        cli(prog_name="quantize-model")
    finally:
        gc.freeze()
